package fault

import (
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

// startingGrace is longer than a machine that is still starting may be held.
const startingGrace = 3 * time.Second

// fillDuring stalls a call at a step, and keeps the disk full for startingGrace meanwhile.
func (w *world) fillDuring(disk *testenv.SmallDisk, step string, call func() error) {
	w.t.Helper()
	reached, release := w.stallAt(step)
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	select {
	case <-reached:
	case err := <-ended:
		w.t.Fatalf("it never came to %q: %v", step, err)
	}
	check(w.t, disk.Fill(0))
	time.Sleep(startingGrace)
	check(w.t, disk.Free())
	release()
	check(w.t, <-ended)
	w.arm(plan{})
}

// checkHeldWhileRecorded holds a machine that has started, while the daemon writes
// its record. A start that succeeds must give a machine that runs: a resume has
// dropped the suspended state by then.
func (w *world) checkHeldWhileRecorded(disk *testenv.SmallDisk) {
	t, ctx := w.t, testenv.Context(w.t)
	writer, err := w.source().Start(ctx, api.ProcessRequest{Command: probe("churn", "/churned").Command, OpenStdin: true})
	check(t, err)
	w.await("the writer has begun", func() bool { return errorOf(w.source().Stat(ctx, "/churned")) == nil })

	var children []*client.Sandbox
	w.fillDuring(disk, "create run/*/sandbox.json", func() (err error) {
		children, err = w.source().Fork(ctx, 1, api.CreateOptions{})
		return err
	})
	check(t, errorOf(w.source().Suspend(ctx)))
	w.fillDuring(disk, "rename run/", func() error { return errorOf(w.source().Resume(ctx)) })

	for name, s := range map[string]*client.Sandbox{"the child": children[0], "the resumed source": w.source()} {
		var printed strings.Builder
		err := s.WriteStdin(ctx, writer.PID, strings.NewReader("\n"), false)
		if err == nil {
			_, err = s.Attach(ctx, writer.PID, 0, func(e api.Event) error { return errorOf(printed.Write(e.Data)) })
		}
		if err != nil || printed.String() != "begun\nconsistent\n" {
			t.Errorf("the writer in %s printed %q: %v", name, printed.String(), err)
		}
	}
}
