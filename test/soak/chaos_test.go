package soak

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/client"
)

// chaos records what was done to the daemon and the machines: only that excuses
// a failure. Each deed is recorded before it is done.
type chaos struct {
	lock    sync.Mutex
	back    sync.Cond
	current *client.Client // nil while the daemon is down
	kills   int            // of the daemon, as opposed to clean stops

	wounds  map[string][]int // the killed processes of each sandbox, until its client has seen the effect
	scars   map[string]int   // how many each has ever had
	claimed map[string]bool  // the sandboxes that a client has heard of
	strays  int              // how many kills have hit others

	workspaces map[string]bool // the sandboxes that are workspaces'
}

func (c *chaos) init(first *client.Client) {
	c.back.L, c.current = &c.lock, first
	c.wounds, c.scars, c.claimed = map[string][]int{}, map[string]int{}, map[string]bool{}
	c.workspaces = map[string]bool{}
}

// look reads or changes the record.
func look[T any](c *chaos, f func() T) T {
	c.lock.Lock()
	defer c.lock.Unlock()
	return f()
}

// client waits until a daemon serves.
func (c *chaos) client() *client.Client {
	return look(c, func() *client.Client {
		for c.current == nil {
			c.back.Wait()
		}
		return c.current
	})
}

func (c *chaos) woundsOf(id string) []int {
	return look(c, func() []int { return slices.Clone(c.wounds[id]) })
}

func (c *chaos) scarsOf(id string) int { return look(c, func() int { return c.scars[id] }) }
func (c *chaos) strayKills() int       { return look(c, func() int { return c.strays }) }
func (c *chaos) daemonKills() int      { return look(c, func() int { return c.kills }) }

// heal forgets a sandbox's oldest wounds.
func (c *chaos) heal(id string, count int) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.wounds[id] = c.wounds[id][count:]
}

func (c *chaos) claim(id string) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.claimed[id] = true
}

func (c *chaos) claimWorkspace(id string) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.workspaces[id] = true
}

func (c *chaos) isWorkspace(id string) bool { return look(c, func() bool { return c.workspaces[id] }) }

// awaitOperation returns once n operations have been started, or the run is to end.
func (s *soak) awaitOperation(n int64, inTime func() bool) {
	for s.started.Load() < n && inTime() {
		time.Sleep(20 * time.Millisecond)
	}
}

// wreak kills something every 30 operations or so, until end have been started.
func (s *soak) wreak(random *rand.Rand, end int64, inTime func() bool) {
	for next := s.started.Load(); ; {
		next += 1 + random.Int64N(60)
		s.awaitOperation(min(next, end), inTime)
		switch choice := random.IntN(10); {
		case next >= end || !inTime():
			return
		case choice < 6 || next > end-calmOps:
			s.killMachine(random)
		case choice < 9:
			s.restart(syscall.SIGKILL)
		default:
			s.restart(syscall.SIGTERM)
		}
		s.reap()
	}
}

func (s *soak) restart(signal syscall.Signal) {
	s.lock.Lock()
	if s.current = nil; signal == syscall.SIGKILL {
		s.kills++
	}
	s.lock.Unlock()
	s.count("daemon " + signal.String())
	if !s.daemon.Stop(signal) {
		s.t.Error("the daemon hangs instead of stopping")
		s.daemon.Stop(syscall.SIGQUIT) // for its stacks
	}
	if err := s.daemon.Start(); err != nil {
		s.t.Error(err)
	}
	s.lock.Lock()
	defer s.lock.Unlock()
	s.current = s.daemon.Client
	s.back.Broadcast()
}

// killMachine often takes the newest, which may be in the middle of its start, and often a workspace's.
func (s *soak) killMachine(random *rand.Rand) {
	machines := slices.DeleteFunc(descendants(), func(p process) bool { return p.sandbox() == "" })
	if len(machines) == 0 {
		return
	}
	victim := machines[len(machines)-1]
	ofWorkspaces := slices.DeleteFunc(slices.Clone(machines), func(p process) bool { return !s.isWorkspace(p.sandbox()) })
	switch choice := random.IntN(4); {
	case choice < 2 && len(ofWorkspaces) > 0:
		victim = ofWorkspaces[random.IntN(len(ofWorkspaces))]
	case choice < 3:
		victim = machines[random.IntN(len(machines))]
	}
	handle, err := os.FindProcess(victim.pid) // a pidfd, which is then shown to be of that process
	if err != nil {
		return
	}
	defer handle.Release() //nolint:errcheck // it can't fail on Linux
	id := victim.sandbox()
	if now, _ := readProcess(victim.pid); now.started != victim.started || id == "" {
		return
	}
	s.count("machine killed")
	s.lock.Lock()
	defer s.lock.Unlock()
	s.wounds[id] = append(s.wounds[id], victim.pid)
	if s.scars[id]++; !s.claimed[id] {
		s.strays++
	}
	_ = handle.Kill() // it may have ended
}

// reap does init's job for the orphans.
func (s *soak) reap() {
	for _, p := range descendants() {
		if p.parent == os.Getpid() && p.pid != s.daemon.PID() {
			_, _ = syscall.Wait4(p.pid, nil, syscall.WNOHANG, nil)
		}
	}
}

type process struct {
	pid, parent int
	name        string
	started     int64
}

func readProcess(pid int) (p process, err error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return p, err
	}
	text := string(stat)
	end := strings.LastIndexByte(text, ')')
	fields := strings.Fields(text[end+1:])
	p.pid, p.name = pid, text[strings.IndexByte(text, '(')+1:end]
	_, err = fmt.Sscan(fields[1]+" "+fields[19], &p.parent, &p.started)
	return p, err
}

// sandbox returns the id that a forkd-vmm was started for, or nothing.
func (p process) sandbox() string {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.pid))
	if args := strings.Split(string(line), "\x00"); args[0] == "forkd-vmm" && len(args) == 3 {
		return args[1]
	}
	return ""
}

// descendants lists those of this process, oldest first.
func descendants() (found []process) {
	children := map[int][]process{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, err := readProcess(pid); err == nil {
				children[p.parent] = append(children[p.parent], p)
			}
		}
	}
	found = children[os.Getpid()]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	slices.SortFunc(found, func(a, b process) int { return int(a.started - b.started) })
	return found
}
