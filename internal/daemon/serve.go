// Package daemon runs the daemon of a home, and starts and stops it for the CLI.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/audit"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/relay"
	"github.com/forkd-go/forkd/internal/reload"
	"github.com/forkd-go/forkd/internal/sandbox"
	"github.com/forkd-go/forkd/internal/server"
	"github.com/forkd-go/forkd/internal/tenant"
)

const (
	// drainTimeout is how long requests may go on once the daemon is stopping.
	drainTimeout   = 2 * time.Second
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
	maxHeaderBytes = 64 << 10
)

// Serve runs the daemon until ctx ends.
func Serve(ctx context.Context, h home.Home, o Options) error {
	debug.SetGCPercent(400) // the heap is small, and a collection delays a fork
	cache, errCache := home.CacheDir()
	self, errSelf := os.Executable()
	var errPath error
	o.TokenFile, errPath = filepath.Abs(cmp.Or(o.TokenFile, h.TokenFile()))
	for i := 0; i < len(o.AllowPaths) && errPath == nil; i++ {
		o.AllowPaths[i], errPath = filepath.Abs(o.AllowPaths[i])
	}
	if err := errors.Join(o.Check(), errCache, errSelf, errPath, h.Create()); err != nil {
		return err
	}
	registries, err := image.NewTransport(nil, o.InsecureRegistries)
	if err != nil {
		return err
	}
	privateRanges, err := o.privateRanges()
	if err != nil {
		return err
	}
	lock, err := h.Lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	rest := server.Config{Limits: o.Requests, Metrics: prometheus.NewRegistry()}
	if rest.Access, err = reload.Follow("the tenants and tokens", func() (server.Access, error) { return readAccess(h, o, cache, self) }); err != nil {
		return err
	}
	token, err := home.ReadToken(o.TokenFile)
	if err != nil {
		return err
	}
	if o.AuditLog != noAudit {
		if rest.Audit, err = audit.Open(cmp.Or(o.AuditLog, h.AuditFile())); err != nil {
			return err
		}
		defer rest.Audit.Close()
	}
	listeners, err := listen(ctx, o)
	if err != nil {
		return err
	}
	var ports []uint16
	for _, l := range listeners {
		defer l.Close()
		ports = append(ports, addressOf(l).Port())
	}
	exposed := !addressOf(listeners[0]).Addr().IsLoopback()
	hostName, _ := os.Hostname() // a node is known by its hint too
	manager, err := sandbox.Open(ctx, sandbox.Config{
		Home: h, CacheDir: cache, Programs: filepath.Dir(self), Engine: o.Engine, NodeName: cmp.Or(o.NodeName, hostName),
		NoEmulation: exposed, MaxSandboxes: o.MaxSandboxes, Limits: o.Work, Timeouts: o.Timeouts, Spares: o.Spares, Ephemeral: o.Ephemeral,
		DNS: o.DNS, PrivateRanges: privateRanges, Registries: registries,
		APIPorts: ports, CgroupParent: o.CgroupParent, Probes: o.Probes, Metrics: rest.Metrics,
		Tenants: func() tenant.Table { return rest.Access().Tenants },
		Observe: func(tenant string, c api.Change) {
			rest.Audit.Write(audit.Entry{Tenant: tenant, Change: c.Kind, Cause: c.Cause, ID: c.ID, Tag: c.Tag})
		},
	})
	if err != nil {
		return err
	}
	defer manager.Close()
	hibernate := func() {
		if o.SuspendOnStop {
			manager.Hibernate(context.WithoutCancel(ctx))
		}
	}
	defer hibernate()

	inner := relay.Listen()
	defer inner.Close()
	others, err := ways(h, o, inner.Connect)
	if err != nil {
		return err
	}
	handler := server.Impatient(route(server.New(manager, rest), others), o.StallTimeout)
	local := home.Daemon{URL: urlOf("http", listeners[len(listeners)-1]), PID: os.Getpid(), TokenFile: o.TokenFile, Engine: o.Engine}
	if o.TLSCert != "" {
		local.TLSURL = urlOf("https", listeners[0])
	} else if exposed {
		slog.Warn("tokens and data cross the network in the clear: give --tls-cert and --tls-key")
	}
	if err := lock.Announce(local); err != nil {
		return err
	}
	slog.Info("serving", "url", cmp.Or(local.TLSURL, local.URL), "home", h, "token_file", o.TokenFile, "engine", o.Engine)
	if len(privateRanges) > 0 {
		slog.Info("these ranges count as private for guests", "ranges", privateRanges)
	}
	if o.Ready != nil {
		o.Ready(local.URL, token)
	}
	return run(ctx, handler, append(listeners, inner), hibernate)
}

// run returns only when every handler has, so that each has undone its work. If one is
// slow to, as on a registry that has stalled, it calls overdue and then waits on.
func run(ctx context.Context, handler http.Handler, listeners []net.Listener, overdue func()) error {
	requests, abort := context.WithCancel(context.Background())
	defer abort()
	connections := newConnections()
	var handling sync.RWMutex // a connection that was hijacked has left the server's count
	s := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handling.RLock()
			defer handling.RUnlock()
			connections.serve(handler, w, r)
		}),
		DisableGeneralOptionsHandler: true, // it would wait for a body without limit
		ReadHeaderTimeout:            headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		BaseContext: func(net.Listener) context.Context { return requests }, ConnContext: withConn, ConnState: connections.track,
		ErrorLog: log.New(serverLog{}, "", 0),
	}
	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		go func() { failed <- s.Serve(listener) }()
	}
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	_ = s.Shutdown(drain) // what is still open then is cut off
	abort()
	s.Close()
	handled := make(chan struct{})
	go func() {
		connections.wait()
		handling.Lock()
		defer handling.Unlock()
		close(handled)
	}()
	select {
	case <-handled:
	case <-time.After(drainTimeout):
		overdue()
		<-handled
	}
	return err
}

// serverLog takes net/http's complaints. Anyone can cause a failed handshake.
type serverLog struct{}

func (serverLog) Write(line []byte) (int, error) {
	level, text := slog.LevelError, strings.TrimSpace(string(line))
	if strings.Contains(text, "TLS handshake error") {
		level = slog.LevelDebug
	}
	slog.Log(context.Background(), level, "the HTTP server", "says", text)
	return len(line), nil
}
