// Package sandbox builds snapshots and runs the sandboxes that are forked from
// them. Every way into the daemon ends here.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/runner/cgroup"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/tenant"
	"github.com/forkd-go/forkd/internal/volume"
)

// Config is fixed for a Manager's life.
type Config struct {
	Home     home.Home
	CacheDir string
	// NodeName is what a cluster calls this daemon.
	NodeName string
	// Programs is the folder that holds forkd-vmm and forkd-guest.
	Programs string
	// Engine is an engine's name, or Auto.
	Engine string
	// NoEmulation keeps Auto from choosing an emulated engine.
	NoEmulation  bool
	MaxSandboxes int
	Limits
	Timeouts
	// Spares is how many processes wait for a fork.
	Spares int
	// Ephemeral makes sandboxes end with this process.
	Ephemeral bool
	// DNS lists name servers to ask in place of the host's.
	DNS []string
	// Registries carries all requests to OCI registries. It may be nil.
	Registries *image.Transport
	// PrivateRanges are public addresses that guests' policies treat as private.
	PrivateRanges []netip.Prefix
	// APIPorts are closed to guests.
	APIPorts []uint16
	// CgroupParent, if set, is the cgroup beneath which every machine gets one.
	CgroupParent string
	// These may be nil. Observe is told of every change, and must be quick.
	Tenants func() tenant.Table
	Observe func(tenant string, c api.Change)
	Metrics prometheus.Registerer
	Probes
}

// Probes let a benchmark change what it measures. Each may be nil.
type Probes struct {
	BeforeWrite func(bytes int) // the store's
	SkipSpares  func() bool
}

// A Manager is the one owner of a home's snapshots and sandboxes.
type Manager struct {
	config     Config
	store      *store.Store
	network    *network.Host
	programs   *programs
	engines    *chooser
	writing    writing
	workspaces *Workspaces
	pools      *Pools
	watchers   watchers
	metrics    metrics
	node       node
	grace      volume.Grace
	// starting has a slot for each machine that may be starting at once. More
	// than the CPUs can serve would only make every one of them late.
	starting    chan struct{}
	startingFor sync.Map       // each tenant's share of those, as such a channel
	tasks       sync.WaitGroup // work that no request waits for

	mu        sync.Mutex // take before any Sandbox.mu; never hold across a start
	sandboxes map[string]*Sandbox
	reserved  int // sandboxes that are being created
	used      map[use]int

	counting sync.Mutex        // take before mu
	due      map[store.Key]int // work in progress that ends in a tag
}

// Open adopts the sandboxes that an earlier daemon left in the home.
func Open(ctx context.Context, config Config) (_ *Manager, err error) {
	m := &Manager{config: config, sandboxes: map[string]*Sandbox{}, starting: make(chan struct{}, max(2, runtime.NumCPU()))}
	m.due = map[store.Key]int{}
	m.pools = &Pools{manager: m, all: map[store.Key]*pool{}}
	m.workspaces = &Workspaces{manager: m}
	m.used, m.watchers.all = map[use]int{}, map[chan *api.Change]string{}
	if m.network, err = network.NewHost(config.DNS); err != nil {
		return nil, err
	}
	for _, port := range config.APIPorts {
		m.network.Shield(port)
	}
	if m.store, err = store.Open(config.Home.StoreDir()); err != nil {
		return nil, err
	}
	m.store.BeforeWrite = config.BeforeWrite
	m.store.Reserve = 2 * config.diskReserve() // so that a snapshot fails before any guest is held for it
	m.register(config.Metrics)
	m.openNode()
	node, err := config.Home.Node()
	if err = errors.Join(err, durable.MkdirAll(config.Home.RunDir()), m.writing.open(config.Home.BranchDir(), m.store)); err != nil {
		return nil, err
	}
	cgroups, err := cgroup.NewParent(config.CgroupParent)
	if err != nil {
		return nil, api.Errorf(api.CodeHostSetup, "--cgroup-parent %s: %w", config.CgroupParent, err)
	}
	spares, err := machine.NewSpares(config.Home.SpareDir(), config.Spares)
	if err != nil {
		return nil, err
	}
	if m.programs, err = openPrograms(config.Programs); err != nil {
		return nil, err
	}
	host := machine.Host{Store: m.store, VMM: m.programs.vmm.path, RunDir: config.Home.RunDir(), Node: node, Cgroups: cgroups, Spares: spares, SkipSpares: config.SkipSpares, Grace: &m.grace}
	host.DiskReserve = config.diskReserve()
	if m.engines, err = newChooser(config, host, m.programs); err == nil {
		err = m.adopt(ctx)
	}
	if err != nil {
		m.programs.close()
		return nil, err
	}
	m.workspaces.removeOrphans()
	m.store.Collect()
	for _, s := range m.all() { // only now, as an expiry would collect blobs that nothing held yet
		s.renew(0)
		s.reopenForwards()
	}
	if err := m.pools.load(); err != nil {
		m.Close()
		return nil, err
	}
	m.wakeHibernated(ctx)
	return m, nil
}

// Close finishes the branches that are being written, and lets go of the
// sandboxes. They run on unless they are ephemeral. No other call may be in progress.
func (m *Manager) Close() {
	m.node.close()
	m.pools.close()
	m.mu.Lock()
	all := m.sandboxes
	m.sandboxes = nil
	m.mu.Unlock()
	var released sync.WaitGroup
	for _, s := range all {
		released.Go(s.release)
	}
	released.Wait()
	m.tasks.Wait()
	m.engines.base.Spares.Close()
	m.store.Close()
	m.programs.close()
}

// background runs work that no request waits for, unless the manager is closed.
func (m *Manager) background(work func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sandboxes != nil {
		m.tasks.Go(work)
	}
}

// Get returns one of a tenant's sandboxes.
func (m *Manager) Get(tenant, id string) (*Sandbox, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.getLocked(tenant, id)
}

func (m *Manager) getLocked(tenant, id string) (*Sandbox, error) {
	if s := m.sandboxes[id]; s != nil && s.tenant == tenant {
		return s, nil
	}
	return nil, NoSandbox(id)
}

// NoSandbox is the error for an id that names nothing.
func NoSandbox(id string) error {
	return api.Errorf(api.CodeNotFound, "there is no sandbox %.80q: it may have expired; forkd ls lists them", id)
}

func (m *Manager) all() []*Sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// owned returns a tenant's sandboxes, oldest first.
func (m *Manager) owned(tenant string) []*Sandbox {
	mine := slices.DeleteFunc(m.all(), func(s *Sandbox) bool { return s.tenant != tenant })
	slices.SortFunc(mine, func(a, b *Sandbox) int { return cmp.Or(cmp.Compare(a.createdNS, b.createdNS), cmp.Compare(a.id, b.id)) })
	return mine
}

// List describes a tenant's sandboxes, oldest first.
func (m *Manager) List(tenant string) []api.Sandbox {
	list := []api.Sandbox{}
	for _, s := range m.owned(tenant) {
		list = append(list, s.Measure())
	}
	return list
}
