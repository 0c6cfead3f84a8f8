package sandbox

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/gauge"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/runner/vmm"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

// answerTimeout bounds what an agent should answer at once, and is the grace
// on top of a timeout that the agent itself enforces.
const answerTimeout = 2 * time.Minute

// A Sandbox is an id, and the machines that have it one after another. It is
// safe for concurrent use.
type Sandbox struct {
	manager    *Manager
	id, tenant string
	createdNS  int64

	// doomed ends when the sandbox is removed, or left to the next daemon.
	doomed context.Context
	doom   context.CancelCauseFunc

	gate     *network.Gate
	forwards forwards
	inbound  atomic.Int32 // connections into it

	// turn is held to start, capture or end a machine. Take it before any lock.
	turn chan struct{}
	kept []*store.Hold // what the record names; guarded by turn

	mu         sync.Mutex
	record     record // changed under turn too
	life       *life  // changed under turn too; nil if there is no process
	suspending bool
	move       *hop.Move // set a little before the record's
	calls      int       // in progress
	admitted   int       // gateways' requests, which may have yet to make their call
	active     time.Time
	expiry     *time.Timer
	reprieve   time.Time // expiry doesn't fire before this
	overdue    time.Time // since when its timeout has failed to suspend it; zero after a call
	gone       bool      // removed, or left to the next daemon
}

// A life is one of a sandbox's machines.
type life struct {
	*machine.Machine
	origin  *store.Snapshot // what it started from; nil if that is damaged
	greeted chan struct{}   // closed once an adopted agent has answered; otherwise nil
	ended   string          // what was done to it; guarded by Sandbox.mu

	forkTime time.Duration // zero unless it is its sandbox's first

	// Guarded by Sandbox.turn.
	settled  chan struct{} // closed once the last freeze has been seen through
	last     machine.Last
	lastHold *store.Hold
}

func (m *Manager) newSandbox(id string, r record, l *life) *Sandbox {
	s := &Sandbox{manager: m, id: id, tenant: r.Tenant, createdNS: r.CreatedNS, turn: make(chan struct{}, 1), record: r, life: l, move: r.Move}
	s.doomed, s.doom = context.WithCancelCause(context.Background())

	s.gate = m.gateOf(r, l)
	if l != nil || r.outlastsMachine() {
		s.kept = r.hold(m.store)
	}
	return s
}

func (l *life) running() bool {
	if l == nil {
		return false
	}
	select {
	case <-l.Done():
		return false
	default:
		return true
	}
}

func (s *Sandbox) state() (record, *life) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.life
}

func (s *Sandbox) place(r record) vmm.Place {
	return machine.PlaceOf(s.manager.config.Home.RunDir(), s.id, r.Generation)
}

// Info describes the sandbox.
func (s *Sandbox) Info() api.Sandbox {
	r, l := s.state()
	info := api.Sandbox{
		ID: s.id, SnapshotTag: r.SnapshotTag, ForkedFrom: r.ForkedFrom, Workspace: r.Workspace, CreatedAtUnix: r.CreatedNS / int64(time.Second),
		GuestAddr: network.GuestAddress, Engine: r.Engine, State: api.StateRunning, Warning: cmp.Or(r.Recovery, r.Warning), CreateOptions: r.Options,
		CreatedAtUnixMS: r.CreatedNS / int64(time.Millisecond), ExpiresAtUnix: s.expiresAtUnix(), Node: s.manager.config.NodeName,
	}
	switch {
	case l.running():
		if info.PID = l.PID(); l.origin != nil {
			info.MemSizeMiB = l.origin.Settings.MemoryMiB
		}
		info.Jail, info.Netns = l.describeJail()
		if l.held() {
			info.Hold, info.HoldCause = errDiskFull.Error(), api.CauseDiskFull
		}
	case r.Suspended != "":
		info.State = api.StateSuspended
	default:
		cause, err := s.failure(r)
		info.State, info.FailureCause, info.Failure = api.StateFailed, cause, err.Error()
	}
	return info
}

