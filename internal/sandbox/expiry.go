package sandbox

import (
	"context"
	"log/slog"
	"time"

	"github.com/forkd-go/forkd/api"
)

// retrySuspend is the least time between tries to suspend a sandbox that has timed out.
const retrySuspend = 10 * time.Second

// busy counts a call until done. The time to live runs from the end of the last.
func (s *Sandbox) busy() (done func()) {
	s.renew(+1)
	return func() { s.renew(-1) }
}

func (s *Sandbox) renew(calls int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls, s.active = s.calls+calls, time.Now()
	if calls > 0 {
		s.overdue = time.Time{}
	}
	s.armLocked()
}

// dueLocked returns when the sandbox times out as things stand, or zero for never.
func (s *Sandbox) dueLocked() (due time.Time) {
	keptAt, keepFor := s.record.keptAt(), s.manager.config.KeepFor
	switch {
	case s.gone, s.record.Suspended != "" && keptAt.IsZero():
		return due
	case s.calls > 0:
	case s.record.Suspended == "" && s.record.ttl() > 0:
		due = s.active.Add(s.record.ttl())
	case s.record.Suspended != "" && keepFor > 0:
		due = keptAt.Add(keepFor)
	}
	if deadline := time.Unix(s.record.Options.DeadlineUnix, 0); deadline.Unix() != 0 && (due.IsZero() || deadline.Before(due)) {
		due = deadline
	}
	return due
}

func (s *Sandbox) armLocked() {
	if s.expiry != nil {
		s.expiry.Stop()
	}
	if due := s.dueLocked(); !due.IsZero() {
		s.expiry = time.AfterFunc(max(time.Until(due), time.Until(s.reprieve)), func() { s.manager.background(s.expire) })
	}
}

func (s *Sandbox) expiresAtUnix() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return max(0, s.dueLocked().Unix())
}

// expiredLocked is false for a timer that fired just as a call came.
func (s *Sandbox) expiredLocked() bool {
	due := s.dueLocked()
	return !due.IsZero() && !time.Now().Before(due)
}

func (s *Sandbox) expire() {
	s.mu.Lock()
	expired, r, l, overdue := s.expiredLocked(), s.record, s.life, s.overdue
	if !expired {
		s.armLocked() // the wall clock may have been set back
	}
	s.mu.Unlock()
	if !expired {
		return
	}
	keep := l.running() && r.Options.OnTimeout != api.OnTimeoutKill
	if keep && r.Options.OnTimeout == api.OnTimeoutAuto {
		// One that can't be suspended is kept running, within the same bound.
		keepFor := s.manager.config.KeepFor
		tooLong := keepFor > 0 && !overdue.IsZero() && time.Since(overdue) > keepFor
		keep = !r.pastDeadline() && !tooLong && l.hasJob()
	}
	if keep {
		s.suspendIdle()
		return
	}
	// A call may have come meanwhile, or have removed it.
	_ = s.manager.remove(s, api.CauseTimeout, s.expiredLocked)
}

// suspendIdle suspends a sandbox that has timed out. If that fails, its time to live starts afresh.
func (s *Sandbox) suspendIdle() {
	ctx := context.Background()
	err := s.inTurn(ctx, func() error { return s.suspendInTurn(ctx, byTimeout) })
	if err == nil {
		s.manager.trimKept(s.tenant)
		return
	}
	slog.Warn("a sandbox that timed out couldn't be suspended, and keeps running", "id", s.id, "error", err)
	s.mu.Lock()
	s.reprieve = time.Now().Add(retrySuspend)
	if s.overdue.IsZero() {
		s.overdue = time.Now()
	}
	s.mu.Unlock()
	s.renew(0)
}
