package sandbox

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/tartree"
)

// prepare leaves the guest warm, frozen and synced.
func (r *recipe) prepare(ctx context.Context, parent *machine.Machine, w warming) (warning string, err error) {
	if len(r.Steps) > 0 || len(r.packages) > 0 {
		if err := w.configure(ctx, parent, false, nil); err != nil {
			return "", err
		}
	}
	if err := r.provision(ctx, parent, w.report); err != nil {
		return "", err
	}
	for _, step := range r.Steps {
		if err := r.apply(ctx, parent, step, w.report); err != nil {
			return "", err
		}
	}
	started, err := w.run(ctx, parent)
	if err != nil {
		return "", err
	}

	w.report.Step("Taking the snapshot")
	ctx, cancel := within(ctx, r.bootWait, "the guest didn't get ready for its snapshot")
	defer cancel()
	setJobBaseline(ctx, parent)
	if err := rehearse(ctx, parent); err != nil {
		return "", err
	}
	if err := checkStarted(ctx, parent, started); err != nil {
		return "", err
	}
	return freeze(ctx, parent, true)
}

// Warm does to a guest that has just booted what a build with no steps would. Only
// the machine's id and agent are used, so a benchmark's peer can have the same guest.
func Warm(ctx context.Context, m *machine.Machine, s store.Settings) error {
	if err := m.Freshen(ctx, proto.Identity{}); err != nil {
		return err
	}
	_, err := (&recipe{bootWait: defaultBootWait}).prepare(ctx, m, warming{Settings: s, limit: defaultBootWait})
	return err
}

// rehearse does what children do first, so that the caches which that fills
// are made once and shared. An image may lack a shell or a Python to do it with.
// The command comes first, as the kernel takes a while to clear up after one.
func rehearse(ctx context.Context, parent *machine.Machine) error {
	_ = parent.Agent.Call(ctx, proto.OpRun, proto.Command{Args: shell(":"), TimeoutMS: answerTimeout.Milliseconds()}, nil)
	if err := parent.Agent.Call(ctx, proto.OpSettle, nil, nil); err != nil {
		return err
	}
	// Python rewrites a function's code during its first several calls.
	for range 12 {
		if err := parent.Freshen(ctx, proto.Identity{Rehearsal: true}); err != nil {
			return err
		}
		_ = parent.Agent.Call(ctx, proto.OpEval, leastEval, nil)
	}
	return parent.Agent.Call(ctx, proto.OpPing, nil, nil)
}

// leastEval does only what every eval does.
var leastEval = proto.Eval{Code: "0", TimeoutMS: answerTimeout.Milliseconds()}

func (r *recipe) apply(ctx context.Context, parent *machine.Machine, step api.Step, report api.Reporter) error {
	ctx, cancel := within(ctx, r.stepTimeout, "it didn't finish (exec_timeout_secs)")
	defer cancel()
	if c := step.Copy; c != nil {
		report.Step("Copying " + c.From)
		if err := copyIn(ctx, parent, c.From, c.To); err != nil {
			return fmt.Errorf("copy %s to %s: %w", c.From, c.To, err)
		}
		return nil
	}
	log := newStepLog(report, "Running "+step.Run)
	exit, err := parent.Follow(ctx, proto.OpRun, proto.Command{Args: shell(step.Run)}, nil, log.add)
	if err == nil && exit.Code != 0 {
		err = api.Errorf(api.CodeBuildFailed, "it ended with status %d", exit.Code)
	}
	if err != nil {
		return fmt.Errorf("run %q: %w%s", step.Run, err, log.tail)
	}
	return nil
}

// copyIn puts a folder's content at to. A file goes into to if that is a
// folder or ends with a slash, and otherwise becomes to.
func copyIn(ctx context.Context, parent *machine.Machine, from, to string) error {
	f, err := os.Open(from)
	if err != nil {
		return invalid("%v", err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		tar := tartree.Open(from)
		defer tar.Close()
		return parent.Send(ctx, proto.OpWriteTree, proto.File{Path: to}, tar, nil)
	}
	var there proto.FileInfo
	if strings.HasSuffix(to, "/") || (parent.Agent.Call(ctx, proto.OpStat, proto.File{Path: to, Follow: true}, &there) == nil && there.Type == api.TypeDir) {
		to = path.Join(to, filepath.Base(from))
	}
	return parent.Send(ctx, proto.OpWriteFile, proto.File{Path: to, Mode: new(uint32(info.Mode().Perm()))}, f, nil)
}
