package disk

import (
	"fmt"
	"io"

	"github.com/forkd-go/forkd/internal/pages"
)

// A View is the disk's changes at one instant. Before the guest overwrites a
// page that the View still needs, that page is set aside: to the same position
// in the private file's scratch space.
type View struct {
	disk    *Disk
	changed bitmap

	// Guarded by disk.mu.
	aside bitmap
	sent  int64 // the pages before this one are no longer needed
	err   error // why a page couldn't be set aside
}

// Fix returns a View, which must be closed before the next. It has the pages
// written since the View that was called since or, unless that was the last
// one, all that differ from the base.
func (d *Disk) Fix(name, since string) *View {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.view = &View{disk: d, changed: d.recent, aside: bitmap{}}
	if since == "" || since != d.lastView {
		d.view.changed = d.owned.clone()
	}
	d.recent, d.lastView = bitmap{}, name
	return d.view
}

// protectLocked comes before a change to some pages. If it fails, the View is
// lost and the guest is not.
func (v *View) protectLocked(start, end int64) {
	if v == nil {
		return
	}
	for page := max(start, v.sent); page < end && v.err == nil; page++ {
		if v.changed.has(page) && !v.aside.has(page) {
			v.err = v.setAsideLocked(page)
		}
	}
}

func (v *View) setAsideLocked(page int64) error {
	d := v.disk
	if err := d.checkRoom(pages.Size); err != nil {
		return err
	}
	v.aside.add(page, page+1)
	return d.copyLocked(d.private, page*pages.Size, d.scratchAt()+page*pages.Size)
}

// Send writes the View as a page stream, once.
func (v *View) Send(w io.Writer) error { return pages.Send(w, viewReader{v}, v.changed.ranges()) }

// viewReader is read in rising order.
type viewReader struct{ *View }

func (v viewReader) ReadAt(p []byte, off int64) (int, error) {
	d := v.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	if v.err != nil {
		return 0, fmt.Errorf("keep a page that the guest overwrote: %w", v.err)
	}
	v.sent = (off + int64(len(p))) / pages.Size
	readAside := func(p []byte, off int64) (int, error) { return d.private.ReadAt(p, d.scratchAt()+off) }
	return v.aside.read(p, off, readAside, d.private.ReadAt)
}

// Close frees what was set aside.
func (v *View) Close() error {
	d := v.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.view = nil; len(v.aside) == 0 {
		return nil
	}
	return d.private.Truncate(d.scratchAt())
}
