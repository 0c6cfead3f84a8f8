// Package cgroup limits a machine's processes, with cgroup v2, or v1 where the
// host has its controllers there. It changes nothing above its parent cgroup.
package cgroup

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// The controllers.
const (
	Memory = "memory"
	CPU    = "cpu"
	pids   = "pids"
)

var controllers = []string{Memory, CPU, pids}

// A Parent is the cgroup beneath which machines get theirs.
type Parent struct {
	named string // by the operator; empty for this process's own

	findMemory sync.Once
	memoryDir  string // empty if there is none

	mu      sync.Mutex
	enabled bool // whether a v2 parent passes its controllers down
}

// NewParent takes a path as /proc/PID/cgroup gives it. Every machine then gets a
// group. With no path, only machines with limits do, beneath this process's own.
func NewParent(path string) (*Parent, error) {
	if path == "" {
		p := new(Parent)
		// KVM's kernel threads join the cgroup of a VM's process, and can't be moved
		// out from a PID namespace. So there, room is made before the first VM.
		if cgroups.IsCgroup2UnifiedMode() && inPIDNamespace() {
			_, _ = p.prepare(Limits{}) // the first machine with limits tries again, and says why not
			p.killSingly()
		}
		return p, nil
	} else if !filepath.IsAbs(path) {
		return nil, errors.New("give a path from the root cgroup, such as /forkd")
	}
	p := &Parent{named: filepath.Clean("/" + strings.TrimPrefix(path, mountPoint+"/"))}
	_, err := p.prepare(Limits{})
	return p, err
}

// Wants says whether a machine gets a group. A nil Parent makes none.
func (p *Parent) Wants(l Limits) bool { return l != Limits{} || p != nil && p.named != "" }

// Check returns the folder in which groups would get a controller, or why they
// can't. It changes nothing.
func (p *Parent) Check(controller string) (string, error) {
	dir, err := p.dir(controller)
	if err != nil {
		return "", fmt.Errorf("find the %s cgroup: %w", controller, err)
	}
	if err := unix.Access(dir, unix.W_OK); err != nil {
		return "", fmt.Errorf("the cgroup %s can't be written: %w", dir, err)
	}
	if !cgroups.IsCgroup2UnifiedMode() {
		return dir, nil
	}
	if offered, err := words(dir, "cgroup.controllers"); err != nil {
		return "", err
	} else if !slices.Contains(offered, controller) {
		return "", fmt.Errorf("the cgroup %s hasn't been given the %s controller", dir, controller)
	}
	_, err = occupants(dir)
	return dir, err
}

// CheckLimits is Check for each controller that some limits need.
func (p *Parent) CheckLimits(l Limits) (err error) {
	if l.MemoryBytes > 0 {
		_, err = p.Check(Memory)
	}
	if l.CPUs > 0 && err == nil {
		_, err = p.Check(CPU)
	}
	return err
}

func (p *Parent) dir(controller string) (string, error) {
	switch unified := cgroups.IsCgroup2UnifiedMode(); {
	case unified && p.named != "":
		return filepath.Join(mountPoint, p.named), nil
	case unified:
		own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
		if err == nil && strings.HasPrefix(own[""], "/..") {
			err = errors.New("the daemon is outside its cgroup namespace")
		}
		return strings.TrimSuffix(filepath.Join(mountPoint, own[""]), "/"+leaf), err
	case p.named != "":
		mount, err := cgroups.FindCgroupMountpoint("", controller)
		return filepath.Join(mount, p.named), err
	}
	return cgroups.GetOwnCgroupPath(controller)
}

// prepare returns the parent's folder for each controller that a group needs.
func (p *Parent) prepare(l Limits) (map[string]string, error) {
	unified := cgroups.IsCgroup2UnifiedMode()
	all := p.named != "" && !unified // or the parent's own limits wouldn't hold
	needed := map[string]bool{Memory: all || l.MemoryBytes != 0, CPU: all || l.CPUs != 0, pids: true}
	p.mu.Lock()
	defer p.mu.Unlock()
	dirs := map[string]string{}
	for _, controller := range controllers {
		if needed[controller] {
			var err error
			if dirs[controller], err = p.Check(controller); err != nil {
				return nil, err
			}
		}
	}
	if unified && !p.enabled {
		if err := enable(dirs[pids]); err != nil {
			return nil, err
		}
		p.enabled = true
	}
	return dirs, nil
}

// enable has a v2 cgroup pass down those of the controllers that it has.
func enable(dir string) error {
	offered, err := words(dir, "cgroup.controllers")
	if err != nil {
		return err
	}
	var change string
	for _, controller := range offered {
		if slices.Contains(controllers, controller) {
			change += "+" + controller + " "
		}
	}
	err = unix.EBUSY
	for try := 0; try < 5 && errors.Is(err, unix.EBUSY); try++ { // a machine may be starting
		if err = vacate(dir); err == nil {
			err = write(dir, "cgroup.subtree_control", change)
		}
	}
	return err
}
