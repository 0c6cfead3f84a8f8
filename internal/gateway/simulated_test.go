package gateway

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/gateway/fleet"
	"github.com/forkd-go/forkd/internal/gateway/members"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/pack"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/tenant"
)

const (
	simulatedTag = "python"
	// The tenant "bound" has a quota. Each token is its tenant's name.
	bound = "bound"
)

var simulatedPlatform = engine.Platform{Engine: "kvm", Version: "1", TSCkHz: 3_000_000}

// A simulation is a real gateway and a real registry. Its nodes are HTTP servers
// on loopback that start no guest, and answer at once.
type simulation struct {
	*Gateway
	nodes  []*simulatedNode
	update func([]members.Node)
	calls  atomic.Int64 // to all nodes, but for those that no request causes
}

type simulatedNode struct {
	*httptest.Server
	board *hop.Board

	mu     sync.Mutex
	report hop.Report
	made   int
	onFind func() string
	onFork func() // before it looks at its room
	claim  string // the id of the last
	broken bool   // it fails all but its reports
	guest  string // the id of a sandbox that was moved to it
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// publish puts a snapshot of one page in a registry.
func publish(tb testing.TB, repository string) store.Manifest {
	s, err := store.Open(tb.TempDir())
	must(tb, err)
	defer s.Close()
	txn := s.Begin()
	defer txn.Close()
	small, err := txn.PutBytes([]byte("small"))
	must(tb, err)
	m := store.Manifest{Settings: store.Settings{VCPUs: 1, MemoryMiB: 128}, Platform: simulatedPlatform, Kernel: small, Initramfs: small, State: small, Hot: small}
	m.Memory, err = txn.PutPages(store.Zeros(m.Settings.MemoryBytes()), func(put func(int64, []byte) error) error { return put(0, bytes.Repeat([]byte{1}, pages.Size)) })
	must(tb, err)
	m.Disk = m.Memory
	id, err := txn.PutManifest(m)
	must(tb, err)
	e, err := s.ExportID(store.Key{Tenant: api.Operator, Name: simulatedTag}, id)
	must(tb, err)
	defer e.Close()
	r, err := pack.OpenRepository(nil, repository)
	must(tb, err)
	_, err = r.Push(tb.Context(), e, false)
	must(tb, err)
	return m
}

// simulate gives shape each node's report, which has room, and holds the snapshot.
func simulate(tb testing.TB, count int, timeout time.Duration, shape func(i int, r *hop.Report)) *simulation {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	tb.Setenv("DOCKER_CONFIG", tb.TempDir())
	s, repository := new(simulation), packtest.StartRegistry(tb, api.RegistryAuth{}).Host+"/forkd"
	layer := hop.LayerName(publish(tb, repository).Memory.Layers[0])
	var list []members.Node
	for i := range count {
		n := &simulatedNode{board: hop.NewBoard(), report: hop.Report{
			Name: fmt.Sprintf("node-%03d", i), Hint: fmt.Sprintf("%04d", i), Instance: rand.Text(), Engine: "kvm", Generation: 1,
			Host: api.Host{Sandboxes: 100, MaxSandboxes: 1 << 30, MemoryTotalBytes: 1 << 38, MemoryAvailableBytes: 1 << 37},
			Holdings: &hop.Holdings{
				Platform: simulatedPlatform, Layers: []string{layer}, Tags: []hop.Tag{{Key: store.Key{Tenant: api.Operator, Name: simulatedTag}}},
			},
		}}
		if shape != nil {
			shape(i, &n.report)
		}
		n.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if n.caused(r) {
				s.calls.Add(1)
			}
			n.serve(w, r)
		}))
		tb.Cleanup(n.Close)
		s.nodes, list = append(s.nodes, n), append(list, members.Node{URL: n.URL})
	}
	source := func(ctx context.Context, update func([]members.Node)) error {
		s.update = update
		update(list)
		<-ctx.Done()
		return nil
	}
	access := Access{Tenants: tenant.Table{}, Token: api.Operator}
	must(tb, access.Tenants.Add(tenant.Tenant{Name: api.Operator}, api.Operator))
	must(tb, access.Tenants.Add(tenant.Tenant{Name: bound, Share: []string{"*"}, Quota: api.Quota{MaxSandboxes: 1 << 30}}, bound))
	var err error
	s.Gateway, err = New(Config{
		Access: func() Access { return access }, Members: source, Repository: repository, Transport: &http.Transport{MaxIdleConnsPerHost: 32}, NodeTimeout: timeout,
	})
	must(tb, err)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = s.Run(ctx) }) // its list can't fail
	tb.Cleanup(func() { stop(); running.Wait() })
	<-s.fleet.Ready()
	return s
}

