package e2b

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
)

func openLedger(t *testing.T, dir string) *Ledger {
	t.Helper()
	l, err := OpenLedger(dir)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func endingAt(unix int64) api.Sandbox {
	return api.Sandbox{ID: someID, State: api.StateRunning, CreateOptions: api.CreateOptions{DeadlineUnix: unix}}
}

// A connect reads the sandbox's deadline and then waits for the guest. The
// timeout is extended meanwhile, and the old deadline has passed by its end.
func TestASlowConnectKeepsTheNewerExpiry(t *testing.T) {
	for name, connectedBefore := range map[string]bool{"a second connect": true, "the first connect": false} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t)
			r := httptest.NewRequest(http.MethodPost, "/", nil)
			c := call{Handler: g.Handler, ctx: t.Context(), r: r, client: g.config.Connect(r, "key")}
			c.sandbox = c.client.Sandbox(someID)
			now := time.Now().Unix()
			if connectedBefore {
				c.admit(endingAt(now+60), "/")
			}
			g.answer("PATCH /v1/sandboxes/{id}", endingAt(now+3600))
			if _, err := c.setTimeout(lifetime{new(int64(3600))}); err != nil {
				t.Fatal(err)
			}
			c.admit(endingAt(now-1), "/")

			for when, l := range map[string]*Ledger{"now": g.config.Ledger, "after a restart": openLedger(t, g.config.Ledger.dir)} {
				if got := l.tokens(); !slices.Equal(got, []string{g.token}) {
					t.Errorf("%s the ledger has %q, want the token of the sandbox that still runs", when, got)
				}
			}
		})
	}
}

func TestKeepingATokenDoesNotSlowWithOtherSandboxes(t *testing.T) {
	l, later := openLedger(t, t.TempDir()), time.Now().Add(time.Hour)
	keep := func(i int) {
		id := fmt.Sprintf("%0*d", api.IDLength, i)
		l.keep(id, id+"token", later)
	}
	// The fastest of many calls is not affected by the load on the host.
	fastest := func() time.Duration {
		best := time.Hour
		for range 200 {
			later = later.Add(time.Second)
			start := time.Now()
			keep(0)
			best = min(best, time.Since(start))
		}
		return best
	}
	alone := fastest()
	for i := range 3000 {
		keep(i)
	}
	if crowded := fastest(); crowded > 5*alone {
		t.Errorf("a call takes %v among 3,000 sandboxes, and %v alone", crowded, alone)
	}
}

func TestLedgerForgetsWhatHasEnded(t *testing.T) {
	dir, later := t.TempDir(), time.Now().Add(time.Hour)
	l, id := openLedger(t, dir), func(letter string) string { return strings.Repeat(letter, api.IDLength) }
	for _, letter := range []string{"a", "b", "c"} {
		l.keep(id(letter), id(letter)+"token", later)
	}
	if err := os.Chtimes(l.path(id("b")+"token"), time.Unix(1, 0), time.Unix(1, 0)); err != nil {
		t.Fatal(err)
	}
	openLedger(t, dir).forget(id("c"))
	if got := openLedger(t, dir).sandboxes; len(got) != 1 || got[id("a")].expiry.Unix() != later.Unix() {
		t.Errorf("got %v, want only the first sandbox", got)
	}

	for i := range 4 * sweepEvery {
		expired := fmt.Sprintf("%0*d", api.IDLength, i)
		l.keep(expired, expired+"token", time.Unix(1, 0))
	}
	if files, err := os.ReadDir(dir); err != nil || len(files) > sweepEvery {
		t.Errorf("got %d files and %v, want the expired tokens to be removed as others come", len(files), err)
	}
}
