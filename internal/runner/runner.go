// Package runner is the forkd-vmm process: one sandbox's machine and private
// disk, driven by the daemon and able to outlive it.
package runner

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/runner/disk"
	"github.com/forkd-go/forkd/internal/runner/jail"
	"github.com/forkd-go/forkd/internal/runner/wire"
	"github.com/forkd-go/forkd/internal/unixfd"
)

var capabilities = []wire.Op{
	wire.OpBoot, wire.OpPrepare, wire.OpRestore, wire.OpAttach, wire.OpPause, wire.OpResume, wire.OpSave, wire.OpReadOnly, wire.OpQuit,
}

type runner struct {
	halt *engine.Halt // ends the process
	hold diskHold

	mu      sync.Mutex    // held for a request
	engine  engine.Engine // set by prepare
	device  *os.File      // set by prepare, and may stay nil
	machine engine.Machine
	disk    *disk.Disk
	// The sockets of the agent's port and of the network. With the host's ends
	// held here too, the guest sees nothing when a daemon goes.
	guestEnds, hostEnds []*os.File
	outlive             bool
	paused              bool
	// undoing, unless it is nil, is closed once a pause that was given up has been undone.
	undoing     chan struct{}
	confinement wire.Confinement
}

// Main serves the daemon until the machine stops. It returns nil if the daemon
// asked for that.
func Main() error {
	if err := jail.Enter(); err != nil {
		return err
	}
	for _, fd := range []int{wire.ControlFD, wire.ListenerFD} {
		if _, err := syscall.Getsockname(fd); err != nil {
			return errors.New("this program is started by the forkd daemon, once for each sandbox")
		}
		syscall.CloseOnExec(fd)
	}
	syscall.CloseOnExec(wire.ClaimFD)
	// Nor may an engine's program get what the daemon inherited. This needs Linux 5.11.
	_ = unix.CloseRange(wire.ClaimFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	r := &runner{halt: engine.NewHalt()}
	go func() {
		conn, listener := unixfd.Polled(wire.ControlFD), unixfd.Polled(wire.ListenerFD)
		var err error
		for err == nil {
			if err = r.serve(conn); err == nil {
				conn, err = unixfd.AcceptInPlaceOf(conn, listener)
			}
		}
		r.halt.Stop(err)
	}()
	<-r.halt.Done()
	r.mu.Lock()
	if r.machine != nil {
		r.disk.Close() // or a held write would keep the machine from stopping
		if r.undoing != nil {
			<-r.undoing
		}
		r.machine.Close()
	}
	if err := r.halt.Err(); !errors.Is(err, engine.ErrClosed) {
		return err
	}
	return nil
}

// serve answers one daemon. It returns nil to wait for the next. Otherwise it
// leaves conn open, so that the daemon sees it close only as the process ends.
func (r *runner) serve(conn *os.File) error {
	err := wire.Send(conn, &wire.Reply{Version: wire.Version, Capabilities: capabilities, PID: os.Getpid()})
	for err == nil {
		var request wire.Request
		var fds []int
		if fds, err = wire.Receive(conn, &request); err != nil {
			break
		}
		if request.Op == wire.OpQuit {
			return engine.ErrClosed
		}
		var reply wire.Reply
		files, failure := r.answer(request, wire.Files(fds), &reply)
		if reply.Confinement = r.confinement; failure != nil {
			reply.Error, reply.NoSpace = failure.Error(), diskspace.IsFull(failure)
		}
		err = r.hold.sendReply(conn, request.Version, &reply, files)
	}
	r.hold.forgetDaemon()
	if !r.outlive {
		return engine.ErrClosed
	}
	_ = syscall.Shutdown(wire.ControlFD, syscall.SHUT_RDWR) // it keeps its number for the next
	if r.paused {                                           // the daemon went in the middle of a snapshot
		_, err = r.answer(wire.Request{Op: wire.OpResume}, nil, nil)
		return err
	}
	return nil
}

func (r *runner) answer(request wire.Request, files []*os.File, reply *wire.Reply) (_ []*os.File, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if starting := request.Op == wire.OpBoot || request.Op == wire.OpRestore; starting && r.machine == nil {
		if err := r.start(request, files); err != nil {
			return nil, err
		}
		return r.hostEnds, nil
	}
	defer unixfd.CloseAll(files...)
	switch {
	case request.Op == wire.OpPrepare && r.engine == nil:
		return nil, r.prepare(request)
	case r.machine == nil:
		return nil, errors.New("no machine has been started")
	case request.Op == wire.OpAttach:
		return r.hostEnds, nil
	case request.Op == wire.OpPause && !r.paused:
		err := r.pause()
		r.paused = err == nil
		return nil, err
	case request.Op == wire.OpResume && r.paused:
		r.paused = false
		return nil, r.machine.Resume()
	case request.Op == wire.OpSave && len(files) == 1:
		return nil, r.save(request.Save, files[0])
	case request.Op == wire.OpReadOnly:
		if w, can := r.machine.(engine.Watcher); can {
			reply.Blocks, err = w.ReadOnly()
		}
		return nil, err
	}
	return nil, fmt.Errorf("the request %q is unknown or out of turn", request.Op)
}
