package store

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/pages"
)

// blobTime is every blob's mtime, so that even a write just after it was
// published changes its stamp.
var blobTime = time.Unix(1, 0)

func (s *Store) blobPath(d Digest) string  { return s.path("blobs", d.hex()) }
func (s *Store) stampPath(d Digest) string { return s.path("stamps", d.hex()) }

func stamp(info fs.FileInfo) string {
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano(), info.Sys().(*syscall.Stat_t).Ino)
}

func digestOf(h hash.Hash) Digest { return Digest(fmt.Sprintf("sha256:%x", h.Sum(nil))) }

// openBlob opens a blob, and hashes it only if its stamp has changed.
func (s *Store) openBlob(b Blob) (*os.File, fs.FileInfo, error) { return s.checkBlob(b, true) }

func (s *Store) checkBlob(b Blob, trustStamp bool) (_ *os.File, _ fs.FileInfo, err error) {
	f, err := os.Open(s.blobPath(b.Digest))
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			f.Close()
		}
	}()
	info, err := f.Stat()
	if err != nil {
		return nil, nil, err
	}
	if info.Size() != b.Size {
		return nil, nil, fmt.Errorf("%s has %d bytes, not %d", f.Name(), info.Size(), b.Size)
	}
	if b.Digest.IsDraft() {
		return f, info, nil
	}
	known, _ := os.ReadFile(s.stampPath(b.Digest))
	stamped := string(known) == stamp(info)
	if stamped && trustStamp {
		return f, info, nil
	}
	h := sha256.New()
	if _, err := io.Copy(h, io.NewSectionReader(f, 0, b.Size)); err != nil {
		return nil, nil, err
	}
	if digestOf(h) != b.Digest {
		s.distrust(b)
		return nil, nil, fmt.Errorf("%s has been altered: its hash doesn't match its name", f.Name())
	}
	if !stamped {
		s.writeStamp(b.Digest, info)
	}
	return f, info, nil
}

// distrust has the next user of a blob hash it, even one whose snapshot is open.
func (s *Store) distrust(b Blob) {
	os.Remove(s.stampPath(b.Digest))
	s.open.forgetUsers(b)
}

// writeStamp may fail, or be lost in a crash. That costs one more hash.
func (s *Store) writeStamp(d Digest, info fs.FileInfo) {
	_ = os.WriteFile(s.stampPath(d), []byte(stamp(info)), 0o600)
}

func (s *Store) verify(b Blob) error {
	f, _, err := s.openBlob(b)
	if err != nil {
		return err
	}
	return f.Close()
}

func (s *Store) readBlob(b Blob, limit int64) ([]byte, error) {
	if b.Size > limit {
		return nil, fmt.Errorf("the blob %s is over %d bytes", b.Digest, limit)
	}
	f, _, err := s.openBlob(b)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, b.Size)
	_, err = io.ReadFull(f, data)
	return data, err
}

// readMap reads an image's map, and checks it against the image's layers.
func (s *Store) readMap(p Paged) (pages.Map, error) {
	const maxMapBytes = 1 << 30
	data, err := s.readBlob(p.Map, maxMapBytes)
	if err != nil {
		return pages.Map{}, err
	}
	var sizes []int64
	for _, layer := range p.Layers {
		sizes = append(sizes, layer.Size)
	}
	m, err := pages.DecodeMap(data, sizes)
	if err == nil && m.Bytes() != p.Bytes {
		err = errors.New("an extent map is not of the size that the manifest says")
	}
	return m, err
}

// blobWriter hashes what it writes, and leaves pages of zeros as holes.
type blobWriter struct {
	file *os.File
	hash hash.Hash // nil for a draft
	size int64

	reserve int64
	before  func(bytes int) // may be nil
}

// checkEvery is how many bytes of a blob are written between two looks at the
// free space. A smaller blob, such as a manifest, may use the reserve.
const checkEvery = 1 << 20

func (w *blobWriter) Write(p []byte) (int, error) {
	if w.before != nil {
		w.before(len(p))
	}
	if end := w.size + int64(len(p)); w.reserve > 0 && end/checkEvery > w.size/checkEvery {
		if err := diskspace.Check(w.file, w.reserve+int64(len(p))); err != nil {
			return 0, err
		}
	}
	if w.hash != nil {
		w.hash.Write(p)
	}
	var err error
	if len(p) != pages.Size || !pages.IsZero(p) {
		_, err = w.file.WriteAt(p, w.size)
	}
	w.size += int64(len(p))
	return len(p), err
}
