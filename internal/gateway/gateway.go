// Package gateway serves the REST interface in front of many daemons. It keeps
// nothing that it can't learn again from them and from their registry, so any
// number of gateways can run at once.
package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/budget"
	"github.com/forkd-go/forkd/internal/gateway/fleet"
	"github.com/forkd-go/forkd/internal/gateway/members"
	"github.com/forkd-go/forkd/internal/gateway/move"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/pack"
	"github.com/forkd-go/forkd/internal/recent"
	"github.com/forkd-go/forkd/internal/server"
	"github.com/forkd-go/forkd/internal/tenant"
)

// Access says who may call, at one moment. Nodes must have the same.
type Access struct {
	Tenants tenant.Table
	Token   string // the operator's, with which nodes are called
}

// Config is fixed for a Gateway's life.
type Config struct {
	Access     func() Access
	Members    members.Source
	Repository string
	Registries *image.Transport  // to the repository; may be nil
	Transport  http.RoundTripper // to the nodes
	// NodeTimeout is how long a node may be silent before it is lost.
	NodeTimeout time.Duration
	MaxRequests int // in progress, for each tenant; zero for no bound
}

// A Gateway is an http.Handler while Run runs.
type Gateway struct {
	Config
	fleet      *fleet.Fleet
	repository *pack.Repository
	login      atomic.Pointer[api.RegistryAuth]
	mover      move.Mover
	mux        *http.ServeMux

	found    recent.Map[hop.Thing, *fleet.Node] // where the hints are wrong
	signers  signers
	searches sync.Map // each holder's slots, as a channel

	requests, bodyBytes budget.Counter
	metrics             *prometheus.Registry
	failures            *prometheus.CounterVec

	life  context.Context // of work that no request waits for
	end   context.CancelFunc
	tasks sync.WaitGroup
}

// New makes no call.
func New(c Config) (g *Gateway, err error) {
	g = &Gateway{Config: c, mux: http.NewServeMux()}
	if g.repository, err = pack.OpenRepository(c.Registries, c.Repository); err != nil {
		return nil, err
	}
	if err := g.readLogin(); err != nil {
		return nil, err
	}
	g.fleet = fleet.New(fleet.Config{
		Transport: c.Transport, Timeout: c.NodeTimeout, Token: func() string { return c.Access().Token },
		Registry: func() hop.Registry { return hop.Registry{Repository: c.Repository, Login: *g.login.Load()} },
	})
	g.mover, g.found.Size = move.Mover{Fleet: g.fleet, Repository: g.repository}, 1<<17
	g.life, g.end = context.WithCancel(context.Background())
	g.addStatusRoutes()
	g.addSandboxRoutes()
	g.addSnapshotRoutes()
	g.addWorkspaceRoutes()
	g.addPoolRoutes()
	g.addNodeRoutes()
	return g, nil
}

// Run follows the nodes until ctx ends. End that after the last request.
func (g *Gateway) Run(ctx context.Context) error {
	defer g.tasks.Wait()
	defer g.end()
	g.tasks.Go(g.keepUp)
	return g.fleet.Run(ctx, g.Members)
}

// Once reports whether no gateway has been given a name within its life.
func (g *Gateway) Once(ctx context.Context, name string, life time.Duration) (bool, error) {
	return g.fleet.Once(ctx, name, life)
}

type callKey struct{}

// handle adds a route. serve returns an error only if it has written nothing.
func (g *Gateway) handle(pattern string, serve func(*call) error) {
	g.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		c := r.Context().Value(callKey{}).(*call)
		c.r = r
		if err := serve(c); err != nil {
			g.writeError(w, err)
		}
	})
}

func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := g.serve(w, r); err != nil {
		if api.CodeOf(err) == api.CodeUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
			w.Header().Set("Connection", "close")
		}
		g.writeError(w, err)
	}
}

// plainHost is what net/http sends on as it is. The host decides whether a request is
// a guest's, so a node must see the same one. That of an absolute target is unchecked so far.
var plainHost = regexp.MustCompile(`^[A-Za-z0-9_.:\[\]-]*$`)

