package e2b

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

const (
	defaultSecs = 300
	maxSecs     = 365 * 24 * 3600
	// startingSecs is the least that a sandbox is given while it starts. A
	// shorter timeout runs from when it is ready.
	startingSecs = 120
)

type lifetime struct{ Timeout *int64 }

func (l lifetime) seconds() (int64, error) {
	secs := *cmp.Or(l.Timeout, new(int64(defaultSecs)))
	if secs < 0 || secs > maxSecs {
		return 0, invalid("the timeout is %d seconds: give 0 to %d", secs, maxSecs)
	}
	return secs, nil
}

// expireIn sets the time to live too. That ends a sandbox which was resumed past
// its deadline by other means, and says how long one that wakes by itself has.
func expireIn(secs int64) api.UpdateRequest {
	return api.UpdateRequest{TTLSecs: new(secs + 1), DeadlineUnix: new(time.Now().Unix() + secs + 1)}
}

func endOf(s api.Sandbox) time.Time {
	return time.Unix(cmp.Or(s.DeadlineUnix, s.ExpiresAtUnix, s.CreatedAtUnix+10*maxSecs), 0).UTC()
}

// lastUse is how long a sandbox's signed URLs are remembered. One can wake it.
func lastUse(s api.Sandbox) time.Time {
	const month = 30 * 24 * time.Hour
	if s.DeadlineUnix == 0 {
		return time.Now().Add(month)
	} else if s.Labels[labelAutoResume] != "" {
		return endOf(s).Add(month)
	}
	return endOf(s)
}

// ready admits the caller to a sandbox that was started for secs or more.
func (c call) ready(s *client.Sandbox, info api.Sandbox, secs int64) (access, error) {
	dir, err := workDir(c.ctx, s)
	if err == nil && secs < startingSecs {
		info, err = s.Update(c.ctx, expireIn(secs))
	}
	if err != nil {
		return access{}, err
	}
	return c.admit(info, dir), nil
}

// alive describes a sandbox. E2B has no state for one that has failed.
func alive(ctx context.Context, s *client.Sandbox) (api.Sandbox, error) {
	info, err := s.Info(ctx)
	if err == nil && info.State == api.StateFailed {
		err = api.Errorf(api.CodeNotFound, "sandbox %s has failed: %s", s.ID, info.Failure)
	}
	return info, err
}

// resume moves the deadline first, or an old one could pass just afterwards.
func resume(ctx context.Context, s *client.Sandbox, secs int64) (api.Sandbox, error) {
	if _, err := s.Update(ctx, expireIn(max(secs, startingSecs))); err != nil {
		return api.Sandbox{}, err
	}
	return s.Resume(ctx)
}

type connectRequest struct {
	size
	lifetime
	Memory *bool
}

func (c call) connect(r connectRequest) (any, error) {
	info, secs, err := c.prolong(r)
	if err != nil {
		return nil, err
	}
	return c.ready(c.sandbox, info, secs)
}

// prolong resumes the sandbox if it is paused, and extends its timeout to that of
// the request if that is longer. It also returns the seconds to give to ready.
func (c call) prolong(r connectRequest) (api.Sandbox, int64, error) {
	unlock, err := c.deadlines.Lock(c.ctx, c.sandbox.ID)
	if err != nil {
		return api.Sandbox{}, 0, err
	}
	defer unlock()
	secs, errSecs := r.seconds()
	info, err := alive(c.ctx, c.sandbox)
	if err = cmp.Or(err, errSecs, keepsMemory(r.Memory)); err == nil {
		err = c.checkSize(r.size, info.SnapshotTag)
	}
	// A sandbox that was made by other means must not be ended by a mere connect.
	timed, paused := info.DeadlineUnix != 0 || info.Labels[labelTemplate] != "", info.State == api.StateSuspended
	switch later := expireIn(secs); {
	case err != nil:
	case paused && timed:
		info, err = resume(c.ctx, c.sandbox, secs)
		return info, secs, err
	case paused:
		info, err = c.sandbox.Resume(c.ctx)
	case timed && *later.DeadlineUnix > info.DeadlineUnix:
		info, err = c.sandbox.Update(c.ctx, later)
	}
	return info, startingSecs, err
}

func (c call) setTimeout(r lifetime) (any, error) {
	secs, err := r.seconds()
	if err != nil {
		return nil, err
	}
	unlock, err := c.deadlines.Lock(c.ctx, c.sandbox.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	info, err := c.sandbox.Update(c.ctx, expireIn(secs))
	if err == nil {
		c.config.Ledger.keep(info.ID, "", lastUse(info))
	}
	return nil, err
}

func (c call) pause(r struct {
	Memory              *bool
	RequireHealthyGuest bool
}) (any, error) {
	info, err := alive(c.ctx, c.sandbox)
	if err = cmp.Or(err, keepsMemory(r.Memory)); err != nil {
		return nil, err
	} else if info.State == api.StateSuspended {
		return nil, api.Errorf(api.CodeConflict, "sandbox %s is paused already", info.ID)
	}
	if r.RequireHealthyGuest {
		_, err = c.sandbox.Ping(c.ctx)
	}
	if err == nil {
		_, err = c.sandbox.Suspend(c.ctx)
	}
	if statusOf(err) == http.StatusConflict { // which the SDKs take to mean paused
		err = statusError{http.StatusInternalServerError, err}
	}
	return nil, err
}

func (c call) kill(struct{}) (any, error) {
	err := c.sandbox.Kill(c.ctx)
	if err == nil {
		c.config.Ledger.forget(c.sandbox.ID)
	}
	return nil, err
}
