// Package volume serves host folders to a guest, whose every request is hostile.
//
// A request names its file by a path, so the host keeps nothing that a fork or a
// new daemon would miss: open files are only a cache, and the guest takes its
// locks again. The kernel resolves each path beneath the folder and through no
// link, in one step that no rename can race. The guest follows links itself,
// in its own tree.
package volume

import (
	"errors"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A folder is one volume's root.
type folder struct {
	root     int // O_PATH
	id       proto.FileID
	readOnly bool
	release  func() // ends its claim
}

// openFolder takes a path that has had its links resolved. One that has a link
// by now may lead anywhere, and a guest may have put it there.
func openFolder(v api.Volume) (*folder, error) {
	root, err := openat2(unix.AT_FDCWD, v.HostPath, unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY, Resolve: unix.RESOLVE_NO_SYMLINKS})
	switch {
	case errors.Is(err, unix.ENOSYS):
		return nil, api.Errorf(api.CodeUnsupported, "volumes need openat2: run the daemon on Linux 5.6 or later")
	case errors.Is(err, unix.ELOOP):
		return nil, api.Errorf(api.CodeInvalid, "the volume %s now leads through a link: put the folder back", v.HostPath)
	case err != nil:
		return nil, api.Errorf(api.CodeInvalid, "open the volume %s: %w; it must be a folder on the daemon's host", v.HostPath, err)
	}
	f := &folder{root: root, readOnly: v.ReadOnly, release: func() {}}
	attr, err := describe(root, "")
	if f.id = attr.File; err == nil && !v.ReadOnly {
		f.release, err = claims.take(claim{v.HostPath, true})
	}
	if err != nil {
		unix.Close(root)
		return nil, err
	}
	return f, nil
}

func (f *folder) close() {
	unix.Close(f.root)
	f.release()
}

func openat2(dir int, name string, how unix.OpenHow) (fd int, err error) {
	how.Flags |= unix.O_CLOEXEC
	for range 64 { // EAGAIN is a rename that the kernel couldn't rule out
		if fd, err = unix.Openat2(dir, name, &how); !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return fd, err
}

// validPath is fs.ValidPath for names that need not be UTF-8.
func validPath(name string) bool { return fs.ValidPath(strings.ToValidUTF8(name, "?")) }

// locate returns a descriptor that opens nothing, so a FIFO or a device never
// learns of it. A last link is itself the result.
func (f *folder) locate(name string) (int, error) {
	if !validPath(name) {
		return -1, unix.EINVAL
	}
	return openat2(f.root, name, unix.OpenHow{
		Flags: unix.O_PATH | unix.O_NOFOLLOW, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

// find is locate for the file that the guest means. ESTALE has the guest's
// kernel look the name up again.
func (f *folder) find(name string, want proto.FileID) (fd int, attr proto.VolumeAttr, err error) {
	known := want != proto.FileID{}
	if fd, err = f.locate(name); known && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)) || errors.Is(err, unix.ELOOP) {
		return -1, attr, unix.ESTALE
	} else if err != nil {
		return -1, attr, err
	}
	if attr, err = describe(fd, ""); err == nil && known && attr.File != want {
		err = unix.ESTALE
	}
	if err != nil {
		unix.Close(fd)
		return -1, attr, err
	}
	return fd, attr, nil
}

// inParent calls do with the folder that holds name, and name's last part.
func (f *folder) inParent(name string, do func(dir int, base string) error) error {
	if !validPath(name) || name == "." {
		return unix.EINVAL
	}
	dir, _, err := f.find(path.Dir(name), proto.FileID{})
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return do(dir, path.Base(name))
}

// alias is a path to exactly the file of a descriptor, for calls that take no
// O_PATH. If that file is a link, the path doesn't follow it.
func alias(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// describe describes an entry of dir, or with no name dir itself.
func describe(dir int, name string) (proto.VolumeAttr, error) {
	var s unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s)
	at := func(t unix.StatxTimestamp) proto.VolumeTime {
		return proto.VolumeTime{Sec: uint64(t.Sec), Nsec: uint64(t.Nsec)}
	}
	attr := proto.VolumeAttr{
		File: proto.FileID{Ino: s.Ino}, Mode: uint64(s.Mode), Links: uint64(s.Nlink), Size: s.Size, Blocks: s.Blocks,
		Atime: at(s.Atime), Mtime: at(s.Mtime), Ctime: at(s.Ctime),
	}
	if s.Mask&unix.STATX_BTIME != 0 {
		attr.File.BirthNS = uint64(s.Btime.Sec)*1e9 + uint64(s.Btime.Nsec)
	}
	return attr, err
}

func kind(attr proto.VolumeAttr) uint64 { return attr.Mode & unix.S_IFMT }
