package store

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/pages"
)

// These bound the extents that each child maps. A draft is forked once, by a
// caller who would wait longer for a copy than for a few children's mappings.
const (
	maxMappings      = 64
	maxDraftMappings = 1024
	// Copying this many pages takes about as long as one child's mapping of them.
	pagesPerMapping = 4
	longestCopied   = 128
)

// ExpectChildren says how many children will share the layout, if that has yet to be made.
func (snap *Snapshot) ExpectChildren(n int) {
	snap.mu.Lock()
	defer snap.mu.Unlock()
	snap.children = n
}

// RestoreFiles returns the machine's state, its hot pages, and its memory as an
// image that is quick to map. With flat set, that has one layer: a write-sealed memfd. What
// has to be copied for this is copied once, and lasts while the snapshot is open.
func (snap *Snapshot) RestoreFiles(flat bool) (_ []*os.File, err error) {
	snap.mu.Lock()
	defer snap.mu.Unlock()
	if snap.layouts[flat] == nil {
		if snap.layouts[flat], err = snap.layOut(flat); err != nil {
			return nil, fmt.Errorf("lay out the snapshot's memory: %w", err)
		}
	}
	return slices.Concat(snap.Files.state, snap.layouts[flat]), nil
}

func (snap *Snapshot) layOut(flat bool) (_ []*os.File, err error) {
	im := pages.Image{Layers: snap.Files.memory[1:]}
	if im.Map, err = snap.store.readMap(snap.Memory); err != nil {
		return nil, err
	}
	stored, limit, short := im, maxMappings, 0
	if snap.ID.Digest.IsDraft() {
		limit, short = maxDraftMappings, min(pagesPerMapping*(snap.children-1), longestCopied)
	}
	if flat {
		if im, err = im.Flatten(func(int64) (*os.File, error) { return snap.own(newMemfd()) }); err == nil {
			err = sealWrites(im.Layers[0])
		}
	} else if im, err = im.Merge(limit, int64(short), snap.scratch); err == nil && len(im.Layers) > len(snap.Memory.Layers) {
		last := len(im.Layers) - 1
		im.Layers[last], err = snap.readOnly(im.Layers[last])
	}
	if err == nil && !flat {
		im, err = snap.withHugePages(im, stored)
	}
	if err != nil {
		return nil, err
	}
	if !flat {
		im.Map, im.Layers = pages.Prune(im.Map, im.Layers)
		snap.readers.Go(func() { readIn(im) })
	}
	encoded := im.Encode()
	mapFile, err := snap.scratch(int64(len(encoded)))
	if err != nil {
		return nil, err
	}
	if _, err := mapFile.Write(encoded); err != nil {
		return nil, err
	}
	mapFile, err = snap.readOnly(mapFile)
	return append([]*os.File{mapFile}, im.Layers...), err
}

func sealWrites(memfd *os.File) error {
	_, err := unix.FcntlInt(memfd.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	return err
}

// readIn brings an image into the page cache, until its files are closed. KVM
// waits for a page that isn't there by asking for it writable, which gives that
// child a copy of its own.
func readIn(im pages.Image) {
	var ranges []pages.Range
	for _, e := range im.Extents {
		ranges = pages.AddRange(ranges, pages.Range{Start: e.Start, Count: e.Count})
	}
	_ = pages.Each(im, ranges, func(int64, []byte) error { return nil })
}

func (snap *Snapshot) own(f *os.File, err error) (*os.File, error) {
	if err == nil {
		snap.derived = append(snap.derived, f)
	}
	return f, err
}

func newMemfd() (*os.File, error) {
	fd, err := unix.MemfdCreate("forkd-memory", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	return os.NewFile(uintptr(fd), "memory"), err
}

// scratch makes a file with no name, which no crash can leave behind, if there is space for its bytes.
func (snap *Snapshot) scratch(bytes int64) (*os.File, error) {
	f, err := snap.own(os.CreateTemp(snap.store.path("tmp"), "layout-"))
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil || bytes < checkEvery {
		return f, err
	}
	return f, diskspace.Check(f, snap.store.Reserve+bytes)
}

// readOnly opens f again, so that no child gets a descriptor that can write it.
func (snap *Snapshot) readOnly(f *os.File) (*os.File, error) {
	defer f.Close()
	return snap.own(os.Open(fmt.Sprintf("/proc/self/fd/%d", f.Fd())))
}
