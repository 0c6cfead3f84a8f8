package changeset_test

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	ct "github.com/forkd-go/forkd/internal/changeset/changesettest"
	"github.com/forkd-go/forkd/internal/tartree"
	"github.com/forkd-go/forkd/test/testenv"
)

var check = testenv.Check

func bundleOf(t *testing.T, c *changeset.Comparison) *changeset.Bundle {
	t.Helper()
	var stream bytes.Buffer
	check(t, c.WriteBundle(&stream))
	b, err := changeset.ReadBundle(&stream)
	check(t, err)
	t.Cleanup(func() { b.Close() })
	return b
}

// applyUnprivileged applies on a thread that has no capabilities, so that permissions bind root too.
func applyUnprivileged(b *changeset.Bundle, dir string, options changeset.ApplyOptions) (refused []string, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // the thread ends with the goroutine
		var none [2]unix.CapUserData
		if err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]); err == nil {
			refused, err = b.Apply(dir, options)
		}
	}()
	<-done
	return refused, err
}

// apply returns the conflicts. If there are any, it checks that nothing changed.
func apply(t *testing.T, b *changeset.Bundle, dir string, force bool) []string {
	t.Helper()
	before := ct.Describe(t, dir)
	refused, err := applyUnprivileged(b, dir, changeset.ApplyOptions{Force: force})
	if conflict, ok := errors.AsType[*changeset.ConflictError](err); ok {
		testenv.Equal(t, "the directory after a conflict", ct.Describe(t, dir), before)
		return conflict.Paths
	}
	check(t, err)
	testenv.Equal(t, "the links left out", len(refused), 0)
	return nil
}

func expectTree(t *testing.T, dir string, scripts ...string) {
	t.Helper()
	testenv.Equal(t, "the directory", ct.Describe(t, dir), ct.Describe(t, ct.Machine(t, scripts...)+ct.Root))
}

// A session is a sandbox and the histories that the daemon keeps in it.
type session struct {
	start, guest        string
	atStart, nowInGuest changeset.Histories
}

func newSession(t *testing.T, script string) *session {
	return &session{ct.Machine(t, script), ct.Machine(t, script), changeset.Histories{}, changeset.Histories{}}
}

// update changes a history by way of its file, so the one at the start stays as it was.
func (s *session) update(local string, change func(*changeset.History)) {
	name := changeset.HistoryName(local, ct.Root)
	h := changeset.NewHistory()
	if old := s.nowInGuest[name]; old != nil {
		h = changeset.DecodeHistory(old.Encode())
	}
	change(h)
	s.nowInGuest[name] = changeset.DecodeHistory(h.Encode())
}

func (s *session) upload(t *testing.T, local string, created bool) {
	t.Helper()
	var stream bytes.Buffer
	check(t, tartree.Pack(&stream, local))
	check(t, tartree.Unpack(bytes.NewReader(stream.Bytes()), s.guest+ct.Root, tartree.Self))
	upload, err := changeset.ScanUpload(&stream, changeset.NewCache(t.TempDir()))
	check(t, err)
	s.update(local, func(h *changeset.History) { h.AddUpload(ct.Root, upload, created) })
}

func (s *session) fork(t *testing.T) {
	s.start = t.TempDir()
	ct.Run(t, s.start, fmt.Sprintf("cp -a '%s%s' .", s.guest, ct.Root))
	s.atStart = maps.Clone(s.nowInGuest)
}

func (s *session) apply(t *testing.T, local string, force bool) []string {
	t.Helper()
	c := ct.New(t, s.start, s.guest)
	check(t, c.UseHistories(local, s.atStart, s.nowInGuest))
	b := bundleOf(t, ct.Finish(t, c, ct.Listing(t, s.start), ct.Listing(t, s.guest)))
	conflicts := apply(t, b, local, force)
	if conflicts == nil {
		s.update(local, func(h *changeset.History) { check(t, h.AddApplied(ct.Root, b.Entries)) })
	}
	return conflicts
}

