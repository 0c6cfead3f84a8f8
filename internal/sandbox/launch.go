package sandbox

import (
	"context"
	"fmt"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/runner/disk"
	"github.com/forkd-go/forkd/internal/runner/vmm"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

const (
	restoreTimeout = 2 * time.Minute
	coldAdvice     = "boot its disk with fork --cold"
)

// start says how to start machines from a snapshot.
type start struct {
	cold   bool
	waking machine.Waking
	// diskOf, with cold, is the place of an ended machine whose durable disk is to be booted.
	diskOf vmm.Place
	// What to call the snapshot, and what to do if this host can't restore it.
	what, advice string
}

func startFrom(tag string, cold bool) start {
	return start{cold: cold, what: fmt.Sprintf("snapshot %q", tag), advice: "build it again, or " + coldAdvice}
}

// A launcher starts the machines of one request.
type launcher struct {
	manager *Manager
	host    *machine.Host
	snap    *store.Snapshot
	record  record
	cold    bool
	options machine.Options
	policy  network.Policy
	gate    *network.Gate // nil gives each machine a new one
	pool    *pool         // that of its tag, if any
}

// hostFor returns the engine, unless it can't start a snapshot.
func (m *Manager) hostFor(ctx context.Context, snap *store.Snapshot, st start) (*machine.Host, error) {
	host, err := m.engines.host(ctx, &guestFiles{snap.Kernel, snap.Initramfs}, nil)
	if err != nil {
		return nil, err
	}
	if err := host.Platform.CanRestore(snap.Platform); err != nil && !st.cold {
		return nil, api.Errorf(api.CodeIncompatible, "%s can't be restored: %w; %s", st.what, err, st.advice)
	}
	return host, nil
}

// keepsMemory reports whether even a cold sandbox goes back to a snapshot by
// restoring it. A boot would lose a branch's processes and its unsynced files.
func (m *Manager) keepsMemory(ctx context.Context, snap *store.Snapshot) bool {
	_, err := m.hostFor(ctx, snap, start{})
	return err == nil && snap.BranchedFrom != ""
}

// launcher completes r with what its machine will start from.
func (m *Manager) launcher(ctx context.Context, snap *store.Snapshot, r *record, st start) (_ *launcher, err error) {
	l := &launcher{manager: m, snap: snap, cold: st.cold, options: machine.Options{Generation: r.Generation, Waking: st.waking, Outlive: !m.config.Ephemeral}}
	if err := m.checkSize(r.Tenant, snap.Settings); err != nil {
		return nil, err
	}
	if l.host, err = m.hostFor(ctx, snap, st); err != nil {
		return nil, err
	}
	r.Boot = bootID()
	if r.Snapshot, r.Engine, r.Booted = snap.ID, l.host.Engine.Name, nil; st.cold {
		r.Booted = &l.host.Platform
	}
	if r.Workspace != "" {
		r.DiskFormat = disk.Format
		l.options.Durable, l.options.DiskOf = true, st.diskOf
	}
	l.record = *r
	l.options.Volumes = r.Options.Volumes
	if l.policy, err = network.NewPolicy(r.Options.Network); err != nil {
		return nil, err
	}
	l.policy = m.confine(r.Tenant, l.policy)
	l.options.Limits, l.options.Netns = limitsOf(r.Options), r.Options.PerChildNetns
	l.options.Env, err = environ(r.Options.Env)
	return l, err
}

// owningLauncher is launcher, and releases snap if it fails.
func (m *Manager) owningLauncher(ctx context.Context, snap *store.Snapshot, r *record, st start) (*launcher, error) {
	l, err := m.launcher(ctx, snap, r, st)
	if err != nil {
		m.releaseSnapshot(snap)
	}
	return l, err
}

// launch starts a machine for the sandbox id, or for a new one.
func (l *launcher) launch(ctx context.Context, id string) (*life, error) {
	options := l.options
	options.ID = id
	options.Gate = l.nextGate()
	child, err := l.manager.startChild(ctx, l.record.Tenant, l.host, l.snap, l.cold, options)
	if err != nil {
		return nil, err
	}
	l.snap.Retain()
	return &life{Machine: child, origin: l.snap}, nil
}

func (m *Manager) startChild(ctx context.Context, tenant string, host *machine.Host, snap *store.Snapshot, cold bool, o machine.Options) (*machine.Machine, error) {
	child, err := m.inSlot(ctx, tenant, func() (*machine.Machine, error) {
		if err := m.checkMemoryFor(snap.Settings.MemoryBytes()); err != nil { // its siblings may have taken what there was
			return nil, err
		}
		if cold {
			return boot(ctx, host, snap.Manifest, snap.Files, defaultBootWait, o)
		}
		ctx, cancel := within(ctx, restoreTimeout, "the child didn't answer")
		defer cancel()
		return host.Restore(ctx, snap, o)
	})
	if err != nil || !cold || o.Waking == machine.Frozen {
		return child, err
	}
	err = child.Explain(warmCold(ctx, child, snap.Settings, o.Env))
	if err != nil && o.DiskOf != "" && answers(ctx, child) {
		// A server that won't start on the recovered disk must not lock the user out of its files.
		child.Warning, err = fmt.Sprintf("warming it failed: %.1000s", err), nil
	}
	if err != nil {
		child.Destroy()
		return nil, fmt.Errorf("boot cold: %w", err)
	}
	return child, nil
}

func answers(ctx context.Context, m *machine.Machine) bool {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	return m.Agent.Call(ctx, proto.OpPing, nil, nil) == nil
}

// inSlot has a start queue among its tenant's first. So a large request can't get
// ahead of all later ones, and one tenant's slow guests leave slots for the rest.
func (m *Manager) inSlot(ctx context.Context, tenant string, start func() (*machine.Machine, error)) (*machine.Machine, error) {
	share := cap(m.starting)
	if tenant != api.Operator {
		share /= 2
	}
	own, _ := m.startingFor.LoadOrStore(tenant, make(chan struct{}, share))
	for _, slots := range []chan struct{}{own.(chan struct{}), m.starting} {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		case <-ctx.Done():
		}
		if err := context.Cause(ctx); err != nil {
			return nil, err
		}
	}
	return start()
}

// releaseSnapshot frees the blobs of a removed snapshot along with its last user.
func (m *Manager) releaseSnapshot(snap *store.Snapshot) {
	if snap.Release() {
		m.store.Collect()
	}
}
