package mounts

import (
	"maps"
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

const (
	// The host never waits for a lock, so a blocking call polls it, with a pause
	// that doubles from firstPoll to lastPoll.
	firstPoll = time.Millisecond
	lastPoll  = 32 * time.Millisecond
	// releaseWait is how long after a close(2) its RELEASE is expected. The kernel
	// doesn't say whether it will send one: another descriptor may remain.
	releaseWait = time.Second
)

// A lockRecord lists the locks that the host has granted to one owner.
type lockRecord struct {
	node   uint64
	ranges []proto.VolumeLock
	// handles has each open file that a lock was taken through, with its part of ranges.
	handles         map[uint64][]proto.VolumeLock
	pid             uint32
	closedAt        time.Time // when a descriptor of one of those files was last closed
	snapshotVersion version   // of the file, or zero if the last snapshot noted none
}

// apply records a lock that was set through handle, or an unlock.
func (h *lockRecord) apply(lock proto.VolumeLock, handle uint64) {
	h.ranges = lock.Apply(h.ranges)
	for other, ranges := range h.handles {
		h.handles[other] = lock.Unlock().Apply(ranges)
	}
	if lock.Type != proto.LockNone {
		h.handles[handle] = lock.Apply(h.handles[handle])
	}
}

func (h *lockRecord) uses(handle uint64) bool {
	_, found := h.handles[handle]
	return found
}

// lockOf names the owner of a flock by its handle. The kernel's own ID is a hash
// of an address, which a new open file can have before the last one's RELEASE.
func (m *mount) lockOf(in *fuse.LkIn) (proto.LockOwner, proto.VolumeLock) {
	owner := proto.LockOwner{ID: in.Owner, Flock: in.LkFlags&fuse.LK_FLOCK != 0}
	if owner.Flock {
		owner.ID = in.Fh
	}
	m.update(in.NodeId, func(n *node) { owner.File = n.file })
	return owner, proto.VolumeLock{Type: uint64(in.Lk.Typ), Start: in.Lk.Start, End: in.Lk.End}
}

// holding returns a copy of each wanted lockRecord.
func (t *tree) holding(wanted func(proto.LockOwner, *lockRecord) bool) map[proto.LockOwner]lockRecord {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := map[proto.LockOwner]lockRecord{}
	for owner, h := range t.records {
		if wanted(owner, h) {
			record := *h
			record.handles = maps.Clone(h.handles)
			found[owner] = record
		}
	}
	return found
}

func (m *mount) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	owner, lock := m.lockOf(in)
	r := proto.LockRequest(proto.VolumeGetLock, owner, lock)
	r.Handle = in.Fh
	reply, status := m.askAbout(in.NodeId, r)
	if !status.Ok() {
		return lockStatus(status)
	}
	var found proto.VolumeLock
	if found.Decode(reply.Data) != nil {
		return fuse.EIO
	}
	out.Lk = fuse.FileLock{Typ: uint32(found.Type), Start: found.Start, End: found.End}
	for _, h := range m.holding(func(o proto.LockOwner, h *lockRecord) bool {
		return o != owner && o.File == owner.File && !o.Flock && slices.Contains(h.ranges, found)
	}) {
		out.Lk.Pid = h.pid // a holder outside this guest has none
	}
	return fuse.OK
}

func (m *mount) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	m.awaitRelease(in)
	return m.tryLock(in)
}

// awaitRelease waits while a lock conflicts with that of a file that was just
// closed, because close(2) returns before the agent gets the RELEASE. The limit
// covers only the RELEASE's arrival. From then on releaseLocks holds m.locking,
// however long the host takes.
func (m *mount) awaitRelease(in *fuse.LkIn) {
	owner, lock := m.lockOf(in)
	closing := func(o proto.LockOwner, h *lockRecord) bool {
		competes := o != owner && o.File == owner.File && o.Flock == owner.Flock
		return competes && time.Since(h.closedAt) < releaseWait && slices.ContainsFunc(h.ranges, lock.Conflicts)
	}
	for start := time.Now(); len(m.holding(closing)) > 0 && time.Since(start) < releaseWait; {
		time.Sleep(firstPoll)
	}
}

// SetLkw is interrupted by a signal, and by the freezer. The kernel restarts the
// call after a thaw.
func (m *mount) SetLkw(interrupted <-chan struct{}, in *fuse.LkIn) fuse.Status {
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		if status := m.tryLock(in); status != fuse.EAGAIN {
			return status
		}
		select {
		case <-interrupted:
			return fuse.EINTR
		case <-time.After(pause):
		}
	}
}

