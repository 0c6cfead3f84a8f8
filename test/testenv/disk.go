package testenv

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// A SmallDisk is a filesystem that a test can fill.
type SmallDisk struct {
	Dir    string
	filler *os.File
}

// NewSmallDisk mounts a tmpfs for as long as the test lasts. The mount is in the
// namespace of a process of its own, and Dir leads there through /proc.
func NewSmallDisk(t testing.TB, mib int) *SmallDisk {
	t.Helper()
	dir := t.TempDir()
	holder := exec.Command("sh", "-c", `mount -t tmpfs -o size="$0"m tmpfs "$1" && echo && exec cat`, fmt.Sprint(mib), dir)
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
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		t.Fatalf("mount a tmpfs: %v", err)
	}
	d := &SmallDisk{Dir: fmt.Sprintf("/proc/%d/root%s", holder.Process.Pid, dir)}
	d.filler, err = os.Create(filepath.Join(d.Dir, "filler"))
	Check(t, err)
	t.Cleanup(func() { d.filler.Close() })
	return d
}

// Available returns the bytes that are free.
func (d *SmallDisk) Available() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Statfs(d.Dir, &fs)
	return int64(fs.Bavail) * fs.Bsize, err
}

// Fill has a file take all of the disk but some bytes.
func (d *SmallDisk) Fill(leave int64) error {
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
func (d *SmallDisk) Free() error { return d.filler.Truncate(0) }
