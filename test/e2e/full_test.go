package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

// withScratchIn is withScratch for a home in a directory of another filesystem.
func withScratchIn(t *testing.T, dir string, flags ...string) *daemon {
	d, tag := newHomeIn(t, dir), scratch.ready(t)
	check(t, d.start(flags...))
	pack, err := shared.Pack(testenv.Context(t), tag, api.PackNotes{})
	check(t, err)
	defer pack.Close()
	check(t, second(d.Unpack(testenv.Context(t), pack, api.ImportOptions{})))
	return d
}

// onDisk syncs, and returns the checksum of what a guest's disk has for a file.
func onDisk(t *testing.T, s *client.Sandbox, path string) string {
	t.Helper()
	return execute(t, s, probe("hash", path)).Stdout
}

// startStoring starts a command that writes some MiB to a file and syncs it. The channel
// gets its checksum, or the call's error.
func startStoring(t *testing.T, s *client.Sandbox, path string, mib int) <-chan string {
	result := make(chan string, 1)
	go func() {
		got, err := s.Exec(t.Context(), api.ExecRequest{Command: probe("store", path, itoa(mib))})
		if err != nil {
			got.Stdout = fmt.Sprint(api.CodeOf(err), ": ", err)
		}
		result <- got.Stdout
	}()
	return result
}

func TestFullDiskHoldsWritersAndLosesNothing(t *testing.T) {
	t.Parallel()
	const reserve = 32 << 20
	disk := testenv.NewSmallDisk(t, 640)
	d := withScratchIn(t, disk.Dir)
	t.Cleanup(func() { check(t, disk.Free()) })
	ctx := testenv.Context(t)
	hog := d.child(t, scratch.tag, api.CreateOptions{})
	work := d.Sandbox(d.cli(t, "workspace", "create", "work", "--tag", scratch.tag))
	seen := watch(t, d.Client)

	// The heaviest writer is held, and its sibling isn't.
	check(t, disk.Fill(reserve+30<<20))
	hogs := startStoring(t, hog, "/big", 36)
	seen.expect(t, "sandbox.held "+hog.ID+" disk_full")
	small := <-startStoring(t, work, "/small", 1)
	equal(t, "the sibling's hold", infoOf(t, work).Hold, "")
	info := infoOf(t, hog)
	equal(t, "the heaviest writer", info.State+" "+info.HoldCause, "running disk_full")
	contains(t, info.Hold, "space on the disk of FORKD_HOME")
	contains(t, d.cli(t, "ls"), "held (disk_full)")
	contains(t, d.metrics(t), `forkd_sandboxes_held{cause="disk_full"} 1`)
	refused(t, second(hog.Ping(ctx)), api.CodeNoSpace, hog.ID+" is held")
	contains(t, <-hogs, "no_space: sandbox "+hog.ID+" is held", "will go on too")

	// The sibling is held in its turn. The reserve still takes the daemon's records.
	works := startStoring(t, work, "/work", 16)
	eventually(t, "the workspace is held", func() bool { return infoOf(t, work).Hold != "" })
	check(t, second(hog.Update(ctx, api.UpdateRequest{TTLSecs: new(int64(0))})))
	if available, err := disk.Available(); err != nil || available < reserve-1<<20 {
		t.Errorf("%d bytes of the reserve are left: %v", available, err)
	}
	refused(t, second(work.Suspend(ctx)), api.CodeNoSpace, "is held")

	// A held sandbox can be killed, which makes room.
	check(t, hog.Kill(ctx))
	sum := <-works
	equal(t, "the files", onDisk(t, work, "/small")+onDisk(t, work, "/work"), small+sum)
	equal(t, "the hold once there is room", infoOf(t, work).Hold, "")

	// A hold outlasts the daemon, and no snapshot is taken during one.
	ctx = testenv.Context(t)
	check(t, disk.Fill(reserve))
	startStoring(t, work, "/later", 4)
	eventually(t, "the workspace is held again", func() bool { return infoOf(t, work).Hold != "" })
	d.kill()
	check(t, d.start("--min-free-disk-mib", "1")) // or the floor would refuse the branch first
	work = d.Sandbox(work.ID)
	equal(t, "the hold of an adopted sandbox", infoOf(t, work).HoldCause, api.CauseDiskFull)
	for _, mode := range []string{api.ModeLive, api.ModeDiff} {
		refused(t, second(work.Branch(ctx, api.BranchRequest{Tag: "b", Mode: mode, Sync: true})), api.CodeNoSpace, "is held")
	}
	seen = watch(t, d.Client)
	check(t, disk.Free())
	for c := range seen { // the adopted hold may be announced first
		if c.Kind == api.ChangeSandboxReleased {
			break
		}
	}
	d.cli(t, "branch", work.ID, "--tag", "b", "--sync")
	equal(t, "the file in a branch", onDisk(t, d.child(t, "b", api.CreateOptions{}), "/work"), sum)

	// A workspace that is killed during a hold keeps what it had synced.
	check(t, disk.Fill(reserve))
	startStoring(t, work, "/last", 4)
	eventually(t, "the workspace is held at last", func() bool { return infoOf(t, work).Hold != "" })
	contains(t, d.try(t, nil, "kill", work.ID).stderr, "The workspace work is stopped")
	check(t, disk.Free())
	d.cli(t, "workspace", "resume", "work")
	equal(t, "the file after a kill", onDisk(t, work, "/work"), sum)
}

