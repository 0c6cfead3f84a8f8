package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestEverydayCommands(t *testing.T) {
	ids := strings.Fields(shared.cli(t, "spawn", "--tag", python.ready(t), "-n", "2", "--live-fork"))
	id := ids[0][:10]
	contains(t, shared.cli(t, "ls"), ids[0], ids[1], "running")
	contains(t, shared.cli(t, "images"), "python", "ready", engineName)
	contains(t, shared.cli(t, "ping", "--child", id), "pong")
	equal(t, "exec", shared.try(t, strings.NewReader("piped"), "exec", id, "--env", "A=b", "--cwd", "/tmp", "--", "sh", "-c", "cat; echo $A $PWD >&2; exit 7"),
		outcome{"piped", "b /tmp\n", 7})
	equal(t, "exec's status after a timeout", shared.try(t, nil, "exec", id, "--timeout", "0.2", "--", "sleep", "300").status, 124)
	equal(t, "eval", shared.cli(t, "eval", id, "--", "print('hi'); int(np.ones(3).sum())"), "hi\n3")
	var result api.EvalResult
	got := shared.try(t, strings.NewReader("print(1)\r\nundefined\r\n"), "eval", id, "--json", "-")
	decode(t, got.stdout, &result)
	if got.status != 1 || result.Stdout != "1\n" || !strings.Contains(*result.Error, "NameError") {
		t.Errorf("a failing eval gave %+v", got)
	}
	equal(t, "run", shared.try(t, nil, "run", "--tag", "python", "--", "sh", "-c", "echo ran; exit 9"), outcome{"ran\n", "", 9})
	if got := shared.try(t, nil, "exec", "nothing", "--", "true"); got.status != 125 || !strings.Contains(got.stderr, "no sandbox") {
		t.Errorf("exec in no sandbox gave %+v", got)
	}
	equal(t, "kill", shared.cli(t, "kill", id), ids[0])
	equal(t, "kill --tag", shared.cli(t, "kill", "--tag", "python"), ids[1])
	equal(t, "what is left", shared.cli(t, "ls", "--json"), "[]")
}

func TestShell(t *testing.T) {
	t.Parallel()
	cmd := shared.command(testenv.Context(t), "shell", python.child(t).ID)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 33, Cols: 111})
	check(t, err)
	defer terminal.Close()
	screen := bufio.NewReader(terminal)
	_, err = screen.ReadString('#') // the prompt
	check(t, err)
	_, err = terminal.WriteString("stty size; exit 4\r")
	check(t, err)
	rest, _ := io.ReadAll(screen) // a terminal ends with an error
	contains(t, string(rest), "33 111")
	_ = cmd.Wait()
	equal(t, "the status", cmd.ProcessState.ExitCode(), 4)
}

func TestInterruptedRunLeavesNoSandbox(t *testing.T) {
	cmd := shared.command(testenv.Context(t), "run", "--tag", python.ready(t), "--", "sh", "-c", "echo up; sleep 3000")
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	check(t, err)
	check(t, cmd.Process.Signal(syscall.SIGINT))
	_ = cmd.Wait()
	equal(t, "the status", cmd.ProcessState.ExitCode(), 130)
	equal(t, "what is left", shared.cli(t, "ls", "-q"), "")
}

