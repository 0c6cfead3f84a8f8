package e2e

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/image"
	it "github.com/forkd-go/forkd/internal/image/imagetest"
	"github.com/forkd-go/forkd/internal/image/kernel"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestImageConfiguration(t *testing.T) {
	t.Parallel()
	ctx, s := testenv.Context(t), layered.child(t)
	got := execute(t, s, api.Command{Args: []string{"tool", "whoami"}}).Stdout
	equal(t, "who runs it, where, and with what", got,
		"1200 1300 [77 1300] /srv/work\nPATH=/opt/tools\nHOME=/home/app\nUSER=app\nFROM_IMAGE=1\nFORKD_SANDBOX_ID="+s.ID+"\n")
	eventually(t, "the entrypoint has done its work", func() bool {
		info, _ := s.Stat(ctx, "from-entrypoint")
		return info.Size == 1<<20 && info.UID == 1200
	})
}

func TestImageLayers(t *testing.T) {
	t.Parallel()
	ctx, s := testenv.Context(t), layered.child(t)
	for _, name := range []string{"gzip", "zstd", "plain"} {
		content, err := s.ReadFile(ctx, "/from-"+name)
		check(t, err)
		equal(t, "a layer's file", string(content), name)
	}
	for path, want := range map[string]api.Code{"/deleted": api.CodeNotFound, "/opaque/hidden": api.CodeNotFound, "/opaque/new": "", "/fifo": ""} {
		_, err := s.Lstat(ctx, path)
		equal(t, path, api.CodeOf(err), want)
	}
	// Writing one name of a hard link changes the other.
	write := probe("write", "/owned", "1")
	write.User = "root"
	equal(t, "the write", execute(t, s, write).ExitCode, 0)
	info, err := s.Stat(ctx, "/linked")
	check(t, err)
	equal(t, "the link", fmt.Sprintf("%o %d:%d %d", info.Mode, info.UID, info.GID, info.Size), "4750 12:34 1048576")
	equal(t, "the host folder that a layer links to", listing(t, outside), "")
}

func TestImageWithOneProgram(t *testing.T) {
	t.Parallel()
	ctx, s := testenv.Context(t), scratch.child(t)
	equal(t, "exec", execute(t, s, probe("cpus")).Stdout, "2\n")
	_, err := s.Eval(ctx, api.EvalRequest{Code: "1"})
	refused(t, err, api.CodeNoPython, "no Python")
}

// Two builds start from one ext4 file, and the first writes 2,000 files.
func TestBuildsDoNotShareWrites(t *testing.T) {
	t.Parallel()
	ctx, dir := testenv.Context(t), t.TempDir()
	for i := range 2000 {
		writeFile(t, fmt.Sprint(dir, "/many/", i), "x")
	}
	disk, err := image.Build(ctx, dir+"/cache", image.Source{Ref: scratchImage(t).OCIArchive(t), SizeMiB: 64}, nil)
	check(t, err)
	cache, err := home.CacheDir()
	check(t, err)
	k, err := kernel.Find(ctx, cache, "", nil)
	check(t, err)
	before := sha256.Sum256([]byte(readFile(t, disk.Path)))
	for _, c := range []struct {
		flags []string
		want  int
	}{{[]string{"--copy", dir + "/many:/many"}, 2000}, {[]string{"--kernel", k.Path}, 0}} {
		// The second replaces the first, whose child runs on.
		shared.cli(t, append([]string{"snapshot", "--tag", "twice", "--rootfs", disk.Path, "--mem-size-mib", "128"}, c.flags...)...)
		children, err := shared.Fork(ctx, "twice", 1, api.CreateOptions{})
		check(t, err)
		remove(t, children...)
		defer func() {
			list, _ := children[0].ReadDir(ctx, "/many")
			equal(t, "files", len(list), c.want)
			contains(t, execute(t, children[0], probe("hash", "/many/1999")).Stdout, map[int]string{0: "missing", 2000: "2363233923"}[c.want])
		}()
	}
	equal(t, "the ext4 file's hash", sha256.Sum256([]byte(readFile(t, disk.Path))), before)
	if manifest := readFile(t, manifestOf(t, shared, "twice").path); strings.Contains(manifest, dir) || strings.Contains(manifest, cache) {
		t.Errorf("the manifest holds a host path: %s", manifest)
	}
	equal(t, "rmi", shared.cli(t, "rmi", "twice"), "twice")
}

