package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

const (
	maxBoxes, maxTags = 3, 3
	// These keep a guest's own disk from filling.
	maxLargeFiles, maxLargeMiB = 6, 3
)

var (
	whileRunning = []string{api.StateRunning}
	unlessFailed = []string{api.StateRunning, api.StateSuspended}
	always       = []string{api.StateRunning, api.StateSuspended, api.StateFailed}
)

// An operation reports false if the actor has nothing to do it to.
var operations = []struct {
	name   string
	weight int
	run    func(*actor) bool
}{
	{"write", 200, onBox((*actor).write)},
	{"store", 100, onBox((*actor).store)},
	{"sync", 60, onBox((*actor).sync)},
	{"read", 160, onBox((*actor).read)},
	{"inspect", 80, onBox(func(a *actor, b *box) bool { a.settle(b, b.condition); return true })},
	{"exec", 50, onBox((*actor).exec)},
	{"eval", 200, onBox((*actor).eval)},
	{"meddle", 50, (*actor).meddle},
	{"audit", 30, func(a *actor) bool { a.audit(); return true }},
	{"create", 30, (*actor).create},
	{"fork", 15, onBox((*actor).fork)},
	{"rollback", 20, onBox((*actor).rollback)},
	{"suspend", 20, onBox((*actor).suspend)},
	{"resume", 40, onBox((*actor).resume)},
	{"delete", 25, onBox((*actor).kill)},
	{"workspace", 40, (*actor).useWorkspace},
	{"branch", 45, onBox((*actor).branch)},
	{"tag", 20, onTag((*actor).copyTag)},
	{"share", 10, onTag((*actor).share)},
	{"rmi", 15, onTag((*actor).removeTag)},
	{"pack", 6, onTag((*actor).repack)},
	{"verify", 2, (*actor).verify},
	{"pool", 3, (*actor).pool},
	{"cleanup", 5, (*actor).cleanup},
}

// A fill is short, so the operations that a full disk can break get more weight during one.
var likelierWhenFull = []string{"store", "fork", "rollback", "suspend", "resume", "delete", "workspace", "branch", "pack"}

func (a *actor) step() {
	a.checkAfterFill()
	full := a.fills.inProgress()
	weights, sum := make([]int, len(operations)), 0
	for i, o := range operations {
		weights[i] = o.weight
		if full && slices.Contains(likelierWhenFull, o.name) {
			weights[i] *= 4
		}
		sum += weights[i]
	}
	for {
		i := 0
		for n := a.random.IntN(sum); n >= weights[i]; i++ {
			n -= weights[i]
		}
		if operations[i].run(a) {
			a.count(operations[i].name)
			return
		}
	}
}

// onBox mostly takes a sandbox that runs, as the others refuse nearly everything.
func onBox(f func(*actor, *box) bool) func(*actor) bool {
	return func(a *actor) bool {
		if len(a.boxes) == 0 {
			return false
		}
		b := pick(a, a.boxes...)
		if b.state != api.StateRunning {
			b = pick(a, a.boxes...)
		}
		return f(a, b)
	}
}

func onTag(f func(*actor, string) bool) func(*actor) bool {
	return func(a *actor) bool {
		if len(a.tags) == 0 {
			return false
		}
		tag := pick(a, a.tagNames()...)
		return a.resolve(tag) && f(a, tag)
	}
}

func (a *actor) anyTag() string     { return fmt.Sprint(a.name, "-", a.random.IntN(maxTags)) }
func (a *actor) tagNames() []string { return slices.Sorted(maps.Keys(a.tags)) }

func contentOf(mark string) string { return strings.Repeat(mark, 1+int(mark[len(mark)-1]-'0')*500) }

// A markWriter leaves a mark in a guest, and returns its checksum.
type markWriter func(ctx context.Context, s *client.Sandbox, mark string) (sum string, err error)

