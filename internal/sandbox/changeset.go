package sandbox

import (
	"cmp"
	"context"
	"io"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	"github.com/forkd-go/forkd/internal/gitpatch"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

// ChangesetOptions say which changes a bundle or a patch holds.
type ChangesetOptions struct {
	// Root and Since are as for Changes, but Root must be a directory.
	Root, Since string
	// Local is the caller's name for the directory that the changes are for.
	Local string
	// Empty says that Local is missing or empty. Uploaded files then count as changes.
	Empty bool

	forPatch bool
}

// WriteBundle writes the changes in the form that changeset.ReadBundle reads.
func (s *Sandbox) WriteBundle(ctx context.Context, o ChangesetOptions, w io.Writer) error {
	return s.withComparison(ctx, o, func(_ context.Context, c *changeset.Comparison) error { return c.WriteBundle(w) })
}

// WritePatch writes the changes as a patch for git apply.
func (s *Sandbox) WritePatch(ctx context.Context, o ChangesetOptions, outsideLinks bool, w io.Writer) error {
	o.forPatch = true
	return s.withComparison(ctx, o, func(ctx context.Context, c *changeset.Comparison) error {
		return gitpatch.Write(ctx, w, c, outsideLinks)
	})
}

func (s *Sandbox) withComparison(ctx context.Context, o ChangesetOptions, use func(context.Context, *changeset.Comparison) error) error {
	return s.withStartMachine(ctx, o.Root, o.Since, func(ctx context.Context, start, now *machine.Machine, root string) error {
		c := &changeset.Comparison{Root: root, Start: treeOf(ctx, start), Guest: treeOf(ctx, now), Cache: s.uploadCache()}
		c.ForPatch, c.ForEmptyDir = o.forPatch, o.Empty
		if !o.Empty {
			if err := useHistories(ctx, c, o.Local, start, now); err != nil {
				return err
			}
		}
		err := merge(walk(ctx, start, root), walk(ctx, now, root), func(old, now proto.Entry) error {
			file := cmp.Or(now.Path, old.Path)
			if file == root {
				return checkChangesetRoot(root, now)
			}
			return c.Observe(file, listed(old), listed(now), now.Changed(old))
		})
		if err != nil {
			return err
		}
		if err := c.Finish(); err != nil {
			return err
		}
		return use(ctx, c)
	})
}

// listed keeps no part of the guest's message, which may be large.
func listed(e proto.Entry) changeset.Listed {
	for _, known := range []string{"", api.TypeDir, api.TypeFile, api.TypeSymlink} {
		if e.Type == known {
			return changeset.Listed{Type: known, Size: e.Size}
		}
	}
	return changeset.Listed{Type: api.TypeOther}
}

func checkChangesetRoot(root string, e proto.Entry) error {
	switch e.Type {
	case api.TypeDir:
		return nil
	case "":
		return api.Errorf(api.CodeNotFound, "%s has been deleted in the sandbox: give the directory above it", root)
	}
	return invalid("%s is not a directory in the sandbox: give the directory above it, or copy the file", root)
}

func treeOf(ctx context.Context, m *machine.Machine) changeset.Tree {
	return func(w io.Writer, names []string) error {
		return copyData(ctx, m, proto.OpReadFiles, "/", []byte(strings.Join(names, "\x00")+"\x00"), w)
	}
}

// copyData makes a call, and copies the data that it sends to w.
func copyData(ctx context.Context, m *machine.Machine, op proto.Op, path string, input []byte, w io.Writer) error {
	return m.Explain(watched(ctx, m, op, path, input, func(message proto.Message) (err error) {
		if message.Kind == proto.KindData {
			_, err = w.Write(message.Data)
		}
		return err
	}))
}
