package firecracker

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/pages"
)

// snapshot has Firecracker write, to RAM and once in a pause, the machine's state
// and the pages that have changed since its last snapshot.
func (m *machine) snapshot() error {
	if !m.needsDiffing {
		return nil
	}
	m.guestDisk.snapshotting.Store(true)
	defer m.guestDisk.snapshotting.Store(false)
	err := m.put(request{"/snapshot/create", object{"snapshot_type": "Diff", "snapshot_path": statePath, "mem_file_path": diffPath}})
	m.needsDiffing = err != nil
	return m.explain(err)
}

// fold moves those pages out of RAM, and onto the earlier ones in the scratch
// file. That then has all that changed since the start, which fold returns.
// Firecracker gives a page only once, and a capture may fail or start afresh.
func (m *machine) fold() ([]pages.Range, error) {
	fresh, err := pages.DataRanges(m.diff)
	if n := len(fresh); n > 0 && fresh[n-1].Start+fresh[n-1].Count > m.spec.MemoryBytes/pages.Size {
		err = errors.New("the diff goes past the end of RAM")
	}
	if err == nil {
		m.dirty = union(m.dirty, fresh)
		err = pages.Each(m.diff, fresh, func(start int64, data []byte) error {
			if err := diskspace.Check(m.spec.Scratch, m.spec.DiskReserve+int64(len(data))); err != nil {
				return err
			}
			if _, err := m.spec.Scratch.WriteAt(data, start*pages.Size); err != nil {
				return err
			}
			return unix.Fallocate(int(m.diff.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start*pages.Size, int64(len(data)))
		})
	}
	if err != nil {
		return nil, fmt.Errorf("keep the guest's changed pages: %w", err)
	}
	return m.dirty, nil
}

func union(a, b []pages.Range) (both []pages.Range) {
	all, end := slices.Concat(a, b), int64(0)
	slices.SortFunc(all, func(x, y pages.Range) int { return cmp.Compare(x.Start, y.Start) })
	for _, r := range all {
		if r.Start+r.Count > end {
			both, end = pages.AddRange(both, r), r.Start+r.Count
		}
	}
	return both
}

func (m *machine) SaveState() ([]byte, error) {
	if err := m.snapshot(); err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(m.state, 0, engine.MaxStateBytes+1))
}

func (m *machine) Dirty() ([]pages.Range, io.ReaderAt, error) {
	if err := m.snapshot(); err != nil {
		return nil, nil, err
	}
	dirty, err := m.fold()
	return dirty, m.spec.Scratch, err
}

func (m *machine) Fix(out *os.File) (func() error, error) {
	return func() error {
		dirty, err := m.fold()
		if err != nil {
			return err
		}
		return pages.Send(out, m.spec.Scratch, dirty)
	}, m.snapshot()
}
