package mounts

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A file that is opened O_RDWR|O_APPEND has to use the page cache, because Linux
// before 6.6 refuses a shared mapping of a FOPEN_DIRECT_IO file. The cache cuts
// a write in two if it starts within a page that isn't cached and runs past that
// page's end. The agent therefore keeps the head of such a write, and sends it
// to the host with the rest. The kernel holds the inode's lock across both
// requests, so no other write of this guest comes between them.

// isHead reports whether a write is the first piece of a longer append.
func isHead(in *fuse.WriteIn) bool {
	page, size := uint64(os.Getpagesize()), uint64(in.Size)
	return size < page && (in.Offset+size)%page == 0 && writeLength(in.Pid) > size
}

// appendCached appends data after the head that was kept for the file, if any.
func (m *mount) appendCached(in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	head := m.takeHead(in.Fh)
	if len(head) == 0 && isHead(in) {
		m.keepHead(in.Fh, append(head, data...))
		return in.Size, fuse.OK
	}
	if len(head) > 0 {
		data = append(head, data...)
	}
	written, status := m.appendAll(in.NodeId, in.Fh, data)
	if written > len(head) {
		return uint32(written - len(head)), fuse.OK
	}
	// The program is told of a short write that covers the head. So the head is
	// tried again at the next write, at fsync and at the last close.
	m.keepHead(in.Fh, head[written:])
	return 0, status
}

// writeHead writes a head whose rest has failed, or has never come.
func (m *mount) writeHead(id, handle uint64) fuse.Status {
	head := m.takeHead(handle)
	written, status := m.appendAll(id, handle, head)
	m.keepHead(handle, head[written:])
	return status
}

// appendAll uses a single request unless data is too long for one.
func (m *mount) appendAll(id, handle uint64, data []byte) (written int, _ fuse.Status) {
	for written < len(data) {
		piece := data[written:min(len(data), written+proto.MaxVolumeData)]
		reply, status := m.askAbout(id, proto.VolumeRequest{Op: proto.VolumeWrite, Handle: handle, Flags: unix.O_APPEND, Data: piece})
		if !status.Ok() {
			return written, status
		}
		if reply.Count == 0 {
			return written, fuse.EIO
		}
		written += int(reply.Count)
	}
	return written, fuse.OK
}

func (t *tree) takeHead(handle uint64) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	head := t.heads[handle]
	delete(t.heads, handle)
	return head
}

func (t *tree) keepHead(handle uint64, head []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(head) > 0 {
		t.heads[handle] = head
	}
}

// writeLength returns how many bytes a thread has asked to write in the system
// call that it is waiting in, or zero if that isn't known. FUSE doesn't say.
func writeLength(thread uint32) uint64 {
	dir := fmt.Sprint("/proc/", thread)
	text, _ := os.ReadFile(dir + "/syscall") // an empty text doesn't parse
	// The thread may not have gone to sleep since it sent its request.
	for tries := 0; strings.HasPrefix(string(text), "running") && tries < 1000; tries++ {
		time.Sleep(time.Millisecond)
		text, _ = os.ReadFile(dir + "/syscall")
	}
	var number, fd, address, count uint64
	if _, err := fmt.Sscan(string(text), &number, &fd, &address, &count); err != nil {
		return 0
	}
	switch number {
	case unix.SYS_WRITE, unix.SYS_PWRITE64:
		return count
	case unix.SYS_WRITEV, unix.SYS_PWRITEV, unix.SYS_PWRITEV2:
		return vectorLength(dir, address, count)
	default:
		return 0
	}
}

// vectorLength adds up an array of struct iovec in the memory of a process.
func vectorLength(procDir string, address, count uint64) (total uint64) {
	const maxVectors = 1024 // UIO_MAXIOV
	memory, err := os.Open(procDir + "/mem")
	if err != nil {
		return 0
	}
	defer memory.Close()
	vectors := make([]byte, min(count, maxVectors)*unix.SizeofIovec)
	if _, err := memory.ReadAt(vectors, int64(address)); err != nil {
		return 0
	}
	for ; len(vectors) > 0; vectors = vectors[unix.SizeofIovec:] {
		total += binary.NativeEndian.Uint64(vectors[unix.SizeofPtr:])
	}
	return total
}
