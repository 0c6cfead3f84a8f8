package e2e

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	"github.com/creack/pty"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/pack"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/test/testenv"
)

// A traveller is a snapshot to move, with files that its children must have.
type traveller struct {
	tag   string
	files map[string]string
}

func layeredTraveller(t *testing.T) traveller {
	return traveller{layered.ready(t), map[string]string{"/from-gzip": "gzip", "/from-zstd": "zstd", "/from-plain": "plain"}}
}

func (tr traveller) checkChild(t *testing.T, d *daemon, options api.CreateOptions) {
	t.Helper()
	children, err := d.Fork(testenv.Context(t), tr.tag, 1, options)
	check(t, err)
	for path, want := range tr.files {
		got, err := children[0].ReadFile(testenv.Context(t), path)
		check(t, err)
		equal(t, path, string(got), want)
	}
}

func emptyHost(t *testing.T) *daemon {
	d := newHome(t)
	check(t, d.start("--ephemeral"))
	return d
}

func storeListing(t *testing.T, d *daemon) string { return listing(t, home.Home(d.home).StoreDir()) }

// failsWith returns the stderr of a command line that must fail.
func (d *daemon) failsWith(t *testing.T, says string, args ...string) string {
	t.Helper()
	got := d.try(t, nil, args...)
	if got.status != 1 || got.stdout != "" || !strings.Contains(got.stderr, says) {
		t.Errorf("forkd %q: got %+v, want a failure with %q", args, got, says)
	}
	return got.stderr
}

func TestPackOutlivesItsHomeAndCache(t *testing.T) {
	t.Parallel()
	tr, from, dir := layeredTraveller(t), newHome(t), t.TempDir()
	from.copySnapshot(t, tr.tag)
	check(t, from.start("--ephemeral"))
	for _, link := range []string{"a", "b", "c"} {
		from.link(t, tr.tag, link)
		tr.tag, tr.files["/"+link] = link, link
	}
	file := dir + "/a.pack"
	equal(t, "what pack prints", from.cli(t, "pack", "--tag", tr.tag, "--out", file), file)
	info, err := os.Stat(file)
	check(t, err)
	equal(t, "the pack's mode", info.Mode(), 0o600)
	equal(t, "the pack's folder", listing(t, dir), fmt.Sprintln("/a.pack", info.Size()))
	from.kill()
	check(t, os.RemoveAll(from.home))

	to := newHome(t)
	to.env = []string{"FORKD_CACHE=" + t.TempDir()}
	check(t, to.start("--ephemeral"))
	var snapshot api.Snapshot
	decode(t, to.cli(t, "unpack", file, "--json"), &snapshot)
	equal(t, "the snapshot", fmt.Sprint(snapshot.Tag, snapshot.Bootable), fmt.Sprint(tr.tag, true))
	tr.checkChild(t, to, api.CreateOptions{})
}

// withStandIns returns a home whose snapshots, a and b, are small and can't
// boot. They serve for all that doesn't depend on a guest.
func withStandIns(t *testing.T) *daemon {
	d := newHome(t)
	s, err := store.Open(home.Home(d.home).StoreDir())
	check(t, err)
	txn := s.Begin()
	for _, tag := range []string{"a", "b"} {
		blob, err := txn.PutBytes([]byte(strings.Repeat(tag, 100)))
		check(t, err)
		zeros, err := txn.PutPages(store.Zeros(128<<20), func(func(int64, []byte) error) error { return nil })
		check(t, err)
		id, err := txn.PutManifest(store.Manifest{
			Settings: store.Settings{VCPUs: 1, MemoryMiB: 128}, Kernel: blob, Initramfs: blob, State: blob, Hot: blob, Disk: zeros, Memory: zeros,
		})
		check(t, err)
		check(t, s.Tag(store.Key{Tenant: store.DefaultTenant, Name: tag}, id, false))
	}
	txn.Close()
	scratch.ready(t) // the engine's self-test is in the cache after this
	return d
}

