// Package engine is the seam between a sandbox and the virtual machine monitor
// that runs it. Every engine gives the guest the same disk, network and agent
// port, and passes the suite in test/conformance.
package engine

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/pages"
)

// The sizes of machine that every engine runs.
const (
	MaxVCPUs     = 32
	MinMemoryMiB = 128
	MaxMemoryMiB = 256 << 10
)

// MaxStateBytes bounds what SaveState returns.
const MaxStateBytes = 1 << 20

// PortName names the virtio console port of the agent, which is port 1. An
// engine without one carries the same stream with package tether.
const PortName = "forkd"

// MTU is that of the network device. Its frames never leave the host, so one
// can be nearly as large as an IP packet.
const MTU = 65520

// MAC is the guest's Ethernet address.
var MAC = [6]byte{0x02, 0x66, 0x6b, 0x64, 0x00, 0x02}

// KernelArgs start every guest's command line. A panic resets the machine at
// once, which stops it. Huge pages would make a child copy 2 MiB at a touch.
const KernelArgs = "console=ttyS0 8250.nr_uarts=1 loglevel=4 panic=-1 reboot=t pci=off i8042.nokbd i8042.noaux " +
	"transparent_hugepage=madvise nowatchdog audit=0 cryptomgr.notests no_timer_check rcupdate.rcu_expedited=1 " +
	"cgroup_disable=memory lsm=landlock,yama psi=0 noautogroup deferred_probe_timeout=0"

// An Engine runs machines.
type Engine interface {
	Info() Info
	// Probe says quickly what this host offers, or why the engine can't run.
	Probe() (Platform, error)
	// Boot and Restore return a paused machine, which keeps none of the files
	// in their second argument. It has opened all that it will ever need, and
	// no guest code runs before its first Resume.
	Boot(Spec, Boot) (Machine, error)
	Restore(Spec, Saved) (Machine, error)
}

// A Preparer is an Engine that can work ahead of a restore.
type Preparer interface {
	// Prepare reads only the size and the Device of its Spec. It returns an
	// engine that is good for one Restore, of that size.
	Prepare(Spec) (Engine, error)
}

// A Watcher is a Machine that can tell what its guest has read.
type Watcher interface {
	// ReadOnly returns the numbers of up to MaxReadOnly blocks, each the size of a
	// huge page, of which the guest has read many pages and written none.
	ReadOnly() ([]int, error)
}

// Info is what callers need to know about an engine.
type Info struct {
	Name string
	// Emulated engines are slow, and no security boundary.
	Emulated bool
	// FlatMemory engines restore from one write-sealed memfd.
	FlatMemory bool
	// UsesHot engines are faster with Saved.Hot.
	UsesHot bool
	// ReturnsMemory engines give the host back what a guest frees.
	ReturnsMemory bool
	// RunsProgram engines run the guest in another program, under Spec.Jail.
	RunsProgram bool
	// MakesNamespaces engines need a process that AllowNamespaces was given.
	MakesNamespaces bool
	// NeedsScratch engines get Spec.Scratch.
	NeedsScratch bool
	// Device is the one of the host's that the engine opens, if any.
	Device string
}

// Spec describes a machine. The caller closes its files after the machine.
type Spec struct {
	VCPUs       int
	MemoryBytes int64
	Disk        Disk
	Console     io.Writer // the kernel's log
	Agent       *os.File  // a stream socket, joined to the agent's port
	Net         *os.File  // a datagram socket, one Ethernet frame a message
	Jail        Jail
	// Device is Info.Device, if the process's user couldn't open that. Engines
	// that run a program never get it.
	Device *os.File
	// Scratch is an empty file with no name, on the host's disk. Writes to it
	// leave DiskReserve bytes of that disk free.
	Scratch     *os.File
	DiskReserve int64
}

// A Disk is the guest's block device. While the host has no space, WriteAt and
// Flush wait, however long that takes. A Pause may then wait for them.
type Disk interface {
	io.ReaderAt
	io.WriterAt
	Size() int64
	// Discard says that the guest no longer needs some bytes.
	Discard(off, length int64) error
	// Flush is called for each of the guest's flush requests, and at no other time.
	Flush() error
}

// Boot is what a machine starts from.
type Boot struct {
	Kernel, Initramfs *os.File
	Args              string // added to KernelArgs
	TSCkHz            uint32 // from Probe
}

// Saved is what a machine is restored from. The engine maps Memory privately.
type Saved struct {
	Memory pages.Image
	State  []byte
	// Hot lists pages that every child is expected to write, as little-endian
	// u32 page numbers. It is only a hint.
	Hot []byte
}

// Flat returns the one file that has the memory of a FlatMemory engine.
func (s Saved) Flat(size int64) (*os.File, error) {
	if len(s.Memory.Layers) != 1 || s.Memory.Bytes() != size {
		return nil, errors.New("the saved memory is not one flat file of the machine's size")
	}
	// A program can open the file again for writing, so only a seal protects the other children.
	flat := s.Memory.Layers[0]
	if seals, err := unix.FcntlInt(flat.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_WRITE == 0 {
		return nil, errors.New("the saved memory is not sealed against writes")
	}
	return flat, nil
}

// A Machine is one virtual machine. Only Done and Err may be called
// concurrently with its other methods.
type Machine interface {
	// Calls are what it needs from now on, beyond the calls of the Go runtime
	// and those that read and write open files.
	Calls() Calls
	// Pause returns once the vCPUs and the devices have stopped.
	Pause() error
	Resume() error
	// SaveState returns all of a paused machine but its RAM and its disk.
	SaveState() ([]byte, error)
	// Dirty returns the pages of a paused machine's RAM that may differ from
	// what it started with, and a reader of that RAM.
	Dirty() ([]pages.Range, io.ReaderAt, error)
	// Fix keeps those pages as they are now, so that the machine can resume
	// before they are read. The caller must then call send, at once and once:
	// it writes them to out, which blocks, as a page stream.
	Fix(out *os.File) (send func() error, err error)
	// Done is closed when the machine has stopped for good, and Err says why.
	Done() <-chan struct{}
	Err() error
	Close() error
}
