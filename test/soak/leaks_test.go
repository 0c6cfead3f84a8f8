package soak

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/daemon"
	"github.com/forkd-go/forkd/internal/runner/cgroup"
	"github.com/forkd-go/forkd/test/rig"
	"github.com/forkd-go/forkd/test/testenv"
)

func (s *soak) findCgroups() {
	for _, controller := range []string{cgroup.Memory, "pids"} {
		dir, err := new(cgroup.Parent).Check(controller)
		if err != nil {
			s.t.Logf("no sandbox gets a cgroup: %v", err)
			s.cgroups = nil
			return
		}
		s.cgroups = append(s.cgroups, dir)
	}
}

var inode = regexp.MustCompile(`:\[\d+\]`)

// holdings names all that the daemons have on the host.
func (s *soak) holdings() (all []string) {
	s.reap()
	spares, _ := os.ReadDir(s.daemon.Home.SpareDir())
	if len(spares) > daemon.DefaultSpares {
		all = append(all, fmt.Sprint(len(spares), " spares"))
	}
	var ofSpares []string
	for _, p := range descendants() { // the process that holds the disk is always one
		if slices.ContainsFunc(spares, func(dir os.DirEntry) bool { return dir.Name() == p.sandbox() }) {
			ofSpares = append(ofSpares, "descriptor socket", "descriptor anon_inode:[pidfd]",
				"descriptor "+filepath.Join(s.disk.KernelPath(s.daemon.Home.SpareDir()), p.sandbox(), "vmm0.disk (deleted)"))
		} else {
			all = append(all, "process "+p.name+" "+p.sandbox())
		}
	}
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.daemon.PID()))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil && target != "/sys/fs/cgroup" { // a library opens that once
			all = append(all, "descriptor "+inode.ReplaceAllString(target, ""))
		}
	}
	for _, item := range ofSpares {
		if i := slices.Index(all, item); i >= 0 {
			all = slices.Delete(all, i, i+1)
		}
	}
	node, err := s.daemon.Home.Node()
	check(s.t, err)
	for _, dir := range s.cgroups {
		groups, _ := filepath.Glob(dir + "/forkd-*" + node + "-vmm*")
		all = append(all, groups...)
	}
	return append(all, s.daemon.Files()...)
}

func (s *soak) checkLeaks(before []string) {
	t := s.t
	for _, tag := range []string{scratchTag, pythonTag, sharedTag} {
		if err := s.daemon.RemovePool(testenv.Context(t), tag); api.CodeOf(err) != api.CodeNotFound {
			check(t, err)
		}
	}
	check(t, s.daemon.RemoveSnapshot(testenv.Context(t), sharedTag, client.RemoveOptions{Force: true}))
	files := s.daemon.Files()
	_, err := s.daemon.Cleanup(testenv.Context(t)) // closes the snapshots that are kept open for the next fork
	check(t, err)
	s.daemon.Close()
	if changes := rig.Difference(files, s.daemon.Files()); changes != nil {
		t.Errorf("only a cleanup frees %v", changes)
	}
	var leaks []string
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		if leaks = rig.Difference(s.holdings(), before); leaks == nil {
			return
		}
	}
	t.Errorf("the host isn't as it was: %q", leaks)
}