// step changes both sides, applies, and expects the conflicts.
func (s *session) step(t *testing.T, local, inGuest, inLocal string, conflicts ...string) {
	t.Helper()
	ct.Run(t, s.guest+ct.Root, inGuest)
	ct.Run(t, local, inLocal)
	if got := s.apply(t, local, false); !slices.Equal(got, conflicts) {
		t.Fatalf("after %q and %q: got the conflicts %q, want %q", inGuest, inLocal, got, conflicts)
	}
}

func TestRules(t *testing.T) {
	var table struct {
		Cases []struct {
			Name, Start, Guest, Local, Result string
			Conflicts                         []string
		}
	}
	data, err := os.ReadFile("../../sdk/typescript/test/apply-cases.json")
	check(t, errors.Join(err, json.Unmarshal(data, &table)))
	for _, c := range table.Cases {
		for _, startingPoint := range []string{"fork", "upload"} {
			t.Run(c.Name+"/"+startingPoint, func(t *testing.T) {
				local, s := ct.Machine(t, c.Start)+ct.Root, newSession(t, "")
				s.upload(t, local, true)
				if startingPoint == "fork" {
					s = newSession(t, c.Start)
				}
				s.step(t, local, c.Guest, c.Local, c.Conflicts...)
				if len(c.Conflicts) > 0 {
					s.apply(t, local, true)
				}
				expectTree(t, local, c.Start, c.Result)
				s.step(t, local, "", "")
				expectTree(t, local, c.Start, c.Result)
			})
		}
	}
}

func TestApplyingAgain(t *testing.T) {
	const start = "echo 0 >f; echo 0 >undone"
	local, s := ct.Machine(t, start)+ct.Root, newSession(t, start)
	s.step(t, local, "echo 1 >f; echo 1 >undone; echo 1 >temporary", "")
	s.step(t, local, "echo 2 >f; echo 0 >undone; rm temporary", "")
	expectTree(t, local, start, "echo 2 >f")

	s.step(t, local, "echo 1 >junk", "")
	s.step(t, local, "", "echo 0 >f; rm junk")
	expectTree(t, local, start)
	s.apply(t, local, true)
	expectTree(t, local, start, "echo 2 >f; echo 1 >junk")
	ct.Run(t, local, "rm junk")
	s.step(t, local, "", "echo mine >f")
	expectTree(t, local, start, "echo mine >f")
	s.step(t, local, "echo 3 >f", "", "f")
}

func TestAForkUndoesAChangeOfItsParent(t *testing.T) {
	local, s := ct.Machine(t, "echo 0 >f")+ct.Root, newSession(t, "")
	s.upload(t, local, true)
	ct.Run(t, s.guest+ct.Root, "echo parent >f")
	s.fork(t)
	s.step(t, local, "echo 0 >f", "echo parent >f")
	expectTree(t, local, "echo 0 >f")
}

func TestTwoAppliesToAnEmptyDirectory(t *testing.T) {
	bundle := func(change string) *changeset.Bundle {
		c := ct.Compare(t, ct.Machine(t, "echo 0 >f"), ct.Machine(t, change))
		c.ForEmptyDir = true
		return bundleOf(t, c)
	}
	local, first, second := t.TempDir(), bundle("echo 1 >f"), bundle("echo 2 >f")
	testenv.Equal(t, "the conflicts", fmt.Sprint(apply(t, first, local, false), apply(t, second, local, false)), "[] [f]")
	expectTree(t, local, "echo 1 >f")
}

func TestAPatchTakesTheOnlyUpload(t *testing.T) {
	s := newSession(t, "")
	added := func() string {
		c := ct.New(t, s.start, s.guest)
		c.ForPatch = true
		check(t, c.UseHistories("/elsewhere", s.atStart, s.nowInGuest))
		return fmt.Sprint(bundleOf(t, ct.Finish(t, c, ct.Listing(t, s.start), ct.Listing(t, s.guest))).Changes.Added)
	}
	s.upload(t, ct.Machine(t, "echo 1 >f")+ct.Root, false)
	testenv.Equal(t, "added by one upload", added(), "[]")
	s.upload(t, ct.Machine(t, "echo 1 >g")+ct.Root, false)
	testenv.Equal(t, "added by two uploads", added(), "[/repo/f /repo/g]")
}

