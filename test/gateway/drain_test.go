package gateway

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/test/testenv"
)

func (c *cluster) cli(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.command(testenv.Context(t), append([]string{"--daemon-url", c.one.URL(), "--daemon-token", c.one.Token()}, args...)...).CombinedOutput()
	return fmt.Sprint(err, " ", string(out))
}

// report is what a gateway would be told now.
func (n *node) report(t *testing.T) (r hop.Report) {
	t.Helper()
	decode(t, send(t, http.MethodPost, n.URL()+hop.Prefix+string(hop.Poll), "0", "Authorization", "Bearer the-operator", hop.Header, hop.Hop{Own: true}.Encode()), "200", &r)
	return r
}

func (c *cluster) drain(t *testing.T) {
	ctx, a := testenv.Context(t), c.nodes[0]
	options := api.CreateOptions{
		Env: map[string]string{"A": "1"}, Labels: map[string]string{"b": "2"}, TTLSecs: new(int64(7000)),
		DeadlineUnix: time.Now().Unix() + 9000, Network: &api.Network{Mode: api.NetworkNone},
	}
	var busy, asleep *client.Sandbox
	var space api.Workspace
	var uploading sync.WaitGroup
	stalled, upload := io.Pipe()
	defer uploading.Wait()
	defer upload.Close()
	c.only(t, a, func() {
		made, err := c.one.as("red-token").Fork(ctx, base, 1, options)
		check(t, err)
		busy, asleep = made[0], fork(t, c.one.Client, base, 1)[0]
		space, err = c.one.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: base})
		check(t, err)
		check(t, errorOf(c.one.SetPool(ctx, base, api.PoolRequest{N: 1})))
		uploading.Go(func() { refused(t, errorOf(c.two.Unpack(ctx, stalled, api.ImportOptions{})), api.CodeBadPack) })
		eventually(t, "the node has begun the upload", func() bool { return t.Failed() || a.report(t).Busy == 1 })
	})
	if t.Failed() {
		return
	}
	refused(t, errorOf(c.two.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: base})), api.CodeConflict)
	write(t, busy, "busy")
	write(t, asleep, "asleep")
	write(t, c.two.Sandbox(*space.LiveSandboxID), "workspace")
	check(t, errorOf(a.Sandbox(asleep.ID).Branch(ctx, api.BranchRequest{Tag: "only-on-a"})))
	check(t, errorOf(asleep.Suspend(ctx)))
	process, err := busy.Start(ctx, api.ProcessRequest{Command: api.Command{Args: []string{"/probe", "cat"}}, OpenStdin: true})
	check(t, err)
	events := watch(t, c.two.as("red-token"))

	// Calls through the other gateway wait for the move, and none fails.
	elsewhere := c.two.as("red-token").Sandbox(busy.ID)
	calling, stop := context.WithCancel(ctx)
	var calls sync.WaitGroup
	calls.Go(func() {
		for ; calling.Err() == nil; time.Sleep(20 * time.Millisecond) {
			equal(t, "a ping during the drain", errorOf(elsewhere.Ping(ctx)), nil)
		}
	})
	// An upload that stalls holds up no move, but the drain waits for it.
	var waited string
	drained, err := c.one.Drain(ctx, "a", func(p api.Progress) {
		if strings.HasPrefix(p.Step, "Waiting") {
			host, err := a.Host(ctx)
			waited = fmt.Sprint(p.Step, "; sandboxes: ", host.Sandboxes, " ", err)
			upload.Close()
		}
	})
	stop()
	calls.Wait()
	check(t, err)
	contains(t, waited, "Waiting for 1 ", "sandboxes: 0 <nil>")
	equal(t, "its moves, pushes and problems", fmt.Sprint(len(drained.Moved), drained.Snapshots, drained.Problems), "3 1 []")
	contains(t, c.cli(t, "nodes"), "draining", "0 of 4")
	pools, err := a.Pools(ctx)
	check(t, err)
	equal(t, "pools on the drained node", len(pools), 0)
	eventually(t, "a watcher is told", func() bool { return t.Failed() || strings.Contains(events(), "sandbox.resumed") })
	equal(t, "what a watcher saw", events(), " watching change sandbox.suspended "+busy.ID+" change sandbox.resumed "+busy.ID)

	// With the node gone, a gateway that never knew it finds everything.
	a.Stop(syscall.SIGKILL)
	c.refresh(t) // its proxy still takes connections, so a gateway can't tell that a call never reached it
	fresh := c.startGateway(t, testenv.Patience)
	moved := fresh.as("red-token").Sandbox(busy.ID)
	info, err := moved.Info(ctx)
	check(t, err)
	if !reflect.DeepEqual(info.CreateOptions, busy.CreateOptions) || info.State != api.StateRunning || info.Node == "a" || info.CreatedAtUnixMS != busy.CreatedAtUnixMS {
		t.Errorf("it was %+v, and is %+v", busy.Sandbox, info)
	}
	reads(t, moved, "busy")
	processes, err := moved.Processes(ctx)
	check(t, err)
	equal(t, "its process runs on", slices.ContainsFunc(processes, func(p api.Process) bool { return p.PID == process.PID && p.Exit == nil }), true)
	changes, err := moved.Changes(ctx, client.ChangesOptions{Path: "/dev/shm"})
	check(t, err)
	equal(t, "its changes since the fork", fmt.Sprint(changes.Added), "["+note+"]")
	refused(t, errorOf(fresh.Sandbox(asleep.ID).Ping(ctx)), api.CodeNotRunning, "suspended")
	check(t, errorOf(asleep.Resume(ctx)))
	reads(t, asleep, "asleep")
	kill(t, asleep)
	refused(t, errorOf(c.two.Sandbox(asleep.ID).Info(ctx)), api.CodeNotFound)
	saved := fork(t, fresh.Client, "only-on-a", 1)[0]
	reads(t, saved, "asleep")
	now, err := fresh.SuspendWorkspace(ctx, "w")
	check(t, err)
	equal(t, "the workspace", now.ID, space.ID)
	check(t, errorOf(saved.Rollback(ctx, *now.CurrentStateTag)))
	reads(t, saved, "workspace")
	check(t, c.two.DeleteWorkspace(ctx, "w"))
	refused(t, errorOf(c.one.Snapshot(ctx, *now.CurrentStateTag)), api.CodeNotFound)
	pools, err = fresh.Pools(ctx)
	check(t, err)
	equal(t, "the cluster's pools", fmt.Sprint(len(pools), pools[0].N), "1 1")
	check(t, fresh.RemovePool(ctx, base))

	// The mark outlasts the daemon, unless it is asked not to.
	state := func() string {
		a.Stop(syscall.SIGKILL)
		a.start(t)
		c.awaitNodes(t)
		nodes, err := c.one.Nodes(ctx)
		check(t, err)
		return nodes[0].State
	}
	equal(t, "after a restart", state(), api.NodeDraining)
	contains(t, c.cli(t, "drain", "--undo", "a")+c.cli(t, "drain", "--until-restart", "a"), "<nil> <nil>")
	equal(t, "after a restart, with --until-restart", state(), api.NodeReady)

	// A workspace that has lost its machine moves too, with its files, and a sandbox with a volume says why it can't.
	kill(t, moved, saved)
	c.only(t, a, func() {
		space, err = c.one.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: base})
		check(t, err)
	})
	work := c.one.Sandbox(*space.LiveSandboxID)
	kill(t, work) // which only suspends it
	lost, err := work.Resume(ctx)
	check(t, err)
	check(t, errorOf(work.WriteFile(ctx, "/work", strings.NewReader("synced"), client.FileOptions{})))
	check(t, errorOf(work.Exec(ctx, api.ExecRequest{Command: api.Command{Args: []string{"/probe", "sync"}}})))
	check(t, syscall.Kill(lost.PID, syscall.SIGKILL))
	eventually(t, "the workspace is stale", func() bool {
		w, _ := c.one.Workspace(ctx, "w")
		return w.Status == api.WorkspaceStale
	})
	tied, err := a.Fork(ctx, base, 1, api.CreateOptions{Volumes: []api.Volume{{HostPath: t.TempDir(), GuestPath: "/v"}}})
	check(t, err)
	contains(t, c.cli(t, "drain", "a"), "exit status 1", "Moved 1 sandboxes, and pushed 0 snapshots", tied[0].ID+" has volumes")
	check(t, errorOf(c.two.Sandbox(tied[0].ID).Ping(ctx)))
	refused(t, errorOf(a.Workspace(ctx, "w")), api.CodeNotFound)
	synced, err := c.two.Sandbox(work.ID).ReadFile(ctx, "/work")
	check(t, err)
	equal(t, "the workspace's file", string(synced), "synced")
	check(t, c.two.DeleteWorkspace(ctx, "w"))
	contains(t, c.cli(t, "drain", "z"), "exit status 1", `no node "z"`)
}