// mark has f leave a new mark. One whose call fails may land at any later time.
func (a *actor) mark(b *box, prefix string, f markWriter) bool {
	a.serial++
	mark := fmt.Sprint(prefix, a.name, "-", a.serial)
	a.mu.Lock()
	a.void[mark] = true
	a.mu.Unlock()
	var sum string
	err := a.change(b, "leave "+mark+" in", b.condition, whileRunning, func(ctx context.Context, s *client.Sandbox) (err error) {
		sum, err = f(ctx, s, mark)
		return err
	})
	if err == nil {
		b.contents = b.with(mark)
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.void, mark)
		a.written[mark] = sum
	}
	return true
}

func (a *actor) write(b *box) bool {
	return a.mark(b, smallPrefix, func(ctx context.Context, s *client.Sandbox, mark string) (string, error) {
		content := contentOf(mark)
		_, err := s.WriteFile(ctx, markDir+mark, strings.NewReader(content), client.FileOptions{})
		return fmt.Sprint(crc32.ChecksumIEEE([]byte(content))), err
	})
}

// store writes a large file of random bytes, and syncs that file alone.
func (a *actor) store(b *box) bool {
	if len(b.marks.withPrefix(largePrefix)) >= maxLargeFiles {
		return false
	}
	mib := fmt.Sprint(1 + a.random.IntN(maxLargeMiB))
	return a.mark(b, largePrefix, func(ctx context.Context, s *client.Sandbox, mark string) (string, error) {
		printed, err := a.probe(ctx, s, "store", markDir+mark, mib)
		return strings.TrimSpace(printed), err
	})
}

// sync syncs all of a guest's files, and reads them back from its disk.
func (a *actor) sync(b *box) bool {
	err := a.change(b, "sync", running(b.afterSync()), whileRunning, func(ctx context.Context, s *client.Sandbox) error {
		return errorOf(a.probe(ctx, s, "sync"))
	})
	if err == nil {
		a.settle(b, b.condition)
	}
	return true
}

func (a *actor) eval(b *box) bool {
	return a.base == pythonTag && a.mark(b, evalPrefix, func(ctx context.Context, s *client.Sandbox, mark string) (string, error) {
		printed, err := a.python(ctx, s, fmt.Sprintf("%s.append(%q); print(marks[-1])", markList, mark))
		if err == nil && printed != mark+"\n" {
			a.fail("eval in %s printed %q, want %s", b.id, printed, mark)
		}
		return "", err
	})
}

func (a *actor) read(b *box) bool {
	files := b.marks.withPrefix(smallPrefix)
	if len(files) == 0 {
		return false
	}
	mark := pick(a, files...)
	_ = a.change(b, "read "+mark+" in", b.condition, whileRunning, func(ctx context.Context, s *client.Sandbox) error {
		got, err := s.ReadFile(ctx, markDir+mark)
		if err == nil && string(got) != contentOf(mark) {
			a.fail("%s in %s has %d bytes: %.80q", mark, b.id, len(got), got)
		}
		return err
	})
	return true
}

func (a *actor) echo(ctx context.Context, s *client.Sandbox) error {
	text := fmt.Sprint(a.random.Uint64())
	result, err := s.Exec(ctx, api.ExecRequest{Command: api.Command{Args: []string{"/probe", "cat"}}, Stdin: text})
	if err == nil && (result.Stdout != text || result.ExitCode != 0) {
		a.fail("cat in %s gave %+v for %q", s.ID, result, text)
	}
	return err
}

func (a *actor) exec(b *box) bool {
	_ = a.change(b, "exec in", b.condition, whileRunning, a.echo)
	return true
}

// meddle calls anyone's sandbox, whatever is being done to it.
func (a *actor) meddle() bool {
	all := a.everyones()
	if len(all) == 0 {
		return false
	}
	id := pick(a, all...).ID
	err := a.try("meddle with "+id, func(ctx context.Context, c *client.Client) error { return a.echo(ctx, c.Sandbox(id)) })
	if code := api.CodeOf(err); err != nil && code != api.CodeNotFound && code != api.CodeNotRunning && !errors.Is(err, errCut) && !errors.Is(err, errFull) {
		a.fail("exec in %s: %v (%s)", id, err, code)
	}
	return true
}

