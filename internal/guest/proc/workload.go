package proc

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	cgroupRoot  = "/sys/fs/cgroup"
	workloadDir = cgroupRoot + "/workload"
)

// workload is the cgroup that a snapshot freezes. Each command has a cgroup
// below it, which finds its descendants even after setsid.
type workload struct {
	freezeFile *os.File

	mu     sync.Mutex // held across a fork, which never ends in a frozen cgroup
	thawed sync.Cond
	frozen bool
	others []sibling // found when it was last frozen
	serial int
	spent  []string // cgroups of ended commands, which descendants may still hold
}

func newWorkload() (*workload, error) {
	if err := os.Mkdir(workloadDir, 0o755); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(workloadDir+"/cgroup.freeze", os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	w := &workload{freezeFile: f}
	w.thawed.L = &w.mu
	return w, nil
}

// enter calls fork with a new cgroup, and returns that cgroup's path.
func (w *workload) enter(fork func(cgroupFD int) error) (string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.frozen {
		w.thawed.Wait()
	}
	w.serial++
	dir := workloadDir + "/" + strconv.Itoa(w.serial)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	fd, err := syscall.Open(dir, syscall.O_DIRECTORY|syscall.O_CLOEXEC, 0)
	if err == nil {
		err = fork(fd)
		syscall.Close(fd)
	}
	if err != nil {
		w.spent = append(w.spent, dir)
	}
	return dir, err
}

// leave removes dir, and earlier cgroups, as soon as they are empty.
func (w *workload) leave(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.spent = slices.DeleteFunc(append(w.spent, dir), func(dir string) bool {
		return !errors.Is(syscall.Rmdir(dir), syscall.EBUSY)
	})
}

// Freeze stops the workload, and reports whether all of it stopped in time.
func (t *Table) Freeze(timeout time.Duration) (bool, error) {
	if err := t.workload.setFrozen(true); err != nil {
		return false, err
	}
	deadline := time.Now().Add(timeout)
	stopped := true
	for _, dir := range t.workload.frozenCgroups() {
		stopped = awaitEvent(dir, "frozen 1", time.Until(deadline)) && stopped
	}
	return stopped, nil
}

// FrozenPIDs lists the processes that can run none of their code until Thaw.
func (t *Table) FrozenPIDs() []int {
	var pids []int
	for _, dir := range t.workload.frozenCgroups() {
		pids = appendPIDs(pids, dir)
	}
	slices.Sort(pids)
	return slices.Compact(pids)
}

func (w *workload) frozenCgroups() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.frozen {
		return nil
	}
	dirs := []string{workloadDir}
	for _, s := range w.others {
		dirs = append(dirs, s.dir)
	}
	return dirs
}

// Thaw lets the workload run.
func (t *Table) Thaw() error { return t.workload.setFrozen(false) }

func (w *workload) setFrozen(frozen bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.frozen == frozen {
		return nil
	}
	value := "0"
	if frozen {
		value = "1"
	}
	if _, err := w.freezeFile.WriteString(value); err != nil {
		return err
	}
	if frozen {
		w.others = freezeSiblings()
	} else {
		thawSiblings(w.others)
	}
	w.frozen = frozen
	w.thawed.Broadcast()
	return nil
}

// awaitEvent waits for a line of cgroup.events, or for the cgroup to go.
func awaitEvent(dir, line string, timeout time.Duration) bool {
	deadline := time.Now().Add(timeout)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		events, err := os.ReadFile(dir + "/cgroup.events")
		if errors.Is(err, fs.ErrNotExist) || bytes.Contains(events, []byte(line)) {
			return true
		}
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
}

func killCgroup(dir string) {
	if os.WriteFile(dir+"/cgroup.kill", []byte("1"), 0) == nil {
		return
	}
	// Before Linux 5.14. Frozen processes can't fork, and can still be killed.
	_ = os.WriteFile(dir+"/cgroup.freeze", []byte("1"), 0)
	awaitEvent(dir, "frozen 1", time.Second)
	procs, _ := os.ReadFile(dir + "/cgroup.procs")
	for field := range strings.FieldsSeq(string(procs)) {
		if pid, err := strconv.Atoi(field); err == nil {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}
