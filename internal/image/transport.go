package image

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/stall"
)

// A Transport carries every request to an OCI registry, and to the token
// servers and object stores that the registry names. It sends plain HTTP only
// over loopback and to the hosts that the operator listed.
//
// The rule is enforced here, below go-containerregistry, because that library
// falls back to plain HTTP for any private address and follows redirects to it.
//
// A nil *Transport is valid, and lists no hosts.
type Transport struct {
	insecure []endpoint
	network  *http.Transport
	loopback *http.Transport // uses no proxy, and connects only to loopback addresses
}

var defaultTransport = newTransport(nil, nil)

// NewTransport returns a Transport that also allows plain HTTP to the insecure
// hosts. Each is HOST:PORT, or HOST for all of its ports. A nil base means the
// host's network, proxy settings and certificate authorities.
func NewTransport(base *http.Transport, insecure []string) (*Transport, error) {
	var endpoints []endpoint
	for _, text := range insecure {
		e, ok := parseEndpoint(text)
		if !ok {
			return nil, fmt.Errorf("--insecure-registry %.80q is not a host: give HOST or HOST:PORT, with no scheme or path", text)
		}
		endpoints = append(endpoints, e)
	}
	return newTransport(base, endpoints), nil
}

func newTransport(base *http.Transport, insecure []endpoint) *Transport {
	base = cmp.Or(base, remote.DefaultTransport.(*http.Transport))
	local := base.Clone()
	local.Proxy = nil
	local.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := base.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		// A name server may answer for a name under .localhost with any address.
		if peer, ok := conn.RemoteAddr().(*net.TCPAddr); !ok || !peer.IP.IsLoopback() {
			conn.Close()
			return nil, &plainHTTPError{host: address}
		}
		return conn, nil
	}
	return &Transport{insecure: insecure, network: stall.Guard(base, stall.Limit), loopback: stall.Guard(local, stall.Limit)}
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	t = cmp.Or(t, defaultTransport)
	to := endpointOf(r.URL)
	switch {
	case r.URL.Scheme == "https":
		response, err := t.network.RoundTrip(r)
		if answeredPlainHTTP(err) && !t.allowsPlainHTTP(to) {
			return nil, &plainHTTPError{host: r.URL.Host}
		}
		return response, err
	case t.lists(to):
		return t.network.RoundTrip(r)
	case to.isLoopback():
		return t.loopback.RoundTrip(r)
	}
	if r.Body != nil {
		r.Body.Close()
	}
	if r.URL.Path == "/v2/" && r.Response == nil {
		// The library probes both schemes, so this is no sign that the registry
		// lacks TLS. The failure of the HTTPS probe is reported with this one.
		return nil, fmt.Errorf("not tried without --insecure-registry %s", r.URL.Host)
	}
	return nil, &plainHTTPError{host: r.URL.Host}
}

// Reference returns ref in the form to give to go-containerregistry, which tries
// plain HTTP for a host name only if the reference is marked as insecure.
func (t *Transport) Reference(ref name.Reference) name.Reference {
	host := ref.Context().RegistryStr()
	if !cmp.Or(t, defaultTransport).allowsPlainHTTP(endpointOf(&url.URL{Host: host})) {
		return ref
	}
	registry, err := name.NewRegistry(host, name.Insecure)
	if err != nil {
		return ref
	}
	switch marked := ref.(type) {
	case name.Tag:
		marked.Registry = registry
		return marked
	case name.Digest:
		marked.Registry = registry
		return marked
	}
	return ref
}

func (t *Transport) allowsPlainHTTP(to endpoint) bool { return to.isLoopback() || t.lists(to) }

func (t *Transport) lists(to endpoint) bool {
	return slices.Contains(t.insecure, to) || slices.Contains(t.insecure, endpoint{host: to.host})
}

// answeredPlainHTTP reports whether a TLS handshake got an HTTP response.
func answeredPlainHTTP(err error) bool {
	record, ok := errors.AsType[tls.RecordHeaderError](err)
	return ok && string(record.RecordHeader[:]) == "HTTP/"
}

// An endpoint is a host in lower case, and a port. An empty port stands for all.
type endpoint struct{ host, port string }

// endpointOf returns where a plain HTTP request for u would go.
func endpointOf(u *url.URL) endpoint {
	return endpoint{strings.ToLower(u.Hostname()), cmp.Or(u.Port(), "80")}
}

var endpointPattern = regexp.MustCompile(`^(?:([a-z0-9_][a-z0-9_.-]*)|\[([0-9a-f:.]+)\])(?::([1-9][0-9]*))?$`)

func parseEndpoint(text string) (endpoint, bool) {
	match := endpointPattern.FindStringSubmatch(strings.ToLower(text))
	if match == nil {
		return endpoint{}, false
	}
	e := endpoint{host: cmp.Or(match[1], match[2]), port: match[3]}
	_, err := strconv.ParseUint(e.port, 10, 16)
	return e, e.port == "" || err == nil
}

func (e endpoint) isLoopback() bool {
	if addr, err := netip.ParseAddr(e.host); err == nil {
		return addr.IsLoopback()
	}
	return e.host == "localhost" || strings.HasSuffix(e.host, ".localhost")
}

// A plainHTTPError says that a transfer needs plain HTTP to a host that isn't listed.
type plainHTTPError struct{ host string }

func (e *plainHTTPError) Error() string {
	return fmt.Sprintf("%s uses plain HTTP, which would send logins and data unencrypted: give it TLS, or start forkd serve (and any gateway) with --insecure-registry %[1]s", e.host)
}

// PlainHTTPRefusal returns the error to show if a Transport's refusal of plain
// HTTP caused err. Otherwise it returns nil.
func PlainHTTPRefusal(err error) error {
	if refusal, ok := errors.AsType[*plainHTTPError](err); ok {
		return api.Errorf(api.CodeForbidden, "%w", refusal)
	}
	return nil
}
