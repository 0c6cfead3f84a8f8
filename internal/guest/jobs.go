package guest

import (
	"slices"
	"sync"

	"github.com/forkd-go/forkd/internal/guest/proc"
	"github.com/forkd-go/forkd/internal/guest/proto"
)

// jobs tells the user's background work apart from what a snapshot's build left running.
type jobs struct {
	mu      sync.Mutex
	settled map[string][]int // the threads in each command's cgroup as the build ended
	python  *proc.Child      // the latest interpreter; may be nil
}

func (j *jobs) noteSettled(threads map[string][]int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.settled = threads
}

func (j *jobs) notePython(python *proc.Child) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.python = python
}

// among reports whether any of the threads is a job's. A server of the build's may
// start what it likes. What the interpreter has started since is the user's.
func (j *jobs) among(threads map[string][]int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	for cgroup, ids := range threads {
		settled, isBuilds := j.settled[cgroup]
		if j.python != nil && cgroup == j.python.Cgroup() {
			isNew := func(id int) bool { return id != j.python.PID && !slices.Contains(settled, id) }
			if slices.ContainsFunc(ids, isNew) {
				return true
			}
		} else if !isBuilds {
			return true
		}
	}
	return false
}

func (a *agent) findJobs(*proto.Stream, []byte) (any, error) {
	threads, err := a.procs.Threads()
	return proto.Jobs{Running: a.python.Busy() || a.jobs.among(threads)}, err
}
