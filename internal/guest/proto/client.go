package proto

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Client is the host's end of one epoch. It holds a bounded amount of what
// the agent sends, and every call ends with its context.
type Client struct {
	conn    io.ReadWriteCloser
	session *session
	loops   sync.WaitGroup
	agent   atomic.Pointer[HelloReply]

	inherited func([]Connection)
}

// Connect begins an epoch on conn, which the Client then owns. The workload of
// a restored guest stays frozen until Hello.
func Connect(conn io.ReadWriteCloser) *Client {
	var e epoch
	copy(e[:], rand.Text())
	c := &Client{conn: conn, session: newSession(e)}
	c.loops.Go(func() { c.session.writeLoop(conn) })
	c.loops.Go(func() {
		link := newLinkReader(conn)
		var err error
		for err == nil && link.epoch != e {
			err = link.skipToEpoch()
		}
		if err == nil {
			err = c.session.readLoop(link, nil)
		}
		c.session.end(err)
	})
	return c
}

// Close ends every call. The guest's processes run on.
func (c *Client) Close() {
	c.session.end(errors.New("closed by the host"))
	c.conn.Close()
	c.loops.Wait()
}

// clockTolerance is how far behind the host Hello may leave the guest's clock.
const clockTolerance = 250 * time.Millisecond

// Hello learns what the agent can do, sets the guest's clock and thaws its
// workload. With an identity, the guest first becomes that new sandbox.
func (c *Client) Hello(ctx context.Context, identity *Identity) error {
	return c.greet(ctx, identity, nil)
}

// Resume is Hello for a guest that was restored and keeps its identity. It gives
// the guest a new random state.
func (c *Client) Resume(ctx context.Context) error {
	seed := make([]byte, 32)
	rand.Read(seed)
	return c.greet(ctx, nil, seed)
}

func (c *Client) greet(ctx context.Context, identity *Identity, seed []byte) error {
	// A time that was slow to arrive, as it is while the guest boots, is
	// sent again. On a host too busy for that to help, a late clock will do.
	for range 3 {
		var reply HelloReply
		hello := Hello{Version: Version, TimeNS: time.Now().UnixNano(), Identity: identity, Seed: seed}
		if err := c.callHello(ctx, hello, &reply); err != nil {
			return err
		}
		c.agent.Store(&reply)
		if time.Since(time.Unix(0, reply.TimeNS)) < clockTolerance {
			break
		}
		identity, seed = nil, nil
	}
	return nil
}

// Open starts a call. The caller must close the stream.
func (c *Client) Open(ctx context.Context, op Op, request any) (*Stream, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	if agent := c.agent.Load(); agent != nil && !slices.Contains(agent.Capabilities, string(op)) {
		return nil, tooOld(op)
	}
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	s := c.session
	s.mu.Lock()
	if s.err != nil {
		defer s.mu.Unlock()
		return nil, s.err
	}
	st := s.newStreamLocked(s.nextID)
	s.nextID += 2
	s.mu.Unlock()

	st.release = context.AfterFunc(ctx, func() { st.abort(context.Cause(ctx)) })
	if err := st.Send(kindOpen, slices.Concat([]byte(op), []byte("\n"), body)); err != nil {
		st.Close()
		return nil, err
	}
	return st, nil
}

// Call makes a call that has only a request and a reply. reply may be nil.
func (c *Client) Call(ctx context.Context, op Op, request, reply any) error {
	st, err := c.Open(ctx, op, request)
	if err != nil {
		return err
	}
	defer st.Close()
	return st.Await(reply, nil)
}

// Await reads a call to its end, and decodes the result into reply. Earlier
// messages go to each. Either may be nil.
func (st *Stream) Await(reply any, each func(Message) error) error {
	for {
		m, err := st.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return Errorf(CodeGuest, "the agent ended a call without an answer")
		case err != nil:
			return err
		case m.Kind == KindError:
			failure := new(Error)
			if err := m.Decode(failure); err != nil {
				return err
			}
			return failure
		case m.Kind == KindReply && reply == nil:
			return nil
		case m.Kind == KindReply:
			return m.Decode(reply)
		case each != nil:
			if err := each(m); err != nil {
				return err
			}
		}
	}
}

// ErrUpload is wrapped by the errors of the reader that Upload is given.
var ErrUpload = errors.New("read the upload")

// Upload sends all of r and then KindEnd. If the agent ends the call first,
// Upload returns nil and Await has the reason.
func (st *Stream) Upload(r io.Reader) error {
	buf := make([]byte, ChunkSize)
	for {
		n, err := r.Read(buf)
		if n > 0 && st.Send(KindData, buf[:n]) != nil {
			return nil
		}
		if errors.Is(err, io.EOF) {
			_ = st.Send(KindEnd, nil)
			return nil
		} else if err != nil {
			return fmt.Errorf("%w: %w", ErrUpload, err)
		}
	}
}

// Decode reads a JSON message from the agent into v.
func (m Message) Decode(v any) error {
	if err := json.Unmarshal(m.Data, v); err != nil {
		return Errorf(CodeGuest, "the agent sent a malformed message: %v", err)
	}
	return nil
}
