package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/store"
)

// departGrace is how long the calls in progress have to end, before a move breaks them.
const departGrace = 3 * time.Second

// ErrMoving is the cause of a call's failure when the sandbox is on its way to another node.
var ErrMoving = errors.New("is being moved to another node")

func beingMoved(id string) error {
	return api.Errorf(api.CodeConflict, "sandbox %s %w: call it through a gateway, which waits for that", id, ErrMoving)
}

func (s *Sandbox) moving() *hop.Move {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.move
}

func (s *Sandbox) setMove(move *hop.Move) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.move = move
}

// beginMove and Manager.unlist exclude each other: a sandbox is either moved or removed.
func (s *Sandbox) beginMove(move *hop.Move) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.gone:
		return NoSandbox(s.id)
	case s.move != nil:
		return beingMoved(s.id)
	}
	s.move = move
	return nil
}

// storeMove needs the turn. A nil move ends one.
func (s *Sandbox) storeMove(move *hop.Move) error {
	next := s.record
	next.Move = move
	err := s.rewrite(next)
	if err == nil {
		s.setMove(move)
	}
	return err
}

func checkPortable(id string, o api.CreateOptions) error {
	if len(o.Volumes) > 0 {
		return api.Errorf(api.CodeUnsupported, "sandbox %s has volumes, which are folders of its node: it can't go to another", id)
	}
	return nil
}

// parcel pushes the snapshots that the caller is keeping.
func (m *Manager) parcel(ctx context.Context, move hop.Move, r record, ids ...store.Blob) (p hop.Parcel, err error) {
	repository, err := m.repository(ctx)
	if err != nil {
		return p, err
	}
	for i, id := range ids {
		pin, err := m.push(ctx, repository, move.Transit()[i], id, true)
		if err != nil {
			return p, err
		}
		p.Snapshots = append(p.Snapshots, *pin)
	}
	p.Move = move
	p.Record, err = json.Marshal(r)
	return p, err
}

// Depart begins a move. Whether or not it succeeds, Conclude ends that.
func (m *Manager) Depart(ctx context.Context, move hop.Move) (p hop.Parcel, err error) {
	unlock, err := m.node.moves.Lock(ctx, move.ID)
	if err != nil {
		return p, err
	}
	defer unlock()
	s, err := m.Get(move.Tenant, move.ID)
	if err != nil {
		return p, err
	}
	r, _ := s.state()
	if err := cmp.Or(checkMove(move), checkPortable(s.id, r.Options)); err != nil {
		return p, err
	}
	if err := s.beginMove(&move); err != nil {
		return p, err
	}
	s.awaitCalls(ctx)
	var space json.RawMessage
	if k := (store.Key{Tenant: s.tenant, Name: r.Workspace}); k.Name != "" {
		unlock, err := m.workspaces.lock(ctx, k)
		if err != nil {
			return p, err
		}
		defer unlock()
		if w, err := m.workspaces.read(k); err != nil && api.CodeOf(err) != api.CodeNotFound {
			return p, err
		} else if w.Sandbox == s.id {
			space, _ = json.Marshal(w) // it was JSON
		}
	}
	err = s.inTurn(ctx, func() error {
		if err := s.suspendInTurn(ctx, byMove); err != nil {
			return err
		}
		r = s.record
		return s.storeMove(&move)
	})
	if err == nil {
		p, err = m.parcel(ctx, move, r, r.Snapshot, r.Base)
	}
	p.Workspace = space
	return p, err
}

// Admit is Absence for a request that is about to be served. A move that begins later gives it time, until done.
func (m *Manager) Admit(t hop.Thing) (absent string, done func()) {
	id := t.ID
	if id == "" {
		w, _ := m.workspaces.read(store.Key{Tenant: t.Tenant, Name: t.Workspace}) // Absence says what is wrong
		id = w.Sandbox
	}
	s, _ := m.Get(t.Tenant, id)
	if s == nil {
		return m.Absence(t), func() {}
	}
	count := func(n int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.admitted += n
	}
	count(+1) // first, so that either it sees the move or the move sees it
	return m.Absence(t), func() { count(-1) }
}