func (a *actor) options() api.CreateOptions {
	o := api.CreateOptions{Labels: map[string]string{"client": a.name}}
	if a.cgroups != nil && a.random.IntN(3) == 0 {
		o.MemoryLimitMiB = 2048
	}
	return o
}

// spawn makes a call that gives sandboxes, or none. Each must have one of the
// possible contents. It returns an error that neither a fill nor the kill of a child explains.
func (a *actor) spawn(what string, possible func() []contents, f func(context.Context, *client.Client, int) ([]*client.Sandbox, error)) error {
	strays, daemon, n := a.strayKills(), a.client(), 1+a.random.IntN(min(2, maxBoxes-len(a.boxes)))
	var children []*client.Sandbox
	err := a.try(what, func(ctx context.Context, c *client.Client) (err error) {
		children, err = f(ctx, c, n)
		return err
	})
	var ids []string
	for _, child := range children {
		ids = append(ids, child.ID)
	}
	if err == nil && len(ids) != n {
		a.fail("%s gave %d sandboxes, want %d", what, len(ids), n)
	} else if errors.Is(err, errCut) && a.client() != daemon { // only the reply may have been lost
		for _, s := range a.listed() {
			if a.find(s.ID) == nil {
				ids = append(ids, s.ID)
			}
		}
	}
	for _, id := range ids {
		a.settle(a.adopt(id, running(contents{})), allRunning(possible())...)
	}
	if errors.Is(err, errCut) || errors.Is(err, errFull) || a.strayKills() > strays {
		return nil
	}
	return err
}

func allRunning(possible []contents) (conditions []condition) {
	for _, m := range possible {
		conditions = append(conditions, running(m))
	}
	return conditions
}

func (a *actor) create() bool {
	if len(a.boxes) >= maxBoxes {
		return false
	}
	tag, possible := a.anyTag(), func() []contents { return []contents{{}} }
	if s := a.tags[tag]; s != nil { // it may still be being written
		possible = func() []contents { return []contents{s.contents} }
	} else if tag = a.base; tag == scratchTag && a.random.IntN(2) == 0 {
		tag, possible = sharedTag, func() []contents {
			a.mu.Lock()
			defer a.mu.Unlock()
			return a.shared
		}
	}
	err := a.spawn("create from "+tag, possible, func(ctx context.Context, c *client.Client, n int) ([]*client.Sandbox, error) {
		return c.Fork(ctx, tag, n, a.options())
	})
	if err != nil && (a.tags[tag] == nil || a.resolve(tag)) {
		a.fail("create from %s: %v", tag, err)
	}
	return true
}

func (a *actor) fork(b *box) bool {
	if len(a.boxes) >= maxBoxes || b.state == api.StateFailed {
		return false
	}
	err := a.spawn("fork "+b.id, func() []contents { return []contents{b.contents} }, func(ctx context.Context, c *client.Client, n int) ([]*client.Sandbox, error) {
		return c.Sandbox(b.id).Fork(ctx, n, api.CreateOptions{})
	})
	if err != nil && !a.wounded(b, err) {
		a.fail("fork %s: %v", b.id, err)
	}
	return true
}

func (a *actor) rollback(b *box) bool {
	tag, after := a.base, running(contents{})
	if own := a.anyTag(); a.resolve(own) {
		tag, after = own, running(a.tags[own].contents)
	}
	err := a.change(b, "roll back to "+tag, after, always, func(ctx context.Context, s *client.Sandbox) error { return errorOf(s.Rollback(ctx, tag)) })
	if err == nil {
		a.settle(b, b.condition)
	}
	return true
}

