package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

func awaitFailed(t *testing.T, s *client.Sandbox) {
	t.Helper()
	eventually(t, "the sandbox has failed", func() bool { return infoOf(t, s).State == api.StateFailed })
}

func TestWorkspaceKeepsWhatItSynced(t *testing.T) {
	t.Parallel()
	d := withScratch(t)
	s := d.Sandbox(d.cli(t, "workspace", "create", "w", "--tag", scratch.tag))
	equal(t, "the guest's view of its disk", get(t, s, "/sys/block/vda/queue/write_cache"), "write back\n")
	const hook = "/etc/forkd/after-fork.d/broken"
	var lines string
	for _, c := range []struct {
		name string
		end  func()
		says string
	}{
		{"kill", func() { contains(t, d.try(t, nil, "kill", s.ID).stderr, "The workspace w is suspended") }, ""},
		{"reboot", func() {
			refused(t, second(s.Exec(testenv.Context(t), api.ExecRequest{Command: probe("reboot")})), api.CodeNotRunning)
		}, "booted from its disk"},
		{"panic, and all that removes failed sandboxes", func() {
			refused(t, second(s.Exec(testenv.Context(t), api.ExecRequest{Command: probe("sysrq", "c")})), api.CodeNotRunning)
			refused(t, second(s.Ping(testenv.Context(t))), api.CodeNotRunning, "forkd workspace resume w")
			for _, args := range [][]string{{"cleanup"}, {"kill", s.ID}, {"kill", "--all"}, {"stop", "--all"}} {
				d.cli(t, args...)
			}
			check(t, d.start("--ephemeral"))
		}, "booted from its disk"},
		{"the stop of an ephemeral daemon, with a hook that fails", func() {
			check(t, second(s.WriteFile(testenv.Context(t), hook, strings.NewReader("no program"), client.FileOptions{Mode: 0o755})))
			execute(t, s, probe("sync"))
			d.cli(t, "stop")
			check(t, d.start())
		}, "processes are new; warming it failed"},
	} {
		lines += c.name + "\n"
		put(t, s, "/lines", lines)
		execute(t, s, probe("sync"))
		c.end()
		got := d.try(t, nil, "workspace", "resume", "w")
		if got.status != 0 || got.stdout != s.ID+"\n" || !strings.Contains(got.stderr, c.says) || (got.stderr == "") != (c.says == "") {
			t.Fatalf("the resume after %s: %+v", c.name, got)
		}
		s = d.Sandbox(s.ID)
		equal(t, "the file after "+c.name, get(t, s, "/lines"), lines)
	}

	// What it had before its last boot is in its next suspend too.
	check(t, s.Remove(testenv.Context(t), hook, false))
	child := d.child(t, d.cli(t, "workspace", "suspend", "w"), api.CreateOptions{})
	onDisk(t, child, "/absent") // drops its caches
	equal(t, "the file in a fork", get(t, child, "/lines"), lines)
}

// The power is cut as xfstests does it: the filesystem stops, and drops what it hasn't written.
func TestWorkspaceOutlastsAPowerCut(t *testing.T) {
	t.Parallel()
	if os.Getenv("FORKD_LAB") == "" {
		t.Skip("it mounts a loop device, which only the lab may do")
	}
	image, dir := filepath.Join(t.TempDir(), "image"), t.TempDir()
	run := func(args ...string) {
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%q: %v: %s", args, err, out)
		}
	}
	run("mkfs.ext4", "-q", image, "1G")
	// With so long an interval, the journal commits only for a sync.
	mount := []string{"mount", "-o", "loop,commit=3600,noinit_itable", image, dir}
	run(mount...)
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	d := withScratchIn(t, dir, "--spares", "0")
	s := d.Sandbox(d.cli(t, "workspace", "create", "w", "--tag", scratch.tag))
	pid, sum := infoOf(t, s).PID, <-startStoring(t, s, "/work", 4)
	unsynced := writeFile(t, dir+"/unsynced", "lost")

	const shutdown, noLogFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN
	root, err := os.Open(dir)
	check(t, err)
	check(t, unix.IoctlSetPointerInt(int(root.Fd()), shutdown, noLogFlush))
	root.Close()
	d.kill()
	check(t, syscall.Kill(pid, syscall.SIGKILL))
	eventually(t, "the filesystem is unmounted", func() bool { return unix.Unmount(dir, 0) == nil })
	run(mount...)
	gone(t, unsynced)

	// The host's next boot has another id.
	record := filepath.Join(home.Home(d.home).RunDir(), s.ID, "sandbox.json")
	writeFile(t, record, strings.Replace(readFile(t, record), `"boot":"`, `"boot":"0`, 1))
	check(t, d.start())
	s = d.Sandbox(s.ID)
	equal(t, "the sandbox", fmt.Sprint(infoOf(t, s).State, " ", infoOf(t, s).FailureCause), "failed lost")
	contains(t, d.try(t, nil, "workspace", "resume", "w").stderr, "booted from its disk")
	equal(t, "the file", onDisk(t, s, "/work"), sum)
	contains(t, d.cli(t, "verify"), "Damaged: 0")
}