// unreclaimable returns the bytes in a memory cgroup that the kernel can free only by a kill.
func unreclaimable(t *testing.T, dir string) (bytes int64) {
	keys := []string{"total_rss", "total_shmem"}
	if unified {
		keys = []string{"anon", "shmem", "kernel"}
	}
	for line := range strings.Lines(readFile(t, dir+"/memory.stat")) {
		var key string
		var value int64
		if _, err := fmt.Sscan(line, &key, &value); err == nil && slices.Contains(keys, key) {
			bytes += value
		}
	}
	return bytes
}

// A cgroup's limit stands in for the host's memory: the kernel chooses its victim in the same way.
func TestKernelKillsAThrowAwaySandboxFirst(t *testing.T) {
	t.Parallel()
	for _, place := range []string{"in the daemon's cgroup", "in cgroups of their own"} {
		t.Run(place, func(t *testing.T) {
			path := newCgroup(t)
			dir, flags := cgroupMount(t, "memory")+path, []string{"--spares", "0"}
			if place == "in cgroups of their own" {
				flags = append(flags, "--cgroup-parent", path)
			}
			d := withScratch(t, flags...)
			ctx := testenv.Context(t)
			if place == "in the daemon's cgroup" {
				check(t, cgroups.WriteCgroupProc(dir, d.cmd.Process.Pid))
			}
			work := d.Sandbox(d.cli(t, "workspace", "create", "work", "--tag", scratch.tag))
			p, err := work.Start(ctx, api.ProcessRequest{Command: probe("hog", "40"), OpenStdin: true})
			check(t, err)
			readUntil(t, work, p.PID, 0, "begun")
			small := d.child(t, scratch.tag, api.CreateOptions{})
			scores := make([]int, 3)
			for i, pid := range []int{d.cmd.Process.Pid, infoOf(t, work).PID, small.PID} {
				_, err := fmt.Sscan(readFile(t, fmt.Sprintf("/proc/%d/oom_score_adj", pid)), &scores[i])
				check(t, err)
			}
			if scores[0] >= scores[1] || scores[1] >= scores[2] {
				t.Errorf("the daemon, the workspace and the throw-away sandbox have the oom_score_adj %v", scores)
			}

			limit, swap, none := "memory.limit_in_bytes", "memory.swappiness", "-1"
			if unified {
				limit, swap, none = "memory.max", "memory.swap.max", "max"
			}
			_ = os.WriteFile(filepath.Join(dir, swap), []byte("0"), 0) // a kernel without swap has no such file
			writeFile(t, filepath.Join(dir, limit), fmt.Sprint(unreclaimable(t, dir)+16<<20))
			refused(t, second(d.Fork(ctx, scratch.tag, 1, api.CreateOptions{})), api.CodeCapacity, "memory available")
			_, err = small.Exec(ctx, api.ExecRequest{Command: probe("hog", "40")})
			writeFile(t, filepath.Join(dir, limit), none)
			refused(t, err, api.CodeNotRunning, "ran out of memory")
			equal(t, "the cause", infoOf(t, small).FailureCause, api.CauseOutOfMemory)
			equal(t, "the workspace", execute(t, work, probe("cpus")).Stdout, "2\n")
			d.cli(t, "workspace", "delete", "work")
		})
	}
}
