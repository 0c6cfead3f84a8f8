package network

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
)

const (
	maxLearned     = 4096
	maxDenials     = 64
	logsPerMinute  = 10
	recallInterval = 30 * time.Second
)

// A Gate applies a policy to one sandbox, and remembers what it denied.
type Gate struct {
	host   *Host
	policy Policy

	recalling sync.Mutex // take before mu
	recalled  time.Time

	mu       sync.Mutex
	id       string
	open     map[string]int
	names    map[netip.Addr][]string // what the guest has resolved
	learned  []netip.Addr            // one for each of those names, oldest first
	denials  []api.Denial            // oldest first
	logSince time.Time
	logged   int
}

// NewGate returns the gate of a new sandbox.
func (h *Host) NewGate(p Policy) *Gate { return &Gate{host: h, policy: p} }

// Denials returns the recent ones, oldest first.
func (g *Gate) Denials() []api.Denial {
	g.mu.Lock()
	defer g.mu.Unlock()
	return append([]api.Denial{}, g.denials...)
}

// judge returns the address to dial for the one that the guest named, or else
// the reason not to.
func (g *Gate) judge(protocol string, to netip.AddrPort) (dial netip.AddrPort, reason string) {
	z, onHost := g.policy.zoneOf(to.Addr()), to.Addr() == hostAlias
	if z.reach != never && g.host.owns(to.Addr()) {
		z, onHost = hostZone(to.Addr()), true
	}
	g.mu.Lock()
	reason = g.policy.refuses(to, z, g.names[to.Addr()])
	g.mu.Unlock()
	switch {
	case reason != "":
		return dial, reason
	case onHost && protocol == TCP && g.host.shielded(to.Port()):
		return dial, "the port is the daemon's, or leads to a sandbox"
	case to.Addr() == hostAlias:
		return netip.AddrPortFrom(hostLoopback, to.Port()), ""
	}
	return to, ""
}

// admit is judge with the denial recorded, and with room taken for a socket.
func (g *Gate) admit(protocol string, to netip.AddrPort) (dial netip.AddrPort, ok bool) {
	dial, reason := g.judge(protocol, to)
	if reason == "" {
		reason = g.take(protocol)
	}
	if reason == "" {
		return dial, true
	}
	d := api.Denial{Protocol: protocol, Target: to.String(), Reason: reason}
	g.mu.Lock()
	if names := g.names[to.Addr()]; len(names) > 0 {
		d.Name = names[len(names)-1]
	} else if to.Addr() == hostAlias {
		d.Name = api.HostName
	}
	g.mu.Unlock()
	g.deny(d)
	return dial, false
}

// take makes room for a socket until release, or says why there is none.
func (g *Gate) take(protocol string) (reason string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open[protocol] >= limits[protocol] {
		return fmt.Sprintf("the sandbox has %d open, which is the limit", limits[protocol])
	}
	if g.host.sockets.Add(1) > g.host.maxSockets {
		g.host.sockets.Add(-1)
		return "the daemon is short of descriptors: raise its limit of open files"
	}
	if g.open == nil {
		g.open = map[string]int{}
	}
	g.open[protocol]++
	return ""
}

func (g *Gate) release(protocol string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open[protocol]--
	g.host.sockets.Add(-1)
}

func (g *Gate) deny(d api.Denial) {
	g.host.denials[d.Protocol].Add(1)
	now := time.Now()
	g.mu.Lock()
	d.Count, d.AtUnix = 1, now.Unix()
	same := slices.IndexFunc(g.denials, func(old api.Denial) bool {
		return old.Protocol == d.Protocol && old.Target == d.Target && old.Reason == d.Reason
	})
	if same >= 0 {
		d.Count += g.denials[same].Count
		g.denials = slices.Delete(g.denials, same, same+1)
	} else if len(g.denials) == maxDenials {
		g.denials = slices.Delete(g.denials, 0, 1)
	}
	g.denials = append(g.denials, d)
	if now.Sub(g.logSince) > time.Minute {
		g.logSince, g.logged = now, 0
	}
	g.logged++
	id, log := g.id, g.logged <= logsPerMinute
	g.mu.Unlock()
	if log {
		slog.Info("a guest was denied", "id", id, "protocol", d.Protocol, "target", d.Target, "name", d.Name, "reason", d.Reason)
	}
}

// learn notes the addresses in the answer for a name.
func (g *Gate) learn(name string, answer *dns.Msg) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.names == nil {
		g.names = map[netip.Addr][]string{}
	}
	for _, record := range answer.Answer {
		a, ok := record.(*dns.A)
		if !ok {
			continue
		}
		addr, ok := netip.AddrFromSlice(a.A.To4())
		if !ok || slices.Contains(g.names[addr], name) {
			continue
		}
		g.names[addr], g.learned = append(g.names[addr], name), append(g.learned, addr)
		if len(g.learned) > maxLearned {
			oldest := g.learned[0]
			if g.names[oldest], g.learned = g.names[oldest][1:], g.learned[1:]; len(g.names[oldest]) == 0 {
				delete(g.names, oldest)
			}
		}
	}
}

// recall resolves the whole names in the policy if an address would be denied.
// The guest may have it from before a fork, or from an earlier daemon.
func (g *Gate) recall(ctx context.Context, to netip.AddrPort) {
	if _, reason := g.judge(TCP, to); reason == "" || zoneOf(to.Addr()).reach == never {
		return
	}
	g.recalling.Lock()
	defer g.recalling.Unlock()
	if time.Since(g.recalled) < recallInterval {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var lookups errgroup.Group
	lookups.SetLimit(8)
	for _, r := range g.policy.rules {
		if r.name != "" && !r.wildcard() && r.name != api.HostName {
			lookups.Go(func() error {
				answer, err := g.host.resolve(ctx, dns.Fqdn(r.name), dns.TypeA)
				if err == nil {
					g.learn(r.name, answer)
				}
				return err
			})
		}
	}
	_ = lookups.Wait() // a name that doesn't resolve opens nothing
	g.recalled = time.Now()
}
