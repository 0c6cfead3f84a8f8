package sandbox

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/store"
)

// maxBehind is how many changes a watcher may have yet to take.
const maxBehind = 8 * api.MaxForks

// watchers maps the channel of each to its tenant. One that falls behind is closed.
type watchers struct {
	mu  sync.Mutex
	all map[chan *api.Change]string
}

// Watch emits an event once it is watching, and then a tenant's changes, in order.
func (m *Manager) Watch(ctx context.Context, tenant string, emit Emitter) error {
	w, changes := &m.watchers, make(chan *api.Change, maxBehind)
	w.mu.Lock()
	w.all[changes] = tenant
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.all, changes)
	}()
	err := emit(api.Event{Type: api.EventWatching})
	for err == nil {
		select {
		case c, ok := <-changes:
			if !ok {
				return api.Errorf(api.CodeCapacity, "the reader is %d changes behind, which is the limit: watch again, and then list", maxBehind)
			}
			err = emit(api.Event{Type: api.EventChange, Change: c})
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	return err
}

// announce never waits for a watcher.
func (m *Manager) announce(tenant string, c api.Change) {
	c.AtUnixMS = time.Now().UnixMilli()
	level := slog.LevelDebug
	if c.Cause != "" {
		level = slog.LevelInfo // no caller asked for it
	}
	slog.Log(context.Background(), level, c.Kind, "tenant", tenant, "name", c.ID+c.Tag, "cause", c.Cause)
	if m.config.Observe != nil {
		m.config.Observe(tenant, c)
	}
	w, table := &m.watchers, m.tenants()
	w.mu.Lock()
	defer w.mu.Unlock()
	for changes, watcher := range w.all {
		if watcher != tenant && (tenant != api.Operator || c.Tag == "" || !table.Get(watcher).Shares(c.Tag) ||
			m.store.CheckFree(store.Key{Tenant: watcher, Name: c.Tag}) != nil) { // its own tag hides the shared one
			continue
		}
		select {
		case changes <- &c:
		default:
			close(changes)
			delete(w.all, changes)
		}
	}
}

func (m *Manager) announceSnapshot(kind string, k store.Key, pauseMS float64) {
	m.changed(k)
	m.announce(k.Tenant, api.Change{Kind: kind, Tag: k.Name, DurationMS: pauseMS})
}

// announce needs the turn, which keeps a sandbox's changes in order.
func (s *Sandbox) announce(c api.Change) {
	if c.ID = s.id; c.Kind != api.ChangeSandboxRemoved {
		c.Sandbox = new(s.Info())
	}
	s.manager.announce(s.tenant, c)
}

// announceSince announces what took the sandbox from an earlier record to its present one.
func (s *Sandbox) announceSince(was record) {
	switch now := s.record; {
	case now.Suspended == byTimeout:
		s.announce(api.Change{Kind: api.ChangeSandboxSuspended, Cause: api.CauseTimeout})
	case now.Suspended != "" && was.Suspended == "":
		s.announce(api.Change{Kind: api.ChangeSandboxSuspended})
	case now.Suspended != "":
	case now.Recovery != "", was.Suspended != "" && now.Snapshot == was.Snapshot && now.Base == was.Base:
		s.announce(api.Change{Kind: api.ChangeSandboxResumed})
	default:
		s.announce(api.Change{Kind: api.ChangeSandboxRolledBack})
	}
}

// watchOver announces each hold of the sandbox's machine, which may be nil, and
// the machine's end unless that was asked for.
func (s *Sandbox) watchOver(l *life) {
	if l == nil {
		return
	}
	whileCurrent := func(announce func()) {
		_ = s.inTurn(s.doomed, func() error { // it fails for a sandbox that has gone
			if s.life == l {
				announce()
			}
			return nil
		})
	}
	announced := false // whether watchers know it as held
	announceHold := func() {
		held := l.held()
		switch {
		case held == announced || !l.running():
			return
		case held:
			s.announce(api.Change{Kind: api.ChangeSandboxHeld, Cause: api.CauseDiskFull})
		default:
			s.announce(api.Change{Kind: api.ChangeSandboxReleased})
		}
		announced = held
	}
	s.manager.tasks.Go(func() {
		for l.running() {
			held, changed := l.Held()
			if held != announced {
				whileCurrent(announceHold)
			}
			select {
			case <-changed:
			case <-l.Done():
			}
		}
		whileCurrent(s.announceFailure)
	})
}

// announceFailure does so once, however many daemons find the sandbox failed.
func (s *Sandbox) announceFailure() {
	if !s.place(s.record).FirstToNoteEnd() {
		return
	}
	cause, _ := s.failure(s.record)
	s.manager.metrics.failures.WithLabelValues(cause).Inc()
	s.announce(api.Change{Kind: api.ChangeSandboxFailed, Cause: cause})
}
