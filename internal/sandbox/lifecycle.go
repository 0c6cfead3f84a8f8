package sandbox

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

// Suspend stores the sandbox and ends its process. If it fails, the sandbox runs on.
func (s *Sandbox) Suspend(ctx context.Context) (api.Sandbox, error) {
	if r, _ := s.state(); r.Workspace != "" { // its workspace keeps a tag of each suspend
		if _, err := s.manager.workspaces.suspend(ctx, store.Key{Tenant: s.tenant, Name: r.Workspace}, s); api.CodeOf(err) != api.CodeNotFound {
			return s.Info(), err
		}
	}
	err := s.suspend(ctx)
	return s.Info(), err
}

func (s *Sandbox) suspend(ctx context.Context) error {
	defer s.busy()()
	return s.inTurn(ctx, func() error {
		if next := s.record; next.wakes() {
			next.Suspended = byCall
			return s.become(next, nil, "")
		}
		return s.suspendInTurn(ctx, byCall)
	})
}

func (s *Sandbox) suspendInTurn(ctx context.Context, why string) error {
	s.mu.Lock()
	wanted := s.record.Suspended == "" && (why != byTimeout || s.expiredLocked())
	s.suspending = wanted
	s.mu.Unlock()
	if !wanted {
		return nil
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.suspending = false
	}()
	txn := s.manager.store.Begin()
	defer txn.Close()
	_, err := s.capture(ctx, how{sync: true, instead: func(c captured) (err error) {
		next := s.record
		next.Suspended, next.Booted, next.DiskFormat, next.Recovery = why, nil, 0, ""
		if why == byTimeout && next.Options.OnTimeout == api.OnTimeoutAuto {
			next.KeptNS = time.Now().UnixNano()
		}
		if next.Snapshot, err = txn.PutManifest(c.Manifest); err != nil {
			return err
		}
		if next.Base, err = txn.Seal(next.Base); err != nil {
			return err
		}
		return s.become(next, nil, "suspended")
	}})
	if err != nil {
		return fmt.Errorf("suspend: %w", err)
	}
	return nil
}

// Resume starts a suspended sandbox where it stopped, or boots the disk of a
// workspace's sandbox that has failed. If it fails, the sandbox is as it was.
func (s *Sandbox) Resume(ctx context.Context) (api.Sandbox, error) {
	defer s.busy()()
	err := s.inTurn(ctx, func() error {
		switch {
		case s.life.running():
			return nil
		case s.record.Suspended != "":
			return s.resumeInTurn(ctx)
		case s.hasDurableDisk(s.record):
			return s.recoverInTurn(ctx)
		}
		return s.notRunning(s.record)
	})
	return s.Info(), err
}

func (s *Sandbox) resumeInTurn(ctx context.Context) error {
	snap, err := s.open(s.record.Snapshot)
	if err != nil {
		return err
	}
	defer s.manager.releaseSnapshot(snap)
	return s.restart(ctx, snap, s.record, start{
		waking: machine.AsItWas, what: "sandbox " + s.id, advice: "branch it to a tag, and boot that with fork --cold",
	})
}

// open opens a snapshot that the sandbox is keeping.
func (s *Sandbox) open(id store.Blob) (*store.Snapshot, error) {
	snap, err := s.manager.store.AcquireID(id)
	if err != nil {
		return nil, s.damaged(err)
	}
	return snap, nil
}

func (s *Sandbox) damaged(err error) error {
	return store.Damaged("the stored state of sandbox "+s.id, err, "roll it back to a snapshot, or remove it")
}

// Rollback replaces the sandbox's machine, in whatever state, with a child of a
// snapshot. If it fails, the sandbox is as it was.
func (s *Sandbox) Rollback(ctx context.Context, tag string) (api.Sandbox, error) {
	defer s.busy()()
	snap, err := s.manager.acquire(ctx, store.Key{Tenant: s.tenant, Name: tag})
	if err != nil {
		return api.Sandbox{}, err
	}
	defer s.manager.releaseSnapshot(snap)
	err = s.inTurn(ctx, func() error {
		next := s.record
		cold := next.Options.Cold && !s.manager.keepsMemory(ctx, snap)
		next.descendFrom(tag, snap, cold)
		return s.restart(ctx, snap, next, startFrom(tag, cold))
	})
	return s.Info(), err
}

