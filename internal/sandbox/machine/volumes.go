package machine

import (
	"context"

	"github.com/forkd-go/forkd/internal/volume"
)

// Share serves volumes until the agent's client is closed. It comes before the
// first hello, at which a guest unmounts any that it hasn't been given. Share
// sets c.Journal.
func (m *Machine) Share(ctx context.Context, c volume.Config) error {
	if len(c.Volumes) == 0 {
		return nil
	}
	c.Journal = m.VolumeJournal()
	server, err := volume.Serve(ctx, m.Agent, c)
	m.volumes.Store(server)
	return err
}

// AwaitVolumes lets changes to volumes finish, once the agent's client is closed.
func (m *Machine) AwaitVolumes() { m.volumes.Load().Wait() }

// AwaitLocks lets the guest reclaim its locks, once the machine that it replaces has ended.
func (m *Machine) AwaitLocks() { m.volumes.Load().AwaitReclaim() }
