package mounts

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

func (m *mount) opening(op proto.VolumeOp, flags uint32) proto.VolumeRequest {
	return proto.VolumeRequest{Op: op, Handle: m.number(), Access: uint64(flags & unix.O_ACCMODE), Flags: uint64(flags)}
}

func (m *mount) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	r := m.opening(proto.VolumeOpen, in.Flags)
	reply, status := m.askAbout(in.NodeId, r)
	if !status.Ok() {
		return status
	}
	if m.opened(in.NodeId, r, reply.Attr, out); out.OpenFlags&fuse.FOPEN_KEEP_CACHE == 0 {
		m.server.InodeNotify(in.NodeId, -1, 0) // the size that the kernel has may be old too
	}
	return fuse.OK
}

func (m *mount) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	r := m.opening(proto.VolumeCreate, in.Flags)
	r.Mode = uint64(in.Mode)
	reply, status := m.askIn(in.NodeId, name, r)
	if status.Ok() {
		m.enter(&in.InHeader, name, reply.Attr, &out.EntryOut)
		m.opened(out.NodeId, r, reply.Attr, &out.OpenOut)
	}
	return status
}

// opened lets the kernel keep a file's pages only if it is as it was at the last
// open. So an open sees all that others have written before it.
func (m *mount) opened(id uint64, r proto.VolumeRequest, attr proto.VolumeAttr, out *fuse.OpenOut) {
	out.Fh, attr.Atime = r.Handle, proto.VolumeTime{}
	if appendsDirectly(r.Flags) {
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	}
	m.update(id, func(n *node) {
		if n.handles == nil {
			n.handles = map[uint64]uint64{}
		}
		if n.handles[r.Handle] = r.Flags; n.cached == attr {
			out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
		}
		// A file that has just changed can change again within its time's grain.
		if n.cached = attr; time.Since(time.Unix(int64(attr.Ctime.Sec), int64(attr.Ctime.Nsec))) < trustFor {
			n.cached = proto.VolumeAttr{}
		}
	})
}

// appendsDirectly picks the files that bypass the page cache, which would cut a
// write at a page's end and let a sibling's come between the pieces. The kernel
// refuses a shared mapping of such a file with ENODEV.
func appendsDirectly(flags uint64) bool {
	return flags&unix.O_APPEND != 0
}

func (m *mount) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	m.releaseLocks(in.Fh)
	m.update(in.NodeId, func(n *node) { delete(n.handles, in.Fh) })
	m.ask(proto.VolumeRequest{Op: proto.VolumeClose, Handle: in.Fh})
}

func (m *mount) Read(_ <-chan struct{}, in *fuse.ReadIn, _ []byte) (fuse.ReadResult, fuse.Status) {
	reply, status := m.askAbout(in.NodeId, proto.VolumeRequest{Op: proto.VolumeRead, Handle: in.Fh, Offset: in.Offset, Size: uint64(in.Size)})
	if !status.Ok() {
		return nil, status
	}
	return fuse.ReadResultData(reply.Data), status
}

func (m *mount) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	r := proto.VolumeRequest{Op: proto.VolumeWrite, Handle: in.Fh, Offset: in.Offset, Data: data}
	if in.WriteFlags&fuse.WRITE_CACHE == 0 { // a mapping's page goes where it belongs
		r.Flags = uint64(in.Flags)
	}
	reply, status := m.askAbout(in.NodeId, r)
	if !status.Ok() {
		return 0, status
	}
	var bypassed bool
	m.update(in.NodeId, func(n *node) {
		bypassed = appendsDirectly(n.handles[in.Fh]) && len(n.handles) > 1
	})
	if bypassed { // a reader may have the last page as it was
		m.server.InodeNotify(in.NodeId, int64(in.Offset), 0)
	}
	return uint32(reply.Count), status
}

func (m *mount) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	_, status := m.askAbout(in.NodeId, proto.VolumeRequest{Op: proto.VolumeSync, Handle: in.Fh})
	return status
}

func (m *mount) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	_, status := m.askAbout(in.NodeId, proto.VolumeRequest{
		Op: proto.VolumeAllocate, Handle: in.Fh, Offset: in.Offset, Size: in.Length, Flags: uint64(in.Mode),
	})
	return status
}
