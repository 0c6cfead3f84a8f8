// Package mounts is the guest's side of volumes: FUSE filesystems whose files
// are the host's. All that a mount knows is here, in the guest's memory, so it
// survives whatever the guest does. Nothing here runs in a guest without one.
package mounts

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A Table holds a guest's volumes. The zero value has none.
type Table struct {
	mu     sync.Mutex // take before any other lock; no FUSE request needs it
	mounts []*mount
	link   *link // nil until the first volume
}

// Serve is the handler of proto.OpVolumes.
func (t *Table) Serve(st *proto.Stream, v proto.Volumes) (any, error) {
	received, reclaimed, err := t.attach(st, v)
	if err == nil {
		select {
		case <-reclaimed:
		case <-received:
		}
		err = st.SendJSON(proto.KindHead, nil)
	}
	if err == nil {
		<-received
	}
	if st.Abandoned() {
		t.link.abandon(st)
	}
	return nil, err
}

// attach returns a channel that is closed when st has ended, and one that is
// closed when each lock has been taken again or lost.
func (t *Table) attach(st *proto.Stream, v proto.Volumes) (received, reclaimed <-chan struct{}, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.link == nil {
		t.link = newLink()
	}
	places := map[*mount]int{}
	for _, m := range t.mounts {
		if i := slices.IndexFunc(v.Mounts, func(w proto.Volume) bool { return w.Path == m.Path }); i >= 0 && m.live() {
			places[m] = i
		}
	}
	received, moved := t.link.connect(st, v.Journal, places)
	done := make(chan struct{})
	go func() { // without t.mu, which the next epoch needs if this one never answers
		defer close(done)
		t.link.reclaim(st, slices.Collect(maps.Keys(places)), moved)
	}()
	t.mounts = slices.DeleteFunc(t.mounts, func(m *mount) bool {
		i, kept := places[m]
		if !kept {
			m.unmount()
		} else if moved {
			m.takeOver(v.Mounts[i])
		}
		return !kept
	})
	for i, volume := range v.Mounts {
		if slices.ContainsFunc(t.mounts, func(m *mount) bool { return m.Path == volume.Path }) {
			continue
		}
		m := newMount(volume, t.link)
		t.link.place(m, i)
		if err := m.start(); err != nil {
			return nil, nil, proto.Errorf(proto.CodeInvalid, "mount a volume at %s: %v", volume.Path, err)
		}
		t.mounts = append(t.mounts, m)
	}
	return received, done, nil
}

// Prune unmounts the volumes, unless the host serves them in this epoch.
func (t *Table) Prune() {
	if !Active() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.link.abandonEnded() {
		for _, m := range t.mounts {
			m.unmount()
		}
		t.mounts = nil
		runtime.GOMAXPROCS(1)
	}
}

// Fail is Prune for a guest that is only looked at: the mounts stay, and calls
// on them fail with ESTALE instead of waiting for a host.
func (t *Table) Fail() {
	if !Active() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.link.abandonEnded()
}

// Flush writes what a frozen workload has changed through shared mappings, or
// each child of the snapshot would write it again. It then notes the state of
// the files that are locked.
func (t *Table) Flush(timeout time.Duration) error {
	if !Active() {
		return nil
	}
	t.mu.Lock()
	mounts := slices.Clone(t.mounts)
	t.mu.Unlock()
	for _, m := range mounts {
		m.forgetVersions()
	}
	flushed := make(chan struct{})
	go func() {
		defer close(flushed)
		for _, m := range mounts {
			m.dropCache((*node).mayBeDirty)
			m.noteVersions()
		}
	}()
	select {
	case <-flushed:
		return nil
	case <-time.After(timeout):
		return fmt.Errorf("a volume's mapped files were not written within %v, so a child may write them again", timeout)
	}
}
