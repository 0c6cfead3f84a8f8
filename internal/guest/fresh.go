package guest

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proc"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/guest/reseed"
)

const (
	hookDir     = "/etc/forkd/after-fork.d"
	hookTimeout = 30 * time.Second
)

// freeze prepares for a snapshot. The workload stays frozen in every child
// until hello has made that child fresh.
func (a *agent) freeze(st *proto.Stream, f proto.Freeze) (any, error) {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	select {
	case <-st.Done(): // its daemon has died, and the next one's hello may have come first
		return nil, nil
	default:
	}
	if f.Sync {
		unix.Sync() // while the workload still runs, so that little is left for when it is frozen
	}
	timeout := time.Duration(f.TimeoutMS) * time.Millisecond
	stopped, err := a.procs.Freeze(timeout)
	if err != nil {
		return nil, err
	}
	var reply proto.Frozen
	if !stopped {
		reply.Warning = fmt.Sprintf("a process did not freeze within %v, so it may run in a child before the child is fresh", timeout)
	}
	if err := a.volumes.Flush(timeout); err != nil && stopped {
		reply.Warning = err.Error()
	}
	a.reseeding.Close()
	a.reseeding, err = reseed.Prepare(a.procs.FrozenPIDs(), a.python.Generators(), time.Now().Add(timeout))
	if err != nil && reply.Warning == "" {
		reply.Warning = fmt.Sprintf("children may share a process's random state: %v", err)
	}
	a.hooks = findHooks()
	a.inherited.note()
	if f.Sync {
		unix.Sync()
	}
	return reply, nil
}

func findHooks() []string {
	paths, _ := filepath.Glob(hookDir + "/*")
	return slices.DeleteFunc(paths, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || info.IsDir() || info.Mode()&0o111 == 0
	})
}

func (a *agent) hello(st *proto.Stream, h proto.Hello) (any, error) {
	now := unix.NsecToTimespec(h.TimeNS)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return nil, fmt.Errorf("set the clock: %w", err)
	}
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	a.volumes.Prune()
	a.inherited.report(st, h)
	var err error
	switch {
	case h.Identity != nil:
		err = a.becomeChild(h.Identity, h.TimeNS)
	case len(h.Seed) > 0:
		err = a.resume(h.Seed)
	}
	if err != nil {
		return nil, err
	}
	a.reseeding.Abandon()
	if err := a.procs.Thaw(); err != nil {
		return nil, fmt.Errorf("thaw the workload: %w", err)
	}
	if h.Identity != nil && !h.Identity.Rehearsal {
		// Hooks come after the thaw, as they may talk to a warm server.
		for _, hook := range a.hooks {
			if err := a.runHook(hook); err != nil {
				return nil, err
			}
		}
	}
	return proto.HelloReply{Version: proto.Version, Capabilities: a.capabilities, TimeNS: time.Now().UnixNano()}, nil
}

// becomeChild sets a guest apart from its snapshot's other children. The caller
// holds a.lifecycle.
func (a *agent) becomeChild(next *proto.Identity, nowNS int64) error {
	if err := reseedKernel(a.identity.random, next.Seed); err != nil {
		return fmt.Errorf("reseed the kernel: %w", err)
	}
	if err := a.identity.become(next); err != nil {
		return err
	}
	a.forkedNS.Store(nowNS)
	env := slices.Concat(next.Env, []string{"FORKD_SANDBOX_ID=" + next.ID})
	a.procs.UpdateDefaults(func(d *proc.Defaults) { d.SandboxEnv = env })
	notified := a.python.Refresh(env, !next.Rehearsal)
	return a.reseeding.Apply(reseed.Restore{Forked: true, PythonNotified: notified})
}

// resume gives a new random state to a guest that keeps its identity. The same
// stored state may have been resumed before. The caller holds a.lifecycle.
func (a *agent) resume(seed []byte) error {
	if err := reseedKernel(a.identity.random, seed); err != nil {
		return fmt.Errorf("reseed the kernel: %w", err)
	}
	return a.reseeding.Apply(reseed.Restore{PythonNotified: a.python.Reseed()})
}

func (a *agent) runHook(path string) error {
	p, output, err := a.procs.Start(proto.Command{Args: []string{path}, TimeoutMS: hookTimeout.Milliseconds()})
	if err != nil {
		return proto.Errorf(proto.CodeGuest, "start a hook: %v", err)
	}
	defer a.procs.Forget(p)
	defer output.Close()
	var last []byte
	for m, err := output.Next(); err == nil; m, err = output.Next() {
		last = m.Data
	}
	if code := p.Wait(); code != 0 {
		return fmt.Errorf("the hook %s ended with status %d: %s", path, code, bytes.TrimSpace(last))
	}
	return nil
}
