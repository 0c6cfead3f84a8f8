package volume

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
)

// workers is how many of one guest's requests are performed at once.
const workers = 4

// handoverLimit bounds a reclaim's wait for the replaced machine to end. The new
// machine's start can itself wait for the reclaim, if a hook uses a volume.
const handoverLimit = 20 * time.Second

// Config says what to serve to a machine.
type Config struct {
	Volumes []api.Volume // with no link in a HostPath
	Journal string       // a file that lasts as long as the machine
	// Adopted is for a machine that an earlier daemon served. It keeps its
	// journal, and a folder that has gone fails only the calls on it.
	Adopted bool
	Grace   *Grace // shared by all of a daemon's servers; may be nil
	// Replaces, if set, serves the machine that ends once this one has started.
	// It keeps its locks until then, in case the start fails.
	Replaces *Server
}

// A Server serves one guest's volumes, until its epoch ends.
type Server struct {
	folders []*folder // nil for one that couldn't be opened
	handles handles
	locks   locks
	journal *journal
	done    chan struct{}

	reclaimed chan struct{}   // closed when each lock has been taken again or lost
	replaced  <-chan struct{} // the done of Config.Replaces, or nil
}

// Serve returns once the guest has mounted the volumes and reclaimed its locks,
// or once a reclaim has to wait for c.Replaces. ctx limits only that.
func Serve(ctx context.Context, agent *proto.Client, c Config) (*Server, error) {
	s, err := open(c)
	if err != nil {
		return nil, err
	}
	list := proto.Volumes{Journal: s.journal.name}
	for i, v := range c.Volumes {
		list.Mounts = append(list.Mounts, proto.Volume{Path: v.GuestPath, ReadOnly: v.ReadOnly})
		if s.folders[i] != nil {
			list.Mounts[i].Folder = s.folders[i].id
		}
	}
	st, err := agent.Open(context.WithoutCancel(ctx), proto.OpVolumes, list)
	if err != nil {
		s.close()
		return nil, err
	}
	mounted := make(chan error, 1)
	go s.run(st, mounted)
	select {
	case err = <-mounted:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		st.Close()
		s.Wait()
		return nil, err
	}
	return s, nil
}

func open(c Config) (_ *Server, err error) {
	s := &Server{handles: handles{open: map[handleKey]*handle{}}, done: make(chan struct{}), reclaimed: make(chan struct{})}
	if c.Replaces != nil {
		s.replaced = c.Replaces.done
	}
	s.locks.grace = c.Grace
	s.locks.holders = map[holderKey]*holder{}
	if s.journal, err = openJournal(c.Journal, c.Adopted); err != nil {
		return nil, err
	}
	for _, v := range c.Volumes {
		f, err := openFolder(v)
		if err != nil && !c.Adopted {
			s.close()
			return nil, err
		} else if err != nil {
			slog.Warn("a sandbox runs on without a volume", "error", err)
		}
		s.folders = append(s.folders, f)
	}
	return s, nil
}

func (s *Server) close() {
	s.locks.close()
	s.handles.close()
	for _, f := range s.folders {
		if f != nil {
			f.close()
		}
	}
	s.journal.file.Close()
	close(s.done)
}

// run takes a request only when a worker is free, so the stream's window bounds
// what a guest can queue.
func (s *Server) run(st *proto.Stream, mounted chan<- error) {
	defer s.close()
	requests := make(chan *proto.VolumeRequest)
	var once sync.Once
	noteReclaimed := sync.OnceFunc(func() { close(s.reclaimed) })
	defer noteReclaimed()
	awaitHandover := sync.OnceFunc(func() {
		once.Do(func() { mounted <- nil }) // the replaced machine ends only after Serve has returned
		select {
		case <-s.replaced:
		case <-st.Done():
		case <-time.After(handoverLimit):
		}
	})
	var crew sync.WaitGroup
	for range workers {
		crew.Go(func() {
			for r := range requests {
				reply := s.answer(r)
				if s.replaced != nil && r.Reclaims() && reply.Errno == uint64(unix.EAGAIN) {
					awaitHandover()
					reply = s.answer(r)
				}
				_ = st.Send(proto.KindData, reply.Append(nil)) // the guest will ask the next epoch
			}
		})
	}
	err := st.Await(nil, func(m proto.Message) error {
		if m.Kind == proto.KindHead {
			noteReclaimed()
			once.Do(func() { mounted <- nil })
		}
		if m.Kind != proto.KindData {
			return nil
		}
		r := new(proto.VolumeRequest)
		if err := r.Decode(m.Data); err != nil {
			return proto.Errorf(proto.CodeGuest, "%v", err)
		}
		select {
		case requests <- r:
		case <-st.Done():
		}
		return nil
	})
	if err == nil {
		err = proto.Errorf(proto.CodeGuest, "the agent didn't mount the volumes")
	}
	once.Do(func() { mounted <- err })
	st.Close()
	close(requests)
	crew.Wait()
}

func (s *Server) answer(r *proto.VolumeRequest) proto.VolumeReply {
	if r.Changes() {
		return s.journal.once(r, s.perform)
	}
	return s.perform(r)
}

// AwaitReclaim waits until the guest has taken again or lost each of its locks.
// It gives up on a guest that doesn't answer. A nil Server has no locks.
func (s *Server) AwaitReclaim() {
	if s == nil {
		return
	}
	select {
	case <-s.reclaimed:
	case <-time.After(handoverLimit):
	}
}

// Wait lets the requests in progress finish, once the agent's client is closed.
// It gives up on a host filesystem that hangs. A nil Server has none.
func (s *Server) Wait() {
	if s == nil {
		return
	}
	select {
	case <-s.done:
	case <-time.After(5 * time.Second):
	}
}
