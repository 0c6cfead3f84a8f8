package api

// The values of Workspace.Status.
const (
	WorkspaceRunning   = "running"
	WorkspaceSuspended = "suspended"
	// WorkspaceStale has lost its memory and its processes. A resume boots its disk.
	WorkspaceStale = "stale"
)

// WorkspaceRequest makes a workspace.
type WorkspaceRequest struct {
	Name        string `json:"name"`
	SnapshotTag string `json:"snapshot_tag"`
	CreateOptions
}

// A Workspace is a named sandbox that never expires.
type Workspace struct {
	ID                string  `json:"id"`
	Name              string  `json:"name"`
	SourceSnapshotTag string  `json:"source_snapshot_tag"`
	CurrentStateTag   *string `json:"current_state_tag" doc:"The snapshot of its last suspend, which can be forked"`
	Status            string  `json:"status" doc:"running, suspended, or stale if its machine is lost"`
	LiveSandboxID     *string `json:"live_sandbox_id" doc:"Null unless it is running"`
	CreatedAtUnix     int64   `json:"created_at_unix"`
	LastActiveUnix    int64   `json:"last_active_unix"`
	Warning           string  `json:"warning,omitempty" doc:"That it is held, or that a resume had to start it afresh"`
}