func TestBadBuildsLeaveNothing(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, dir, d := testenv.Context(t), t.TempDir(), newHome(t)
	check(t, d.start("--ephemeral", "--audit-log", os.DevNull))
	junk, good := writeFile(t, dir+"/junk", strings.Repeat("junk", 4096)), scratchImage(t).OCIDir(t)
	// Its shell is the probe, which fails at any script.
	failing := it.Image{Layers: []it.Layer{it.NewLayer(it.Plain, testenv.Probe(t), it.Symlink("bin/sh", "/probe"))}}.OCIDir(t)
	before := listing(t, d.home)
	for _, c := range []struct {
		request api.BuildRequest
		code    api.Code
		says    string
	}{
		{api.BuildRequest{}, api.CodeInvalid, "image, rootfs and from"},
		{api.BuildRequest{Image: "oci:" + dir + "/missing"}, api.CodeBadImage, dir + "/missing"},
		{api.BuildRequest{Image: "docker-archive:" + junk}, api.CodeBadImage, junk},
		{api.BuildRequest{Image: "tar:relative"}, api.CodeInvalid, "absolute"},
		{api.BuildRequest{Rootfs: junk}, api.CodeBadImage, junk},
		{api.BuildRequest{Image: good, SizeMiB: 64, Kernel: junk}, api.CodeBadKernel, junk},
		{api.BuildRequest{Image: good, SizeMiB: 64, Kernel: dir + "/missing"}, api.CodeBadKernel, dir + "/missing"},
		{api.BuildRequest{Image: good, MemSizeMiB: 1}, api.CodeInvalid, "give 128 to"},
		{api.BuildRequest{Image: good, VCPUs: 33}, api.CodeInvalid, "1 to 32"},
		{api.BuildRequest{Image: good, SizeMiB: -1}, api.CodeInvalid, "size-mib"},
		{api.BuildRequest{Image: good, Preload: []string{"os; 1"}}, api.CodeInvalid, "os; 1"},
		{api.BuildRequest{Image: good, Steps: []api.Step{{Copy: &api.Copy{From: dir + "/missing", To: "/"}}}}, api.CodeInvalid, dir + "/missing"},
		{api.BuildRequest{Image: good, SizeMiB: 64, BootWaitSecs: 0.001}, api.CodeBuildFailed, "didn't boot"},
		{api.BuildRequest{Image: failing, SizeMiB: 64, Steps: []api.Step{{Run: "anything"}}}, api.CodeBuildFailed, "status 2"},
		{api.BuildRequest{Image: failing, SizeMiB: 64, Start: "server", Ready: "never"}, api.CodeBuildFailed, `"server"] ended with status 2`},
	} {
		c.request.Tag = "bad"
		_, err := d.Build(ctx, c.request, nil)
		refused(t, err, c.code, c.says)
		equal(t, fmt.Sprintf("the home after %q", c.says), listing(t, d.home), before)
	}

	leaving, leave := context.WithCancel(ctx)
	defer leave()
	_, _ = d.Build(leaving, api.BuildRequest{Tag: "left", Image: good, SizeMiB: 64}, func(p api.Progress) {
		if strings.HasPrefix(p.Step, "Booting") {
			leave()
		}
	})
	eventually(t, "a build that its client left has gone", func() bool {
		blobs, _ := os.ReadDir(filepath.Join(home.Home(d.home).StoreDir(), "blobs"))
		machines, _ := os.ReadDir(home.Home(d.home).RunDir())
		return len(blobs)+len(machines) == 0
	})
}
