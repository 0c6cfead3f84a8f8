package fusefile

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine/enginetest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A lockedDisk shows the race detector an order that otherwise only the kernel knows.
type lockedDisk struct {
	mu sync.Mutex
	enginetest.Disk
}

func (d *lockedDisk) ReadAt(p []byte, off int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.Disk.ReadAt(p, off)
}

func (d *lockedDisk) WriteAt(p []byte, off int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.Disk.WriteAt(p, off)
}

func (d *lockedDisk) Flush() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.Disk.Flush()
}

// The file is used by raw calls, since the runtime's poller would wait for itself.
func TestKernelSeesTheDisk(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	check(t, os.WriteFile(path, nil, 0o600))
	runtime.LockOSThread() // the thread ends with the test, and its namespace too
	if err := errors.Join(unix.Access(Device, unix.W_OK), unix.Unshare(unix.CLONE_NEWNS)); err != nil {
		t.Skipf("it needs %s and a mount namespace: %v", Device, err)
	}
	check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	device, err := Mount(path)
	check(t, err)
	defer device.Close()
	const size = 3*maxIO + 512
	want, disk := enginetest.Pattern(size), &lockedDisk{Disk: enginetest.Disk{Data: enginetest.Pattern(size)}}
	served := make(chan error, 1)
	go func() { served <- Serve(device, disk) }()
	fd, err := unix.Open(path, unix.O_RDWR, 0)
	check(t, err)

	if end, err := unix.Seek(fd, 0, io.SeekEnd); end != size {
		t.Errorf("it ends at %d (%v), want %d", end, err, size)
	}
	data := bytes.Repeat([]byte("new"), maxIO/2)
	copy(want[513:], data)
	if n, err := unix.Pwrite(fd, data, 513); n != len(data) {
		t.Errorf("wrote %d of %d bytes: %v", n, len(data), err)
	}
	check(t, unix.Fsync(fd))
	got := make([]byte, size+4096)
	if n, err := unix.Pread(fd, got, 0); n != size || !bytes.Equal(got[:size], want) {
		t.Errorf("read %d bytes, which differ: %v", n, err)
	}
	if _, err := unix.Pwrite(fd, []byte("ab"), size-1); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a write past the end gave %v", err)
	}
	disk.mu.Lock()
	if disk.Err = errors.New("broken"); !bytes.Equal(disk.Data, want) || disk.Flushes != 1 {
		t.Errorf("the disk lacks what was written, or was flushed %d times for one sync", disk.Flushes)
	}
	disk.mu.Unlock()
	if _, err := unix.Pread(fd, got, 0); !errors.Is(err, unix.EIO) {
		t.Errorf("a read of a broken disk gave %v", err)
	}
	check(t, errors.Join(unix.Close(fd), unix.Unmount(path, 0), <-served))
}
