package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/test/testenv"
)

// untag removes a snapshot of the shared daemon's, and its dependents, when the test ends.
func untag(t *testing.T, tag string) string {
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
		defer cancel()
		if err := shared.RemoveSnapshot(ctx, tag, client.RemoveOptions{Cascade: true}); api.CodeOf(err) != api.CodeNotFound {
			check(t, err)
		}
	})
	return tag
}

func (d *daemon) child(t *testing.T, tag string, options api.CreateOptions) *client.Sandbox {
	t.Helper()
	children, err := d.Fork(testenv.Context(t), tag, 1, options)
	if check(t, err); d == shared {
		remove(t, children...)
	}
	return children[0]
}

func put(t *testing.T, s *client.Sandbox, path, content string) {
	t.Helper()
	_, err := s.WriteFile(testenv.Context(t), path, strings.NewReader(content), client.FileOptions{})
	check(t, err)
}

// get returns a file's content, or else the error's code.
func get(t *testing.T, s *client.Sandbox, path string) string {
	content, err := s.ReadFile(testenv.Context(t), path)
	return string(content) + string(api.CodeOf(err))
}

// begin starts a probe that works until it gets a line. finish sends one to it
// in any copy of the sandbox, and waits for its verdict.
func begin(t *testing.T, s *client.Sandbox, verdict string, args ...string) (finish func(*client.Sandbox)) {
	t.Helper()
	p, err := s.Start(testenv.Context(t), api.ProcessRequest{Command: probe(args...), OpenStdin: true})
	check(t, err)
	readUntil(t, s, p.PID, 0, "begun")
	return func(s *client.Sandbox) {
		t.Helper()
		check(t, s.WriteStdin(testenv.Context(t), p.PID, strings.NewReader("\n"), false))
		var output api.Collector
		_, err := s.Attach(testenv.Context(t), p.PID, 0, output.Add)
		check(t, err)
		equal(t, "the probe's verdict", string(output.Stdout), "begun\n"+verdict+"\n")
	}
}

func TestForkOfARunningSandbox(t *testing.T) {
	ctx, tag := testenv.Context(t), python.ready(t)
	stored := storeListing(t, shared)
	source := shared.child(t, tag, api.CreateOptions{Env: map[string]string{"A": "source", "B": "source"}, Labels: map[string]string{"l": "1"}})
	eval(t, source, `import itertools, os, random, threading, time
open("/unsynced", "w").write("here")
def count():
    global counter
    for counter in itertools.count():
        time.sleep(0.2)
threading.Thread(target=count).start()`)

	children := make([]*client.Sandbox, 2)
	each(children, func(i int, _ *client.Sandbox) {
		forked, err := source.Fork(ctx, 1, api.CreateOptions{Env: map[string]string{"B": "child"}})
		if remove(t, forked...); err != nil {
			t.Error(err)
			return
		}
		children[i] = forked[0]
	})
	if t.Failed() {
		return
	}
	drawn := map[string]bool{}
	for _, s := range append(children, source) {
		drawn[eval(t, s, "was = counter\nwhile counter == was: time.sleep(0.05)\nrandom.random()")] = true
		b := map[bool]string{true: "source", false: "child"}[s == source]
		equal(t, "what it has", eval(t, s, `open("/unsynced").read(), os.uname().nodename, os.environ["A"], os.environ["B"]`),
			fmt.Sprintf("('here', '%s', 'source', '%s')", s.ID, b))
	}
	equal(t, "distinct random numbers", len(drawn), 3)
	equal(t, "a child's lineage", fmt.Sprintln(children[0].SnapshotTag, children[0].ForkedFrom, children[0].Labels), fmt.Sprintln(tag, source.ID, "map[l:1]"))
	contains(t, shared.cli(t, "tree", tag), "└── "+source.ID+" (running)\n    ├── ")

	for _, parallel := range []string{"2", "1"} { // together, and through a branch
		contains(t, shared.cli(t, "fork", "--from-sandbox", children[0].ID[:8], "-n", "2", "--parallel", parallel, "--",
			"sh", "-c", "echo $FORKD_INDEX $B $(cat /unsynced)"), "0 child here", "1 child here")
	}
	shared.cli(t, "kill", "--tag", tag)
	equal(t, "the store", storeListing(t, shared), stored)
}

func TestForkInTheMiddleOfAnEval(t *testing.T) {
	t.Parallel()
	ctx, source := testenv.Context(t), python.child(t)
	var children []*client.Sandbox
	code := "import os, time\nprint('waiting')\nwhile not os.path.exists('/go'): time.sleep(0.05)\nresult = open('/go').read()\nresult"
	result, err := source.EvalStream(ctx, api.EvalRequest{Code: code}, func(api.Event) (err error) {
		if children == nil {
			children, err = source.Fork(ctx, 1, api.CreateOptions{})
			remove(t, children...)
			put(t, source, "/go", "source")
		}
		return err
	})
	check(t, err)
	equal(t, "the source's result", *result.Result, "'source'")
	put(t, children[0], "/go", "child")
	equal(t, "the child's", eval(t, children[0], "result, os.environ['FORKD_SANDBOX_ID']"), "('child', '"+children[0].ID+"')")
}

