package sandbox

import (
	"context"
	"maps"
	"slices"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/store"
)

// Verify hashes some of a tenant's snapshots or, with no tags, all that it has stored.
func (m *Manager) Verify(ctx context.Context, tenant string, tags []string) (api.Verified, error) {
	report, v := api.Verified{Problems: []api.Problem{}}, m.store.NewVerifier()
	keys, err := m.store.Tags(tenant)
	if len(tags) > 0 {
		keys = nil
	}
	for _, tag := range tags {
		keys = append(keys, m.visible(store.Key{Tenant: tenant, Name: tag}))
		if _, err := m.resolve(ctx, keys[len(keys)-1]); err != nil && api.CodeOf(err) != api.CodeCorrupt {
			return report, err
		}
	}
	if err != nil {
		return report, err
	}
	for _, k := range keys {
		if err := v.Tag(ctx, k); err == nil || api.CodeOf(err) != api.CodeNotFound || len(tags) > 0 {
			if report.Snapshots++; err != nil {
				report.Problems = append(report.Problems, api.Problem{Tag: k.Name, Error: err.Error()})
			}
		}
	}
	for _, s := range m.owned(tenant) {
		if r, l := s.state(); len(tags) > 0 || !l.running() && !r.outlastsMachine() {
			continue
		}
		report.Sandboxes++
		if err := s.verify(ctx, v); err != nil {
			report.Problems = append(report.Problems, api.Problem{Sandbox: s.id, Error: s.damaged(err).Error()})
		}
	}
	report.Files, report.Bytes = v.Blobs, v.Bytes
	return report, context.Cause(ctx)
}

func (s *Sandbox) verify(ctx context.Context, v *store.Verifier) error {
	holds := s.holdRecord()
	defer s.manager.end(nil, holds...)
	for _, h := range holds {
		if err := v.Manifest(ctx, h.ID); err != nil {
			return err
		}
	}
	return nil
}

// holdRecord keeps what the record names, unless the sandbox is going.
func (s *Sandbox) holdRecord() []*store.Hold {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gone {
		return nil
	}
	return s.record.hold(s.manager.store)
}

// Cleanup removes a tenant's failed sandboxes and branches, and what the store
// doesn't need.
func (m *Manager) Cleanup(tenant string) (api.Cleaned, error) {
	report, before := api.Cleaned{Sandboxes: []string{}, Branches: []string{}}, m.store.Freed()
	for _, s := range m.owned(tenant) {
		if m.removeIfFailed(s) {
			report.Sandboxes = append(report.Sandboxes, s.id)
		}
	}
	for _, tag := range slices.Sorted(maps.Keys(m.writing.list(tenant))) {
		if m.writing.forget(store.Key{Tenant: tenant, Name: tag}) {
			report.Branches = append(report.Branches, tag)
			m.announceSnapshot(api.ChangeSnapshotRemoved, store.Key{Tenant: tenant, Name: tag}, 0)
		}
	}
	err := m.store.Cleanup()
	after := m.store.Freed()
	report.Files, report.FreedBytes = after.Files-before.Files, after.Bytes-before.Bytes
	return report, err
}