func TestPackThroughPipesAndOverTags(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	d, dir := withStandIns(t), t.TempDir()
	check(t, d.start("--ephemeral"))
	piped := d.try(t, nil, "pack", "--tag", "a", "--out", "-", "--description", "a note")
	contains(t, piped.stderr, "Packing a", "Packed a")
	equal(t, "unpack from a pipe", d.try(t, strings.NewReader(piped.stdout), "unpack", "-", "--tag", "copy").stdout, "copy\n")
	file := writeFile(t, dir+"/a.pack", piped.stdout)
	equal(t, "the same snapshot again", d.cli(t, "unpack", file), "a")
	d.failsWith(t, "--force", "unpack", file, "--tag", "b")
	d.cli(t, "unpack", file, "--tag", "b", "--force")
	equal(t, "the replaced snapshot", manifestOf(t, d, "b").path, manifestOf(t, d, "a").path)

	before := listing(t, dir)
	d.failsWith(t, "no snapshot", "pack", "--tag", "absent", "--out", file)
	d.failsWith(t, "both need stdout", "pack", "--tag", "a", "--out", "-", "--json")
	equal(t, "the folder after failed packs", listing(t, dir), before)
	screen, _ := d.onTerminal(t, nil, "pack", "--tag", "a", "--out", "-")
	contains(t, screen, "not for a terminal")

	for _, tag := range []string{"../x", "/abs", "a/b", "", strings.Repeat("a", 65)} {
		for _, args := range [][]string{{"pack"}, {"unpack", file}, {"push", "127.0.0.1:1/x"}, {"pull", "127.0.0.1:1/x"}} {
			d.failsWith(t, "not a valid tag", append(args, "--tag", tag)...)
		}
		for _, r := range [][3]string{
			{"GET", "/v1/snapshots/" + url.PathEscape(tag) + "/pack"},
			{"POST", "/v1/snapshots/" + url.PathEscape(tag) + "/push", `{"target": "127.0.0.1:1/x"}`},
			{"POST", "/v1/packs?tag=" + url.QueryEscape(tag), piped.stdout},
			{"POST", "/v1/pulls", fmt.Sprintf(`{"source": "127.0.0.1:1/x", "tag": %q}`, tag)},
		} {
			if optional := !strings.Contains(r[1], "snapshots"); tag == "" && optional {
				continue
			}
			if status, reply := shared.request(t, shared.Token(), r[0], r[1], r[2]); status != http.StatusBadRequest || !strings.Contains(reply, "tag") {
				t.Errorf("%s %s: got %d %s", r[0], r[1], status, reply)
			}
		}
	}
}

// onTerminal runs a command line, types an answer at each prompt, and returns
// the screen and the status.
func (d *daemon) onTerminal(t *testing.T, answers []string, args ...string) (string, int) {
	t.Helper()
	cmd := d.command(testenv.Context(t), args...)
	terminal, err := pty.Start(cmd)
	check(t, err)
	defer terminal.Close()
	var screen strings.Builder
	prompts := bufio.NewReader(io.TeeReader(terminal, &screen))
	for _, answer := range answers {
		_, err := prompts.ReadString(':')
		check(t, err)
		_, err = terminal.WriteString(answer + "\r")
		check(t, err)
	}
	_, _ = io.Copy(io.Discard, prompts) // a terminal ends with an error
	_ = cmd.Wait()
	return screen.String(), cmd.ProcessState.ExitCode()
}

func TestPackWithAPassphrase(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	d, dir := withStandIns(t), t.TempDir()
	file := dir + "/a.pack"
	screen, _ := d.onTerminal(t, []string{"sesame", "seasame"}, "pack", "--tag", "a", "--encrypt", "--out", file)
	contains(t, screen, "differ")

	// This starts the daemon, which must not inherit the passphrase.
	cmd := d.command(testenv.Context(t), "pack", "--tag", "a", "--encrypt", "--out", file)
	cmd.Env = append(cmd.Env, "FORKD_PASSPHRASE=sesame")
	equal(t, "pack's status", finish(t, cmd).status, 0)
	running, _, err := home.Home(d.home).Daemon()
	check(t, err)
	equal(t, "whether the daemon has it", strings.Contains(readFile(t, fmt.Sprintf("/proc/%d/environ", running.PID)), "sesame"), false)

	screen, status := d.onTerminal(t, []string{"wrong"}, "unpack", file)
	contains(t, fmt.Sprint(status, " ", screen), "1 Passphrase:", "passphrase is wrong")
	equal(t, "unpack", d.cli(t, "unpack", file, "--tag", "copy", "--passphrase-file", writeFile(t, dir+"/secret", "\ufeffsesame\r\n")), "copy")
}

func sameSnapshot(t *testing.T, from, to *daemon, tag string) {
	t.Helper()
	equal(t, "the manifest", readFile(t, manifestOf(t, to, tag).path), readFile(t, manifestOf(t, from, tag).path))
	to.cli(t, "verify", tag)
}

