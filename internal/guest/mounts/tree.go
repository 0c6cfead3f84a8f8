package mounts

import (
	"slices"
	"strings"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A tree holds what the kernel refers to by number.
type tree struct {
	mu       sync.Mutex // guards every node too; never held across a request
	last     uint64     // of the numbers of nodes, open files and listings
	nodes    map[uint64]*node
	files    map[proto.FileID]*node
	listings map[uint64]*listing
	records  map[proto.LockOwner]*lockRecord
	lost     map[uint64]bool // the open files whose locks a new host refused
}

// A node is an inode of the kernel's. A folder is whatever has its path, so a
// working folder outlasts a change of volume. Any other node is one file, under
// however many names.
type node struct {
	id       uint64
	kind     uint64
	file     proto.FileID // zero for a folder
	lookups  uint64
	places   []place // the one seen last is last
	children map[string]*node
	handles  map[uint64]uint64 // the flags that each was opened with
	cached   proto.VolumeAttr  // what its cached pages are known to be of
}

type place struct {
	parent *node
	name   string
}

// mayBeDirty reports whether the file is open as a shared, writable mapping needs.
func (n *node) mayBeDirty() bool {
	for _, flags := range n.handles {
		if flags&unix.O_ACCMODE == unix.O_RDWR {
			return true
		}
	}
	return false
}

func (t *tree) plant() {
	root := &node{id: fuse.FUSE_ROOT_ID, kind: unix.S_IFDIR, lookups: 1}
	t.last, t.nodes = root.id, map[uint64]*node{root.id: root}
	t.files, t.listings = map[proto.FileID]*node{}, map[uint64]*listing{}
	t.records, t.lost = map[proto.LockOwner]*lockRecord{}, map[uint64]bool{}
}

func (t *tree) number() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	return t.last
}

// path is empty for a node that has lost its last name.
func (n *node) path() string {
	if n.id == fuse.FUSE_ROOT_ID {
		return "."
	}
	var names []string
	for ; n.id != fuse.FUSE_ROOT_ID; n = n.places[len(n.places)-1].parent {
		if len(n.places) == 0 || len(names) > proto.MaxVolumePath {
			return ""
		}
		names = append(names, n.places[len(n.places)-1].name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// pathIn returns the path of a folder's entry.
func (t *tree) pathIn(parent uint64, name string) (string, fuse.Status) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if parent == fuse.FUSE_ROOT_ID {
		return name, fuse.OK
	} else if n := t.nodes[parent]; n != nil {
		if dir := n.path(); dir != "" {
			return dir + "/" + name, fuse.OK
		}
	}
	return "", fuse.ENOENT
}

// anyHandle asks address for an open file if there is one, which finds a file
// that has been renamed or removed. The kernel names none for fstat or fchmod.
const anyHandle = ^uint64(0)

// address fills in which file a request is about.
func (t *tree) address(r *proto.VolumeRequest, id uint64) fuse.Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.nodes[id]
	if n == nil {
		return stale
	}
	if r.Handle == anyHandle {
		r.Handle = 0
		for handle := range n.handles {
			r.Handle = max(r.Handle, handle)
		}
	}
	if flags, open := n.handles[r.Handle]; open {
		r.Access = flags & unix.O_ACCMODE
	}
	if r.Path, r.File = n.path(), n.file; r.Path != "" {
		return fuse.OK
	} else if n.kind == unix.S_IFDIR {
		return fuse.ENOENT
	}
	r.Path = "." // which is not that file: only a handle can still reach it
	return fuse.OK
}

// learn counts a lookup of what the host has found in a folder.
func (t *tree) learn(parent uint64, name string, attr proto.VolumeAttr) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	at, kind := place{t.nodes[parent], name}, attr.Mode&unix.S_IFMT
	n := t.files[attr.File]
	if kind == unix.S_IFDIR {
		n, attr.File = at.parent.children[name], proto.FileID{}
	}
	if n == nil || n.kind != kind {
		t.last++
		n = &node{id: t.last, kind: kind, file: attr.File}
		if t.nodes[n.id] = n; kind != unix.S_IFDIR {
			t.files[n.file] = n
		}
	}
	n.lookups++
	at.vacate()
	at.settle(n)
	return n.id
}

// vacate returns the node that was there, or nil.
func (at place) vacate() *node {
	n := at.parent.children[at.name]
	if n != nil {
		delete(at.parent.children, at.name)
		n.places = slices.DeleteFunc(n.places, func(p place) bool { return p == at })
	}
	return n
}

func (at place) settle(n *node) {
	if n == nil {
		return
	} else if at.parent.children == nil {
		at.parent.children = map[string]*node{}
	}
	at.parent.children[at.name], n.places = n, append(n.places, at)
}

func (t *tree) removed(parent uint64, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	place{t.nodes[parent], name}.vacate()
}

func (t *tree) renamed(fromDir uint64, fromName string, toDir uint64, toName string, exchange bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	from, to := place{t.nodes[fromDir], fromName}, place{t.nodes[toDir], toName}
	moved, replaced := from.vacate(), to.vacate()
	if to.settle(moved); exchange {
		from.settle(replaced)
	}
}

func (t *tree) forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.nodes[id]
	if n == nil || id == fuse.FUSE_ROOT_ID {
		return
	}
	if n.lookups -= min(lookups, n.lookups); n.lookups > 0 {
		return
	}
	for len(n.places) > 0 {
		n.places[0].vacate()
	}
	for name := range n.children { // files that are in use under another name
		place{n, name}.vacate()
	}
	if delete(t.nodes, id); t.files[n.file] == n {
		delete(t.files, n.file)
	}
}

// update runs f on a node, unless the kernel has forgotten it.
func (t *tree) update(id uint64, f func(*node)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.nodes[id]; n != nil {
		f(n)
	}
}

func (t *tree) matching(wanted func(*node) bool) (ids []uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, n := range t.nodes {
		if wanted(n) {
			ids = append(ids, id)
		}
	}
	return ids
}
