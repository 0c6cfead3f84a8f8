package runner

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/internal/runner/disk"
	"github.com/forkd-go/forkd/internal/runner/wire"
)

// An instant is a machine's state, memory and disk, all from one pause.
type instant struct {
	state      []byte
	sendMemory func() error
	disk       *disk.View
}

func (r *runner) save(request wire.Save, out *os.File) error {
	live, start := !r.paused, time.Now()
	var pause time.Duration
	if live {
		if err := r.pause(); err != nil {
			return err
		}
	}
	fixed, err := r.fix(request, out, live)
	if live {
		if err := r.machine.Resume(); err != nil {
			r.halt.Stop(err)
		}
		pause = time.Since(start)
	}
	if err != nil {
		return err
	}
	defer fixed.disk.Close()

	header := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(pause)), uint64(len(fixed.state)))
	if _, err = out.Write(append(header, fixed.state...)); err != nil {
		_ = syscall.Shutdown(int(out.Fd()), syscall.SHUT_WR) // so that sendMemory only clears up
	}
	if err := errors.Join(err, fixed.sendMemory()); err != nil {
		return fmt.Errorf("save memory: %w", err)
	}
	if err := fixed.disk.Send(out); err != nil {
		return fmt.Errorf("save the disk: %w", err)
	}
	return nil
}

// fix needs the machine paused. Unless it is live, it must stay so until its
// memory has been sent.
func (r *runner) fix(request wire.Save, out *os.File, live bool) (fixed instant, err error) {
	if fixed.state, err = r.machine.SaveState(); err != nil {
		return fixed, fmt.Errorf("save the machine's state: %w", err)
	}
	fixed.sendMemory = func() error {
		dirty, ram, err := r.machine.Dirty()
		if err != nil {
			return err
		}
		return pages.Send(out, ram, dirty)
	}
	if live {
		if fixed.sendMemory, err = r.machine.Fix(out); err != nil {
			return fixed, err
		}
	}
	fixed.disk = r.disk.Fix(request.Name, request.Since)
	return fixed, nil
}
