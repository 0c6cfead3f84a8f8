// Package wire is the protocol between the daemon and forkd-vmm. A forkd-vmm
// may outlive the release that started it, so the protocol only grows.
//
// Each connection opens with a Reply from forkd-vmm that gives its version and
// capabilities. After that it answers each Request with one Reply, and may send
// notices between those.
package wire

// Version is raised when the protocol gains something that a capability can't
// describe.
const Version = 2

// NoticeVersion is the first version in which a daemon takes notices.
const NoticeVersion = 2

// Descriptors that forkd-vmm starts with. Its standard error is the console log.
const (
	ControlFD  = 3 // its first connection
	ListenerFD = 4 // where a later daemon connects
	// A process with a user of its own has the claim on that, which it leaves
	// open, and may have its engine's device.
	ClaimFD  = 5
	DeviceFD = 6
)

// An Op names a request. forkd-vmm lists the ones it has as capabilities.
type Op string

// Each comment gives the descriptors that come with the request or the reply.
const (
	// OpBoot takes the private disk, the disk's image, the kernel and the
	// initramfs. An image is its extent map followed by its layers.
	OpBoot Op = "boot"
	// OpRestore takes the private disk, the disk's image, the machine state,
	// the hot pages and the memory's image. It and OpBoot reply as OpAttach does.
	OpRestore Op = "restore"
	// OpPrepare takes none. It may come before OpRestore, with the same engine
	// and size, and does what of that it can.
	OpPrepare Op = "prepare"
	// OpAttach returns the host's ends of the agent's port and of the network.
	OpAttach Op = "attach"
	OpPause  Op = "pause"
	OpResume Op = "resume"
	// OpSave takes a socket, and writes to it a SavedHeader, the machine's
	// state, and its dirty memory and dirty disk as page streams. A machine
	// that is running is paused only to fix these, and has resumed by the
	// first byte.
	OpSave Op = "save"
	// OpReadOnly takes none, and replies with Blocks.
	OpReadOnly Op = "read_only"
	// OpQuit has no reply.
	OpQuit Op = "quit"
)

// A Request is a message from the daemon.
type Request struct {
	Op      Op
	Version int
	Machine
	Save
}

// Save holds the settings of OpSave. If Since was the Name of the last one,
// the disk's stream has only the pages written after that.
type Save struct{ Name, Since string }

// SavedHeader is the size of two little-endian u64: how many nanoseconds
// OpSave paused the machine for, and the bytes of its state.
const SavedHeader = 16

// Machine holds the settings of OpBoot and OpRestore.
type Machine struct {
	Engine      string
	VCPUs       int
	MemoryBytes int
	DiskLayers  int
	KernelArgs  string
	TSCkHz      int
	// Outlive keeps the machine running when the connection closes.
	Outlive bool
	// HasDevice says that the process was started with DeviceFD.
	HasDevice bool
	// OwnNetns says that the process was started in a new network namespace.
	OwnNetns bool
	// HasScratch says that the request has one more file, at its end.
	HasScratch bool
	// DurableDisk says that the private disk is to outlast the process, and may
	// hold the writes of an earlier one.
	DurableDisk bool
	// DiskReserve is how many bytes of the host's disk the process leaves free.
	DiskReserve int
	// OOMScoreAdj, unless it is zero, becomes the process's oom_score_adj.
	OOMScoreAdj int
}

// A Reply is a message from forkd-vmm.
type Reply struct {
	Error string
	// NoSpace says that the cause of Error is a full disk on the host.
	NoSpace bool
	// Notice marks a message that answers no request. It is sent when Held changes.
	Notice bool
	// Held says that the guest's writes are waiting for space on the host's disk.
	// It is current in every message but the greeting.
	Held bool

	Version      int
	Capabilities []Op
	PID          int
	Blocks       []int // as engine.Watcher gives them
	Confinement
}

// Confinement comes with every reply once a machine has started.
type Confinement struct {
	Layers []string // of the jail
	Netns  string   // set for OwnNetns
}
