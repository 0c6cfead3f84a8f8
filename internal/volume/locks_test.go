package volume

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

var exclusive = proto.VolumeLock{Type: proto.LockWrite, End: proto.LockEnd}

func byteLock(at uint64) proto.VolumeLock {
	return proto.VolumeLock{Type: proto.LockWrite, Start: at, End: at}
}

func locking(owner proto.LockOwner, lock proto.VolumeLock) ask {
	r := proto.LockRequest(proto.VolumeSetLock, owner, lock)
	r.Path, r.Handle, r.Access = "file", 1, unix.O_RDWR
	return r
}

func TestLocksExcludeTheHostsPrograms(t *testing.T) {
	for _, flock := range []bool{false, true} {
		r, owner := newRig(t), proto.LockOwner{Flock: flock}
		f, err := os.OpenFile(r.dir+"/file", os.O_RDWR, 0)
		check(t, err)
		defer f.Close()
		host := func(lock proto.VolumeLock) error {
			if flock {
				return tryLock(int(f.Fd()), true, lock)
			}
			return unix.FcntlFlock(f.Fd(), unix.F_SETLK, toFlock(lock))
		}
		check(t, host(exclusive))
		r.expect(unix.EAGAIN, locking(owner, exclusive))
		if len(r.locks.holders) != 0 {
			t.Error("a refused lock keeps a descriptor")
		}
		check(t, host(proto.Unlocked))
		r.expect(0, locking(owner, exclusive))
		for handle := range uint64(maxHandles) { // evicts the handle that it was taken through
			r.expect(0, ask{Op: proto.VolumeOpen, Path: "file", Handle: 2 + handle})
		}
		if host(exclusive) == nil {
			t.Errorf("the host got the guest's lock (flock: %v)", flock)
		}
		r.restart(false)
		check(t, host(exclusive))
	}
}

func TestLocksAreBounded(t *testing.T) {
	r := newRig(t)
	for id := range uint64(maxLockOwners) {
		r.expect(0, locking(proto.LockOwner{ID: id}, byteLock(id)))
	}
	extra := proto.LockOwner{ID: maxLockOwners}
	r.expect(unix.ENOLCK, locking(extra, byteLock(extra.ID)))
	r.expect(0, locking(proto.LockOwner{}, proto.Unlocked))
	for i := range uint64(maxLockRanges - maxLockOwners + 1) {
		r.expect(0, locking(extra, proto.VolumeLock{Type: proto.LockWrite, Start: 1000 + 4*i, End: 1002 + 4*i}))
	}
	r.expect(unix.ENOLCK, locking(extra, byteLock(500)))
	r.expect(unix.ENOLCK, locking(extra, proto.VolumeLock{Type: proto.LockNone, Start: 1001, End: 1001}))
	r.expect(0, locking(extra, proto.Unlocked))
	r.expect(0, locking(extra, byteLock(500)))
}

func TestBadLocks(t *testing.T) {
	r := newRig(t)
	for _, lock := range []proto.VolumeLock{{Type: 3}, {Start: 2, End: 1}, {End: 1 << 63}} {
		r.expect(unix.EINVAL, locking(proto.LockOwner{}, lock))
	}
	r.expect(unix.EINVAL, locking(proto.LockOwner{Flock: true}, byteLock(1)))
	request := locking(proto.LockOwner{}, exclusive)
	request.Volume = 1
	r.expect(unix.EBADF, request) // a read-only volume opens nothing for writing
	request.Volume, request.Path = 0, "fifo"
	r.expect(unix.EACCES, request)
}

// The bound and the guest's reclaim both rely on Apply doing what the kernel does.
func TestRangesMatchTheKernels(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(1, 2))
	for range 500 {
		start := random.Uint64N(30)
		r.expect(0, locking(proto.LockOwner{}, proto.VolumeLock{Type: random.Uint64N(3), Start: start, End: start + random.Uint64N(6)}))
		for _, h := range r.locks.holders {
			info, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", h.fd))
			check(t, err)
			same := strings.Count(string(info), "lock:") == len(h.ranges)
			for _, lock := range h.ranges {
				same = same && strings.Contains(string(info), fmt.Sprintf(" %d %d\n", lock.Start, lock.End))
			}
			if !same {
				t.Fatalf("recorded %v, but the kernel has\n%s", h.ranges, info)
			}
		}
	}
}

func TestGracePeriodAdmitsNoNewLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, owner, waiter := newRig(t), proto.LockOwner{ID: 1}, proto.LockOwner{ID: 2}
		r.config.Grace = new(Grace)
		r.restart(true)
		end := r.config.Grace.Begin()
		r.config.Grace.Begin() // for a guest that never answers
		r.expect(unix.EAGAIN, locking(waiter, byteLock(0)))
		reclaim := locking(owner, byteLock(0))
		reclaim.Flags |= proto.LockReclaim
		r.expect(0, reclaim)
		end()
		r.expect(0, locking(owner, proto.VolumeLock{Type: proto.LockRead}))
		r.expect(unix.EAGAIN, locking(owner, byteLock(0)))
		r.expect(0, locking(owner, proto.Unlocked))
		r.expect(unix.EAGAIN, locking(waiter, byteLock(0)))
		time.Sleep(graceLimit)
		synctest.Wait()
		r.expect(0, locking(waiter, byteLock(0)))
	})
}
