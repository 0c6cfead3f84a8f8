package sandbox

import (
	"errors"
	"os"
	"strings"
	"sync"

	"github.com/forkd-go/forkd/api"
)

// bootID changes when the host restarts. It is empty if the kernel doesn't say.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

var errLost = errors.New("it was lost when the host restarted: only snapshots, suspended sandboxes and workspaces' disks outlast that")

// failure explains a sandbox that is neither running nor suspended.
func (s *Sandbox) failure(r record) (cause string, err error) {
	if r.Boot != "" && r.Boot != bootID() {
		return api.CauseLost, errLost
	}
	return s.place(r).Cause(), s.place(r).Failure()
}
