package network

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestClusterRangesAreEstimatedFromAPod(t *testing.T) {
	for _, tt := range []struct{ apiService, own, want string }{
		{"34.118.224.1", "127.0.0.1/8 10.8.1.7/24 fe80::1/64", "[34.118.224.0/19 10.8.0.0/16]"}, // GKE's is a /20
		{"172.32.0.1", "172.33.4.5/32", "[172.32.0.0/12 172.33.0.0/16]"},
		{"198.51.100.1", "198.19.2.3/15", "[198.51.100.0/22 198.18.0.0/15]"},
		{"203.0.113.10", "", "[203.0.113.10/32]"},
		{"api.example.test", "203.0.113.9/24", "[203.0.0.0/16]"},
		{"fd00::1", "fd01::5/64", "[]"},
	} {
		var own []netip.Prefix
		for text := range strings.FieldsSeq(tt.own) {
			own = append(own, netip.MustParsePrefix(text))
		}
		equal(t, tt.apiService, fmt.Sprint(estimateClusterRanges(tt.apiService, own)), tt.want)
	}
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	ranges, err := ClusterRanges()
	check(t, err)
	equal(t, "the ranges outside a pod", len(ranges), 0)
}

func TestPrivateRangesAreClosedLikePrivateAddresses(t *testing.T) {
	ranges, err := ParseRanges([]string{"203.0.113.77/25", "", "192.0.2.9", "fd00::/8", "169.254.0.0/16"})
	check(t, err)
	w := newWorld(t)
	w.serveNames(t, map[string][]string{"db.svc.test": {"203.0.113.5"}, "meta.svc.test": {"169.254.1.1"}})
	for allow, want := range map[string]string{
		"":                          "203.0.113.200",
		"0.0.0.0/0 *.svc.test":      "203.0.113.200",
		"db.svc.test meta.svc.test": "203.0.113.5 203.0.113.200",
		"203.0.113.0/25 192.0.2.9":  "203.0.113.5 192.0.2.9 203.0.113.200",
	} {
		gate := w.gate(t, "public", strings.Fields(allow)...)
		gate.policy = gate.policy.WithPrivateRanges(ranges)
		g := newGuest(t, gate)
		for _, address := range []string{g.lookUp(t, "db.svc.test"), g.lookUp(t, "meta.svc.test"), "192.0.2.9", "203.0.113.200"} {
			_, _ = g.dial(t, TCP, address+":80") // the dialer records it, and refuses
		}
		equal(t, "with "+allow, strings.NewReplacer("tcp ", "", ":80", "", ",", "").Replace(w.drain(&w.dialled)), want)
		equal(t, "a tenant needs private_network for "+allow, gate.policy.NamesPrivate(), strings.Contains(allow, "/25"))
	}
	for _, text := range []string{"svc.test", "1.2.3.4/33", "1.2.3.4:80"} {
		if _, err := ParseRanges([]string{text}); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}
