package network

import (
	"cmp"
	"errors"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/forkd-go/forkd/api"
)

const maxRules = 256

var namePattern = regexp.MustCompile(`^(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*$`)

// A Policy is an api.Network that has been checked. It never changes.
type Policy struct {
	mode  string
	rules []rule

	onlyPublic bool
	private    []netip.Prefix
}

// WithPrivateRanges returns the policy with public ranges that count as private.
func (p Policy) WithPrivateRanges(ranges []netip.Prefix) Policy {
	p.private = ranges
	return p
}

// zoneOf is like the function of that name, but knows the policy's private ranges.
func (p Policy) zoneOf(addr netip.Addr) zone {
	z := zoneOf(addr)
	if z.reach != open {
		return z
	}
	for _, prefix := range p.private {
		if prefix.Contains(addr) {
			return zone{prefix, byName, "an address in the private range " + prefix.String()}
		}
	}
	return z
}

// OnlyPublic returns the policy with entries that open nothing but public addresses.
func (p Policy) OnlyPublic() Policy {
	p.onlyPublic = true
	return p
}

// NamesPrivate reports whether an entry is plainly for addresses that aren't public.
func (p Policy) NamesPrivate() bool {
	return slices.ContainsFunc(p.rules, func(r rule) bool {
		z := p.zoneOf(r.prefix.Addr())
		return r.name == api.HostName || (r.name == "" && z.reach != open && r.prefix.Bits() >= z.prefix.Bits())
	})
}

// A rule is an allow entry. It has a name or a prefix.
type rule struct {
	name        string // with a wildcard, it starts with the dot
	prefix      netip.Prefix
	first, last uint16
}

// Complete returns n, which may be nil, with its mode filled in.
func Complete(n *api.Network) *api.Network {
	complete := *cmp.Or(n, new(api.Network))
	if complete.Mode == "" && complete.Allow != nil {
		complete.Mode = api.NetworkAllowlist
	}
	complete.Mode = cmp.Or(complete.Mode, api.NetworkPublic)
	return &complete
}

// NewPolicy takes nil for the default.
func NewPolicy(n *api.Network) (Policy, error) {
	switch n = Complete(n); {
	case n.Mode != api.NetworkPublic && n.Mode != api.NetworkNone && n.Mode != api.NetworkAllowlist:
		return Policy{}, api.Errorf(api.CodeInvalid, "the network's mode is %.80q: give public, none or allowlist", n.Mode)
	case n.Mode == api.NetworkNone && len(n.Allow) > 0:
		return Policy{}, api.Errorf(api.CodeInvalid, "the network's mode none allows nothing: leave out allow, or use allowlist")
	case len(n.Allow) > maxRules:
		return Policy{}, api.Errorf(api.CodeTooLarge, "allow has %d entries, and the limit is %d: use wildcards or CIDRs", len(n.Allow), maxRules)
	}
	p := Policy{mode: n.Mode}
	for _, entry := range n.Allow {
		r, err := parseRule(entry)
		if err != nil {
			return Policy{}, api.Errorf(api.CodeInvalid, "allow has %.80q: %w", entry, err)
		}
		p.rules = append(p.rules, r)
	}
	return p, nil
}

var errRule = errors.New("give a name, *.name, an IPv4 address or a CIDR, perhaps with :PORT or :FIRST-LAST")

func parseRule(entry string) (rule, error) {
	r := rule{first: 1, last: math.MaxUint16}
	target, ports, hasPorts := strings.Cut(strings.ToLower(entry), ":")
	if hasPorts {
		from, to, isRange := strings.Cut(ports, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.ParseUint(from, 10, 16)
		last, errLast := strconv.ParseUint(to, 10, 16)
		if errFirst != nil || errLast != nil || first == 0 || last < first {
			return r, errRule
		}
		r.first, r.last = uint16(first), uint16(last)
	}
	const maxName = 253
	if name := strings.TrimSuffix(target, "."); len(name) <= maxName && namePattern.MatchString(name) {
		r.name = strings.TrimPrefix(name, "*")
		return r, nil
	}
	if !strings.Contains(target, "/") {
		target += "/32"
	}
	prefix, err := netip.ParsePrefix(target)
	if err != nil {
		return r, errRule
	}
	r.prefix = prefix.Masked()
	if z := zoneOf(r.prefix.Addr()); z.reach == never && r.prefix.Bits() >= z.prefix.Bits() {
		return r, errors.New("no guest can reach " + z.what + "; the host's loopback is " + api.HostName)
	}
	return r, nil
}

func (r rule) wildcard() bool { return strings.HasPrefix(r.name, ".") }

// matches takes a name in lower case, with no final dot. In one with an escape,
// what looks like the end of a label may not be.
func (r rule) matches(name string) bool {
	if r.wildcard() {
		return strings.HasSuffix(name, r.name) && !strings.Contains(name, `\`)
	}
	return r.name != "" && name == r.name
}

func (r rule) covers(port uint16) bool { return r.first <= port && port <= r.last }

// opens takes the names that the address was resolved from.
func (r rule) opens(to netip.AddrPort, z zone, names []string) bool {
	switch {
	case !r.covers(to.Port()):
		return false
	case r.name == "":
		return r.prefix.Contains(to.Addr()) && r.prefix.Bits() >= z.prefix.Bits()
	case z.reach == byAddress || (z.reach == byName && r.wildcard()):
		return false
	}
	return slices.ContainsFunc(names, r.matches)
}

const (
	isOff     = "the network's mode is none"
	notListed = "no allow entry names it"
)

// refusesName says why a name may not be looked up, or returns "".
func (p Policy) refusesName(name string) (reason string) {
	switch {
	case p.mode == api.NetworkNone:
		return isOff
	case name == api.HostName && !slices.ContainsFunc(p.rules, func(r rule) bool { return r.name == name }):
		return notListed
	case p.mode == api.NetworkPublic || slices.ContainsFunc(p.rules, func(r rule) bool { return r.matches(name) }):
		return ""
	}
	return notListed
}

// refuses says why an address in a zone may not be dialled, or returns "".
func (p Policy) refuses(to netip.AddrPort, z zone, names []string) (reason string) {
	switch {
	case p.mode == api.NetworkNone:
		return isOff
	case p.onlyPublic && z.reach != open:
		return "it is " + z.what + ", and the tenant may reach only public ones"
	case to.Addr() == hostAlias:
		if slices.ContainsFunc(p.rules, func(r rule) bool { return r.name == api.HostName && r.covers(to.Port()) }) {
			return ""
		}
		return notListed
	case z.reach == never:
		return "no guest can reach " + z.what
	case z.reach == open && p.mode == api.NetworkPublic,
		slices.ContainsFunc(p.rules, func(r rule) bool { return r.opens(to, z, names) }):
		return ""
	case z.reach == open:
		return notListed
	}
	return "it is " + z.what + ", and no allow entry opens it"
}
