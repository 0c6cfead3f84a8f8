package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/turns"
)

const workspaceVersion = 1

// workspace is a stored format: a file for each tenant and name.
type workspace struct {
	Version     int               `json:"version"`
	ID          string            `json:"id"`
	SourceTag   string            `json:"source_tag"`
	StateTag    *string           `json:"state_tag,omitempty"`
	Sandbox     string            `json:"sandbox"`
	Options     api.CreateOptions `json:"options"`
	CreatedUnix int64             `json:"created_unix"`
	ActiveUnix  int64             `json:"active_unix"`
}

// Workspaces are sandboxes with names and durable disks, so one whose machine is
// lost boots its disk. Each suspend also leaves a tag, from which one that has no
// such disk resumes.
type Workspaces struct {
	manager *Manager
	busy    turns.Keys[store.Key] // take a workspace's before its sandbox's turn
}

// Workspaces returns the manager's.
func (m *Manager) Workspaces() *Workspaces { return m.workspaces }

func (ws *Workspaces) path(k store.Key) string {
	return filepath.Join(ws.manager.config.Home.WorkspaceDir(), k.Tenant, k.Name)
}

func (ws *Workspaces) read(k store.Key) (w workspace, err error) {
	if err := api.CheckName("workspace name", k.Name); err != nil {
		return w, err
	}
	data, err := os.ReadFile(ws.path(k))
	if errors.Is(err, fs.ErrNotExist) {
		return w, NoWorkspace(k.Name)
	}
	if err == nil {
		err = decodeVersioned(data, workspaceVersion, &w)
	}
	if err != nil {
		return w, fmt.Errorf("read %s: %w", ws.path(k), err)
	}
	return w, nil
}

func (ws *Workspaces) write(k store.Key, w *workspace) error {
	defer ws.manager.node.generation.Add(1)
	w.ActiveUnix = time.Now().Unix()
	data, err := json.Marshal(w)
	if err == nil {
		err = durable.MkdirAll(filepath.Dir(ws.path(k)))
	}
	if err != nil {
		return err
	}
	return durable.WriteFile(ws.path(k), data)
}

func (ws *Workspaces) lock(ctx context.Context, k store.Key) (unlock func(), err error) {
	return ws.busy.Lock(ctx, k)
}

// each passes f all tenants' workspaces that can be read.
func (ws *Workspaces) each(f func(store.Key, workspace)) {
	names, _ := fs.Glob(os.DirFS(ws.manager.config.Home.WorkspaceDir()), "*/[^.]*") // the pattern is sound
	for _, name := range names {
		k := store.Key{Tenant: filepath.Dir(name), Name: filepath.Base(name)}
		if w, err := ws.read(k); err == nil {
			f(k, w)
		}
	}
}

// change runs f on a workspace and its sandbox, which is nil if it has none.
func (ws *Workspaces) change(ctx context.Context, k store.Key, f func(*workspace, *Sandbox) error) (api.Workspace, error) {
	unlock, err := ws.lock(ctx, k)
	if err != nil {
		return api.Workspace{}, err
	}
	defer unlock()
	w, err := ws.read(k)
	if err == nil {
		if s, _ := ws.manager.Get(k.Tenant, w.Sandbox); s != nil && s.moving() != nil {
			err = beingMoved(s.id)
		} else {
			err = f(&w, s)
		}
	}
	return ws.describe(k, w), err
}

func (ws *Workspaces) describe(k store.Key, w workspace) api.Workspace {
	info := api.Workspace{
		ID: w.ID, Name: k.Name, SourceSnapshotTag: w.SourceTag, CurrentStateTag: w.StateTag,
		Status: api.WorkspaceStale, CreatedAtUnix: w.CreatedUnix, LastActiveUnix: w.ActiveUnix,
	}
	if s, err := ws.manager.Get(k.Tenant, w.Sandbox); err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.life.running() {
			info.Status, info.LiveSandboxID, info.LastActiveUnix = api.WorkspaceRunning, &s.id, s.active.Unix()
			info.Warning = s.record.Recovery
			if s.life.held() {
				info.Warning = s.life.heldError().Error()
			}
		} else if s.record.Suspended != "" {
			info.Status = api.WorkspaceSuspended
		}
	}
	return info
}

// Get describes a workspace.
func (ws *Workspaces) Get(tenant, name string) (api.Workspace, error) {
	k := store.Key{Tenant: tenant, Name: name}
	w, err := ws.read(k)
	return ws.describe(k, w), err
}