func (g *Gateway) serve(w http.ResponseWriter, r *http.Request) error {
	if !plainHost.MatchString(r.Host) {
		return api.Errorf(api.CodeInvalid, "%.80q is not a host name: give one in ASCII", r.Host)
	}
	tenants := g.Access().Tenants
	if id, owner, err := server.ProxyTarget(r, tenants); err != nil {
		return err
	} else if id != "" {
		return g.within(visitorsOf(owner), func() error { return g.proxy(w, r, visitorsOf(owner), id) })
	}
	if path := r.URL.EscapedPath(); (path == "/healthz" || path == "/readyz") && (r.Method == http.MethodGet || r.Method == http.MethodHead) {
		return g.probe(w, path == "/readyz")
	}
	t, ok := server.Bearer(r, tenants)
	if !ok {
		return server.ErrNoToken
	}
	select {
	case <-g.fleet.Ready():
	case <-r.Context().Done():
		return r.Context().Err()
	}
	c := &call{Gateway: g, w: w, tenant: t, hop: hop.Hop{Remote: r.RemoteAddr, Operator: t.IsOperator(), Visitor: budget.IsVisit(r)}}
	c.ctx = context.WithValue(r.Context(), callKey{}, c)
	r = r.WithContext(c.ctx)
	_, r.Pattern = g.mux.Handler(r)
	if err := cmp.Or(c.actAs(r.Header.Get(api.HeaderTenant), tenants), server.CheckRoute(g.mux, w, r)); err != nil {
		return err
	}
	if c.holder = t.Name; c.hop.Visitor {
		c.holder = visitorsOf(t.Name)
	}
	return g.within(c.holder, func() error {
		defer c.finish()
		g.mux.ServeHTTP(w, r)
		return nil
	})
}

func visitorsOf(tenant string) string { return "visitors of " + tenant }

// within counts a request against its holder's limit.
func (g *Gateway) within(holder string, serve func() error) error {
	if !g.requests.Take(holder, 1, g.MaxRequests) {
		return api.Errorf(api.CodeCapacity, "%d requests are in progress, which is the limit: end some streams, or raise the gateway's --max-requests", g.MaxRequests)
	}
	defer g.requests.Give(holder, 1)
	return serve()
}

// probe doesn't depend on the nodes' health: with none, the gateway still says why.
func (g *Gateway) probe(w http.ResponseWriter, ready bool) error {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(fleet.Interval)) // anyone may ask
	select {
	case <-g.fleet.Ready():
	default:
		if ready {
			return api.Errorf(api.CodeHostSetup, "the gateway has yet to hear from its nodes")
		}
	}
	return reply(w, http.StatusOK, api.Health{OK: true})
}

func (c *call) actAs(name string, tenants tenant.Table) error {
	if name == "" || name == c.tenant.Name {
		return nil
	} else if !c.hop.Operator {
		return api.Errorf(api.CodeForbidden, "only the operator can act as a tenant: leave out %s", api.HeaderTenant)
	}
	v := c.fleet.View()
	if _, listed := tenants[name]; !listed && v.Sandboxes[name] == 0 && !v.Tenants[name] {
		return api.Errorf(api.CodeNotFound, "there is no tenant %.80q: forkd tenants lists them", name)
	}
	c.tenant = tenants.Get(name)
	return nil
}

func (g *Gateway) failure(err error) *api.Error {
	code := api.CodeOf(err)
	if !errors.Is(err, context.Canceled) { // or the caller has gone
		if g.failures.WithLabelValues(string(code)).Inc(); code == api.CodeInternal {
			slog.Error("a request failed", "error", err)
		}
	}
	return &api.Error{Message: err.Error(), Code: code}
}

func (g *Gateway) writeError(w http.ResponseWriter, err error) {
	_ = reply(w, api.CodeOf(err).Status(), g.failure(err)) // an error is always JSON
}

// reply fails only if it has written nothing.
func reply(w http.ResponseWriter, status int, body any) error {
	data, err := json.Marshal(body)
	if err == nil {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = w.Write(append(data, '\n')) // the client may have gone
	}
	return err
}
