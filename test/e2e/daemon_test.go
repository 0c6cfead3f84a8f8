package e2e

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/test/testenv"
)

var itoa = strconv.Itoa

func decode(t *testing.T, text string, into any) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), into); err != nil {
		t.Fatalf("decode %q: %v", text, err)
	}
}

// request calls the daemon without the client.
func (d *daemon) request(t *testing.T, token, method, path, body string) (status int, reply string) {
	t.Helper()
	r, err := http.NewRequestWithContext(testenv.Context(t), method, d.URL()+path, strings.NewReader(body))
	check(t, err)
	r.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultTransport.RoundTrip(r)
	check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check(t, err)
	return response.StatusCode, string(text)
}

func TestEveryRouteNeedsTheToken(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	info, err := os.Stat(home.Home(shared.home).TokenFile())
	check(t, err)
	equal(t, "the token's mode", info.Mode(), 0o600)
	status, reply := shared.request(t, "", "GET", "/healthz", "")
	equal(t, "health", fmt.Sprint(status, reply), "200{\"ok\":true}\n")

	var document struct{ Paths map[string]map[string]any }
	_, reply = shared.request(t, shared.Token(), "GET", "/openapi.json", "")
	decode(t, reply, &document)
	contains(t, reply, `"/v1/sandboxes/{id}/exec"`, `"snapshot_tag"`)
	document.Paths["/metrics"], document.Paths["/openapi.json"] = document.Paths["/version"], document.Paths["/version"]
	delete(document.Paths, "/healthz")
	for path, methods := range document.Paths {
		for method := range methods {
			for _, token := range []string{"", shared.Token() + "x"} {
				status, _ := shared.request(t, token, strings.ToUpper(method), strings.NewReplacer("{", "", "}", "").Replace(path), "{}")
				equal(t, method+" "+path, status, http.StatusUnauthorized)
			}
		}
	}
}

func TestRepliesOnTheWire(t *testing.T) {
	onOneEngine(t)
	tag := scratch.ready(t)
	status, reply := shared.request(t, shared.Token(), "POST", "/v1/sandboxes", `{"snapshot_tag": "scratch", "n": 1, "per_child_netns": false}`)
	var created []map[string]any
	decode(t, reply, &created)
	remove(t, shared.Sandbox(created[0]["id"].(string)))
	equal(t, "the status", status, http.StatusCreated)
	contains(t, reply, `"snapshot_tag":"`+tag, `"created_at_unix"`, `"pid"`, `"netns":null`, `"guest_addr"`, `"engine":"`+engineName, `"state":"running"`)
	path := "/v1/sandboxes/" + created[0]["id"].(string)

	for _, c := range []struct {
		method, path, body string
		status             int
		says               string
	}{
		{"POST", path + "/ping", "", 200, `{"pong":true,"pid":1}`},
		{"POST", path + "/exec", `{"args": ["/probe", "cpus"], "timeout_secs": 300}`, 200, `{"stdout":"2\n","stderr":"","truncated":false,"exit_code":0,"timed_out":false}`},
		{"GET", "/version", "", 200, `"api":"v1","engine":"` + engineName},
		{"GET", "/metrics", "", 200, "forkd_sandboxes_active 1\n"},
		{"GET", "/v1/snapshots/scratch/info", "", 200, `"status":"ready","bootable":true`},
		{"POST", "/v1/snapshots", `{"tag": "scratch", "image": "unused"}`, 409, `"code":"conflict"`},
		{"POST", path + "/exec", `{"args": "ls"}`, 400, `body.args: expected array","code":"invalid_request"`},
		{"POST", path + "/exec", `{"args": ["ls"], "colour": 1}`, 400, "colour"},
		{"POST", path + "/exec", `{"args": [`, 400, `"code":"invalid_request"`},
		{"PUT", path + "/files?path=/f&mode=999", "", 400, "octal"},
		{"PUT", path + "/files/tar?path=/d", strings.Repeat("not a tar", 100), 400, "bad tar stream"},
		{"POST", "/v1/sandboxes", `{"snapshot_tag": "absent"}`, 404, `"code":"not_found"`},
		{"GET", "/v1/sandboxes/absent", "", 404, `"code":"not_found"`},
		{"GET", "/nowhere", "", 404, `"code":"not_found"`},
		{"PUT", "/v1/sandboxes", "", 405, `"code":"bad_method"`},
		{"DELETE", path, "", 204, ""},
		{"DELETE", path, "", 404, `"code":"not_found"`},
	} {
		status, reply := shared.request(t, shared.Token(), c.method, c.path, c.body)
		if status != c.status || !strings.Contains(reply, c.says) {
			t.Errorf("%s %s %.40s: got %d %s, want %d and %s", c.method, c.path, c.body, status, reply, c.status, c.says)
		}
	}
}

