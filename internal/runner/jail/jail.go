// Package jail confines forkd-vmm, and any program that its engine starts,
// before a guest runs. Every child pays for this package, so it makes its few
// system calls itself.
package jail

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine"
)

// The layers that Close reports.
const (
	Seccomp        = "seccomp"
	NoNewPrivs     = "no_new_privs"
	NoCapabilities = "no_capabilities"
	OwnUID         = "uid"
	Landlock       = "landlock" // around the engine's program
)

// A Jail is this process's. The zero value is open.
type Jail struct{ landlock bool }

// Close confines every thread, for good, and names the layers in force. The
// process can then make the runtime's calls and the engine's, and can pass
// descriptors over the socket control alone. The runtime's poller must be in use already.
func (j *Jail) Close(control int, engineCalls engine.Calls) ([]string, error) {
	layers := []string{Seccomp, NoNewPrivs, NoCapabilities}
	if uid := unix.Geteuid(); uid >= FirstUID && uid < FirstUID+UIDCount {
		layers = append(layers, OwnUID)
		// The kernel counts these by user, so this bounds them without a cgroup.
		if err := limitTasks(); err != nil {
			return nil, fmt.Errorf("limit the jail's processes: %w", err)
		}
	}
	if j.landlock {
		layers = append(layers, Landlock)
	}
	filter, err := compile(unix.EPERM, engineCalls, runnerCalls(control))
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := dropCapabilities(); err != nil {
		return nil, err
	}
	// The other threads get no_new_privs with the filter.
	if err := filter.install(unix.SECCOMP_FILTER_FLAG_TSYNC); err != nil {
		return nil, fmt.Errorf("%w: forkd needs a kernel with CONFIG_SECCOMP_FILTER", err)
	}
	return layers, nil
}

func limitTasks() error {
	const most = 256 // as in a cgroup
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &limit); err != nil {
		return err
	}
	return unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: min(most, limit.Max), Max: min(most, limit.Max)})
}

// runnerCalls are those of the Go runtime, the private disk, the console log
// and the daemon's connection. None of them takes a path.
func runnerCalls(control int) engine.Calls {
	const thread = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND | unix.CLONE_SYSVSEM | unix.CLONE_THREAD
	return engine.Calls{
		Any: []uint32{
			unix.SYS_READ, unix.SYS_WRITE, unix.SYS_FUTEX, unix.SYS_PREAD64, unix.SYS_PWRITE64, unix.SYS_FTRUNCATE, unix.SYS_FALLOCATE, unix.SYS_CLOSE,
			unix.SYS_FDATASYNC, unix.SYS_FSTAT, unix.SYS_FSTATFS,
			unix.SYS_PPOLL, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_CTL, unix.SYS_ACCEPT4, unix.SYS_RECVMSG, unix.SYS_SHUTDOWN,
			unix.SYS_NANOSLEEP, unix.SYS_CLOCK_GETTIME, unix.SYS_SCHED_YIELD, unix.SYS_MUNMAP, unix.SYS_GETPID, unix.SYS_GETTID,
			unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK, unix.SYS_RESTART_SYSCALL,
			unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
		},
		Only: []engine.Rule{
			{Call: unix.SYS_MMAP, Arg: 2, Ignore: unix.PROT_READ | unix.PROT_WRITE, Values: []uint32{0}},
			{Call: unix.SYS_MADVISE, Arg: 2, Values: []uint32{unix.MADV_DONTNEED, unix.MADV_FREE, unix.MADV_NOHUGEPAGE}},
			{Call: unix.SYS_CLONE, Ignore: unix.CLONE_SETTLS, Values: []uint32{thread}},
			{Call: unix.SYS_TGKILL, Values: []uint32{engine.OwnPID}},
			{Call: unix.SYS_FCNTL, Arg: 1, Values: []uint32{unix.F_GETFL, unix.F_SETFL}},
			// On the network's datagram socket, it could name any socket on the host.
			{Call: unix.SYS_SENDMSG, Values: []uint32{uint32(control)}},
		},
	}
}
