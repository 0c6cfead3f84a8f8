package sandbox

import (
	"context"
	"errors"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/store"
)

// Kill ends a sandbox and frees all that it held. A workspace's is suspended
// instead: only the deletion of the workspace destroys that.
func (m *Manager) Kill(ctx context.Context, tenant, id string) error {
	s, err := m.Get(tenant, id)
	if err != nil {
		return err
	}
	if r, _ := s.state(); r.Workspace != "" {
		if err := m.workspaces.kill(ctx, store.Key{Tenant: tenant, Name: r.Workspace}, s); !errors.Is(err, errDisposable) {
			return err
		}
	}
	return m.remove(s, "", nil)
}

// errSpared says that a sandbox no longer met the condition for its removal.
var errSpared = errors.New("the sandbox was spared")

// remove destroys a sandbox, even a workspace's, if unlist lets it.
func (m *Manager) remove(s *Sandbox, cause string, onlyIfLocked func() bool) error {
	err := m.unlist(s, onlyIfLocked)
	if err == nil {
		s.finishRemoval(cause)
	}
	return err
}

// unlist is the point at which a sandbox has gone, for later calls and for moves
// alike. The caller must then call finishRemoval, without the turn. onlyIfLocked,
// unless it is nil, decides under Sandbox.mu.
func (m *Manager) unlist(s *Sandbox, onlyIfLocked func() bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case m.sandboxes[s.id] != s:
		return NoSandbox(s.id)
	case s.move != nil: // it would come back on the other node
		return beingMoved(s.id)
	case onlyIfLocked != nil && !onlyIfLocked():
		return errSpared
	}
	s.gone = true
	m.node.removed.Put(s.id, departure{s.tenant, hop.Removed})
	delete(m.sandboxes, s.id)
	m.addLocked(use{s.tenant, sandboxesUsed}, -1)
	return nil
}

func (s *Sandbox) finishRemoval(cause string) {
	s.destroy()
	s.announce(api.Change{Kind: api.ChangeSandboxRemoved, Cause: cause})
}

// removeIfFailed reports whether it removed the sandbox. It spares one that a
// rollback is reviving now, and one that has a workspace's disk.
func (m *Manager) removeIfFailed(s *Sandbox) bool {
	if s.Info().State != api.StateFailed {
		return false
	}
	err := s.inTurn(context.Background(), func() error {
		if s.life.running() || s.record.Suspended != "" || s.hasDurableDisk(s.record) {
			return errSpared
		}
		return m.unlist(s, nil)
	})
	if err == nil {
		s.finishRemoval("")
	}
	return err == nil
}