func TestAnUploadFromElsewhereIsAChange(t *testing.T) {
	local, s := ct.Machine(t, "echo 0 >f")+ct.Root, newSession(t, "")
	s.upload(t, local, true)
	s.upload(t, ct.Machine(t, "echo fix >f; echo new >g")+ct.Root, false)
	s.step(t, local, "", "")
	expectTree(t, local, "echo fix >f; echo new >g")
}

func TestACopyOfTheUploadedDirectory(t *testing.T) {
	const start = "echo 0 >f; echo 0 >g"
	s := newSession(t, "")
	s.upload(t, ct.Machine(t, start)+ct.Root, true)
	copied := ct.Machine(t, start) + ct.Root
	s.step(t, copied, "rm f", "echo mine >g")
	expectTree(t, copied, "echo mine >g")
}

func TestAForkStartsFromItsParent(t *testing.T) {
	local, s := ct.Machine(t, "echo 0 >f; echo 0 >g")+ct.Root, newSession(t, "")
	s.upload(t, local, true)
	ct.Run(t, s.guest+ct.Root, "echo parent >f; echo parent >g")
	s.fork(t)
	s.step(t, local, "echo child >f", "")
	expectTree(t, local, "echo child >f; echo 0 >g")
}

func TestAnUploadThroughALinkDeletesNothing(t *testing.T) {
	const mine = "mkdir d; echo 1 >d/f"
	local, s := ct.Machine(t, mine)+ct.Root, newSession(t, "mkdir e; ln -s e d")
	s.upload(t, local, false)
	s.step(t, local, "", "")
	expectTree(t, local, mine, "mkdir e; echo 1 >e/f")
}

func TestAMountHidesNoDeletion(t *testing.T) {
	const start = "mkdir -p mounted/d; echo 1 >mounted/d/f; echo 1 >gone"
	before, guest, local := ct.Machine(t, start), ct.Machine(t, "mkdir mounted"), ct.Machine(t, start)+ct.Root
	// A listing leaves out the mount point.
	apply(t, bundleOf(t, ct.Finish(t, ct.New(t, before, guest), ct.Listing(t, before), nil)), local, false)
	expectTree(t, local, start, "rm gone")
}

func TestLargeFiles(t *testing.T) {
	const start, change = "head -c 5000000 /dev/zero >same; cp same changed", "echo 1 >>changed"
	local := ct.Machine(t, start) + ct.Root
	b := bundleOf(t, ct.Compare(t, ct.Machine(t, start), ct.Machine(t, start, change)))
	testenv.Equal(t, "the changes", fmt.Sprint(b.Changes), "{[] [/repo/changed] []}")
	apply(t, b, local, false)
	testenv.Equal(t, "the end", ct.Run(t, local, "tail -c 2 changed; wc -c <changed"), "1\n5000002\n")
}

func TestLinksThatLeadOut(t *testing.T) {
	const inside, outside = "mkdir a; ln -s .. a/top; echo 1 >z", "ln -s /etc absolute; ln -s later/.. late; ln -s .. up; ln -s mine/x via"
	local := ct.Machine(t, "ln -s .. mine") + ct.Root
	b := bundleOf(t, ct.Compare(t, ct.Machine(t), ct.Machine(t, inside, outside)))
	refused, err := b.Apply(local, changeset.ApplyOptions{Force: true})
	check(t, err)
	testenv.Equal(t, "the links left out", fmt.Sprint(refused), "[absolute late up via]")
	expectTree(t, local, "ln -s .. mine", inside)
	_, err = b.Apply(local, changeset.ApplyOptions{OutsideLinks: true})
	check(t, err)
	expectTree(t, local, "ln -s .. mine", inside, outside)
}

