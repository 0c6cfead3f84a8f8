package mounts

import (
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

const stale = fuse.Status(unix.ESTALE)

// reclaimSlot is kept for taking locks again, since calls that wait for that can
// fill all the other slots.
const reclaimSlot = proto.VolumeSlots - 1

// A link carries requests to the host, in one epoch after another. A guest
// can't tell a host that has gone from a slow one, so requests wait for the next.
type link struct {
	free chan uint64 // slots, but for reclaimSlot

	reclaimMu sync.Mutex // guards reclaimSlot; take before mu

	mu         sync.Mutex // take before any tree.mu
	reclaiming bool       // only the calls that take locks again may be sent
	stream     *proto.Stream
	journal    string
	places     map[*mount]int // the mounts that are served, with their indexes
	serial     uint64
	calls      [proto.VolumeSlots]*call
}

// A call is a request that has no reply yet.
type call struct {
	mount   *mount
	request proto.VolumeRequest
	sent    bool // a host may have seen it
	// reclaimOn is set on a call that takes a lock again. It fails with ESTALE
	// if another stream replaces that one.
	reclaimOn *proto.Stream
	// settle, if set, gets the result under link.mu, so that no new epoch can
	// start between a lock's grant and its record.
	settle func(fuse.Status)
	// Once the call has left its slot, wake has its reply. Until then a nil
	// there asks the caller to send it.
	wake chan *proto.VolumeReply
}

func newLink() *link {
	l := &link{free: make(chan uint64, proto.VolumeSlots)}
	for slot := range uint64(reclaimSlot) {
		l.free <- slot
	}
	return l
}

// ask ignores the kernel's interrupts: a change can't be called back, and a
// process that is being frozen stops as soon as it has its answer.
func (l *link) ask(m *mount, r proto.VolumeRequest) (*proto.VolumeReply, fuse.Status) {
	return l.do(&call{mount: m, request: r})
}

func (l *link) do(c *call) (*proto.VolumeReply, fuse.Status) {
	r := &c.request
	if len(r.Path) > proto.MaxVolumePath {
		return nil, fuse.Status(unix.ENAMETOOLONG)
	}
	r.Slot = reclaimSlot
	if c.reclaimOn == nil {
		r.Slot = <-l.free
		defer func() { l.free <- r.Slot }()
	}
	c.wake = make(chan *proto.VolumeReply, 1)
	l.mu.Lock()
	_, served := l.places[c.mount]
	superseded := c.reclaimOn != nil && c.reclaimOn != l.stream
	if !served || superseded {
		l.mu.Unlock()
		return nil, stale
	}
	l.serial++
	c.request.Serial, l.calls[r.Slot] = l.serial, c
	l.mu.Unlock()
	for last := (*proto.Stream)(nil); ; {
		last = l.send(c, last)
		if reply := <-c.wake; reply != nil {
			return reply, fuse.Status(reply.Errno)
		}
	}
}

// send sends a call that is still wanted, at most once on each stream.
func (l *link) send(c *call, last *proto.Stream) *proto.Stream {
	l.mu.Lock()
	st := l.stream
	finished := l.calls[c.request.Slot] != c
	awaitsReclaim := l.reclaiming && c.reclaimOn == nil
	if finished || awaitsReclaim || st == last || ended(st) {
		l.mu.Unlock()
		return last
	}
	if c.mount.refuses(&c.request) {
		l.finishLocked(&proto.VolumeReply{Slot: c.request.Slot, Errno: uint64(unix.EIO)})
		l.mu.Unlock()
		return last
	}
	c.request.Volume, c.sent = uint64(l.places[c.mount]), true
	l.mu.Unlock()
	_ = st.Send(proto.KindData, c.request.Append(make([]byte, 0, 256+len(c.request.Data)))) // connect deals with a failure
	return st
}

func ended(st *proto.Stream) bool {
	select {
	case <-st.Done():
		return true
	default:
		return false
	}
}

// connect turns to a new epoch's stream, and reports whether the guest is now
// another machine. Only that machine's journal knew whether a change was made,
// so one that is unanswered fails. Other calls wait until reclaim has run.
func (l *link) connect(st *proto.Stream, journal string, places map[*mount]int) (received <-chan struct{}, moved bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	moved, l.reclaiming = journal != l.journal, true
	l.stream, l.journal, l.places = st, journal, map[*mount]int{}
	for m, i := range places {
		l.places[m] = i
	}
	for slot, c := range l.calls {
		if c == nil {
			continue
		} else if _, served := places[c.mount]; !served || c.reclaimOn != nil {
			l.finishLocked(&proto.VolumeReply{Slot: uint64(slot), Errno: uint64(unix.ESTALE)})
		} else if moved && c.sent && c.request.Changes() {
			l.finishLocked(&proto.VolumeReply{Slot: uint64(slot), Errno: uint64(unix.EIO)})
		}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		l.receive(st)
	}()
	return done, moved
}

// proceed sends the calls that have waited for a reclaim, if st is current.
func (l *link) proceed(st *proto.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream != st {
		return
	}
	l.reclaiming = false
	for _, c := range l.calls {
		if c != nil && len(c.wake) == 0 {
			c.wake <- nil
		}
	}
}

func (l *link) current(st *proto.Stream) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stream == st
}

func (l *link) place(m *mount, index int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.places[m] = index
}

func (l *link) receive(st *proto.Stream) {
	for m, err := st.Recv(); err == nil; m, err = st.Recv() {
		reply := new(proto.VolumeReply)
		if m.Kind != proto.KindData || reply.Decode(m.Data) != nil {
			continue
		}
		l.mu.Lock()
		if l.stream == st {
			l.finishLocked(reply)
		}
		l.mu.Unlock()
	}
}

func (l *link) finishLocked(reply *proto.VolumeReply) {
	c := l.calls[reply.Slot]
	if c == nil {
		return
	}
	l.calls[reply.Slot] = nil
	if c.settle != nil {
		c.settle(fuse.Status(reply.Errno))
	}
	select {
	case <-c.wake:
	default:
	}
	c.wake <- reply
}

// abandon fails every call, now and until the next connect, if st is current.
func (l *link) abandon(st *proto.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream != st {
		return
	}
	clear(l.places)
	for slot := range l.calls {
		l.finishLocked(&proto.VolumeReply{Slot: uint64(slot), Errno: uint64(unix.ESTALE)})
	}
}

// abandonEnded abandons the stream if it has ended, and reports that.
func (l *link) abandonEnded() bool {
	l.mu.Lock()
	st := l.stream
	l.mu.Unlock()
	if !ended(st) {
		return false
	}
	l.abandon(st)
	return true
}
