package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

// configured is withScratch with a configuration file.
func configured(t *testing.T, file string) *daemon {
	d := newHome(t)
	d.copySnapshot(t, scratch.ready(t))
	writeFile(t, home.Home(d.home).ConfigFile(), file)
	check(t, d.start())
	return d
}

func (d *daemon) tenant(t *testing.T, name string) *client.Client {
	return client.New(d.URL(), readFile(t, home.Home(d.home).TenantTokenFile(name)))
}

func tagsOf(t *testing.T, c *client.Client) string {
	t.Helper()
	snapshots, err := c.Snapshots(testenv.Context(t))
	check(t, err)
	var tags []string
	for _, s := range snapshots {
		tags = append(tags, s.Tag+map[bool]string{true: "(shared)"}[s.Shared]+strings.Join(s.Dependents, "<"))
	}
	return strings.Join(tags, " ")
}

func second[T any](_ T, err error) error { return err }

func TestTenantsAreKeptApart(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	folder := t.TempDir()
	ctx, d := testenv.Context(t), configured(t, fmt.Sprintf(
		"[tenants.red]\nshare = ['scr*']\nmax_sandboxes = 2\nmax_snapshots = 1\nallow_path = %q\n[tenants.blue]\nimages = true\nmax_store_mib = 1\nallow_path = 'absent'\n", folder))
	red, blue := d.tenant(t, "red"), d.tenant(t, "blue")
	seenByRed, seenByBlue := watch(t, red), watch(t, blue)
	d.cli(t, "tag", scratch.tag, "private")
	equal(t, "what each sees", tagsOf(t, red)+";"+tagsOf(t, blue), "scratch(shared);")

	children, err := red.Fork(ctx, scratch.tag, 1, api.CreateOptions{Volumes: []api.Volume{{HostPath: folder, GuestPath: "/v"}}})
	check(t, err)
	s := children[0]
	check(t, second(s.Branch(ctx, api.BranchRequest{Tag: "mine"})))
	equal(t, "what red and the operator see", tagsOf(t, red)+";"+tagsOf(t, d.Client), "mine scratch(shared);private scratch")
	equal(t, "the operator's sandboxes, and red's", d.cli(t, "ls", "-q")+";"+d.cli(t, "ls", "-q", "--tenant", "red"), ";"+s.ID)

	var document struct {
		Paths map[string]map[string]json.RawMessage
	}
	_, reply := d.request(t, blue.Token(), "GET", "/openapi.json", "")
	decode(t, reply, &document)
	fill := strings.NewReplacer("{id}", s.ID, "{tag}", "mine", "{pid}", "1", "{port}", "80", "{name}", "mine")
	for path, methods := range document.Paths {
		for method := range methods {
			if !strings.Contains(path, "{") {
				continue
			}
			// Whatever the route makes of the empty body, it can't tell red's from nobody's.
			status, reply := d.request(t, blue.Token(), strings.ToUpper(method), fill.Replace(path), "{}")
			others := strings.NewReplacer(s.ID, strings.Repeat("a", api.IDLength), "mine", "none")
			_, none := d.request(t, blue.Token(), strings.ToUpper(method), others.Replace(fill.Replace(path)), "{}")
			if status < 400 || others.Replace(reply) != none {
				t.Errorf("%s %s: got %d %s, and for nobody's %s", method, path, status, reply, none)
			}
		}
	}

	pack, err := red.Pack(ctx, "mine", api.PackNotes{})
	check(t, err)
	defer pack.Close()
	with := func(o api.CreateOptions) error { return second(s.Fork(ctx, 1, o)) }
	metrics, _ := d.request(t, red.Token(), "GET", "/metrics", "")
	equal(t, "red's metrics", metrics, http.StatusForbidden)
	for _, c := range []struct {
		err  error
		code api.Code
		says string
	}{
		{second(red.Fork(ctx, "private", 1, api.CreateOptions{})), api.CodeNotFound, "private"},
		{second(blue.Fork(ctx, "mine", 1, api.CreateOptions{})), api.CodeNotFound, "mine"},
		{second(red.Fork(ctx, scratch.tag, 2, api.CreateOptions{})), api.CodeCapacity, "max_sandboxes"},
		{second(s.Branch(ctx, api.BranchRequest{})), api.CodeCapacity, "max_snapshots"},
		{second(red.TagSnapshot(ctx, "mine", api.CopyRequest{To: "two"})), api.CodeCapacity, "max_snapshots"},
		{second(red.Unpack(ctx, strings.NewReader("x"), api.ImportOptions{})), api.CodeCapacity, "max_snapshots"},
		{second(red.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: "mine"})), api.CodeCapacity, "max_snapshots"},
		{second(red.SetPool(ctx, "mine", api.PoolRequest{N: 3})), api.CodeCapacity, "max_sandboxes"},
		{second(blue.Unpack(ctx, pack, api.ImportOptions{})), api.CodeCapacity, "max_store_mib"},
		{red.RemoveSnapshot(ctx, scratch.tag, client.RemoveOptions{}), api.CodeForbidden, "operator"},
		{second(blue.As("red").Sandboxes(ctx)), api.CodeForbidden, "operator"},
		{second(d.As("green").Sandboxes(ctx)), api.CodeNotFound, "green"},
		{second(red.Host(ctx)), api.CodeForbidden, "operator"},
		{with(allowing(api.HostName)), api.CodeForbidden, "private_network"},
		{with(api.CreateOptions{Volumes: []api.Volume{{HostPath: t.TempDir(), GuestPath: "/w"}}}), api.CodeForbidden, "allow_path"},
		{second(blue.Build(ctx, api.BuildRequest{Tag: "t", Rootfs: folder}, nil)), api.CodeForbidden, "allow_path"},
		{second(blue.Build(ctx, api.BuildRequest{Tag: "t", Image: "docker-daemon:a"}, nil)), api.CodeForbidden, "Docker"},
		{second(red.Build(ctx, api.BuildRequest{Tag: "t", Image: "127.0.0.1:1/a"}, nil)), api.CodeForbidden, "images"},
		{second(red.Pull(ctx, api.PullRequest{Source: "127.0.0.1:1/a"}, nil)), api.CodeForbidden, "images"},
		{second(red.Push(ctx, "mine", api.PushRequest{Target: "127.0.0.1:1/a"}, nil)), api.CodeForbidden, "images"},
	} {
		refused(t, c.err, c.code, c.says)
	}
	check(t, second(s.Branch(ctx, api.BranchRequest{Tag: "mine", Replace: true})))
	contains(t, strings.Join(strings.Fields(d.cli(t, "tenants")), " "), "blue 0 0 0 B of 1 MiB", "default 0 2", "red 1 of 2 1 of 1")
	own, err := red.Tenants(ctx)
	check(t, err)
	equal(t, "the tenants that red sees", len(own), 1)

	// An edit holds with no restart, and one that is broken changes nothing.
	file := home.Home(d.home).ConfigFile()
	writeFile(t, file, "[tenants.red]\nshare = '*'\nmax_store_mib = 1\nmax_mem_size_mib = 64\n")
	eventually(t, "blue's token is void", func() bool { return api.CodeOf(second(blue.Sandboxes(ctx))) == api.CodeUnauthorized })
	writeFile(t, file, "[tenants.red\n")
	eventually(t, "the broken file is reported", func() bool {
		check(t, second(red.Sandboxes(ctx)))
		return strings.Contains(d.log.String(), "line 1")
	})
	refused(t, second(s.Branch(ctx, api.BranchRequest{})), api.CodeCapacity, "max_store_mib")
	refused(t, second(red.Fork(ctx, "private", 1, api.CreateOptions{})), api.CodeForbidden, "max_mem_size_mib")
	d.cli(t, "rmi", "private")
	seenByRed.expect(t, "sandbox.created "+s.ID, "snapshot.writing mine", "snapshot.ready mine", "snapshot.writing mine", "snapshot.ready mine", "snapshot.removed private")

	check(t, os.Remove(file))
	check(t, os.Remove(home.Home(d.home).TokenFile()))
	d.cli(t, "stop", "--all")
	equal(t, "red's sandbox has ended", ended(s.PID), true)
	seenByBlue.expect(t, "")
	log := readFile(t, home.Home(d.home).AuditFile())
	contains(t, log, `"tenant":"red","change":"sandbox.created","id":"`+s.ID, `"tenant":"red","operator":true`, `"route":"GET /v1/sandboxes","status":401`)
	for _, token := range []string{d.Token(), red.Token(), blue.Token()} {
		if strings.Contains(log+d.log.String(), token) {
			t.Error("a log has a token")
		}
	}
}

