package sandbox

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

// Build starts an image or a snapshot, warms it and stores it under a tag. If it
// fails, the store is as it was.
func (m *Manager) Build(ctx context.Context, tenant string, request api.BuildRequest, report api.Reporter) (api.Snapshot, error) {
	r, err := newRecipe(request)
	if err != nil {
		return api.Snapshot{}, err
	}
	t, key := m.tenant(tenant), store.Key{Tenant: tenant, Name: r.Tag}
	if err := m.vacate(ctx, key, !r.Replace); err != nil {
		return api.Snapshot{}, err
	}
	if err := m.writing.checkFree(m.store, key, r.Replace); err != nil {
		return api.Snapshot{}, err
	}
	if err := m.admitRecipe(tenant, r); err != nil {
		return api.Snapshot{}, err
	}
	if err := m.checkMemory(); err != nil {
		return api.Snapshot{}, err
	}
	done, err := m.roomFor(ctx, key, buildsBusy)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	ended, err := m.count(use{tenant, sandboxesUsed}, 1, func(used int) error { return CheckQuota(t, used, 1) }) // its machine
	if err != nil {
		return api.Snapshot{}, err
	}
	defer ended()
	txn := m.store.Begin()
	defer txn.Close()
	r.gate = m.network.NewGate(r.policy)
	var p parent
	if r.From != "" {
		p, err = m.forkParent(ctx, txn, store.Key{Tenant: tenant, Name: r.From}, r, report)
	} else {
		p, err = m.bootParent(ctx, txn, r, report)
	}
	if err != nil {
		return api.Snapshot{}, err
	}
	manifest, err := p.capture(ctx, txn, r, report)
	if err != nil {
		return api.Snapshot{}, err
	}
	if err := m.tryChild(ctx, tenant, txn, p.host, &manifest, r.gate); err != nil {
		return api.Snapshot{}, buildFailed(fmt.Errorf("fork the new snapshot: %w", err))
	}
	id, err := txn.PutManifest(manifest)
	if err != nil {
		return api.Snapshot{}, err
	}
	return m.tag(ctx, key, id, r.Replace)
}

// A parent is the machine that a build snapshots.
type parent struct {
	*machine.Machine
	host *machine.Host
	base store.Manifest // what it started from
}

func (m *Manager) bootParent(ctx context.Context, txn *store.Txn, r *recipe, report api.Reporter) (p parent, err error) {
	if p.host, p.base, err = m.gather(ctx, txn, r, report); err != nil {
		return p, err
	}
	files, err := m.store.OpenBoot(&p.base)
	if err != nil {
		return p, err
	}
	defer files.Close()
	report.Step("Booting on " + p.host.Engine.Name)
	if p.Machine, err = boot(ctx, p.host, &p.base, files, r.bootWait, machine.Options{Gate: r.gate}); err != nil {
		return p, buildFailed(err)
	}
	return p, nil
}

func (m *Manager) forkParent(ctx context.Context, txn *store.Txn, from store.Key, r *recipe, report api.Reporter) (p parent, err error) {
	snap, err := m.acquire(ctx, from)
	if err != nil {
		return p, err
	}
	defer m.releaseSnapshot(snap)
	if err := m.checkSize(from.Tenant, snap.Settings); err != nil {
		return p, err
	}
	txn.Keep(snap)
	st := startFrom(from.Name, r.Cold)
	st.advice = "build it again, or boot its disk with --cold"
	if p.host, err = m.hostFor(ctx, snap, st); err != nil {
		return p, err
	}
	r.extend(snap.Settings)
	p.base = *snap.Manifest
	p.base.Parent, p.base.BranchedFrom, p.base.PauseMS = &store.Parent{Tag: from.Name, Manifest: snap.ID.Digest}, "", 0
	if r.Cold {
		p.base.Platform, p.base.Memory, p.base.Hot, p.base.ReadOnly = p.host.Platform, store.Paged{}, store.Blob{}, nil
	}
	report.Step("Forking " + from.Name)
	p.Machine, err = m.startChild(ctx, from.Tenant, p.host, snap, r.Cold, machine.Options{Gate: r.gate})
	return p, err
}

