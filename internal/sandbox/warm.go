package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

// readyPause separates two tries of a ready command.
const readyPause = 100 * time.Millisecond

func boot(ctx context.Context, host *machine.Host, m *store.Manifest, files *store.Files, limit time.Duration, o machine.Options) (*machine.Machine, error) {
	ctx, cancel := within(ctx, limit, "the guest didn't boot (boot_wait_secs)")
	defer cancel()
	booted, err := host.Boot(ctx, m, files, o)
	if err != nil {
		return nil, fmt.Errorf("boot: %w", err)
	}
	return booted, nil
}

// warming takes a guest to the state that its snapshot is taken in.
type warming struct {
	store.Settings
	started int  // how many of the services are running already
	reuse   bool // keep an interpreter whose files haven't changed
	limit   time.Duration
	report  api.Reporter
}

func (w warming) configure(ctx context.Context, m *machine.Machine, interpreter bool, output func(proto.Message) error) error {
	ctx, cancel := within(ctx, w.limit, "the guest wasn't set up (boot_wait_secs)")
	defer cancel()
	return m.Stream(ctx, proto.OpConfigure, proto.Config{
		Env: w.Env, User: w.User, WorkDir: w.WorkDir, Address: network.GuestPrefix, Gateway: network.Gateway,
		Warm: interpreter, Preload: w.Preload, Reuse: w.reuse,
	}, nil, output)
}

// run returns the processes that it started.
func (w warming) run(ctx context.Context, m *machine.Machine) (started []int, err error) {
	step := "Warming the guest"
	if len(w.Preload) > 0 {
		step = "Preloading " + strings.Join(w.Preload, ", ")
	}
	err = w.configure(ctx, m, true, newStepLog(w.report, step).add)
	for _, service := range w.Services[w.started:] {
		if err == nil {
			var pid int
			pid, err = w.start(ctx, m, service)
			started = append(started, pid)
		}
	}
	return started, err
}

// warmCold takes a booted guest to where a restored child starts, hooks included.
func warmCold(ctx context.Context, m *machine.Machine, s store.Settings, env []string) error {
	if _, err := (warming{Settings: s, limit: defaultBootWait}).run(ctx, m); err != nil {
		return err
	}
	ctx, cancel := within(ctx, defaultBootWait, "the guest's hooks didn't finish")
	defer cancel()
	setJobBaseline(ctx, m)
	if _, err := freeze(ctx, m, false); err != nil {
		return err
	}
	return m.Freshen(ctx, proto.Identity{Env: env})
}

func (w warming) start(ctx context.Context, m *machine.Machine, s store.Service) (pid int, err error) {
	log := newStepLog(w.report, "Waiting until the guest is ready")
	ctx, cancel := within(ctx, w.limit, "the guest wasn't ready (boot_wait_secs)")
	defer cancel()
	if len(s.Start) == 0 {
		return 0, awaitReady(ctx, m, s.Ready)
	}
	var p proto.Process
	if err := m.Agent.Call(ctx, proto.OpStart, proto.Command{Args: s.Start}, &p); err != nil {
		return 0, fmt.Errorf("start %q: %w", s.Start, err)
	}
	ctx, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if err := awaitFailure(ctx, m, p, log); err != nil {
			stop(err)
		}
	})
	err = awaitReady(ctx, m, s.Ready)
	stop(nil)
	watcher.Wait()
	if cause := context.Cause(ctx); api.CodeOf(cause) == api.CodeBuildFailed {
		return 0, cause
	}
	return p.PID, err
}

// awaitFailure returns nil unless it sees a process fail. One that exits with 0
// may have left a daemon behind.
func awaitFailure(ctx context.Context, m *machine.Machine, p proto.Process, log *stepLog) error {
	if exit, err := m.Follow(ctx, proto.OpAttach, proto.Attach{PID: p.PID}, nil, log.add); err == nil && exit.Code != 0 {
		return api.Errorf(api.CodeBuildFailed, "%q ended with status %d%s", p.Args, exit.Code, log.tail)
	}
	return nil
}

// checkStarted fails if one of some processes has.
func checkStarted(ctx context.Context, m *machine.Machine, pids []int) error {
	if len(pids) == 0 {
		return nil
	}
	var processes []proto.Process
	err := m.Agent.Call(ctx, proto.OpProcesses, nil, &processes)
	for _, p := range processes {
		if err == nil && p.Exit != nil && slices.Contains(pids, p.PID) {
			err = awaitFailure(ctx, m, p, new(stepLog))
		}
	}
	return err
}

// awaitReady repeats a command, if there is one, until it succeeds.
func awaitReady(ctx context.Context, m *machine.Machine, ready []string) error {
	var last machine.Tail
	for len(ready) > 0 {
		var output machine.Tail
		exit, err := m.Follow(ctx, proto.OpRun, proto.Command{Args: ready}, nil, output.Add)
		if err != nil {
			return fmt.Errorf("run %q: %w%s", ready[len(ready)-1], err, last)
		} else if exit.Code == 0 {
			break
		}
		last = output
		select {
		case <-ctx.Done(): // the next try reports it
		case <-time.After(readyPause):
		}
	}
	return nil
}

// stepLog reports a step and its output, and keeps the end of that.
type stepLog struct {
	report api.Reporter
	step   string
	tail   machine.Tail
}

func newStepLog(report api.Reporter, step string) *stepLog {
	report.Step(step)
	return &stepLog{report: report, step: step}
}

func (l *stepLog) add(m proto.Message) error {
	if m.Kind == proto.KindData || m.Kind == proto.KindStderr {
		l.report.Report(api.Progress{Step: l.step, Log: string(m.Data)})
	}
	return l.tail.Add(m)
}
