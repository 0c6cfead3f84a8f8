package cgroup

import (
	"path/filepath"
	"strings"
	"sync"

	"github.com/opencontainers/cgroups"
)

// OOMKills returns how many of the group's processes the kernel has killed for
// lack of memory, whether the group or something above it ran out. It reports
// false if the group keeps no such count.
func (g *Group) OOMKills() (int64, bool) {
	if g == nil {
		return 0, false
	}
	dir, file := g.Dirs[Memory], "memory.oom_control"
	if g.Unified {
		dir, file = g.Dirs[pids], "memory.events"
	}
	if dir == "" || !exists(dir, file) {
		return 0, false
	}
	return count(dir, file, "oom_kill"), true
}

// SharedOOMKills accounts for the OOM kills among the machines that have no
// group, and so share this process's cgroup. The kernel counts those kills, and
// tells only a privileged reader whom they hit.
type SharedOOMKills struct {
	mu      sync.Mutex
	counter string // the file that claimed refers to
	claimed int64
}

// NewSharedOOMKills ignores the kills that came before it.
func NewSharedOOMKills() *SharedOOMKills {
	counter, kills := ownOOMKills()
	return &SharedOOMKills{counter: counter, claimed: kills}
}

// Claim is for a process that was killed by something unknown. It reports whether
// there was an OOM kill that no earlier call has claimed.
func (s *SharedOOMKills) Claim() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	counter, kills := ownOOMKills()
	if counter != s.counter { // this process has moved into its new leaf
		s.counter, s.claimed = counter, 0
	}
	if kills <= s.claimed {
		return false
	}
	s.claimed++
	return true
}

// ownOOMKills reads the narrowest count of OOM kills that covers this process's cgroup.
func ownOOMKills() (counter string, kills int64) {
	read := func(dir, file string) (string, int64) {
		return filepath.Join(dir, file), count(dir, file, "oom_kill")
	}
	if cgroups.IsCgroup2UnifiedMode() {
		own, _ := cgroups.ParseCgroupFile("/proc/self/cgroup") // without it, the root's count will do
		for dir := filepath.Join(mountPoint, own[""]); strings.HasPrefix(dir, mountPoint); dir = filepath.Dir(dir) {
			if exists(dir, "memory.events.local") {
				return read(dir, "memory.events.local")
			}
		}
	} else if dir, err := cgroups.GetOwnCgroupPath(Memory); err == nil {
		return read(dir, "memory.oom_control")
	}
	return read("/proc", "vmstat")
}

// killSingly has an OOM kill in this process's v2 cgroup end one process. The
// kubelet asks the kernel to end all of a container's together, which here would
// be the daemon and every sandbox. A container that isn't privileged can't undo that.
func (p *Parent) killSingly() {
	const file = "memory.oom.group"
	if dir, err := p.dir(Memory); err == nil && count(dir, file, "") == 1 {
		_ = write(dir, file, 0)
	}
}
