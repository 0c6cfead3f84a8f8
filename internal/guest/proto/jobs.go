package proto

// OpJobs takes nothing, and replies with Jobs.
const OpJobs Op = "jobs"

// Jobs says whether the guest is running anything that it wasn't when it was last settled.
type Jobs struct {
	Running bool `json:"running,omitempty"`
}
