// Package interp keeps a Python interpreter warm, with globals that persist
// from one eval to the next and into forks.
package interp

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/guest/reseed"
)

// Script is the program that the interpreter runs.
//
//go:embed interp.py
var Script []byte

// GeneratorsModule is the file name of a module that Script imports from its own directory.
const GeneratorsModule = "forkd_generators.py"

// GeneratorsSource is the content of GeneratorsModule.
//
//go:embed forkd_generators.py
var GeneratorsSource []byte

// interruptGrace is how long interrupted code may take to stop before the
// interpreter is killed.
const interruptGrace = 5 * time.Second

// A Process is a running Python.
type Process interface {
	Signal(syscall.Signal) error
	Done() <-chan struct{}
	Wait() int
}

// A Launcher starts Python on Script, unbuffered, with files as its first
// descriptors.
type Launcher func(files []*os.File) (Process, error)

// A Call is where an eval's output goes, and how its caller gives up.
type Call interface {
	Send(proto.Kind, []byte) error
	SendJSON(proto.Kind, any) error
	Done() <-chan struct{}
	Abandoned() bool
}

// An Interpreter runs one eval at a time, and starts Python again if it dies.
type Interpreter struct {
	launch    Launcher
	interrupt chan struct{} // read only while code runs
	current   atomic.Pointer[python]
	refresh   atomic.Pointer[refresh] // one that is still to be sent

	turn    chan struct{} // held for an eval; guards preload
	preload []string
}

// New returns an Interpreter that starts Python when it is first needed.
func New(launch Launcher) *Interpreter {
	return &Interpreter{launch: launch, interrupt: make(chan struct{}, 1), turn: make(chan struct{}, 1)}
}

// Warm starts Python afresh and imports modules, now and after every restart.
func (in *Interpreter) Warm(call Call, preload []string) error {
	in.turn <- struct{}{}
	defer func() { <-in.turn }()
	if old := in.current.Swap(nil); old != nil {
		_ = old.Signal(syscall.SIGKILL)
	}
	in.preload = preload
	_, err := in.running(call)
	return err
}

func (in *Interpreter) running(call Call) (*python, error) {
	if p := in.current.Load(); p != nil && !p.ended() {
		return p, nil
	}
	p, err := startPython(in.launch)
	if err != nil {
		return nil, err
	}
	if result := in.run(p, call, askPreload, strings.Join(in.preload, "\n"), nil); result.ExitCode != 0 {
		_ = p.Signal(syscall.SIGKILL)
		return nil, proto.Errorf(proto.CodeInvalid, "start Python and preload %q: %s", in.preload, result.Error)
	}
	in.current.Store(p)
	return p, nil
}

// Extend imports more modules into the Python that is running. It reports false
// if that needs a Warm instead: when it is busy or gone, or has loaded files
// that were changed after sinceNS.
func (in *Interpreter) Extend(call Call, preload []string, sinceNS int64) bool {
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	default:
		return false
	}
	p := in.current.Load()
	if p == nil || in.run(p, call, askStale, strconv.FormatInt(sinceNS, 10), nil).ExitCode != 0 {
		return false
	}
	added := slices.DeleteFunc(slices.Clone(preload), func(spec string) bool { return slices.Contains(in.preload, spec) })
	in.preload = preload
	return len(added) == 0 || in.run(p, call, askPreload, strings.Join(added, "\n"), nil).ExitCode == 0
}

// Refresh has the interpreter reseed its generators, set env and perhaps run
// the user's hooks. It does so before any later eval, so nothing waits for it.
// env must fit the channel, as proto.MaxIdentityEnv ensures: Python is frozen.
//
// It reports false if an eval is under way, which goes on without the refresh.
func (in *Interpreter) Refresh(env []string, hooks bool) bool {
	next := &refresh{askRehearsal, strings.Join(env, "\x00")}
	if hooks {
		next.kind = askRefresh
	}
	in.refresh.Store(next)
	return in.sendRefreshIfIdle()
}

// Reseed is Refresh for a sandbox that was resumed. It reseeds only the
// generators that the user's code has not seeded.
func (in *Interpreter) Reseed() bool {
	in.refresh.CompareAndSwap(nil, &refresh{kind: askReseed}) // any other refresh does as much
	return in.sendRefreshIfIdle()
}

// Generators says where the interpreter lists its random generators.
func (in *Interpreter) Generators() reseed.Python {
	p := in.current.Load()
	if p == nil || p.keyTable.Load() == nil {
		return reseed.Python{}
	}
	return *p.keyTable.Load()
}

