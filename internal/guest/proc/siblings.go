package proc

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// A sibling is a top-level cgroup that the guest's own programs made, as Docker
// does for its containers. Its processes have left the workload's cgroup, and
// must be just as still in a child until that child is fresh.
type sibling struct {
	dir       string
	wasFrozen bool // its owner froze it, so it is not ours to thaw
}

// freezeSiblings starts to freeze them, and returns those that accepted.
func freezeSiblings() []sibling {
	var siblings []sibling
	for _, dir := range childCgroups(cgroupRoot) {
		if dir == workloadDir {
			continue
		}
		state, err := os.ReadFile(dir + "/cgroup.freeze")
		if err != nil || holdsAgent(dir) {
			continue
		}
		if os.WriteFile(dir+"/cgroup.freeze", []byte("1"), 0) == nil {
			siblings = append(siblings, sibling{dir, strings.HasPrefix(string(state), "1")})
		}
	}
	return siblings
}

// holdsAgent reports whether the agent has been moved into a top-level cgroup.
// Scripts that start Docker in a container do that to every process at the root.
func holdsAgent(dir string) bool {
	own, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(own)) {
		if path, ok := strings.CutPrefix(strings.TrimSuffix(line, "\n"), "0::"); ok {
			return strings.HasPrefix(cgroupRoot+path+"/", dir+"/")
		}
	}
	return true // nothing could thaw an agent that froze itself
}

func thawSiblings(siblings []sibling) {
	for _, s := range siblings {
		if !s.wasFrozen {
			_ = os.WriteFile(s.dir+"/cgroup.freeze", []byte("0"), 0) // it may have been removed
		}
	}
}

func childCgroups(dir string) []string {
	var children []string
	entries, _ := os.ReadDir(dir) // it may have been removed
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, dir+"/"+entry.Name())
		}
	}
	return children
}

// appendPIDs adds the processes in a cgroup and in all those below it.
func appendPIDs(pids []int, dir string) []int {
	procs, _ := os.ReadFile(dir + "/cgroup.procs") // a threaded cgroup leaves its processes to its parent
	for field := range strings.FieldsSeq(string(procs)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	for _, child := range childCgroups(dir) {
		pids = appendPIDs(pids, child)
	}
	return pids
}

// UserPIDs lists the processes of the workload and of its siblings. That is all
// but the agent, the kernel's threads and any that have moved to the root cgroup.
func (t *Table) UserPIDs() []int {
	var pids []int
	for _, dir := range childCgroups(cgroupRoot) {
		pids = appendPIDs(pids, dir)
	}
	return slices.DeleteFunc(pids, func(pid int) bool { return pid == os.Getpid() })
}