func TestARefusedLinkReplacesNothing(t *testing.T) {
	// The link d/l would look like the harmless a/b/l until d is replaced.
	const start = "mkdir -p a/b dir; echo 1 >dir/f; ln -s ../.. a/b/l; ln -s a/b d"
	const allowed, outside = "rm d; mkdir d", "rm -r dir; ln -s /etc dir; ln -s ../.. d/l"
	local := ct.Machine(t, start) + ct.Root
	b := bundleOf(t, ct.Compare(t, ct.Machine(t, start), ct.Machine(t, start, allowed, outside)))
	refused, err := b.Apply(local, changeset.ApplyOptions{})
	check(t, err)
	testenv.Equal(t, "the links left out", fmt.Sprint(refused), "[d/l dir]")
	expectTree(t, local, start, allowed)
	if made := b.EntriesWithout(refused); len(made) != 1 || string(made[0].Path) != "d" {
		t.Errorf("got the applied entries %v, want only that of d", made)
	}
}

func TestAFailedApplyLeavesANewDirectoryItsMode(t *testing.T) {
	defer unix.Umask(unix.Umask(0o022))
	// The file can't be made, because its parent is a link.
	digest, local := strings.Repeat("0", 64), t.TempDir()
	manifest, err := json.Marshal(api.ChangeManifest{Entries: []api.ChangeEntry{
		{Path: []byte("d"), State: "dir", Mode: 0o750},
		{Path: []byte("l"), State: "link:" + digest, Member: "text"},
		{Path: []byte("l/f"), State: "file:" + digest, Member: "text"},
	}})
	check(t, err)
	b, err := changeset.ReadBundle(tarOf(t, "text", "d", api.ManifestName, string(manifest)))
	check(t, err)
	defer b.Close()
	_, err = b.Apply(local, changeset.ApplyOptions{Force: true})
	testenv.Contains(t, fmt.Sprint(err), `"l/f"`)
	expectTree(t, local, "mkdir -m 750 d; ln -s d l")
}

func tarOf(t *testing.T, namesAndContents ...string) *bytes.Buffer {
	var stream bytes.Buffer
	w := tar.NewWriter(&stream)
	for member := range slices.Chunk(namesAndContents, 2) {
		check(t, w.WriteHeader(&tar.Header{Name: member[0], Size: int64(len(member[1])), Mode: 0o644}))
		_, err := io.WriteString(w, member[1])
		check(t, err)
	}
	check(t, w.Close())
	return &stream
}

func TestABadBundleChangesNothingOutside(t *testing.T) {
	digest := strings.Repeat("0", 64)
	file := func(name string) api.ChangeEntry {
		return api.ChangeEntry{Path: []byte(name), State: "file:" + digest, Mode: 0o644, Member: "text"}
	}
	for name, entries := range map[string][]api.ChangeEntry{
		"dots":           {file("../mine")},
		"absolute":       {file("/mine")},
		"no name":        {{State: "absent"}},
		"setuid":         {{Path: []byte("f"), State: "exec:" + digest, Mode: 0o4755, Member: "text"}},
		"no content":     {{Path: []byte("f"), State: "file:" + digest}},
		"through a link": {{Path: []byte("up"), State: "link:" + digest, Member: "target"}, file("up/mine")},
	} {
		machine := ct.Machine(t, "echo mine >../mine")
		manifest, err := json.Marshal(api.ChangeManifest{Entries: entries})
		check(t, err)
		b, err := changeset.ReadBundle(tarOf(t, "text", "theirs", "target", "..", api.ManifestName, string(manifest)))
		check(t, err)
		if _, err := b.Apply(machine+ct.Root, changeset.ApplyOptions{Force: true, OutsideLinks: true}); err == nil {
			t.Errorf("%s: the bundle was applied", name)
		}
		testenv.Equal(t, name, ct.Run(t, machine, "cat mine; find . -name '.forkd-*'"), "mine\n")
		b.Close()
	}
}

