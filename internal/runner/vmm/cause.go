package vmm

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// Cause is Failure as one of the API's words.
func (at Place) Cause() string {
	if at.overLimit() != nil {
		return api.CauseMemoryLimit
	}
	if at.outOfMemory() {
		return api.CauseOutOfMemory
	}
	if log, _ := at.Log(); bytes.Contains(log, []byte("Kernel panic")) {
		return api.CauseGuestPanic
	}
	return api.CauseStopped
}

// FirstToNoteEnd reports whether no daemon has noted that the process has ended, and notes it.
func (at Place) FirstToNoteEnd() bool {
	note, err := os.OpenFile(string(at)+endedSuffix, os.O_CREATE|os.O_EXCL, 0o600)
	note.Close()
	return !os.IsExist(err)
}

// KillUnanswering ends a process that still listens here but never answered, as
// a stopped one doesn't. With no word from it, it is known by its cgroup or else
// by its open log, which for another user's process takes CAP_SYS_PTRACE.
func (at Place) KillUnanswering() {
	conn, err := unixfd.Dial(string(at) + socketSuffix)
	if conn.Close(); err != nil && !os.IsTimeout(err) { // a full backlog is EAGAIN
		return
	}
	if at.group().Group.Kill() {
		return
	}
	log, err := os.Stat(string(at) + logSuffix)
	inputs, _ := filepath.Glob("/proc/[0-9]*/fd/0") // the pattern is sound
	for _, input := range inputs {
		dir := filepath.Dir(filepath.Dir(input))
		pid, _ := strconv.Atoi(filepath.Base(dir))
		process, errFind := os.FindProcess(pid) // first: it holds this process, whoever gets its id later
		if err != nil || errFind != nil {
			continue
		}
		line, _ := os.ReadFile(dir + "/cmdline")
		open, err := os.Stat(input)
		if err == nil && os.SameFile(open, log) && bytes.HasSuffix(line, []byte("\x00"+filepath.Base(filepath.Dir(string(at)))+"\x00")) {
			if process.Signal(syscall.Signal(0)) == nil {
				_ = syscall.Kill(-pid, syscall.SIGKILL) // its group has what it forked
			}
		}
		_ = process.Release()
	}
}
