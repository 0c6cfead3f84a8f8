package sandbox

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/store"
)

// Create forks sandboxes. When it returns, all are ready for a command, or
// none exists.
func (m *Manager) Create(ctx context.Context, tenant string, request api.CreateRequest) ([]api.Sandbox, error) {
	template, err := m.newRecord(tenant, request.CreateOptions)
	if err != nil {
		return nil, err
	}
	return m.create(ctx, template, request.SnapshotTag, request.N)
}

func (m *Manager) create(ctx context.Context, template record, tag string, n *int) ([]api.Sandbox, error) {
	return m.spawn(ctx, template.Tenant, n, func() (*launcher, error) { return m.launcherOf(ctx, template, tag) })
}

// launcherOf opens a tag. The caller releases the launcher's snapshot.
func (m *Manager) launcherOf(ctx context.Context, template record, tag string) (*launcher, error) {
	k := store.Key{Tenant: template.Tenant, Name: tag}
	snap, err := m.acquire(ctx, k)
	if err != nil {
		return nil, err
	}
	cold := template.Options.Cold && (template.Workspace == "" || !m.keepsMemory(ctx, snap))
	template.descendFrom(tag, snap, cold)
	l, err := m.owningLauncher(ctx, snap, &template, startFrom(tag, cold))
	if err == nil && !l.options.Durable { // a pool's children have no durable disk
		l.pool = m.pools.get(k)
	}
	return l, err
}

// spawn makes room for count sandboxes, and starts them with what prepare
// returns. It releases that launcher's snapshot.
func (m *Manager) spawn(ctx context.Context, tenant string, count *int, prepare func() (*launcher, error)) ([]api.Sandbox, error) {
	n := *cmp.Or(count, new(1))
	if n < 1 || n > api.MaxForks {
		return nil, invalid("n is %d: give 1 to %d", n, api.MaxForks)
	}
	if err := m.reserve(tenant, n); err != nil {
		return nil, err
	}
	children, asked := make([]*Sandbox, n), time.Now()
	l, err := prepare()
	if err != nil {
		return m.admit(tenant, children, err)
	}
	defer m.releaseSnapshot(l.snap)
	l.snap.ExpectChildren(n)
	group, groupCtx := errgroup.WithContext(ctx)
	for i := range children {
		group.Go(func() (err error) {
			child := l.pool.take(groupCtx, l)
			if child == nil {
				child, err = l.launch(groupCtx, "")
			}
			if err != nil {
				return err
			}
			children[i] = m.newSandbox(child.ID, l.record, child)
			child.forkTime = time.Since(asked)
			return child.KeepWhenHeld() // it may have to wait for its siblings and its record
		})
	}
	return m.admit(tenant, children, cmp.Or(group.Wait(), context.Cause(ctx)))
}

// admit ends a reservation. It lists the children, or with err destroys them.
func (m *Manager) admit(tenant string, children []*Sandbox, err error) ([]api.Sandbox, error) {
	for i := 0; i < len(children) && err == nil; i++ {
		err = children[i].record.create(m.sandboxDir(children[i].id))
	}
	if err != nil {
		var destroyed sync.WaitGroup
		for _, s := range children {
			if s != nil {
				destroyed.Go(s.destroy)
			}
		}
		destroyed.Wait()
	}
	m.mu.Lock()
	if m.reserved -= len(children); err != nil {
		defer m.mu.Unlock()
		m.addLocked(use{tenant, sandboxesUsed}, -len(children))
		return nil, err
	}
	for _, s := range children {
		s.turn <- struct{}{} // nobody else has it yet, and its creation must be its first change
		m.sandboxes[s.id] = s
	}
	m.mu.Unlock()
	list := make([]api.Sandbox, len(children))
	for i, s := range children {
		s.renew(0)
		list[i] = s.Info()
		m.metrics.fork.Observe(s.life.forkTime.Seconds())
		s.announce(api.Change{Kind: api.ChangeSandboxCreated, DurationMS: milliseconds(s.life.forkTime)})
		s.watchOver(s.life)
		<-s.turn
	}
	return list, nil
}
