package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

// files is the model of a guest's files.
type files struct {
	content  map[string]string
	unsynced map[string]bool // a crash may leave anything under these paths
}

func (f files) clone() files { return files{maps.Clone(f.content), maps.Clone(f.unsynced)} }

// A fileModel runs random operations on a workspace, and knows what it must hold.
type fileModel struct {
	files
	t        *testing.T
	d        *daemon
	s        *client.Sandbox
	random   *rand.Rand
	branches []files // of the tags b0, b1 and so on
}

var modelPaths = []string{"/m/a", "/m/b", "/m/c", "/m/d/e", "/m/d/f"}

func (m *fileModel) write() {
	path := modelPaths[m.random.IntN(len(modelPaths))]
	m.content[path] = strings.Repeat(fmt.Sprintf("%016x", m.random.Uint64()), 1+m.random.IntN(1<<m.random.IntN(14)))
	m.unsynced[path] = true
	put(m.t, m.s, path, m.content[path])
}

func (m *fileModel) remove() {
	if paths := slices.Sorted(maps.Keys(m.content)); len(paths) > 0 {
		path := paths[m.random.IntN(len(paths))]
		delete(m.content, path)
		m.unsynced[path] = true
		check(m.t, m.s.Remove(testenv.Context(m.t), path, false))
	}
}

// sync drops the guest's caches too, so that later reads come from its disk.
func (m *fileModel) sync() {
	onDisk(m.t, m.s, "/absent")
	clear(m.unsynced)
}

func (m *fileModel) branch() {
	modes := []string{api.ModeLive, api.ModeLive, api.ModeDiff}
	request := api.BranchRequest{Tag: fmt.Sprint("b", len(m.branches)), Mode: modes[m.random.IntN(len(modes))]}
	check(m.t, second(m.s.Branch(testenv.Context(m.t), request)))
	clear(m.unsynced)
	m.branches = append(m.branches, m.clone())
}

func (m *fileModel) rollBack() {
	i := m.random.IntN(len(m.branches))
	check(m.t, second(m.s.Rollback(testenv.Context(m.t), fmt.Sprint("b", i))))
	m.files = m.branches[i].clone()
	m.compare()
}

func (m *fileModel) suspend() {
	check(m.t, second(m.s.Suspend(testenv.Context(m.t))))
	clear(m.unsynced)
	m.resume()
}

func (m *fileModel) kill() {
	check(m.t, m.s.Kill(testenv.Context(m.t)))
	clear(m.unsynced)
	m.resume()
}

func (m *fileModel) resume() {
	check(m.t, second(m.d.ResumeWorkspace(testenv.Context(m.t), "w")))
	m.compare()
}

func (m *fileModel) crash() {
	check(m.t, syscall.Kill(infoOf(m.t, m.s).PID, syscall.SIGKILL))
	awaitFailed(m.t, m.s)
	check(m.t, second(m.d.ResumeWorkspace(testenv.Context(m.t), "w")))
	for path := range m.unsynced {
		m.content[path] = get(m.t, m.s, path)
	}
	maps.DeleteFunc(m.content, func(_, content string) bool { return content == string(api.CodeNotFound) })
	clear(m.unsynced)
	m.compare()
}

func (m *fileModel) compare() {
	for _, path := range modelPaths {
		want, exists := m.content[path]
		if !exists {
			want = string(api.CodeNotFound)
		}
		if got := get(m.t, m.s, path); got != want {
			m.t.Fatalf("%s: got %d bytes, %.32q; want %d, %.32q", path, len(got), got, len(want), want)
		}
	}
}

// FORKD_TEST_SEED gives another order of the same operations.
func TestFilesMatchAModel(t *testing.T) {
	t.Parallel()
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("FORKD_TEST_SEED"), "1"), 10, 64)
	check(t, err)
	d := withScratch(t)
	m := &fileModel{
		files: files{map[string]string{}, map[string]bool{}}, t: t, d: d, random: rand.New(rand.NewPCG(seed, 0)),
		s: d.Sandbox(d.cli(t, "workspace", "create", "w", "--tag", scratch.tag)),
	}
	type operation struct {
		name  string
		times int
		run   func()
	}
	var deck []operation
	for _, o := range []operation{
		{"write", 30, m.write}, {"remove", 4, m.remove}, {"sync", 6, m.sync}, {"branch", 4, m.branch},
		{"roll back", 3, m.rollBack}, {"suspend", 1, m.suspend}, {"kill", 1, m.kill}, {"crash", 2, m.crash},
	} {
		deck = append(deck, slices.Repeat([]operation{o}, o.times)...)
	}
	m.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })

	m.branch() // so that there is something to roll back to
	for i, o := range deck {
		t.Logf("seed %d, step %d: %s", seed, i, o.name)
		o.run()
	}
	m.sync()
	m.compare()
}