func (a *actor) suspend(b *box) bool {
	after, byName := suspended(b.contents), b.workspace && a.random.IntN(2) == 0
	err := a.changeBy(b, "suspend", after, unlessFailed, func(ctx context.Context, c *client.Client) error {
		if byName {
			return errorOf(c.SuspendWorkspace(ctx, a.name))
		}
		return errorOf(c.Sandbox(b.id).Suspend(ctx))
	})
	if b.workspace && errors.Is(err, errFull) { // its tag is written after it has been suspended
		a.settle(b, b.condition, after)
	}
	return true
}

func (a *actor) resume(b *box) bool {
	if b.state == api.StateRunning && a.random.IntN(10) > 0 {
		return false
	}
	resume := func(ctx context.Context, c *client.Client) error { return errorOf(c.Sandbox(b.id).Resume(ctx)) }
	if b.workspace {
		a.resumeWorkspace(b, "resume", resume)
	} else if a.changeBy(b, "resume", running(b.contents), unlessFailed, resume) == nil {
		a.settle(b, b.condition)
	}
	return true
}

func (a *actor) kill(b *box) bool {
	if b.workspace {
		a.killWorkspace(b)
	} else {
		_ = a.change(b, "delete", condition{state: stateGone}, always, func(ctx context.Context, s *client.Sandbox) error { return s.Kill(ctx) })
	}
	return true
}

func (a *actor) branch(b *box) bool {
	request := api.BranchRequest{Tag: a.anyTag(), Mode: pick(a, api.ModeLive, api.ModeLive, api.ModeDiff, api.ModeFull), Sync: a.random.IntN(4) == 0}
	after := b.condition
	if request.Sync {
		after.contents = b.afterSync()
	}
	next := &snapshot{contents: after.contents, cleanups: a.cleanupsEnded.Load()}
	if request.Replace = a.resolve(request.Tag); !request.Replace && a.random.IntN(2) == 0 {
		kills, scars, wounded, wasFull := a.daemonKills(), a.scarsOf(b.id), len(a.woundsOf(b.id)) > 0, a.fills.watch()
		request.Wait = new(false)
		next.mayFail = func(warning string) bool {
			lackedSpace := wasFull() && (warning == "" || strings.Contains(warning, "space"))
			return a.daemonKills() > kills || a.scarsOf(b.id) > scars || wounded || lackedSpace
		}
	}
	var info api.Snapshot
	what := fmt.Sprintf("branch to %s (%s, wait %t, sync %t)", request.Tag, request.Mode, request.Wait == nil, request.Sync)
	err := a.change(b, what, after, unlessFailed, func(ctx context.Context, s *client.Sandbox) (err error) {
		info, err = s.Branch(ctx, request)
		return err
	})
	if errors.Is(err, errFull) {
		a.checkTagUnchanged(request.Tag)
		return true
	} else if err != nil {
		a.settleTag(request.Tag, next)
		return true
	}
	if a.tags[request.Tag], next.hash = next, info.ContentHash; info.Status == api.SnapshotReady {
		next.mayFail = nil
	} else if info.Status != api.SnapshotWriting || request.Wait == nil {
		a.fail("the branch is %+v", info)
	}
	if a.random.IntN(2) == 0 { // otherwise its next call comes while the branch may still be written
		a.settle(b, b.condition)
	}
	return true
}

// retag makes a call that leaves a tag as after, where nil is absent.
func (a *actor) retag(what, tag string, after *snapshot, f call) {
	switch err := a.try(what, f); {
	case errors.Is(err, errCut):
		a.settleTag(tag, after)
	case errors.Is(err, errFull) && after != nil: // a removal needs no space
		a.checkTagUnchanged(tag)
	case err != nil:
		a.fail("%s: %v", what, err)
	case after == nil:
		delete(a.tags, tag)
	default:
		a.tags[tag] = after
	}
}