func TestBadTagsAreRefusedEverywhere(t *testing.T) {
	before := storeListing(t, shared)
	for _, tag := range []string{"../x", "/abs", "a/b", "", "..", strings.Repeat("a", 65), "a\n"} {
		quoted, _ := json.Marshal(tag)
		for _, r := range [][3]string{
			{"POST", "/v1/snapshots", `{"image": "unused", "tag": ` + string(quoted) + "}"},
			{"POST", "/v1/builds", `{"image": "unused", "tag": ` + string(quoted) + "}"},
			{"POST", "/v1/sandboxes", `{"snapshot_tag": ` + string(quoted) + "}"},
			{"GET", "/v1/snapshots/" + url.PathEscape(tag) + "/info"},
			{"POST", "/v1/snapshots/unused/tag", `{"to": ` + string(quoted) + "}"},
			{"POST", "/v1/snapshots/unused/compact", `{"to": ` + string(quoted) + "}"},
			{"POST", "/v1/snapshots/" + url.PathEscape(tag) + "/compact", `{"to": "unused"}`},
			{"POST", "/v1/verify", `{"tags": [` + string(quoted) + "]}"},
			{"POST", "/v1/workspaces", `{"snapshot_tag": "unused", "name": ` + string(quoted) + "}"},
			{"POST", "/v1/workspaces", `{"name": "unused", "snapshot_tag": ` + string(quoted) + "}"},
			{"POST", "/v1/workspaces/" + url.PathEscape(tag) + "/resume"},
			{"DELETE", "/v1/snapshots/" + url.PathEscape(tag)},
		} {
			if status, reply := shared.request(t, shared.Token(), r[0], r[1], r[2]); status != http.StatusBadRequest || !strings.Contains(reply, "tag") {
				t.Errorf("%q: got %d %s", r, status, reply)
			}
		}
	}
	for _, args := range [][]string{
		{"from-image", "unused", "--tag", "../x"}, {"snapshot", "--rootfs", "unused", "--tag", ""}, {"fork", "--tag", "/abs"},
		{"fork", "--tag", "a/b", "--", "true"}, {"run", "--tag", "a/b", "--", "true"}, {"rmi", "../x"}, {"kill", "--tag", ""},
		{"snapshot-diff", "--from", "../x", "--tag", "unused"}, {"snapshot-diff", "--from", "unused", "--tag", "a/b"}, {"snapshot-info", "/abs"},
		{"snapshot-compact", "--from", "unused", "--to", ""}, {"tag", "a/b", "unused"}, {"tree", "../x"}, {"verify", "../x"},
	} {
		if got := shared.try(t, nil, args...); got.status == 0 || !strings.Contains(got.stderr, "not a valid tag") {
			t.Errorf("%q: %+v", args, got)
		}
	}
	equal(t, "the store", storeListing(t, shared), before)
}

// withScratch starts a daemon of the test's own, which has that snapshot.
func withScratch(t *testing.T, flags ...string) *daemon {
	d := newHome(t)
	d.copySnapshot(t, scratch.ready(t))
	check(t, d.start(flags...))
	return d
}

func TestSandboxesOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t)
	children, err := d.Fork(ctx, scratch.tag, 6, api.CreateOptions{Labels: map[string]string{"a": "b"}})
	check(t, err)
	cat, err := children[0].Start(ctx, api.ProcessRequest{Command: probe("cat"), OpenStdin: true})
	check(t, err)
	contains(t, d.try(t, nil, "serve").stderr, "another daemon")

	d.kill()
	check(t, syscall.Kill(children[2].PID, syscall.SIGKILL))
	check(t, d.start())
	_, err = d.Fork(ctx, scratch.tag, 5, api.CreateOptions{})
	check(t, err)
	check(t, d.RemoveSnapshot(ctx, scratch.tag, client.RemoveOptions{}))
	check(t, d.Sandbox(children[0].ID).WriteStdin(ctx, cat.PID, strings.NewReader("still here"), false))
	readUntil(t, d.Sandbox(children[0].ID), cat.PID, 0, "still here")
	list, err := d.Sandboxes(ctx)
	check(t, err)
	equal(t, "sandboxes", len(list), 11)
	equal(t, "an adopted one's label", list[0].Labels["a"], "b")
	for _, info := range list {
		if _, err := d.Sandbox(info.ID).Ping(ctx); info.ID == children[2].ID {
			refused(t, err, api.CodeNotRunning)
		} else {
			check(t, err)
		}
	}

	contains(t, d.try(t, nil, "stop").stderr, "left for the next daemon: 11", children[0].ID+", of scratch, runs on")
	d.cli(t, "ping", children[0].ID)
	d.cli(t, "stop", "--all")
	equal(t, "the run folder", listing(t, home.Home(d.home).RunDir()), "")
	if _, err := os.Stat(blobPath(d, manifestOf(t, shared, scratch.tag).Memory.Layers[0])); err == nil {
		t.Error("the removed snapshot's memory outlived its last sandbox")
	}
}

