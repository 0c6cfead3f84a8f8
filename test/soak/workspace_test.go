package soak

import (
	"context"
	"errors"
	"slices"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// useWorkspace creates, resumes or deletes it. All else is done to its sandbox,
// which is the same one for as long as the workspace exists.
func (a *actor) useWorkspace() bool {
	b := a.workspaceBox()
	switch {
	case b == nil && len(a.boxes) >= maxBoxes:
		return false
	case b == nil:
		a.createWorkspace()
	case a.random.IntN(6) == 0:
		a.deleteWorkspace(b)
	default:
		a.resumeWorkspace(b, "resume the workspace of", func(ctx context.Context, c *client.Client) error {
			return errorOf(c.ResumeWorkspace(ctx, a.name))
		})
	}
	return true
}

func (a *actor) workspaceBox() *box {
	if i := slices.IndexFunc(a.boxes, func(b *box) bool { return b.workspace }); i >= 0 {
		return a.boxes[i]
	}
	return nil
}

func (a *actor) createWorkspace() {
	strays := a.strayKills()
	err := a.try("create the workspace", func(ctx context.Context, c *client.Client) error {
		return errorOf(c.CreateWorkspace(ctx, api.WorkspaceRequest{Name: a.name, SnapshotTag: a.base, CreateOptions: a.options()}))
	})
	cut := errors.Is(err, errCut)
	if err != nil && !cut && !errors.Is(err, errFull) && a.strayKills() == strays {
		a.fail("create the workspace: %v", err)
	}
	errFind := a.ask("find the workspace", func(ctx context.Context, c *client.Client) error { return errorOf(c.Workspace(ctx, a.name)) })
	exists := errFind == nil
	if !exists && api.CodeOf(errFind) != api.CodeNotFound || !cut && exists != (err == nil) {
		a.fail("creating the workspace gave %v, and finding it gave %v", err, errFind)
	}
	added := slices.DeleteFunc(a.listed(), func(s api.Sandbox) bool { return a.find(s.ID) != nil })
	if !exists && len(added) == 0 {
		return
	}
	if !exists || len(added) != 1 {
		a.fail("the workspace (%v) has the sandboxes %+v", errFind, added)
	}
	b := a.adopt(added[0].ID, running(contents{}))
	b.workspace = true
	a.claimWorkspace(b.id)
	a.settle(b, b.condition)
}

// resumeWorkspace makes a call that resumes a workspace's sandbox in any state.
// If the machine has been lost, that boots its disk.
func (a *actor) resumeWorkspace(b *box, what string, f call) {
	before, resumed, recovered := b.condition, running(b.contents), running(b.afterRecovery())
	err := a.try(b.describe(what), f)
	cut := errors.Is(err, errCut)
	if err != nil && !cut && !errors.Is(err, errFull) && !a.wounded(b, err) {
		a.fail("%s: %v (%s)", what, err, api.CodeOf(err))
	}
	var possible []condition
	if err != nil {
		possible = append(possible, before)
	}
	if err == nil || cut {
		if before.state != api.StateFailed {
			possible = append(possible, resumed)
		}
		if before.state == api.StateFailed || before.state == api.StateRunning && len(a.woundsOf(b.id)) > 0 {
			possible = append(possible, recovered)
		}
	}
	a.settle(b, possible...)
	if before.state == api.StateFailed && b.state == api.StateRunning {
		a.count("workspace recovered")
		a.add("synced file recovered", len(b.synced))
	}
}

// killWorkspace kills a workspace's sandbox, which suspends it. A machine that is
// held is ended instead, and leaves its disk.
func (a *actor) killWorkspace(b *box) {
	wasFull := a.fills.watch()
	err := a.try(b.describe("kill the workspace's"), func(ctx context.Context, c *client.Client) error { return c.Sandbox(b.id).Kill(ctx) })
	if err != nil && !errors.Is(err, errCut) && !errors.Is(err, errFull) {
		a.fail("kill %s: %v (%s)", b.id, err, api.CodeOf(err))
	}
	if b.state != api.StateRunning {
		a.settle(b, b.condition)
		return
	}
	possible := []condition{suspended(b.contents)}
	if err != nil {
		possible = append(possible, b.condition)
	}
	if wasFull() {
		possible = append(possible, condition{api.StateFailed, b.contents})
	}
	a.settle(b, possible...)
}

// deleteWorkspace repeats a call that is cut short, which may have done a part.
func (a *actor) deleteWorkspace(b *box) {
	remove := func(ctx context.Context, c *client.Client) error { return c.DeleteWorkspace(ctx, a.name) }
	err := a.try("delete the workspace", remove)
	if errors.Is(err, errCut) {
		if err = a.ask("delete the workspace again", remove); api.CodeOf(err) == api.CodeNotFound {
			err = nil
		}
	}
	if err != nil {
		a.fail("delete the workspace: %v", err)
	}
	a.become(b, condition{state: stateGone})
}
