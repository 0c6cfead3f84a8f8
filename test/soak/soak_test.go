// Package soak has many clients make random calls, and checks each answer against
// a model, while the daemon and single machines are killed and the disk is filled.
// scripts/soak runs it.
package soak

import (
	"context"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/test/rig"
	"github.com/forkd-go/forkd/test/testenv"
)

var (
	seed  = flag.Uint64("seed", 1, "of all random choices")
	total = flag.Int64("ops", 0, "how many operations to make")
	secs  = flag.Int("secs", 1800, "fail if they haven't all started after this long")

	check = testenv.Check
)

const (
	clients = 16
	// After each round everything is removed, and the host must be as it was.
	roundOps = 1000
	// A round's last daemon serves this many, so that its own leaks show.
	calmOps = 300

	scratchTag, pythonTag = "scratch", "python"
	// sharedTag is moved and forked by all who use scratchTag.
	sharedTag = "shared"
)

type soak struct {
	t      *testing.T
	daemon *rig.Daemon
	disk   *testenv.SmallDisk
	chaos
	fills   fills
	cgroups []string // where sandboxes with limits get theirs; none if they can't
	started atomic.Int64
	// How many cleanups have begun, and ended. Each removes all that has failed.
	cleanups, cleanupsEnded atomic.Int64

	mu      sync.Mutex
	counts  map[string]int
	void    map[string]bool // marks whose calls were cut short, which prove nothing
	written checksums       // of the other marks
	shared  []contents      // all that sharedTag has ever had
}

func (s *soak) count(what string) { s.add(what, 1) }

func (s *soak) add(what string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what] += n
}

func newSoak(t *testing.T) *soak {
	programs, err := testenv.Programs(t.TempDir())
	check(t, err)
	disk := testenv.NewSmallDisk(t, diskMiB)
	home := filepath.Join(disk.Dir, "home")
	check(t, os.Mkdir(home, 0o700))
	daemon := rig.New(t, programs, home)
	daemon.Flags = []string{"--min-free-disk-mib", strconv.Itoa(reserveMiB)}
	return &soak{
		t: t, daemon: daemon, disk: disk, fills: fills{held: map[string]bool{}},
		counts: map[string]int{}, void: map[string]bool{}, written: checksums{}, shared: []contents{{}},
	}
}

func TestSoak(t *testing.T) {
	if *total == 0 {
		t.Skip("scripts/soak runs this")
	}
	t.Logf("SEED=%d OPS=%d SECS=%d", *seed, *total, *secs)
	// Machines stay among this process's descendants when their daemon dies.
	check(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	s := newSoak(t)
	check(t, s.daemon.Start())
	s.build()
	s.findCgroups()
	s.daemon.Stop(unix.SIGTERM)
	check(t, s.daemon.Start()) // one that has served nothing
	s.init(s.daemon.Client)
	before := s.holdings()

	var actors []*actor
	for i := range clients {
		actors = append(actors, newActor(s, i))
	}
	random, start := rand.New(rand.NewPCG(*seed, clients)), time.Now()
	fillRandom := rand.New(rand.NewPCG(*seed, clients+1))
	inTime := func() bool { return time.Since(start) < time.Duration(*secs)*time.Second && !t.Failed() }
	for s.started.Load() < *total && inTime() {
		_, err := s.daemon.TagSnapshot(testenv.Context(t), scratchTag, api.CopyRequest{To: sharedTag})
		check(t, err)
		end := min(*total, s.started.Load()+roundOps)
		var all sync.WaitGroup
		all.Go(func() { s.wreak(random, end, inTime) })
		all.Go(func() { s.keepFilling(fillRandom, end, inTime) })
		for _, a := range actors {
			all.Go(func() {
				for inTime() && s.take(end) {
					a.step()
				}
			})
		}
		all.Wait()
		available, err := s.disk.Available()
		check(t, err)
		t.Logf("the home takes %d of %d MiB", diskMiB-available>>20, diskMiB)
		for _, a := range actors {
			if !t.Failed() {
				all.Go(a.finish)
			}
		}
		if all.Wait(); !t.Failed() {
			s.checkLeaks(before)
		}
		t.Logf("%d operations after %v", s.started.Load(), time.Since(start).Round(time.Second))
	}
	t.Log(s.counts)
	if made := s.started.Load(); made < *total && !t.Failed() {
		t.Errorf("only %d of %d operations started in %d seconds: raise SECS, or lower OPS", made, *total, *secs)
	}
}

// take claims an operation, unless end have been started.
func (s *soak) take(end int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.started.Load() < end && s.started.Add(1) > 0
}

func (s *soak) build() {
	t := s.t
	probe := filepath.Join(t.TempDir(), "probe")
	check(t, os.WriteFile(probe, []byte(testenv.Probe(t).Body), 0o755))
	for _, request := range []api.BuildRequest{
		rig.Scratch(t, scratchTag),
		{Tag: pythonTag, Image: api.PythonImage, MemSizeMiB: 192, Steps: []api.Step{{Copy: &api.Copy{From: probe, To: "/probe"}}}},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 4*testenv.Patience) // the image may have to be made
		_, err := s.daemon.Build(ctx, request, nil)
		cancel()
		if err != nil {
			t.Fatalf("build %s: %v", request.Tag, err)
		}
	}
}
