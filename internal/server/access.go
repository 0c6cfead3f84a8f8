package server

import (
	"context"
	"net/http"
	"net/netip"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/hop"
	"github.com/forkd-go/forkd/internal/tenant"
)

// caller is who made a request.
type caller struct {
	tenant   string
	operator bool // it has the operator's token, whichever tenant it acts as
	local    bool // the operator, on this host and as themselves
	visitor  bool // it has a link to a port or a file, and not the token itself
	paths    HostPaths
	hop      *hop.Hop // set if a gateway calls for it
}

// holder is whose token it has, so that no tenant can use up the operator's share,
// and no visitor a tenant's.
func (c caller) holder() string {
	name := c.tenant
	if c.operator {
		name = api.Operator
	}
	if c.visitor {
		return "visitors of " + name
	}
	return name
}

type callerKey struct{}

func callerOf(ctx context.Context) caller { return ctx.Value(callerKey{}).(caller) }

func (s *server) bearer(r *http.Request) (tenant.Tenant, bool) { return Bearer(r, s.Access().Tenants) }

// ErrNoToken refuses a request for which Bearer finds no tenant.
var ErrNoToken = api.Errorf(api.CodeUnauthorized, "the token is missing or wrong: send 'Authorization: Bearer TOKEN'; forkd env prints the local daemon's")

// Bearer returns the tenant whose token a request has.
func Bearer(r *http.Request, tenants tenant.Table) (tenant.Tenant, bool) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	t, ok := tenants.ByToken(strings.TrimSpace(token))
	return t, ok && strings.EqualFold(scheme, "Bearer")
}

// identify returns the token's tenant even with an error.
func (s *server) identify(r *http.Request) (caller, error) {
	t, ok := s.bearer(r)
	if !ok {
		return caller{}, ErrNoToken
	}
	c, access := caller{tenant: t.Name, operator: t.IsOperator()}, s.Access()
	if text := r.Header.Get(hop.Header); text != "" && c.operator {
		var err error
		if c.hop, err = hop.Decode(text); err != nil {
			return c, err
		}
	}
	if as := r.Header.Get(api.HeaderTenant); as != "" && as != t.Name {
		if !c.operator {
			return c, api.Errorf(api.CodeForbidden, "only the operator can act as a tenant: leave out %s", api.HeaderTenant)
		} else if !s.knows(access, as) {
			return c, api.Errorf(api.CodeNotFound, "there is no tenant %.80q: forkd tenants lists them", as)
		}
		c.tenant = as
	}
	c.local, c.paths = c.tenant == api.Operator && fromThisHost(r), access.Paths[c.tenant]
	if c.hop != nil {
		c.local, c.operator, c.visitor, c.paths = false, c.hop.Operator || c.hop.Own, c.hop.Visitor, HostPaths{}
	}
	return c, nil
}

// fromThisHost reports whether a request came over loopback, and not from a
// reverse proxy there that says it is passing on someone else's.
func fromThisHost(r *http.Request) bool {
	for _, header := range []string{"Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip"} {
		if r.Header.Get(header) != "" {
			return false
		}
	}
	from, _ := netip.ParseAddrPort(r.RemoteAddr)
	return from.Addr().IsLoopback()
}

// knows is true too of a tenant that has lost its token, and still owns something.
func (s *server) knows(access Access, name string) bool {
	if _, listed := access.Tenants[name]; listed || api.CheckTag(name) != nil {
		return listed
	}
	own, _ := s.manager.Tenants(name) // what can't be read isn't known
	return len(own) > 0
}

func onlyOperator(ctx context.Context) error {
	if !callerOf(ctx).operator {
		return api.Errorf(api.CodeForbidden, "this covers all tenants, so it needs the operator's token")
	}
	return nil
}
