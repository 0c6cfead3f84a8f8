package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

const freezeTimeout = 10 * time.Second

// A halt keeps a guest still for a capture. However that goes, the guest runs
// again, unless its sandbox is being removed.
type halt struct {
	*life
	doomed  context.Context
	resumed func(time.Duration)

	frozen bool
	paused time.Time // zero unless begin paused the machine
	pause  time.Duration
	err    error
}

func (h *halt) begin(ctx context.Context, sync, pause bool) (warning string, err error) {
	ctx, cancel := within(ctx, map[bool]time.Duration{false: answerTimeout, true: defaultBootWait}[sync], "the guest didn't get ready for its snapshot")
	defer cancel()
	stop := context.AfterFunc(h.doomed, cancel)
	defer stop()
	if err := h.checkNotHeld(ctx); err != nil {
		return "", cmp.Or(context.Cause(h.doomed), err)
	}
	ctx, stopWatching := h.untilHeld(ctx, heldGrace)
	defer stopWatching()
	if warning, err = h.freeze(ctx, sync); err != nil {
		return "", cmp.Or(context.Cause(h.doomed), err)
	}
	if h.frozen = true; pause {
		ctx, cancel := within(context.Background(), answerTimeout, "the machine didn't pause")
		defer cancel()
		asked := time.Now()
		if err = h.Pause(ctx); err == nil {
			h.paused = asked
		}
	}
	return warning, err
}

// freeze may give up on a guest that is slow. If that freezes later, it is
// thawed then, and the next halt waits for it.
func (h *halt) freeze(ctx context.Context, sync bool) (string, error) {
	if err := cmp.Or(await(ctx, h.greeted), await(ctx, h.settled)); err != nil {
		return "", err
	}
	type result struct {
		warning string
		err     error
	}
	frozen, settled := make(chan result), make(chan struct{})
	h.settled = settled
	go func() { // it ends with the agent's connection at the latest
		defer close(settled)
		warning, err := freeze(context.Background(), h.Machine, sync)
		if err != nil {
			_ = h.Agent.Hello(context.Background(), nil) // it may be half frozen
		}
		select {
		case frozen <- result{warning, err}:
		case <-ctx.Done():
			_ = h.Agent.Hello(context.Background(), nil) // its next call shows any failure
		}
	}()
	select {
	case r := <-frozen:
		return r.warning, r.err
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

// await waits for a channel to close, unless it is nil.
func await(ctx context.Context, done <-chan struct{}) error {
	if done == nil {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// end lets the guest run, once. pause is that of a live capture.
func (h *halt) end(pause time.Duration) error {
	if !h.frozen {
		return h.err
	}
	ctx, cancel := within(context.Background(), answerTimeout, "the guest didn't answer after its pause")
	defer cancel()
	if h.frozen, h.pause = false, pause; !h.paused.IsZero() {
		h.err = h.Resume(ctx)
		h.pause = time.Since(h.paused)
	}
	stop := context.AfterFunc(h.doomed, cancel) // only now: a cancelled Resume would end the process
	defer stop()
	if h.err = cmp.Or(h.err, h.thaw(ctx)); h.err == nil && h.resumed != nil && h.pause > 0 {
		h.resumed(h.pause)
	}
	return h.err
}

// thaw doesn't wait long for a guest that is held. That thaws once it is
// released, and the next halt waits for it.
func (h *halt) thaw(ctx context.Context) error {
	thawed, settled := make(chan error, 1), make(chan struct{})
	h.settled = settled
	go func() { // it ends with the agent's connection at the latest
		defer close(settled)
		thawed <- h.Agent.Hello(context.Background(), nil)
	}()
	ctx, stopWatching := h.untilHeld(ctx, heldGrace)
	defer stopWatching()
	select {
	case err := <-thawed:
		return err
	case <-ctx.Done():
	}
	if cause := context.Cause(ctx); !errors.Is(cause, errDiskFull) {
		return cause
	}
	return nil
}

// freeze stops the workload, so that it is frozen in every child too.
func freeze(ctx context.Context, m *machine.Machine, sync bool) (warning string, err error) {
	var frozen proto.Frozen
	err = m.Agent.Call(ctx, proto.OpFreeze, proto.Freeze{Sync: sync, TimeoutMS: freezeTimeout.Milliseconds()}, &frozen)
	return frozen.Warning[:min(len(frozen.Warning), 1024)], err
}
