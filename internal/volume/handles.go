package volume

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// maxHandles bounds the descriptors that one guest holds. It can have more files
// open: the host closes those used longest ago, and opens them again by name.
const maxHandles = 256

type handleKey struct{ volume, handle uint64 }

// A handle is an open regular file.
type handle struct {
	fd    int
	users int // the table is one
	used  uint64
}

type handles struct {
	mu    sync.Mutex // guards each handle's fields too
	open  map[handleKey]*handle
	clock uint64
}

// take returns nil, or a handle to give back.
func (t *handles) take(key handleKey) *handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.open[key]
	if h != nil {
		t.clock++
		h.users, h.used = h.users+1, t.clock
	}
	return h
}

// add owns fd, and returns a handle to give back.
func (t *handles) add(key handleKey, fd int) (*handle, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.removeLocked(key); len(t.open) >= maxHandles && !t.evictLocked() {
		unix.Close(fd)
		return nil, unix.ENFILE
	}
	t.clock++
	t.open[key] = &handle{fd: fd, users: 2, used: t.clock}
	return t.open[key], nil
}

// evictLocked spares files that have no name left to be opened by.
func (t *handles) evictLocked() bool {
	for since := uint64(0); ; {
		var key handleKey
		var oldest *handle
		for k, h := range t.open {
			if h.used > since && (oldest == nil || h.used < oldest.used) {
				key, oldest = k, h
			}
		}
		if oldest == nil {
			return false
		}
		if attr, err := describe(oldest.fd, ""); err != nil || attr.Links > 0 {
			t.removeLocked(key)
			return true
		}
		since = oldest.used
	}
}

func (t *handles) giveBack(h *handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	h.dropLocked()
}

func (h *handle) dropLocked() {
	if h.users--; h.users == 0 {
		unix.Close(h.fd)
	}
}

func (t *handles) remove(key handleKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.removeLocked(key)
}

func (t *handles) removeLocked(key handleKey) {
	if h := t.open[key]; h != nil {
		delete(t.open, key)
		h.dropLocked()
	}
}

func (t *handles) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key := range t.open {
		t.removeLocked(key)
	}
}

// open opens a regular file, and nothing else. With again, the guest has it open
// already, perhaps from creating it with a mode that allows no second open.
func (f *folder) open(name string, want proto.FileID, access uint64, again bool) (int, error) {
	if access > unix.O_RDWR {
		return -1, unix.EINVAL
	} else if access != unix.O_RDONLY && f.readOnly && !again {
		return -1, unix.EROFS
	} else if f.readOnly {
		access = unix.O_RDONLY
	}
	found, attr, err := f.find(name, want)
	if err != nil {
		return -1, err
	}
	defer unix.Close(found)
	if kind(attr) == unix.S_IFDIR {
		return -1, unix.EISDIR
	} else if kind(attr) != unix.S_IFREG {
		return -1, unix.EACCES
	}
	if access != unix.O_RDONLY {
		if err := disarm(found, attr); err != nil {
			return -1, err
		}
	}
	return f.reopen(found, attr, access, again)
}

// reopen makes a new open file description for the regular file of a descriptor.
func (f *folder) reopen(found int, attr proto.VolumeAttr, access uint64, again bool) (int, error) {
	if f.readOnly {
		access = unix.O_RDONLY
	}
	flags := int(access) | unix.O_CLOEXEC | unix.O_NONBLOCK // which doesn't wait for a lease
	fd, err := unix.Open(alias(found), flags, 0)
	if errors.Is(err, unix.EACCES) && again && !f.readOnly && chmod(found, attr.Mode|0o600) == nil {
		fd, err = unix.Open(alias(found), flags, 0)
		_ = chmod(found, attr.Mode) // it has just been allowed
	}
	return fd, err
}

const setID = unix.S_ISUID | unix.S_ISGID

// chmod never sets setuid or setgid.
func chmod(fd int, mode uint64) error { return unix.Chmod(alias(fd), uint32(mode&0o7777&^setID)) }

// disarm comes before a file's content changes. The kernel leaves setuid and
// setgid in place when it is root that writes.
func disarm(fd int, attr proto.VolumeAttr) error {
	if attr.Mode&setID == 0 {
		return nil
	}
	return chmod(fd, attr.Mode)
}
