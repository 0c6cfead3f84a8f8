// Package store keeps snapshots: content-addressed blobs, manifests that list
// them, and tags that name manifests. One process uses a store at a time.
//
//	format               the layout's version
//	blobs/HASH           layers, extent maps, states, kernels and manifests
//	blobs/DRAFT          the same, for running sandboxes only: see draft.go
//	stamps/HASH          the blob's size, mtime and inode when it was last hashed
//	tags/TENANT/NAME     a manifest's digest and size
//	tmp/                 emptied at every start
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
)

const format = "forkd store 1\n"

// A Store is safe for concurrent use.
type Store struct {
	// BeforeWrite, if set before the first write, is called for each write to a blob.
	BeforeWrite func(bytes int)
	// Reserve, if set before the first write, is how many bytes of the filesystem
	// large blobs leave free.
	Reserve int64

	dir  string
	open openSet
	huge hugeSet
	// manifests maps a Blob to its *Manifest, which is never changed.
	manifests sync.Map

	mu      sync.Mutex // held while tags change and while garbage is collected
	pins    map[Digest]int
	freed   Freed
	holds   map[Blob]int
	sealed  map[Digest]Digest // the hashes of drafts
	imports map[string]Paged  // files that are in the store already, by their stamps
	// settled says that the tags which a power cut would leave are those seen now.
	settled bool
}

// Open opens the store in dir, or makes one.
func Open(dir string) (*Store, error) {
	s := &Store{dir: dir, pins: map[Digest]int{}, holds: map[Blob]int{}, sealed: map[Digest]Digest{}, imports: map[string]Paged{}}
	s.huge.copies = map[hugeBlock]*hugeCopy{}
	found, err := os.ReadFile(s.path("format"))
	isNew := errors.Is(err, fs.ErrNotExist)
	if err != nil && !isNew {
		return nil, err
	}
	if !isNew && string(found) != format {
		return nil, fmt.Errorf("%s has the format %.40q, and this forkd reads %q: upgrade forkd", dir, found, format)
	}
	if err := os.RemoveAll(s.path("tmp")); err != nil {
		return nil, err
	}
	durable.Sweep(s.path("tags"))
	for _, name := range []string{"blobs", "stamps", "tags", "tmp"} {
		if err := durable.MkdirAll(s.path(name)); err != nil {
			return nil, err
		}
	}
	if isNew {
		return s, durable.WriteFile(s.path("format"), []byte(format))
	}
	return s, nil
}

// Dir returns the store's folder.
func (s *Store) Dir() string { return s.dir }

func (s *Store) path(names ...string) string { return filepath.Join(s.dir, filepath.Join(names...)) }

// DefaultTenant owns everything that the daemon's own token makes.
const DefaultTenant = api.Operator

// A Key is a tenant's name for a snapshot.
type Key struct{ Tenant, Name string }

func (s *Store) tagPath(k Key) (string, error) {
	if err := errors.Join(api.CheckTag(k.Tenant), api.CheckTag(k.Name)); err != nil {
		return "", err
	}
	return s.path("tags", k.Tenant, k.Name), nil
}

// NotFound is the error for a tag that names nothing.
func NotFound(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no snapshot %q: forkd images lists them, and forkd from-image makes one", name)
}

// Taken is the error for a tag that must not exist.
func Taken(name string) error {
	return api.Errorf(api.CodeConflict, "the snapshot %q exists: remove it, pick another tag, or ask to replace it", name)
}

func damaged(k Key, err error) error {
	return Damaged(fmt.Sprintf("snapshot %q", k.Name), err, "build it again, or remove it with forkd rmi")
}

// Damaged explains a fault in a snapshot's files. One with a code keeps it, and
// a lack of descriptors is no damage.
func Damaged(what string, err error, advice string) error {
	if api.CodeOf(err) != api.CodeInternal || errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%s: %w", what, err)
	}
	return api.Errorf(api.CodeCorrupt, "%s is damaged: %w; %s", what, err, advice)
}

// Resolve returns the manifest that a tag names.
func (s *Store) Resolve(k Key) (Blob, error) {
	path, err := s.tagPath(k)
	if err != nil {
		return Blob{}, err
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Blob{}, NotFound(k.Name)
	} else if err != nil {
		return Blob{}, err
	}
	var b Blob
	if json.Unmarshal(data, &b) != nil || !b.valid(false) {
		return Blob{}, damaged(k, fmt.Errorf("%s names no manifest", path))
	}
	return b, nil
}

// Inspect returns a snapshot's manifest after a quick look at its files. If
// only those are damaged, it returns the manifest along with the error.
func (s *Store) Inspect(k Key) (*Manifest, error) {
	hold, err := s.HoldTag(k)
	if err != nil {
		return nil, err
	}
	defer s.releaseTag(k, hold)
	m, err := s.readManifest(hold.ID)
	if err != nil {
		return nil, damaged(k, err)
	}
	for _, b := range m.blobs() {
		if err := s.verify(b); err != nil {
			return m, damaged(k, err)
		}
	}
	return m, nil
}

// Manifest reads a manifest, once. The caller must not change it.
func (s *Store) Manifest(b Blob) (*Manifest, error) {
	if m, ok := s.manifests.Load(b); ok {
		return m.(*Manifest), nil
	}
	m, err := s.readManifest(b)
	if err == nil {
		s.manifests.Store(b, m)
	}
	return m, err
}

func (s *Store) readManifest(b Blob) (*Manifest, error) {
	if !b.valid(true) {
		return nil, errors.New("no manifest is named")
	}
	data, err := s.readBlob(b, maxManifestBytes)
	if err != nil {
		return nil, err
	}
	return parseManifest(data, b.Digest.IsDraft())
}

// Tags returns a tenant's keys, sorted by name.
func (s *Store) Tags(tenant string) ([]Key, error) {
	entries, err := os.ReadDir(s.path("tags", tenant))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var keys []Key
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			keys = append(keys, Key{tenant, entry.Name()})
		}
	}
	return keys, err
}

// CheckFree refuses a key that is invalid or taken.
func (s *Store) CheckFree(k Key) error {
	path, err := s.tagPath(k)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(path); err == nil {
		return Taken(k.Name)
	}
	return nil
}

// Tag names a manifest, which the caller must be keeping in the store.
func (s *Store) Tag(k Key, manifest Blob, replace bool) error {
	path, err := s.tagPath(k)
	if err != nil {
		return err
	}
	if !manifest.valid(false) {
		return fmt.Errorf("%.80q can't be tagged: it is no hash", manifest.Digest)
	}
	data, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.CheckFree(k); err != nil && !replace {
		return err
	}
	if err := durable.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	if err = durable.WriteFile(path, data); err != nil {
		s.settled = false
	} else if replace {
		s.collectQuietlyLocked()
	}
	return err
}
