package firecracker

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/engine/firecracker/fusefile"
	"github.com/forkd-go/forkd/internal/engine/kvm/sys"
	"github.com/forkd-go/forkd/internal/tether"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// start runs Firecracker with files, and has configure tell it what to run.
func start(spec engine.Spec, files []*os.File, configure func(*machine) error) (engine.Machine, error) {
	if spec.Scratch == nil {
		return nil, errors.New("the machine has no scratch file")
	}
	m := &machine{Halt: engine.NewHalt(), spec: spec, link: tether.New(), guestDisk: &guestDisk{Disk: spec.Disk}}
	err := m.child.OnThread(func() error {
		if err := m.prepare(); err != nil {
			return fmt.Errorf("make a place for %s: %w", program, err)
		}
		if err := m.spawn(files); err != nil {
			return err
		}
		if err := configure(m); err != nil {
			return err
		}
		return errors.Join(m.joinNetwork(), leaveProc())
	})
	if m.console != nil {
		m.workers.Go(m.watch)
	}
	if err != nil {
		err = m.explain(err)
		m.Close()
		return nil, err
	}
	return m, nil
}

// prepare moves this thread into the namespaces that Firecracker will have.
func (m *machine) prepare() error {
	binary, err := engine.FindProgram(program)
	if err != nil {
		return err
	}
	if err := enterNetwork(); err != nil {
		return err
	}
	if m.disk, err = enterRoot(binary, m.spec.MemoryBytes+2*engine.MaxStateBytes); err != nil {
		return err
	}
	m.workers.Go(func() {
		if err := fusefile.Serve(m.disk, m.guestDisk); err != nil {
			fmt.Fprintf(m.spec.Console, "forkd: the disk has stopped: %v\n", err)
			m.disk.Close()
		}
	})
	if m.state, err = os.Create(statePath); err != nil {
		return err
	}
	if m.diff, err = os.Create(diffPath); err != nil {
		return err
	}
	if m.listener, err = unixfd.Listen(fmt.Sprint(vsockPath, "_", tether.VsockPort)); err != nil {
		return err
	}
	m.workers.Go(m.answerAgent)
	m.workers.Go(func() { copyStream(m.link, m.spec.Agent) })
	m.workers.Go(func() { copyStream(m.spec.Agent, m.link) })
	return nil
}

// spawn returns once Firecracker's API is there.
func (m *machine) spawn(files []*os.File) error {
	// This process has a slack that would be most of a fork.
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0); err != nil {
		return err
	}
	console, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	err = m.child.Start(m.spec.Jail, engine.Program{
		Path: programPath, Args: []string{"--api-sock", apiPath, "--level", "Error"}, Files: files, Reopens: files,
		Writes: []string{sys.Path, tunDevice, runDir}, Calls: programCalls(),
		// Until the kernel has asked, the disk is root's, and in a user namespace nobody
		// may write it. This process must not ask: killed then, it would wait for itself.
		Stat: diskPath,
	}, func(cmd *exec.Cmd) {
		// Its root has no /dev/null, and it reads no input from a file.
		cmd.Stdin, cmd.Stdout, cmd.SysProcAttr.Cloneflags = m.state, theirs, unix.CLONE_NEWPID
	})
	if theirs.Close(); err != nil {
		console.Close()
		return err
	}
	// Only this thread can wait for the process, so the pipe tells of its end.
	ended := make(chan struct{})
	m.console = ended
	m.workers.Go(func() {
		defer close(ended)
		defer console.Close()
		followConsole(m.spec.Console, console, func() { m.Stop(engine.ErrGuestStopped) })
	})
	for {
		if m.api, err = unixfd.Dial(apiPath); !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ECONNREFUSED) {
			return err
		}
		select {
		case <-ended:
			return io.EOF
		default:
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 250_000}, nil) // it says nothing when it is ready
		}
	}
}

func (m *machine) joinNetwork() (err error) {
	if m.tap, err = openTap(); err == nil {
		m.workers.Go(func() { passFrames(m.tap, m.spec.Net) })
		m.workers.Go(func() { passFrames(m.spec.Net, m.tap) })
	}
	return err
}

// A caller is a connection from the guest, which any of its processes can make.
type caller struct {
	*os.File
	heard atomic.Int64
}

func (c *caller) Read(p []byte) (int, error) {
	n, err := c.File.Read(p)
	c.heard.Add(int64(n))
	return n, err
}

// answerAgent takes the guest's connections. Of those that haven't greeted, only
// the newest stay, or they could use up Firecracker's and keep the agent out.
func (m *machine) answerAgent() {
	var newest [8]*caller
	for turn := 1; ; turn++ {
		conn, err := unixfd.Accept(m.listener)
		if errors.Is(err, unix.EMFILE) {
			time.Sleep(100 * time.Millisecond)
			continue
		} else if err != nil {
			return
		}
		if old := newest[turn%len(newest)]; old != nil && old.heard.Load() < tether.GreetingSize {
			old.Close()
		}
		next := &caller{File: conn}
		newest[turn%len(newest)] = next
		m.workers.Go(func() { _ = m.link.Answer(next, turn) }) // each snapshot breaks it
	}
}

// copyStream is io.Copy with none of the calls that the jail refuses, and with a
// buffer that grows only for a link that carries much.
func copyStream(to io.Writer, from io.Reader) {
	for buf := make([]byte, 2<<10); ; {
		n, err := from.Read(buf)
		if err == nil {
			_, err = to.Write(buf[:n])
		}
		if err != nil {
			return
		}
		if n == len(buf) && n < 64<<10 {
			buf = make([]byte, 2*n)
		}
	}
}
