package fault

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/rig"
	"github.com/forkd-go/forkd/test/testenv"
)

const workspaceName = "work"

// generation is the part of a file's name that counts its sandbox's machines.
var generation = regexp.MustCompile(`vmm\d+`)

// A recovery is a world with a workspace whose machine is killed again and again.
type recovery struct {
	*world
	id   string
	sums map[string]string // the checksum of each file that the workspace has synced
}

func (r *recovery) sandbox() *client.Sandbox { return r.Sandbox(r.id) }

func (r *recovery) info() api.Sandbox {
	r.t.Helper()
	info, err := r.sandbox().Info(testenv.Context(r.t))
	check(r.t, err)
	return info
}

func (r *recovery) resume() error {
	return errorOf(r.ResumeWorkspace(testenv.Context(r.t), workspaceName))
}

// crash has the workspace sync one more file, and kills its machine.
func (r *recovery) crash() {
	r.t.Helper()
	path := fmt.Sprint("/synced-", len(r.sums))
	r.sums[path] = r.run(r.sandbox(), "store", path, "1")
	check(r.t, syscall.Kill(r.info().PID, syscall.SIGKILL))
	r.await("the workspace has failed", func() bool { return r.info().State == api.StateFailed })
}

func (r *recovery) checkSynced() {
	r.t.Helper()
	for path, sum := range r.sums {
		testenv.Equal(r.t, "the checksum of "+path, r.run(r.sandbox(), "hash", path), sum)
	}
}

// breakEachStep repeats the resume until it has no step left to break in the
// directories of sandboxes. An attempt starts from what the last one left, so a
// file that any of them loses is missing at the end, when the workspace runs.
func (r *recovery) breakEachStep(kinds []string, kill bool) {
	done, brokenKinds := map[string]bool{}, map[string]bool{}
	for {
		r.arm(plan{kill: kill, pick: func(step string) bool {
			kind, path, _ := strings.Cut(step, " ")
			wanted := thorough || slices.Contains(kinds, kind)
			return wanted && strings.HasPrefix(path, "run") && !done[generation.ReplaceAllString(step, "vmm")]
		}})
		err := r.resume()
		step := r.arm(plan{})
		r.t.Logf("%s: %v", step, err)
		if step == "" {
			check(r.t, err)
			break
		}
		done[generation.ReplaceAllString(step, "vmm")] = true
		brokenKinds[strings.Fields(step)[0]] = true
		if err != nil && !kill && !strings.Contains(err.Error(), syscall.EIO.Error()) {
			r.t.Fatal("that error doesn't name the fault")
		}
		r.restart(syscall.SIGKILL)
		state := r.info().State
		if !kill && (state == api.StateRunning) != (err == nil) {
			r.t.Fatalf("the workspace is %s", state)
		}
		if state == api.StateRunning {
			r.checkSynced()
			r.crash()
		}
	}
	r.checkSynced()
	for _, kind := range kinds {
		if !brokenKinds[kind] {
			r.t.Errorf("it made no %s", kind)
		}
	}
}

func TestWorkspaceRecoveryIsBroken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, t.TempDir())
	files := w.Files()
	created, err := w.CreateWorkspace(testenv.Context(t), api.WorkspaceRequest{Name: workspaceName, SnapshotTag: "base"})
	check(t, err)
	r := &recovery{world: w, id: *created.LiveSandboxID, sums: map[string]string{}}
	r.crash()
	kinds := []string{"write", "fsync", "link", "rename"}
	if thorough {
		r.breakEachStep(kinds, true)
		r.crash()
	}

	// The daemon dies when the disk has just got its second name, and when the
	// guest has booted but the record doesn't say so yet.
	for _, step := range []string{"fsync run/", "rename run/"} {
		r.killAt(step, r.resume)
		testenv.Equal(t, "the state after a kill at "+step, r.info().State, api.StateFailed)
	}
	r.breakEachStep(kinds, false)

	// It dies when the record names the new machine, and the disk still has its old name too.
	r.crash()
	disks := func() []string {
		return slices.DeleteFunc(r.Files(), func(name string) bool { return !strings.HasSuffix(name, ".writes") })
	}
	old := disks()
	if len(old) != 1 {
		t.Fatalf("the durable disks are %v, want one", old)
	}
	r.killAt("unlink "+strings.Replace(old[0], r.id, "*", 1), r.resume)
	r.checkSynced()
	if changes := rig.Difference(disks(), old); len(changes) != 2 {
		t.Errorf("the names of the disk have changed by %v, want the new one in place of the old", changes)
	}

	r.checkVerify()
	r.checkSource()
	check(t, r.DeleteWorkspace(testenv.Context(t), workspaceName))
	r.checkFiles(files)
}
