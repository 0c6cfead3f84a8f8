package fault

import (
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/rig"
	"github.com/forkd-go/forkd/test/testenv"
)

// thorough breaks every kind of call and all of a build, adds a branch that moves
// a tag, and kills the daemon at each step too.
var thorough = os.Getenv("FAULT_ALL") != ""

// An operation makes the snapshot "new", or removes it.
type operation struct {
	name string
	// kinds are the calls to break, each of which it must make.
	kinds []string
	// prepare returns the operation, and what the snapshot's file then says.
	prepare func(*world) (run func() error, note string)
	removes bool
	// until, if set, is the first step that is left alone.
	until string
}

func branch(request api.BranchRequest) func(*world) (func() error, string) {
	return func(w *world) (func() error, string) {
		if request.Tag = "new"; request.Replace {
			w.addLink()
		}
		return func() error {
			_, err := w.source().Branch(testenv.Context(w.t), request)
			return err
		}, w.note
	}
}

func (w *world) addLink() {
	check(w.t, w.unpack("link", "new"))
	w.tags["new"] = linkNote
}

func build(request api.BuildRequest) func(*world) (func() error, string) {
	return func(w *world) (func() error, string) {
		return func() error {
			_, err := w.Build(testenv.Context(w.t), request, nil)
			return err
		}, ""
	}
}

func operations(t *testing.T) []operation {
	durable := []string{"write", "fsync", "rename"}
	image := rig.Scratch(t, "new")
	image.SizeMiB /= 2 // so that the store lacks its disk
	// A boot for each step would take minutes. Once its guest runs, a build
	// from an image does what a link does.
	all := []operation{
		{name: "build", kinds: durable, prepare: build(image), until: "mkdir run/"},
		{name: "link", kinds: durable, prepare: build(api.BuildRequest{Tag: "new", From: "base"})},
		{name: "branch", kinds: append(durable, "link"), prepare: branch(api.BranchRequest{Sync: true})},
		{name: "unpack", kinds: durable, prepare: func(w *world) (func() error, string) {
			return func() error { return w.unpack("link", "new") }, linkNote
		}},
		{name: "removal", kinds: []string{"unlink", "fsync"}, removes: true, prepare: func(w *world) (func() error, string) {
			w.addLink()
			return func() error { return w.RemoveSnapshot(testenv.Context(w.t), "new", client.RemoveOptions{}) }, ""
		}},
	}
	if thorough {
		all[0].until = ""
		all = append(all, operation{name: "replace", kinds: durable, prepare: branch(api.BranchRequest{Mode: api.ModeFull, Replace: true})})
	}
	return all
}

func TestEachStepFails(t *testing.T) {
	t.Parallel()
	for _, o := range operations(t) {
		t.Run(o.name, func(t *testing.T) {
			t.Parallel()
			newWorld(t, t.TempDir()).breakEachStep(o, false)
		})
		if thorough {
			t.Run(o.name+" killed", func(t *testing.T) {
				t.Parallel()
				newWorld(t, t.TempDir()).breakEachStep(o, true)
			})
		}
	}
}

// breakEachStep repeats an operation until it has no step that is yet to be broken.
func (w *world) breakEachStep(o operation, kill bool) {
	t, files, done, kinds := w.t, w.Files(), map[string]bool{}, map[string]bool{}
	for !done[""] {
		run, note := o.prepare(w)
		past := false
		w.arm(plan{kill: kill, pick: func(step string) bool {
			past = past || o.until != "" && strings.HasPrefix(step, o.until)
			return !past && !done[step] && (thorough || slices.Contains(o.kinds, strings.Fields(step)[0]))
		}})
		err := run()
		step := w.arm(plan{})
		kind, _, _ := strings.Cut(step, " ")
		done[step], kinds[kind] = true, true
		t.Logf("%s: %v", step, err)
		if err != nil && (step == "" || !kill && !strings.Contains(err.Error(), syscall.EIO.Error())) {
			t.Fatal("that error doesn't name the fault")
		}
		if !kill {
			w.checkSource()
		}
		w.restart(syscall.SIGKILL)
		w.checkOutcome(o, note, err, kill)
		w.checkSource()
		w.checkForks()
		w.reset()
		w.checkFiles(files)
	}
	if missed := slices.DeleteFunc(slices.Clone(o.kinds), func(kind string) bool { return kinds[kind] }); len(missed) > 0 {
		t.Errorf("it made no %v", missed)
	}
	t.Logf("broke %d steps", len(done)-1)
}

// checkOutcome wants an operation done if it succeeded, and not if it failed. One
// whose daemon was killed may have gone either way.
func (w *world) checkOutcome(o operation, note string, err error, killed bool) {
	w.t.Helper()
	done := err == nil
	if !done && killed {
		info, _ := w.Snapshot(testenv.Context(w.t), "new")
		if done = (info.Status == api.SnapshotReady) != o.removes; w.tags["new"] != "" && !o.removes {
			done = info.BranchedFrom == w.sourceID
		}
	}
	if done && o.removes {
		delete(w.tags, "new")
	} else if done {
		w.tags["new"] = note
	}
	if got, want := w.ready(), slices.Sorted(maps.Keys(w.tags)); !slices.Equal(got, want) {
		w.t.Fatalf("the snapshots are %v, want %v", got, want)
	}
	w.checkVerify()
}