func TestTenantCannotUseUpWhatTheOperatorNeeds(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, d := testenv.Context(t), configured(t, "max_requests = 2\n[tenants.red]\nshare = '*'\nmax_sandboxes = 1\nmax_snapshots = 2\n")
	red := d.tenant(t, "red")
	w, err := red.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "w", SnapshotTag: scratch.tag})
	check(t, err)
	refused(t, second(red.Build(ctx, api.BuildRequest{Tag: "t", From: scratch.tag}, nil)), api.CodeCapacity, "max_sandboxes")
	check(t, second(red.TagSnapshot(ctx, scratch.tag, api.CopyRequest{To: "one"})))
	refused(t, second(red.TagSnapshot(ctx, scratch.tag, api.CopyRequest{To: "two"})), api.CodeCapacity, "workspace")
	s := red.Sandbox(*w.LiveSandboxID)
	check(t, syscall.Kill(infoOf(t, s).PID, syscall.SIGKILL))
	eventually(t, "it has failed", func() bool { return infoOf(t, s).State == api.StateFailed })
	check(t, second(red.ResumeWorkspace(ctx, "w")))
	check(t, red.DeleteWorkspace(ctx, "w"))
	check(t, red.RemoveSnapshot(ctx, "one", client.RemoveOptions{}))
	check(t, second(red.SetPool(ctx, scratch.tag, api.PoolRequest{N: 1})))

	watch(t, red)
	watch(t, red)
	refused(t, second(red.Sandboxes(ctx)), api.CodeCapacity, "--max-requests")
	writeFile(t, home.Home(d.home).ConfigFile(), "")
	eventually(t, "red has no token", func() bool { return strings.Contains(d.cli(t, "tenants"), "red (no token)") })
	d.cli(t, "pool", "--tenant", "red", "--tag", scratch.tag, "-n", "0")
	refused(t, second(d.As("red").Sandboxes(ctx)), api.CodeNotFound, "no tenant")
}

// changes are those that a watcher has yet to expect. It is closed when the stream ends.
type changes chan api.Change

func watch(t *testing.T, c *client.Client) changes {
	seen, watching := make(changes, 1000), make(chan struct{})
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	go func() {
		defer close(seen)
		_ = c.Events(ctx, func(e api.Event) error {
			if e.Type == api.EventWatching {
				close(watching)
			} else {
				seen <- *e.Change
			}
			return nil
		})
	}()
	select {
	case <-watching:
	case <-seen:
		t.Fatal("the events didn't start")
	}
	return seen
}

// expect takes "" for the end of the stream.
func (seen changes) expect(t *testing.T, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		select {
		case c := <-seen:
			equal(t, "the next change", strings.TrimSpace(c.Kind+" "+c.ID+c.Tag+" "+c.Cause), want)
		case <-testenv.Context(t).Done():
			t.Fatalf("%s didn't come", want)
		}
	}
}