func TestBranchUnderLoad(t *testing.T) {
	t.Parallel()
	ctx, source := testenv.Context(t), scratch.child(t)
	finish := begin(t, source, "consistent", "churn", "/churn")
	const lines = 300_000 // more than every buffer on the way holds
	var streamed bytes.Buffer
	var branches []api.Snapshot
	_, err := source.Stream(ctx, api.ProcessRequest{Command: probe("count", itoa(lines))}, func(e api.Event) error {
		if streamed.Write(e.Data); len(branches) > 0 || len(e.Data) == 0 {
			return nil
		}
		for _, mode := range []string{api.ModeLive, api.ModeDiff, api.ModeFull} {
			put(t, source, "/mode", mode)
			branch, err := source.Branch(ctx, api.BranchRequest{Tag: untag(t, mode), Mode: mode})
			check(t, err)
			branches = append(branches, branch)
		}
		return nil
	})
	check(t, err)
	var want bytes.Buffer
	for i := range lines {
		fmt.Fprintf(&want, "%031d\n", i)
	}
	equal(t, "the source's stream is whole", bytes.Equal(streamed.Bytes(), want.Bytes()), true)
	finish(source)

	for _, branch := range branches {
		equal(t, branch.Tag, fmt.Sprintln(branch.Status, branch.BranchedFrom, branch.PauseMS > 0, branch.ParentTag != nil),
			fmt.Sprintln("ready", source.ID, true, branch.Tag != api.ModeFull))
		child := shared.child(t, branch.Tag, api.CreateOptions{})
		finish(child)
		equal(t, "the unsynced file", get(t, child, "/mode"), branch.Tag)
		execute(t, child, probe("unmount"))
		_, err := child.Branch(ctx, api.BranchRequest{Tag: "unmounted", Replace: true})
		check(t, err)
		checkFilesystem(t, "unmounted")
	}
	equal(t, "the layers of a full branch", len(manifestOf(t, shared, api.ModeFull).Memory.Layers), 1)
}

// checkFilesystem runs e2fsck on a snapshot's disk.
func checkFilesystem(t *testing.T, tag string) {
	t.Helper()
	disk := manifestOf(t, shared, tag).Disk
	var image pages.Image
	var sizes []int64
	for _, layer := range disk.Layers {
		f, err := os.Open(blobPath(shared, layer))
		check(t, err)
		defer f.Close()
		image.Layers, sizes = append(image.Layers, f), append(sizes, layer.Size)
	}
	var err error
	image.Map, err = pages.DecodeMap([]byte(readFile(t, blobPath(shared, disk.Map))), sizes)
	check(t, err)
	path := filepath.Join(t.TempDir(), "disk")
	flat, err := image.Flatten(func(int64) (*os.File, error) { return os.Create(path) })
	check(t, err)
	flat.Layers[0].Close()
	if out, err := exec.Command("/sbin/e2fsck", "-fn", path).CombinedOutput(); err != nil || bytes.Contains(out, []byte("recovery")) {
		t.Errorf("e2fsck: %v: %s", err, out)
	}
}

func TestEachBranchStoresOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	ctx, source := testenv.Context(t), scratch.child(t)
	wrote := execute(t, source, probe("write", "/large", "16")).Stdout
	execute(t, source, probe("hash", "/large")) // now it is on the disk too
	var own [2]int64
	for i := range own {
		branch, err := source.Branch(ctx, api.BranchRequest{})
		check(t, err)
		own[i] = branch.OwnBytes
		if untag(t, branch.Tag); i == 1 {
			check(t, source.Kill(ctx))
			equal(t, "the file", execute(t, shared.child(t, branch.Tag, api.CreateOptions{}), probe("hash", "/large")).Stdout, wrote)
		}
	}
	if own[0] < 32<<20 || own[1] > 8<<20 {
		t.Errorf("the two branches stored %v bytes", own)
	}
}