func TestABundleThatIsCutShortIsRefused(t *testing.T) {
	var stream bytes.Buffer
	check(t, ct.Compare(t, ct.Machine(t), ct.Machine(t, "echo 1 >f")).WriteBundle(&stream))
	for size := 0; size <= 3*512; size += 256 {
		if _, err := changeset.ReadBundle(bytes.NewReader(stream.Bytes()[:size])); err == nil {
			t.Errorf("the first %d bytes were taken for a bundle", size)
		}
	}
}

func TestAFailureToStageChangesNothing(t *testing.T) {
	local := ct.Machine(t, "echo 1 >a") + ct.Root
	manifest, err := json.Marshal(api.ChangeManifest{Entries: []api.ChangeEntry{
		{Path: []byte("a"), State: "absent"},
		{Path: []byte("b"), State: "file:" + strings.Repeat("0", 64), Mode: 0o644, Member: "long"},
		{Path: []byte("c"), State: "link:" + strings.Repeat("0", 64), Member: "long"},
	}})
	check(t, err)
	b, err := changeset.ReadBundle(tarOf(t, "long", strings.Repeat("x", 5000), api.ManifestName, string(manifest)))
	check(t, err)
	defer b.Close()
	_, err = b.Apply(local, changeset.ApplyOptions{Force: true, OutsideLinks: true})
	testenv.Contains(t, fmt.Sprint(err), `"c"`, "too long")
	expectTree(t, local, "echo 1 >a")
}

func TestAGuestThatMisbehaves(t *testing.T) {
	start, guest := ct.Machine(t), ct.Machine(t, "mkdir d; echo 1 >d/f")
	for _, file := range []string{"/etc/passwd", "/repo/../x", "/repo//x", "/repository/x", "/repo" + strings.Repeat("/x", 3000)} {
		err := ct.New(t, start, guest).Observe(file, changeset.Listed{}, changeset.Listed{Type: api.TypeFile}, true)
		testenv.Equal(t, file, api.CodeOf(err), api.CodeGuest)
	}
	for want, stream := range map[string]io.Reader{
		"not asked for":             tarOf(t, "etc/passwd", ""),
		"changed while it was read": tarOf(t, "repo/d", "", "repo/d/f", ""),
		"read the guest's files":    strings.NewReader(strings.Repeat("x", 1024)),
	} {
		c := ct.Compare(t, start, guest)
		c.Guest = func(w io.Writer, _ []string) error {
			_, err := io.Copy(w, stream)
			return err
		}
		testenv.Contains(t, fmt.Sprint(c.WriteBundle(io.Discard)), want)
	}
}

func TestHistoryNames(t *testing.T) {
	name := changeset.HistoryName("/home/me/app", "/srv")
	testenv.Equal(t, "a subdirectory's name", changeset.HistoryName("/home/me/app/src/", "/srv/src"), name)
	if changeset.HistoryName("/home/me/app", "/srv/src") == name || changeset.HistoryName("/home/me/other", "/srv") == name {
		t.Error("two pairs of directories share a history")
	}
}

// A guest can write anything in the place of a history.
func FuzzHistory(f *testing.F) {
	f.Add([]byte("forkd history 1\nuploaded E 755 dir  /repo/d\x00applied E 0 absent  /repo/f\x00"))
	f.Add([]byte("forkd history 1\nuploaded E 755 dir  /repo/../d\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		c := &changeset.Comparison{Root: ct.Root, Guest: func(io.Writer, []string) error { return nil }}
		histories := changeset.Histories{changeset.HistoryName("/local", ct.Root): changeset.DecodeHistory(data)}
		if c.UseHistories("/local", nil, histories) != nil {
			return
		}
		check(t, c.Finish())
		for _, found := range c.Candidates() {
			if !filepath.IsLocal(found.Name) {
				t.Errorf("the history names %q", found.Name)
			}
		}
	})
}
