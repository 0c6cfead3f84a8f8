package volume

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A guest gets ENOLCK beyond these bounds.
const (
	maxLockOwners = 256  // each takes a descriptor
	maxLockRanges = 4096 // each takes kernel memory, and slows other locks on its file
)

type holderKey struct {
	volume uint64
	owner  proto.LockOwner
}

// A holder is the open file description that has one owner's locks. It is not a
// handle, because those are evicted and are shared between owners.
type holder struct {
	fd     int
	ranges []proto.VolumeLock
}

// covers reports whether setting a lock gives the holder nothing new.
func (h *holder) covers(lock proto.VolumeLock) bool {
	if lock.Type == proto.LockNone {
		return true
	}
	missing := []proto.VolumeLock{lock}
	for _, held := range h.ranges {
		if held.Type == proto.LockWrite || held.Type == lock.Type {
			missing = held.Unlock().Apply(missing)
		}
	}
	return len(missing) == 0
}

// locks holds one guest's locks. No call here waits for a lock: the guest polls.
type locks struct {
	grace *Grace

	mu      sync.Mutex // take before handles.mu
	holders map[holderKey]*holder
	ranges  int // of all holders
}

func (r *request) setLock() error {
	owner, lock, ok := r.Lock()
	if !ok {
		return unix.EINVAL
	}
	t, key := r.locks, holderKey{r.Volume, owner}
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.holders[key]
	if h == nil {
		if lock.Type == proto.LockNone {
			return nil
		}
		if len(t.holders) >= maxLockOwners {
			return unix.ENOLCK
		}
		fd, err := r.openHolder(owner.Flock)
		if err != nil {
			return err
		}
		h = &holder{fd: fd}
		t.holders[key] = h
	}
	var err error = unix.EAGAIN
	if !t.grace.active() || r.Reclaims() || h.covers(lock) {
		err = t.setLocked(h, owner.Flock, lock)
	}
	if err == nil {
		_ = r.describe(h.fd) // the lock is set, so the request must not fail
	}
	// flock(2) gives up the old lock before it finds that the new one conflicts.
	givenUp := owner.Flock && errors.Is(err, unix.EAGAIN)
	if len(h.ranges) == 0 || givenUp {
		t.dropLocked(key)
	}
	return err
}

func (t *locks) setLocked(h *holder, flock bool, lock proto.VolumeLock) error {
	after := lock.Apply(h.ranges)
	total := t.ranges - len(h.ranges) + len(after)
	if total > maxLockRanges {
		return unix.ENOLCK
	}
	if err := tryLock(h.fd, flock, lock); err != nil {
		return err
	}
	h.ranges, t.ranges = after, total
	return nil
}

// openHolder opens the request's file once more. A process can take a read lock
// through one descriptor and a write lock through another, so the description
// for fcntl locks gets both rights if the volume and the file allow that.
func (r *request) openHolder(flock bool) (fd int, err error) {
	if r.Access > unix.O_RDWR {
		return -1, unix.EINVAL
	}
	err = r.onHandle(func(open int) error {
		attr, err := describe(open, "")
		if err != nil {
			return err
		}
		if !flock && !r.folder.readOnly {
			if fd, err = r.folder.reopen(open, attr, unix.O_RDWR, false); err == nil {
				return nil
			}
		}
		fd, err = r.folder.reopen(open, attr, r.Access, true)
		return err
	})
	return fd, err
}

// getLock finds a lock of fcntl(2) that conflicts with the request's.
func (r *request) getLock() error {
	owner, lock, ok := r.Lock()
	if !ok || owner.Flock || lock.Type == proto.LockNone {
		return unix.EINVAL
	}
	query := func(fd int) error {
		found := toFlock(lock)
		if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, found); err != nil {
			return err
		}
		conflict := proto.VolumeLock{Type: uint64(found.Type), Start: uint64(found.Start), End: proto.LockEnd}
		if found.Len > 0 {
			conflict.End = uint64(found.Start + found.Len - 1)
		}
		r.reply.Data = conflict.Append(nil)
		return nil
	}
	r.locks.mu.Lock()
	defer r.locks.mu.Unlock()
	if h := r.locks.holders[holderKey{r.Volume, owner}]; h != nil {
		return query(h.fd)
	}
	return r.onHandle(query)
}

var flockOperations = [...]int{proto.LockRead: unix.LOCK_SH, proto.LockWrite: unix.LOCK_EX, proto.LockNone: unix.LOCK_UN}

// tryLock fails with EAGAIN if another's lock conflicts.
func tryLock(fd int, flock bool, lock proto.VolumeLock) error {
	if flock {
		return unix.Flock(fd, flockOperations[lock.Type]|unix.LOCK_NB)
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, toFlock(lock))
}

func toFlock(lock proto.VolumeLock) *unix.Flock_t {
	f := &unix.Flock_t{Type: int16(lock.Type), Start: int64(lock.Start)}
	if lock.End != proto.LockEnd {
		f.Len = int64(lock.End - lock.Start + 1)
	}
	return f
}

// dropLocked unlocks before it closes, because a child of the daemon shares the
// description between its fork and its exec.
func (t *locks) dropLocked(key holderKey) {
	h := t.holders[key]
	if len(h.ranges) > 0 {
		_ = tryLock(h.fd, key.owner.Flock, proto.Unlocked) // closing releases it too
	}
	unix.Close(h.fd)
	t.ranges -= len(h.ranges)
	delete(t.holders, key)
}

func (t *locks) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key := range t.holders {
		t.dropLocked(key)
	}
}
