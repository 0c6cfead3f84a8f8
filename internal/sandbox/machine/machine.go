// Package machine joins a snapshot's files, a forkd-vmm process and the agent
// in its guest. It boots, restores and captures one machine at a time.
package machine

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/runner/cgroup"
	"github.com/forkd-go/forkd/internal/runner/vmm"
	"github.com/forkd-go/forkd/internal/runner/wire"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/volume"
)

// A Host starts machines on one engine.
type Host struct {
	Store    *store.Store
	Engine   engine.Info
	Platform engine.Platform
	VMM      func() string // the path of forkd-vmm
	RunDir   string        // gets a folder for each machine
	Node     string        // ends each machine's id
	// DiskReserve is how many bytes of RunDir's filesystem machines leave free.
	DiskReserve int64

	Cgroups *cgroup.Parent // may be nil if no machine has limits
	Spares  *Spares        // may be nil
	Grace   *volume.Grace  // may be nil
	// SkipSpares, if set, says that a fork is to take none.
	SkipSpares func() bool
}

// Options are the choices for one machine.
type Options struct {
	// ID is empty for a new one. Generation counts its earlier machines.
	ID         string
	Generation int
	Waking     Waking
	Env        []string
	Volumes    []api.Volume
	KernelArgs string
	// Replaces, if set, is ended once this machine has started. Locks on volumes
	// that conflict with its own are reclaimed only then.
	Replaces *Machine
	// Outlive keeps the machine running when this process ends.
	Outlive bool
	// Durable keeps the machine's disk, with all that its guest has synced, however
	// the machine ends. DiskOf may name an ended one whose disk a boot takes over.
	Durable bool
	DiskOf  vmm.Place
	// Gate is nil for a machine with no network.
	Gate   *network.Gate
	Limits cgroup.Limits
	Netns  bool // gives its process a network namespace
}

// Waking says how a restored guest goes on.
type Waking int

// The ways to wake.
const (
	AsChild Waking = iota // with a new identity and Env
	AsItWas               // with its clock set, and a new random state
	Frozen                // not at all: its agent answers, and its workload never runs
)

// A Machine is a guest whose agent has answered.
type Machine struct {
	ID    string
	Agent *proto.Client
	Gate  *network.Gate
	link  *network.Link
	*vmm.Process
	// Warning is what went wrong in a start that succeeded all the same.
	Warning string

	volumes atomic.Pointer[volume.Server]
}

// Boot starts a manifest's kernel on its disk.
func (h *Host) Boot(ctx context.Context, m *store.Manifest, files *store.Files, o Options) (*Machine, error) {
	return h.start(ctx, m, vmm.Launch{Disk: files.Disk, Kernel: files.Kernel, Initramfs: files.Initramfs}, o)
}

// Restore forks a snapshot. A child is fresh when it returns.
func (h *Host) Restore(ctx context.Context, snap *store.Snapshot, o Options) (*Machine, error) {
	saved, err := snap.RestoreFiles(h.Engine.FlatMemory)
	if err != nil {
		return nil, err
	}
	return h.start(ctx, snap.Manifest, vmm.Launch{Disk: snap.Files.Disk, Saved: saved}, o)
}

// NewID names a sandbox.
func (h *Host) NewID() string {
	return strings.ToLower(rand.Text()[:api.IDLength-len(h.Node)]) + h.Node
}

// PlaceOf returns where one of a sandbox's machines keeps its files.
func PlaceOf(runDir, id string, generation int) vmm.Place {
	return vmm.Place(filepath.Join(runDir, id, "vmm"+strconv.Itoa(generation)))
}