// restart starts the sandbox's next machine, and only then ends its last.
func (s *Sandbox) restart(ctx context.Context, snap *store.Snapshot, next record, st start) error {
	if next.Suspended != "" && !next.interrupted() && next.pastDeadline() {
		next.Options.DeadlineUnix = 0
	}
	next.Generation++
	next.Suspended, next.KeptNS, next.Recovery = "", 0, ""
	l, err := s.manager.launcher(ctx, snap, &next, st)
	if err != nil {
		return err
	}
	l.gate = s.gate
	if s.life != nil {
		l.options.Replaces = s.life.Machine
	}
	child, err := l.launch(ctx, s.id)
	if err != nil {
		return err
	}
	if st.diskOf != "" {
		next.Recovery = recoveredWarning
		if child.Warning != "" {
			next.Recovery += "; " + child.Warning
		}
	}
	// become gives up the last machine or the suspended state, so a hold must no longer end this one.
	err = child.KeepWhenHeld()
	if err == nil {
		err = s.become(next, child, "rolled back")
	}
	if err != nil {
		s.manager.end(child)
		return err
	}
	child.AwaitLocks()
	return nil
}

// rewrite makes a change to the record alone last. It needs the turn.
func (s *Sandbox) rewrite(next record) error {
	if err := next.publish(s.manager.sandboxDir(s.id)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record = next
	return nil
}

// become makes a change last, and then ends the machine that it replaces.
func (s *Sandbox) become(next record, l *life, what string) error {
	if err := next.publish(s.manager.sandboxDir(s.id)); err != nil {
		return err
	}
	kept := s.kept
	s.kept = next.hold(s.manager.store)
	s.mu.Lock()
	was, old := s.record, s.life
	if s.record, s.life = next, l; old != nil {
		old.ended = what
	}
	s.armLocked()
	s.mu.Unlock()
	s.manager.end(old, kept...)
	if old == nil {
		s.place(was).KillUnanswering()
	}
	s.place(was).Clear()
	s.announceSince(was)
	s.watchOver(l)
	return nil
}

// end destroys a machine, which may be nil, and frees the blobs that only it
// and the holds were using.
func (m *Manager) end(l *life, holds ...*store.Hold) {
	unused := false
	if l != nil {
		l.Destroy()
		holds = append(holds, l.lastHold)
		unused = l.origin != nil && l.origin.Release()
	}
	for _, h := range holds {
		unused = h.Release() || unused
	}
	if unused {
		m.store.Collect()
	}
}

// retire waits for a branch that is still reading the machine, and then runs f.
// Later calls find the sandbox gone.
func (s *Sandbox) retire(what string, f func()) {
	s.mu.Lock()
	s.gone = true
	s.mu.Unlock()
	s.doom(api.Errorf(api.CodeNotRunning, "sandbox %s was %s during the call", s.id, what))
	s.renew(0)
	s.forwards.close()
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if s.mu.Lock(); s.life != nil {
		s.life.ended = what
	}
	s.mu.Unlock()
	f()
}

func (s *Sandbox) destroy() {
	s.dropRecord() // others find it gone already, and a branch may keep the turn for long
	s.retire("removed", s.destroyInTurn)
}

// dropRecord has a later daemon finish a removal that is cut short. The record of
// a suspended sandbox or a durable disk must not outlast its blobs in a power cut.
func (s *Sandbox) dropRecord() {
	dir := s.manager.sandboxDir(s.id)
	if r, _ := s.state(); os.Remove(filepath.Join(dir, recordName)) == nil && r.outlastsMachine() {
		_ = durable.SyncDir(dir) // at worst it comes back damaged, and can be removed again
	}
}

func (s *Sandbox) destroyInTurn() {
	s.dropRecord()
	if s.manager.end(s.life, s.kept...); s.life == nil {
		s.place(s.record).KillUnanswering()
	}
	s.place(s.record).Clear() // a machine that ended while no daemon ran has left its cgroup
	os.RemoveAll(s.manager.sandboxDir(s.id))
}

// release leaves the sandbox, and its blobs, to the next daemon.
func (s *Sandbox) release() {
	s.retire("left by its daemon", func() {
		switch ephemeral := s.manager.config.Ephemeral; {
		case ephemeral && !s.record.outlastsMachine():
			s.destroyInTurn()
			return
		case s.life == nil:
			return
		case ephemeral:
			s.life.Kill() // its workspace's next resume boots the disk
		default:
			s.life.Release()
		}
		s.life.Disconnect()
		s.life.AwaitVolumes()
	})
}
