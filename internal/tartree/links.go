package tartree

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// UnpackConfined is Unpack, but leaves out and names the symbolic links that
// lead out of dir. Through one, a later write could land anywhere.
func UnpackConfined(r io.Reader, dir string) (refused []string, err error) {
	u := unpacker{owner: Self}
	if u.confine, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	err = u.unpack(r, u.confine)
	return u.refused, err
}

// leadsOut judges an entry whose folder exists.
func (u *unpacker) leadsOut(h *tar.Header) bool {
	target := h.Linkname
	if h.Typeflag == tar.TypeLink { // to a symbolic link, it makes another, at a new depth
		target, _ = u.root.Readlink(h.Linkname)
	} else if h.Typeflag != tar.TypeSymlink {
		return false
	}
	return target != "" && LeadsOut(u.root, h.Name, target)
}

// LeadsOut reports whether a symbolic link to target, if it were made at name,
// could lead out of root. A link that is there already is allowed. The parent of
// name must exist, and root must have been opened by a path that has no link in it.
func LeadsOut(root *os.Root, name, target string) bool {
	if old, _ := root.Readlink(name); target == old {
		return false
	}
	dir, err := filepath.EvalSymlinks(filepath.Join(root.Name(), filepath.Dir(name)))
	if err == nil {
		dir, err = filepath.Rel(root.Name(), dir)
	}
	if err != nil || TargetLeadsOut(dir, target) {
		return true
	}
	_, err = root.Stat(filepath.Join(dir, target)) // fails at a link that is there already, and leads out
	return err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR)
}

// TargetLeadsOut is the part of LeadsOut that reads no file. dir is the link's
// directory, relative to the root.
func TargetLeadsOut(dir, target string) bool {
	// After a name, which may yet become a link, ".." could lead anywhere.
	parts := strings.Split(target, "/")
	name := slices.IndexFunc(parts, func(part string) bool { return part != ".." && part != "." && part != "" })
	if filepath.IsAbs(target) || name >= 0 && slices.Contains(parts[name:], "..") {
		return true
	}
	return !filepath.IsLocal(filepath.Join(dir, target))
}
