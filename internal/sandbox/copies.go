package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/pack"
	"github.com/forkd-go/forkd/internal/store"
)

// For a call that came through a gateway, the cluster's registry says what a tag
// names. A tag in the store is then a copy, which may be stale, or else the
// node's own: one that was made without a gateway, and is yet to be published.

// repository returns nil for a call that came through no gateway.
func (m *Manager) repository(ctx context.Context) (*pack.Repository, error) {
	h := hop.From(ctx)
	if h == nil {
		return nil, nil
	}
	known, ok := m.node.repositories.Load(h.Registry.Repository)
	if !ok {
		opened, err := pack.OpenRepository(m.config.Registries, h.Registry.Repository)
		if err != nil {
			return nil, err
		}
		known, _ = m.node.repositories.LoadOrStore(h.Registry.Repository, opened)
	}
	r := known.(*pack.Repository)
	r.SetLogin(h.Registry.Login)
	return r, nil
}

func (m *Manager) copyPath(k store.Key) string {
	return filepath.Join(m.config.Home.CopyDir(), k.Tenant, k.Name)
}

// A copyNote is a stored format: a file for each tenant and tag.
type copyNote struct {
	// Repository is the identity of the one that the copy is of.
	Repository string       `json:"repository"`
	Digest     store.Digest `json:"digest"`
	// Replaced is the copy before it, so that neither can pass for the node's own after a crash.
	Replaced store.Digest `json:"replaced,omitempty"`
}

func (m *Manager) noteOf(k store.Key) (note copyNote) {
	data, _ := os.ReadFile(m.copyPath(k))
	_ = json.Unmarshal(data, &note) // without it the tag is the node's own, and isn't dropped
	return note
}

// local returns what the store has under a key, if anything, and whether that is the node's own.
func (m *Manager) local(k store.Key) (id store.Blob, own bool) {
	id, err := m.store.Resolve(k)
	if err != nil {
		return store.Blob{}, false
	}
	note := m.noteOf(k)
	return id, id.Digest != note.Digest && id.Digest != note.Replaced
}

// keepCopy needs the key's lock.
func (m *Manager) keepCopy(k store.Key, id store.Blob, repository string) error {
	note := copyNote{Repository: repository, Digest: id.Digest}
	if old, own := m.local(k); !own {
		note.Replaced = old.Digest
	}
	data, err := json.Marshal(note)
	if err == nil {
		err = durable.MkdirAll(filepath.Dir(m.copyPath(k)))
	}
	if err == nil {
		err = durable.WriteFile(m.copyPath(k), data)
	}
	if err == nil {
		err = m.store.Tag(k, id, true)
	}
	m.changed(k)
	return err
}

// changed is for a tag whose change is no news to the cluster's callers.
func (m *Manager) changed(k store.Key) {
	m.node.generation.Add(1)
	m.pools.moved(k.Name)
}

func (m *Manager) dropCopy(k store.Key) error {
	defer m.changed(k)
	if _, err := m.store.Remove(k, store.Force); err != nil && api.CodeOf(err) != api.CodeNotFound {
		return err
	}
	_ = os.Remove(m.copyPath(k)) // it says nothing without its tag
	return nil
}

func (m *Manager) push(ctx context.Context, r *pack.Repository, k store.Key, id store.Blob, replace bool) (*hop.Pin, error) {
	e, err := m.store.ExportID(k, id)
	if err != nil {
		return nil, err
	}
	defer e.Close()
	artifact, err := r.Push(ctx, e, replace)
	return &hop.Pin{Tenant: k.Tenant, Tag: k.Name, Artifact: artifact, ID: id}, err
}

// publish needs the key's lock, and the manifest to be kept.
func (m *Manager) publish(ctx context.Context, r *pack.Repository, k store.Key, id store.Blob, replace bool) (*hop.Pin, error) {
	identity, err := r.Identity(ctx)
	if err != nil {
		return nil, err
	}
	pin, err := m.push(ctx, r, k, id, replace)
	if err != nil {
		return nil, err
	}
	return pin, m.keepCopy(k, id, identity)
}

func lookUp(ctx context.Context, r *pack.Repository, k store.Key) (*hop.Pin, error) {
	e, err := r.Lookup(ctx, k)
	if e == nil {
		return nil, err
	}
	return &hop.Pin{Tenant: k.Tenant, Tag: k.Name, Artifact: e.Artifact, ID: e.ID}, nil
}

