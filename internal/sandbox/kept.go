package sandbox

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

// Timeouts say what becomes of sandboxes whose callers chose no timeout. Zero means no bound.
type Timeouts struct {
	DefaultTTL time.Duration
	// A sandbox that has a background job at its timeout is kept: suspended until
	// its next call. These bound for how long, and how many a tenant has.
	KeepFor time.Duration
	MaxKept int
}

// hasJob asks the guest whether it is running anything beyond what its snapshot
// came with. A guest that can't say, such as one with an older agent, may be.
func (l *life) hasJob() bool {
	ctx, cancel := within(context.Background(), answerTimeout, "the guest didn't answer")
	defer cancel()
	var reply proto.Jobs
	if l.held() || await(ctx, l.greeted) != nil || l.Agent.Call(ctx, proto.OpJobs, proto.JobQuery{}, &reply) != nil {
		return true
	}
	return reply.Running
}

// setJobBaseline tells a guest that has just been warmed that none of its processes
// is a job. If that fails, as with an older agent, the sandbox is only kept needlessly.
func setJobBaseline(ctx context.Context, m *machine.Machine) {
	_ = m.Agent.Call(ctx, proto.OpJobs, proto.JobQuery{SetBaseline: true}, nil)
}

// keptAt returns since when a sandbox has been kept. It is zero for one that the
// timeout auto didn't suspend, or whose user has since asked for it to stay.
func (r record) keptAt() time.Time {
	if r.KeptNS == 0 || r.Suspended != byTimeout || r.Options.OnTimeout == api.OnTimeoutSuspend || r.ttl() == 0 {
		return time.Time{}
	}
	return time.Unix(0, r.KeptNS)
}

// trimKept removes the tenant's sandboxes that have been kept longest, down to MaxKept.
func (m *Manager) trimKept(tenant string) {
	type candidate struct {
		*Sandbox
		since time.Time
	}
	var kept []candidate
	for _, s := range m.owned(tenant) {
		if r, _ := s.state(); !r.keptAt().IsZero() {
			kept = append(kept, candidate{s, r.keptAt()})
		}
	}
	slices.SortFunc(kept, func(a, b candidate) int { return a.since.Compare(b.since) })
	excess := len(kept) - cmp.Or(m.config.MaxKept, math.MaxInt)
	for _, c := range kept[:max(0, excess)] {
		// A call may be waking it, or another trim may have removed it.
		_ = m.remove(c.Sandbox, api.CauseTimeout, func() bool { return c.calls == 0 && c.record.keptAt().Equal(c.since) })
	}
}