func (a *actor) copyTag(from string) bool {
	to := a.anyTag()
	request := api.CopyRequest{To: to, Replace: a.resolve(to)}
	a.retag("tag "+from+" as "+to, to, a.tags[from], func(ctx context.Context, c *client.Client) error {
		return errorOf(c.TagSnapshot(ctx, from, request))
	})
	return true
}

func (a *actor) share(tag string) bool {
	if a.base != scratchTag {
		return false
	}
	a.mu.Lock()
	a.shared = append(a.shared, a.tags[tag].contents)
	a.mu.Unlock()
	err := a.ask("share "+tag, func(ctx context.Context, c *client.Client) error {
		return errorOf(c.TagSnapshot(ctx, tag, api.CopyRequest{To: sharedTag, Replace: true}))
	})
	if err != nil && !errors.Is(err, errFull) {
		a.fail("share %s: %v", tag, err)
	}
	return true
}

func (a *actor) removeTag(tag string) bool {
	a.retag("remove "+tag, tag, nil, func(ctx context.Context, c *client.Client) error {
		return c.RemoveSnapshot(ctx, tag, client.RemoveOptions{Force: true})
	})
	return true
}

// repack takes a snapshot out of the store, and puts it back.
func (a *actor) repack(tag string) bool {
	var pack []byte
	a.must("pack "+tag, func(ctx context.Context, c *client.Client) error {
		r, err := c.Pack(ctx, tag, api.PackNotes{})
		if err == nil {
			defer r.Close()
			pack, err = io.ReadAll(r)
		}
		return err
	})
	packed := a.tags[tag]
	a.removeTag(tag)
	a.retag("unpack "+tag, tag, packed, func(ctx context.Context, c *client.Client) error {
		return errorOf(c.Unpack(ctx, bytes.NewReader(pack), api.ImportOptions{}))
	})
	return true
}

func (a *actor) verify() bool {
	var report api.Verified
	err := a.try("verify", func(ctx context.Context, c *client.Client) (err error) {
		report, err = c.Verify(ctx)
		return err
	})
	if err != nil && !errors.Is(err, errCut) || len(report.Problems) > 0 {
		a.fail("verify: %v: %+v", err, report)
	}
	return true
}

func (a *actor) cleanup() bool {
	a.cleanups.Add(1)
	defer a.cleanupsEnded.Add(1)
	a.must("cleanup", func(ctx context.Context, c *client.Client) error { return errorOf(c.Cleanup(ctx)) })
	return true
}

// pool changes nothing that a client may see.
func (a *actor) pool() bool {
	tag, n := pick(a, a.base, sharedTag), a.random.IntN(2)
	err := a.ask("pool "+tag, func(ctx context.Context, c *client.Client) error {
		if n == 0 {
			return c.RemovePool(ctx, tag)
		}
		return errorOf(c.SetPool(ctx, tag, api.PoolRequest{N: n}))
	})
	if n > 0 && errors.Is(err, errFull) {
		return true
	}
	if err != nil && (n > 0 || api.CodeOf(err) != api.CodeNotFound) {
		a.fail("pool %s: %v", tag, err)
	}
	return true
}

// finish proves that all which the actor has still works, and removes it.
func (a *actor) finish() {
	a.audit()
	for _, b := range slices.Clone(a.boxes) {
		a.settle(b, b.condition)
		for b.state == api.StateSuspended || b.workspace && b.state == api.StateFailed {
			a.resume(b)
		}
		if b.workspace {
			a.deleteWorkspace(b)
		}
		for b.state != stateGone {
			a.kill(b)
		}
	}
	for _, tag := range a.tagNames() {
		var children []*client.Sandbox
		a.must("create from "+tag, func(ctx context.Context, c *client.Client) (err error) {
			children, err = c.Fork(ctx, tag, 1, a.options())
			return err
		})
		b := a.adopt(children[0].ID, running(a.tags[tag].contents))
		for a.settle(b, b.condition); b.state != stateGone; {
			a.kill(b)
		}
		for a.tags[tag] != nil {
			a.removeTag(tag)
		}
	}
}
