package sandbox

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/network"
)

const maxLabelBytes = 16 << 10

// newRecord checks a sandbox's options, and fills in their defaults.
func (m *Manager) newRecord(tenant string, o api.CreateOptions) (record, error) {
	r := record{Version: recordVersion, Tenant: tenant, CreatedNS: time.Now().UnixNano(), Warning: ignoredHints(o)}
	if o.TTLSecs == nil {
		o.OnTimeout = cmp.Or(o.OnTimeout, api.OnTimeoutAuto)
	}
	o.OnTimeout = cmp.Or(o.OnTimeout, api.OnTimeoutKill)
	o.TTLSecs = cmp.Or(o.TTLSecs, new(int64(math.Ceil(m.config.DefaultTTL.Seconds()))))
	o.LiveFork, o.Prewarm, o.Hugepages = true, false, false
	var err error
	if o.Volumes, err = cleanVolumes(o.Volumes); err != nil {
		return r, err
	}
	o.Network = network.Complete(o.Network)
	r.Options = o
	return r, cmp.Or(checkOptions(o), checkDeadline(o.DeadlineUnix), m.checkNetwork(tenant, o.Network))
}

func checkOptions(o api.CreateOptions) error {
	if !slices.Contains([]string{api.OnTimeoutKill, api.OnTimeoutSuspend, api.OnTimeoutAuto}, o.OnTimeout) {
		return invalid("on_timeout is %.80q: give kill, suspend or auto", o.OnTimeout)
	}
	if err := checkLimits(o); err != nil {
		return err
	}
	if _, err := network.NewPolicy(o.Network); err != nil {
		return err
	}
	size := 0
	for key, value := range o.Labels {
		size += len(key) + len(value) + 1
	}
	if size > maxLabelBytes {
		return api.Errorf(api.CodeTooLarge, "labels take %d bytes, and the limit is %d", size, maxLabelBytes)
	}
	_, errEnv := environ(o.Env)
	_, errTTL := seconds("ttl_secs", float64(*o.TTLSecs), 0)
	return cmp.Or(errEnv, errTTL)
}

func ignoredHints(o api.CreateOptions) (warning string) {
	var ignored []string
	if o.Prewarm {
		ignored = append(ignored, "prewarm")
	}
	if o.Hugepages {
		ignored = append(ignored, "hugepages")
	}
	if len(ignored) == 0 {
		return ""
	}
	return "hints not followed: " + strings.Join(ignored, ", ")
}
