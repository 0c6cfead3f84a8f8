// Package gitpatch writes a sandbox's changes as a patch that git apply takes.
package gitpatch

import (
	"bytes"
	"compress/zlib"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/bluekeyes/go-gitdiff/gitdiff"
	"github.com/rogpeppe/go-internal/diff"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	"github.com/forkd-go/forkd/internal/tartree"
)

// A file is held in memory while its patch is made, so its size is limited.
const (
	maxFileBytes = 32 << 20
	// maxTextBytes is the size above which text gets a binary patch.
	maxTextBytes = 4 << 20
)

// Write writes the patch for all changes but those that .gitignore names.
// Unless outsideLinks is set, it refuses a link that leads out of the directory.
func Write(ctx context.Context, w io.Writer, c *changeset.Comparison, outsideLinks bool) error {
	c, err := withoutIgnored(ctx, c)
	if err != nil {
		return err
	}
	// What would fail the patch is looked for first: an error has a message
	// only if it comes before the first byte of the reply.
	doubtful := c.Select(func(found changeset.Candidate) bool {
		return found.Guest.Size > maxFileBytes || found.Guest.Type == api.TypeSymlink && !outsideLinks
	})
	if err := eachChange(doubtful, outsideLinks, func(string, side, side) error { return nil }); err != nil {
		return err
	}
	return eachChange(c, outsideLinks, func(name string, old, now side) error {
		if (old.Kind == changeset.Link) == (now.Kind == changeset.Link) {
			return writeFile(w, name, old, now)
		}
		// For git, a change of type is a deletion and an addition.
		if err := writeFile(w, name, old, nothing); err != nil {
			return err
		}
		return writeFile(w, name, nothing, now)
	})
}

// A side is a file before or after a change.
type side struct {
	changeset.Version
	content []byte // nil if it is not at hand
}

// nothing is a file that doesn't exist. Git sees a directory as this too.
var nothing = side{changeset.Version{Kind: changeset.Absent, GitID: strings.Repeat("0", 40)}, []byte{}}

func sideOf(v changeset.Version, content []byte) side {
	if !v.Kind.HasContent() {
		return nothing
	}
	return side{v, content}
}

func (s side) isText() bool {
	return s.content != nil && len(s.content) <= maxTextBytes && changeset.IsText(s.content)
}

var gitModes = map[changeset.Kind]os.FileMode{changeset.File: 0o100644, changeset.Exec: 0o100755, changeset.Link: 0o120000}

// eachChange visits the changes that git can see, and fails if it had to leave one out.
func eachChange(c *changeset.Comparison, outsideLinks bool, visit func(name string, old, now side) error) error {
	var tooLarge, leadingOut []string
	err := c.Each(maxTextBytes, func(p changeset.Pair) error {
		version, content, err := p.New.Read(maxFileBytes)
		if err != nil {
			return err
		}
		old, now := sideOf(p.Old, p.OldContent), sideOf(version, content)
		switch {
		case old.Kind == now.Kind && old.SHA256 == now.SHA256:
		case now.content == nil && old.SHA256 != now.SHA256:
			tooLarge = append(tooLarge, p.Name)
		case now.Kind == changeset.Link && !outsideLinks && tartree.TargetLeadsOut(path.Dir(p.Name), string(content)):
			leadingOut = append(leadingOut, p.Name)
		default:
			return visit(p.Name, old, now)
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case len(tooLarge) > 0:
		return api.Errorf(api.CodeTooLarge, "a patch can't hold files of over %d MiB: %q (name them in .gitignore, or apply the changes instead)",
			maxFileBytes>>20, tooLarge)
	case len(leadingOut) > 0:
		return api.Errorf(api.CodeInvalid, "these links lead out of %s: %q (name them in .gitignore or, if you trust the sandbox, allow them with --outside-links or its SDK option)",
			c.Root, leadingOut)
	}
	return nil
}

func writeFile(w io.Writer, name string, old, now side) error {
	f := gitdiff.File{OldName: name, NewName: name, OldMode: gitModes[old.Kind], NewMode: gitModes[now.Kind]}
	switch {
	case old.Kind == changeset.Absent && now.Kind == changeset.Absent:
		return nil
	case old.Kind == changeset.Absent:
		f.IsNew, f.OldName = true, ""
	case now.Kind == changeset.Absent:
		f.IsDelete, f.NewName = true, ""
	case old.Kind == now.Kind:
		f.NewMode = 0 // the mode has not changed
	}
	if old.SHA256 != now.SHA256 {
		if err := addContent(&f, old, now); err != nil {
			return fmt.Errorf("make the patch of %q: %w", name, err)
		}
	}
	_, err := io.WriteString(w, f.String())
	return err
}

func addContent(f *gitdiff.File, old, now side) (err error) {
	f.OldOIDPrefix, f.NewOIDPrefix = old.GitID, now.GitID
	if old.isText() && now.isText() {
		f.TextFragments, err = hunks(old.content, now.content)
		return err
	}
	// Git checks the old file by its id, so this form needs no old content.
	f.IsBinary = true
	if f.BinaryFragment, err = literal(now.content); err != nil {
		return err
	}
	if old.content != nil {
		f.ReverseBinaryFragment, err = literal(old.content)
	}
	return err
}

// hunks uses an anchored diff, which takes O(n log n) time whatever the guest has written.
func hunks(old, now []byte) ([]*gitdiff.TextFragment, error) {
	files, _, err := gitdiff.Parse(bytes.NewReader(diff.Diff("file", old, "file", now)))
	if err != nil || len(files) == 0 { // an empty file has no hunks
		return nil, err
	}
	return files[0].TextFragments, nil
}

func literal(content []byte) (*gitdiff.BinaryFragment, error) {
	var compressed bytes.Buffer
	w := zlib.NewWriter(&compressed)
	if _, err := w.Write(content); err != nil {
		return nil, err
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	return &gitdiff.BinaryFragment{Method: gitdiff.BinaryPatchLiteral, Size: int64(len(content)), RawData: compressed.Bytes()}, nil
}
