package pack

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/pack/packtest"
)

var testLogin = &api.RegistryAuth{Username: "ann", Password: "sesame"}

// A fakeNetwork connects made-up addresses to a registry on loopback, and
// records what is sent without TLS. It never dials the address that was asked for.
type fakeNetwork struct {
	registry *packtest.Registry
	secure   *httptest.Server // the same registry, with TLS
	routes   map[string]net.Addr

	mu    sync.Mutex
	plain map[string]int // requests, by the address that was dialled
}

// newFakeNetwork takes the addresses that serve plain HTTP, and those that serve TLS.
func newFakeNetwork(t *testing.T, plain, secure []string) *fakeNetwork {
	n := &fakeNetwork{registry: packtest.StartRegistry(t, *testLogin), routes: map[string]net.Addr{}, plain: map[string]int{}}
	n.secure = httptest.NewUnstartedServer(n.registry.Config.Handler)
	n.secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	n.secure.StartTLS()
	t.Cleanup(n.secure.Close)
	for _, address := range plain {
		n.routes[address] = n.registry.Listener.Addr()
	}
	for _, address := range secure {
		n.routes[address] = n.secure.Listener.Addr()
	}
	return n
}

func (n *fakeNetwork) base() *http.Transport {
	roots := x509.NewCertPool()
	roots.AddCert(n.secure.Certificate())
	return &http.Transport{
		DialContext: n.dial, DisableKeepAlives: true,
		TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: n.secure.Certificate().DNSNames[0]},
	}
}

func (n *fakeNetwork) transport(t *testing.T, insecure ...string) *image.Transport {
	via, err := image.NewTransport(n.base(), insecure)
	must(t, err)
	return via
}

func (n *fakeNetwork) dial(ctx context.Context, network, address string) (net.Conn, error) {
	server, ok := n.routes[address]
	if !ok {
		return nil, &net.OpError{Op: "dial", Net: network, Err: fmt.Errorf("nothing listens on %s", address)}
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, server.String())
	if err != nil {
		return nil, err
	}
	return &recordedConn{Conn: conn, network: n, address: address}, nil
}

func (n *fakeNetwork) plainRequests(address string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.plain[address]
}

type recordedConn struct {
	net.Conn
	network *fakeNetwork
	address string
	first   sync.Once
}

func (c *recordedConn) Write(p []byte) (int, error) {
	const tlsHandshake = 22
	c.first.Do(func() {
		if p[0] != tlsHandshake {
			c.network.mu.Lock()
			defer c.network.mu.Unlock()
			c.network.plain[c.address]++
		}
	})
	return c.Conn.Write(p)
}

// RemoteAddr acts as if a name server had given one name under .localhost a private address.
func (c *recordedConn) RemoteAddr() net.Addr {
	if strings.HasPrefix(c.address, "elsewhere.localhost:") {
		return net.TCPAddrFromAddrPort(netip.MustParseAddrPort("10.1.2.3:5000"))
	}
	return c.Conn.RemoteAddr()
}

// callAll makes every kind of call to a registry, and returns each one's error.
func callAll(t *testing.T, via *image.Transport, registry string) map[string]error {
	ctx, h, errs := t.Context(), newHost(t), map[string]error{}
	h.add(t, "a", "", 1)
	_, errs["push"] = Push(ctx, via, h.export(t, "a"), api.PushRequest{Target: registry + "/snap", RegistryAuth: testLogin}, nil)
	_, errs["pull"] = Pull(ctx, via, registry+"/snap", testLogin, newHost(t).as(""), nil)

	cluster, err := OpenRepository(via, registry+"/cluster")
	must(t, err)
	cluster.SetLogin(*testLogin)
	artifact, err := cluster.Push(ctx, h.export(t, "a"), true)
	if errs["cluster push"] = err; err != nil {
		artifact = hashOf(nil).String()
	}
	errs["cluster pull"] = cluster.Pull(ctx, artifact, newHost(t).as(""))
	_, errs["cluster lookup"] = cluster.Lookup(ctx, key("a"))
	_, _, errs["cluster list"] = cluster.List(ctx, key("a").Tenant, func(string) bool { return true })
	_, errs["cluster identity"] = cluster.Identity(ctx)
	errs["cluster remove"] = cluster.Remove(ctx, key("a"))
	return errs
}

