package soak

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

// An actor is one client. Only it changes its sandboxes, its snapshots and its
// workspace, so it knows what each must hold.
type actor struct {
	*soak
	name    string
	base    string // pythonTag or scratchTag
	random  *rand.Rand
	serial  int
	history []string

	boxes []*box
	tags  map[string]*snapshot
}

func newActor(s *soak, i int) *actor {
	a := &actor{soak: s, name: fmt.Sprintf("c%02d", i), base: scratchTag, random: rand.New(rand.NewPCG(*seed, uint64(i))), tags: map[string]*snapshot{}}
	if i%4 == 0 {
		a.base = pythonTag
	}
	return a
}

func (a *actor) note(format string, args ...any) {
	a.history = append(a.history[max(0, len(a.history)-20):], time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

// fail ends the actor, and with that the run.
func (a *actor) fail(format string, args ...any) {
	a.t.Errorf("%s: %s\nafter:\n  %s", a.name, fmt.Sprintf(format, args...), strings.Join(a.history, "\n  "))
	runtime.Goexit()
}

func pick[T any](a *actor, items ...T) T { return items[a.random.IntN(len(items))] }

type call func(context.Context, *client.Client) error

func errorOf[T any](_ T, err error) error { return err }

// errCut wraps the error of a call that was cancelled, or that lost its daemon.
// The daemon has finished with it, and it may or may not have had its effect.
var errCut = errors.New("cut short")

// errFull wraps a no_space that a recorded fill explains.
var errFull = errors.New("the disk was full")

// try makes a call, and now and then cancels it.
func (a *actor) try(what string, f call) error {
	if a.random.IntN(12) > 0 {
		return a.once(what, nil, f)
	}
	return a.once(what, &quitter{after: time.Duration(a.random.Int64N(int64(time.Millisecond) << a.random.IntN(11)))}, f)
}

// ask repeats a call until the daemon answers it.
func (a *actor) ask(what string, f call) error {
	for {
		if err := a.once(what, nil, f); !errors.Is(err, errCut) {
			return err
		} else if a.t.Failed() {
			runtime.Goexit()
		}
	}
}

// askForSpace is ask for a call that may need space. It repeats that until it has had some.
func (a *actor) askForSpace(what string, f call) error {
	for {
		if err := a.ask(what, f); !errors.Is(err, errFull) {
			return err
		}
		for a.fills.inProgress() {
			time.Sleep(50 * time.Millisecond)
		}
	}
}

func (a *actor) once(what string, quit *quitter, f call) error {
	daemon := a.client()
	c := daemon
	if quit != nil {
		c, what = client.NewWithTransport(c.URL(), c.Token(), quit), fmt.Sprintf("%s, left after %v", what, quit.after)
	}
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	wasFull := a.fills.watch()
	err := f(ctx, c)
	if a.note("%s: %v", what, err); ctx.Err() != nil {
		a.fail("%s hangs", what)
	}
	if err == nil {
		return nil
	}
	noSpace := api.CodeOf(err) == api.CodeNoSpace
	if noSpace && !wasFull() {
		a.fail("%s: %v, though the disk has room", what, err)
	}
	// A daemon that is stopping cancels its calls, and closes their uploads.
	_, answered := errors.AsType[*api.Error](err)
	aborted := !answered || strings.Contains(err.Error(), context.Canceled.Error()) || strings.Contains(err.Error(), net.ErrClosed.Error())
	if quit != nil && quit.left {
		a.count("cancelled")
	} else if aborted && a.client() != daemon {
		a.count("lost its daemon")
	} else if noSpace {
		a.count("no_space")
		return fmt.Errorf("%w: %w", errFull, err)
	} else {
		return err
	}
	return fmt.Errorf("%w: %s", errCut, err.Error())
}

// A quitter is a transport that leaves in the middle of a call. It closes only
// its own half of the connection, and so learns when the daemon has finished.
type quitter struct {
	after time.Duration
	left  bool
}

func (q *quitter) RoundTrip(r *http.Request) (*http.Response, error) {
	conn, err := net.Dial("tcp", r.URL.Host)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(r.Context(), func() { conn.Close() })()
	r = r.Clone(r.Context())
	r.Close = true
	leave := time.AfterFunc(q.after, func() { _ = conn.(*net.TCPConn).CloseWrite() })
	_ = r.Write(conn) // the reply says how far it got
	reply, err := io.ReadAll(conn)
	if q.left = !leave.Stop() || q.left; len(reply) == 0 && err != nil {
		return nil, err
	}
	return http.ReadResponse(bufio.NewReader(bytes.NewReader(reply)), r)
}