func (s *Sandbox) awaitCalls(ctx context.Context) {
	for start := time.Now(); time.Since(start) < departGrace && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		s.mu.Lock()
		calls := s.calls + s.admitted
		s.mu.Unlock()
		if calls == 0 {
			return
		}
	}
}

// inMove runs f in the turn of a sandbox that a move has. It reports whether there is one.
func (m *Manager) inMove(ctx context.Context, move hop.Move, f func(*Sandbox) error) (found bool, err error) {
	unlock, err := m.node.moves.Lock(ctx, move.ID)
	if err != nil {
		return false, err
	}
	defer unlock()
	s, _ := m.Get(move.Tenant, move.ID)
	if s == nil || s.moving() == nil || s.moving().Name != move.Name {
		return false, nil
	}
	return true, f(s)
}

// Commit notes the target, which alone can say from now on whether it took the sandbox.
func (m *Manager) Commit(ctx context.Context, move hop.Move) error {
	found, err := m.inMove(ctx, move, func(s *Sandbox) error {
		return s.inAnyTurn(ctx, func() error { return s.storeMove(&move) })
	})
	if !found && err == nil {
		return api.Errorf(api.CodeConflict, "the move of sandbox %.80s was called off: drain again", move.ID)
	}
	return err
}

// Conclude ends a move, unless that has been done.
func (m *Manager) Conclude(ctx context.Context, o hop.Outcome) error {
	_, err := m.inMove(ctx, o.Move, func(s *Sandbox) error {
		ctx := context.WithoutCancel(ctx)
		if to := s.moving().To; to != "" && to != o.To {
			return api.Errorf(api.CodeConflict, "sandbox %s has been offered to another node meanwhile: drain again", s.id)
		} else if o.Taken {
			return m.forget(s)
		}
		defer s.busy()()
		return s.inAnyTurn(ctx, func() error {
			if s.record.Move == nil {
				s.setMove(nil)
			} else if err := s.storeMove(nil); err != nil {
				return err
			}
			s.wakeAfterMove(ctx)
			return nil
		})
	})
	return err
}

// wakeAfterMove needs the turn.
func (s *Sandbox) wakeAfterMove(ctx context.Context) {
	if !s.record.interrupted() {
		return
	}
	if err := s.resumeInTurn(ctx); err != nil {
		slog.Warn("a sandbox stays suspended after a move, until its next call", "id", s.id, "error", err)
	}
}

// forget drops a sandbox that another node has now, with its workspace. It tells no watcher.
func (m *Manager) forget(s *Sandbox) error {
	if err := m.workspaces.forget(s.moving().Thing); err != nil {
		return err
	}
	m.mu.Lock()
	m.node.removed.Put(s.id, departure{s.tenant, hop.Moved})
	delete(m.sandboxes, s.id)
	m.addLocked(use{s.tenant, sandboxesUsed}, -1)
	m.mu.Unlock()
	s.destroy()
	return nil
}

// forget removes the record of a workspace, if it is that of the sandbox.
func (ws *Workspaces) forget(t hop.Thing) error {
	k := store.Key{Tenant: t.Tenant, Name: t.Workspace}
	if w, err := ws.read(k); err != nil || w.Sandbox != t.ID {
		return nil
	}
	defer ws.manager.node.generation.Add(1)
	if err := durable.Remove(ws.path(k)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Offer pushes a sandbox as it is now, for its children to start on any node.
func (m *Manager) Offer(ctx context.Context, f hop.Fork) (p hop.Parcel, err error) {
	s, err := m.Get(f.Tenant, f.ID)
	if err != nil {
		return p, err
	}
	template, err := m.newRecord(s.tenant, f.Options.Inherit(s.Info()))
	if err = cmp.Or(err, checkMove(f.Move), checkPortable(s.id, template.Options)); err != nil {
		return p, err
	}
	c, hold, err := s.captureForFork(ctx, &template, f.Options.Cold)
	if err != nil {
		return p, err
	}
	defer m.end(nil, hold)
	txn := m.store.Begin()
	defer txn.Close()
	if template.Base, err = txn.Seal(c.id); err != nil {
		return p, err
	}
	m.keepAWhile(m.store.Hold(template.Base))
	return m.parcel(ctx, f.Move, template, template.Base)
}
