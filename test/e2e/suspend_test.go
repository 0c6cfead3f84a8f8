package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/test/testenv"
)

func infoOf(t *testing.T, s *client.Sandbox) api.Sandbox {
	t.Helper()
	info, err := s.Info(testenv.Context(t))
	check(t, err)
	return info
}

func ended(pid int) bool { return errors.Is(syscall.Kill(pid, 0), syscall.ESRCH) }

func TestRollback(t *testing.T) {
	t.Parallel()
	ctx := testenv.Context(t)
	s := shared.child(t, scratch.ready(t), api.CreateOptions{Env: map[string]string{"KEPT": "1"}})
	put(t, s, "/file", "saved")
	finish := begin(t, s, "consistent", "churn", "/churn")
	shared.cli(t, "branch", s.ID, "--tag", untag(t, "saved"))
	put(t, s, "/file", "later")

	_, err := s.Stream(ctx, api.ProcessRequest{Command: probe("cat"), OpenStdin: true}, func(api.Event) error {
		equal(t, "the id", shared.cli(t, "rollback", s.ID[:8], "--tag", "saved"), s.ID)
		return nil
	})
	refused(t, err, api.CodeNotRunning, "rolled back during the call")
	equal(t, "the old process has ended", ended(s.PID), true)
	equal(t, "its files", get(t, s, "/file")+" "+get(t, s, "/etc/hostname"), "saved "+s.ID+"\n")
	contains(t, execute(t, s, probe("whoami")).Stdout, "KEPT=1")
	finish(s)
	again, err := s.Branch(ctx, api.BranchRequest{Tag: "saved", Replace: true})
	check(t, err)
	equal(t, "the ancestors of a branch that replaced its parent", fmt.Sprint(again.Ancestors), "[scratch]")

	_, err = s.Exec(ctx, api.ExecRequest{Command: probe("sysrq", "c")})
	refused(t, err, api.CodeNotRunning)
	info, err := s.Rollback(ctx, scratch.tag)
	check(t, err)
	equal(t, "after a crash", fmt.Sprintln(info.State, info.SnapshotTag, get(t, s, "/file")), "running scratch not_found\n")
}

func TestSuspendedSandboxOutlivesItsDaemonAndItsSnapshot(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t)
	parent := d.child(t, scratch.tag, api.CreateOptions{Labels: map[string]string{"a": "b"}})
	finish := begin(t, parent, "consistent", "churn", "/churn")
	children, err := parent.Fork(ctx, 2, api.CreateOptions{}) // what they stand on is neither hashed nor tagged
	check(t, err)
	s := children[0]
	put(t, s, "/unsynced", "here")
	machineID := get(t, s, "/etc/machine-id")
	equal(t, "the id", d.cli(t, "suspend", s.ID), s.ID)
	equal(t, "its state", fmt.Sprintln(infoOf(t, s).State, infoOf(t, s).PID, ended(s.PID)), "suspended 0 true\n")
	_, err = s.Ping(ctx)
	refused(t, err, api.CodeNotRunning, "resume it")
	d.cli(t, "kill", parent.ID)
	d.cli(t, "rmi", scratch.tag)

	d.cli(t, "stop")
	check(t, d.start())
	s, running := d.Sandbox(s.ID), d.Sandbox(children[1].ID)
	d.cli(t, "branch", running.ID, "--tag", "adopted")
	check(t, running.Kill(ctx))
	finish(d.child(t, "adopted", api.CreateOptions{}))
	d.cli(t, "rmi", "adopted")
	contains(t, d.try(t, nil, "stop", "--all").stderr, "Suspended sandboxes left for the next daemon: 1")
	if drafts, _ := filepath.Glob(home.Home(d.home).StoreDir() + "/blobs/" + strings.Repeat("?", 32)); len(drafts) > 0 {
		t.Errorf("it depends on files that a reboot could lose: %v", drafts)
	}

	check(t, d.start())
	s = d.Sandbox(s.ID)
	contains(t, d.cli(t, "verify"), "1 sandboxes", "Damaged: 0")
	children, err = s.Fork(ctx, 1, api.CreateOptions{})
	check(t, err)
	equal(t, "a child of the suspended sandbox", get(t, children[0], "/unsynced"), "here")
	d.cli(t, "resume", s.ID)
	equal(t, "after the resume", fmt.Sprintln(get(t, s, "/unsynced"), get(t, s, "/etc/machine-id"), infoOf(t, s).Labels), fmt.Sprintln("here", machineID, "map[a:b]"))
	finish(s)
	contains(t, d.cli(t, "changes", s.ID), "A /unsynced")
}

func TestTimeoutSuspendsAndACallWakes(t *testing.T) {
	t.Parallel()
	s := shared.child(t, scratch.ready(t), api.CreateOptions{TTLSecs: new(int64(1)), OnTimeout: api.OnTimeoutSuspend})
	put(t, s, "/unsynced", "here")
	eventually(t, "it is suspended", func() bool { return infoOf(t, s).State == api.StateSuspended })
	equal(t, "the file", get(t, s, "/unsynced"), "here")
	eventually(t, "it is suspended again", func() bool { return infoOf(t, s).State == api.StateSuspended })
	shared.cli(t, "suspend", s.ID)
	equal(t, "a call after it was suspended on purpose", get(t, s, "/unsynced"), string(api.CodeNotRunning))
}