func TestBranchWithoutWaiting(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral")
	source := d.child(t, scratch.tag, api.CreateOptions{})
	put(t, source, "/kept", "kept")

	tmp := filepath.Join(home.Home(d.home).StoreDir(), "tmp")
	check(t, os.Remove(tmp)) // now nothing can be stored
	for _, mode := range []string{api.ModeLive, api.ModeDiff} {
		_, err := source.Branch(ctx, api.BranchRequest{Tag: "early", Mode: mode})
		contains(t, fmt.Sprint(err), tmp)
	}
	_, err := source.Suspend(ctx)
	contains(t, fmt.Sprint(err), tmp)
	branch, err := source.Branch(ctx, api.BranchRequest{Tag: "early", Wait: new(false)})
	check(t, err)
	equal(t, "the status", branch.Status, api.SnapshotWriting)
	_, err = d.Fork(ctx, "early", 1, api.CreateOptions{})
	refused(t, err, api.CodeCorrupt, tmp)
	contains(t, d.cli(t, "images"), "early    failed")
	contains(t, d.cli(t, "cleanup"), "failed branch early")
	equal(t, "the source, after those failures", execute(t, source, probe("cpus")).Stdout, "2\n")

	check(t, os.Mkdir(tmp, 0o700))
	equal(t, "the tag", d.cli(t, "snapshot", "--from-sandbox", source.ID, "--tag", "early", "--live", "--no-wait"), "early")
	check(t, source.Kill(ctx))
	equal(t, "a child's file", get(t, d.child(t, "early", api.CreateOptions{}), "/kept"), "kept")
	branch, err = d.Snapshot(ctx, "early")
	check(t, err)
	equal(t, "the status in the end", branch.Status, api.SnapshotReady)
}

func TestBranchOfAGuestThatDoesNotAnswer(t *testing.T) {
	t.Parallel()
	ctx, s := testenv.Context(t), scratch.child(t)
	processes := []int{s.PID}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", s.PID))
	for _, list := range lists {
		if pid, err := strconv.Atoi(strings.TrimSpace(readFile(t, list))); err == nil {
			processes = append(processes, pid)
		}
	}
	guest := processes[len(processes)-1]
	branch := func(ctx context.Context) <-chan error {
		check(t, syscall.Kill(guest, syscall.SIGSTOP))
		failed := make(chan error, 1)
		go func() {
			_, err := s.Branch(ctx, api.BranchRequest{Tag: "stuck"})
			failed <- err
		}()
		eventually(t, "the branch has begun", func() bool { return shared.try(t, nil, "snapshot-info", "stuck").status == 0 })
		return failed
	}

	leaving, leave := context.WithCancel(ctx)
	failed := branch(leaving)
	leave()
	<-failed
	eventually(t, "the branch is given up", func() bool { return shared.try(t, nil, "snapshot-info", "stuck").status != 0 })
	check(t, syscall.Kill(guest, syscall.SIGCONT))
	equal(t, "a command, once it answers", execute(t, s, probe("cpus")).Stdout, "2\n")

	failed = branch(ctx)
	check(t, s.Kill(ctx))
	if err := <-failed; api.CodeOf(err) != api.CodeNotRunning && api.CodeOf(err) != api.CodeNotFound {
		t.Errorf("the branch of a sandbox that was removed gave %v", err)
	}
}

func TestBadBranchRequests(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, source := testenv.Context(t), scratch.child(t)
	for says, r := range map[string]api.BranchRequest{
		"give live, diff or full": {Mode: "quick"},
		"give only mode":          {Mode: api.ModeFull, Diff: true},
		"replace needs wait":      {Replace: true, Wait: new(false)},
	} {
		_, err := source.Branch(ctx, r)
		refused(t, err, api.CodeInvalid, says)
	}
	_, err := source.Branch(ctx, api.BranchRequest{Tag: scratch.tag})
	refused(t, err, api.CodeConflict, "exists")
	_, err = source.Fork(ctx, 0, api.CreateOptions{})
	refused(t, err, api.CodeInvalid, "n is 0")
	_, err = source.Fork(ctx, 1, api.CreateOptions{OnTimeout: "pause"})
	refused(t, err, api.CodeInvalid, "kill, suspend or auto")
	_, err = source.Rollback(ctx, "absent")
	refused(t, err, api.CodeNotFound, "absent")
	for _, route := range []string{"/branch", "/rollback"} {
		status, reply := shared.request(t, shared.Token(), "POST", "/v1/sandboxes/"+source.ID+route, `{"tag": "../x"}`)
		contains(t, fmt.Sprint(status, reply), "400", "invalid_tag")
	}
	contains(t, shared.try(t, nil, "branch", source.ID, "--tag", "").stderr, "not a valid tag")
	contains(t, shared.try(t, nil, "snapshot", "--tag", "x", "--rootfs", "x", "--diff").stderr, "--diff needs --from-sandbox")

	status, reply := shared.request(t, shared.Token(), "POST", "/v1/sandboxes/"+source.ID+"/branch", "")
	var branch api.Snapshot
	decode(t, reply, &branch)
	untag(t, branch.Tag)
	equal(t, "a branch with no body", status, 201)
}
