package sandbox

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/store"
)

// openManager returns a manager that can do all but start a machine.
func openManager(t *testing.T, config Config) *Manager {
	config.Home, config.CacheDir, config.Programs, config.Engine = home.Home(t.TempDir()), t.TempDir(), t.TempDir(), Auto
	for _, name := range []string{"forkd-vmm", "forkd-guest"} {
		check(t, os.WriteFile(filepath.Join(config.Programs, name), nil, 0o600))
	}
	m, err := Open(t.Context(), config)
	check(t, err)
	t.Cleanup(m.Close)
	return m
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// addSandbox lists one that has no machine, as a daemon does at its start.
func addSandbox(t *testing.T, m *Manager, id string, r record) *Sandbox {
	r.Version, r.Tenant, r.Options.TTLSecs = recordVersion, api.Operator, cmp.Or(r.Options.TTLSecs, new(int64(0)))
	check(t, os.Mkdir(m.sandboxDir(id), 0o700))
	m.adoptOne(t.Context(), id, &r)
	s, err := m.Get(api.Operator, id)
	check(t, err)
	return s
}

// awaitBlocked returns once a goroutine waits for a mutex in the named function.
func awaitBlocked(t *testing.T, function string) {
	t.Helper()
	buf := make([]byte, 1<<20)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		for stack := range bytes.SplitSeq(buf[:runtime.Stack(buf, true)], []byte("\n\n")) {
			if bytes.Contains(stack, []byte("[sync.Mutex.Lock")) && bytes.Contains(stack, []byte(function+"(")) {
				return
			}
		}
	}
	t.Fatalf("nothing waits in %s", function)
}

func TestCleanupAndAMoveNeverStrandASandbox(t *testing.T) {
	m := openManager(t, Config{})
	s := addSandbox(t, m, "failed", record{})
	move := hop.Move{Thing: hop.Thing{Tenant: api.Operator, ID: s.id}, Name: "move"}

	// The move begins after the cleanup has chosen the sandbox, and before it removes it.
	s.mu.Lock()
	var cleanup sync.WaitGroup
	cleanup.Go(func() { _, _ = m.Cleanup(api.Operator) })
	awaitBlocked(t, "(*Sandbox).Info")
	m.mu.Lock()
	s.mu.Unlock()
	awaitBlocked(t, "(*Manager).unlist")
	s.setMove(&move)
	m.mu.Unlock()
	cleanup.Wait()

	check(t, m.Conclude(t.Context(), hop.Outcome{Move: move}))
	cleaned, err := m.Cleanup(api.Operator)
	check(t, err)
	if used := m.used[use{api.Operator, sandboxesUsed}]; len(cleaned.Sandboxes) != 1 || used != 0 {
		t.Errorf("once the move was called off, a cleanup removed %v and left %d counted", cleaned.Sandboxes, used)
	}
	if err := s.beginMove(&move); api.CodeOf(err) != api.CodeNotFound {
		t.Errorf("a move after the removal: got %v", err)
	}
}

func TestWorkspaceIsNotDeletedFromUnderAMove(t *testing.T) {
	m := openManager(t, Config{})
	s := addSandbox(t, m, "moving", record{Workspace: "work"})
	check(t, m.workspaces.write(store.Key{Tenant: api.Operator, Name: "work"}, &workspace{Version: workspaceVersion, ID: "ws-a", Sandbox: s.id}))

	// The move begins after the deletion has looked for one.
	s.mu.Lock()
	deleted := make(chan error)
	go func() { deleted <- m.workspaces.Delete(t.Context(), api.Operator, "work") }()
	awaitBlocked(t, "(*Sandbox).moving")
	m.mu.Lock()
	s.mu.Unlock()
	awaitBlocked(t, "(*Workspaces).removeSandbox")
	s.setMove(&hop.Move{Name: "move"})
	m.mu.Unlock()

	if err := <-deleted; !errors.Is(err, ErrMoving) {
		t.Errorf("the deletion: got %v, want a refusal", err)
	}
	if _, err := m.workspaces.Get(api.Operator, "work"); err != nil {
		t.Errorf("the sandbox has lost its workspace: %v", err)
	}
}
