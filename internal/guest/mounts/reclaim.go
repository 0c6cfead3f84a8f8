package mounts

import (
	"maps"
	"slices"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A version tells whether a file's content has changed.
type version struct {
	size  uint64
	mtime proto.VolumeTime
}

func versionOf(a proto.VolumeAttr) version { return version{a.Size, a.Mtime} }

func everyRecord(proto.LockOwner, *lockRecord) bool { return true }

// forgetVersions keeps a snapshot that notes no versions from being compared with
// those of an earlier one.
func (t *tree) forgetVersions() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, h := range t.records {
		h.snapshotVersion = version{}
	}
}

// noteVersions records the state of each locked file for a snapshot. Whoever
// restores it can then tell that the file was changed while no lock was held.
func (m *mount) noteVersions() {
	for owner, held := range m.holding(everyRecord) {
		reply, status := m.askAbout(held.node, proto.VolumeRequest{Op: proto.VolumeStat, Handle: anyHandle})
		m.mu.Lock()
		if h := m.records[owner]; h != nil && status.Ok() {
			h.snapshotVersion = versionOf(reply.Attr)
		}
		m.mu.Unlock()
	}
}

// reclaim takes the mounts' locks again from the new host on st, and then lets
// other calls through. With moved, the guest was restored from a snapshot.
func (l *link) reclaim(st *proto.Stream, mounts []*mount, moved bool) {
	l.reclaimMu.Lock()
	var after []func()
	for _, m := range mounts {
		for owner, h := range m.holding(everyRecord) {
			if !m.retake(st, owner, h, moved) && l.current(st) {
				m.lose(owner, h)
				// This releases the ranges that were granted before one was refused.
				l.do(&call{mount: m, request: proto.LockRequest(proto.VolumeSetLock, owner, proto.Unlocked), reclaimOn: st})
				after = append(after, func() { m.server.InodeNotify(h.node, 0, 0) })
			}
		}
	}
	l.proceed(st)
	l.reclaimMu.Unlock()
	// Reads of a file whose lock is lost must miss the cache, so that they fail.
	// Dropping it waits for calls that could not be sent until now.
	for _, dropCache := range after {
		dropCache()
	}
}

// retake reports whether the owner has all its locks again. It takes neither
// m.locking nor m.names, because the calls that wait for it may hold them.
func (m *mount) retake(st *proto.Stream, owner proto.LockOwner, h lockRecord, moved bool) bool {
	handle := slices.Min(slices.Collect(maps.Keys(h.handles)))
	for _, lock := range h.ranges {
		r := proto.LockRequest(proto.VolumeSetLock, owner, lock)
		r.Handle = handle
		r.Flags |= proto.LockReclaim
		if !m.address(&r, h.node).Ok() {
			return false
		}
		reply, status := m.link.do(&call{mount: m, request: r, reclaimOn: st})
		if !status.Ok() {
			return false
		}
		changed := h.snapshotVersion != (version{}) && h.snapshotVersion != versionOf(reply.Attr)
		if moved && changed {
			return false
		}
	}
	return true
}

func (t *tree) lose(owner proto.LockOwner, h lockRecord) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.records, owner)
	for handle := range h.handles {
		t.lost[handle] = true
	}
}

// refuses reports whether a request relies on a lock that was lost.
func (t *tree) refuses(r *proto.VolumeRequest) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.lost[r.Handle] {
		return false
	}
	switch r.Op {
	case proto.VolumeRead, proto.VolumeWrite, proto.VolumeAllocate, proto.VolumeSync, proto.VolumeSetLock:
		return true
	default:
		return r.Op == proto.VolumeSetAttr && r.Flags&proto.SetSize != 0
	}
}
