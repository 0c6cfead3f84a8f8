package vmm

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/runner/wire"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// A Launch describes a machine to start. Its files stay the caller's. An image
// is the file of its extent map followed by its layers.
type Launch struct {
	wire.Machine
	Info   engine.Info // of its engine
	Bounds Bounds
	Disk   []*os.File
	// DiskOf, if set with DurableDisk, is the place of an ended machine on the
	// same Disk. The new one takes over its writes.
	DiskOf Place

	// Either these,
	Kernel, Initramfs *os.File
	// or the state, the hot pages and the memory's image.
	Saved []*os.File
}

// Start runs program at a free place, and returns once its machine runs.
func Start(ctx context.Context, program string, at Place, l Launch) (*Process, Ports, error) {
	p, err := spawnFor(program, at, l)
	if err != nil {
		return nil, Ports{}, err
	}
	ports, err := p.Start(ctx, l)
	return p, ports, err
}

// Prepare is the part of a restore that needs none of l's files. It is not for a durable disk.
func Prepare(ctx context.Context, program string, at Place, l Launch) (*Process, error) {
	p, err := spawnFor(program, at, l)
	if err != nil {
		return nil, err
	}
	l.HasDevice = p.hasDevice
	if p.private, err = p.unnamed(); err == nil {
		_, err = p.call(ctx, wire.Request{Op: wire.OpPrepare, Machine: l.Machine})
	}
	if err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

func spawnFor(program string, at Place, l Launch) (*Process, error) {
	id, err := newIdentity(l)
	defer id.close()
	if err != nil {
		return nil, err
	}
	p, err := spawn(program, at, l.Bounds, id)
	if err == nil {
		p.hasDevice = id.device != nil
	}
	return p, err
}

// Move renames the folder of a process that has no machine yet.
func (p *Process) Move(dir string) error {
	if err := os.Rename(filepath.Dir(string(p.Place)), dir); err != nil {
		return err
	}
	p.Place = Place(filepath.Join(dir, filepath.Base(string(p.Place))))
	return nil
}

// Start starts the machine of a process that has none. If it fails, the process has ended.
func (p *Process) Start(ctx context.Context, l Launch) (Ports, error) {
	l.HasDevice = p.hasDevice
	ports, err := p.launch(ctx, l)
	if err != nil {
		p.Kill()
		if errLimit := p.overLimit(); errLimit != nil {
			err = api.Errorf(api.CodeNotRunning, "%w", errLimit)
		}
	}
	return ports, err
}

func (p *Process) launch(ctx context.Context, l Launch) (_ Ports, err error) {
	if l.DurableDisk {
		p.private, err = p.openDurableDisk(ctx, l.DiskOf)
	} else if p.private == nil {
		p.private, err = p.unnamed()
	}
	if err != nil {
		return Ports{}, err
	}
	defer p.private.Close()
	l.HasScratch = l.Info.NeedsScratch
	l.DiskLayers, l.OwnNetns = len(l.Disk)-1, l.Bounds.Netns
	request, source := wire.Request{Op: wire.OpBoot, Machine: l.Machine}, []*os.File{l.Kernel, l.Initramfs}
	if l.Saved != nil {
		request.Op, source = wire.OpRestore, l.Saved
	}
	files := slices.Concat([]*os.File{p.private}, l.Disk, source)
	if l.HasScratch {
		scratch, err := p.unnamed()
		if err != nil {
			return Ports{}, err
		}
		defer scratch.Close()
		files = append(files, scratch)
	}
	return newPorts(p.call(ctx, request, files...))
}

// Ports are the host's ends of a machine's sockets. The caller owns them.
type Ports struct {
	Agent *os.File // a byte stream
	Net   *os.File // an Ethernet frame a message
}

// Close closes both.
func (p Ports) Close() { unixfd.CloseAll(p.Agent, p.Net) }

// Attach returns the ports of a running machine.
func (p *Process) Attach(ctx context.Context) (Ports, error) {
	return newPorts(p.call(ctx, wire.Request{Op: wire.OpAttach}))
}

func newPorts(r reply, err error) (Ports, error) {
	fds := r.fds
	if err == nil && len(fds) < 2 {
		unixfd.CloseAll(wire.Files(fds)...)
		err = errors.New("forkd-vmm sent no ports")
	}
	if err != nil {
		return Ports{}, err
	}
	unixfd.CloseAll(wire.Files(fds[2:])...)
	return Ports{unixfd.Polled(fds[0]), unixfd.Polled(fds[1])}, nil
}

// Pause stops the machine.
func (p *Process) Pause(ctx context.Context) error {
	_, err := p.call(ctx, wire.Request{Op: wire.OpPause})
	return err
}

// Resume lets a paused machine run.
func (p *Process) Resume(ctx context.Context) error {
	_, err := p.call(ctx, wire.Request{Op: wire.OpResume})
	return err
}

// ReadOnly returns what an engine.Watcher does, and nothing on another engine.
func (p *Process) ReadOnly(ctx context.Context) ([]int, error) {
	r, err := p.call(ctx, wire.Request{Op: wire.OpReadOnly})
	return r.Blocks[:min(len(r.Blocks), engine.MaxReadOnly)], err
}

// Saved is a machine at one instant.
type Saved struct {
	Pause time.Duration // zero if the machine was paused already
	State []byte
	// Pages has the memory's page stream, and then the disk's.
	Pages io.Reader
}

// Save has read consume a machine's changes. A machine that was running has
// resumed by then. Cancelling ctx fails the reads, and leaves the machine be.
func (p *Process) Save(ctx context.Context, save wire.Save, read func(Saved) error) error {
	group := p.group().Group
	err := group.Loosen()
	if err == nil {
		err = p.save(ctx, save, read)
	}
	return cmp.Or(p.tighten(group), err)
}

func (p *Process) save(ctx context.Context, save wire.Save, read func(Saved) error) error {
	ours, theirs, err := unixfd.Pair(syscall.SOCK_STREAM)
	if err != nil {
		return err
	}
	sent := make(chan error, 1)
	go func() {
		defer theirs.Close()
		_, err := p.call(context.WithoutCancel(ctx), wire.Request{Op: wire.OpSave, Save: save}, theirs)
		sent <- err
	}()
	defer context.AfterFunc(ctx, func() { ours.Close() })()
	saved, err := readSaved(bufio.NewReaderSize(ours, 64<<10))
	if err == nil {
		err = read(saved)
	}
	ours.Close()
	// When one side fails, the other sees only a broken stream.
	if errSend := <-sent; errSend != nil && (err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		err = errSend
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func readSaved(r io.Reader) (Saved, error) {
	var header [wire.SavedHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return Saved{}, err
	}
	size := binary.LittleEndian.Uint64(header[8:])
	if size > engine.MaxStateBytes {
		return Saved{}, fmt.Errorf("the machine's state is over %d bytes", engine.MaxStateBytes)
	}
	saved := Saved{time.Duration(binary.LittleEndian.Uint64(header[:])), make([]byte, size), r}
	_, err := io.ReadFull(r, saved.State)
	return saved, err
}
