package daemon

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/pflag"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/config"
	"github.com/forkd-go/forkd/internal/console"
	"github.com/forkd-go/forkd/internal/e2b"
	"github.com/forkd-go/forkd/internal/gateway"
	"github.com/forkd-go/forkd/internal/gateway/members"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/mcp"
	"github.com/forkd-go/forkd/internal/relay"
	"github.com/forkd-go/forkd/internal/reload"
	"github.com/forkd-go/forkd/internal/server"
	"github.com/forkd-go/forkd/internal/tenant"
)

// GatewayOptions are the settings of forkd gateway.
type GatewayOptions struct {
	Config          config.File // has the tenants
	Members         members.Source
	Listen          string
	TokenFile       string // empty means the home's
	TLSCert, TLSKey string
	Registry        string
	NodeServerName  string
	NodeTimeout     time.Duration
	E2BTemplate     string
	MaxRequests     int
	StallTimeout    time.Duration
	// InsecureRegistries are the hosts, besides loopback, that may be called with plain HTTP.
	InsecureRegistries []string
}

// AddFlags gives each setting but the members a flag, and its default.
func (o *GatewayOptions) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.Listen, "listen", DefaultListen, "the `address` of the API")
	flags.StringVar(&o.Registry, "registry", "", "the `repository` that holds the cluster's snapshots, as HOST/NAME; its login is Docker's")
	addInsecureRegistryFlag(flags, &o.InsecureRegistries)
	flags.StringVar(&o.TokenFile, "token-file", "", "the `file` with the operator's token, which the nodes have too (default $FORKD_HOME/token)")
	flags.StringVar(&o.TLSCert, "tls-cert", "", "serve HTTPS with the certificate chain in this PEM `file`, which is read again when it changes")
	flags.StringVar(&o.TLSKey, "tls-key", "", "the PEM `file` with its key")
	flags.StringVar(&o.NodeServerName, "node-server-name", "", "the `name` in the certificates of nodes that serve HTTPS, if not their addresses; FORKD_CA_FILE has their authorities")
	flags.DurationVar(&o.NodeTimeout, "node-timeout", 5*time.Second, "count a node as lost once it has been silent for this long")
	flags.StringVar(&o.E2BTemplate, "e2b-template", defaultE2BTemplate, "the `snapshot` that stands for E2B's default templates")
	flags.IntVar(&o.MaxRequests, "max-requests", 16384, "the most requests that a tenant may have in progress at this gateway")
	flags.DurationVar(&o.StallTimeout, "stall-timeout", 10*time.Minute, "drop a client that sends none of its body, or takes none of its reply, for this long")
	config.Mark(flags, config.Path, "token-file", "tls-cert", "tls-key")
}

// listening returns the settings that a gateway has in common with a daemon.
func (o GatewayOptions) listening() Options {
	return Options{
		Listen: o.Listen, TLSCert: o.TLSCert, TLSKey: o.TLSKey, StallTimeout: o.StallTimeout, E2BTemplate: o.E2BTemplate,
		InsecureRegistries: o.InsecureRegistries, MaxSandboxes: 1,
	}
}

// Check refuses settings that can't hold.
func (o GatewayOptions) Check() error {
	if o.Registry == "" {
		return errors.New("a cluster keeps its snapshots in an OCI registry: give --registry HOST/REPOSITORY")
	} else if o.NodeTimeout < time.Second {
		return fmt.Errorf("--node-timeout is %v: give 1s or more", o.NodeTimeout)
	}
	return o.listening().Check()
}

// access makes no token, as the nodes wouldn't know it.
func (o GatewayOptions) access(h home.Home) (gateway.Access, error) {
	access := gateway.Access{Tenants: tenant.Table{}}
	all, err := o.Config.Tenants()
	if err != nil {
		return access, err
	}
	for _, t := range append(all, tenant.Tenant{Name: api.Operator, TokenFile: cmp.Or(o.TokenFile, h.TokenFile())}) {
		t.TokenFile = cmp.Or(t.TokenFile, h.TenantTokenFile(t.Name))
		if access.Token, err = home.ReadToken(t.TokenFile); err != nil { // the operator's is last
			return access, fmt.Errorf("%w; a gateway needs the token files that its nodes have", err)
		} else if err := access.Tenants.Add(t, access.Token); err != nil {
			return access, err
		}
	}
	return access, nil
}