// List describes a tenant's workspaces, by name.
func (ws *Workspaces) List(tenant string) ([]api.Workspace, error) {
	entries, err := os.ReadDir(ws.path(store.Key{Tenant: tenant}))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	list := []api.Workspace{}
	for _, entry := range entries {
		if info, err := ws.Get(tenant, entry.Name()); err == nil {
			list = append(list, info)
		} else if api.CodeOf(err) == api.CodeInternal { // others are being written or removed
			return nil, err
		}
	}
	return list, nil
}

// checkUnneeded refuses a tag that holds a workspace's last suspend.
func (ws *Workspaces) checkUnneeded(k store.Key) error {
	list, _ := ws.List(k.Tenant) // one that can't be read can't be resumed either
	for _, w := range list {
		if w.CurrentStateTag != nil && *w.CurrentStateTag == k.Name {
			return Needed(k.Name, w.Name)
		}
	}
	return nil
}

// NoWorkspace is the error for a name that no workspace has.
func NoWorkspace(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no workspace %q: forkd workspace list shows them", name)
}

// WorkspaceTaken is the error for one that a workspace has.
func WorkspaceTaken(name string) error {
	return api.Errorf(api.CodeConflict, "the workspace %q exists: resume it, delete it, or pick another name", name)
}

// Needed refuses the removal of a workspace's last suspend.
func Needed(tag, workspace string) error {
	return api.Errorf(api.CodeConflict, "snapshot %q is the last suspend of the workspace %s: delete that, or use force", tag, workspace)
}

// removeOrphans ends the sandboxes that an earlier daemon didn't get to give to their
// workspaces, or to remove from them. They would never expire.
func (ws *Workspaces) removeOrphans() {
	m := ws.manager
	durable.Sweep(m.config.Home.WorkspaceDir())
	for _, s := range m.all() {
		if r, _ := s.state(); r.Workspace != "" && r.Suspended == "" {
			w, err := ws.read(store.Key{Tenant: s.tenant, Name: r.Workspace})
			if api.CodeOf(err) == api.CodeNotFound || err == nil && w.Sandbox != s.id {
				_ = m.remove(s, "", nil) // nothing else runs yet
			}
		}
	}
}

// stateTag is where a workspace's suspends go.
func (w *workspace) stateTag(name string) string { return w.ID + "-" + name[:min(len(name), 40)] }

// Create forks a snapshot into a new workspace.
func (ws *Workspaces) Create(ctx context.Context, tenant string, r api.WorkspaceRequest) (api.Workspace, error) {
	k := store.Key{Tenant: tenant, Name: r.Name}
	if (r.TTLSecs != nil && *r.TTLSecs != 0) || r.DeadlineUnix != 0 {
		return api.Workspace{}, invalid("a workspace never expires: leave out ttl_secs and deadline_unix")
	}
	unlock, err := ws.lock(ctx, k)
	if err != nil {
		return api.Workspace{}, err
	}
	defer unlock()
	if _, err := ws.read(k); err == nil {
		return api.Workspace{}, WorkspaceTaken(k.Name)
	} else if api.CodeOf(err) != api.CodeNotFound {
		return api.Workspace{}, err
	}
	counted, err := ws.manager.countSnapshot(ctx, store.Key{Tenant: tenant}) // its first suspend makes one
	if err != nil {
		return api.Workspace{}, err
	}
	defer counted()
	r.TTLSecs = new(int64(0))
	w := workspace{
		Version: workspaceVersion, ID: "ws-" + strings.ToLower(rand.Text()[:12]), SourceTag: r.SnapshotTag,
		Options: r.CreateOptions, CreatedUnix: time.Now().Unix(),
	}
	err = ws.fork(ctx, k, &w)
	return ws.describe(k, w), err
}

// fork gives a workspace a sandbox, from its last suspend or else its source.
func (ws *Workspaces) fork(ctx context.Context, k store.Key, w *workspace) error {
	template, err := ws.manager.newRecord(k.Tenant, w.Options)
	if err != nil {
		return err
	}
	template.Workspace = k.Name
	children, err := ws.manager.create(ctx, template, *cmp.Or(w.StateTag, &w.SourceTag), nil)
	if err != nil {
		return err
	}
	w.Sandbox = children[0].ID
	if err := ws.write(k, w); err != nil {
		return errors.Join(err, ws.removeSandbox(k, w))
	}
	return nil
}

// Suspend stores a workspace and ends its process.
func (ws *Workspaces) Suspend(ctx context.Context, tenant, name string) (api.Workspace, error) {
	return ws.suspend(ctx, store.Key{Tenant: tenant, Name: name}, nil)
}

