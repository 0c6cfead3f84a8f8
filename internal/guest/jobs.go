package guest

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// jobs tells the user's background work apart from what the warming of the guest left running.
type jobs struct {
	mu        sync.Mutex
	baseline  []int // the tasks that were running once the guest was warm
	pythonPID int   // of the latest interpreter, or zero
}

func (j *jobs) notePython(pid int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.pythonPID = pid
}

// tasksLocked returns the ids of the user's processes. The interpreter is always
// there, so its other threads stand in its place.
func (j *jobs) tasksLocked(processes []int) []int {
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", j.pythonPID)) // it may have ended
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			processes = append(processes, id)
		}
	}
	return slices.DeleteFunc(processes, func(id int) bool { return id == j.pythonPID })
}

func (a *agent) findJobs(_ *proto.Stream, query proto.JobQuery) (any, error) {
	j := &a.jobs
	j.mu.Lock()
	defer j.mu.Unlock()
	tasks := j.tasksLocked(a.procs.UserPIDs())
	if query.SetBaseline {
		j.baseline = tasks
	}
	isNew := func(id int) bool { return !slices.Contains(j.baseline, id) }
	return proto.Jobs{Running: a.python.Busy() || slices.ContainsFunc(tasks, isNew)}, nil
}
