package runner

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/engine/engines"
	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/internal/runner/disk"
	"github.com/forkd-go/forkd/internal/runner/jail"
	"github.com/forkd-go/forkd/internal/runner/wire"
	"github.com/forkd-go/forkd/internal/unixfd"
)

var errTooFewFiles = errors.New("the request lacks some of its files")

// prepare finds the engine, makes the sockets and, for OpPrepare, has the engine work ahead.
func (r *runner) prepare(request wire.Request) (err error) {
	if r.engine != nil {
		return nil
	}
	if request.OOMScoreAdj != 0 {
		setOOMScoreAdj(request.OOMScoreAdj)
	}
	if r.engine, err = engines.ByName(request.Engine); request.HasDevice {
		r.device = os.NewFile(wire.DeviceFD, "device")
	}
	if err != nil {
		return err
	}
	agent, agentEnd, errAgent := unixfd.Pair(syscall.SOCK_STREAM)
	net, netEnd, errNet := unixfd.Pair(syscall.SOCK_DGRAM)
	if err := errors.Join(errAgent, errNet); err != nil {
		return err
	}
	r.guestEnds, r.hostEnds = []*os.File{agent, net}, []*os.File{agentEnd, netEnd}
	if e, can := r.engine.(engine.Preparer); can && request.Op == wire.OpPrepare {
		r.engine, err = e.Prepare(engine.Spec{VCPUs: request.VCPUs, MemoryBytes: int64(request.MemoryBytes), Device: r.device})
	}
	return err
}

// setOOMScoreAdj comes before the engine starts any program, which inherits the
// value. A host that refuses it can still run the machine.
func setOOMScoreAdj(value int) {
	// os.WriteFile would try the file with the poller, in four more calls.
	fd, err := syscall.Open("/proc/self/oom_score_adj", syscall.O_WRONLY|syscall.O_CLOEXEC, 0)
	if err == nil {
		defer syscall.Close(fd)
		_, err = syscall.Write(fd, []byte(strconv.Itoa(value)))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "forkd: set oom_score_adj:", err)
	}
}

// start boots or restores the machine. If it fails, the daemon ends the
// process, which releases whatever was taken.
func (r *runner) start(request wire.Request, files []*os.File) error {
	if err := r.prepare(request); err != nil {
		return err
	}
	defer r.device.Close()
	var scratch *os.File
	if last := len(files) - 1; request.HasScratch && last >= 0 {
		files, scratch = files[:last], files[last]
	}
	if request.DiskLayers < 0 || len(files) < request.DiskLayers+4 {
		return errTooFewFiles
	}
	private, diskFiles, source := files[0], files[1:2+request.DiskLayers], files[2+request.DiskLayers:]
	defer unixfd.CloseAll(source...)
	base, err := loadImage(diskFiles)
	if err != nil {
		return fmt.Errorf("load the disk: %w", err)
	}
	options := disk.Options{Durable: request.DurableDisk, Reserve: int64(request.DiskReserve), OnHold: r.hold.set}
	if r.disk, err = disk.New(base, private, options); err != nil {
		return err
	}

	spec := engine.Spec{VCPUs: request.VCPUs, MemoryBytes: int64(request.MemoryBytes), Disk: r.disk, Console: &consoleLog{file: os.Stderr}}
	spec.DiskReserve = options.Reserve
	j := new(jail.Jail)
	spec.Device, spec.Agent, spec.Net, spec.Jail, spec.Scratch = r.device, r.guestEnds[0], r.guestEnds[1], j, scratch

	// Each vCPU and the device loop sit in a system call, holding a P. One more
	// keeps requests from waiting for the runtime to take one back. Until now
	// there was just one, as each that allocates has a heap of its own.
	runtime.GOMAXPROCS(spec.VCPUs + 2)
	var machine engine.Machine
	if request.Op == wire.OpBoot {
		machine, err = r.engine.Boot(spec, engine.Boot{Kernel: source[0], Initramfs: source[1], Args: request.KernelArgs, TSCkHz: uint32(request.TSCkHz)})
	} else {
		machine, err = restore(r.engine, spec, source)
	}
	if err == nil {
		err = r.confine(j, request, machine)
	}
	if err != nil {
		return err
	}
	r.machine, r.outlive = machine, request.Outlive
	go func() {
		<-machine.Done()
		r.halt.Stop(machine.Err())
	}()
	return nil
}

func restore(e engine.Engine, spec engine.Spec, files []*os.File) (_ engine.Machine, err error) {
	if len(files) < 3 {
		return nil, errTooFewFiles
	}
	var saved engine.Saved
	for i, into := range []*[]byte{&saved.State, &saved.Hot} {
		var unmap func()
		if *into, unmap, err = view(files[i]); err != nil {
			return nil, fmt.Errorf("load the machine's state: %w", err)
		}
		defer unmap()
	}
	if saved.Memory, err = loadImage(files[2:]); err != nil {
		return nil, fmt.Errorf("load memory: %w", err)
	}
	return e.Restore(spec, saved)
}

// loadImage reads an extent map, which it closes, and keeps the layers after it.
func loadImage(files []*os.File) (pages.Image, error) {
	defer files[0].Close()
	im := pages.Image{Layers: files[1:]}
	sizes := make([]int64, len(im.Layers))
	for i, layer := range im.Layers {
		var stat syscall.Stat_t
		if err := syscall.Fstat(int(layer.Fd()), &stat); err != nil {
			return im, err
		}
		sizes[i] = stat.Size
	}
	stored, unmap, err := view(files[0])
	if err != nil {
		return im, err
	}
	defer unmap()
	im.Map, err = pages.DecodeMap(stored, sizes)
	return im, err
}

// view maps a file, so that reading it leaves nothing on the heap of each child.
func view(f *os.File) (data []byte, unmap func(), err error) {
	var stat syscall.Stat_t
	if err := syscall.Fstat(int(f.Fd()), &stat); err != nil || stat.Size == 0 {
		return nil, func() {}, err
	}
	data, err = syscall.Mmap(int(f.Fd()), 0, int(stat.Size), syscall.PROT_READ, syscall.MAP_PRIVATE)
	return data, func() { _ = syscall.Munmap(data) }, err
}
