// Package vmm is the daemon's handle on a forkd-vmm process.
package vmm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/runner/jail"
	"github.com/forkd-go/forkd/internal/runner/wire"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// quitGrace is how long a process may take to end by itself.
const quitGrace = 5 * time.Second

// A Process is a running forkd-vmm.
type Process struct {
	Place
	conn     *os.File
	process  *os.Process
	pid      int        // process forgets its own
	replies  chan reply // closed when the connection is
	done     chan struct{}
	released atomic.Bool
	killed   atomic.Bool // by this daemon
	hold     hold

	hasDevice   bool     // it was started with wire.DeviceFD
	private     *os.File // its disk, from Prepare until Start
	confinement atomic.Pointer[wire.Confinement]

	mu           sync.Mutex // held for a call
	capabilities []wire.Op  // nil until the greeting has been read
}

type reply struct {
	wire.Reply
	fds []int
}

func spawn(program string, at Place, bounds Bounds, id identity) (*Process, error) {
	log, errLog := os.OpenFile(string(at)+logSuffix, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	listener, errListener := unixfd.Listen(string(at) + socketSuffix)
	conn, theirs, errPair := unixfd.Pair(syscall.SOCK_STREAM)
	defer unixfd.CloseAll(log, listener, theirs)
	err := errors.Join(errLog, errListener, errPair)
	files := []*os.File{log, log, log, wire.ControlFD: theirs, wire.ListenerFD: listener, wire.ClaimFD: id.claim, wire.DeviceFD: id.device}
	if err == nil && strings.HasPrefix(program, "/proc/") { // another user couldn't follow that link
		var held *os.File
		if held, err = os.Open(program); err == nil {
			defer held.Close()
		}
		program, files = "/proc/self/fd/"+strconv.Itoa(len(files)), append(files, held)
	}
	var process *os.Process
	if err == nil {
		process, err = bounds.start(at, func(sys *syscall.SysProcAttr) (*os.Process, error) {
			if id.makesNamespaces {
				engine.AllowNamespaces(sys)
			}
			return startSlack(id.user, program, []string{filepath.Base(program), filepath.Base(filepath.Dir(string(at)))}, &os.ProcAttr{
				Dir:   "/",
				Env:   environment(),
				Files: files,
				Sys:   sys,
			})
		})
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return watch(at, conn, process, nil), nil
}

// startSlack starts a process whose timers may be late. The only ones in
// forkd-vmm are the runtime's, which would otherwise wake every 20 µs while a
// guest runs. QEMU sets a slack of its own.
func startSlack(user *jail.User, program string, args []string, attr *os.ProcAttr) (*os.Process, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(20*time.Millisecond), 0, 0, 0); err != nil {
		return nil, err
	}
	const usual = 50 * time.Microsecond
	defer unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(usual), 0, 0, 0) //nolint:errcheck // it has just worked
	if user == nil {
		return os.StartProcess(program, args, attr)
	}
	attr.Sys.Credential = &user.Credential
	return user.Start(func() (*os.Process, error) { return os.StartProcess(program, args, attr) })
}

// environment holds none of the daemon's secrets, and tunes the runtime. Without
// a collector on a timer, an idle child never wakes. A huge page would be most
// of its heap.
func environment() []string {
	return []string{"PATH=" + os.Getenv("PATH"), "GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=64MiB", "GODEBUG=disablethp=1,asyncpreemptoff=1"}
}

// Adopt connects to the process that an earlier daemon left.
func Adopt(at Place) (*Process, error) {
	conn, err := unixfd.Dial(string(at) + socketSuffix)
	if err != nil {
		return nil, err
	}
	// The pid comes from the kernel: a guest may have taken the process over.
	var greeting wire.Reply
	var process *os.Process
	var pid int
	if err = conn.SetReadDeadline(time.Now().Add(30 * time.Second)); err == nil {
		pid, err = unixfd.Speaker(conn)
	}
	if err == nil {
		_, err = wire.Receive(conn, &greeting)
	}
	if err == nil {
		process, err = os.FindProcess(pid)
	}
	if err = errors.Join(err, conn.SetReadDeadline(time.Time{})); err != nil {
		conn.Close()
		return nil, err
	}
	p := watch(at, conn, process, greeting.Capabilities)
	_ = p.KeepWhenHeld()                                // it has yet to report a hold
	if err := p.tighten(at.group().Group); err != nil { // that daemon may have gone during a save
		return nil, err
	}
	return p, nil
}

