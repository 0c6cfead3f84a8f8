package firecracker

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/internal/tether"
	"github.com/forkd-go/forkd/internal/unixfd"
)

type machine struct {
	*engine.Halt
	spec      engine.Spec
	child     engine.Child
	console   <-chan struct{} // nil until the child starts, and closed as it ends
	link      *tether.End
	guestDisk *guestDisk
	workers   sync.WaitGroup

	api, disk, tap, listener *os.File
	state, diff              *os.File      // where Firecracker writes a snapshot
	dirty                    []pages.Range // what spec.Scratch holds

	unbuilt      bool // it is to boot, and hasn't
	needsDiffing bool // it was paused, and has had no snapshot since
}

// watch says why Firecracker ended. A panic's last lines come first.
func (m *machine) watch() {
	success, how := m.child.Wait()
	if <-m.console; success {
		m.Stop(engine.ErrGuestStopped)
	}
	m.Stop(fmt.Errorf("%s ended %s", program, how))
}

// explain replaces the error of an API that has closed with the reason for that.
func (m *machine) explain(err error) error {
	if m.console != nil && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)) {
		<-m.Done()
		return m.Err()
	}
	return err
}

// call gives up on a Firecracker that doesn't answer, which is then out of step.
func (m *machine) call(method string, r request) error {
	const slowestBytesPerSecond = 2 << 20 // of a snapshot
	limit := 2*time.Minute + time.Duration(m.spec.MemoryBytes/slowestBytesPerSecond)*time.Second
	_ = m.api.SetDeadline(time.Now().Add(limit)) // if it is closed, the call says so
	err := call(patientConn{m.api, m.guestDisk, limit}, method, r)
	if _ = m.api.SetDeadline(time.Time{}); errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("%s didn't answer %s within %v", program, r.path, limit)
		m.Stop(err)
	}
	return err
}

// checkFiltered refuses a Firecracker that has added no filter to the jail's, as
// debug builds and those for glibc don't. A kernel before 5.9 doesn't count them.
func (m *machine) checkFiltered() error {
	count := func(process any) (n int) {
		status, _ := os.ReadFile(fmt.Sprint("/proc/", process, "/status"))
		_, rest, _ := strings.Cut(string(status), "Seccomp_filters:")
		_, _ = fmt.Sscan(rest, &n)
		return n
	}
	if theirs := count(m.child.PID()); theirs > 0 && theirs < count("self")+2 {
		return fmt.Errorf("this %s has no seccomp filters of its own: %s", program, advice)
	}
	return nil
}

func (m *machine) put(requests ...request) error {
	for _, r := range requests {
		if err := m.call("PUT", r); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) setState(state string) error {
	return m.explain(m.call("PATCH", request{"/vm", object{"state": state}}))
}

func (m *machine) Pause() error {
	m.needsDiffing = true
	return m.setState("Paused")
}

func (m *machine) Resume() error {
	if m.unbuilt {
		m.unbuilt = false
		return m.explain(m.put(request{"/actions", object{"action_type": "InstanceStart"}}))
	}
	if !m.needsDiffing {
		return m.setState("Resumed")
	}
	// After any pause, 1.16 holds back the vsock until the guest has seen a reset,
	// which only a snapshot sends. Even one that fails has done that, and its pages
	// wait for the next, so neither error is a reason to stop the guest.
	_ = m.snapshot()
	err := m.setState("Resumed")
	_, _ = m.fold()
	return err
}

func (m *machine) Close() error {
	m.Stop(engine.ErrClosed)
	m.child.Kill()
	m.link.Close()
	unixfd.CloseAll(m.api, m.disk, m.tap, m.listener, m.state, m.diff)
	_ = errors.Join(m.spec.Agent.SetDeadline(time.Now()), m.spec.Net.SetDeadline(time.Now())) // they stay the caller's
	m.workers.Wait()
	return nil
}
