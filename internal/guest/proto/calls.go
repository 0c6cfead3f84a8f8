package proto

// Version is raised when the protocol gains something that a capability can't
// describe.
const Version = 1

// Paths in the guest that the host knows.
const (
	// RuntimeDir holds the agent's own files, outside the image's disk.
	RuntimeDir = "/dev/.forkd"
	// SelfTestProgram checks that every vCPU keeps its vector registers and
	// its timer. It takes their number, prints a line once it holds them, checks
	// them after a line of input, and exits with 0 if all is well.
	SelfTestProgram = RuntimeDir + "/selftest"
)

// AgentArgs are kernel arguments that the kernel hands to the agent. A signal
// that preempts a goroutine has a child touch pages for nothing.
const AgentArgs = "GODEBUG=asyncpreemptoff=1"

// NoRootDisk is the kernel argument that gives the guest an empty root in RAM.
const NoRootDisk = "forkd_root=none"

// An Op names an operation. An agent lists the ones it has as capabilities.
type Op string

// Each comment gives the request, any further messages, and the reply.
const (
	OpHello     Op = "hello"     // Hello; HelloReply
	OpPing      Op = "ping"      // nothing; Pong
	OpConfigure Op = "configure" // Config; nothing
	OpSettle    Op = "settle"    // nothing; nothing. Does ahead what each child would
	OpFreeze    Op = "freeze"    // Freeze; Frozen. The next hello thaws

	OpRun       Op = "run"       // Command, its input as data; head Process, output; Exit
	OpStart     Op = "start"     // Command; Process
	OpAttach    Op = "attach"    // Attach; head Process, output; Exit
	OpStdin     Op = "stdin"     // Stdin, data; nothing
	OpSignal    Op = "signal"    // Signal; nothing
	OpResize    Op = "resize"    // Resize; nothing
	OpProcesses Op = "processes" // nothing; []Process
	OpJobs      Op = "jobs"      // JobQuery; Jobs

	OpEval      Op = "eval"      // Eval; output, displays; EvalResult
	OpInterrupt Op = "interrupt" // nothing; nothing

	OpReadFile  Op = "read_file"  // File; head FileInfo, data; nothing
	OpWriteFile Op = "write_file" // File, data; FileInfo
	OpReadTree  Op = "read_tree"  // File; head FileInfo, a tar as data; nothing
	OpWriteTree Op = "write_tree" // File, a tar as data; nothing
	OpWalk      Op = "walk"       // File; each Entry at and under it, as data; nothing
	OpReadFiles Op = "read_files" // File, names in it as data, each ended by a NUL; a tar as data; nothing
	OpStat      Op = "stat"       // File; FileInfo
	OpList      Op = "list"       // File; a head []FileInfo for each batch; nothing
	OpMkdir     Op = "mkdir"      // File; FileInfo
	OpMove      Op = "move"       // File with To; FileInfo
	OpRemove    Op = "remove"     // File; nothing
)

// Hello opens an epoch.
type Hello struct {
	Version      int       `json:"version"`
	Capabilities []string  `json:"capabilities,omitempty"`
	TimeNS       int64     `json:"time_ns"`
	Identity     *Identity `json:"identity,omitempty"`
	// Seed is for the kernel's random generator. It is set for a guest that is being resumed.
	Seed []byte `json:"seed,omitempty"`
}

// MaxIdentityEnv bounds the bytes of Identity.Env.
const MaxIdentityEnv = 128 << 10

// Identity is what sets a sandbox apart from its snapshot's other children.
type Identity struct {
	ID   string   `json:"id"`
	Seed []byte   `json:"seed"`          // for the kernel's random generator
	Env  []string `json:"env,omitempty"` // K=V, over that of Config
	// Rehearsal is for a guest that was not forked: the user's hooks don't run.
	Rehearsal bool `json:"rehearsal,omitempty"`
}

// HelloReply says what the agent can do.
type HelloReply struct {
	Version      int      `json:"version"`
	Capabilities []string `json:"capabilities"`
	TimeNS       int64    `json:"time_ns"` // the guest's clock as it answered
}

// Pong answers a ping.
type Pong struct {
	PID int `json:"pid"`
}

// Config sets the defaults of commands. A later Config replaces it.
type Config struct {
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	WorkDir string   `json:"work_dir,omitempty"`
	// Address, in CIDR form, and Gateway set up the network device. The
	// gateway is the name server too.
	Address string `json:"address,omitempty"`
	Gateway string `json:"gateway,omitempty"`
	// Warm starts the interpreter afresh, if the image has one, and imports
	// Preload, whose entries are "module" or "module as name".
	Warm    bool     `json:"warm,omitempty"`
	Preload []string `json:"preload,omitempty"`
	// Reuse keeps an interpreter that is running, and its globals, unless its
	// files have changed since the guest last got an Identity.
	Reuse bool `json:"reuse,omitempty"`
}