func watch(at Place, conn *os.File, process *os.Process, capabilities []wire.Op) *Process {
	// The greeting and one reply can be waiting at once.
	p := &Process{Place: at, conn: conn, process: process, pid: process.Pid, capabilities: capabilities, replies: make(chan reply, 2), done: make(chan struct{})}
	sharedOOMKills()
	go func() {
		defer close(p.done)
		defer process.Release() //nolint:errcheck // it closes the pidfd of one that was adopted
		p.receive()
		close(p.replies)
		p.setHeld(false)
		if p.released.Load() {
			return
		}
		conn.Close()
		unasked := !p.killed.Load()
		p.signalKill()        // it is ending already, unless it broke the protocol
		_, _ = process.Wait() // fails for one that was adopted
		if unasked {
			p.noteOOMKill()
		}
	}()
	return p
}

// receive returns when the connection ends, or brings a reply that nothing asked for.
func (p *Process) receive() {
	for {
		var r reply
		var err error
		if r.fds, err = wire.Receive(p.conn, &r.Reply); err != nil {
			return
		}
		p.setHeld(r.Held)
		if r.Notice {
			unixfd.CloseAll(wire.Files(r.fds)...)
			continue
		}
		select {
		case p.replies <- r:
		default:
			unixfd.CloseAll(wire.Files(r.fds)...)
			return
		}
	}
}

// PID returns the process's id.
func (p *Process) PID() int { return p.pid }

// Done is closed when the process has ended, or has been released.
func (p *Process) Done() <-chan struct{} { return p.done }

// call makes one request. A cancelled call would leave the connection out of
// step, so it ends the process.
func (p *Process) call(ctx context.Context, request wire.Request, files ...*os.File) (reply, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.capabilities != nil && !slices.Contains(p.capabilities, request.Op) {
		return reply{}, fmt.Errorf("this sandbox's forkd-vmm is too old for %q", request.Op)
	}
	defer context.AfterFunc(ctx, p.signalKill)()
	request.Version = wire.Version
	if err := wire.Send(p.conn, &request, files...); err != nil {
		p.conn.Close() // the watcher then ends the process, unless that has ended already
		<-p.done
		return reply{}, fmt.Errorf("send %s: %w: %w", request.Op, err, p.ended(ctx))
	}
	r, ok := <-p.replies
	if ok && p.capabilities == nil {
		p.capabilities = r.Capabilities
		r, ok = <-p.replies
	}
	switch {
	case !ok:
		return reply{}, p.ended(ctx)
	case r.Error != "":
		unixfd.CloseAll(wire.Files(r.fds)...)
		if r.NoSpace {
			return reply{}, api.Errorf(api.CodeNoSpace, "%s", r.Error)
		}
		return reply{}, errors.New(r.Error)
	}
	if request.Op != wire.OpPrepare { // the jail is still open then
		p.confinement.CompareAndSwap(nil, &r.Confinement)
	}
	return r, nil
}

// ended explains a call that lost its connection.
func (p *Process) ended(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	<-p.done // so that the caller finds it ended
	return p.EndedError()
}

// EndedError is the error of a call that the end of the process has broken.
func (p *Process) EndedError() error {
	if p.wasStarved() {
		return errStarved
	}
	return api.Errorf(api.CodeNotRunning, "%w", p.Failure())
}

// signalKill reaches what the process has forked too, which the jail keeps in
// its group. While the process exists, no other group can have that id.
func (p *Process) signalKill() {
	p.killed.Store(true)
	if p.process.Signal(syscall.Signal(0)) == nil {
		_ = syscall.Kill(-p.pid, syscall.SIGKILL)
	}
	_ = p.process.Kill()
}

// Kill ends the process and waits for that.
func (p *Process) Kill() {
	// Asked to quit, it reaps its engine's process first.
	p.killed.Store(true)
	force := time.AfterFunc(quitGrace, p.signalKill)
	defer force.Stop()
	p.mu.Lock()
	_ = wire.Send(p.conn, &wire.Request{Op: wire.OpQuit}) // it may have ended
	p.mu.Unlock()
	<-p.done
	p.private.Close()
	for r := range p.replies {
		unixfd.CloseAll(wire.Files(r.fds)...)
	}
}

// Release closes the connection, and leaves the process to the next daemon.
func (p *Process) Release() {
	p.released.Store(true)
	p.conn.Close()
	<-p.done
}
