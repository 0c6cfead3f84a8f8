package volume

import (
	"sync"
	"sync/atomic"
	"time"
)

// graceLimit bounds how long a guest that doesn't answer keeps others from locking.
const graceLimit = 30 * time.Second

// Grace is a daemon's grace period, as in NFS. While it lasts, guests can reclaim
// the locks that they held, and a new lock fails with EAGAIN. The zero value and
// nil are not in one.
type Grace struct{ pending atomic.Int32 }

// Begin keeps the period going until end is called or graceLimit has passed.
func (g *Grace) Begin() (end func()) {
	g.pending.Add(1)
	leave := sync.OnceFunc(func() { g.pending.Add(-1) })
	timer := time.AfterFunc(graceLimit, leave)
	return func() {
		timer.Stop()
		leave()
	}
}

func (g *Grace) active() bool { return g != nil && g.pending.Load() > 0 }
