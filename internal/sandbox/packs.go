package sandbox

import (
	"cmp"
	"context"
	"io"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/pack"
	"github.com/forkd-go/forkd/internal/store"
)

func (m *Manager) export(ctx context.Context, tenant, tag string) (*store.Export, error) {
	k, hold, err := m.find(ctx, store.Key{Tenant: tenant, Name: tag})
	if err != nil {
		return nil, err
	} else if hold == nil {
		return m.store.Export(k)
	}
	defer m.end(nil, hold)
	return m.store.ExportID(k, hold.ID)
}

// Pack writes a snapshot's pack to w.
func (m *Manager) Pack(ctx context.Context, tenant, tag string, notes api.PackNotes, w io.Writer) error {
	e, err := m.export(ctx, tenant, tag)
	if err != nil {
		return err
	}
	defer e.Close()
	return pack.Write(ctx, w, e, notes)
}

// Push sends a snapshot to an OCI registry.
func (m *Manager) Push(ctx context.Context, tenant, tag string, request api.PushRequest, report api.Reporter) (_ api.PushResult, err error) {
	if request.RegistryAuth, err = m.registryAuth(tenant, request.RegistryAuth); err != nil {
		return api.PushResult{}, err
	} else if err := m.checkOutside(ctx, tenant, request.Target); err != nil {
		return api.PushResult{}, err
	}
	e, err := m.export(ctx, tenant, tag)
	if err != nil {
		return api.PushResult{}, err
	}
	defer e.Close()
	return pack.Push(ctx, m.config.Registries, e, request, report)
}

func (m *Manager) destination(ctx context.Context, tenant string, options api.ImportOptions) pack.Destination {
	h := hop.From(ctx)
	to := pack.Destination{Store: m.store, Tenant: tenant, ImportOptions: options, Await: func(k store.Key) error {
		_ = m.writing.await(ctx, k) // a branch that failed leaves its tag free
		return cmp.Or(context.Cause(ctx), m.vacate(ctx, k, false))
	}, Admit: func(bytes int64) (done func(), err error) {
		if err := m.checkDiskFor(bytes); err != nil {
			return nil, err
		}
		if h == nil {
			return m.countBytes(tenant, bytes)
		} else if h.StoreRoom != nil && bytes >= *h.StoreRoom {
			return nil, api.Errorf(api.CodeCapacity, "the snapshot takes %d MiB, and tenant %s has room for %d: remove some, or ask for a higher max_store_mib", bytes>>20, tenant, *h.StoreRoom>>20)
		}
		return func() {}, nil
	}}
	if h != nil {
		to.Keep = func(k store.Key, id store.Blob) error { return m.name(ctx, k, id, options.Replace) }
	}
	return to
}

// Unpack stores the snapshot in a pack. If it fails, the store is as it was.
func (m *Manager) Unpack(ctx context.Context, tenant string, source io.Reader, options api.ImportOptions) (api.Snapshot, error) {
	done, err := m.roomFor(ctx, store.Key{Tenant: tenant, Name: options.Tag}, buildsBusy)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	arrived, err := pack.Unpack(ctx, source, m.destination(ctx, tenant, options))
	if err != nil {
		return api.Snapshot{}, err
	}
	return m.describeArrived(ctx, arrived, nil)
}

// Pull stores a snapshot from an OCI registry. If it fails, the store is as it was.
func (m *Manager) Pull(ctx context.Context, tenant string, request api.PullRequest, report api.Reporter) (api.Snapshot, error) {
	auth, err := m.registryAuth(tenant, request.RegistryAuth)
	if err = cmp.Or(err, m.checkOutside(ctx, tenant, request.Source)); err != nil {
		return api.Snapshot{}, err
	}
	done, err := m.roomFor(ctx, store.Key{Tenant: tenant, Name: request.Tag}, buildsBusy)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	to := m.destination(ctx, tenant, request.ImportOptions)
	arrived, err := pack.Pull(ctx, m.config.Registries, request.Source, auth, to, report)
	if err != nil {
		return api.Snapshot{}, err
	}
	return m.describeArrived(ctx, arrived, report)
}

// describeArrived chooses the engine as a fork would, so a host that has no
// kernel of its own needn't download one.
func (m *Manager) describeArrived(ctx context.Context, arrived pack.Arrived, report api.Reporter) (api.Snapshot, error) {
	m.writing.forget(arrived.Key)
	m.announceSnapshot(api.ChangeSnapshotReady, arrived.Key, 0)
	_, _ = m.engines.host(ctx, &guestFiles{arrived.Manifest.Kernel, arrived.Manifest.Initramfs}, report) // with no engine, it isn't bootable
	return m.describeKey(ctx, arrived.Key)
}