func TestPackEncryptedThroughAURL(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	from, to, dir := withStandIns(t), emptyHost(t), t.TempDir()
	bucket := httptest.NewServer(packtest.Bucket())
	defer bucket.Close()
	var keys [3]*age.X25519Identity
	for i := range keys {
		var err error
		keys[i], err = age.GenerateX25519Identity()
		check(t, err)
		writeFile(t, fmt.Sprint(dir, "/key", i), "\ufeff# made on Windows\r\n"+keys[i].String()+"\r\n")
	}
	plain := bucket.URL + "/a.pack"
	signed := plain + packtest.Signature
	pushed := from.try(t, nil, "push", "--tag", "a", signed, "--json", "--encrypt",
		"--recipient", keys[0].Recipient().String(), "--recipients-file", writeFile(t, dir+"/team", keys[1].Recipient().String()+"\r\n"))
	contains(t, pushed.stdout, `"encrypted": true`, `"location": "`+plain+`"`)

	said := pushed.stderr + to.failsWith(t, "give --identity", "pull", signed) +
		to.failsWith(t, "not to any of these", "pull", signed, "--identity", dir+"/key2") +
		to.failsWith(t, "403 Forbidden", "pull", plain+"?old=secret")
	pulled := to.try(t, nil, "pull", signed, "--identity", dir+"/key1")
	equal(t, "what pull prints", pulled.stdout, "a\n")
	if said += pulled.stderr; strings.Contains(said, "secret") {
		t.Errorf("a URL's query was shown: %s", said)
	}
	sameSnapshot(t, from, to, "a")
}

func TestPackThroughARegistry(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	from, to := withStandIns(t), emptyHost(t)
	check(t, from.start("--ephemeral"))
	r := packtest.StartRegistry(t, api.RegistryAuth{Username: "ann", Password: "sesame"})
	target := r.Host + "/team/snapshot:v1"
	from.failsWith(t, "docker login "+r.Host, "push", "--tag", "a", target)
	from.failsWith(t, "can't be encrypted", "push", "--tag", "a", "--encrypt", target)

	// Both daemons are running already, so only the CLI has the login.
	config := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.Host, base64.StdEncoding.EncodeToString([]byte("ann:sesame")))
	from.env = []string{"DOCKER_CONFIG=" + filepath.Dir(writeFile(t, t.TempDir()+"/config.json", config))}
	to.env = from.env
	var pushed api.PushResult
	decode(t, from.cli(t, "push", "--tag", "a", target, "--json"), &pushed)
	equal(t, "uploads, with the config", r.Uploads(), pushed.Layers+1)
	equal(t, "what pull prints", to.cli(t, "pull", target), "a")
	equal(t, "downloads, with the config", r.Downloads(), pushed.Layers+1)
	sameSnapshot(t, from, to, "a")

	contains(t, to.try(t, nil, "pull", pushed.Reference, "--tag", "again").stderr, "Pulling 0 of")
	equal(t, "downloads for a snapshot that it has", r.Downloads(), 1)
	equal(t, "the other host's push", to.cli(t, "push", "--tag", "a", r.Host+"/team/snapshot:v2"), pushed.Reference)
	equal(t, "its uploads", r.Uploads(), 0)
}

// foreignPack returns a pack of a shared snapshot that claims another engine.
func foreignPack(t *testing.T, tag string) []byte {
	d := &daemon{home: t.TempDir()}
	d.copySnapshot(t, tag)
	s, err := store.Open(home.Home(d.home).StoreDir())
	check(t, err)
	defer s.Close()
	txn, key, manifest := s.Begin(), store.Key{Tenant: store.DefaultTenant, Name: tag}, manifestOf(t, d, tag).Manifest
	defer txn.Close()
	manifest.Platform.Engine = "elsewhere"
	id, err := txn.PutManifest(manifest)
	check(t, err)
	check(t, s.Tag(key, id, true))
	e, err := s.Export(key)
	check(t, err)
	defer e.Close()
	var out bytes.Buffer
	check(t, pack.Write(t.Context(), &out, e, api.PackNotes{}))
	return out.Bytes()
}

func TestPackDamagedOrFromAnotherEngine(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	tr, to, file := layeredTraveller(t), emptyHost(t), t.TempDir()+"/a.pack"
	good, before := string(foreignPack(t, tr.tag)), storeListing(t, to)
	middle := len(good) / 20
	for _, c := range [][2]string{
		{good[:middle], "cut short"},
		{good[:middle] + string([]byte{^good[middle]}) + good[middle+1:], "damaged"},
		{"junk" + good, "not a pack"}, // refused while most of it has yet to be sent
	} {
		to.failsWith(t, c[1], "unpack", writeFile(t, file, c[0]))
		equal(t, "the store", storeListing(t, to), before)
	}

	got := to.try(t, strings.NewReader(good), "unpack", "-")
	equal(t, "unpack's status", got.status, 0)
	contains(t, got.stderr, "made on the engine elsewhere", "fork --cold --tag "+tr.tag)
	_, err := to.Fork(testenv.Context(t), tr.tag, 1, api.CreateOptions{})
	refused(t, err, api.CodeIncompatible, "elsewhere")
	tr.checkChild(t, to, api.CreateOptions{Cold: true})
}
