package sandbox

import (
	"context"
	"fmt"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/runner/disk"
)

const recoveredWarning = "its machine was lost, so it was booted from its disk: it has every file that it had synced, and its memory and processes are new"

// hasDurableDisk reports whether the record's machine has a disk that outlasts it.
func (s *Sandbox) hasDurableDisk(r record) bool {
	return r.DiskFormat != 0 && s.place(r).HasDurableDisk()
}

// recoverInTurn boots the durable disk of a machine that has ended. If it fails,
// the disk is still there for another try.
func (s *Sandbox) recoverInTurn(ctx context.Context) error {
	if s.record.DiskFormat != disk.Format {
		return api.Errorf(api.CodeIncompatible, "the disk of sandbox %s has version %d, and this forkd reads version %d: upgrade forkd", s.id, s.record.DiskFormat, disk.Format)
	}
	snap, err := s.open(s.record.Snapshot)
	if err != nil {
		return err
	}
	defer s.manager.releaseSnapshot(snap)
	lost := s.place(s.record)
	if s.life == nil {
		lost.KillUnanswering()
	}
	if err := s.restart(ctx, snap, s.record, start{cold: true, diskOf: lost}); err != nil {
		return fmt.Errorf("boot the disk of the workspace %s: %w", s.record.Workspace, err)
	}
	return nil
}

// powerOff ends a machine that has a durable disk, and keeps the sandbox. It
// reports whether the machine has ended.
func (s *Sandbox) powerOff(ctx context.Context) bool {
	err := s.inTurn(ctx, func() error {
		if !s.hasDurableDisk(s.record) {
			return errSpared
		}
		if s.life != nil {
			s.life.Kill()
		}
		return nil
	})
	return err == nil
}
