package firecracker

import (
	"errors"
	"os"
	"sync/atomic"
	"time"

	"github.com/forkd-go/forkd/internal/engine"
)

// guestDisk is the disk as Firecracker uses it.
type guestDisk struct {
	engine.Disk
	snapshotting atomic.Bool
	// changes grows as a write or a flush begins and again as it ends, so it is
	// odd while one is in progress.
	changes atomic.Uint64
}

func (d *guestDisk) WriteAt(p []byte, off int64) (int, error) {
	d.changes.Add(1)
	defer d.changes.Add(1)
	return d.Disk.WriteAt(p, off)
}

// Flush ignores the sync that Firecracker makes for each snapshot. The disk would
// take that as proof that the guest flushes, which the one in an older snapshot never does.
func (d *guestDisk) Flush() error {
	if d.snapshotting.Load() {
		return nil
	}
	d.changes.Add(1)
	defer d.changes.Add(1)
	return d.Disk.Flush()
}

// patientConn is the API's connection. One thread of Firecracker's serves both
// the API and the disk, so the time limit starts afresh while that thread writes
// or waits for space.
type patientConn struct {
	*os.File
	disk  *guestDisk
	limit time.Duration
}

func (c patientConn) Read(p []byte) (int, error) {
	for {
		before := c.disk.changes.Load()
		n, err := c.File.Read(p)
		after := c.disk.changes.Load()
		diskWasIdle := after == before && after%2 == 0
		if !errors.Is(err, os.ErrDeadlineExceeded) || diskWasIdle {
			return n, err
		}
		if err := c.SetDeadline(time.Now().Add(c.limit)); err != nil {
			return n, err
		}
	}
}