func (in *Interpreter) sendRefreshIfIdle() bool {
	select {
	case in.turn <- struct{}{}:
		in.sendRefresh(in.current.Load())
		<-in.turn
		return true
	default: // the fork came in the middle of an eval, and the channel may be full
		return false
	}
}

type refresh struct {
	kind byte
	env  string
}

func (in *Interpreter) sendRefresh(p *python) {
	if r := in.refresh.Swap(nil); r != nil && p != nil {
		_ = p.send(r.kind, r.env) // a Python that has died has a fresh successor
	}
}

// Busy reports whether an eval is under way.
func (in *Interpreter) Busy() bool { return len(in.turn) > 0 }

// Interrupt raises KeyboardInterrupt in the code that is running, if any.
func (in *Interpreter) Interrupt() {
	select {
	case in.interrupt <- struct{}{}:
	default:
	}
}

// Eval runs code. Time spent behind other evals counts towards the timeout.
func (in *Interpreter) Eval(call Call, e proto.Eval) (proto.EvalResult, error) {
	timeout := time.Duration(e.TimeoutMS) * time.Millisecond
	var expired <-chan time.Time
	var timer *time.Timer
	if timeout > 0 {
		timer = time.NewTimer(timeout)
		defer timer.Stop()
		expired = timer.C
	}
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-expired:
		return proto.EvalResult{Error: "timed out while an earlier eval was running: interrupt that one, as forkd eval --interrupt does", ExitCode: 1, TimedOut: true}, nil
	case <-call.Done():
		return proto.EvalResult{}, proto.ErrDisconnected
	}
	before := in.current.Load()
	p, err := in.running(call)
	if err != nil {
		return proto.EvalResult{}, err
	}
	if p != before && timer != nil {
		timer.Reset(timeout) // the restart was not this code's doing
	}
	kind := byte(askEval)
	if e.Displays {
		kind = askDisplays
	}
	return in.run(p, call, kind, e.Code, expired), nil
}

// run makes one request, and stops it when told to.
func (in *Interpreter) run(p *python, call Call, kind byte, text string, expired <-chan time.Time) proto.EvalResult {
	select {
	case <-in.interrupt: // meant for code that has ended since
	default:
	}
	in.sendRefresh(p)
	answered := make(chan proto.EvalResult, 1)
	go func() { answered <- exchange(p, call, kind, text) }()

	var stopping time.Time
	var again <-chan time.Time
	for timedOut, gone := false, call.Done(); ; {
		select {
		case result := <-answered:
			if timedOut {
				result.TimedOut = true
				result.Error = strings.TrimSpace("timed out\n" + result.Error)
			}
			return result
		case <-gone:
			if gone = nil; !call.Abandoned() {
				continue
			}
		case <-expired:
			timedOut = true
		case <-in.interrupt:
		case <-again: // the last signal may have come before the code began
		}
		if stopping.IsZero() {
			stopping = time.Now()
		}
		sig := syscall.SIGINT
		if time.Since(stopping) >= interruptGrace {
			sig = syscall.SIGKILL
		}
		_ = p.Signal(sig)
		again = time.After(interruptGrace / 2)
	}
}

func exchange(p *python, call Call, kind byte, text string) (result proto.EvalResult) {
	// If the call has gone, the code still runs to its end.
	p.stdout.Attach(func(data []byte) { _ = call.Send(proto.KindData, data) })
	p.stderr.Attach(func(data []byte) { _ = call.Send(proto.KindStderr, data) })
	defer p.stdout.Detach()
	defer p.stderr.Detach()

	for err := p.send(kind, text); err == nil; {
		var payload []byte
		if kind, payload, err = p.receive(); err != nil {
			break
		}
		switch kind {
		case sayResult:
			result.Result = new(string(payload))
		case sayError:
			result.Error = string(payload)
		case sayKeyTable:
			p.noteKeyTable(payload)
		case sayTruncated:
			result.Truncated = true
		case sayDisplay:
			mime, data, _ := bytes.Cut(payload, []byte("\n"))
			_ = call.SendJSON(proto.KindDisplay, proto.Display{MIME: string(mime), Data: data})
		case sayDone:
			if len(payload) == 1 {
				result.ExitCode = int(payload[0])
			}
			return result
		}
	}
	// It has exited, or the code has broken the channel.
	select {
	case <-p.Done():
	case <-time.After(time.Second):
		_ = p.Signal(syscall.SIGKILL)
	}
	code := p.Wait()
	return proto.EvalResult{
		Error:    fmt.Sprintf("the interpreter ended with status %d: its globals are lost, and the next eval starts a new one", code),
		ExitCode: max(code, 1),
	}
}
