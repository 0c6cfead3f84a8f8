package mounts

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/kmod"
	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A notifier drops what the kernel has cached. It is a *fuse.Server.
type notifier interface {
	InodeNotify(node uint64, offset, length int64) fuse.Status
	EntryNotify(parent uint64, name string) fuse.Status
}

// A mount is one volume.
type mount struct {
	fuse.RawFileSystem // answers ENOSYS to the rest
	proto.Volume       // guarded by Table.mu; Path is fixed

	link    *link
	server  notifier
	stopped chan struct{}
	madeDir bool

	// locking has the host and records see locks in one order. Take it before names.
	locking sync.Mutex
	// names is held to use a path, and exclusively to rename.
	names   sync.RWMutex
	changes atomic.Uint64 // counts those that have ended
	agent   agentThreads
	tree
}

// serving counts the mounts that the kernel may still send requests to.
var serving atomic.Int32

// Active reports whether a call on a file may need this process to answer it.
func Active() bool { return serving.Load() > 0 }

// servingProcs leaves the runtime Ps to answer with, while other threads sit in
// reads of /dev/fuse or in the agent's own calls on a volume.
const servingProcs = 8

func newMount(v proto.Volume, l *link) *mount {
	m := &mount{RawFileSystem: fuse.NewDefaultRawFileSystem(), Volume: v, link: l, stopped: make(chan struct{})}
	m.plant()
	return m
}

func (m *mount) flags() uintptr {
	if m.ReadOnly {
		return unix.MS_NOSUID | unix.MS_NODEV | unix.MS_RDONLY
	}
	return unix.MS_NOSUID | unix.MS_NODEV
}

// start mounts by itself, as go-fuse would leave its descriptor to every command.
func (m *mount) start() error {
	_, err := os.Lstat(m.Path)
	m.madeDir = err != nil
	if err := os.MkdirAll(m.Path, 0o755); err != nil {
		return err
	}
	errModule := kmod.Load(proto.RuntimeDir+"/modules", "fuse")
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("the guest's kernel needs FUSE_FS: %w", errors.Join(err, errModule))
	}
	// Without default_permissions, the host alone decides what is allowed.
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,max_read=%d", device, proto.MaxVolumeData)
	if err := unix.Mount("forkd", m.Path, "fuse.forkd", m.flags(), options); err != nil {
		unix.Close(device)
		return err
	}
	runtime.GOMAXPROCS(1) // go-fuse would keep a thread reading for each P
	server, err := fuse.NewServer(m, "/dev/fd/"+strconv.Itoa(device), &fuse.MountOptions{
		MaxWrite: proto.MaxVolumeData, MaxBackground: proto.VolumeSlots / 2, DisableXAttrs: true, DisableSplice: true,
		EnableLocks: true, ExtraCapabilities: fuse.CAP_READDIRPLUS_AUTO,
	})
	if runtime.GOMAXPROCS(servingProcs); err != nil {
		return errors.Join(err, unix.Unmount(m.Path, unix.MNT_FORCE|unix.MNT_DETACH))
	}
	m.server = server
	serving.Add(1)
	go func() {
		server.Serve()
		serving.Add(-1)
		close(m.stopped)
	}()
	return m.refusePolls()
}

// refusePolls has the kernel learn now that the mount can't be polled. It would
// otherwise ask when the agent first opens a file, from a call that a garbage
// collection has to wait for. go-fuse makes up this file for the purpose.
func (m *mount) refusePolls() error {
	fd, err := unix.Open(m.Path+"/.go-fuse-epoll-hack", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// live is false if the workload has unmounted the volume.
func (m *mount) live() bool {
	select {
	case <-m.stopped:
		return false
	default:
		return true
	}
}

// takeOver has an inherited mount show v. Working folders go by their paths, and
// an open file lasts only if v has that very file.
func (m *mount) takeOver(v proto.Volume) {
	if m.changes.Add(1); v.Folder != m.Folder {
		m.Folder = v.Folder
		m.dropListings()
	}
	m.dropCache(func(*node) bool { return true })
	if v.ReadOnly != m.ReadOnly {
		m.ReadOnly = v.ReadOnly
		// This fails while a file is open for writing. The host refuses anyway.
		_ = unix.Mount("", m.Path, "", unix.MS_REMOUNT|m.flags(), "")
	}
}

// unmount needs the link to have stopped serving m, so that calls on it fail
// even if the workload has moved or covered the mount.
func (m *mount) unmount() {
	if !m.live() {
		return
	}
	m.dropListings()
	m.dropCache(func(*node) bool { return true })
	if unix.Unmount(m.Path, unix.MNT_FORCE|unix.MNT_DETACH) == nil && m.madeDir {
		_ = unix.Rmdir(m.Path)
	}
}

// dropCache has the kernel write the dirty pages of some files, and then forget
// their pages, mapped ones too, and their attributes.
func (m *mount) dropCache(wanted func(*node) bool) {
	for _, id := range m.matching(wanted) {
		m.server.InodeNotify(id, 0, 0) // fails for one that the kernel has forgotten
	}
}