// name tags a manifest that the caller is keeping. In a cluster it is published
// first, so that a failure leaves no tag.
func (m *Manager) name(ctx context.Context, k store.Key, id store.Blob, replace bool) error {
	r, err := m.repository(ctx)
	if err != nil {
		return err
	} else if r == nil {
		return m.store.Tag(k, id, replace)
	}
	unlock, err := m.node.tags.Lock(ctx, k)
	if err != nil {
		return err
	}
	defer unlock()
	_, err = m.publish(ctx, r, k, id, replace)
	return err
}

// vacate readies a key for a new snapshot. With refuse, the cluster must have none there.
func (m *Manager) vacate(ctx context.Context, k store.Key, refuse bool) error {
	r, err := m.repository(ctx)
	if r == nil {
		return err
	}
	pin, err := m.sync(ctx, r, k)
	if pin != nil && refuse {
		return store.Taken(k.Name)
	}
	return err
}

// sync returns what the cluster has under a key, or nil. The store then has that
// there, or nothing.
func (m *Manager) sync(ctx context.Context, r *pack.Repository, k store.Key) (*hop.Pin, error) {
	unlock, err := m.node.tags.Lock(ctx, k)
	if err != nil {
		return nil, err
	}
	defer unlock()
	return m.agree(ctx, r, k, false)
}

// agree is sync, and needs the key's lock. With reuse it leaves a stale copy, whose
// layers may spare the pull of what has replaced it.
func (m *Manager) agree(ctx context.Context, r *pack.Repository, k store.Key, reuse bool) (*hop.Pin, error) {
	pin, err := lookUp(ctx, r, k)
	hold, errHold := m.store.HoldTag(k)
	defer m.end(nil, hold)
	if err != nil || errHold != nil { // a damaged tag is replaced like a missing one
		return pin, err
	}
	identity, err := r.Identity(ctx)
	if err != nil {
		return nil, err
	}
	_, own := m.local(k)
	note := m.noteOf(k)
	known := note.Repository == identity // or else the node may have the last copy
	switch stale := pin == nil || pin.ID != hold.ID; {
	case !stale && (own || !known):
		return pin, m.keepCopy(k, hold.ID, identity)
	case !stale, !own && known && reuse && pin != nil:
		return pin, nil
	case !own && known:
		return pin, m.dropCopy(k)
	case pin == nil:
		return m.publish(ctx, r, k, hold.ID, false)
	case own && known && note.Digest == pin.ID.Digest, // it has replaced here just what the cluster has
		m.workspaces.checkUnneeded(k) != nil: // a workspace's node has its latest state
		return m.publish(ctx, r, k, hold.ID, true)
	}
	aside := store.Key{Tenant: k.Tenant, Name: k.Name[:min(len(k.Name), 50)] + "." + hop.LayerName(hold.ID)}
	slog.Warn("the cluster has another snapshot of this name, so the node's own is renamed", "tenant", k.Tenant, "tag", k.Name, "to", aside.Name)
	if err := m.store.Tag(aside, hold.ID, true); err != nil {
		return nil, err
	}
	return pin, m.dropCopy(k)
}

// fetch returns what a name stands for in the cluster, which is pulled if the
// store lacks it. The caller gives the hold to end.
func (m *Manager) fetch(ctx context.Context, r *pack.Repository, k store.Key) (store.Key, *store.Hold, error) {
	keys := []store.Key{k}
	if m.tenant(k.Tenant).Shares(k.Name) {
		keys = append(keys, store.Key{Tenant: api.Operator, Name: k.Name})
	}
	for _, k := range keys {
		if hold, err := m.fetchKey(ctx, r, k); hold != nil || err != nil {
			return k, hold, err
		}
	}
	return k, nil, store.NotFound(k.Name)
}

