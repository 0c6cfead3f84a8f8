package vmm

import (
	"fmt"
	"sync"
	"syscall"
	"time"
)

// disposableGrace is how long a machine may be held before it is ended, unless KeepWhenHeld was called.
const disposableGrace = 2 * time.Second

var errStarved = fmt.Errorf("the host's disk has no space for the machine's writes: %w", syscall.ENOSPC)

// hold is what the process has said about its guest's writes. The zero value is ready.
type hold struct {
	mu      sync.Mutex
	held    bool
	changed chan struct{} // closed at the next change; made on demand
	mayWait bool          // KeepWhenHeld was called
	starved bool          // it was ended for being held
	timer   *time.Timer
}

// Held reports whether the guest's writes are waiting for space on the host's
// disk. The channel is closed when that changes.
func (p *Process) Held() (held bool, changed <-chan struct{}) {
	h := &p.hold
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.changed == nil {
		h.changed = make(chan struct{})
	}
	return h.held, h.changed
}

// KeepWhenHeld has the machine wait for space as long as that takes. Until this
// is called it is ended instead, so that a start or a build fails and doesn't hang.
// It fails if that has happened, so call it before anything depends on the machine.
func (p *Process) KeepWhenHeld() error {
	p.hold.mu.Lock()
	defer p.hold.mu.Unlock()
	if p.hold.starved {
		return errStarved
	}
	p.hold.mayWait = true
	return nil
}

func (p *Process) setHeld(held bool) {
	h := &p.hold
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held == held {
		return
	}
	h.held = held
	if h.changed != nil {
		close(h.changed)
		h.changed = nil
	}
	if h.timer != nil {
		h.timer.Stop()
	}
	if held && !h.mayWait {
		h.timer = time.AfterFunc(disposableGrace, p.endIfDisposable)
	}
}

func (p *Process) endIfDisposable() {
	h := &p.hold
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held && !h.mayWait {
		h.starved = true
		p.signalKill()
	}
}

func (p *Process) wasStarved() bool {
	p.hold.mu.Lock()
	defer p.hold.mu.Unlock()
	return p.hold.starved
}