// gather puts all that the first boot needs in the store.
func (m *Manager) gather(ctx context.Context, txn *store.Txn, r *recipe, report api.Reporter) (_ *machine.Host, manifest store.Manifest, err error) {
	disk, err := m.rootDisk(ctx, r, report)
	if err != nil {
		return nil, manifest, err
	}
	guest, err := importGuest(ctx, txn, m.config.CacheDir, m.programs, r.BuildRequest, report)
	if err != nil {
		return nil, manifest, err
	}
	host, err := m.engines.host(ctx, guest, report)
	if err != nil {
		return nil, manifest, err
	}
	manifest = store.Manifest{Source: r.source(), Settings: r.settings, Kernel: guest.kernel, Initramfs: guest.initramfs, Platform: host.Platform}
	manifest.Disk, err = txn.ImportDisk(ctx, disk.Path, disk.Data, report)
	return host, manifest, err
}

// source names the image without any host path.
func (r *recipe) source() string {
	if r.Rootfs != "" {
		return "rootfs:" + filepath.Base(r.Rootfs)
	}
	if path, ok := image.HostPath(r.Image); ok {
		return strings.Replace(r.Image, path, filepath.Base(path), 1)
	}
	return r.Image
}

func (m *Manager) rootDisk(ctx context.Context, r *recipe, report api.Reporter) (_ *image.RootDisk, err error) {
	if r.Rootfs != "" {
		return &image.RootDisk{Path: r.Rootfs}, image.CheckExt4(r.Rootfs)
	}
	source := image.Source{Ref: r.Image}
	if r.Image == api.PythonImage {
		if source, err = image.Python(); err != nil {
			return nil, err
		}
	}
	source.Extra, source.SizeMiB, source.Auth = slices.Concat(source.Extra, r.Extra), r.SizeMiB, r.RegistryAuth
	source.Transport = m.config.Registries
	disk, err := image.Build(ctx, r.imageCache, source, report)
	if err != nil {
		return nil, err
	}
	return disk, r.adopt(disk.Config)
}

// capture takes the parent through its recipe to its snapshot, and ends it.
func (p parent) capture(ctx context.Context, txn *store.Txn, r *recipe, report api.Reporter) (_ store.Manifest, err error) {
	defer p.Destroy()
	w := r.warming(report)
	p.base.Settings = w.Settings
	if p.base.Warning, err = r.prepare(ctx, p.Machine, w); err != nil {
		return p.base, buildFailed(withDenials(p.Explain(err), r.gate))
	}
	if err := p.Pause(ctx); err != nil {
		return p.base, err
	}
	captured, err := p.Capture(ctx, txn, p.base, machine.Last{}, nil)
	return captured.Manifest, err
}

// tryChild proves that a snapshot forks, and notes in it which pages a child reads
// and writes on the way to its first answer.
func (m *Manager) tryChild(ctx context.Context, tenant string, txn *store.Txn, host *machine.Host, manifest *store.Manifest, gate *network.Gate) (err error) {
	// A child that was given its parent's hot pages would report them as written.
	if manifest.Hot, err = txn.PutBytes(nil); err != nil {
		return err
	}
	id, err := txn.PutManifest(*manifest)
	if err != nil {
		return err
	}
	snap, err := m.store.AcquireID(id)
	if err != nil {
		return err
	}
	defer snap.Release()
	child, err := m.startChild(ctx, tenant, host, snap, false, machine.Options{Gate: gate})
	if err != nil {
		return err
	}
	defer child.Destroy()
	if !host.Engine.UsesHot {
		return nil
	}
	ctx, cancel := within(ctx, answerTimeout, "the child didn't answer")
	defer cancel()
	_ = child.Agent.Call(ctx, proto.OpEval, leastEval, nil) // the image may have no Python
	if err := child.Pause(ctx); err != nil {
		return err
	}
	written, err := child.WrittenPages(ctx)
	if err != nil {
		return err
	}
	if manifest.Hot, err = txn.PutBytes(written); err != nil {
		return err
	}
	if err := child.Resume(ctx); err != nil {
		return err
	}
	settling, stop := context.WithTimeout(ctx, answerTimeout/4)
	defer stop()
	_ = child.Agent.Call(settling, proto.OpSettle, nil, nil) // it reads all of its programs; if not, fewer are mapped huge
	manifest.ReadOnly, err = child.ReadOnly(ctx)
	return err
}

// buildFailed blames the recipe for whatever its guest did.
func buildFailed(err error) error {
	if code := api.CodeOf(err); code == api.CodeInternal || code == api.CodeNoPython {
		return err
	}
	return api.Errorf(api.CodeBuildFailed, "%w", err)
}
