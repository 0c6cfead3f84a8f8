package changeset

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	maxCachedFile = 1 << 20
	maxCacheBytes = 64 << 20
	// blockBytes is what a file takes on a disk beyond its size, at most.
	blockBytes = 4096
)

// A Cache keeps uploaded text files on the daemon's host, so that a patch can
// show their changes as text. A patch is right without it, so the cache drops
// what it can't write. It is not in the guest, because a file that the user
// deletes there must not live on in the guest's snapshots.
//
// A Cache is for one goroutine, but several may share a directory.
type Cache struct {
	dir      string
	measured bool
	room     int64
}

// NewCache returns the cache in dir, which is made when it is needed. The
// parent of dir is never made.
func NewCache(dir string) *Cache { return &Cache{dir: dir} }

func (c *Cache) measure() {
	c.measured = true
	if err := os.Mkdir(c.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return
	}
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return
	}
	c.room = maxCacheBytes
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			c.room -= info.Size() + blockBytes
		}
	}
}

func (c *Cache) add(v Version, content []byte) {
	if !v.Kind.HasContent() || content == nil || !IsText(content) {
		return
	}
	if !c.measured {
		c.measure()
	}
	cost := int64(len(content)) + blockBytes
	if cost > c.room {
		return
	}
	f, err := os.OpenFile(filepath.Join(c.dir, v.SHA256), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return
	}
	_, err = f.Write(content)
	if errors.Join(err, f.Close()) != nil {
		os.Remove(f.Name())
		c.room = 0
		return
	}
	c.room -= cost
}

// content returns nil unless the cache has all of the version's content.
func (c *Cache) content(v Version) []byte {
	if !v.Kind.HasContent() {
		return []byte{}
	}
	content, err := os.ReadFile(filepath.Join(c.dir, v.SHA256))
	if err != nil || digestOf(content) != v.SHA256 {
		return nil
	}
	return content
}

// IsText reports whether a diff can show content as lines.
func IsText(content []byte) bool { return bytes.IndexByte(content, 0) < 0 }