// onCall has f happen in place of any node's call to a path.
func (c *cluster) onCall(path string, f func(*node)) {
	for _, n := range c.nodes {
		n.fault.Store(new(func(w http.ResponseWriter, r *http.Request, pass http.Handler) {
			if r.URL.Path == path {
				f(n)
				panic(http.ErrAbortHandler)
			}
			pass.ServeHTTP(w, r)
		}))
	}
}

// sent returns what a fault sends.
func sent[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-testenv.Context(t).Done():
		t.Fatal("no node was handed the sandbox")
	}
	return value
}

// brokenMoves breaks each call of a move, before and after it has had its effect.
func (c *cluster) brokenMoves(t *testing.T) {
	s := fork(t, c.one.Client, base, 1)[0]
	write(t, s, "kept")
	// settled returns the one node that has the sandbox.
	settled := func(what string) string {
		t.Helper()
		for _, n := range c.nodes {
			n.fault.Store(nil)
		}
		reads(t, c.two.Sandbox(s.ID), "kept") // it waits for the move to be settled
		eventually(t, "one node has it "+what, func() bool { return len(c.holders(t, api.Operator, s.ID)) == 1 })
		c.open(t, c.nodes...)
		return c.holders(t, api.Operator, s.ID)[0]
	}
	at := s.Node
	for _, fault := range []struct {
		call         string
		after, moves bool
	}{
		{"depart", false, false}, {"depart", true, false}, {"stage", true, false}, {"commit", false, false}, {"commit", true, false},
		{"arrive", false, false}, {"arrive", true, true}, {"conclude", false, true}, {"conclude", true, true},
	} {
		for _, n := range c.nodes {
			n.breakCalls("/v1/node/"+fault.call, fault.after)
		}
		drained, err := c.one.Drain(testenv.Context(t), at, nil)
		check(t, err)
		now := settled(fmt.Sprint("after ", fault))
		if (now != at) != fault.moves || (len(drained.Moved) == 1) != fault.moves || !fault.moves && len(drained.Problems) != 1 {
			t.Errorf("with %+v, it went from %s to %s: %+v", fault, at, now, drained)
		}
		at = now
	}

	// A drain that goes on, here for an upload, settles the moves that it has given up on.
	stalled, upload := io.Pipe()
	defer upload.Close()
	from := c.nodes[at[0]-'a']
	var uploading sync.WaitGroup
	c.only(t, from, func() {
		uploading.Go(func() {
			refused(t, errorOf(c.one.Unpack(testenv.Context(t), stalled, api.ImportOptions{})), api.CodeBadPack)
		})
		eventually(t, "the node has begun the upload", func() bool { return t.Failed() || from.report(t).Busy == 1 })
	})
	from.breakCalls("/v1/node/conclude", false)
	check(t, errorOf(c.one.Drain(testenv.Context(t), at, func(p api.Progress) {
		if strings.HasPrefix(p.Step, "Waiting") {
			from.fault.Store(nil)
			eventually(t, "the source forgets it during the drain", func() bool { return len(from.report(t).Moves) == 0 })
			upload.Close()
		}
	})))
	uploading.Wait()
	at = settled("after a long drain")

	// With nowhere to go, it isn't even suspended.
	from = c.nodes[at[0]-'a']
	c.only(t, from, func() {
		c.onCall("/v1/node/depart", func(*node) { t.Error("a move began, though no node has room") })
		contains(t, c.cli(t, "drain", at), "exit status 1", "room for 0 sandboxes")
	})
	equal(t, "its node after all others were closed", settled("with no room"), at)

	c.registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool { w.WriteHeader(http.StatusForbidden); return true })
	contains(t, c.cli(t, "drain", at), "exit status 1", s.ID, "cluster's registry", "drain it again")
	c.watchDownloads()
	equal(t, "its node after the registry refused", settled("without a registry"), at)

	// The target dies as it is handed the sandbox, and the source restarts. The call
	// that the target never got turns up after the move has been settled.
	late := make(chan func() int, 1)
	for _, n := range c.nodes {
		n.fault.Store(new(func(w http.ResponseWriter, r *http.Request, pass http.Handler) {
			if r.URL.Path != "/v1/node/arrive" {
				pass.ServeHTTP(w, r)
				return
			}
			var body strings.Builder
			check(t, r.Write(&body))
			_, parcel, _ := strings.Cut(body.String(), "\r\n\r\n")
			n.Stop(syscall.SIGKILL)
			late <- func() int {
				n.start(t)
				c.awaitNodes(t)
				equal(t, "its node after the target came back", settled("after the target died"), at)
				again, reply := httptest.NewRequest(r.Method, r.URL.Path, strings.NewReader(parcel)), httptest.NewRecorder()
				again.Header = r.Header
				pass.ServeHTTP(reply, again)
				return reply.Code
			}
			panic(http.ErrAbortHandler)
		}))
	}
	contains(t, c.cli(t, "drain", at), "exit status 1", "is lost")
	source := c.nodes[at[0]-'a']
	source.Stop(syscall.SIGKILL)
	source.start(t)
	refused(t, errorOf(source.Sandbox(s.ID).Resume(testenv.Context(t))), api.CodeConflict, "being moved")
	refused(t, source.Sandbox(s.ID).Kill(testenv.Context(t)), api.CodeConflict, "being moved")
	eventually(t, "a call says why it can't be served", func() bool {
		_, err := s.Ping(testenv.Context(t))
		refused(t, err, api.CodeNodeLost)
		return err == nil || strings.Contains(err.Error(), "was being handed to")
	})
	deliver := sent(t, late)
	equal(t, "the status of the late call", deliver(), http.StatusConflict)
	equal(t, "its holders", fmt.Sprint(c.holders(t, api.Operator, s.ID)), "["+at+"]")

	// A target that is gone for good.
	dead := make(chan *node, 1)
	c.onCall("/v1/node/arrive", func(n *node) { n.Stop(syscall.SIGKILL); dead <- n })
	contains(t, c.cli(t, "drain", at)+c.cli(t, "drain", "--undo", at), "exit status 1", "--force")
	equal(t, "a forced undo", c.cli(t, "drain", "--undo", "--force", at), "<nil> ")
	reads(t, s, "kept")
	sent(t, dead).start(t)
	c.awaitNodes(t)
	equal(t, "its node after a forced undo", settled("after a forced undo"), at)

	// The gateway dies in the middle, and another settles the move.
	doomed := c.startGateway(t, testenv.Patience)
	c.onCall("/v1/node/arrive", func(*node) { equal(t, "killing the gateway", doomed.process.Kill(), nil) })
	if _, err := doomed.Drain(testenv.Context(t), at, nil); err == nil {
		t.Error("a drain outlasted its gateway")
	}
	equal(t, "its node after the gateway died", settled("after the gateway died"), at)
	eventually(t, "the moves have left no tag", func() bool {
		tags := send(t, http.MethodGet, c.registry.URL+"/v2/team/forkd/tags/list", "", "Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte("cluster:secret")))
		return strings.Contains(tags, "-base") && !strings.Contains(tags, "transit-")
	})
}