func TestPlainHTTPIsRefusedUnlessListed(t *testing.T) {
	for _, registry := range []string{"10.1.2.3:5000", "172.16.0.9:5000", "192.168.1.1", "registry.test:5000", "[fd00::1]:5000", "elsewhere.localhost:5000"} {
		t.Run(registry, func(t *testing.T) {
			address, host := registry, registry
			if i := strings.LastIndexByte(registry, ':'); i >= 0 {
				host = registry[:i]
			} else {
				address += ":80"
			}
			n := newFakeNetwork(t, []string{address}, nil)
			for call, err := range callAll(t, n.transport(t, "other.test", host+":5001"), registry) {
				if err == nil || !strings.Contains(err.Error(), "--insecure-registry "+registry) {
					t.Errorf("%s: got %v, want a refusal that names the flag and the host", call, err)
				}
			}
			if got := n.plainRequests(address); got != 0 {
				t.Fatalf("%d requests were sent in the clear", got)
			}
			for _, entry := range []string{address, strings.ToUpper(host)} {
				for call, err := range callAll(t, n.transport(t, entry), registry) {
					if err != nil {
						t.Errorf("%s, with %s listed: %v", call, entry, err)
					}
				}
			}
			if n.plainRequests(address) == 0 {
				t.Error("no request to the listed host was recorded")
			}
		})
	}
}

func TestLoopbackAndTLSNeedNoListing(t *testing.T) {
	plain := []string{"127.0.0.2:5000", "[::1]:5000", "localhost:5000", "dev.localhost:5000"}
	n := newFakeNetwork(t, plain, []string{"10.1.2.3:5000", "10.1.2.4:443"})
	for _, registry := range append(plain, "10.1.2.3:5000", "10.1.2.4") {
		for call, err := range callAll(t, n.transport(t), registry) {
			if err != nil {
				t.Errorf("%s at %s: %v", call, registry, err)
			}
		}
	}
}

func TestPlainHTTPToLoopbackSkipsTheProxy(t *testing.T) {
	const registry, proxy = "dev.localhost:5000", "proxy.test:3128"
	n := newFakeNetwork(t, []string{registry, proxy}, nil)
	base := n.base()
	base.Proxy = func(r *http.Request) (*url.URL, error) {
		if r.URL.Scheme == "http" {
			return url.Parse("http://" + proxy)
		}
		return nil, nil
	}
	via, err := image.NewTransport(base, nil)
	must(t, err)
	must(t, callAll(t, via, registry)["push"])
	if got := n.plainRequests(proxy); got != 0 {
		t.Errorf("the proxy got %d requests in the clear", got)
	}
}

func TestARegistryCannotSendAClientOnToPlainHTTP(t *testing.T) {
	const secure, listed, other = "secure.test:443", "listed.test:5000", "other.test:5000"
	redirect := func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "http://"+other+r.URL.Path, http.StatusTemporaryRedirect)
	}
	for name, c := range map[string]struct {
		registry, request, call string
		answer                  http.HandlerFunc
	}{
		"the first request": {secure, "GET /v2/", "push", redirect},
		"a download":        {secure, "GET /v2/snap/blobs/", "pull", redirect},
		"an upload location": {secure, "POST /v2/snap/blobs/", "push", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "http://"+other+"/upload")
			w.WriteHeader(http.StatusAccepted)
		}},
		"a token realm": {listed, "GET /v2/", "push", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+other+`/token"`)
			w.WriteHeader(http.StatusUnauthorized)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newFakeNetwork(t, []string{listed, other}, []string{secure})
			n.registry.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
				matches := r.Host != other && strings.HasPrefix(r.Method+" "+r.URL.Path, c.request)
				if matches {
					c.answer(w, r)
				}
				return matches
			})
			wantError(t, callAll(t, n.transport(t, listed), c.registry)[c.call], api.CodeForbidden, "--insecure-registry "+other)
			if got := n.plainRequests(other); got != 0 {
				t.Errorf("%d requests were sent in the clear", got)
			}
		})
	}
}
