package vmm

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/forkd-go/forkd/internal/runner/cgroup"
)

var errOutOfMemory = errors.New("the kernel killed the machine because the host, or the cgroup that holds all sandboxes, ran out of memory: " +
	"run fewer at once, or give each a memory_limit_mib")

// OOMScoreAdj returns the oom_score_adj of a machine's process. When memory runs
// out, the kernel then kills a throw-away machine first, a durable one next, and
// the daemon last. A score is a process's share of memory plus this, in thousandths,
// so the order gives way only to a process that holds most of the host's memory.
func OOMScoreAdj(durable bool) int {
	const highest = 1000
	if !durable {
		return highest
	}
	daemon := max(0, ownOOMScoreAdj())
	return daemon + (highest-daemon)/4
}

var ownOOMScoreAdj = sync.OnceValue(func() int {
	text, _ := os.ReadFile("/proc/self/oom_score_adj") // a host that has none acts as if it were zero
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
})

// sharedOOMKills is first called as the first process is started or adopted.
var sharedOOMKills = sync.OnceValue(cgroup.NewSharedOOMKills)

// wasKilled reports whether a signal ended the process or its engine's program.
// A forkd-vmm that ends by itself logs why.
func (at Place) wasKilled() bool {
	log, _ := at.Log() // with none, it had no last words
	return !bytes.Contains(log, []byte("forkd-vmm: ")) || bytes.Contains(log, []byte("(signal: killed)"))
}

// noteOOMKill records whether a process that has just ended unasked was an OOM
// kill, unless its own cgroup knows that.
func (at Place) noteOOMKill() {
	if _, counted := at.group().Group.OOMKills(); !counted && at.wasKilled() && sharedOOMKills().Claim() {
		_ = os.WriteFile(string(at)+oomSuffix, nil, 0o600) // without it, the cause is only vaguer
	}
}

// outOfMemory reports whether the kernel's OOM killer ended the process.
func (at Place) outOfMemory() bool {
	if kills, counted := at.group().Group.OOMKills(); counted {
		return kills > 0 && at.wasKilled()
	}
	_, err := os.Stat(string(at) + oomSuffix)
	return err == nil
}
