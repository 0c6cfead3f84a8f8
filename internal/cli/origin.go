package cli

import (
	"context"
	"fmt"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// origin is what a fork's children come from.
type origin struct {
	tag         string
	fromSandbox bool
	sourceID    string
	source      *client.Sandbox // nil to fork the tag
}

func (o origin) fork(ctx context.Context, c *client.Client, n int, options api.CreateOptions) ([]*client.Sandbox, error) {
	if o.source != nil {
		return o.source.Fork(ctx, n, options)
	}
	return c.Fork(ctx, o.tag, n, options)
}

// prepare reports once what would fail every job. It has the children of a
// sandbox start from one instant: they are forked together or, if they may not
// all exist at once, from a branch that release removes.
func (f *fanOut) prepare(ctx context.Context, c *client.Client, jobs []*job) (release func(), err error) {
	release = func() {}
	if f.source == nil {
		snapshot, err := c.Snapshot(ctx, f.tag)
		if err == nil && snapshot.Status != api.SnapshotWriting && !snapshot.Bootable && !f.options.Cold {
			err = fmt.Errorf("can't fork %s: %s", f.tag, snapshot.Warning)
		}
		return release, err
	}
	if len(jobs) <= min(f.parallel, api.MaxForks) {
		children, err := f.fork(ctx, c, len(jobs), f.options)
		for i, child := range children {
			jobs[i].child = child
		}
		if api.CodeOf(err) != api.CodeCapacity {
			return release, err
		}
	}
	source, err := f.source.Info(ctx)
	if err != nil {
		return nil, err
	}
	branch, err := f.source.Branch(ctx, api.BranchRequest{})
	source.Cold = false // its children restore its memory
	f.origin, f.options = origin{tag: branch.Tag}, f.options.Inherit(source)
	return func() { discardSnapshot(ctx, c, branch.Tag) }, err
}

// discardSnapshot removes a snapshot that a command made for itself.
func discardSnapshot(ctx context.Context, c *client.Client, tag string) {
	ctx, cancel := cleanup(ctx)
	defer cancel()
	if err := c.RemoveSnapshot(ctx, tag, client.RemoveOptions{Force: true}); err != nil {
		note("forkd: remove snapshot %s: %v", tag, err)
	}
}
