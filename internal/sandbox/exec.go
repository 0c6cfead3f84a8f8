package sandbox

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

// bufferedTimeout is the default for calls whose client sees nothing until the end.
const bufferedTimeout = 5 * time.Minute

// An Emitter takes a stream's events, all but the last. An error ends the call.
type Emitter func(api.Event) error

// emit passes on a message of the agent's.
func (e Emitter) emit(m proto.Message) error {
	switch m.Kind {
	case proto.KindData:
		return e(api.Event{Type: api.EventStdout, Data: m.Data})
	case proto.KindStderr:
		return e(api.Event{Type: api.EventStderr, Data: m.Data})
	case proto.KindHead:
		var p proto.Process
		if err := m.Decode(&p); err != nil {
			return err
		}
		return e(api.Event{Type: api.EventStart, Process: new(describeProcess(p)), Offset: p.Offset})
	case proto.KindDisplay:
		var d proto.Display
		if err := m.Decode(&d); err != nil {
			return err
		}
		return e(api.Event{Type: api.EventDisplay, MIME: d.MIME, Data: d.Data})
	}
	return nil
}

func describeExit(e proto.Exit) api.Exit {
	if e.TimedOut {
		e.Code = api.ExitTimedOut
	}
	return api.Exit{ExitCode: e.Code, TimedOut: e.TimedOut}
}

func describeProcess(p proto.Process) api.Process {
	d := api.Process{PID: p.PID, Args: p.Args, PTY: p.Terminal, StartedAtUnix: p.StartedNS / int64(time.Second)}
	if p.Exit != nil {
		d.Exit = new(describeExit(*p.Exit))
	}
	return d
}

func newCommand(r api.ProcessRequest, fallback time.Duration) (proto.Command, error) {
	c := proto.Command{Args: r.Args, Cwd: r.Cwd, User: r.User, Stdin: r.OpenStdin, Terminal: (*proto.Size)(r.PTY)}
	if len(r.Args) == 0 || r.Args[0] == "" {
		return c, invalid("args is empty: give the program and its arguments")
	}
	if slices.ContainsFunc(r.Args, func(arg string) bool { return strings.Contains(arg, "\x00") }) {
		return c, invalid("an argument has a NUL: pass such data through stdin")
	}
	timeout, err := seconds("timeout_secs", r.TimeoutSecs, fallback)
	if c.TimeoutMS = timeout.Milliseconds(); err == nil {
		c.Env, err = environ(r.Env)
	}
	return c, err
}

// grace is how long the host waits for an agent that was given a timeout.
func grace(timeoutMS int64) time.Duration {
	if timeoutMS == 0 {
		return 0
	}
	return time.Duration(timeoutMS)*time.Millisecond + answerTimeout
}

// run reports a program that can't be started as a shell would.
func (s *Sandbox) run(ctx context.Context, c proto.Command, stdin []byte, limit time.Duration, emit Emitter) (api.Exit, error) {
	defer s.manager.metrics.observeExec(kindCommand, time.Now())
	var exit proto.Exit
	err := s.use(ctx, limit, func(ctx context.Context, m *machine.Machine) (err error) {
		exit, err = follow[proto.Exit](ctx, m, proto.OpRun, c, stdin, emit)
		return err
	})
	if e, ok := errors.AsType[*proto.Error](err); ok {
		if code := map[string]int{proto.CodeNoCommand: api.ExitNotFound, proto.CodeCannotRun: api.ExitCannotRun}[e.Code]; code != 0 {
			return api.Exit{ExitCode: code}, emit(api.Event{Type: api.EventStderr, Data: []byte(e.Message + "\n")})
		}
	}
	return describeExit(exit), err
}

// Exec runs a command and collects its output. Cancelling ctx kills it.
func (s *Sandbox) Exec(ctx context.Context, r api.ExecRequest) (api.ExecResult, error) {
	stdin, binary := []byte(r.Stdin), r.Encoding == "base64"
	c, err := newCommand(api.ProcessRequest{Command: r.Command, OpenStdin: r.Stdin != ""}, bufferedTimeout)
	if err != nil {
		return api.ExecResult{}, err
	}
	if binary {
		if stdin, err = base64.StdEncoding.DecodeString(r.Stdin); err != nil {
			return api.ExecResult{}, invalid("stdin is not base64: %v", err)
		}
		c.Stdin = len(stdin) > 0
	}
	var output api.Collector
	exit, err := s.run(ctx, c, stdin, grace(c.TimeoutMS), output.Add)
	if binary {
		output.Stdout, output.Stderr = base64.StdEncoding.AppendEncode(nil, output.Stdout), base64.StdEncoding.AppendEncode(nil, output.Stderr)
	}
	return api.ExecResult{Output: output.Output(), Exit: exit}, err
}

// Stream runs a command, and emits all of its output, as slowly as emit takes
// it. Cancelling ctx kills the command, unless it is detached.
func (s *Sandbox) Stream(ctx context.Context, r api.ProcessRequest, detach bool, emit Emitter) (api.Exit, error) {
	c, err := newCommand(r, 0)
	if err != nil {
		return api.Exit{}, err
	}
	c.Detach = detach
	return s.run(ctx, c, nil, 0, emit)
}

// Start runs a command in the background.
func (s *Sandbox) Start(ctx context.Context, r api.ProcessRequest) (api.Process, error) {
	c, err := newCommand(r, 0)
	var p proto.Process
	if err == nil {
		err = s.call(ctx, proto.OpStart, c, &p)
	}
	return describeProcess(p), err
}

// Processes lists the running commands, and those that ended last.
func (s *Sandbox) Processes(ctx context.Context) ([]api.Process, error) {
	var processes []proto.Process
	err := s.call(ctx, proto.OpProcesses, nil, &processes)
	list := make([]api.Process, len(processes))
	for i, p := range processes {
		list[i] = describeProcess(p)
	}
	return list, err
}

// Attach emits a process's output from offset until it ends.
func (s *Sandbox) Attach(ctx context.Context, pid int, offset int64, emit Emitter) (api.Exit, error) {
	var exit proto.Exit
	err := s.use(ctx, 0, func(ctx context.Context, m *machine.Machine) (err error) {
		exit, err = m.Follow(ctx, proto.OpAttach, proto.Attach{PID: pid, Offset: offset}, nil, emit.emit)
		return err
	})
	return describeExit(exit), err
}

// WriteStdin feeds a process, and ends its input if asked to.
func (s *Sandbox) WriteStdin(ctx context.Context, pid int, data io.Reader, end bool) error {
	return s.upload(ctx, proto.OpStdin, proto.Stdin{PID: pid, Close: end}, data, nil)
}

// Signal signals a process's group, by the signal's name or number.
func (s *Sandbox) Signal(ctx context.Context, pid int, name string) error {
	const lastSignal = 64
	number, err := strconv.Atoi(name)
	if err != nil {
		number = int(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
	}
	if number < 1 || number > lastSignal {
		return invalid("%.80q is not a signal: give a name such as TERM, or 1 to %d", name, lastSignal)
	}
	return s.call(ctx, proto.OpSignal, proto.Signal{PID: pid, Signal: number}, nil)
}

// Resize changes a process's terminal.
func (s *Sandbox) Resize(ctx context.Context, pid int, size api.TerminalSize) error {
	return s.call(ctx, proto.OpResize, proto.Resize{PID: pid, Size: proto.Size(size)}, nil)
}
