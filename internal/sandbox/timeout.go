package sandbox

import (
	"cmp"
	"context"
	"time"

	"github.com/forkd-go/forkd/api"
)

// lateness is how far in the past a new deadline may be, for a slow request or
// a client's clock. An earlier one is a mistake, such as a duration.
const lateness = 60

func checkDeadline(unix int64) error {
	if now := time.Now().Unix(); unix != 0 && (unix < now-lateness || unix > now+maxSeconds) {
		return invalid("deadline_unix is %d, and now is %d: give seconds since 1970, within the next ten years, or 0 for none", unix, now)
	}
	return nil
}

func (r record) pastDeadline() bool {
	return r.Options.DeadlineUnix != 0 && r.Options.DeadlineUnix <= time.Now().Unix()
}

// Update changes the timeouts. It doesn't wake a suspended sandbox.
func (s *Sandbox) Update(ctx context.Context, request api.UpdateRequest) (api.Sandbox, error) {
	done := s.busy()
	err := s.inTurn(ctx, func() error {
		next := s.record
		o := &next.Options
		if o.OnTimeout == api.OnTimeoutAuto && request.TTLSecs != nil {
			o.OnTimeout = api.OnTimeoutKill // a timeout that the user chose does as it says
		}
		o.TTLSecs, o.OnTimeout = cmp.Or(request.TTLSecs, o.TTLSecs), cmp.Or(request.OnTimeout, o.OnTimeout)
		if request.DeadlineUnix != nil {
			if o.DeadlineUnix = *request.DeadlineUnix; o.DeadlineUnix != s.record.Options.DeadlineUnix {
				if err := checkDeadline(o.DeadlineUnix); err != nil {
					return err
				}
			}
		}
		if next.Workspace != "" && (*o.TTLSecs != 0 || o.DeadlineUnix != 0) {
			return invalid("sandbox %s belongs to the workspace %s, which never expires", s.id, next.Workspace)
		}
		if err := checkOptions(*o); err != nil {
			return err
		}
		if next.KeptNS != 0 {
			next.KeptNS = time.Now().UnixNano()
		}
		return s.rewrite(next)
	})
	done()
	return s.Info(), err
}
