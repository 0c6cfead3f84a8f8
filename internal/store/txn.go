package store

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/pages"
)

// A Txn adds blobs, and keeps them from being collected until it is closed.
// Those that no tag has come to name by then are removed.
type Txn struct {
	store *Store
	held  []Digest
	draft bool
}

// Begin starts a Txn, which is for one goroutine.
func (s *Store) Begin() *Txn { return &Txn{store: s} }

// Close ends the Txn.
func (t *Txn) Close() {
	if t.store.unpin(t.held) {
		t.store.Collect()
	}
	t.held = nil
}

func (t *Txn) hold(blobs ...Blob) { t.held = append(t.held, t.store.pin(blobs)...) }

// Keep has the Txn hold an open snapshot's blobs too.
func (t *Txn) Keep(snap *Snapshot) { t.hold(snap.blobs()...) }

func (t *Txn) put(fill func(io.Writer) error) (Blob, error) {
	s := t.store
	f, err := os.CreateTemp(s.path("tmp"), "blob-")
	if err != nil {
		return Blob{}, err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	w := &blobWriter{file: f, reserve: s.Reserve, before: s.BeforeWrite}
	if !t.draft {
		w.hash = sha256.New()
	}
	if err := fill(w); err != nil {
		return Blob{}, err
	}
	if err := errors.Join(f.Truncate(w.size), f.Chmod(0o400), os.Chtimes(f.Name(), blobTime, blobTime)); err != nil {
		return Blob{}, err
	}
	if t.draft {
		b := Blob{newDraftName(), w.size}
		t.hold(b)
		return b, os.Rename(f.Name(), s.blobPath(b.Digest))
	}
	b := Blob{digestOf(w.hash), w.size}
	// A sound copy stays, as children share its pages. A damaged one is mended.
	if t.hold(b); s.verify(b) == nil {
		return b, nil
	}
	if err := durable.Rename(f, s.blobPath(b.Digest)); err != nil {
		return Blob{}, err
	}
	info, err := f.Stat()
	if err == nil {
		s.writeStamp(b.Digest, info)
	}
	return b, err
}

// PutBytes stores data.
func (t *Txn) PutBytes(data []byte) (Blob, error) {
	return t.put(func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// PutManifest stores a manifest whose blobs the caller is keeping in the store.
func (t *Txn) PutManifest(m Manifest) (Blob, error) {
	m.Version = manifestVersion
	if err := m.check(true); err != nil {
		return Blob{}, err
	}
	if t.hold(m.blobs()...); !t.draft {
		if err := t.sealAll(&m); err != nil {
			return Blob{}, err
		}
	}
	data, err := json.Marshal(m)
	if err != nil {
		return Blob{}, err
	}
	return t.putLast(data)
}

// putLast stores a manifest, and makes the names of all blobs last. That covers
// those which were there already, as whoever put them may not have got this far.
func (t *Txn) putLast(manifest []byte) (Blob, error) {
	id, err := t.PutBytes(manifest)
	if err == nil && !t.draft {
		err = durable.SyncDir(t.store.path("blobs"))
	}
	return id, err
}

// ImportFile stores the file at path as a blob.
func (t *Txn) ImportFile(path string) (Blob, error) {
	p, err := t.importOnce("file", path, func(f *os.File, _ int64) (p Paged, err error) {
		p.Map, err = t.put(func(w io.Writer) error {
			_, err := io.Copy(w, f)
			return err
		})
		return p, err
	})
	return p.Map, err
}

// ImportDisk stores the disk image at path, padded to whole pages. ranges are
// the pages that hold data, or nil to ask the filesystem.
func (t *Txn) ImportDisk(ctx context.Context, path string, ranges []pages.Range, report api.Reporter) (Paged, error) {
	return t.importOnce("disk", path, func(f *os.File, size int64) (_ Paged, err error) {
		count := (size + pages.Size - 1) / pages.Size
		if count >= pages.MaxPages {
			return Paged{}, api.Errorf(api.CodeBadImage, "%s is too large: a disk must be under 16 TiB", path)
		}
		if ranges == nil {
			if ranges, err = pages.DataRanges(f); err != nil {
				return Paged{}, err
			}
		}
		progress := api.Progress{Step: "Storing the disk"}
		for _, r := range ranges {
			progress.Total += r.Count * pages.Size
		}
		return t.PutPages(Zeros(count*pages.Size), func(put func(int64, []byte) error) error {
			var reported int64
			return pages.Each(zeroPadded{f, size}, ranges, func(start int64, data []byte) error {
				progress.Done += int64(len(data))
				if progress.Done-reported >= progress.Total/20 || progress.Done == progress.Total {
					reported = progress.Done
					report.Report(progress)
				}
				return errors.Join(ctx.Err(), put(start, data))
			})
		})
	})
}

type zeroPadded struct {
	file *os.File
	size int64
}

func (z zeroPadded) ReadAt(p []byte, off int64) (int, error) {
	n := max(0, min(int64(len(p)), z.size-off))
	clear(p[n:])
	_, err := z.file.ReadAt(p[:n], off)
	return len(p), err
}

// importOnce skips the work for a file that is unchanged since its last import.
func (t *Txn) importOnce(kind, path string, store func(*os.File, int64) (Paged, error)) (Paged, error) {
	s := t.store
	f, err := os.Open(path)
	if err != nil {
		return Paged{}, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return Paged{}, err
	}
	key := fmt.Sprint(kind, path, stamp(info), info.Sys().(*syscall.Stat_t).Ctim)
	s.mu.Lock()
	p, known := s.imports[key]
	s.mu.Unlock()
	if known {
		t.hold(p.blobs()...)
		if !slices.ContainsFunc(p.blobs(), func(b Blob) bool { return s.verify(b) != nil }) {
			return p, nil
		}
	}
	if p, err = store(f, info.Size()); err != nil {
		return Paged{}, fmt.Errorf("store %s: %w", path, err)
	}
	if after, err := f.Stat(); err != nil || stamp(after) != stamp(info) {
		return Paged{}, api.Errorf(api.CodeConflict, "%s changed while it was being read: unmount it, or stop what writes it", path)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.imports[key] = p
	return p, nil
}