// suspend finds no workspace unless its sandbox is only, if that is set.
func (ws *Workspaces) suspend(ctx context.Context, k store.Key, only *Sandbox) (api.Workspace, error) {
	return ws.change(ctx, k, func(w *workspace, s *Sandbox) error {
		if only != nil && s != only {
			return NoSandbox(only.id)
		} else if s == nil {
			return api.Errorf(api.CodeNotRunning, "the workspace %q has lost its sandbox: resume it first", k.Name)
		}
		return ws.suspendLocked(ctx, k, w, s)
	})
}

func (ws *Workspaces) suspendLocked(ctx context.Context, k store.Key, w *workspace, s *Sandbox) error {
	if err := s.suspend(ctx); err != nil {
		return err
	}
	w.StateTag = new(w.stateTag(k.Name))
	tag := store.Key{Tenant: k.Tenant, Name: *w.StateTag}
	err := s.branch(context.WithoutCancel(ctx), tag, true, how{live: true}, func(_ *store.Txn, m *store.Manifest) error {
		m.Parent = nil // so that no cascade takes it
		return nil
	})
	if err != nil {
		return err
	}
	ws.manager.announceSnapshot(api.ChangeSnapshotReady, tag, 0)
	return ws.write(k, w)
}

// kill suspends a workspace's sandbox. It returns errDisposable for a sandbox that
// holds nothing of a workspace's.
func (ws *Workspaces) kill(ctx context.Context, k store.Key, s *Sandbox) error {
	if _, err := ws.read(k); api.CodeOf(err) == api.CodeNotFound {
		return errDisposable
	}
	_, err := ws.change(ctx, k, func(w *workspace, own *Sandbox) error {
		r, l := s.state()
		failed := r.Suspended == "" && !l.running()
		if own != s || failed && !s.hasDurableDisk(r) {
			return errDisposable
		}
		if failed {
			return nil
		}
		err := ws.suspendLocked(ctx, k, w, s)
		// A machine that is held, or whose guest doesn't answer, leaves its disk instead.
		stuck := l.held() || api.CodeOf(err) == api.CodeTimeout || api.CodeOf(err) == api.CodeNotRunning
		if err != nil && stuck && s.powerOff(ctx) {
			return nil
		}
		return err
	})
	return err
}

var errDisposable = errors.New("the sandbox holds nothing of a workspace's")

// Resume starts a workspace: where it was suspended, or else from its disk, or else
// from its last suspend.
func (ws *Workspaces) Resume(ctx context.Context, tenant, name string) (api.Workspace, error) {
	k := store.Key{Tenant: tenant, Name: name}
	var warning string
	info, err := ws.change(ctx, k, func(w *workspace, s *Sandbox) error {
		if s != nil {
			if r, l := s.state(); l.running() || r.Suspended != "" || s.hasDurableDisk(r) {
				_, err := s.Resume(ctx)
				return err
			}
		}
		if err := ws.removeSandbox(k, w); err != nil { // first, as it takes room
			return err
		}
		warning = "it has lost its sandbox, and starts again from " + *cmp.Or(w.StateTag, &w.SourceTag)
		return ws.fork(ctx, k, w)
	})
	info.Warning = cmp.Or(warning, info.Warning)
	return info, err
}

// removeSandbox destroys a workspace's sandbox, if it still has one.
func (ws *Workspaces) removeSandbox(k store.Key, w *workspace) error {
	s, err := ws.manager.Get(k.Tenant, w.Sandbox)
	if err == nil {
		err = ws.manager.remove(s, "", nil)
	}
	if api.CodeOf(err) == api.CodeNotFound {
		return nil
	}
	return err
}

// Delete removes a workspace, its sandbox and its tag.
func (ws *Workspaces) Delete(ctx context.Context, tenant, name string) error {
	k := store.Key{Tenant: tenant, Name: name}
	_, err := ws.change(ctx, k, func(w *workspace, _ *Sandbox) error {
		if err := ws.removeSandbox(k, w); err != nil {
			return err
		}
		// A first suspend that was cut short may have left the tag, and not its name.
		err := ws.manager.RemoveSnapshot(context.WithoutCancel(ctx), tenant, *cmp.Or(w.StateTag, new(w.stateTag(name))), false, true)
		if err != nil && api.CodeOf(err) != api.CodeNotFound {
			return err
		}
		defer ws.manager.node.generation.Add(1)
		return durable.Remove(ws.path(k))
	})
	return err
}
