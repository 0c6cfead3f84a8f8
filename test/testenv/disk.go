package testenv

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// holderScript mounts a tmpfs of $0 bytes at $1, and then gives it each size that it
// reads. It prints a line after each mount, which is empty if that succeeded.
const holderScript = `mount -t tmpfs -o size="$0" tmpfs "$1" && echo || exit
while read -r size; do
	echo $(mount --options-mode ignore -o remount,size="$size" "$1" 2>&1)
done`

// A SmallDisk is a filesystem that a test can fill. Calls of Fill and Free must not overlap.
type SmallDisk struct {
	Dir string

	root    string // the start of Dir, which leads into the namespace
	size    int64
	filler  *os.File
	sizes   io.Writer // to the holder
	replies *bufio.Reader
}

// NewSmallDisk mounts a tmpfs for as long as the test lasts. The mount is in the
// namespace of a process of its own, and Dir leads there through /proc.
func NewSmallDisk(t testing.TB, mib int) *SmallDisk {
	t.Helper()
	dir := t.TempDir()
	size := int64(mib) << 20
	holder := exec.Command("sh", "-c", holderScript, fmt.Sprint(size), dir)
	holder.Stderr, holder.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		holder.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
		holder.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		holder.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	input, errInput := holder.StdinPipe()
	output, errOutput := holder.StdoutPipe()
	Check(t, errors.Join(errInput, errOutput))
	err := holder.Start()
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSPC) {
		t.Skipf("this host allows no mount namespace: %v", err)
	}
	Check(t, err)
	t.Cleanup(func() {
		input.Close()
		_ = holder.Wait() // a failed mount has been reported
	})
	replies := bufio.NewReader(output)
	if _, err := replies.ReadString('\n'); err != nil {
		t.Fatalf("mount a tmpfs: %v", err)
	}
	root := fmt.Sprintf("/proc/%d/root", holder.Process.Pid)
	d := &SmallDisk{Dir: root + dir, root: root, size: size, sizes: input, replies: replies}
	d.filler, err = os.Create(filepath.Join(d.Dir, "filler"))
	Check(t, err)
	t.Cleanup(func() { d.filler.Close() })
	return d
}

// KernelPath returns a path beneath Dir as /proc/PID/fd shows it.
func (d *SmallDisk) KernelPath(path string) string { return strings.TrimPrefix(path, d.root) }

// Available returns the bytes that are free.
func (d *SmallDisk) Available() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Statfs(d.Dir, &fs)
	return int64(fs.Bavail) * fs.Bsize, err
}

func (d *SmallDisk) resize(size int64) error {
	if _, err := fmt.Fprintln(d.sizes, size); err != nil {
		return err
	}
	reply, err := d.replies.ReadString('\n')
	if err == nil && reply != "\n" {
		err = fmt.Errorf("resize the tmpfs: %s", strings.TrimSpace(reply))
	}
	return err
}

// Fill takes all of the disk but some bytes. To allocate gigabytes would take
// seconds, so it shrinks the disk first, and has a file take only the rest.
func (d *SmallDisk) Fill(leave int64) error {
	const rest = 16 << 20
	var fs unix.Statfs_t
	if err := unix.Statfs(d.Dir, &fs); err != nil {
		return err
	}
	if excess := int64(fs.Bavail)*fs.Bsize - leave - rest; excess > 0 {
		// This fails if others have written more than the rest meanwhile. The file then takes it all.
		_ = d.resize(int64(fs.Blocks)*fs.Bsize - excess)
	}
	for {
		available, errDisk := d.Available()
		info, errFile := d.filler.Stat()
		if err := errors.Join(errDisk, errFile); err != nil || available <= leave {
			return err
		}
		// A guest may be writing too.
		err := unix.Fallocate(int(d.filler.Fd()), 0, info.Size(), available-leave)
		if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// Free gives back all that Fill took.
func (d *SmallDisk) Free() error { return errors.Join(d.filler.Truncate(0), d.resize(d.size)) }
