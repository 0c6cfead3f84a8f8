package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/test/testenv"
)

const (
	// diskMiB is far more than the clients' sandboxes and snapshots take, so that only a fill uses it up.
	diskMiB = 3072
	// reserveMiB is both the daemon's reserve and its floor. With a higher floor,
	// it would refuse most work before that met the full disk.
	reserveMiB = 32

	// A long fill outlasts the 30 seconds for which a call in progress waits.
	longFill = 35 * time.Second
)

// fills records when the disk was full: only that excuses a no_space or a hold. A
// fill is recorded before it begins, and lasts until no sandbox is held any more.
type fills struct {
	mu           sync.Mutex
	begun, ended int
	held         map[string]bool // the sandboxes seen held, until their clients have checked them
}

// watch returns a function that reports whether the disk has been full at any time since this call.
func (f *fills) watch() (wasFull func() bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ended := f.ended
	return func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.begun > ended
	}
}

func (f *fills) inProgress() bool { return f.watch()() }

func (f *fills) begin() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.begun++
}

func (f *fills) end(held map[string]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ended++
	for id := range held {
		f.held[id] = true
	}
}

// takeHeld reports whether a fill that has ended held the sandbox, and forgets that.
func (f *fills) takeHeld(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	held := f.held[id]
	delete(f.held, id)
	return held
}

// keepFilling fills the disk every 100 operations or so, until end have been started.
// The fills take turns to leave a little more than the reserve, the reserve, and nothing.
func (s *soak) keepFilling(random *rand.Rand, end int64, inTime func() bool) {
	for turn := 0; ; turn++ {
		next := s.started.Load() + 30 + random.Int64N(100)
		s.awaitOperation(min(next, end), inTime)
		if next >= end || !inTime() {
			return
		}
		length := 3*time.Second + time.Duration(random.Int64N(int64(7*time.Second)))
		if random.IntN(8) == 0 {
			length = longFill
		}
		const reserve = reserveMiB << 20
		var err error
		switch turn % 3 {
		case 0:
			err = s.fill("to the reserve", reserve, length)
		case 1:
			err = s.fill("to zero", 0, length)
		default:
			err = s.fill("nearly to the reserve", reserve+random.Int64N(8<<20), length)
		}
		if err != nil {
			s.t.Errorf("fill the disk: %v", err)
		}
	}
}

// fill keeps all but leave bytes of the disk taken for a while, and then frees them.
func (s *soak) fill(name string, leave int64, length time.Duration) error {
	s.count("fill " + name)
	held := map[string]bool{}
	s.fills.begin()
	defer s.fills.end(held)
	var errFill error
	for start := time.Now(); errFill == nil && time.Since(start) < length; time.Sleep(200 * time.Millisecond) {
		errFill = s.disk.Fill(leave) // again each time, as removals make room
		s.findHeld(held)
	}
	if err := s.disk.Free(); err != nil {
		return err
	}
	for start := time.Now(); !s.findHeld(held); time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > testenv.Patience {
			return fmt.Errorf("one of %v is still held, though there is room", held)
		}
	}
	return errFill
}

// findHeld adds the sandboxes that are held to a set. It reports whether the daemon said that none is.
func (s *soak) findHeld(held map[string]bool) (none bool) {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	all, err := s.client().Sandboxes(ctx)
	none = err == nil // the daemon may have been killed
	for _, info := range all {
		if info.HoldCause != api.CauseDiskFull {
			continue
		}
		none = false
		if !held[info.ID] {
			held[info.ID] = true
			s.count("sandbox held")
		}
	}
	return none
}
