package guest

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/code"
	"github.com/forkd-go/forkd/internal/guest/proto"
)

// quieten turns off the kernel's housekeeping, each turn of which has a child
// copy pages. The host schedules the disk. A kernel may lack any of these.
func quieten() {
	for path, value := range map[string]string{
		"/proc/sys/vm/compaction_proactiveness": "0",
		"/proc/sys/vm/stat_interval":            "600",
		"/sys/block/vda/queue/scheduler":        "none",
		"/sys/block/vda/queue/wbt_lat_usec":     "0",
		"/sys/block/vda/queue/add_random":       "0",
	} {
		_ = os.WriteFile(path, []byte(value), 0)
	}
	// The runtime's monitor, its second thread, naps for 20 µs at a time while
	// anything runs, and each nap is two exits from the guest. It never forks,
	// so no command inherits its slack.
	threads, _ := os.ReadDir("/proc/self/task")
	monitor := math.MaxInt
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil && id != os.Getpid() {
			monitor = min(monitor, id)
		}
	}
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/timerslack_ns", monitor), []byte("20000000"), 0)
}

// settle does once, in the parent, work that every child would otherwise do.
func (a *agent) settle(*proto.Stream, []byte) (any, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, err
	}
	unix.Sync()
	// Moving the code again would add all of it to each link of a chain. And it
	// costs about 6 MiB for good, which a small guest would miss.
	const roomy = 256 << 20
	free := int64(system.Freeram) * int64(system.Unit)
	code.Load(free/4, !a.gathered.Swap(true) && int64(system.Totalram)*int64(system.Unit) >= roomy)
	runtime.GC()
	return nil, nil
}
