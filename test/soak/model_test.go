package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

const stateGone = "gone"

// A box is the model of a sandbox.
type box struct {
	id        string
	workspace bool
	// unchecked is set after a no_space, until its contents have been read again.
	unchecked bool
	condition
}

func (b *box) describe(what string) string { return fmt.Sprintf("%s %s (%s)", what, b.id, b.state) }

// A condition's contents, for a workspace that has failed, are those that its machine had.
type condition struct {
	state string
	contents
}

func running(c contents) condition { return condition{api.StateRunning, c} }

// suspended is a guest with c after a suspend, which syncs its files.
func suspended(c contents) condition { return condition{api.StateSuspended, c.afterSync()} }

// A snapshot is the model of a tag.
type snapshot struct {
	contents
	hash string
	// mayFail is set while it is being written, and says whether it has an excuse.
	// The warning is empty if a cleanup has removed the failed branch.
	mayFail  func(warning string) bool
	cleanups int64 // how many had ended by then
}

func (a *actor) adopt(id string, c condition) *box {
	a.claim(id)
	b := &box{id: id, condition: c}
	a.boxes = append(a.boxes, b)
	return b
}

func (a *actor) become(b *box, c condition) {
	if b.condition = c; c.state == stateGone {
		a.boxes = slices.DeleteFunc(a.boxes, func(other *box) bool { return other == b })
	}
}

// change makes a call that leaves a sandbox as after if it is in one of the states,
// and is refused otherwise. It returns the call's error, which the model has explained.
func (a *actor) change(b *box, what string, after condition, states []string, f func(context.Context, *client.Sandbox) error) error {
	return a.changeBy(b, what, after, states, func(ctx context.Context, c *client.Client) error { return f(ctx, c.Sandbox(b.id)) })
}

func (a *actor) changeBy(b *box, what string, after condition, states []string, f call) error {
	allowed := slices.Contains(states, b.state)
	err := a.try(b.describe(what), f)
	switch code := api.CodeOf(err); {
	case err == nil && allowed:
		a.become(b, after)
	case err == nil:
		a.fail("%s succeeded on a sandbox that is %s", what, b.state)
	case code == api.CodeNotRunning && !allowed:
	case errors.Is(err, errFull) && after.state == stateGone:
		a.fail("%s needs space: %v", what, err)
	case errors.Is(err, errFull):
		// To read it now would be to wait for the fill's end, and then no
		// client would ever branch, suspend or kill a sandbox that is held.
		b.unchecked = true
	case !errors.Is(err, errCut) && !a.wounded(b, err) && (b.state != api.StateFailed || code != api.CodeNotFound):
		a.fail("%s: %v (%s)", what, err, code)
	case errors.Is(err, errCut) && allowed:
		a.settle(b, b.condition, after)
	default:
		a.settle(b, b.condition)
	}
	return err
}

// checkAfterFill reads the sandboxes that a fill has affected, once it has ended.
func (a *actor) checkAfterFill() {
	for _, b := range slices.Clone(a.boxes) {
		if !a.fills.inProgress() && (a.fills.takeHeld(b.id) || b.unchecked) {
			a.count("checked after a fill")
			a.settle(b, b.condition)
		}
	}
}

// wounded reports whether the kill of one of a sandbox's machines explains an error.
func (a *actor) wounded(b *box, err error) bool {
	code := api.CodeOf(err)
	return len(a.woundsOf(b.id)) > 0 && (code == api.CodeNotRunning || code == api.CodeNotFound || strings.Contains(err.Error(), "start the machine"))
}

// settle finds out which of some conditions a sandbox is in. One whose machine was
// killed may have failed instead. Anyone's cleanup may then remove it, unless it is a workspace's.
func (a *actor) settle(b *box, possible ...condition) {
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		seen := len(a.woundsOf(b.id))
		info, found, err := a.inspect(b.id)
		wounds := a.woundsOf(b.id)
		if slices.Contains(wounds, info.PID) {
			continue // it is dying
		} else if err != nil {
			a.fail("look at %s: %v", b.id, err)
		}
		matching := slices.DeleteFunc(slices.Clone(possible), func(c condition) bool {
			return c.state != info.State || c.state == api.StateRunning && !a.holds(found, c.contents)
		})
		switch {
		case info.State == api.StateFailed && len(wounds) > 0:
			matching = possible // it may have been killed in any of them
		case info.State == stateGone && !b.workspace && (len(wounds) > 0 || b.state == api.StateFailed):
			matching = possible
		case len(matching) == 0:
			a.fail("%s is %s (%s) with %v, of which %v are damaged; want one of %+v", b.id, info.State, info.Failure, found, a.damaged(found), possible)
		}
		a.heal(b.id, seen)
		a.become(b, condition{info.State, commonContents(matching)})
		b.unchecked = false
		return
	}
	a.fail("%s still runs, though its process was killed", b.id)
}

