package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/engine/engines"
	"github.com/forkd-go/forkd/test/testenv"
)

var unified = cgroups.IsCgroup2UnifiedMode()

func needLayers(t *testing.T, names ...string) {
	t.Helper()
	confinement, err := shared.Confinement(testenv.Context(t))
	check(t, err)
	found := 0
	for _, layer := range confinement.Layers {
		for _, name := range names {
			if layer.Name == name {
				if found++; !layer.InForce {
					t.Skipf("this host has no %s: %s", name, layer.Detail)
				}
			}
		}
	}
	equal(t, "the layers that the daemon knows", found, len(names))
}

func cgroupMount(t *testing.T, controller string) string {
	t.Helper()
	if unified {
		return "/sys/fs/cgroup"
	}
	mount, err := cgroups.FindCgroupMountpoint("", controller)
	check(t, err)
	return mount
}

// cgroupOf returns the folder of a process's cgroup.
func cgroupOf(t *testing.T, pid int, controller string) string {
	t.Helper()
	paths, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	check(t, err)
	if unified {
		return filepath.Join(cgroupMount(t, controller), paths[""])
	}
	mount, root, err := cgroups.FindCgroupMountpointAndRoot("", controller)
	check(t, err)
	return filepath.Join(mount, strings.TrimPrefix(paths[controller], root))
}

// limitsOf reads a sandbox's memory, CPU and pids limits from the kernel.
func limitsOf(t *testing.T, s *client.Sandbox) (limits string, dirs []string) {
	t.Helper()
	files := []string{"memory.limit_in_bytes", "cpu.cfs_quota_us", "pids.max"}
	if unified {
		files = []string{"memory.max", "cpu.max", "pids.max"}
	}
	var values []string
	for _, file := range files {
		controller, _, _ := strings.Cut(file, ".")
		dir := cgroupOf(t, infoOf(t, s).PID, controller)
		contains(t, filepath.Base(dir), s.ID)
		values, dirs = append(values, strings.Fields(readFile(t, filepath.Join(dir, file)))[0]), append(dirs, dir)
	}
	return strings.Join(values, " "), dirs
}

func gone(t *testing.T, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s is left (%v)", path, err)
		}
	}
}

func TestBadLimitsAreRefused(t *testing.T) {
	t.Parallel()
	for _, options := range []api.CreateOptions{{MemoryLimitMiB: -1}, {MemoryLimitMiB: 1}, {MemoryLimitMiB: 1 << 50}, {CPULimit: -1}, {CPULimit: 0.001}} {
		_, err := shared.Fork(testenv.Context(t), "unused", 1, options)
		refused(t, err, api.CodeInvalid, "for no limit")
	}
	for _, parent := range []string{"relative", "/forkd-test-absent"} {
		contains(t, newHome(t).try(t, nil, "serve", "--listen", "127.0.0.1:0", "--cgroup-parent", parent).stderr, "--cgroup-parent "+parent)
	}
}

func TestLimitsLastAsLongAsTheSandbox(t *testing.T) {
	t.Parallel()
	needLayers(t, "memory_limit", "cpu_limit")
	ctx, d := testenv.Context(t), withScratch(t)
	var all []string
	limited := func(what string, s *client.Sandbox, want string) {
		t.Helper()
		got, dirs := limitsOf(t, s)
		equal(t, "the limits "+what, got, want)
		all = append(all, dirs...)
	}
	const asked = "268435456 150000 256"
	s := d.Sandbox(d.cli(t, "fork", "--tag", scratch.tag, "--memory-limit-mib", "256", "--cpu-limit", "1.5"))
	limited("of a new sandbox", s, asked)
	equal(t, "the cgroup above", filepath.Dir(all[0]), cgroupOf(t, os.Getpid(), "memory"))
	children, err := s.Fork(ctx, 1, api.CreateOptions{CPULimit: 1})
	check(t, err)
	limited("of its child", children[0], "268435456 100000 256")
	limited("after a live fork", s, asked)
	_, err = s.Suspend(ctx)
	check(t, err)
	gone(t, all[:3]...)
	_, err = s.Resume(ctx)
	check(t, err)
	limited("after a resume", s, asked)

	jail := infoOf(t, s).Jail
	d.kill()
	check(t, syscall.Kill(children[0].PID, syscall.SIGKILL))
	check(t, d.start())
	s = d.Sandbox(s.ID)
	equal(t, "an adopted one's jail", fmt.Sprint(infoOf(t, s).Jail), fmt.Sprint(jail))
	_, err = s.Rollback(ctx, scratch.tag)
	check(t, err)
	limited("after a restart and a rollback", s, asked)
	if failure := infoOf(t, d.Sandbox(children[0].ID)).Failure; failure == "" || strings.Contains(failure, "limit") {
		t.Errorf("one that was killed by hand has the failure %q", failure)
	}
	d.cli(t, "kill", "--all")
	gone(t, all...)
}

