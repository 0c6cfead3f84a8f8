// Package changesettest lets local directories stand in for the machines of a comparison.
package changesettest

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	"github.com/forkd-go/forkd/internal/tartree"
)

// Root is the directory that Compare compares, within each machine.
const Root = "/repo"

// Run runs a shell script in dir, which it makes if needed, and returns its output.
func Run(t testing.TB, dir, script string) string {
	t.Helper()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("sh", "-ec", "umask 022\n"+script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// Machine returns a new directory in whose Root the scripts have run.
func Machine(t testing.TB, scripts ...string) string {
	t.Helper()
	machine := t.TempDir()
	t.Cleanup(func() { // only root can empty a read-only directory
		walk(t, machine, func(name string, info fs.FileInfo) {
			if info.IsDir() {
				_ = os.Chmod(machine+name, 0o700) // the removal reports what this fails to allow
			}
		})
	})
	Run(t, machine+Root, strings.Join(scripts, "\n"))
	return machine
}

// Describe lists the mode and content of everything below dir.
func Describe(t testing.TB, dir string) string {
	t.Helper()
	var text strings.Builder
	walk(t, dir, func(name string, info fs.FileInfo) {
		content, err := "", error(nil)
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(dir + name)
			content = string(data)
		} else if info.Mode().Type() == fs.ModeSymlink {
			content, err = os.Readlink(dir + name)
		}
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(&text, "%q %v %q\n", name, info.Mode(), content)
	})
	return text.String()
}

func walk(t testing.TB, dir string, visit func(name string, info fs.FileInfo)) {
	t.Helper()
	err := filepath.Walk(dir, func(file string, info fs.FileInfo, err error) error {
		if err == nil && file != dir {
			visit(strings.TrimPrefix(file, dir), info)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

// Listing describes the files below a machine's Root, by their absolute paths in it.
func Listing(t testing.TB, machine string) map[string]changeset.Listed {
	t.Helper()
	types := map[fs.FileMode]string{0: api.TypeFile, fs.ModeDir: api.TypeDir, fs.ModeSymlink: api.TypeSymlink}
	listing := map[string]changeset.Listed{}
	walk(t, machine+Root, func(name string, info fs.FileInfo) {
		listing[Root+name] = changeset.Listed{Type: types[info.Mode().Type()], Size: info.Size()}
	})
	return listing
}

// New returns a comparison of two machines that has yet to see their listings.
func New(t testing.TB, start, guest string) *changeset.Comparison {
	tree := func(machine string) changeset.Tree {
		return func(w io.Writer, names []string) error { return tartree.PackNames(w, machine, names) }
	}
	return &changeset.Comparison{Root: Root, Start: tree(start), Guest: tree(guest), Cache: changeset.NewCache(t.TempDir())}
}

// Finish gives a comparison its listings. Every file counts as touched.
func Finish(t testing.TB, c *changeset.Comparison, start, guest map[string]changeset.Listed) *changeset.Comparison {
	t.Helper()
	for _, file := range slices.Concat(slices.Collect(maps.Keys(start)), slices.Collect(maps.Keys(guest))) {
		if err := c.Observe(file, start[file], guest[file], true); err != nil {
			t.Fatal(err)
		}
	}
	if err := c.Finish(); err != nil {
		t.Fatal(err)
	}
	return c
}

// Compare returns the finished comparison of two machines.
func Compare(t testing.TB, start, guest string) *changeset.Comparison {
	t.Helper()
	return Finish(t, New(t, start, guest), Listing(t, start), Listing(t, guest))
}