// fetchKey returns no hold if the cluster has nothing under the key.
func (m *Manager) fetchKey(ctx context.Context, r *pack.Repository, k store.Key) (_ *store.Hold, err error) {
	errWriting := m.writing.await(ctx, k)
	pin := hop.From(ctx).Pin
	if pin == nil || pin.Tag != k.Name {
		if pin, err = lookUp(ctx, r, k); err != nil {
			return nil, err
		}
	} else if pin.Tenant != k.Tenant {
		pin = nil
	}
	if errWriting != nil && (pin == nil || !m.writing.forget(k)) { // another node has made what failed here
		return nil, errWriting
	}
	if id, own := m.local(k); pin == nil && id == (store.Blob{}) {
		return nil, nil
	} else if !own {
		if hold := m.holdIf(k, pin); hold != nil {
			return hold, nil
		}
	}

	unlock, err := m.node.tags.Lock(ctx, k) // so the first of many creates pulls for all
	if err != nil {
		return nil, err
	}
	defer unlock()
	if id, own := m.local(k); own || pin == nil || id != pin.ID {
		now, err := m.agree(ctx, r, k, true) // nothing is published or dropped on old news
		if err != nil {
			return nil, err
		} else if own || pin == nil {
			pin = now
		}
	}
	if hold := m.holdIf(k, pin); hold != nil || pin == nil {
		return hold, nil
	}
	identity, err := r.Identity(ctx)
	if err != nil {
		return nil, err
	}
	hold, err := m.obtain(ctx, r, k.Tenant, *pin)
	if err != nil {
		return nil, err
	}
	if err := m.keepCopy(k, pin.ID, identity); err != nil {
		m.end(nil, hold)
		return nil, err
	}
	return hold, nil
}

// holdIf holds a tag that names what a pin does.
func (m *Manager) holdIf(k store.Key, pin *hop.Pin) *store.Hold {
	hold, err := m.store.HoldTag(k)
	if err == nil && pin != nil && hold.ID == pin.ID {
		return hold
	}
	m.end(nil, hold)
	return nil
}

// obtain holds a snapshot of the registry's, with no tag.
func (m *Manager) obtain(ctx context.Context, r *pack.Repository, tenant string, pin hop.Pin) (hold *store.Hold, err error) {
	if snap, err := m.store.AcquireID(pin.ID); err == nil {
		defer m.releaseSnapshot(snap)
		return m.store.Hold(pin.ID), nil
	}
	err = r.Pull(ctx, pin.Artifact, pack.Destination{
		Store: m.store, Tenant: tenant, ImportOptions: api.ImportOptions{Replace: true},
		Admit: func(bytes int64) (func(), error) { return func() {}, m.checkDiskFor(bytes) },
		Keep: func(_ store.Key, id store.Blob) error {
			if id != pin.ID {
				return api.Errorf(api.CodeRegistry, "the cluster's registry gave %s for %s", id.Digest, pin.ID.Digest)
			}
			hold = m.store.Hold(id)
			return nil
		},
	})
	return hold, err
}

// Sync makes tags agree with the cluster's registry.
func (m *Manager) Sync(ctx context.Context, keys []store.Key) (problems []api.Problem, err error) {
	r, err := m.repository(ctx)
	if err != nil {
		return nil, err
	}
	for _, k := range keys {
		if err = cmp.Or(api.CheckTag(k.Tenant), api.CheckTag(k.Name)); err != nil {
			return nil, err
		}
		// A pool needs the new one at once, and a branch that failed may have been made elsewhere.
		if m.writing.await(ctx, k) != nil || m.pools.get(k) != nil {
			var hold *store.Hold
			hold, err = m.fetchKey(ctx, r, k)
			m.end(nil, hold)
		} else {
			_, err = m.sync(ctx, r, k)
		}
		if api.CodeOf(err) == api.CodeRegistry || ctx.Err() != nil {
			return nil, err // the others would fare no better
		} else if err != nil {
			problems = append(problems, api.Problem{Tag: k.Name, Error: err.Error()})
		}
	}
	return problems, nil
}

// unpublish removes a tag from the cluster. The gateway has looked at its dependents.
func (m *Manager) unpublish(ctx context.Context, r *pack.Repository, k store.Key) error {
	unlock, err := m.node.tags.Lock(ctx, k)
	if err != nil {
		return err
	}
	defer unlock()
	pin, err := lookUp(ctx, r, k)
	if _, own := m.local(k); err == nil && !m.writing.forget(k) && !own && pin == nil {
		err = store.NotFound(k.Name)
	} else if pin != nil {
		err = r.Remove(ctx, k)
	}
	if err == nil {
		err = m.dropCopy(k)
	}
	if err == nil {
		m.announceSnapshot(api.ChangeSnapshotRemoved, k, 0)
	}
	return err
}

// checkOutside keeps a tenant's push or pull from the cluster's repository. Another
// name for the registry gets round this, so its login is the real guard.
func (m *Manager) checkOutside(ctx context.Context, tenant, reference string) error {
	r, err := m.repository(ctx)
	if r != nil && tenant != api.Operator && r.Has(reference) {
		return api.Errorf(api.CodeForbidden, "that repository is the cluster's own, which only the operator may name: give another")
	}
	return err
}