// transport uses no proxy, and only HTTP/1.1, as tunnels are upgrades of it.
func (o GatewayOptions) transport() (*http.Transport, error) {
	trust := &tls.Config{ServerName: o.NodeServerName}
	if path := os.Getenv("FORKD_CA_FILE"); path != "" {
		pem, err := os.ReadFile(path)
		if trust.RootCAs = x509.NewCertPool(); err != nil {
			return nil, fmt.Errorf("read FORKD_CA_FILE: %w", err)
		} else if !trust.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("FORKD_CA_FILE, %s, holds no certificate in PEM", path)
		}
	}
	return &http.Transport{
		DialContext: (&net.Dialer{Timeout: o.NodeTimeout}).DialContext, TLSClientConfig: trust, TLSHandshakeTimeout: o.NodeTimeout,
		DisableCompression: true, MaxIdleConnsPerHost: 32, IdleConnTimeout: time.Minute,
	}, nil
}

// ServeGateway runs a gateway until ctx ends. It writes no file.
func ServeGateway(ctx context.Context, h home.Home, o GatewayOptions) error {
	debug.SetGCPercent(400)
	if err := o.Check(); err != nil {
		return err
	}
	access, err := reload.Follow("the tenants and tokens", func() (gateway.Access, error) { return o.access(h) })
	if err != nil {
		return err
	}
	transport, err := o.transport()
	if err != nil {
		return err
	}
	defer transport.CloseIdleConnections()
	registries, err := image.NewTransport(nil, o.InsecureRegistries)
	if err != nil {
		return err
	}
	g, err := gateway.New(gateway.Config{
		Access: access, Members: o.Members, Repository: o.Registry, Registries: registries,
		Transport: transport, NodeTimeout: o.NodeTimeout, MaxRequests: o.MaxRequests,
	})
	if err != nil {
		return fmt.Errorf("--registry: %w", err)
	}
	listeners, err := listen(ctx, o.listening())
	if err != nil {
		return err
	}
	public, scheme := listeners[0], "http"
	defer public.Close()
	if o.TLSCert != "" {
		scheme = "https"
		listeners[1].Close() // a gateway has no clients of its own home
	} else if !addressOf(public).Addr().IsLoopback() {
		slog.Warn("tokens and data cross the network in the clear: give --tls-cert and --tls-key")
	}

	// Every gateway has the operator's token, and so the same secrets.
	secret := func(purpose string) []byte {
		mac := hmac.New(sha256.New, []byte(access().Token))
		mac.Write([]byte("gateway " + purpose))
		return mac.Sum(nil)
	}
	inner := relay.Listen()
	defer inner.Close()
	handler := server.Impatient(route(g, []way{
		e2b.New(e2b.Config{
			Connect: inner.Connect, Secret: hex.EncodeToString(secret("e2b")), Template: cmp.Or(o.E2BTemplate, defaultE2BTemplate),
			MaxRequests: o.MaxRequests, Shared: g,
		}),
		mcp.NewHandler(inner.Connect, server.ForGuest, o.MaxRequests),
		console.New(console.Config{Connect: inner.Connect, ForGuest: server.ForGuest, Key: (*[32]byte)(secret("console")), Once: g.Once}),
	}), o.StallTimeout)

	// The nodes are followed until the last request has undone its work.
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	followed := make(chan error)
	go func() {
		err := g.Run(following)
		stop()
		followed <- err
	}()
	slog.Info("serving", "url", urlOf(scheme, public), "registry", o.Registry)
	err = run(ctx, handler, []net.Listener{public, inner}, func() {})
	stopFollowing()
	return cmp.Or(<-followed, err)
}