func cpuUsed(t *testing.T, pid int) (used time.Duration) {
	t.Helper()
	stat := readFile(t, fmt.Sprintf("/proc/%d/stat", pid))
	for _, field := range strings.Fields(stat[strings.LastIndexByte(stat, ')'):])[12:14] {
		ticks, err := strconv.Atoi(field)
		check(t, err)
		used += time.Duration(ticks) * 10 * time.Millisecond
	}
	return used
}

// privateMiB returns what a process and its children hold.
func privateMiB(t *testing.T, pid int) (mib int) {
	t.Helper()
	_, rest, _ := strings.Cut(readFile(t, fmt.Sprintf("/proc/%d/status", pid)), "RssAnon:")
	_, err := fmt.Sscan(rest, &mib)
	check(t, err)
	mib >>= 10
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for text := range strings.FieldsSeq(string(children)) {
			child, _ := strconv.Atoi(text)
			mib += privateMiB(t, child)
		}
	}
	return mib
}

func TestGreedyChildrenLeaveTheirSiblingAnswering(t *testing.T) {
	t.Parallel()
	needLayers(t, "memory_limit", "cpu_limit")
	ctx, tag := testenv.Context(t), scratch.ready(t)
	sibling := shared.child(t, tag, api.CreateOptions{})
	equal(t, "the cgroup of one with no limit", cgroupOf(t, sibling.PID, "pids"), cgroupOf(t, shared.cmd.Process.Pid, "pids"))
	answers := func(during string) { equal(t, "during "+during, execute(t, sibling, probe("cpus")).Stdout, "2\n") }

	answers("nothing")
	limit := privateMiB(t, sibling.PID) + 16
	hog, says := shared.child(t, tag, api.CreateOptions{MemoryLimitMiB: limit}), fmt.Sprintf("memory limit of %d MiB", limit)
	_, err := hog.Exec(ctx, api.ExecRequest{Command: probe("hog", "40")})
	refused(t, err, api.CodeNotRunning, says)
	contains(t, infoOf(t, hog).Failure, says, "memory_limit_mib")
	equal(t, "the cause", infoOf(t, hog).FailureCause, api.CauseMemoryLimit)
	answers("a memory hog")

	const share = 0.5
	greedy := shared.child(t, tag, api.CreateOptions{CPULimit: share})
	dir := cgroupOf(t, greedy.PID, "cpu")
	used := func() (total time.Duration) {
		pids, err := cgroups.GetPids(dir)
		check(t, err)
		for _, pid := range pids {
			total += cpuUsed(t, pid)
		}
		return total
	}
	start, before := time.Now(), used()
	for _, command := range []string{"spin", "bomb"} {
		p, err := greedy.Start(ctx, api.ProcessRequest{Command: probe(command), OpenStdin: true})
		check(t, err)
		readUntil(t, greedy, p.PID, 0, "begun")
		answers("a " + command)
	}
	eventually(t, "it has had a second of CPU time", func() bool { return used()-before > time.Second })
	if got, most := used()-before, time.Duration(share*float64(time.Since(start)))+200*time.Millisecond; got > most {
		t.Errorf("it used %v of CPU time, and its share is %v", got, most)
	}
	answers("both")
}

// A copy of what the guest holds doesn't fit within its limit.
func TestLiveBranchHasHeadroom(t *testing.T) {
	t.Parallel()
	needLayers(t, "memory_limit")
	if e, _ := engines.ByName(engineName); !e.Info().RunsProgram {
		t.Skip("this engine makes no copy: its twin shares the pages that the guest leaves alone")
	}
	hog := func(options api.CreateOptions) *client.Sandbox {
		s := shared.child(t, scratch.ready(t), options)
		p, err := s.Start(testenv.Context(t), api.ProcessRequest{Command: probe("hog", "40"), OpenStdin: true})
		check(t, err)
		readUntil(t, s, p.PID, 0, "begun")
		return s
	}
	s := hog(api.CreateOptions{MemoryLimitMiB: privateMiB(t, hog(api.CreateOptions{}).PID) + 28})
	shared.cli(t, "branch", s.ID, "--tag", untag(t, "near-its-limit"))
	equal(t, "the source", execute(t, s, probe("cpus")).Stdout, "2\n")
}

