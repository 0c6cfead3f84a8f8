package sandbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

// A sandbox is held while its guest's writes wait for space on the host's disk.
const (
	// heldGrace is how long a new call, a branch or a suspend waits for a hold to end.
	heldGrace = 2 * time.Second
	// heldPatience is how long a call that was in progress does.
	heldPatience = 30 * time.Second
)

var errDiskFull = errors.New("its writes wait for space on the disk of FORKD_HOME, and it goes on once there is some: remove snapshots, sandboxes or other files")

// held reports whether the machine, which may be nil, is held.
func (l *life) held() bool {
	if l == nil {
		return false
	}
	held, _ := l.Held()
	return held
}

func (l *life) heldError() error {
	return api.Errorf(api.CodeNoSpace, "sandbox %s is held: %w", l.ID, errDiskFull)
}

// checkNotHeld fails if the machine is held, and still is after heldGrace.
func (l *life) checkNotHeld(ctx context.Context) error {
	held, changed := l.Held()
	if !held {
		return nil
	}
	select {
	case <-changed:
		return nil
	case <-time.After(heldGrace):
		return l.heldError()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// untilHeld returns a context that also ends once the machine has been held for
// patience without a break.
func (l *life) untilHeld(ctx context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for ctx.Err() == nil {
			var tooLong <-chan time.Time
			held, changed := l.Held()
			if held {
				tooLong = time.After(patience)
			}
			select {
			case <-changed:
			case <-tooLong:
				cancel(l.heldError())
			case <-ctx.Done():
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// follow makes a call that runs the user's code, and emits its output. To end
// such a call is to kill the code. So when a hold outlasts the call's patience,
// only the caller leaves: the code goes on, and its further output is dropped.
func follow[Reply any](ctx context.Context, m *machine.Machine, op proto.Op, request any, input []byte, emit Emitter) (Reply, error) {
	var none, reply Reply
	if err := context.Cause(ctx); err != nil {
		return none, err
	}
	var emitting sync.Mutex
	callerLeft := false
	forward := func(message proto.Message) error {
		emitting.Lock()
		defer emitting.Unlock()
		if callerLeft {
			return nil
		}
		return emit.emit(message)
	}
	call, endCall := context.WithCancelCause(context.WithoutCancel(ctx))
	ended := make(chan error, 1)
	go func() { // it ends with the agent's connection at the latest
		defer endCall(nil)
		ended <- m.Exchange(call, op, request, input, &reply, forward)
	}()
	select {
	case err := <-ended:
		return reply, err
	case <-ctx.Done():
	}
	cause := context.Cause(ctx)
	if !errors.Is(cause, errDiskFull) {
		endCall(cause)
		err := <-ended
		return reply, err
	}
	emitting.Lock()
	defer emitting.Unlock()
	callerLeft = true
	return none, fmt.Errorf("%w; what this call started will go on too", cause)
}