func TestFiftyPatches(t *testing.T) {
	onOneEngine(t)
	dir := t.TempDir()
	for i := 1; i <= 50; i++ {
		writeFile(t, fmt.Sprintf("%s/patches/%02d.patch", dir, i), fmt.Sprintf("--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-0\n+%d\n", i))
	}
	got := shared.try(t, nil, "fork", "--tag", python.ready(t), "--each", dir+"/patches/*.patch", "--parallel", "4", "--json",
		"--collect", "test.log", "--out", dir+"/out", "--cwd", "/repo", "--",
		"sh", "-c", `echo $FORKD_INDEX; patch -s -p1 -i "$FORKD_INPUT" && . ./test.sh`)
	var jobs []struct {
		Input string
		api.ExecResult
	}
	decode(t, got.stdout, &jobs)
	equal(t, "the status", got.status, 1)
	equal(t, "the summary", got.stderr, "7 passed, 43 failed\n")
	equal(t, "jobs", len(jobs), 50)
	for i, job := range jobs {
		equal(t, job.Input, fmt.Sprint(job.Stdout, job.ExitCode), fmt.Sprint(i, "\n", min(1, (i+1)%7)))
		equal(t, "its log", readFile(t, filepath.Join(dir, "out", filepath.Base(job.Input), "test.log")), fmt.Sprintln("tried", i+1))
	}
	equal(t, "what is left", shared.cli(t, "ls", "-q"), "")

	shared.try(t, nil, "fork", "--tag", "python", "--each", dir+"/patches/01.patch", "--collect", "/repo/test.log", "--out", dir+"/out", "--", "true")
	equal(t, "the earlier result, after a run that left none", readFile(t, dir+"/out/01.patch/test.log"), "tried 1\n")
	contains(t, shared.cli(t, "fork", "--tag", "python", "-n", "2", "--keep", "--", "sh", "-c", "echo child $FORKD_INDEX"), "exit 0", "child 0", "child 1")
	equal(t, "kept children", len(strings.Fields(shared.cli(t, "kill", "--all"))), 2)
	contains(t, shared.try(t, nil, "fork", "--tag", "python", "--each", dir+"/*.none", "--", "true").stderr, "matches no file")
}

// The programs are installed elsewhere, no daemon runs, and the engine is not named.
func TestQuickstart(t *testing.T) {
	t.Parallel()
	ctx, d, installed := testenv.Context(t), newHome(t), t.TempDir()
	for _, name := range []string{"forkd", "forkd-vmm", "forkd-guest"} {
		writeFile(t, filepath.Join(installed, name), readFile(t, filepath.Join(programs, name)))
	}
	forkd := func(dir string, args ...string) outcome {
		cmd := d.command(ctx, args...)
		cmd.Path, cmd.Dir, cmd.Env = filepath.Join(dir, "forkd"), "/", append(cmd.Env, "FORKD_ENGINE=")
		got := finish(t, cmd)
		if got.status != 0 {
			t.Fatalf("forkd %q: %+v", args, got)
		}
		return got
	}
	first := forkd(installed, "quickstart", "-n", "3")
	contains(t, first.stderr, "Built python")
	contains(t, first.stdout, "= 499500", "= 500500", "= 501501", "3 children answered")

	// Auto takes the best engine, which on a host with KVM is not the emulated one.
	var doctor struct{ Engine string }
	decode(t, forkd(installed, "doctor", "--json").stdout, &doctor)
	want := "qemu-tcg"
	if _, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0); err == nil && regexp.MustCompile(`(?m)^flags.* (vmx|svm)\b`).MatchString(readFile(t, "/proc/cpuinfo")) {
		want = "kvm"
	}
	equal(t, "the engine", doctor.Engine, want)
	equal(t, "whether it warns of emulation", strings.Contains(first.stderr, "security boundary"), want == "qemu-tcg")

	// The daemon goes on working without the folder that it came from.
	check(t, os.RemoveAll(installed))
	if again := forkd(programs, "quickstart", "-n", "1"); strings.Contains(again.stderr, "Built") {
		t.Errorf("it built the snapshot again: %s", again.stderr)
	}
	equal(t, "what is left", listing(t, home.Home(d.home).RunDir()), "")
}

func TestEveryCommandHasAnExample(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	commands := regexp.MustCompile(`(?m)^  ([a-z-]+)  +[A-Z]`).FindAllStringSubmatch(shared.cli(t, "--help"), -1)
	if len(commands) < 20 {
		t.Fatalf("found only %v", commands)
	}
	each(commands, func(_ int, match []string) {
		if name := match[1]; name != "help" && name != "completion" {
			help, err := exec.Command(filepath.Join(programs, "forkd"), name, "--help").Output()
			if err != nil || !regexp.MustCompile(`Examples:\n.*forkd `+name).Match(help) {
				t.Errorf("the help of %s has no example: %v", name, err)
			}
		}
	})
}
