// Package firecracker runs machines on a stock Firecracker. That opens all by
// name, and keeps the names in its snapshots, so each process gets namespaces in
// which the same names are its own disk, tap and sockets, and nothing else exists.
package firecracker

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/engine/cpuid"
	"github.com/forkd-go/forkd/internal/engine/firecracker/fusefile"
	"github.com/forkd-go/forkd/internal/engine/kvm"
	"github.com/forkd-go/forkd/internal/tether"
)

const (
	program = "firecracker"
	// Before this, it can't tell a guest the MTU, or a vsock can hang after a restore.
	oldest = "1.16.1"
	advice = "put that of a release, " + oldest + " or newer, on PATH: they are at https://github.com/firecracker-microvm/firecracker/releases"

	// It ends cleanly only at the keyboard's reset, and no engine has
	// asynchronous page faults.
	kernelArgs = engine.KernelArgs + " " + kvm.ClockArgs + " reboot=k no-kvmapf " + tether.VsockArg
	elfMagic   = "\x7fELF"
)

// Engine is the engine "firecracker".
type Engine struct{}

// Info describes the engine.
func (Engine) Info() engine.Info {
	return engine.Info{Name: program, FlatMemory: true, RunsProgram: true, MakesNamespaces: true, NeedsScratch: true}
}

// Probe finds Firecracker, whose snapshots may change with any release.
func (Engine) Probe() (p engine.Platform, err error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return p, fmt.Errorf("there is no program %s: %s", program, advice)
	}
	version, err := versionOf(path)
	if err != nil {
		return p, err
	}
	if p, err = (kvm.Engine{}).Probe(); err == nil {
		err = checkHost(path)
	}
	if err != nil {
		return p, fmt.Errorf("%s is version %s, but %w", path, version, err)
	}
	p.Engine, p.Version, p.CPUModel, p.ScalesTSC = program, version, cpuid.HostInfo("model name"), false
	return p, nil
}

func versionOf(path string) (string, error) {
	if !isStatic(path) {
		return "", fmt.Errorf("%s is not a static program, and only those builds have Firecracker's seccomp filters: %s", path, advice)
	}
	out, err := exec.Command(path, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("run %s: %w", path, err)
	}
	return parseVersion(path, string(out))
}

func parseVersion(path, out string) (string, error) {
	numbers := func(version string) []int {
		n := make([]int, 3)
		_, _ = fmt.Sscanf(version, "%d.%d.%d", &n[0], &n[1], &n[2]) // nonsense is the oldest of all
		return n
	}
	first, _, _ := strings.Cut(out, "\n")
	version, ok := strings.CutPrefix(first, "Firecracker v")
	if !ok || slices.Compare(numbers(version), numbers(oldest)) < 0 {
		return "", fmt.Errorf("%s says %q: %s", path, first, advice)
	}
	return version, nil
}

// isStatic reports whether a file is a 64-bit ELF program that names no loader.
func isStatic(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	const tableAt, countAt, entrySize, ptInterp = 32, 56, 56, 3
	le, b := binary.LittleEndian, make([]byte, 64)
	if _, err := f.ReadAt(b, 0); err != nil || !bytes.HasPrefix(b, []byte(elfMagic+"\x02")) {
		return false
	}
	table := int64(le.Uint64(b[tableAt:]))
	for i := range int64(le.Uint16(b[countAt:])) {
		if _, err := f.ReadAt(b[:4], table+i*entrySize); err != nil || le.Uint32(b) == ptInterp {
			return false
		}
	}
	return true
}

// checkHost tries the devices, and the namespaces that a machine will make.
func checkHost(path string) error {
	for _, device := range []string{fusefile.Device, tunDevice} {
		if err := unix.Access(device, unix.R_OK|unix.W_OK); err != nil {
			return fmt.Errorf("it needs %s: %w: load its module, and give it the mode 666", device, err)
		}
	}
	const hugeSetting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
	if setting, _ := os.ReadFile(hugeSetting); bytes.Contains(setting, []byte("[force]")) {
		return errors.New("its diff snapshots need a tmpfs with small pages: set " + hugeSetting + " to anything but force")
	}
	cmd := exec.Command(path, "--version")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID, Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
	engine.AllowNamespaces(cmd.SysProcAttr)
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("it needs namespaces (%w): allow user namespaces, or run the daemon as a root that has "+
			"CAP_SYS_ADMIN, CAP_NET_ADMIN, CAP_NET_RAW, CAP_MKNOD and CAP_DAC_OVERRIDE", err)
	}
	return nil
}

// Boot describes a machine, which its first Resume builds and starts.
func (Engine) Boot(spec engine.Spec, boot engine.Boot) (engine.Machine, error) {
	magic := make([]byte, len(elfMagic))
	if _, err := boot.Kernel.ReadAt(magic, 0); err != nil || string(magic) != elfMagic {
		return nil, errors.New("this engine boots only an ELF kernel: give --kernel a vmlinux, or a bzImage that was built with CONFIG_PVH")
	}
	mac := engine.MAC
	return start(spec, []*os.File{boot.Kernel, boot.Initramfs}, func(m *machine) error {
		m.unbuilt = true
		return m.put(
			request{"/machine-config", object{"vcpu_count": spec.VCPUs, "mem_size_mib": spec.MemoryBytes >> 20, "track_dirty_pages": true}},
			request{"/boot-source", object{"kernel_image_path": filePath(0), "initrd_path": filePath(1), "boot_args": kernelArgs + " " + boot.Args}},
			request{"/drives/disk", object{"drive_id": "disk", "path_on_host": diskPath, "is_root_device": false, "cache_type": "Writeback"}},
			request{"/network-interfaces/net", object{
				"iface_id": "net", "host_dev_name": tapName, "mtu": engine.MTU,
				"guest_mac": strings.ReplaceAll(fmt.Sprintf("% x", mac[:]), " ", ":"),
			}},
			request{"/vsock", object{"guest_cid": 3, "uds_path": vsockPath}},
		)
	})
}

// Restore loads a state over a private mapping of the snapshot's RAM.
func (Engine) Restore(spec engine.Spec, saved engine.Saved) (engine.Machine, error) {
	flat, err := saved.Flat(spec.MemoryBytes)
	if err != nil {
		return nil, err
	}
	return start(spec, []*os.File{flat}, func(m *machine) error {
		if _, err := m.state.WriteAt(saved.State, 0); err != nil {
			return err
		}
		err := m.put(request{"/snapshot/load", object{
			"snapshot_path": statePath, "mem_backend": object{"backend_type": "File", "backend_path": filePath(0)}, "track_dirty_pages": true,
		}})
		if err != nil {
			return err
		}
		return m.checkFiltered()
	})
}

// filePath is Firecracker's name for one of the files that it starts with.
func filePath(index int) string { return fmt.Sprint("/proc/self/fd/", 3+index) }
