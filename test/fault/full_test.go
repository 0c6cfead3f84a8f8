package fault

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/test/testenv"
)

// freeBytes has, for each operation, the amounts of free space to try it with.
var freeBytes = map[string][]int64{
	"build":   {0, 30 << 20},
	"link":    {1 << 20},
	"branch":  {0, 1 << 20},
	"unpack":  {0, 1 << 20},
	"removal": {0},
}

func TestDiskFills(t *testing.T) {
	t.Parallel()
	disk := testenv.NewSmallDisk(t, 512)
	home := filepath.Join(disk.Dir, "home")
	check(t, os.Mkdir(home, 0o700))
	w := newWorldIn(t, home)
	t.Cleanup(func() { check(t, disk.Free()) })
	files := w.Files()

	for _, o := range operations(t) {
		for _, free := range freeBytes[o.name] {
			run, note := o.prepare(w)
			check(t, disk.Fill(free))
			err := run()
			t.Logf("%s with %d bytes free: %v", o.name, free, err)
			if o.removes && err != nil || !o.removes && api.CodeOf(err) != api.CodeNoSpace {
				t.Fatalf("the code is %q", api.CodeOf(err))
			}
			check(t, disk.Fill(0))
			w.restart(syscall.SIGKILL)
			w.checkOutcome(o, note, err, false)

			// The source may be held until there is room.
			check(t, disk.Free())
			w.awaitHold("")
			w.checkSource()
			w.checkForks()
			w.checkFiles(files)
		}
	}
	w.checkHeldWrite(disk)
	w.reset()
	w.checkHeldWhileRecorded(disk)
}

// awaitHold waits until the source is held for a cause or, if that is empty, isn't held.
func (w *world) awaitHold(cause string) {
	w.t.Helper()
	w.await(fmt.Sprintf("the source's hold is %q", cause), func() bool {
		info, err := w.source().Info(testenv.Context(w.t))
		check(w.t, err)
		return info.State == api.StateRunning && info.HoldCause == cause
	})
}

// checkHeldWrite proves that a write which had to wait is on the guest's disk
// once there is room, and in its next branch.
func (w *world) checkHeldWrite(disk *testenv.SmallDisk) {
	const path = "/large"
	t, ctx := w.t, testenv.Context(w.t)
	check(t, disk.Fill(4<<20)) // a source that was held already would refuse the command
	var stored api.ExecResult
	ended := make(chan error, 1)
	go func() {
		var err error
		stored, err = w.source().Exec(ctx, probe("store", path, "6"))
		ended <- err
	}()
	w.awaitHold(api.CauseDiskFull)
	check(t, disk.Fill(0))
	if _, err := w.source().Branch(ctx, api.BranchRequest{Tag: "new"}); api.CodeOf(err) != api.CodeNoSpace {
		t.Fatalf("the branch of a held sandbox: got %v, want no_space", err)
	}

	check(t, disk.Free())
	check(t, <-ended)
	testenv.Equal(t, "the checksum on the source's disk", w.run(w.source(), "hash", path), stored.Stdout)
	check(t, errorOf(w.source().Branch(ctx, api.BranchRequest{Tag: "new"})))
	w.tags["new"] = w.note
	w.checkForks()
	children, err := w.Fork(ctx, "new", 1, api.CreateOptions{})
	check(t, err)
	testenv.Equal(t, "the checksum in a child", w.run(children[0], "hash", path), stored.Stdout)
	check(t, children[0].Kill(ctx))
	testenv.Equal(t, "the source's checksum after the branch", w.run(w.source(), "hash", path), stored.Stdout)
	w.checkSource()
}
