package sandbox

import (
	"context"
	"log/slog"
	"os"
	"sync"

	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/runner/vmm"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/volume"
)

// adopt takes over the sandboxes in the run folder. One whose process has gone
// is listed as failed, and a machine that was never acknowledged is ended.
func (m *Manager) adopt(ctx context.Context) error {
	entries, err := os.ReadDir(m.config.Home.RunDir())
	if err != nil {
		return err
	}
	records := map[string]*record{}
	for _, entry := range entries {
		if entry.IsDir() {
			if records[entry.Name()], err = readRecord(m.sandboxDir(entry.Name())); err != nil {
				return err
			}
		}
	}
	// No lock is granted before each sandbox has had its chance to extend the period.
	endGrace := m.grace.Begin()
	defer endGrace()
	var adopted sync.WaitGroup
	for id, r := range records {
		adopted.Go(func() { m.adoptOne(context.WithoutCancel(ctx), id, r) })
	}
	adopted.Wait()
	return nil
}

func (m *Manager) adoptOne(ctx context.Context, id string, r *record) {
	ctx, cancel := within(ctx, answerTimeout, "forkd-vmm didn't answer")
	defer cancel()
	var l *life
	var gate *network.Gate
	if r != nil {
		gate = m.gateOf(*r, nil)
	}
	for _, at := range vmm.Places(m.sandboxDir(id)) {
		child, err := machine.Adopt(ctx, at, gate)
		switch wanted := r != nil && r.Suspended == "" && at == machine.PlaceOf(m.config.Home.RunDir(), id, r.Generation); {
		case wanted && err == nil:
			l = &life{Machine: child, greeted: make(chan struct{})}
		case wanted:
			slog.Warn("a sandbox ended while no daemon ran", "id", id, "error", err)
		case err == nil:
			child.Destroy()
		default:
			at.KillUnanswering()
			at.Clear()
		}
	}
	if r == nil {
		slog.Warn("a sandbox with no record was removed: it was never acknowledged, or the host lost power just after", "id", id)
		os.RemoveAll(m.sandboxDir(id))
		return
	}
	if l != nil {
		var err error
		if l.origin, err = m.store.AcquireID(r.Snapshot); err != nil {
			slog.Warn("a sandbox runs on without its snapshot", "id", id, "error", err)
		}
		endGrace := m.grace.Begin()
		// A guest that is busy or wedged must not hold up the daemon. Its
		// calls wait for this.
		m.tasks.Go(func() {
			defer close(l.greeted)
			err := l.Share(context.Background(), volume.Config{Volumes: r.Options.Volumes, Adopted: true, Grace: &m.grace})
			endGrace() // the guest has reclaimed its locks
			if err != nil {
				slog.Warn("an adopted sandbox has lost its volumes", "id", id, "error", err)
			}
			if err := l.Agent.Hello(context.Background(), nil); err != nil {
				slog.Warn("an adopted sandbox didn't answer", "id", id, "error", err)
			}
		})
	}
	s := m.newSandbox(id, *r, l)
	if s.watchOver(l); l == nil && r.Suspended == "" {
		s.announceFailure()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sandboxes[id] = s
	m.addLocked(use{r.Tenant, sandboxesUsed}, 1)
}
