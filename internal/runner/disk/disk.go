// Package disk is a sandbox's private copy-on-write disk: reads fall through
// to the snapshot's layers, and writes go to a sparse file of its own.
package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/pages"
)

// Options are fixed for a Disk's life.
type Options struct {
	// Durable keeps the private file in the stored Format, and makes Flush sync
	// it. Otherwise nothing is synced, as the file goes with the process.
	Durable bool
	// Reserve is how many bytes of the host's filesystem no write may take.
	Reserve int64
	// OnHold, if set, is told when a write starts and stops waiting for space.
	OnHold func(held bool)
}

// A Disk is safe for one writer and any number of readers at once.
type Disk struct {
	base    pages.Image
	private *os.File
	options Options
	// inherited is the space that private took at the start. It doesn't count
	// towards the margin, or a workspace that was held could never boot again.
	inherited int64

	mu       sync.Mutex // never held while a write waits for space
	owned    bitmap     // the pages that private holds
	recent   bitmap     // those written since the last View
	lastView string
	view     *View // nil unless one is open
	page     []byte
	closed   bool

	// These are used only by a durable disk.
	unsavedGroups map[int64]bool // the parts of owned that the page map lacks
	guestFlushes  bool
	syncErr       error
}

// New lays the file private over base. The file is empty, or is what an earlier
// durable disk over the same base left.
func New(base pages.Image, private *os.File, options Options) (*Disk, error) {
	if options.OnHold == nil {
		options.OnHold = func(bool) {}
	}
	d := &Disk{base: base, private: private, options: options, owned: bitmap{}, recent: bitmap{}}
	if err := private.Truncate(d.scratchAt()); err != nil {
		return nil, fmt.Errorf("size the private disk: %w", err)
	}
	if !options.Durable {
		return d, nil
	}
	d.unsavedGroups, d.inherited = map[int64]bool{}, diskspace.Used(private)
	return d, d.loadPageMap()
}

// Size returns the disk's size in bytes.
func (d *Disk) Size() int64 { return d.base.Bytes() }

func (d *Disk) check(off, length int64) error {
	if off < 0 || length < 0 || off > d.Size() || length > d.Size()-off {
		return fmt.Errorf("%d bytes at %d are outside the disk", length, off)
	}
	return nil
}

func (d *Disk) ownLocked(start, end int64) {
	for page := start; d.options.Durable && page < end; page++ {
		if !d.owned.has(page) {
			d.unsavedGroups[page/groupPages] = true
		}
	}
	d.owned.add(start, end)
	d.recent.add(start, end)
}

// ReadAt reads the disk as the guest sees it.
func (d *Disk) ReadAt(p []byte, off int64) (int, error) {
	if err := d.check(off, int64(len(p))); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.owned.read(p, off, d.private.ReadAt, d.base.ReadAt)
}

// WriteAt writes to the private file. While the host has no space for that, it waits.
func (d *Disk) WriteAt(p []byte, off int64) (int, error) {
	if err := d.check(off, int64(len(p))); err != nil || len(p) == 0 {
		return 0, err
	}
	if err := d.store(func() error { return d.writeLocked(p, off) }); err != nil {
		return 0, err
	}
	return len(p), nil
}

// writeLocked can be repeated after it has failed.
func (d *Disk) writeLocked(p []byte, off int64) error {
	if err := d.checkRoom(int64(len(p))); err != nil {
		return err
	}
	end := off + int64(len(p))
	first, past := off/pages.Size, (end+pages.Size-1)/pages.Size
	d.view.protectLocked(first, past)
	for _, edge := range [...]int64{off, end} {
		if edge%pages.Size != 0 {
			if err := d.copyUpLocked(edge / pages.Size); err != nil {
				return err
			}
		}
	}
	if _, err := d.private.WriteAt(p, off); err != nil {
		for page := first; page < past; page++ { // some may have been written
			if d.owned.has(page) {
				d.recent.add(page, page+1)
			}
		}
		return err
	}
	d.ownLocked(first, past)
	if d.options.Durable && !d.guestFlushes {
		return d.flushLocked()
	}
	return nil
}

func (d *Disk) copyUpLocked(page int64) error {
	if d.owned.has(page) {
		return nil
	}
	err := d.copyLocked(d.base, page*pages.Size, page*pages.Size)
	if err == nil {
		d.ownLocked(page, page+1)
	}
	return err
}

// copyLocked copies one page into the private file.
func (d *Disk) copyLocked(src io.ReaderAt, from, to int64) error {
	if d.page == nil {
		d.page = make([]byte, pages.Size)
	}
	_, err := src.ReadAt(d.page, from)
	if err == nil {
		_, err = d.private.WriteAt(d.page, to)
	}
	return err
}

// Discard turns the whole pages of a range into zeros, and frees their space.
func (d *Disk) Discard(off, length int64) error {
	if err := d.check(off, length); err != nil {
		return err
	}
	start, end := (off+pages.Size-1)/pages.Size, (off+length)/pages.Size
	if start >= end {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errClosed
	}
	d.view.protectLocked(start, end)
	err := unix.Fallocate(int(d.private.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start*pages.Size, (end-start)*pages.Size)
	if errors.Is(err, unix.EOPNOTSUPP) || diskspace.IsFull(err) {
		return nil // a discard is only a hint
	} else if err != nil {
		return fmt.Errorf("discard: %w", err)
	}
	// What is a hole in the base, and was never written, has not changed. So a
	// trim of all free space costs the next branch nothing.
	for _, e := range d.base.Within(start, end) {
		d.ownLocked(e.Start, e.End())
	}
	for page := start; page < end; page++ {
		if d.owned.has(page) {
			d.recent.add(page, page+1)
		}
	}
	return nil
}