func TestCapacityAndCancelledCreates(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral", "--max-sandboxes", "4", "--spares", "0")
	children, err := d.Fork(ctx, scratch.tag, 4, api.CreateOptions{})
	check(t, err)
	refused(t, second(d.Fork(ctx, scratch.tag, 1, api.CreateOptions{})), api.CodeCapacity, "--max-sandboxes")
	check(t, children[0].Kill(ctx))
	equal(t, "jobs that take turns", d.try(t, nil, "fork", "--tag", scratch.tag, "-n", "3", "--", "/probe", "cpus").stderr, "3 passed, 0 failed\n")
	d.cli(t, "kill", "--all")

	count := func(dir string) int {
		entries, _ := os.ReadDir(dir)
		return len(entries)
	}
	descriptors, run := fmt.Sprintf("/proc/%d/fd", d.cmd.Process.Pid), home.Home(d.home).RunDir()
	before, stored := count(descriptors), storeListing(t, d)
	unmountable := api.CreateOptions{Volumes: []api.Volume{{HostPath: t.TempDir(), GuestPath: "/probe/below"}}}
	for round := range 25 { // of 4 children each
		leaving, leave := context.WithCancel(ctx)
		if round%5 == 0 {
			refused(t, second(d.Fork(ctx, scratch.tag, 4, unmountable)), api.CodeInvalid, "/probe")
		} else {
			// A boot is so slow that none ends first.
			go func() { _, _ = d.Fork(leaving, scratch.tag, 4, api.CreateOptions{Cold: true}) }()
			eventually(t, "children are starting", func() bool { return count(run) > 0 })
		}
		leave()
		eventually(t, "there is room for all again", func() bool {
			return count(run) == 0 && api.CodeOf(second(d.Fork(ctx, "absent", 4, api.CreateOptions{}))) == api.CodeNotFound
		})
	}
	eventually(t, "all that they held is free", func() bool {
		tasks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", d.cmd.Process.Pid))
		for _, task := range tasks {
			if pids, _ := os.ReadFile(task); len(pids) > 0 {
				return false
			}
		}
		return count(descriptors) <= before
	})
	equal(t, "the store", storeListing(t, d), stored)
}

// replace puts a file in the place of a blob that another home shares.
func replace(t *testing.T, path, content string) {
	check(t, os.Remove(path))
	writeFile(t, path, content)
}

func TestDamagedSnapshotIsNamed(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral")
	children, err := d.Fork(ctx, scratch.tag, 1, api.CreateOptions{})
	check(t, err)
	stored := manifestOf(t, d, scratch.tag)
	state := blobPath(d, stored.State)
	whole := readFile(t, state)
	for says, content := range map[string]string{"altered": "x" + whole[1:], "bytes, not": whole[1:]} {
		replace(t, state, content)
		_, err = d.Fork(ctx, scratch.tag, 1, api.CreateOptions{})
		refused(t, err, api.CodeCorrupt, says, "forkd rmi")
	}
	info, err := d.Snapshot(ctx, scratch.tag)
	check(t, err)
	equal(t, "the status", info.Status, api.SnapshotFailed)
	check(t, d.RemoveSnapshot(ctx, scratch.tag, client.RemoveOptions{}))
	equal(t, "a child of the removed snapshot", execute(t, children[0], probe("hash", "/none")).Stdout, "missing\n")
}

func TestSnapshotOfAnotherEngineBootsCold(t *testing.T) {
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral")
	forkAs := func(tag, engine, version string) error {
		manifest := manifestOf(t, d, scratch.tag).Manifest
		manifest.Platform.Engine, manifest.Platform.Version = engine, version
		text, err := json.Marshal(manifest)
		check(t, err)
		id := store.Blob{Digest: store.Digest(fmt.Sprintf("sha256:%x", sha256.Sum256(text))), Size: int64(len(text))}
		writeFile(t, blobPath(d, id), string(text))
		text, err = json.Marshal(id)
		check(t, err)
		writeFile(t, filepath.Join(home.Home(d.home).StoreDir(), "tags", store.DefaultTenant, tag), string(text))
		_, err = d.Fork(ctx, tag, 1, api.CreateOptions{})
		return err
	}
	refused(t, forkAs("older", engineName, "0.1"), api.CodeIncompatible, "version 0.1 of "+engineName, "--cold")
	err := forkAs("foreign", "elsewhere", "1")
	refused(t, err, api.CodeIncompatible, "elsewhere", engineName, "--cold")
	var children []*client.Sandbox
	children, err = d.Fork(ctx, "foreign", 1, api.CreateOptions{Cold: true})
	check(t, err)
	put(t, children[0], "/cold", "booted")
	d.cli(t, "branch", children[0].ID, "--tag", "native")
	equal(t, "a cold child of its branch", get(t, d.child(t, "native", api.CreateOptions{Cold: true}), "/cold"), "booted")
	equal(t, "a warm child of its branch", get(t, d.child(t, "native", api.CreateOptions{}), "/cold"), "booted")
	d.cli(t, "rollback", children[0].ID, "--tag", "native")
	equal(t, "the unsynced file, after a rollback", get(t, children[0], "/cold"), "booted")
}
