package reseed

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const pageSize = 4096

var errDeadline = errors.New("ran out of time")

// isGone reports whether err says that a process has ended.
func isGone(err error) bool { return errors.Is(err, unix.ESRCH) || errors.Is(err, fs.ErrNotExist) }

// A span is a range of addresses that excludes its end.
type span struct{ start, end uint64 }

// A process gives access to one address space. It uses /proc/PID/mem, which
// stays tied to that address space. process_vm_readv would also make the kernel
// copy each page that the process shares with one that it forked.
type process struct {
	pid      int
	dir      string // in /proc
	mem      int
	mappings []mapping // in order of address
	deadline time.Time // ends a search of its memory
}

func openProcess(pid int, deadline time.Time) (*process, error) {
	dir := "/proc/" + strconv.Itoa(pid)
	p, err := openTask(dir)
	if isGone(err) {
		// A process whose first thread has exited shows its memory only
		// through its other threads.
		threads, _ := os.ReadDir(dir + "/task")
		for _, thread := range threads {
			if p, err = openTask(dir + "/task/" + thread.Name()); !isGone(err) {
				break
			}
		}
	}
	if err != nil {
		return nil, err
	}
	p.pid, p.deadline = pid, deadline
	return p, nil
}

func openTask(dir string) (*process, error) {
	mappings, err := readMappings(dir + "/smaps")
	if err != nil {
		return nil, err
	}
	if len(mappings) == 0 {
		return nil, unix.ESRCH
	}
	mem, err := unix.Open(dir+"/mem", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s/mem: %w", dir, err)
	}
	return &process{dir: dir, mem: mem, mappings: mappings}, nil
}

func (p *process) close() { unix.Close(p.mem) }

func (p *process) read(address uint64, buffer []byte) error {
	return transfer(unix.Pread, p.mem, address, buffer)
}

func (p *process) write(address uint64, data []byte) error {
	return transfer(unix.Pwrite, p.mem, address, data)
}

func transfer(call func(int, []byte, int64) (int, error), fd int, offset uint64, buffer []byte) error {
	n, err := call(fd, buffer, int64(offset))
	switch {
	case err != nil:
		return err
	case n == 0: // the address space no longer exists
		return unix.ESRCH
	case n < len(buffer):
		return unix.EIO
	}
	return nil
}

// procStatus is the content of /proc/PID/status.
type procStatus string

func (p *process) status() (procStatus, error) {
	content, err := os.ReadFile(p.dir + "/status")
	return procStatus(content), err
}

// lastValue returns the last word of a line, or nothing if the line is missing.
func (s procStatus) lastValue(name string) string {
	_, rest, _ := strings.Cut(string(s), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	return line[strings.LastIndexAny(line, " \t")+1:]
}

// ownPID returns what getpid returns in the process, which may be in a container.
func (p *process) ownPID() (int, error) {
	status, err := p.status()
	if err != nil {
		return 0, err
	}
	innermost := status.lastValue("NStgid")
	if innermost == "" { // the kernel has no PID namespaces
		return p.pid, nil
	}
	return strconv.Atoi(innermost)
}