func TestDamagedSuspendIsNamedAndCanBeDeleted(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral")
	stored := storeListing(t, d)
	s := d.child(t, scratch.tag, api.CreateOptions{})
	_, err := s.Suspend(ctx)
	check(t, err)
	var record struct{ Snapshot store.Blob }
	decode(t, readFile(t, filepath.Join(home.Home(d.home).RunDir(), s.ID, "sandbox.json")), &record)
	var manifest store.Manifest
	decode(t, readFile(t, blobPath(d, record.Snapshot)), &manifest)
	replace(t, blobPath(d, manifest.Memory.Layers[len(manifest.Memory.Layers)-1]), "cut")

	_, err = s.Resume(ctx)
	refused(t, err, api.CodeCorrupt, s.ID, "has 3 bytes")
	equal(t, "its state", infoOf(t, s).State, api.StateSuspended)
	got := d.try(t, nil, "verify")
	contains(t, fmt.Sprint(got.status, got.stdout), "1the stored state of sandbox "+s.ID)
	check(t, s.Kill(ctx))
	equal(t, "what is left", storeListing(t, d)+listing(t, home.Home(d.home).RunDir()), stored)
}

func TestWorkspaces(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t)
	stored, name := storeListing(t, d), strings.Repeat("w", 64)
	s := d.Sandbox(d.cli(t, "workspace", "create", name, "--tag", scratch.tag, "--env", "KEPT=1"))
	equal(t, "its time to live", *infoOf(t, s).TTLSecs, 0)
	contains(t, d.try(t, nil, "workspace", "create", name, "--snapshot", scratch.tag).stderr, "exists")
	put(t, s, "/work", "first")
	contains(t, d.try(t, nil, "stop", "--all").stderr, "is suspended")

	check(t, d.start())
	w, err := d.Workspace(ctx, name)
	check(t, err)
	equal(t, "while suspended", fmt.Sprintln(w.Status, w.LiveSandboxID, w.SourceSnapshotTag), "suspended <nil> scratch\n")
	equal(t, "the sandbox", d.cli(t, "workspace", "resume", name), s.ID)
	s = d.Sandbox(s.ID)
	equal(t, "the work", get(t, s, "/work"), "first")
	put(t, s, "/work", "second")
	d.cli(t, "suspend", s.ID)
	d.cli(t, "resume", s.ID)
	contains(t, d.try(t, nil, "rmi", *w.CurrentStateTag).stderr, "last suspend of the workspace")
	put(t, s, "/work", "never suspended")

	// A workspace that has lost even its disk still has its last suspend.
	check(t, syscall.Kill(infoOf(t, s).PID, syscall.SIGKILL))
	disks, _ := filepath.Glob(filepath.Join(home.Home(d.home).RunDir(), s.ID, "*.writes"))
	equal(t, "its durable disks", len(disks), 1)
	check(t, os.Remove(disks[0]))
	eventually(t, "it is stale", func() bool { return strings.Contains(d.cli(t, "workspace", "list"), "stale") })
	got := d.try(t, nil, "workspace", "resume", name)
	contains(t, got.stderr, "starts again from "+*w.CurrentStateTag)
	s = d.Sandbox(strings.TrimSpace(got.stdout))
	equal(t, "the work of the last suspend", get(t, s, "/work"), "second")
	contains(t, execute(t, s, probe("whoami")).Stdout, "KEPT=1")
	equal(t, "the sandboxes", d.cli(t, "ls", "-q"), s.ID)

	d.cli(t, "workspace", "delete", name)
	equal(t, "what is left", storeListing(t, d)+listing(t, home.Home(d.home).RunDir()), stored)
	_, err = d.ResumeWorkspace(ctx, name)
	refused(t, err, api.CodeNotFound, name)
	_, err = d.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: "absent"})
	refused(t, err, api.CodeNotFound, "absent")
	if left, _ := os.ReadDir(filepath.Join(home.Home(d.home).WorkspaceDir(), store.DefaultTenant)); len(left) > 0 {
		t.Errorf("workspaces are left: %v", left)
	}
}

func TestSuspendOnStop(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--suspend-on-stop")
	running, suspended := d.child(t, scratch.tag, api.CreateOptions{}), d.child(t, scratch.tag, api.CreateOptions{})
	workspace := d.Sandbox(d.cli(t, "workspace", "create", "w", "--tag", scratch.tag))
	finish := begin(t, running, "consistent", "churn", "/churn")
	put(t, workspace, "/file", "work")
	check(t, second(suspended.Suspend(ctx)))

	d.cli(t, "stop")
	equal(t, "its process has ended", ended(running.PID), true)
	check(t, d.start())
	for _, id := range []string{running.ID, workspace.ID} {
		eventually(t, "it runs again with no call", func() bool { return infoOf(t, d.Sandbox(id)).State == api.StateRunning })
	}
	finish(d.Sandbox(running.ID))
	equal(t, "the workspace's file", get(t, d.Sandbox(workspace.ID), "/file"), "work")
	equal(t, "the one that was suspended before", infoOf(t, d.Sandbox(suspended.ID)).State, api.StateSuspended)
}