// caused is false for the calls that only time brings: reports, sweeps, and renewals of a claim.
func (n *simulatedNode) caused(r *http.Request) bool {
	call := path.Base(r.URL.Path)
	if call != string(hop.Stake) {
		return call != string(hop.Poll) && call != string(hop.Sync)
	}
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	var c hop.Claim
	_ = json.Unmarshal(body, &c)
	n.mu.Lock()
	defer n.mu.Unlock()
	renewal := c.ID == n.claim
	n.claim = c.ID
	return !renewal
}

// refuses answers as a daemon does if it is draining, or lacks the room.
func (n *simulatedNode) refuses(w http.ResponseWriter, count int) bool {
	if h := n.report.Host; !n.report.Draining && h.Sandboxes+count <= h.MaxSandboxes {
		return false
	}
	w.WriteHeader(api.CodeCapacity.Status())
	_ = json.NewEncoder(w).Encode(api.Error{Code: api.CodeCapacity, Message: n.report.Name + " refuses"})
	return true
}

func (n *simulatedNode) serve(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	n.mu.Lock()
	defer n.mu.Unlock()
	has := func(id string) bool { return id == n.guest || strings.HasSuffix(id, n.report.Hint) }
	var out any
	var in hop.Claim // it has the id of a search, and the n of a fork, too
	_ = json.Unmarshal(body, &in)
	switch call := strings.TrimPrefix(r.URL.Path, hop.Prefix); {
	case call == string(hop.Poll):
		report := n.report
		if string(body) == fmt.Sprint(report.Generation) {
			report.Holdings = nil
		}
		out = report
	case n.broken:
		panic(http.ErrAbortHandler)
	case call == string(hop.Sync):
	case call == string(hop.Stake):
		out = n.board.Stake(in)
	case call == string(hop.Yield):
		n.board.Yield(in)
	case call == string(hop.Find):
		out = map[bool]string{false: hop.Unknown}[has(in.ID)]
		if n.onFind != nil {
			out = n.onFind()
		}
	case call == "/v1/sandboxes" && r.Method == http.MethodGet:
		out = []api.Sandbox{{ID: strings.Repeat("a", 20) + n.report.Hint}}
	case call == "/v1/packs":
		if n.refuses(w, 0) {
			return
		}
		out = api.Snapshot{Tag: string(body) + "-on-" + n.report.Name}
	case call == "/v1/sandboxes":
		if n.onFork != nil {
			n.onFork()
		}
		if n.refuses(w, in.N) {
			return
		}
		n.report.Host.Sandboxes += in.N
		made := make([]api.Sandbox, in.N)
		for i := range made {
			made[i] = api.Sandbox{ID: strings.ToLower(rand.Text()[:20]) + n.report.Hint, Node: n.report.Name}
		}
		n.made, out = n.made+in.N, made
	case !has(strings.Split(call, "/")[3]):
		w.Header().Set(hop.HeaderAbsent, hop.Unknown)
		w.WriteHeader(http.StatusMisdirectedRequest)
		return
	case r.Method == http.MethodDelete:
		n.report.Host.Sandboxes--
	default:
		out = api.ExecResult{Output: api.Output{Stdout: n.report.Name}}
	}
	_ = json.NewEncoder(w).Encode(out)
}

// do returns the status and the body of the reply, as one text.
func (s *simulation) do(token, method, target, body string) string {
	r, w := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set("Authorization", "Bearer "+token)
	s.ServeHTTP(w, r)
	return fmt.Sprint(w.Code, " ", w.Body)
}

func (s *simulation) create(token string, n int, more string) string {
	return s.do(token, http.MethodPost, "/v1/sandboxes", fmt.Sprintf(`{"snapshot_tag": %q, "n": %d%s}`, simulatedTag, n, more))
}

func (s *simulation) exec(id string) string {
	return s.do(api.Operator, http.MethodPost, "/v1/sandboxes/"+id+"/exec", `{"args": ["true"]}`)
}

// known returns a node as the gateway knows it.
func (s *simulation) known(i int) *fleet.Node {
	nodes := s.fleet.View().Nodes
	return nodes[slices.IndexFunc(nodes, func(n *fleet.Node) bool { return n.URL == s.nodes[i].URL })]
}

func idOn(node int) string { return fmt.Sprintf("%s%04d", strings.Repeat("a", 20), node) }

// shares returns how many sandboxes each node has made since the last call.
func (s *simulation) shares() (made []int) {
	for _, n := range s.nodes {
		n.mu.Lock()
		made, n.made = append(made, n.made), 0
		n.mu.Unlock()
	}
	return made
}

func expect(tb testing.TB, got string, wanted ...string) {
	tb.Helper()
	for _, want := range wanted {
		if !strings.Contains(got, want) {
			tb.Fatalf("got %.500s, want %q in it", got, want)
		}
	}
}
