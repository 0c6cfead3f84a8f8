package image

import (
	"context"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
)

func TestAnImageIsPulledOverPlainHTTPOnlyIfListed(t *testing.T) {
	r := startRegistry(t)
	r.push(t, "app", load(t, plainImage(file("version", "1"))))
	// Whatever address is asked for, this connects to the test's own registry.
	base := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, r.host)
	}}
	cache := t.TempDir()
	for _, host := range []string{"10.1.2.3:5000", "registry.test:5000"} {
		src := Source{Ref: host + "/app", SizeMiB: 16, Auth: &api.RegistryAuth{Username: "ann", Password: "sesame"}}
		var err error
		src.Transport, err = NewTransport(base, []string{host})
		must(t, err)
		wantFile(t, build(t, cache, src), "version", "1")

		// The cached copy must not hide the refusal, as it would an outage.
		src.Transport, err = NewTransport(base, nil)
		must(t, err)
		_, err = Build(t.Context(), cache, src, nil)
		if api.CodeOf(err) != api.CodeForbidden || !strings.Contains(err.Error(), "--insecure-registry "+host) {
			t.Errorf("%s: got %v, want a refusal that names the flag", host, err)
		}
	}
}

func TestAnInsecureRegistryIsAHost(t *testing.T) {
	for _, text := range []string{"", "http://r.test", "r.test/team", "10.0.0.0/8", "*.test", "r.test:", "r.test:0", "r.test:65536", "fd00::1", "ann@r.test"} {
		if _, err := NewTransport(nil, []string{text}); err == nil || !strings.Contains(err.Error(), "HOST:PORT") {
			t.Errorf("%q: got %v, want a refusal", text, err)
		}
	}
}
