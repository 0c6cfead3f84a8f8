package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/store"
)

func branchMode(r api.BranchRequest) (string, error) {
	mode := r.Mode
	for older, set := range map[string]bool{api.ModeDiff: r.Diff, api.ModeLive: r.Live} {
		if set && mode != "" && mode != older {
			return "", invalid("%s conflicts with %.80s: give only mode", older, mode)
		} else if set {
			mode = older
		}
	}
	switch mode = cmp.Or(mode, api.ModeLive); {
	case mode != api.ModeLive && mode != api.ModeDiff && mode != api.ModeFull:
		return "", invalid("mode is %.80q: give live, diff or full", mode)
	case mode == api.ModeFull && r.ParentTag != "":
		return "", invalid("a full branch has no parent: leave out parent_tag, or the mode")
	case r.Replace && r.Wait != nil && !*r.Wait:
		return "", invalid("replace needs wait, or a failure would go unseen behind the old snapshot")
	}
	return mode, nil
}

// Branch snapshots the sandbox, which runs on.
func (s *Sandbox) Branch(ctx context.Context, r api.BranchRequest) (api.Snapshot, error) {
	m := s.manager
	mode, err := branchMode(r)
	if err != nil {
		return api.Snapshot{}, err
	}
	var parent *store.Parent
	if r.ParentTag != "" {
		id, err := m.resolve(ctx, store.Key{Tenant: s.tenant, Name: r.ParentTag})
		if err != nil {
			return api.Snapshot{}, err
		}
		parent = &store.Parent{Tag: r.ParentTag, Manifest: id.Digest}
	}
	key := store.Key{Tenant: s.tenant, Name: cmp.Or(r.Tag, "branch-"+s.id[:8]+"-"+strings.ToLower(rand.Text()[:6]))}
	if err := m.vacate(ctx, key, !r.Replace); err != nil {
		return api.Snapshot{}, err
	}
	done, err := m.roomFor(ctx, key, branchesBusy)
	if err != nil {
		return api.Snapshot{}, err
	}
	w, err := m.writing.claim(m.store, key, r.Replace, api.Snapshot{
		Tag: key.Name, Dir: m.store.Dir(), CreatedAtUnix: time.Now().Unix(), Engine: s.Info().Engine, BranchedFrom: s.id,
	})
	if err != nil {
		done()
		return api.Snapshot{}, err
	}
	m.announceSnapshot(api.ChangeSnapshotWriting, key, 0)
	// On another host or engine a branch can only boot cold, which loses what wasn't synced.
	h, work := how{live: mode == api.ModeLive, sync: true}, ctx
	if r.Wait != nil && !*r.Wait {
		h.resumed, work = func(pause time.Duration) { m.writing.acknowledge(w, milliseconds(pause)) }, context.WithoutCancel(ctx)
	}
	m.tasks.Go(func() {
		var pauseMS float64
		edit := func(txn *store.Txn, c *store.Manifest) (err error) {
			pauseMS = c.PauseMS
			if c.Parent = cmp.Or(parent, c.Parent); mode == api.ModeFull {
				c.Parent = nil
				c.Memory, err = txn.Compact(work, c.Memory, 1)
			}
			return err
		}
		var err error
		if h.resumed != nil {
			err = m.writing.promise(w, errInterrupted)
		}
		if err == nil {
			err = s.branch(work, key, r.Replace, h, edit)
		}
		done()
		m.writing.finish(w, err, func(kind string) { m.announceSnapshot(kind, key, pauseMS) })
	})
	if info, early, err := w.answer(); early || err != nil {
		return info, err
	}
	return m.describeKey(ctx, key)
}

// branch tags the sandbox as it is now, after edit has had its manifest.
func (s *Sandbox) branch(ctx context.Context, key store.Key, replace bool, h how, edit func(*store.Txn, *store.Manifest) error) error {
	c, hold, err := s.snapshot(ctx, h)
	if err != nil {
		return fmt.Errorf("branch: %w", err)
	}
	defer s.manager.end(nil, hold)
	txn := s.manager.store.Begin()
	defer txn.Close()
	if err := edit(txn, &c.Manifest); err != nil {
		return err
	}
	if c.Parent != nil && c.Parent.Tag == key.Name { // it takes its parent's place
		c.Parent = nil
		if old, _ := s.manager.store.Inspect(key); old != nil {
			c.Parent = old.Parent
		}
	}
	id, err := txn.PutManifest(c.Manifest)
	if err != nil {
		return fmt.Errorf("store the branch: %w", err)
	}
	return s.manager.name(ctx, key, id, replace)
}

// Fork makes children of the sandbox as it is now: all, or none. What they
// share has no tag, and goes with the last of them.
func (s *Sandbox) Fork(ctx context.Context, request api.ForkRequest) ([]api.Sandbox, error) {
	m := s.manager
	template, err := m.newRecord(s.tenant, request.Inherit(s.Info()))
	if err != nil {
		return nil, err
	}
	return m.spawn(ctx, s.tenant, request.N, func() (*launcher, error) {
		c, hold, err := s.captureForFork(ctx, &template, request.Cold)
		if err != nil {
			return nil, err
		}
		defer m.end(nil, hold)
		snap, err := s.open(c.id)
		if err != nil {
			return nil, err
		}
		return m.owningLauncher(ctx, snap, &template, start{cold: request.Cold, what: "sandbox " + s.id, advice: coldAdvice})
	})
}

// captureForFork is snapshot, and completes the children's record.
func (s *Sandbox) captureForFork(ctx context.Context, template *record, cold bool) (c captured, hold *store.Hold, err error) {
	done, err := s.manager.occupy(s.tenant, branchesBusy)
	if err != nil {
		return c, nil, err
	}
	defer done()
	if c, hold, err = s.snapshot(ctx, how{live: true, sync: cold}); err != nil {
		return c, nil, fmt.Errorf("fork: %w", err)
	}
	template.SnapshotTag, template.Parent, template.ForkedFrom = c.source.SnapshotTag, c.source.Parent, s.id
	template.Base, template.BaseCold, template.Warning = c.id, cold, cmp.Or(c.Warning, template.Warning)
	return c, hold, nil
}