// inspect describes a sandbox, whose state may be stateGone, and reads its marks if it runs.
func (a *actor) inspect(id string) (info api.Sandbox, found checksums, err error) {
	wasFull := a.fills.watch()
	err = a.ask("look at "+id, func(ctx context.Context, c *client.Client) (err error) {
		info, err = c.Sandbox(id).Info(ctx)
		return err
	})
	switch {
	case api.CodeOf(err) == api.CodeNotFound:
		return api.Sandbox{State: stateGone}, nil, nil
	case info.Hold != "" && !wasFull():
		a.fail("%s is held, though the disk has room: %s", id, info.Hold)
	case info.State == api.StateRunning:
		found, err = a.readMarks(id)
	}
	return info, found, err
}

// checkTagUnchanged follows a call that failed for want of space, which must have had no effect.
func (a *actor) checkTagUnchanged(tag string) {
	before := a.tags[tag]
	info, err := a.awaitTag(tag)
	if before == nil && api.CodeOf(err) != api.CodeNotFound || before != nil && info.ContentHash != before.hash {
		a.fail("the snapshot %s is %+v (%v), want %+v", tag, info, err, before)
	}
}

// settleTag finds out whether a tag is as it was or as after, where nil is absent.
func (a *actor) settleTag(tag string, after *snapshot) {
	before := a.tags[tag]
	info, err := a.awaitTag(tag)
	switch {
	case info.Status == api.SnapshotReady && before != nil && before.hash == info.ContentHash:
	case info.Status == api.SnapshotReady && after != nil:
		a.tags[tag] = &snapshot{contents: after.contents, hash: info.ContentHash}
	case api.CodeOf(err) == api.CodeNotFound && (before == nil || after == nil):
		delete(a.tags, tag)
	case info.Status == api.SnapshotFailed && after != nil && after.mayFail != nil:
		a.dropFailed(tag)
	default:
		a.fail("the snapshot %s is %+v (%v), want %+v or %+v", tag, info, err, before, after)
	}
}

func (a *actor) awaitTag(tag string) (info api.Snapshot, err error) {
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		err = a.ask("look at "+tag, func(ctx context.Context, c *client.Client) (err error) {
			info, err = c.Snapshot(ctx, tag)
			return err
		})
		if info.Status != api.SnapshotWriting {
			break
		}
	}
	return info, err
}

// resolve learns how a branch ended that was acknowledged while it was being
// written, and reports whether the tag exists.
func (a *actor) resolve(tag string) bool {
	s := a.tags[tag]
	if s == nil || s.mayFail == nil {
		return s != nil
	}
	info, err := a.awaitTag(tag)
	if info.Status == api.SnapshotReady {
		s.hash, s.mayFail = info.ContentHash, nil
		return true
	}
	if cleaned := a.cleanups.Load() > s.cleanups && api.CodeOf(err) == api.CodeNotFound; !s.mayFail(info.Warning) || info.Status != api.SnapshotFailed && !cleaned {
		a.fail("the branch %s was acknowledged, and is %+v (%v)", tag, info, err)
	}
	a.count("promised branch failed")
	a.dropFailed(tag)
	return false
}

func (a *actor) dropFailed(tag string) {
	err := a.ask("remove the failed "+tag, func(ctx context.Context, c *client.Client) error {
		return c.RemoveSnapshot(ctx, tag, client.RemoveOptions{})
	})
	if err != nil && api.CodeOf(err) != api.CodeNotFound {
		a.fail("remove %s: %v", tag, err)
	}
	delete(a.tags, tag)
}

// listed returns the sandboxes that the daemon has for this actor.
func (a *actor) listed() (mine []api.Sandbox) {
	return slices.DeleteFunc(a.everyones(), func(s api.Sandbox) bool { return s.Labels["client"] != a.name })
}

func (a *actor) everyones() (all []api.Sandbox) {
	a.must("list the sandboxes", func(ctx context.Context, c *client.Client) (err error) {
		all, err = c.Sandboxes(ctx)
		return err
	})
	return all
}

func (a *actor) must(what string, f call) {
	if err := a.ask(what, f); err != nil {
		a.fail("%s: %v", what, err)
	}
}

func (a *actor) find(id string) *box {
	if i := slices.IndexFunc(a.boxes, func(b *box) bool { return b.id == id }); i >= 0 {
		return a.boxes[i]
	}
	return nil
}

// audit compares the daemon's lists with the model.
func (a *actor) audit() {
	states := map[string]string{}
	for _, s := range a.listed() {
		if states[s.ID] = s.State; a.find(s.ID) == nil {
			a.fail("the daemon has a sandbox that it shouldn't: %+v", s)
		}
	}
	for _, b := range slices.Clone(a.boxes) {
		if states[b.id] != b.state {
			a.settle(b, b.condition)
		}
	}
	for _, tag := range a.tagNames() {
		a.resolve(tag)
	}
	var list []api.Snapshot
	a.must("list the snapshots", func(ctx context.Context, c *client.Client) (err error) {
		list, err = c.Snapshots(ctx)
		return err
	})
	found := 0
	for _, s := range list {
		if want := a.tags[s.Tag]; want != nil && s.Status == api.SnapshotReady && s.ContentHash == want.hash {
			found++
		} else if strings.HasPrefix(s.Tag, a.name) || s.Status == api.SnapshotFailed && s.ContentHash != "" {
			a.fail("the list has %+v, want %+v", s, want)
		}
	}
	if found != len(a.tags) {
		a.fail("the list has %d of the snapshots %v", found, a.tags)
	}
}
