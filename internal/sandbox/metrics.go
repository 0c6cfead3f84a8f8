package sandbox

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/gauge"
)

type metrics struct {
	fork        prometheus.Histogram
	pause, exec *prometheus.HistogramVec
	failures    *prometheus.CounterVec
}

// register adds the manager's metrics, which cover all tenants, to a registry that may be nil.
func (m *Manager) register(registry prometheus.Registerer) {
	add := promauto.With(registry)
	times := func(name, help string) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.0005, 2, 20)}
	}
	m.metrics = metrics{
		fork:     add.NewHistogram(times("forkd_fork_seconds", "From the request for a fork until each child is ready for a command.")),
		pause:    add.NewHistogramVec(times("forkd_pause_seconds", "How long a branch or a fork stopped its source."), []string{"mode"}),
		exec:     add.NewHistogramVec(times("forkd_exec_seconds", "Commands and evals, from start to end."), []string{"kind"}),
		failures: add.NewCounterVec(prometheus.CounterOpts{Name: "forkd_sandbox_failures_total", Help: "Sandboxes that ended unasked."}, []string{"cause"}),
	}
	// A series that starts at zero has a rate from its first event on.
	for _, cause := range []string{api.CauseLost, api.CauseMemoryLimit, api.CauseOutOfMemory, api.CauseGuestPanic, api.CauseStopped} {
		m.metrics.failures.WithLabelValues(cause)
	}
	for _, labels := range [][2]string{{api.ModeLive, kindCommand}, {api.ModeDiff, kindEval}} {
		m.metrics.pause.WithLabelValues(labels[0])
		m.metrics.exec.WithLabelValues(labels[1])
	}

	sumOf := func(figure func(record, *life) int64) func() float64 {
		return func() (sum float64) {
			for _, s := range m.all() {
				sum += float64(figure(s.state()))
			}
			return sum
		}
	}
	overSandboxes := func(name, help string, figure func(record, *life) int64) {
		add.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, sumOf(figure))
	}
	one := map[bool]int64{true: 1}
	add.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "forkd_sandboxes_held", Help: "Running sandboxes that are waiting for the host.", ConstLabels: prometheus.Labels{"cause": api.CauseDiskFull},
	}, sumOf(func(_ record, l *life) int64 { return one[l.held()] }))
	overSandboxes("forkd_sandboxes_active", "Sandboxes that are running.", func(_ record, l *life) int64 { return one[l.running()] })
	overSandboxes("forkd_sandboxes_suspended", "Sandboxes that are suspended.", func(r record, _ *life) int64 { return one[r.Suspended != ""] })
	overSandboxes("forkd_sandboxes_private_bytes", "Memory that running sandboxes share with nothing.", func(_ record, l *life) (private int64) {
		if l.running() {
			private, _ = gauge.Process(l.PID())
		}
		return private
	})
	add.NewGaugeFunc(prometheus.GaugeOpts{Name: "forkd_snapshots_total", Help: "Snapshots in the store."}, func() (count float64) {
		tenants, _ := m.store.Tenants() // a gauge has no way to fail
		for _, tenant := range tenants {
			keys, _ := m.store.Tags(tenant)
			count += float64(len(keys))
		}
		return count
	})
}

// The kinds of forkd_exec_seconds.
const (
	kindCommand = "command"
	kindEval    = "eval"
)

func (m *metrics) observeExec(kind string, start time.Time) {
	m.exec.WithLabelValues(kind).Observe(time.Since(start).Seconds())
}

func (m *metrics) observePause(live bool, pause time.Duration) {
	m.pause.WithLabelValues(map[bool]string{true: api.ModeLive, false: api.ModeDiff}[live]).Observe(pause.Seconds())
}
