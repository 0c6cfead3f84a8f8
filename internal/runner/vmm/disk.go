package vmm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/durable"
)

// unnamed makes a file that goes when the process does.
func (at Place) unnamed() (*os.File, error) {
	f, err := os.OpenFile(string(at)+diskSuffix, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// HasDurableDisk reports whether the place has the file of a durable private disk.
func (at Place) HasDurableDisk() bool {
	_, err := os.Stat(string(at) + writesSuffix)
	return !errors.Is(err, fs.ErrNotExist)
}

// openDurableDisk gives the place a private disk whose name outlasts a power cut.
// It is empty, or with earlier it is a second name for that place's. The earlier
// name stays, so a start that fails loses nothing.
func (at Place) openDurableDisk(ctx context.Context, earlier Place) (*os.File, error) {
	path := string(at) + writesSuffix
	// A start that the host's crash cut short may have left one.
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if earlier != "" {
		if err := os.Link(string(earlier)+writesSuffix, path); err != nil {
			return nil, err
		}
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(lockDisk(ctx, f), durable.SyncDir(filepath.Dir(path))); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// lockDisk waits until no other process has the file. The lock goes with the
// descriptor to the new process, and lasts until that ends.
func lockDisk(ctx context.Context, f *os.File) error {
	for {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("lock the private disk", err)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("an earlier process still has %s: %w", f.Name(), context.Cause(ctx))
		case <-time.After(20 * time.Millisecond):
		}
	}
}
