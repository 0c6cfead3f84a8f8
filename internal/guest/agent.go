// Package guest is the agent: PID 1 of every sandbox. It needs nothing from
// the image, and answers the host over a virtio console port or a vsock.
package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/forkd-go/forkd/internal/guest/interp"
	"github.com/forkd-go/forkd/internal/guest/kmod"
	"github.com/forkd-go/forkd/internal/guest/mounts"
	"github.com/forkd-go/forkd/internal/guest/proc"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/guest/reseed"
	"github.com/forkd-go/forkd/internal/guest/watch"
)

const scriptPath = proto.RuntimeDir + "/interp.py"

// Main runs the program that the binary was called as.
func Main() error {
	switch name := filepath.Base(os.Args[0]); {
	case os.Getpid() == 1:
		// If this returns, the kernel panics and the host reports the console.
		return runInit()
	case name == "modprobe": // the kernel passes: -q -- NAME
		return kmod.Load(proto.RuntimeDir+"/modules", os.Args[len(os.Args)-1])
	case name == proc.SteppingStone:
		return proc.Step(os.Args[1:])
	case name == filepath.Base(proto.SelfTestProgram):
		return selfTest()
	}
	return errors.New("this program runs inside sandboxes, as their first process")
}

type agent struct {
	procs        *proc.Table
	python       *interp.Interpreter
	capabilities []string
	volumes      mounts.Table
	watches      watch.Table
	jobs         jobs

	lifecycle sync.Mutex // orders freezes and hellos
	identity  *identity
	forkedNS  atomic.Int64 // when it last got an identity
	gathered  atomic.Bool  // whether settle has moved the programs
	hooks     []string     // found when the workload was last frozen
	inherited inherited
	reseeding reseed.Plan // made when the workload was last frozen
}

func runInit() error {
	// Go handles these, so the kernel would let any process end PID 1 with
	// them. Ignoring them instead would be inherited by every command.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGABRT)
	// The agent only waits for others, and more Ps would spin on other vCPUs.
	runtime.GOMAXPROCS(1)
	if err := boot(); err != nil {
		return err
	}
	a := new(agent)
	var err error
	if a.identity, err = openIdentity(); err != nil {
		return fmt.Errorf("set up /etc: %w", err)
	}
	if a.procs, err = proc.NewTable(); err != nil {
		return fmt.Errorf("make the workload's cgroup: %w", err)
	}
	a.procs.NeedsStep = mounts.Active
	if err := os.WriteFile(proto.RuntimeDir+"/"+interp.GeneratorsModule, interp.GeneratorsSource, 0o644); err != nil {
		return err
	}
	a.python = interp.New(a.launchPython)
	port, err := openPort()
	if err != nil {
		return err
	}
	handlers := a.handlers()
	for op := range handlers {
		a.capabilities = append(a.capabilities, string(op))
	}
	slices.Sort(a.capabilities)
	return proto.Serve(port, handlers)
}

func (a *agent) handlers() map[proto.Op]proto.Handler {
	return map[proto.Op]proto.Handler{
		proto.OpHello:     proto.Handle(a.hello),
		proto.OpConfigure: proto.Handle(a.configure),
		proto.OpSettle:    a.settle,
		proto.OpFreeze:    proto.Handle(a.freeze),
		proto.OpPing:      func(*proto.Stream, []byte) (any, error) { return proto.Pong{PID: os.Getpid()}, nil },

		proto.OpRun:       proto.Handle(a.run),
		proto.OpStart:     proto.Handle(a.start),
		proto.OpAttach:    proto.Handle(a.attach),
		proto.OpStdin:     proto.Handle(a.stdin),
		proto.OpSignal:    proto.Handle(a.signal),
		proto.OpResize:    proto.Handle(a.resize),
		proto.OpJobs:      proto.Handle(a.findJobs),
		proto.OpProcesses: func(*proto.Stream, []byte) (any, error) { return a.procs.List(), nil },

		proto.OpEval:      proto.Handle(func(st *proto.Stream, e proto.Eval) (any, error) { return a.python.Eval(st, e) }),
		proto.OpInterrupt: func(*proto.Stream, []byte) (any, error) { a.python.Interrupt(); return nil, nil },

		proto.OpVolumes: proto.Handle(a.volumes.Serve),

		proto.OpConnect: proto.Handle(connect),
		proto.OpTrust:   proto.Handle(trust),

		proto.OpReadFile:  a.onFile(readFile),
		proto.OpWriteFile: a.onFile(writeFile),
		proto.OpReadTree:  a.onFile(readTree),
		proto.OpWriteTree: a.onFile(writeTree),
		proto.OpWalk:      a.onFile(a.walk),
		proto.OpReadFiles: a.onFile(readFiles),
		proto.OpStat:      a.onFile(stat),
		proto.OpList:      a.onFile(list),
		proto.OpMkdir:     a.onFile(mkdir),
		proto.OpMove:      a.onFile(move),
		proto.OpRemove:    a.onFile(remove),

		proto.OpWatch:       a.onFile(a.watches.Add),
		proto.OpWatchEvents: proto.Handle(a.watches.Events),
		proto.OpUnwatch:     proto.Handle(a.watches.Remove),
	}
}

func (a *agent) configure(st *proto.Stream, c proto.Config) (any, error) {
	owner, err := ownerOf(c.User)
	if err != nil {
		return nil, err
	}
	if err := mkdirAll(cmp.Or(c.WorkDir, "/"), 0o755, owner); err != nil {
		return nil, fmt.Errorf("make the working folder: %w", err)
	}
	a.procs.UpdateDefaults(func(d *proc.Defaults) { d.ImageEnv, d.User, d.WorkDir = c.Env, c.User, c.WorkDir })
	if c.Address != "" {
		if err := configureNetwork(c.Address, c.Gateway); err != nil {
			return nil, fmt.Errorf("set up the network: %w", err)
		}
	}
	if !c.Warm {
		return nil, nil
	}
	if c.Reuse && a.python.Extend(st, c.Preload, a.forkedNS.Load()) {
		return nil, nil
	}
	if err := a.python.Warm(st, c.Preload); len(c.Preload) > 0 {
		return nil, err
	}
	return nil, nil // without a Python that works, only eval fails
}

func (a *agent) launchPython(files []*os.File) (interp.Process, error) {
	for _, name := range []string{"python3", "python"} {
		child, err := a.procs.Spawn(proto.Command{Args: []string{name, "-u", scriptPath}}, files)
		if err == nil {
			a.jobs.notePython(child.PID)
			return child, nil
		}
		if e, ok := errors.AsType[*proto.Error](err); !ok || e.Code != proto.CodeNoCommand {
			return nil, err
		}
	}
	return nil, proto.Errorf(proto.CodeNoPython, "the image has no Python on its PATH: use exec, or an image with python3")
}
