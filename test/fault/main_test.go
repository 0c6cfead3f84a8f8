// Package fault breaks the daemon's file operations one at a time, and fills
// its disk. The daemon is the real program: a seccomp filter shows the test each
// of its system calls, and lets the test answer in the kernel's place.
package fault

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/rig"
	"github.com/forkd-go/forkd/test/testenv"
)

var (
	check = testenv.Check

	programs string
	// packs holds the snapshot base, and link, a branch of it with linkNote.
	packs     string
	makePacks sync.Once
)

const (
	notePath = "/note"
	linkNote = "from the pack"
)

func TestMain(m *testing.M) {
	if err := runAll(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runAll(m *testing.M) error {
	if os.Getenv(filteredVariable) != "" {
		return becomeFiltered()
	}
	scratch, err := os.MkdirTemp("", "forkd-fault-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	packs = scratch
	if programs, err = testenv.Programs(scratch); err == nil && m.Run() != 0 {
		err = errors.New("some tests failed")
	}
	return err
}

func needPacks(t *testing.T) {
	makePacks.Do(func() {
		ctx, d := testenv.Context(t), rig.New(t, programs, t.TempDir())
		check(t, d.Start())
		_, err := d.Build(ctx, rig.Scratch(t, "base"), nil)
		check(t, err)
		children, err := d.Fork(ctx, "base", 1, api.CreateOptions{})
		check(t, err)
		_, err = children[0].WriteFile(ctx, notePath, strings.NewReader(linkNote), client.FileOptions{})
		check(t, err)
		_, err = children[0].Branch(ctx, api.BranchRequest{Tag: "link", Sync: true})
		check(t, errors.Join(err, children[0].Kill(ctx)))
		for _, tag := range []string{"base", "link"} {
			pack, err := d.Pack(ctx, tag, api.PackNotes{})
			check(t, err)
			data, err := io.ReadAll(pack)
			check(t, errors.Join(err, pack.Close(), os.WriteFile(filepath.Join(packs, tag), data, 0o600)))
		}
	})
}

// A world is a daemon with the snapshot base, and a sandbox that must run on.
type world struct {
	*rig.Daemon
	*injector
	t *testing.T

	sourceID string
	note     string // what the source's file says
	cat      int    // a process in the source
	echoed   int64  // how much that has printed
	// tags has each snapshot that must exist, with what its file says.
	tags map[string]string
}

func newWorld(t *testing.T, dir string) *world {
	dir, err := filepath.EvalSymlinks(dir) // the injector sees paths as the kernel names them
	check(t, err)
	return newWorldIn(t, dir)
}

// newWorldIn takes the home's path as it is, which may lead into another mount namespace.
func newWorldIn(t *testing.T, dir string) *world {
	needPacks(t)
	w := &world{Daemon: rig.New(t, programs, dir), injector: &injector{home: dir}, t: t, tags: map[string]string{"base": ""}}
	w.Flags = []string{"--min-free-disk-mib", "0"} // or no write would meet a full disk
	w.Launch = func(cmd *exec.Cmd) error { return startFiltered(cmd, w.judge) }
	check(t, w.Start())
	check(t, w.unpack("base", "base"))
	children, err := w.Fork(testenv.Context(t), "base", 1, api.CreateOptions{})
	check(t, err)
	cat, err := children[0].Start(testenv.Context(t), api.ProcessRequest{Command: api.Command{Args: []string{"/probe", "cat"}}, OpenStdin: true})
	check(t, err)
	w.sourceID, w.cat = children[0].ID, cat.PID
	w.checkSource()
	return w
}

func (w *world) source() *client.Sandbox { return w.Sandbox(w.sourceID) }

func probe(args ...string) api.ExecRequest {
	return api.ExecRequest{Command: api.Command{Args: append([]string{"/probe"}, args...)}}
}

// run returns what a command of the probe prints.
func (w *world) run(s *client.Sandbox, args ...string) string {
	w.t.Helper()
	result, err := s.Exec(testenv.Context(w.t), probe(args...))
	if err != nil || result.ExitCode != 0 {
		w.t.Fatalf("probe %v: %v: %+v", args, err, result)
	}
	return result.Stdout
}

func (w *world) unpack(name, tag string) error {
	pack, err := os.Open(filepath.Join(packs, name))
	check(w.t, err)
	defer pack.Close()
	_, err = w.Unpack(testenv.Context(w.t), pack, api.ImportOptions{Tag: tag})
	return err
}

func (w *world) restart(signal syscall.Signal) {
	w.t.Helper()
	if !w.Stop(signal) {
		w.t.Fatal("the daemon didn't stop")
	}
	check(w.t, w.Start())
}

func (w *world) checkNote(s *client.Sandbox, whose, want string) {
	w.t.Helper()
	got, err := s.ReadFile(testenv.Context(w.t), notePath)
	if string(got) != want || err != nil && api.CodeOf(err) != api.CodeNotFound {
		w.t.Fatalf("the file of %s: got %q and %v, want %q", whose, got, err, want)
	}
}

// checkSource proves that the source has its file, that its disk takes a new
// one, and that its process isn't frozen.
func (w *world) checkSource() {
	w.t.Helper()
	ctx, s, heard := testenv.Context(w.t), w.source(), errors.New("heard")
	w.checkNote(s, "the source", w.note)
	w.note = rand.Text()
	_, err := s.WriteFile(ctx, notePath, strings.NewReader(w.note), client.FileOptions{})
	check(w.t, err)
	check(w.t, s.WriteStdin(ctx, w.cat, strings.NewReader("."), false))
	_, err = s.Attach(ctx, w.cat, w.echoed, func(e api.Event) error {
		if e.Type == api.EventStdout {
			return heard
		}
		return nil
	})
	if w.echoed++; !errors.Is(err, heard) {
		w.t.Fatalf("the source's process didn't answer: %v", err)
	}
}

func (w *world) checkVerify() {
	w.t.Helper()
	if report, err := w.Verify(testenv.Context(w.t)); err != nil || len(report.Problems) > 0 || report.Snapshots != len(w.tags) {
		w.t.Fatalf("verify: got %+v and %v, want no problem in %v", report, err, w.tags)
	}
}

func (w *world) checkForks() {
	w.t.Helper()
	ctx := testenv.Context(w.t)
	for tag, note := range w.tags {
		children, err := w.Fork(ctx, tag, 1, api.CreateOptions{})
		check(w.t, err)
		w.checkNote(children[0], "a child of "+tag, note)
		check(w.t, children[0].Kill(ctx))
	}
}

// ready names the snapshots that can be forked.
func (w *world) ready() (tags []string) {
	list, err := w.Snapshots(testenv.Context(w.t))
	check(w.t, err)
	for _, s := range slices.DeleteFunc(list, func(s api.Snapshot) bool { return s.Status != api.SnapshotReady }) {
		tags = append(tags, s.Tag)
	}
	return tags
}

// reset removes all snapshots but base.
func (w *world) reset() {
	w.t.Helper()
	for tag := range w.tags {
		if tag != "base" {
			check(w.t, w.RemoveSnapshot(testenv.Context(w.t), tag, client.RemoveOptions{Force: true}))
			delete(w.tags, tag)
		}
	}
}
