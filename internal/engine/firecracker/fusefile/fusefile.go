// Package fusefile shows a disk as one regular file, for a program that can
// only open a path. It speaks the few FUSE requests that this takes, as
// linux/fuse.h lays them out: a library would be paid for in every child.
package fusefile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// Device is what the kernel's requests come from.
const Device = "/dev/fuse"

const (
	opForget      = 2
	opGetattr     = 3
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opFsync       = 20
	opInit        = 26
	opInterrupt   = 36
	opBatchForget = 42

	inHeader  = 40
	outHeader = 16
	ioHeader  = 40 // of a read or a write

	major, minor  = 7, 23
	initBigWrites = 1 << 5
	openDirectIO  = 1 << 0 // the guest has a page cache, and a second would cost each child
	maxIO         = 128 << 10
	mode          = unix.S_IFREG | 0o600
)

var le = binary.LittleEndian

// Mount covers the regular file at path, in the calling thread's mount
// namespace. Only this user can reach it, and only while Serve has the result.
func Mount(path string) (*os.File, error) {
	fd, err := unix.Open(Device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", Device, err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d", fd, unix.S_IFREG, os.Geteuid(), os.Getegid(), maxIO)
	if err := unix.Mount("forkd", path, "fuse", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("mount the disk with FUSE: %w", err)
	}
	return unixfd.Polled(fd), nil
}

// Serve answers requests until the mount has gone, or the device is closed.
func Serve(device io.ReadWriter, disk engine.Disk) error {
	// A reply takes the place of its request. The kernel wants room for the
	// largest, of which only what is used becomes this child's memory.
	buf := make([]byte, inHeader+ioHeader+maxIO)
	for {
		n, err := device.Read(buf)
		if err == nil {
			if reply := answer(buf, n, disk); reply != nil {
				_, err = device.Write(reply)
			}
		}
		switch {
		case errors.Is(err, unix.ENODEV) || errors.Is(err, os.ErrClosed):
			return nil
		case err != nil && !errors.Is(err, unix.ENOENT): // a request that was withdrawn
			return err
		}
	}
}

// answer turns the request in buf[:n] into its reply, or nil if it takes none.
func answer(buf []byte, n int, disk engine.Disk) []byte {
	op, body, out := le.Uint32(buf[4:]), buf[inHeader:n], buf[outHeader:outHeader]
	zeros := func(size int) []byte { clear(out[:size]); return out[:size] }
	var errno unix.Errno
	switch op {
	case opForget, opBatchForget, opInterrupt:
		return nil
	case opInit:
		out = zeros(64)
		le.PutUint32(out, major)
		le.PutUint32(out[4:], minor)
		le.PutUint32(out[12:], initBigWrites)
		le.PutUint32(out[20:], maxIO)
	case opGetattr:
		out = zeros(104)
		le.PutUint64(out, 1<<30) // the seconds for which this holds
		le.PutUint64(out[16:], 1)
		le.PutUint64(out[24:], uint64(disk.Size()))
		for i, value := range []int{mode, 1, os.Geteuid(), os.Getegid()} {
			le.PutUint32(out[76+4*i:], uint32(value))
		}
	case opOpen:
		out = zeros(16)
		le.PutUint32(out[8:], openDirectIO)
	case opRead, opWrite:
		var err error
		off := int64(min(le.Uint64(body[8:]), uint64(disk.Size())))
		size := int(min(int64(le.Uint32(body[16:])), disk.Size()-off, maxIO))
		if data := body[ioHeader:]; op == opRead {
			out = out[:size]
			_, err = disk.ReadAt(out, off)
		} else if size < len(data) {
			errno = unix.ENOSPC
		} else {
			_, err = disk.WriteAt(data, off)
			out = le.AppendUint64(out, uint64(size))
		}
		if err != nil {
			errno, out = unix.EIO, nil
		}
	case opFsync:
		if disk.Flush() != nil {
			errno = unix.EIO
		}
	default: // the kernel takes this as success when a descriptor is closed
		errno = unix.ENOSYS
	}
	le.PutUint32(buf, uint32(outHeader+len(out)))
	le.PutUint32(buf[4:], -uint32(errno))
	return buf[:outHeader+len(out)]
}