func (h *Host) start(ctx context.Context, manifest *store.Manifest, l vmm.Launch, o Options) (*Machine, error) {
	l.Machine = wire.Machine{
		Engine: h.Engine.Name, VCPUs: manifest.Settings.VCPUs, MemoryBytes: int(manifest.Settings.MemoryBytes()),
		KernelArgs: proto.AgentArgs + " " + o.KernelArgs, TSCkHz: int(h.Platform.TSCkHz), Outlive: o.Outlive,
		DurableDisk: o.Durable, DiskReserve: int(h.DiskReserve), OOMScoreAdj: vmm.OOMScoreAdj(o.Durable),
	}
	l.DiskOf = o.DiskOf
	l.Info, l.Bounds = h.Engine, vmm.Bounds{Parent: h.Cgroups, Limits: o.Limits, Netns: o.Netns}
	m := &Machine{ID: o.ID}
	if h.Spares != nil && o.ID == "" && l.Saved != nil && o.Limits == (cgroup.Limits{}) && !o.Netns && !o.Durable {
		spare, started := h.Spares.take(h, l)
		defer started()
		m.ID, m.Process = spare.id, spare.Process
	}
	ports, err := h.launch(ctx, m, o.Generation, l)
	if err != nil {
		return nil, fmt.Errorf("start the machine on %s: %w", h.Engine.Name, err)
	}
	volumes := volume.Config{Volumes: o.Volumes, Grace: h.Grace}
	if o.Replaces != nil {
		volumes.Replaces = o.Replaces.volumes.Load()
	}
	switch m.connect(ports, o.Gate); o.Waking {
	case AsChild:
		if err = m.Share(ctx, volumes); err == nil {
			err = m.Freshen(ctx, proto.Identity{Env: o.Env})
		}
	case AsItWas:
		if err = m.Share(ctx, volumes); err == nil {
			err = m.Agent.Resume(ctx)
		}
	case Frozen:
	}
	if err != nil {
		if err = m.Explain(err); ctx.Err() != nil {
			err = fmt.Errorf("%w%s", err, m.LogSummary())
		}
		m.Destroy()
		return nil, err
	}
	return m, nil
}

// launch gives m an id and a process, unless it has them.
func (h *Host) launch(ctx context.Context, m *Machine, generation int, l vmm.Launch) (ports vmm.Ports, err error) {
	if m.ID == "" {
		m.ID = h.NewID()
	}
	at := PlaceOf(h.RunDir, m.ID, generation)
	if m.Process == nil && generation == 0 {
		if err := os.Mkdir(filepath.Dir(string(at)), 0o700); err != nil {
			return ports, err
		}
	}
	if m.Process != nil {
		ports, err = m.Start(ctx, l)
	} else {
		m.Process, ports, err = vmm.Start(ctx, h.VMM(), at, l)
	}
	if err != nil {
		vacate(at)
	}
	return ports, err
}

// Freshen gives the guest this machine's identity, and lets its workload run.
func (m *Machine) Freshen(ctx context.Context, identity proto.Identity) error {
	identity.ID, identity.Seed = m.ID, make([]byte, 32)
	rand.Read(identity.Seed)
	return m.Agent.Hello(ctx, &identity)
}

// Adopt takes over the machine that an earlier daemon left. Its agent
// must be greeted before any other call.
func Adopt(ctx context.Context, at vmm.Place, gate *network.Gate) (*Machine, error) {
	p, err := vmm.Adopt(at)
	if err != nil {
		return nil, err
	}
	ports, err := p.Attach(ctx)
	if err != nil {
		p.Kill()
		return nil, err
	}
	m := &Machine{ID: filepath.Base(filepath.Dir(string(at))), Process: p}
	m.connect(ports, gate)
	return m, nil
}

// guestCodes are the codes that an agent may choose. It could claim anything.
var guestCodes = map[string]api.Code{
	proto.CodeInvalid: api.CodeInvalid, proto.CodeNotFound: api.CodeNotFound, proto.CodeConflict: api.CodeConflict,
	proto.CodeNoSpace: api.CodeNoSpace, proto.CodeNoPython: api.CodeNoPython, proto.CodeTooLarge: api.CodeTooLarge,
	proto.CodeTooOld: api.CodeAgentTooOld, proto.CodeNoCommand: api.CodeInvalid, proto.CodeCannotRun: api.CodeInvalid,
}

// Explain turns the failure of a call to the agent into one for users.
func (m *Machine) Explain(err error) error {
	if e, ok := errors.AsType[*proto.Error](err); ok {
		return api.Errorf(cmp.Or(guestCodes[e.Code], api.CodeGuest), "%w", err)
	}
	if errors.Is(err, proto.ErrUpload) {
		return api.Errorf(api.CodeInvalid, "%w", err)
	}
	if !errors.Is(err, proto.ErrDisconnected) {
		return err
	}
	// The port closes a moment before the process is seen to end.
	select {
	case <-m.Done():
		return m.EndedError()
	case <-time.After(5 * time.Second):
		return api.Errorf(api.CodeGuest, "%w", err)
	}
}

// Destroy ends the machine, and removes its files and any folder left empty.
func (m *Machine) Destroy() {
	m.Kill()
	m.Disconnect()
	m.AwaitVolumes()
	vacate(m.Place)
}

func vacate(at vmm.Place) {
	at.Clear()
	os.Remove(filepath.Dir(string(at)))
}