// Freeze stops the workload for a snapshot.
type Freeze struct {
	Sync      bool  `json:"sync,omitempty"` // write dirty files to the disk too
	TimeoutMS int64 `json:"timeout_ms"`
}

// Frozen answers Freeze.
type Frozen struct {
	Warning string `json:"warning,omitempty"` // set if some process would not stop
}

// Command describes a process to start. Empty fields take Config's values.
type Command struct {
	Args      []string `json:"args"`
	Env       []string `json:"env,omitempty"`
	Cwd       string   `json:"cwd,omitempty"`
	User      string   `json:"user,omitempty"`
	TimeoutMS int64    `json:"timeout_ms,omitempty"` // zero means none
	Terminal  *Size    `json:"terminal,omitempty"`
	// Stdin gives the process a pipe to read. Otherwise it reads nothing.
	Stdin bool `json:"stdin,omitempty"`
	// Detach lets a process of OpRun outlive a call that the host closes.
	Detach bool `json:"detach,omitempty"`
}

// Size is a terminal's size.
type Size struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Process describes a process that the agent started.
type Process struct {
	PID       int      `json:"pid"`
	Args      []string `json:"args"`
	Terminal  bool     `json:"terminal,omitempty"`
	StartedNS int64    `json:"started_ns"`
	Exit      *Exit    `json:"exit,omitempty"`
	// Offset, in the head of a call, counts the output before its first byte.
	Offset int64 `json:"offset,omitempty"`
}

// JobQuery asks about the guest's background jobs.
type JobQuery struct {
	// SetBaseline says that nothing which is running now is a job.
	SetBaseline bool `json:"set_baseline,omitempty"`
}

// Jobs says whether the guest is running anything that it wasn't at the last baseline.
type Jobs struct {
	Running bool `json:"running,omitempty"`
}

// Exit is how a process ended.
type Exit struct {
	Code     int  `json:"code"` // 128 plus the signal's number if one ended it
	TimedOut bool `json:"timed_out,omitempty"`
}

// Attach asks for a process's output from Offset, or from the oldest byte kept.
type Attach struct {
	PID    int   `json:"pid"`
	Offset int64 `json:"offset,omitempty"`
}

// Stdin feeds a process.
type Stdin struct {
	PID   int  `json:"pid"`
	Close bool `json:"close,omitempty"` // end its input after the data
}

// Signal is sent to a process's group. SIGKILL reaches all its descendants.
type Signal struct {
	PID    int `json:"pid"`
	Signal int `json:"signal"`
}

// Resize changes a process's terminal.
type Resize struct {
	PID  int  `json:"pid"`
	Size Size `json:"size"`
}

// Eval runs code in the warm interpreter.
type Eval struct {
	Code      string `json:"code"`
	TimeoutMS int64  `json:"timeout_ms,omitempty"` // zero means none
	Displays  bool   `json:"displays,omitempty"`   // send charts and rich results
}

// EvalResult is how an Eval ended.
type EvalResult struct {
	Result    *string `json:"result,omitempty"` // the last expression's repr, unless it is None
	Error     string  `json:"error,omitempty"`
	ExitCode  int     `json:"exit_code,omitempty"`
	TimedOut  bool    `json:"timed_out,omitempty"`
	Truncated bool    `json:"truncated,omitempty"`
}

// Display is a chart or another rich result.
type Display struct {
	MIME string `json:"mime"`
	Data []byte `json:"data"`
}

// File names a path, which is relative to Config's WorkDir.
type File struct {
	Path      string  `json:"path"`
	To        string  `json:"to,omitempty"`
	Mode      *uint32 `json:"mode,omitempty"` // Unix permission bits of what is made
	User      string  `json:"user,omitempty"` // who owns what is made
	Recursive bool    `json:"recursive,omitempty"`
	Follow    bool    `json:"follow,omitempty"` // OpStat describes what a link points to
}

// FileInfo describes a file, without following a last symbolic link.
type FileInfo struct {
	Path   string `json:"path"`
	Type   string `json:"type"` // file, dir, symlink or other
	Size   int64  `json:"size"`
	Mode   uint32 `json:"mode"`
	UID    uint32 `json:"uid"`
	GID    uint32 `json:"gid"`
	TimeNS int64  `json:"time_ns"`
	Target string `json:"target,omitempty"`
}