// tryLock keeps the page cache in step with the lock, as NFS does. Only shared
// mappings leave dirty pages, and they are written before a lock gets weaker.
func (m *mount) tryLock(in *fuse.LkIn) fuse.Status {
	owner, lock := m.lockOf(in)
	var mayBeDirty bool
	m.update(in.NodeId, func(n *node) { mayBeDirty = m.records[owner] != nil && n.mayBeDirty() })
	if mayBeDirty && lock.Type != proto.LockWrite {
		m.server.InodeNotify(in.NodeId, 0, 0)
	}
	if lock.Type == proto.LockNone {
		return m.unlock(owner, lock)
	}
	reply, status := m.acquire(in, owner, lock)
	if !status.Ok() {
		return lockStatus(status)
	}
	m.server.InodeNotify(in.NodeId, 0, 0)
	if reply.Attr.Links == 0 {
		m.dropNames(in.NodeId)
	}
	return fuse.OK
}

// lockStatus gives a daemon that is older than locks the errno that programs expect.
func lockStatus(status fuse.Status) fuse.Status {
	if status == fuse.ENOSYS {
		return fuse.Status(unix.ENOLCK)
	}
	return status
}

// dropNames has the kernel look up the names of a removed file again. A program
// that has waited for a lock file checks whether the last holder removed it.
func (m *mount) dropNames(id uint64) {
	var places []place
	m.update(id, func(n *node) { places = slices.Clone(n.places) })
	for _, at := range places {
		m.server.EntryNotify(at.parent.id, at.name)
	}
}

func (m *mount) acquire(in *fuse.LkIn, owner proto.LockOwner, lock proto.VolumeLock) (*proto.VolumeReply, fuse.Status) {
	m.locking.Lock()
	defer m.locking.Unlock()
	m.names.RLock()
	defer m.names.RUnlock()
	r := proto.LockRequest(proto.VolumeSetLock, owner, lock)
	r.Handle = in.Fh
	if status := m.address(&r, in.NodeId); !status.Ok() {
		return nil, status
	}
	return m.link.do(&call{mount: m, request: r, settle: func(status fuse.Status) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if status == fuse.EAGAIN && owner.Flock {
			delete(m.records, owner) // flock(2) gives up a lock that it can't convert
		}
		if !status.Ok() {
			return
		}
		h := m.records[owner]
		if h == nil {
			h = &lockRecord{node: in.NodeId, handles: map[uint64][]proto.VolumeLock{}}
			m.records[owner] = h
		}
		h.apply(lock, in.Fh)
		h.pid = in.Lk.Pid
	}})
}

func (m *mount) unlock(owner proto.LockOwner, lock proto.VolumeLock) fuse.Status {
	m.locking.Lock()
	defer m.locking.Unlock()
	return m.unlockLocked(owner, lock)
}

// unlockLocked needs m.locking.
func (m *mount) unlockLocked(owner proto.LockOwner, lock proto.VolumeLock) fuse.Status {
	r := proto.LockRequest(proto.VolumeSetLock, owner, lock)
	_, status := m.link.do(&call{mount: m, request: r, settle: func(status fuse.Status) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if h := m.records[owner]; h != nil && (status.Ok() || lock == proto.Unlocked) {
			h.apply(lock, 0)
			if len(h.ranges) == 0 {
				delete(m.records, owner)
			}
		}
	}})
	return lockStatus(status)
}

// Flush comes at each close(2), and when a process dies. The process loses its
// POSIX locks on the file, whichever descriptor it took them through. The kernel
// has already written the file's dirty pages.
func (m *mount) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	owner, held := proto.LockOwner{ID: in.LockOwner}, false
	m.update(in.NodeId, func(n *node) {
		owner.File = n.file
		held = m.records[owner] != nil
		for _, h := range m.records {
			if h.uses(in.Fh) {
				h.closedAt = time.Now()
			}
		}
	})
	if held {
		m.unlock(owner, proto.Unlocked)
	}
	return fuse.OK
}

// releaseLocks ends the flock and OFD locks of an open file description. A newer
// description can have the same OFD owner, and keeps what it has locked.
func (m *mount) releaseLocks(handle uint64) {
	usesHandle := func(_ proto.LockOwner, h *lockRecord) bool { return h.uses(handle) }
	if len(m.holding(usesHandle)) > 0 { // most files have no lock, and need not queue
		m.locking.Lock()
		defer m.locking.Unlock()
	}
	for owner, h := range m.holding(usesHandle) {
		ranges := h.handles[handle]
		if len(h.handles) == 1 {
			ranges = []proto.VolumeLock{proto.Unlocked}
		}
		for _, lock := range ranges {
			m.unlockLocked(owner, lock.Unlock())
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for owner, h := range m.records {
		delete(h.handles, handle)
		if len(h.handles) == 0 {
			delete(m.records, owner)
		}
	}
	delete(m.lost, handle)
}
