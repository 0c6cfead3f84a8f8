package disk

import (
	"errors"
	"time"

	"github.com/forkd-go/forkd/internal/diskspace"
)

const (
	// A disk leaves free, beyond the reserve, a quarter of what it has stored, up
	// to maxMargin. So as the host fills, the disk that has stored the most is
	// held first, and its margin is left for the others. No disk needs to know of
	// another, and the rule holds while no daemon runs.
	marginDivisor = 4
	maxMargin     = 1 << 30

	// retryInterval is how often a held write looks for space.
	retryInterval = 200 * time.Millisecond
)

var errClosed = errors.New("the disk is closed")

// checkSpace is replaced by the tests that simulate a full host.
var checkSpace = diskspace.Check

// checkRoom fails with ENOSPC if this disk may not store n more bytes now.
func (d *Disk) checkRoom(n int64) error {
	need := d.options.Reserve + n
	if checkSpace(d.private, need+maxMargin) == nil {
		return nil
	}
	stored := max(0, diskspace.Used(d.private)-d.inherited)
	return checkSpace(d.private, need+min(stored/marginDivisor, maxMargin))
}

// store calls write, with the lock, until it ends with anything but a full
// filesystem. The guest is never told of that: one failed write would abort
// its journal, and leave its filesystem read-only and damaged.
func (d *Disk) store(write func() error) error {
	try := func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.closed {
			return errClosed
		}
		return write()
	}
	err := try()
	if !diskspace.IsFull(err) {
		return err
	}
	d.options.OnHold(true)
	defer d.options.OnHold(false)
	for diskspace.IsFull(err) {
		time.Sleep(retryInterval)
		err = try()
	}
	return err
}

// Close fails a write that is held, and all later ones. The files stay the caller's.
func (d *Disk) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
}
