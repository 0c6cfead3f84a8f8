package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/durable"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/store"
)

const (
	recordName    = "sandbox.json"
	recordVersion = 1
	// A record that has a DiskFormat is stored with this version. A release that
	// knows no durable disks then refuses it, instead of deleting the disk.
	durableRecordVersion = 2
)

// The values of record.Suspended.
const (
	byCall    = "call"
	byTimeout = "timeout"
	byMove    = "move" // it was running, and is to run again
	byStop    = "stop" // the same, when the next daemon starts
)

// record is what a later daemon needs to adopt a sandbox. It is a stored format.
type record struct {
	Version    int    `json:"version"`
	Tenant     string `json:"tenant"`
	CreatedNS  int64  `json:"created_ns"`
	ForkedFrom string `json:"forked_from,omitempty"`
	Workspace  string `json:"workspace,omitempty"`
	Warning    string `json:"warning,omitempty"`

	// The tagged snapshot that it descends from.
	SnapshotTag string        `json:"snapshot_tag"`
	Parent      *store.Parent `json:"parent,omitempty"`
	// Base is how it was at its fork or its last rollback.
	Base     store.Blob `json:"base"`
	BaseCold bool       `json:"base_cold,omitempty"`

	// Snapshot is what its machine started from, or else what a suspend stored.
	Snapshot   store.Blob `json:"snapshot"`
	Engine     string     `json:"engine"`
	Generation int        `json:"generation,omitempty"`
	Suspended  string     `json:"suspended,omitempty"`
	// Boot is the host's boot id when its machine started.
	Boot string `json:"boot,omitempty"`
	// Booted is set for a machine that has only that snapshot's disk.
	Booted *engine.Platform `json:"booted,omitempty"`

	// DiskFormat is set while its machine has a durable disk, over that of Snapshot.
	DiskFormat int `json:"disk_format,omitempty"`
	// Recovery is set if its machine was booted from the last one's durable disk, and says so.
	Recovery string `json:"recovery,omitempty"`
	// KeptNS is when the timeout auto suspended it.
	KeptNS int64 `json:"kept_ns,omitempty"`

	// Move is set while it is on its way to another node, and ArrivedBy names its last.
	Move      *hop.Move `json:"move,omitempty"`
	ArrivedBy string    `json:"arrived_by,omitempty"`
	// Tokens are those that gateways gave to E2B's SDKs for it.
	Tokens []string `json:"tokens,omitempty"`

	// Options have their defaults filled in, and no hints.
	Options api.CreateOptions `json:"options"`
}

// wakes reports whether it is suspended only until its next call.
func (r record) wakes() bool { return r.Suspended == byTimeout || r.interrupted() }

// interrupted says whether it was suspended for no reason of its own.
func (r record) interrupted() bool { return r.Suspended == byMove || r.Suspended == byStop }

// outlastsMachine reports whether the sandbox has stored state that needs no process.
func (r record) outlastsMachine() bool { return r.Suspended != "" || r.DiskFormat != 0 }

func (r record) ttl() time.Duration { return time.Duration(*r.Options.TTLSecs) * time.Second }

func (r *record) descendFrom(tag string, snap *store.Snapshot, cold bool) {
	r.SnapshotTag, r.Parent = tag, &store.Parent{Tag: tag, Manifest: snap.ID.Digest}
	r.Base, r.BaseCold = snap.ID, cold
}

func (r record) hold(s *store.Store) []*store.Hold {
	return []*store.Hold{s.Hold(r.Snapshot), s.Hold(r.Base)}
}

// create writes a sandbox's first record. That is synced only for a durable disk,
// since what would lose the file also ends any other running sandbox.
func (r record) create(dir string) error {
	if r.DiskFormat != 0 {
		return r.publish(dir)
	}
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, recordName), data, 0o600)
}

// publish replaces the record with one that outlasts a reboot. If it fails, the old one stays.
func (r record) publish(dir string) error {
	r.Version = recordVersion
	if r.DiskFormat != 0 {
		r.Version = durableRecordVersion
	}
	data, err := json.Marshal(r)
	if err == nil {
		err = durable.SyncDir(filepath.Dir(dir))
	}
	if err != nil {
		return err
	}
	return durable.WriteFile(filepath.Join(dir, recordName), data)
}

// readRecord returns nil for a sandbox whose creation never finished.
func readRecord(dir string) (*record, error) {
	data, err := os.ReadFile(filepath.Join(dir, recordName))
	if errors.Is(err, fs.ErrNotExist) || (err == nil && !json.Valid(data)) {
		return nil, nil
	}
	r := new(record)
	if err == nil {
		err = decodeVersioned(data, durableRecordVersion, r)
		r.Version = recordVersion
	}
	if err == nil && r.Options.TTLSecs == nil {
		err = errors.New("it has no options")
	}
	if err != nil {
		return nil, fmt.Errorf("read the sandbox in %s: %w", dir, err)
	}
	return r, nil
}

// decodeVersioned takes any version up to the given one. It reads the version first, since a later one may have another shape.
func decodeVersioned(data []byte, version int, into any) error {
	var head struct{ Version int }
	if err := json.Unmarshal(data, &head); err != nil {
		return err
	} else if head.Version < 1 || head.Version > version {
		return fmt.Errorf("it has version %d, and this forkd reads up to version %d: upgrade forkd", head.Version, version)
	}
	return json.Unmarshal(data, into)
}

func (m *Manager) sandboxDir(id string) string { return filepath.Join(m.config.Home.RunDir(), id) }
