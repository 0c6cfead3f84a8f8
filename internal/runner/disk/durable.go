package disk

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/pages"
)

// Format is the version of a durable disk's private file, which is a stored format.
//
// The file starts with the disk's pages, each at its own offset. The page map
// follows at the disk's size: bit n%8 of byte n/8 is set if the file has page n.
// Any other page is the base's. What lies past the page map is scratch space.
//
// A bit is stored only after its page has been synced. So after a crash at any
// point, the file has every write from before the last flush, and each later
// write is either there or not, as on a real disk with a write cache.
const Format = 1

const groupBytes = groupPages / 8

// scratchAt returns the offset in the private file that follows the page map.
func (d *Disk) scratchAt() int64 {
	const pagesPerMapPage = 8 * pages.Size
	return d.Size() + (d.Size()/pages.Size+pagesPerMapPage-1)/pagesPerMapPage*pages.Size
}

// loadPageMap reads which pages an earlier process left in the private file.
func (d *Disk) loadPageMap() error {
	var stored [groupBytes]byte
	for group := int64(0); group*groupPages < d.Size()/pages.Size; group++ {
		if _, err := d.private.ReadAt(stored[:], d.Size()+group*groupBytes); err != nil {
			return fmt.Errorf("read the disk's page map: %w", err)
		}
		if stored == [groupBytes]byte{} {
			continue
		}
		words := new([groupPages / 64]uint64)
		for i := range words {
			words[i] = binary.LittleEndian.Uint64(stored[8*i:])
		}
		d.owned[group] = words
	}
	return nil
}

// Flush returns once all finished writes would outlast a power cut. It does
// nothing unless the disk is durable.
//
// A guest that has no write cache to flush counts on every finished write. So
// until its first Flush, a durable disk flushes after each write by itself.
func (d *Disk) Flush() error {
	if !d.options.Durable {
		return nil
	}
	return d.store(func() error {
		d.guestFlushes = true
		return d.flushLocked()
	})
}

func (d *Disk) flushLocked() error {
	if err := d.syncLocked(); err != nil || len(d.unsavedGroups) == 0 {
		return err
	}
	var stored [groupBytes]byte
	for group := range d.unsavedGroups {
		for i, word := range d.owned[group] {
			binary.LittleEndian.PutUint64(stored[8*i:], word)
		}
		if _, err := d.private.WriteAt(stored[:], d.Size()+group*groupBytes); err != nil {
			return err
		}
	}
	clear(d.unsavedGroups)
	return d.syncLocked()
}

// fdatasync is replaced by the tests that simulate a power cut.
var fdatasync = unix.Fdatasync

// syncLocked fails for good once it has failed. Linux drops the pages that it
// couldn't write, so a later success would be a lie.
func (d *Disk) syncLocked() error {
	if d.syncErr != nil {
		return d.syncErr
	}
	if err := fdatasync(int(d.private.Fd())); err != nil {
		// The cause isn't wrapped, since not even ENOSPC is worth a retry.
		d.syncErr = fmt.Errorf("sync the private disk: %s", err.Error())
	}
	return d.syncErr
}
