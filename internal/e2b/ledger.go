package e2b

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/hop"
)

const (
	// sweepEvery is how many tokens an API key is given between looks for those that are of no more use.
	sweepEvery = 64
	// maxPerSandbox bounds a sandbox's tokens, of which each API key and working directory gives one.
	maxPerSandbox = 8
	// slowestRequest is how long an expiry is remembered for a sandbox that has
	// no token, in case a request in progress is about to add the first.
	slowestRequest = time.Hour
)

// A Ledger remembers the access tokens that are in use. A signed file URL names
// neither its sandbox nor its caller, so it can only be tried against each.
type Ledger struct {
	dir string // has a file for each token, whose modification time is its expiry

	mu        sync.Mutex
	sandboxes map[string]*sandboxTokens // by id
	pruneAt   int                       // the size of sandboxes at which keep next prunes it
	given     map[string]int            // by API key
}

// sandboxTokens are the tokens of one sandbox, which expire together.
type sandboxTokens struct {
	tokens  []string // the one that was last given out is last
	expiry  time.Time
	created time.Time
}

// A SharedLedger takes a Ledger's place where several handlers serve the same sandboxes.
type SharedLedger interface {
	// KeepToken keeps a token for as long as the sandbox whose id it starts with.
	KeepToken(ctx context.Context, token string) error
	// FindSigner returns the token that made a signature, if any.
	FindSigner(context.Context, hop.Signature) (string, error)
}

// OpenLedger reads the ledger in a directory, which is made when it is first needed.
func OpenLedger(dir string) (*Ledger, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !os.IsNotExist(err) {
		return nil, err
	}
	l := &Ledger{dir: dir, sandboxes: map[string]*sandboxTokens{}, given: map[string]int{}}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		content, errRead := os.ReadFile(path)
		info, errInfo := entry.Info()
		token := string(content)
		if errors.Join(errRead, errInfo) != nil || l.path(token) != path {
			os.Remove(path) // its writing was cut short
			continue
		}
		s := l.entryLocked(sandboxOf(token))
		s.tokens = append(s.tokens, token)
		s.extend(info.ModTime())
	}
	l.pruneLocked()
	return l, nil
}

func sandboxOf(token string) string { return token[:min(len(token), api.IDLength)] }

func (l *Ledger) path(token string) string {
	return filepath.Join(l.dir, fmt.Sprintf("%.16x", sha256.Sum256([]byte(token))))
}

func (l *Ledger) entryLocked(id string) *sandboxTokens {
	if l.sandboxes[id] == nil {
		l.sandboxes[id] = &sandboxTokens{created: time.Now()}
	}
	return l.sandboxes[id]
}

func (s *sandboxTokens) extend(until time.Time) {
	if until.After(s.expiry) {
		s.expiry = until
	}
}

// keep remembers a sandbox's tokens at least until the given time, and adds one
// unless that is empty.
//
// An expiry never moves back, because requests arrive here in any order. A token
// that is kept too long opens nothing once its sandbox has ended.
func (l *Ledger) keep(id, added string, until time.Time) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.sandboxes) >= l.pruneAt {
		l.pruneLocked()
	}
	s := l.entryLocked(id)
	s.extend(until)
	var err error
	if added != "" {
		err = l.addLocked(s, added)
	}
	for _, token := range s.tokens {
		err = errors.Join(err, os.Chtimes(l.path(token), s.expiry, s.expiry))
	}
	if err != nil {
		slog.Warn("a sandbox's signed URLs won't outlast this daemon", "id", id, "error", err)
	}
}

// addLocked makes a token the sandbox's newest. At the limit, it replaces the oldest.
func (l *Ledger) addLocked(s *sandboxTokens, token string) error {
	if i := slices.Index(s.tokens, token); i >= 0 {
		s.tokens = append(slices.Delete(s.tokens, i, i+1), token)
		return nil
	}
	if len(s.tokens) >= maxPerSandbox {
		os.Remove(l.path(s.tokens[0]))
		s.tokens = slices.Delete(s.tokens, 0, 1)
	}
	s.tokens = append(s.tokens, token)
	return errors.Join(os.MkdirAll(l.dir, 0o700), os.WriteFile(l.path(token), []byte(token), 0o600))
}

// pruneLocked visits every sandbox, and forgets those that have expired. keep
// calls it only when their number has doubled, so its cost per call is constant.
func (l *Ledger) pruneLocked() {
	now := time.Now()
	for id, s := range l.sandboxes {
		if s.expiry.Before(now) || len(s.tokens) == 0 && now.Sub(s.created) > slowestRequest {
			l.forgetLocked(id)
		}
	}
	l.pruneAt = max(sweepEvery, 2*len(l.sandboxes))
}

// forget drops the tokens of a sandbox that has ended.
func (l *Ledger) forget(id string) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetLocked(id)
}

func (l *Ledger) forgetLocked(id string) {
	if s := l.sandboxes[id]; s != nil {
		for _, token := range s.tokens {
			os.Remove(l.path(token))
		}
		delete(l.sandboxes, id)
	}
}

// drop forgets one token.
func (l *Ledger) drop(token string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	os.Remove(l.path(token))
	if s := l.sandboxes[sandboxOf(token)]; s != nil {
		s.tokens = slices.DeleteFunc(s.tokens, func(other string) bool { return other == token })
		if len(s.tokens) == 0 {
			delete(l.sandboxes, sandboxOf(token))
		}
	}
}

// due counts a token that an API key was given, and reports whether it is time to sweep.
func (l *Ledger) due(key string) bool {
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.given[key]++
	return l.given[key]%sweepEvery == 0
}

// tokens returns all that haven't expired.
func (l *Ledger) tokens() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pruneLocked()
	all := make([]string, 0, len(l.sandboxes))
	for _, s := range l.sandboxes {
		all = append(all, s.tokens...)
	}
	return all
}
