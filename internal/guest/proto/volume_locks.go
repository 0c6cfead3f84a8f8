package proto

import "math"

// The types of a lock, which are those of fcntl(2) on Linux.
const (
	LockRead = iota
	LockWrite
	LockNone
)

// LockEnd is the End of a lock that covers a file however far it grows.
const LockEnd = math.MaxInt64

// A LockOwner holds locks on one file. Its locks never conflict with each other.
type LockOwner struct {
	File  FileID
	ID    uint64 // chosen by the guest, for a process or an open file description
	Flock bool   // the lock is of flock(2), and covers the whole file
}

// A VolumeLock covers the bytes from Start to End, both included.
type VolumeLock struct{ Type, Start, End uint64 }

// Unlocked is the request that releases all of an owner's locks.
var Unlocked = VolumeLock{Type: LockNone, End: LockEnd}

// These are set in a request's Flags, above the lock's type.
const (
	lockFlock = 1 << 32 // the lock is of flock(2)
	// LockReclaim marks a lock that the guest held under an earlier host.
	LockReclaim = 1 << 33
)

// LockRequest makes a VolumeSetLock or a VolumeGetLock. A request has a fixed
// layout that older agents share, so a lock borrows the fields of other
// operations: Mode is the owner's ID, Flags the type, Offset the first byte and
// Size the last byte.
func LockRequest(op VolumeOp, owner LockOwner, l VolumeLock) VolumeRequest {
	r := VolumeRequest{Op: op, File: owner.File, Mode: owner.ID, Flags: l.Type, Offset: l.Start, Size: l.End}
	if owner.Flock {
		r.Flags |= lockFlock
	}
	return r
}

// Lock returns the arguments of LockRequest, and whether they are valid.
func (r *VolumeRequest) Lock() (owner LockOwner, l VolumeLock, ok bool) {
	owner = LockOwner{File: r.File, ID: r.Mode, Flock: r.Flags&lockFlock != 0}
	l = VolumeLock{Type: r.Flags &^ (lockFlock | LockReclaim), Start: r.Offset, End: r.Size}
	whole := l.Start == 0 && l.End == LockEnd
	return owner, l, l.Type <= LockNone && l.Start <= l.End && l.End <= LockEnd && (whole || !owner.Flock)
}

// Reclaims reports whether the request takes a lock again.
func (r *VolumeRequest) Reclaims() bool { return r.Op == VolumeSetLock && r.Flags&LockReclaim != 0 }

// Append appends the lock as it travels in a reply.
func (l *VolumeLock) Append(b []byte) []byte {
	return appendNumbers(b, []*uint64{&l.Type, &l.Start, &l.End})
}

// Decode reads a lock.
func (l *VolumeLock) Decode(b []byte) error {
	if _, ok := cutNumbers(b, []*uint64{&l.Type, &l.Start, &l.End}); !ok {
		return errVolumeMessage
	}
	return nil
}

// Unlock returns the request that releases l's range.
func (l VolumeLock) Unlock() VolumeLock { return VolumeLock{LockNone, l.Start, l.End} }

// Conflicts reports whether l must wait for a lock that another owner holds.
func (l VolumeLock) Conflicts(held VolumeLock) bool {
	overlap := l.Start <= held.End && held.Start <= l.End
	exclusive := l.Type == LockWrite || held.Type == LockWrite
	return l.Type != LockNone && overlap && exclusive
}

// Apply returns the locks that an owner has after it sets l, and leaves held
// unchanged. It splits and merges ranges as Linux does, so the result has one
// element for each lock that the kernel stores.
func (l VolumeLock) Apply(held []VolumeLock) []VolumeLock {
	var after []VolumeLock
	merged := l
	for _, h := range held {
		if h.Type == l.Type && h.Start <= l.End+1 && l.Start <= h.End+1 {
			merged.Start, merged.End = min(merged.Start, h.Start), max(merged.End, h.End)
			continue
		}
		if h.Start < l.Start {
			after = append(after, VolumeLock{h.Type, h.Start, min(h.End, l.Start-1)})
		}
		if h.End > l.End {
			after = append(after, VolumeLock{h.Type, max(h.Start, l.End+1), h.End})
		}
	}
	if l.Type != LockNone {
		after = append(after, merged)
	}
	return after
}
