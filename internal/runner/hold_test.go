package runner

import (
	"errors"
	"testing"

	"github.com/forkd-go/forkd/internal/engine"
)

// drainingMachine is one whose Pause first has to finish a write.
type drainingMachine struct {
	engine.Machine
	write   func()
	running chan bool // gets each change
}

func (m *drainingMachine) Pause() error {
	m.write()
	m.running <- false
	return nil
}

func (m *drainingMachine) Resume() error {
	m.running <- true
	return nil
}

func TestPauseThatMeetsAHeldWriteIsUndone(t *testing.T) {
	r, space := &runner{halt: engine.NewHalt()}, make(chan struct{})
	m := &drainingMachine{running: make(chan bool, 3)}
	r.machine = m
	m.write = func() {
		r.hold.set(true)
		<-space
		r.hold.set(false)
	}
	for _, when := range []string{"as the hold begins", "during the hold"} {
		if err := r.pause(); !errors.Is(err, errHeld) {
			t.Fatalf("a pause %s: got %v", when, err)
		}
	}

	close(space)
	if <-m.running || !<-m.running {
		t.Fatal("the machine didn't pause and resume once there was space")
	}
	m.write = func() {}
	if err := r.pause(); err != nil || <-m.running {
		t.Errorf("a pause after the hold: got %v", err)
	}
}
