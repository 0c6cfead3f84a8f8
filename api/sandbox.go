package api

// MaxForks is how many sandboxes one request can create.
const MaxForks = 1000

// IDLength is the length of a sandbox's id.
const IDLength = 24

// The values of Sandbox.State.
const (
	StateRunning   = "running"
	StateSuspended = "suspended"
	StateFailed    = "failed"
)

// The values of CreateOptions.OnTimeout.
const (
	OnTimeoutKill    = "kill"
	OnTimeoutSuspend = "suspend"
	// OnTimeoutAuto kills an idle sandbox, and suspends one that has a background
	// job. It is the default unless a time to live is given. A deadline still kills.
	OnTimeoutAuto = "auto"
)

// CreateOptions are the settings of a sandbox.
type CreateOptions struct {
	TTLSecs        *int64            `json:"ttl_secs,omitempty" doc:"The sandbox times out when it has had no call for this long; 3600 by default, and 0 for never"`
	DeadlineUnix   int64             `json:"deadline_unix,omitempty" doc:"It also times out at this time, even during a call. Forks don't inherit it, and a resume drops one that has passed"`
	OnTimeout      string            `json:"on_timeout,omitempty" doc:"kill; suspend until its next call; or auto, which suspends only a sandbox that has a background job at the end of its time to live. The default is auto, or kill if ttl_secs is given"`
	Env            map[string]string `json:"env,omitempty" doc:"For every command and the interpreter"`
	Labels         map[string]string `json:"labels,omitempty"`
	Volumes        []Volume          `json:"volumes,omitempty" doc:"Host folders to share; a remote caller's must be under an --allow-path"`
	Network        *Network          `json:"network,omitempty" doc:"Where the guest may connect to; public addresses by default"`
	Cold           bool              `json:"cold,omitempty" doc:"Boot the snapshot's disk instead of restoring its memory"`
	LiveFork       bool              `json:"live_fork,omitempty" doc:"Accepted, and changes nothing"`
	Prewarm        bool              `json:"prewarm,omitempty" doc:"A hint"`
	Hugepages      bool              `json:"hugepages,omitempty" doc:"A hint"`
	PerChildNetns  bool              `json:"per_child_netns,omitempty" doc:"Put its process in an empty network namespace"`
	MemoryLimitMiB int               `json:"memory_limit_mib,omitempty" doc:"Kill it if it takes more of the host's memory, beyond what it shares with its snapshot"`
	CPULimit       float64           `json:"cpu_limit,omitempty" doc:"How many CPUs of the host's time it may use, from 0.01"`
}

// CreateRequest forks sandboxes from a snapshot.
type CreateRequest struct {
	SnapshotTag string `json:"snapshot_tag"`
	N           *int   `json:"n,omitempty" doc:"1 to 1000; 1 by default"`
	CreateOptions
}

// A Sandbox is a forked machine.
type Sandbox struct {
	ID            string  `json:"id"`
	SnapshotTag   string  `json:"snapshot_tag"`
	ForkedFrom    string  `json:"forked_from,omitempty" doc:"The running sandbox that it was forked from"`
	Workspace     string  `json:"workspace,omitempty" doc:"The workspace that it belongs to"`
	CreatedAtUnix int64   `json:"created_at_unix"`
	ExpiresAtUnix int64   `json:"expires_at_unix,omitempty" doc:"When it times out, or is removed after an auto timeout, unless a call comes first; absent if no timer runs"`
	PID           int     `json:"pid" doc:"Its forkd-vmm, or 0 once that has ended"`
	Netns         *string `json:"netns" doc:"With per_child_netns, what the link /proc/PID/ns/net says"`
	GuestAddr     string  `json:"guest_addr" doc:"Its address on its own private network"`
	Engine        string  `json:"engine"`
	State         string  `json:"state" doc:"running, suspended or failed"`
	Failure       string  `json:"failure,omitempty" doc:"Why it failed"`
	FailureCause  string  `json:"failure_cause,omitempty" doc:"lost (the host has restarted), memory_limit, out_of_memory, guest_panic or stopped"`
	Hold          string  `json:"hold,omitempty" doc:"Why it is held, if it is. It is still running, and goes on by itself once the cause has gone"`
	HoldCause     string  `json:"hold_cause,omitempty" doc:"disk_full"`
	Warning       string  `json:"warning,omitempty" doc:"Hints that were not followed, what its fork warned of, or that its workspace was booted from its disk"`
	CreateOptions

	CreatedAtUnixMS int64 `json:"created_at_unix_ms"`

	Node string `json:"node,omitempty" doc:"The name of the daemon that has it"`

	Jail []string `json:"jail,omitempty" doc:"The layers that confine its process while it runs"`

	MemSizeMiB         int   `json:"mem_size_mib,omitempty" doc:"Its guest's RAM, while it runs"`
	MemoryPrivateBytes int64 `json:"memory_private_bytes,omitempty" doc:"The host's memory that is its alone. Only GET measures it"`
	MemorySharedBytes  int64 `json:"memory_shared_bytes,omitempty" doc:"What it has touched of its snapshot and of programs, which others share"`
}

// Pong answers a ping.
type Pong struct {
	Pong bool `json:"pong"`
	PID  int  `json:"pid" doc:"The agent's, in the guest"`
}
