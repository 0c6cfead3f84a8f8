package mounts

import (
	"maps"
	"net"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// epoch connects l to a new host, and returns that host's end.
func epoch(t *testing.T, l *link, journal string, places map[*mount]int) (*proto.Client, *proto.Stream) {
	host, guest := net.Pipe()
	hangUp := make(chan struct{})
	go proto.Serve(stubborn{guest, hangUp}, map[proto.Op]proto.Handler{ //nolint:errcheck // ends with the pipe
		proto.OpVolumes: func(st *proto.Stream, _ []byte) (any, error) {
			received, moved := l.connect(st, journal, places)
			l.reclaim(st, slices.Collect(maps.Keys(places)), moved)
			<-received
			return nil, nil
		},
	})
	c := proto.Connect(host)
	t.Cleanup(func() { c.Close(); close(hangUp) })
	st, err := c.Open(t.Context(), proto.OpVolumes, nil)
	if err != nil {
		t.Fatal(err)
	}
	synctest.Wait()
	return c, st
}

// stubborn is like the guest's port, which never tells that the host has gone.
type stubborn struct {
	net.Conn
	hangUp <-chan struct{}
}

func (s stubborn) Read(b []byte) (int, error) {
	n, err := s.Conn.Read(b)
	if err != nil {
		<-s.hangUp
	}
	return n, err
}

func next(t *testing.T, st *proto.Stream) (r proto.VolumeRequest) {
	m, err := st.Recv()
	if err != nil || r.Decode(m.Data) != nil {
		t.Fatalf("got %q, %v", m.Data, err)
	}
	return r
}

func TestUnansweredRequestInANewEpoch(t *testing.T) {
	for name, c := range map[string]struct {
		op      proto.VolumeOp
		journal string
		served  bool
		want    fuse.Status
	}{
		"a change goes to its journal again": {proto.VolumeWrite, "first", true, fuse.OK},
		"a change goes to no other machine":  {proto.VolumeWrite, "other", true, fuse.EIO},
		"a read goes to any":                 {proto.VolumeRead, "other", true, fuse.OK},
		"nothing goes to another volume":     {proto.VolumeRead, "other", false, stale},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, m, result := newLink(), new(mount), make(chan fuse.Status)
				client, st := epoch(t, l, "first", map[*mount]int{m: 0})
				go func() {
					_, status := l.ask(m, proto.VolumeRequest{Op: c.op})
					result <- status
				}()
				first := next(t, st)
				client.Close()

				places := map[*mount]int{}
				if c.served {
					places[m] = 1
				}
				if _, st = epoch(t, l, c.journal, places); c.want.Ok() {
					again := next(t, st)
					if again.Slot != first.Slot || again.Serial != first.Serial || again.Volume != 1 {
						t.Errorf("sent %+v, and then %+v", first, again)
					}
					_ = st.Send(proto.KindData, (&proto.VolumeReply{Slot: again.Slot}).Append(nil)) // result would show a failure
				}
				if got := <-result; got != c.want {
					t.Errorf("got %v, want %v", got, c.want)
				}
			})
		})
	}
}
