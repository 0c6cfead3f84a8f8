package sandbox

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"path"
	"path/filepath"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/turns"
)

// historyLocks serializes the updates to each sandbox's histories.
var historyLocks turns.Keys[*Sandbox]

// isHistory reports whether a guest's path is forkd's own, and so is no change.
func isHistory(file string) bool {
	return file == changeset.HistoryDir || strings.HasPrefix(file, changeset.HistoryDir+"/")
}

func (s *Sandbox) uploadCache() *changeset.Cache {
	return changeset.NewCache(filepath.Join(s.manager.sandboxDir(s.id), "uploads"))
}

// WriteRecordedTree is WriteTree for the content of the caller's directory local. It
// records the files, so that the changes for local are found from them. The
// upload succeeds even if it can't be recorded, as on a full or read-only root disk.
func (s *Sandbox) WriteRecordedTree(ctx context.Context, dir, local string, tar io.Reader, user string) error {
	_, err := s.Stat(ctx, dir, true)
	created := api.CodeOf(err) == api.CodeNotFound // WriteTree reports any other failure

	var upload changeset.Upload
	scanned, copied := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The guest judges the tar. One that can't be scanned is only not recorded.
		upload, _ = changeset.ScanUpload(scanned, s.uploadCache())
		_, _ = io.Copy(io.Discard, scanned)
	}()
	err = s.WriteTree(ctx, dir, io.TeeReader(tar, copied), user)
	copied.Close()
	<-done
	if err != nil || upload == nil {
		return err
	}
	err = s.updateHistory(ctx, dir, local, func(h *changeset.History, root string) error {
		h.AddUpload(root, upload, created)
		return nil
	})
	if err != nil {
		slog.Warn("an upload was not recorded as a starting point", "id", s.id, "path", dir, "error", err)
	}
	return nil
}

// RecordApplied records that the caller's directory local has taken the entries
// of a bundle of dir, so that they are not taken for local changes next time.
func (s *Sandbox) RecordApplied(ctx context.Context, dir, local string, entries []api.ChangeEntry) error {
	return s.updateHistory(ctx, dir, local, func(h *changeset.History, root string) error {
		if err := h.AddApplied(root, entries); err != nil {
			return invalid("%v", err)
		}
		return nil
	})
}

func (s *Sandbox) updateHistory(ctx context.Context, dir, local string, update func(h *changeset.History, root string) error) error {
	info, err := s.Stat(ctx, dir, true)
	if err != nil {
		return err
	}
	root := path.Join("/", info.Path)
	file := path.Join(changeset.HistoryDir, changeset.HistoryName(local, root))

	unlock, err := historyLocks.Lock(ctx, s)
	if err != nil {
		return err
	}
	defer unlock()
	var old historyBuffer
	if err := s.ReadFile(ctx, file, func(api.FileInfo) io.Writer { return &old }); err != nil && !isNoHistory(err) {
		return err
	}
	history := changeset.DecodeHistory(old.data)
	if err := update(history, root); err != nil {
		return err
	}
	_, err = s.WriteFile(ctx, file, bytes.NewReader(history.Encode()), FileOptions{Mode: new(uint32(0o600)), User: "0:0"})
	return err
}

func useHistories(ctx context.Context, c *changeset.Comparison, local string, start, now *machine.Machine) error {
	current, err := readHistories(ctx, now)
	if err != nil || len(current) == 0 {
		return err
	}
	old, err := readHistories(ctx, start)
	if err != nil {
		return err
	}
	return c.UseHistories(local, old, current)
}

func readHistories(ctx context.Context, m *machine.Machine) (changeset.Histories, error) {
	var tar historyBuffer
	if err := copyData(ctx, m, proto.OpReadTree, changeset.HistoryDir, nil, &tar); isNoHistory(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	all, err := changeset.ReadHistories(bytes.NewReader(tar.data))
	if err != nil {
		return nil, api.Errorf(api.CodeGuest, "read %s: %w", changeset.HistoryDir, err)
	}
	return all, nil
}

var errLargeHistory = errors.New("the history is too large")

// isNoHistory reports whether a history is missing or too large to use.
func isNoHistory(err error) bool {
	return api.CodeOf(err) == api.CodeNotFound || errors.Is(err, errLargeHistory)
}

// A historyBuffer collects what a guest sends, up to changeset.MaxHistoryBytes.
type historyBuffer struct{ data []byte }

func (b *historyBuffer) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > changeset.MaxHistoryBytes {
		b.data = nil
		return 0, errLargeHistory
	}
	b.data = append(b.data, p...)
	return len(p), nil
}
