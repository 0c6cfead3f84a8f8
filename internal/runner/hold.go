package runner

import (
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/forkd-go/forkd/internal/runner/wire"
)

var errHeld = fmt.Errorf("the guest's writes are waiting for space on the host's disk: %w", syscall.ENOSPC)

// diskHold tracks whether the guest's writes are waiting for space, and keeps
// the daemon informed. The zero value is ready.
type diskHold struct {
	mu     sync.Mutex // also held to send, so that no message overtakes a newer one
	held   bool
	begun  chan struct{} // closed as a hold begins; made on demand
	daemon *os.File      // nil unless one that takes notices is connected
}

func (h *diskHold) set(held bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held = held
	if held && h.begun != nil {
		close(h.begun)
	}
	h.begun = nil
	if h.daemon != nil {
		_ = wire.Send(h.daemon, &wire.Reply{Notice: true, Held: held}) // serve sees a broken connection too
	}
}

// next returns a channel that is closed as the next hold begins, or errHeld during one.
func (h *diskHold) next() (<-chan struct{}, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held {
		return nil, errHeld
	}
	if h.begun == nil {
		h.begun = make(chan struct{})
	}
	return h.begun, nil
}

// sendReply answers a daemon of the given protocol version, which gets notices from then on.
func (h *diskHold) sendReply(conn *os.File, version int, reply *wire.Reply, files []*os.File) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if version >= wire.NoticeVersion {
		h.daemon = conn
	}
	reply.Held = h.held
	return wire.Send(conn, reply, files...)
}

func (h *diskHold) forgetDaemon() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.daemon = nil
}

// pause stops the machine, or fails with errHeld and leaves it running.
//
// An engine finishes the guest's writes before it pauses, and can't be told to
// stop waiting for one. So a pause that meets a held write goes on in the
// background, and the machine resumes as soon as it has paused.
func (r *runner) pause() error {
	held, err := r.hold.next()
	if err != nil {
		return err
	}
	if r.undoing != nil {
		select {
		case <-r.undoing:
			r.undoing = nil
		case <-held:
			return errHeld
		}
	}
	paused := make(chan error, 1)
	go func() { paused <- r.machine.Pause() }()
	select {
	case err := <-paused:
		return err
	case <-held:
	}
	undone := make(chan struct{})
	r.undoing = undone
	go func() {
		defer close(undone)
		err := <-paused
		if err == nil {
			err = r.machine.Resume()
		}
		if err != nil {
			r.halt.Stop(err)
		}
	}()
	return errHeld
}
