// Package e2b speaks E2B's protocol, so that its SDKs work unmodified: the control
// API, the routes of its guest daemon envd, and those of its code interpreter. It
// translates them to REST calls, and makes each with its caller's API key.
package e2b

import (
	"net/http"
	"path"
	"regexp"

	"github.com/forkd-go/forkd/internal/budget"
	"github.com/forkd-go/forkd/internal/relay"
	"github.com/forkd-go/forkd/internal/turns"
)

// Config is what a Handler needs.
type Config struct {
	Connect relay.Connect
	// Secret seals the tokens that are handed out. Handlers that share it take each other's.
	Secret string
	// Template is the snapshot that stands for E2B's default templates.
	Template string
	// MaxRequests bounds each key's requests in progress. Zero is no bound.
	MaxRequests int
	// One of these lets signed file URLs work. Both may be nil.
	Ledger *Ledger
	Shared SharedLedger
}

// A Handler serves E2B's SDKs.
type Handler struct {
	config Config
	sealer sealer
	gate   budget.Gate
	mux    *http.ServeMux
	// deadlines is locked by sandbox id while a deadline is changed, since the
	// new one may depend on the old.
	deadlines turns.Keys[string]
}

// New returns a Handler.
func New(config Config) *Handler {
	h := &Handler{config: config, sealer: newSealer(config.Secret), gate: budget.Gate{MaxRequests: config.MaxRequests}, mux: http.NewServeMux()}
	h.addControlRoutes()
	h.addProcessRoutes()
	h.addFilesystemRoutes()
	h.addWatchRoutes()
	h.addCodeRoutes()
	h.envd("GET /files", forEnvd, (*guest).download)
	h.envd("POST /files", forEnvd, (*guest).upload)
	h.envd("GET /health", forEnvd, func(_ *guest, w http.ResponseWriter, _ *http.Request) error {
		w.WriteHeader(http.StatusNoContent)
		return nil
	})
	h.mux.HandleFunc("/", noRoute)
	return h
}

func noRoute(w http.ResponseWriter, r *http.Request) {
	writeError(w, r, unsupported("%.20s %.200s", r.Method, r.URL.Path))
}

var paths = regexp.MustCompile(`^/((v[23]/|unstable/)?(sandboxes|templates)|default-templates|snapshots|secrets|volumes|volumecontent|` +
	`process\.Process|filesystem\.Filesystem|files|health|execute|contexts)(/|$)`)

// Takes reports whether a request is in E2B's protocol.
func (h *Handler) Takes(r *http.Request) bool {
	if host, ok := parsePortHost(r.Host); ok {
		return host.token != "" || r.Header.Get(headerTrafficToken) != ""
	}
	return paths.MatchString(r.URL.Path) || r.Header.Get(headerSandbox) != ""
}

// ServeHTTP serves a guest's ports under their own host names, and nothing else there.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close") // a stranger keeps none: see welcome
	if host, ok := parsePortHost(r.Host); ok {
		h.proxy(w, r, host)
	} else if port := r.Header.Get(headerPort); port != "" && port != envdPort && port != interpreterPort {
		writeError(w, r, unsupported("reaching port %.20s by a header, and not by the name from get_host,", port))
	} else if escaped := r.URL.EscapedPath(); escaped != path.Clean(escaped) {
		noRoute(w, r) // the mux would redirect it, with a reply as long as the path
	} else {
		h.mux.ServeHTTP(w, r)
	}
}

// welcome lets a caller keep its connection, once REST has taken its key.
func welcome(w http.ResponseWriter) { w.Header().Del("Connection") }

// within runs f inside a holder's budget. Of the body, f keeps no more than most
// bytes in memory at once.
func (h *Handler) within(holder string, w http.ResponseWriter, r *http.Request, most int, f func(*http.Request) error) error {
	body, leave, err := h.gate.Enter(holder, r.Body, most)
	if err != nil {
		return err
	}
	defer leave()
	for _, name := range []string{"Content-Encoding", "Connect-Content-Encoding", "Grpc-Encoding"} {
		if encoding := r.Header.Get(name); encoding != "" && encoding != "identity" {
			if err := body.Reserve(most); err != nil {
				return err
			}
		}
	}
	welcome(w)
	charged := *r
	charged.Body = body
	return f(&charged)
}
