// Package diskspace keeps bulk writes from taking the last of a filesystem, so
// that small records can still be written there.
package diskspace

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// IsFull reports whether err says that a filesystem or a quota has no space left.
func IsFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// Check fails with ENOSPC unless the filesystem of f has need bytes available.
// A filesystem that doesn't report its size always passes.
func Check(f *os.File, need int64) error {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &fs) != nil || fs.Blocks == 0 {
		return nil
	}
	if available := int64(fs.Bavail) * fs.Frsize; available < need {
		return fmt.Errorf("the disk has %d MiB left, which forkd keeps in reserve: %w", available>>20, unix.ENOSPC)
	}
	return nil
}

// Used returns the space that f takes on its filesystem, or zero if that is unknown.
func Used(f *os.File) int64 {
	const blockSize = 512 // of st_blocks, on every filesystem
	var stat unix.Stat_t
	if unix.Fstat(int(f.Fd()), &stat) != nil {
		return 0
	}
	return stat.Blocks * blockSize
}
