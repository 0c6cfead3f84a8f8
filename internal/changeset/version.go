// Package changeset carries a sandbox's changes to a local directory.
//
// The daemon compares the sandbox with its starting point (Comparison) and
// sends the result as a bundle (WriteBundle). The client compares the bundle
// with the local directory and makes the changes (Apply). The Python and
// TypeScript SDKs have their own Apply, with the same rules.
//
// Names, content and histories come from a guest, and are treated as hostile.
package changeset

import (
	"archive/tar"
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"regexp"
	"strings"
	"syscall"
)

// A Kind is a type of file. As in git, an executable file is a kind of its own.
type Kind string

// The kinds of file.
const (
	Absent Kind = "absent"
	Dir    Kind = "dir"
	File   Kind = "file"
	Exec   Kind = "exec"
	Link   Kind = "link"
	// special is a local pipe, socket or device. It never comes from a guest.
	special Kind = "special"
)

// HasContent reports whether the kind has content. That of a link is its target.
func (k Kind) HasContent() bool { return k == File || k == Exec || k == Link }

func regularKind(mode uint32) Kind {
	if mode&0o100 != 0 {
		return Exec
	}
	return File
}

// A Version is what a path holds at one time.
type Version struct {
	Kind Kind
	Mode uint32 // permission bits; zero for a link
	// SHA256 and GitID are the content's digests in hex. They are empty for a
	// kind that has no content.
	SHA256, GitID string
}

var absent = Version{Kind: Absent}

// state returns the version as api.ChangeEntry.State spells it.
func (v Version) state() string {
	if v.Kind.HasContent() {
		return string(v.Kind) + ":" + v.SHA256
	}
	return string(v.Kind)
}

func (v Version) equal(other Version) bool {
	return v.Kind == other.Kind && v.SHA256 == other.SHA256 && v.Mode == other.Mode
}

var statePattern = regexp.MustCompile(`^(absent|dir|(file|exec|link):[0-9a-f]{64})$`)

func parseVersion(state string, mode uint32) (Version, error) {
	if !statePattern.MatchString(state) || mode > uint32(fs.ModePerm) {
		return Version{}, fmt.Errorf("%.80q with mode %o is not the state of a file", state, mode)
	}
	kind, digest, _ := strings.Cut(state, ":")
	return Version{Kind: Kind(kind), Mode: mode, SHA256: digest}, nil
}

// A Source is a version whose content has yet to be read.
type Source struct {
	Kind Kind
	Mode uint32
	Size int64

	content io.Reader
}

// sourceOf describes a member of a tar. Anything but a directory, a link or a
// regular file counts as absent.
func sourceOf(h *tar.Header, content io.Reader) Source {
	mode := uint32(h.Mode) & uint32(fs.ModePerm)
	switch h.Typeflag {
	case tar.TypeDir:
		return Source{Kind: Dir, Mode: mode}
	case tar.TypeSymlink:
		return Source{Kind: Link, Size: int64(len(h.Linkname)), content: strings.NewReader(h.Linkname)}
	case tar.TypeReg:
		if !isSparse(h) {
			return Source{Kind: regularKind(mode), Mode: mode, Size: h.Size, content: content}
		}
	}
	return Source{Kind: Absent}
}

// isSparse reports whether a few bytes of a tar may stand for any amount of
// content. The agent writes no such member.
func isSparse(h *tar.Header) bool {
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return h.Typeflag == tar.TypeGNUSparse
}

// copyTo consumes the content.
func (s Source) copyTo(w io.Writer) (Version, error) {
	v := Version{Kind: s.Kind, Mode: s.Mode}
	if !s.Kind.HasContent() {
		return v, nil
	}
	digest, gitID := sha256.New(), sha1.New()
	fmt.Fprintf(gitID, "blob %d\x00", s.Size)
	if _, err := io.Copy(io.MultiWriter(w, digest, gitID), s.content); err != nil {
		return v, err
	}
	v.SHA256, v.GitID = hexSum(digest), hexSum(gitID)
	return v, nil
}

// Read consumes the content, and returns it unless it has more than limit
// bytes. The content that it returns is nil only in that case.
func (s Source) Read(limit int64) (Version, []byte, error) {
	if s.Size > limit {
		v, err := s.copyTo(io.Discard)
		return v, nil, err
	}
	content := bytes.NewBuffer([]byte{})
	v, err := s.copyTo(content)
	return v, content.Bytes(), err
}

func hexSum(h hash.Hash) string { return hex.EncodeToString(h.Sum(nil)) }

func digestOf(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:])
}

// isLocalName reports whether name is a clean relative path below a directory.
// Unlike fs.ValidPath, it accepts bytes that are not UTF-8.
func isLocalName(name string) bool {
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part == "." || part == ".." || strings.Contains(part, "\x00") {
			return false
		}
	}
	return len(name) < syscall.PathMax
}

// below returns the name of an absolute path within the directory dir.
func below(dir, absolute string) (name string, ok bool) {
	name, ok = strings.CutPrefix(absolute, strings.TrimSuffix(dir, "/")+"/")
	return name, ok && name != ""
}
