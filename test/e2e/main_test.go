// Package e2e tests forkd as its users meet it: the real programs, the REST
// interface and real guests, on the first engine in FORKD_TEST_ENGINES. Tests run
// in parallel, unless they look at all that the shared daemon has, or set short timeouts.
package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/test/testenv"
)

var (
	check      = testenv.Check
	contains   = testenv.Contains
	engineName = testenv.Engines()[0]

	programs string
	shared   *daemon // has the snapshots that many tests fork
)

// hostVariable is in every daemon's environment, and must be in no guest's.
const hostVariable = "ONLY_ON_THE_HOST"

func TestMain(m *testing.M) {
	if err := runAll(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runAll(m *testing.M) error {
	scratch, err := os.MkdirTemp("", "forkd-e2e-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if programs, err = testenv.Programs(scratch); err != nil {
		return err
	}
	// The path is too long for a socket's address.
	shared = &daemon{home: filepath.Join(scratch, strings.Repeat("long home ", 15))}
	defer shared.kill()
	if err := shared.start("--ephemeral"); err != nil {
		return err
	}
	if m.Run() != 0 {
		return fmt.Errorf("the daemon's log:\n%s", &shared.log)
	}
	return nil
}

// A daemon is a real forkd serve, which ends if the tests do.
type daemon struct {
	*client.Client
	home   string
	env    []string
	cmd    *exec.Cmd
	log    logBuffer
	exited chan struct{}
}

// A logBuffer can be read while it is written.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (d *daemon) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(programs, "forkd"), args...)
	cmd.Env = append(os.Environ(), "FORKD_HOME="+d.home, "FORKD_ENGINE="+engineName, "FORKD_URL=", "FORKD_TOKEN=", hostVariable+"=1")
	cmd.Env = append(cmd.Env, d.env...)
	return cmd
}

func (d *daemon) start(flags ...string) error {
	d.cmd = d.command(context.Background(), append([]string{"serve", "--listen", "127.0.0.1:0"}, flags...)...)
	d.cmd.Stderr, d.cmd.SysProcAttr = &d.log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	d.exited = exited
	go func() {
		runtime.LockOSThread() // the death signal fires when this thread ends
		defer close(exited)
		cmd := d.cmd
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	for deadline := time.After(testenv.Patience); ; {
		if found, _, _ := home.Home(d.home).Daemon(); found != nil {
			token, err := home.ReadToken(found.TokenFile)
			d.Client = client.New(found.URL, token)
			return err
		}
		select {
		case <-exited:
			return fmt.Errorf("the daemon ended: %s", &d.log)
		case <-deadline:
			return errors.New("the daemon didn't start")
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (d *daemon) kill() {
	if d.cmd.Process != nil {
		_ = d.cmd.Process.Kill()
		<-d.exited
	}
}

// newHome returns a home with no daemon, in which nothing outlives the test.
func newHome(t *testing.T) *daemon { return newHomeIn(t, t.TempDir()) }

func newHomeIn(t *testing.T, dir string) *daemon {
	d := &daemon{home: filepath.Join(dir, "home")}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
		defer cancel()
		if out, err := d.command(ctx, "stop", "--all").CombinedOutput(); err != nil {
			t.Errorf("stop --all: %v: %s", err, out)
		}
	})
	return d
}

// copySnapshot gives a home one of the shared daemon's, without copying its data.
func (d *daemon) copySnapshot(t *testing.T, tag string) {
	t.Helper()
	from, to, m := home.Home(shared.home).StoreDir(), home.Home(d.home).StoreDir(), manifestOf(t, shared, tag)
	blobs := append(m.layers, m.path)
	for _, b := range []store.Blob{m.Kernel, m.Initramfs, m.State, m.Hot, m.Disk.Map, m.Memory.Map} {
		blobs = append(blobs, blobPath(shared, b))
	}
	check(t, os.MkdirAll(to+"/blobs", 0o700))
	names := []string{"/format", "/tags/" + store.DefaultTenant + "/" + tag}
	for _, blob := range blobs {
		check(t, os.Link(blob, to+strings.TrimPrefix(blob, from)))
		names = append(names, "/stamps/"+filepath.Base(blob))
	}
	for _, name := range names {
		writeFile(t, to+name, readFile(t, from+name))
	}
}

// onOneEngine is for a test of logic that no engine has a part in. The lab is many
// times slower than the host, so such a test runs only in make test-host.
func onOneEngine(t *testing.T) {
	if engineName != "qemu-tcg" {
		t.Skip("it is the same on every engine, and make test-host runs it on qemu-tcg")
	}
}

// An outcome is how a command line ended.
type outcome struct {
	stdout, stderr string
	status         int
}

func finish(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (d *daemon) try(t *testing.T, stdin io.Reader, args ...string) outcome {
	t.Helper()
	cmd := d.command(testenv.Context(t), args...)
	cmd.Stdin = stdin
	return finish(t, cmd)
}

// cli returns the output of a command line that succeeds.
func (d *daemon) cli(t *testing.T, args ...string) string {
	t.Helper()
	got := d.try(t, nil, args...)
	if got.status != 0 {
		t.Fatalf("forkd %q: %+v", args, got)
	}
	return strings.TrimSpace(got.stdout)
}

// A fixture is a snapshot of the shared daemon's, built by the first test that needs it.
type fixture struct {
	tag   string
	build func(t *testing.T, tag string)

	once  sync.Once
	built time.Time
}

func (f *fixture) ready(t *testing.T) string {
	t.Helper()
	f.once.Do(func() {
		f.build(t, f.tag)
		f.built = time.Now()
	})
	if f.built.IsZero() {
		t.Fatalf("the snapshot %s wasn't built", f.tag)
	}
	return f.tag
}

func (f *fixture) fork(t *testing.T, n int) []*client.Sandbox {
	t.Helper()
	children, err := shared.Fork(testenv.Context(t), f.ready(t), n, api.CreateOptions{})
	check(t, err)
	remove(t, children...)
	return children
}

func (f *fixture) child(t *testing.T) *client.Sandbox {
	t.Helper()
	return f.fork(t, 1)[0]
}

// remove ends sandboxes when the test does.
func remove(t *testing.T, sandboxes ...*client.Sandbox) {
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
		defer cancel()
		each(sandboxes, func(_ int, s *client.Sandbox) {
			if err := s.Kill(ctx); err != nil && api.CodeOf(err) != api.CodeNotFound {
				t.Error(err)
			}
		})
	})
}

func each[T any](items []T, f func(int, T)) {
	var all sync.WaitGroup
	for i, item := range items {
		all.Go(func() { f(i, item) })
	}
	all.Wait()
}

func script(text string) api.Command { return api.Command{Args: []string{"sh", "-c", text}} }

// execute may be called from any goroutine.
func execute(t *testing.T, s *client.Sandbox, c api.Command) api.ExecResult {
	t.Helper()
	result, err := s.Exec(testenv.Context(t), api.ExecRequest{Command: c})
	if err != nil {
		t.Errorf("exec %q: %v", c.Args, err)
	}
	return result
}

// sh returns the output of a script that succeeds.
func sh(t *testing.T, s *client.Sandbox, text string) string {
	t.Helper()
	result := execute(t, s, script(text))
	if result.ExitCode != 0 {
		t.Errorf("%s: %+v", text, result)
	}
	return strings.TrimSpace(result.Stdout)
}

// eval returns the value of code that succeeds.
func eval(t *testing.T, s *client.Sandbox, code string) string {
	t.Helper()
	result, err := s.Eval(testenv.Context(t), api.EvalRequest{Code: code})
	if result.Error != nil {
		err = errors.New(*result.Error)
	}
	if err != nil {
		t.Errorf("eval %s: %v", code, err)
	}
	if result.Result == nil {
		return ""
	}
	return *result.Result
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	testenv.Equal(t, what, got, want)
}

func refused(t *testing.T, err error, code api.Code, wanted ...string) {
	t.Helper()
	if api.CodeOf(err) != code {
		t.Errorf("got %v (%s), want the code %s", err, api.CodeOf(err), code)
		return
	}
	contains(t, err.Error(), wanted...)
}

// eventually waits for something that no call waits for.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testenv.Patience); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// listing names every file in a folder, with its size.
func listing(t *testing.T, dir string) string {
	t.Helper()
	var lines strings.Builder
	check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			fmt.Fprintln(&lines, strings.TrimPrefix(path, dir), info.Size())
		}
		return err
	}))
	return lines.String()
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	// A process that another test forked now would keep the file too busy to run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	check(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	check(t, err)
	return string(content)
}
