package api

// The values of Change.Kind.
const (
	ChangeSandboxCreated    = "sandbox.created"
	ChangeSandboxSuspended  = "sandbox.suspended"
	ChangeSandboxResumed    = "sandbox.resumed"
	ChangeSandboxRolledBack = "sandbox.rolled_back"
	ChangeSandboxHeld       = "sandbox.held"
	ChangeSandboxReleased   = "sandbox.released"
	ChangeSandboxFailed     = "sandbox.failed"
	ChangeSandboxRemoved    = "sandbox.removed"
	ChangeSnapshotWriting   = "snapshot.writing"
	ChangeSnapshotReady     = "snapshot.ready"
	ChangeSnapshotFailed    = "snapshot.failed"
	ChangeSnapshotRemoved   = "snapshot.removed"
)

// The values of Sandbox.FailureCause.
const (
	CauseLost        = "lost"          // the host has restarted
	CauseMemoryLimit = "memory_limit"  // see CreateOptions.MemoryLimitMiB
	CauseOutOfMemory = "out_of_memory" // the host ran out, and its kernel chose this sandbox
	CauseGuestPanic  = "guest_panic"
	CauseStopped     = "stopped" // the guest powered off, or its process was killed
)

// CauseDiskFull is the Sandbox.HoldCause of one whose writes wait for space on the host's disk.
const CauseDiskFull = "disk_full"

// CauseTimeout is the Change.Cause of a sandbox that has timed out.
const CauseTimeout = "timeout"

// A Change is something that has happened to a sandbox or a snapshot.
type Change struct {
	Kind       string   `json:"kind" doc:"sandbox.created, .suspended, .resumed, .rolled_back, .held, .released, .failed or .removed; snapshot.writing, .ready, .failed or .removed"`
	AtUnixMS   int64    `json:"at_unix_ms"`
	ID         string   `json:"id,omitempty" doc:"The sandbox's"`
	Tag        string   `json:"tag,omitempty" doc:"The snapshot's"`
	Cause      string   `json:"cause,omitempty" doc:"timeout, or a sandbox's hold_cause or failure_cause"`
	DurationMS float64  `json:"duration_ms,omitempty" doc:"From the request to a new sandbox's readiness; or the pause of a branch"`
	Sandbox    *Sandbox `json:"sandbox,omitempty" doc:"As it then was; absent once it is removed"`
}
