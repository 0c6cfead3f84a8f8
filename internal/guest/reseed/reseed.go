// Package reseed keeps the copies of a snapshot from sharing the state of the
// random generators in their processes. It reads and writes those processes'
// memory, so they must be frozen from Prepare until the Plan is applied or
// abandoned. Only one goroutine at a time may use the package.
//
// All the searching happens in Prepare, before the snapshot. A copy makes only
// the writes in its Plan, and usually there are none.
package reseed

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// A Plan lists the writes that a restored guest makes before it thaws its
// workload. The zero value has none.
type Plan struct {
	targets []target
	spent   bool
}

// A target is one process's part of a Plan.
type target struct {
	*process
	wipe []span // the pages of its MADV_WIPEONFORK mappings that are in use
	keys twisterKeys
}

// Prepare makes OpenSSL reseed at its next draw in each of the processes, and
// plans the writes that only a copy may make. If some process could not be
// examined by the deadline, it returns an error as well as the plan for the rest.
func Prepare(pids []int, python Python, deadline time.Time) (Plan, error) {
	var plan Plan
	var failures []error
	for _, pid := range pids {
		if time.Now().After(deadline) {
			return plan, errors.Join(append(failures, errDeadline)...)
		}
		if err := plan.add(pid, python, deadline); err != nil && !isGone(err) {
			failures = append(failures, fmt.Errorf("process %d: %w", pid, err))
		}
	}
	return plan, errors.Join(failures...)
}

func (plan *Plan) add(pid int, python Python, deadline time.Time) error {
	p, err := openProcess(pid, deadline)
	if err != nil {
		return err
	}
	keys := python.keysIn(p)
	wipe, wipeErr := p.wipeOnForkPages()
	opensslErr := p.expireOpenSSL()
	if len(wipe) == 0 && keys.empty() {
		p.close()
	} else {
		p.mappings = nil // a snapshot has no use for them
		plan.targets = append(plan.targets, target{p, wipe, keys})
	}
	return errors.Join(wipeErr, opensslErr)
}

// wipeOnForkPages returns the pages that fork(2) would give a child as zeros.
func (p *process) wipeOnForkPages() ([]span, error) {
	var pages []span
	for _, m := range p.mappings {
		// The vDSO's getrandom keeps its state in droppable mappings, and
		// renews that state itself when the kernel is reseeded.
		if !m.wipeOnFork || m.droppable {
			continue
		}
		used, err := p.usedPages(m)
		pages = append(pages, used...)
		if err != nil {
			return pages, err
		}
	}
	return pages, nil
}

// A Restore describes how a guest came to run from a snapshot.
type Restore struct {
	// Forked is false for a sandbox that is being resumed. That keeps the
	// sequences which its code may have seeded on purpose.
	Forked bool
	// PythonNotified says that the next request which the warm interpreter
	// handles is one to reseed.
	PythonNotified bool
}

// Apply makes the writes, at most once. The kernel must have been reseeded first.
func (plan *Plan) Apply(r Restore) error {
	if plan.spent {
		return nil
	}
	plan.spent = true
	for _, t := range plan.targets {
		if err := t.apply(r); err != nil && !isGone(err) {
			return fmt.Errorf("reseed process %d: %w", t.pid, err)
		}
	}
	return nil
}

var zeroPage [pageSize]byte

func (t target) apply(r Restore) error {
	for _, pages := range t.wipe {
		for address := pages.start; address < pages.end; address += pageSize {
			// EIO says that the page is out of the process's own reach too: it is
			// protected, or a system call that was under way has unmapped it.
			if err := t.write(address, zeroPage[:]); err != nil && !errors.Is(err, unix.EIO) {
				return fmt.Errorf("wipe the page at %#x: %w", address, err)
			}
		}
	}
	key := searchBuffer[:twisterKeySize]
	for _, address := range t.keys.toReplace(r) {
		if err := fillRandom(key); err != nil {
			return err
		}
		if err := t.write(address, key); err != nil {
			return fmt.Errorf("replace the key at %#x: %w", address, err)
		}
	}
	return nil
}

func fillRandom(buffer []byte) error {
	for len(buffer) > 0 {
		n, err := unix.Getrandom(buffer, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return fmt.Errorf("getrandom: %w", err)
		}
		buffer = buffer[n:]
	}
	return nil
}

// Abandon makes Apply do nothing, as it must once the processes have run.
func (plan *Plan) Abandon() { plan.spent = true }

// Close releases the plan's descriptors. They keep no process's memory in use,
// so a child can leave this until its own next snapshot.
func (plan *Plan) Close() {
	for _, t := range plan.targets {
		t.close()
	}
	plan.targets = nil
}