// Measure is Info with the sandbox's memory.
func (s *Sandbox) Measure() api.Sandbox {
	info := s.Info()
	if info.PID != 0 {
		info.MemoryPrivateBytes, info.MemorySharedBytes = gauge.Process(info.PID)
	}
	return info
}

// ConsoleLog returns the end of what the guest's kernel has printed.
func (s *Sandbox) ConsoleLog() ([]byte, error) {
	r, _ := s.state()
	if r.Suspended != "" {
		return nil, nil // the log went with its machine
	}
	return s.place(r).Log()
}

func (s *Sandbox) notRunning(r record) error {
	if r.Suspended != "" {
		return api.Errorf(api.CodeNotRunning, "sandbox %s is suspended: resume it first", s.id)
	}
	_, err := s.failure(r)
	if s.hasDurableDisk(r) {
		return api.Errorf(api.CodeNotRunning, "sandbox %s has failed: %w; forkd workspace resume %s boots its disk", s.id, err, r.Workspace)
	}
	return api.Errorf(api.CodeNotRunning, "sandbox %s has failed: %w", s.id, err)
}

// inTurn runs f alone among the calls that start, capture or end a machine.
func (s *Sandbox) inTurn(ctx context.Context, f func() error) error {
	return s.inAnyTurn(ctx, func() error {
		if s.record.Move != nil {
			return beingMoved(s.id)
		}
		return f()
	})
}

// inAnyTurn is inTurn for the steps of a move.
func (s *Sandbox) inAnyTurn(ctx context.Context, f func() error) error {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	s.mu.Lock()
	gone := s.gone
	s.mu.Unlock()
	if gone {
		return NoSandbox(s.id)
	}
	return f()
}

// awake returns the running machine. It waits out a suspend, and undoes one
// that a timeout made.
func (s *Sandbox) awake(ctx context.Context) (*life, error) {
	s.mu.Lock()
	l, suspending := s.life, s.suspending
	s.mu.Unlock()
	if l.running() && !suspending {
		return l, nil
	}
	err := s.inTurn(ctx, func() (err error) {
		if s.record.wakes() {
			err = s.resumeInTurn(ctx)
		} else if !s.life.running() {
			err = s.notRunning(s.record)
		}
		l = s.life
		return err
	})
	return l, err
}

// use runs calls to the agent. A limit of zero leaves their time to the caller.
func (s *Sandbox) use(ctx context.Context, limit time.Duration, calls func(context.Context, *machine.Machine) error) error {
	defer s.busy()()
	l, err := s.awake(ctx)
	if err != nil {
		return err
	}
	if err := l.checkNotHeld(ctx); err != nil {
		return err
	}
	ctx, stopWatching := l.untilHeld(ctx, heldPatience)
	defer stopWatching()
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = within(ctx, limit, "the guest didn't answer")
		defer cancel()
	}
	if err := await(ctx, l.greeted); err != nil {
		return err
	}
	err = l.Explain(calls(ctx, l.Machine))
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.ended != "" && api.CodeOf(err) == api.CodeNotRunning {
		return api.Errorf(api.CodeNotRunning, "sandbox %s was %s during the call", s.id, l.ended)
	}
	return err
}

// call makes a call that has only a request and a reply.
func (s *Sandbox) call(ctx context.Context, op proto.Op, request, reply any) error {
	return s.use(ctx, answerTimeout, func(ctx context.Context, m *machine.Machine) error {
		return m.Agent.Call(ctx, op, request, reply)
	})
}

// Ping asks the agent for a sign of life.
func (s *Sandbox) Ping(ctx context.Context) (api.Pong, error) {
	var pong proto.Pong
	err := s.call(ctx, proto.OpPing, nil, &pong)
	return api.Pong{Pong: true, PID: pong.PID}, err
}