// newCgroup makes a cgroup beneath the tests' own, and returns its path from the root.
func newCgroup(t *testing.T) string {
	t.Helper()
	needLayers(t, "memory_limit", "cpu_limit")
	if unified {
		if os.Getenv("FORKD_LAB") == "" {
			t.Skip("it turns on controllers in the root cgroup, which only the lab may do")
		}
		check(t, cgroups.WriteFile("/sys/fs/cgroup", "cgroup.subtree_control", "+memory +cpu +pids"))
	}
	path := filepath.Join("/", strings.TrimPrefix(cgroupOf(t, os.Getpid(), "memory"), cgroupMount(t, "memory")), "forkd-test-"+rand.Text()[:8])
	for _, controller := range []string{"memory", "cpu", "pids"} {
		dir := cgroupMount(t, controller) + path
		if !strings.HasPrefix(dir, cgroupOf(t, os.Getpid(), controller)+"/") {
			t.Skip("the tests' own v1 cgroups have no path in common")
		}
		top := dir
		for !cgroups.PathExists(filepath.Dir(top)) {
			top = filepath.Dir(top)
		}
		check(t, os.MkdirAll(dir, 0o755))
		t.Cleanup(func() { check(t, cgroups.RemovePath(top)) })
	}
	return path
}

func TestEverySandboxGoesBeneathTheParent(t *testing.T) {
	t.Parallel()
	parent := newCgroup(t)
	d := withScratch(t, "--cgroup-parent", parent)

	// The floor is over all that this limit allows.
	limit, none := cgroupMount(t, "memory")+parent+"/memory.limit_in_bytes", "-1"
	if unified {
		limit, none = cgroupMount(t, "memory")+parent+"/memory.max", "max"
	}
	writeFile(t, limit, "128M")
	refused(t, second(d.Fork(testenv.Context(t), scratch.tag, 1, api.CreateOptions{})), api.CodeCapacity, parent+", whose limit is 128 MiB", "--min-free-memory-mib")
	writeFile(t, limit, none)

	s := d.child(t, scratch.tag, api.CreateOptions{})
	limits, dirs := limitsOf(t, s)
	equal(t, "its pids limit", strings.Fields(limits)[2], "256")
	for _, dir := range dirs {
		contains(t, dir, parent+"/forkd-"+s.ID)
	}
}

// That is how systemd delegates one, and how a container has one. The test
// moves its own process, so it runs alone.
func TestDaemonMakesRoomInItsOwnCgroup(t *testing.T) {
	if !unified {
		t.Skip("this host has cgroup v1")
	}
	ctx, own := testenv.Context(t), "/sys/fs/cgroup"+newCgroup(t)
	d := withScratch(t)
	check(t, cgroups.WriteCgroupProc(own, d.cmd.Process.Pid))
	unlimited := d.child(t, scratch.tag, api.CreateOptions{})

	check(t, cgroups.WriteCgroupProc(own, os.Getpid()))
	_, err := d.Fork(ctx, scratch.tag, 1, api.CreateOptions{CPULimit: 1})
	check(t, cgroups.WriteCgroupProc(filepath.Dir(own), os.Getpid()))
	refused(t, err, api.CodeUnsupported, "also holds process "+itoa(os.Getpid()), "--cgroup-parent")

	limited := d.child(t, scratch.tag, api.CreateOptions{CPULimit: 1})
	equal(t, "the cgroup above a limited one", filepath.Dir(cgroupOf(t, limited.PID, "cpu")), own)
	equal(t, "that of the other", cgroupOf(t, unlimited.PID, "cpu"), own+"/forkd-daemon")
}

// There the daemon can't see KVM's kernel threads, which a first sandbox leaves in its cgroup.
func TestDaemonMakesRoomInAContainer(t *testing.T) {
	if !unified {
		t.Skip("this host has cgroup v1")
	}
	own, d := "/sys/fs/cgroup"+newCgroup(t), newHome(t)
	d.copySnapshot(t, scratch.ready(t))
	const script = `
		(echo 0 >"$1/cgroup.procs" && exec "$2" serve --listen 127.0.0.1:0) &
		until [ -s "$FORKD_HOME/daemon.json" ]; do kill -0 $! && sleep 1 || exit; done
		"$2" fork --tag "$3" && "$2" fork --tag "$3" --cpu-limit 1 && "$2" stop --all`
	forkd := d.command(testenv.Context(t))
	cmd := exec.CommandContext(testenv.Context(t), "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh", own, forkd.Path, scratch.tag)
	cmd.Env = forkd.Env
	if got := finish(t, cmd); got.status != 0 {
		t.Errorf("got %+v", got)
	}
}
