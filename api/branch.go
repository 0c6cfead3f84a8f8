package api

import (
	"cmp"
	"maps"
)

// The values of BranchRequest.Mode.
const (
	// ModeLive pauses the source only to fix its state.
	ModeLive = "live"
	// ModeDiff pauses it until its changes are written, and needs no spare memory.
	ModeDiff = "diff"
	// ModeFull is ModeDiff, and stores all memory as one layer, with no parent.
	ModeFull = "full"
)

// BranchRequest snapshots a sandbox, which runs on.
type BranchRequest struct {
	Tag       string `json:"tag,omitempty" doc:"One is made up by default"`
	Replace   bool   `json:"replace,omitempty" doc:"Move the tag if it exists; needs wait"`
	Mode      string `json:"mode,omitempty" doc:"live (the default), diff or full"`
	Wait      *bool  `json:"wait,omitempty" doc:"With false, return once the source has resumed, with the status writing"`
	Sync      bool   `json:"sync,omitempty" doc:"Accepted and ignored: every branch syncs the guest's files"`
	ParentTag string `json:"parent_tag,omitempty" doc:"The parent to record; the sandbox's snapshot by default"`

	Diff        bool `json:"diff,omitempty" doc:"The same as the mode diff"`
	Live        bool `json:"live,omitempty" doc:"The same as the mode live"`
	MeasureDiff bool `json:"measure_diff,omitempty" doc:"Accepted: own_bytes is always reported"`
}

// ForkRequest forks a sandbox, which runs on. The children have its options,
// with those given here laid over them.
type ForkRequest struct {
	N *int `json:"n,omitempty" doc:"1 to 1000; 1 by default"`
	CreateOptions
}

// Inherit returns the options of a child of source: its own, laid over those.
func (o CreateOptions) Inherit(source Sandbox) CreateOptions {
	merge := func(under, over map[string]string) map[string]string {
		merged := map[string]string{}
		maps.Copy(merged, under)
		maps.Copy(merged, over)
		return merged
	}
	switch {
	case source.OnTimeout == OnTimeoutAuto && o.TTLSecs != nil:
		o.OnTimeout = cmp.Or(o.OnTimeout, OnTimeoutKill)
	case source.Workspace == "" || source.OnTimeout == OnTimeoutSuspend: // nobody chose a workspace's kill
		o.OnTimeout = cmp.Or(o.OnTimeout, source.OnTimeout)
	}
	if source.Workspace == "" { // only a workspace itself never expires
		o.TTLSecs = cmp.Or(o.TTLSecs, source.TTLSecs)
	}
	o.Cold = o.Cold || source.Cold
	o.MemoryLimitMiB, o.CPULimit = cmp.Or(o.MemoryLimitMiB, source.MemoryLimitMiB), cmp.Or(o.CPULimit, source.CPULimit)
	o.PerChildNetns = o.PerChildNetns || source.PerChildNetns
	o.Env, o.Labels = merge(source.Env, o.Env), merge(source.Labels, o.Labels)
	o.Volumes = inheritVolumes(source.Volumes, o.Volumes)
	o.Network = cmp.Or(o.Network, source.Network)
	return o
}

// RollbackRequest puts a sandbox back to a snapshot.
type RollbackRequest struct {
	Tag string `json:"tag"`
}

// Changes lists absolute paths, in order. A folder's ends with a slash.
type Changes struct {
	Added    []string `json:"added"`
	Modified []string `json:"modified" doc:"Files that were written, replaced or touched, and folders with a new mode or owner"`
	Deleted  []string `json:"deleted"`
}
