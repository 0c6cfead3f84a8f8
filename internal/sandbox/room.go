package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/gauge"
	"github.com/forkd-go/forkd/internal/store"
)

// Limits bound a daemon's work. Zero means no bound.
type Limits struct {
	// What each tenant may have in progress.
	MaxBranches, MaxBuilds int
	// Below these, nothing is begun that would take more.
	MinFreeMemoryMiB, MinFreeDiskMiB int
}

// diskReserve returns how many bytes of the home's disk no guest may take, so that
// the daemon can still write its records.
func (l Limits) diskReserve() int64 {
	const mostMiB = 32
	return int64(min(l.MinFreeDiskMiB, mostMiB)) << 20
}

// A use is one tenant's count of one thing.
type use struct{ tenant, what string }

// What is counted.
const (
	sandboxesUsed = "sandboxes" // those being created too, and builds' machines
	bytesDue      = "bytes"     // of snapshots that are arriving
	branchesBusy  = "branches and forks of running sandboxes"
	buildsBusy    = "builds, compactions, unpacks and pulls"
)

func (m *Manager) addLocked(u use, n int) {
	if m.used[u] += n; m.used[u] == 0 {
		delete(m.used, u)
	}
}

// reserve makes room for n sandboxes, until admit.
func (m *Manager) reserve(tenant string, n int) error {
	if err := cmp.Or(m.checkMemory(), m.checkDisk()); err != nil {
		return err
	}
	t := m.tenant(tenant)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := CheckQuota(t, m.used[use{tenant, sandboxesUsed}], n); err != nil {
		return err
	}
	if used := len(m.sandboxes) + m.reserved; used+n > m.config.MaxSandboxes {
		return api.Errorf(api.CodeCapacity, "%d of %d sandboxes exist, so %d more don't fit: remove some, or raise --max-sandboxes", used, m.config.MaxSandboxes, n)
	}
	m.reserved += n
	m.addLocked(use{tenant, sandboxesUsed}, n)
	return nil
}

// occupy counts a branch or a build until done.
func (m *Manager) occupy(tenant, what string) (done func(), err error) {
	limit, flag := m.config.MaxBranches, "--max-branches"
	if what == buildsBusy {
		limit, flag = m.config.MaxBuilds, "--max-builds"
	}
	if err := m.checkDisk(); err != nil {
		return nil, err
	}
	return m.count(use{tenant, what}, 1, func(busy int) error {
		if limit > 0 && busy >= limit {
			return api.Errorf(api.CodeCapacity, "%d %s are in progress, which is the limit: try again soon, or raise %s", busy, what, flag)
		}
		return nil
	})
}

// count adds n until done, unless check refuses the count so far.
func (m *Manager) count(u use, n int, check func(int) error) (done func(), err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := check(m.used[u]); err != nil {
		return nil, err
	}
	m.addLocked(u, n)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.addLocked(u, -n)
	}, nil
}

// roomFor is occupy for work that ends in a tag. The key's name may be unknown.
func (m *Manager) roomFor(ctx context.Context, k store.Key, what string) (done func(), err error) {
	counted, err := m.countSnapshot(ctx, k)
	if err != nil {
		return nil, err
	}
	occupied, err := m.occupy(k.Tenant, what)
	if err != nil {
		counted()
		return nil, err
	}
	return func() { occupied(); counted() }, nil
}

// memory measures what machines can have, and says what bounds that. Above
// enough bytes, it may ignore a cgroup's limit.
func (m *Manager) memory(enough int64) (space gauge.Space, bound string, err error) {
	space, err = gauge.Memory()
	bound = "the host"
	for _, room := range m.engines.base.Cgroups.Rooms(enough) {
		if space.Total = min(space.Total, room.Limit); room.Available < space.Available {
			space.Available, bound = room.Available, fmt.Sprintf("the cgroup %s, whose limit is %d MiB,", room.Dir, room.Limit>>20)
		}
	}
	return space, bound, err
}

func (m *Manager) checkMemory() error { return m.checkMemoryFor(0) }

// checkMemoryFor leaves room for a new guest to grow into its RAM, above the floor.
// Few guests write all of theirs, so a large one counts as an eighth of what there is.
func (m *Manager) checkMemoryFor(guestBytes int64) error {
	floor := int64(m.config.MinFreeMemoryMiB) << 20
	if floor == 0 {
		return nil
	}
	memory, bound, err := m.memory(floor + guestBytes)
	if need := floor + min(guestBytes, memory.Total/8); err == nil && memory.Available < need {
		return api.Errorf(api.CodeCapacity, "%s has %d MiB of memory available, and starts no machine below %d MiB: remove or suspend sandboxes, or lower --min-free-memory-mib",
			bound, memory.Available>>20, need>>20)
	}
	return err
}

func (m *Manager) checkDisk() error { return m.checkDiskFor(0) }

func (m *Manager) checkDiskFor(bytes int64) error {
	floor := m.config.MinFreeDiskMiB
	if floor == 0 {
		return nil
	}
	disk, err := gauge.Disk(string(m.config.Home))
	if err == nil && disk.Total > 0 && (disk.Available-bytes)>>20 < int64(floor) {
		return api.Errorf(api.CodeNoSpace, "the disk of FORKD_HOME would have %d MiB available, and keeps %d MiB free: remove snapshots or sandboxes, or lower --min-free-disk-mib", (disk.Available-bytes)>>20, floor)
	}
	return err
}

// Host says what there is room for.
func (m *Manager) Host() (api.Host, error) {
	memory, _, errMemory := m.memory(math.MaxInt64)
	disk, errDisk := gauge.Disk(string(m.config.Home))
	return api.Host{
		Sandboxes: len(m.all()), MaxSandboxes: m.config.MaxSandboxes, Pooled: m.pools.size(func(store.Key) bool { return true }), Spares: m.engines.base.Spares.Count(),
		MemoryTotalBytes: memory.Total, MemoryAvailableBytes: memory.Available, DiskTotalBytes: disk.Total, DiskAvailableBytes: disk.Available,
	}, cmp.Or(errMemory, errDisk)
}
