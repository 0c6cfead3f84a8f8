package guest

// These ioctls take structures that x/sys/unix has no wrappers for.

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func ioctl(fd int, request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}

// routeEntry is struct rtentry.
type routeEntry struct {
	_                          uint64
	destination, gateway, mask unix.RawSockaddrInet4
	flags                      uint16
	_                          [62]byte
}

func addDefaultRoute(fd int, gateway [4]byte) error {
	anywhere := unix.RawSockaddrInet4{Family: unix.AF_INET}
	route := routeEntry{
		destination: anywhere,
		mask:        anywhere,
		gateway:     unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: gateway},
		flags:       unix.RTF_UP | unix.RTF_GATEWAY,
	}
	return ioctl(fd, unix.SIOCADDRT, unsafe.Pointer(&route))
}

// entropy is struct rand_pool_info.
type entropy struct {
	bits, size int32
	seed       [64]byte
}

// reseedKernel credits seed to the kernel's pool, and has the generator take it
// now. That starts a new generation, which discards the per-CPU keys, the batched
// numbers and every process's vDSO getrandom state.
func reseedKernel(fd int, seed []byte) error {
	var e entropy
	e.size = int32(copy(e.seed[:], seed))
	e.bits = 8 * e.size
	if err := ioctl(fd, unix.RNDADDENTROPY, unsafe.Pointer(&e)); err != nil {
		return err
	}
	return ioctl(fd, unix.RNDRESEEDCRNG, nil)
}
