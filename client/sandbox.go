package client

import (
	"context"
	"io"
	"net/http"
	"net/url"

	"github.com/forkd-go/forkd/api"
)

// A Sandbox is a handle on a sandbox.
type Sandbox struct {
	// Sandbox is how Fork found it. From Client.Sandbox, it has only the ID.
	api.Sandbox

	client *Client
}

// Fork makes n sandboxes from a snapshot: all, ready for a command, or none.
func (c *Client) Fork(ctx context.Context, tag string, n int, options api.CreateOptions) ([]*Sandbox, error) {
	return c.fork(ctx, "/v1/sandboxes", api.CreateRequest{SnapshotTag: tag, N: &n, CreateOptions: options})
}

func (c *Client) fork(ctx context.Context, path string, request any) ([]*Sandbox, error) {
	infos, err := call[[]api.Sandbox](ctx, c, http.MethodPost, path, request)
	var sandboxes []*Sandbox
	for _, info := range infos {
		sandboxes = append(sandboxes, &Sandbox{info, c})
	}
	return sandboxes, err
}

// Sandboxes lists the sandboxes, oldest first.
func (c *Client) Sandboxes(ctx context.Context) ([]api.Sandbox, error) {
	return call[[]api.Sandbox](ctx, c, http.MethodGet, "/v1/sandboxes", nil)
}

// Sandbox returns a handle on an existing sandbox, without calling the daemon.
func (c *Client) Sandbox(id string) *Sandbox { return &Sandbox{api.Sandbox{ID: id}, c} }

func (s *Sandbox) path(rest string) string { return "/v1/sandboxes/" + url.PathEscape(s.ID) + rest }

// Info describes the sandbox as it is now.
func (s *Sandbox) Info(ctx context.Context) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, s.client, http.MethodGet, s.path(""), nil)
}

// Kill ends the sandbox and frees all that it held. A workspace's is suspended instead.
func (s *Sandbox) Kill(ctx context.Context) error {
	return s.client.act(ctx, http.MethodDelete, s.path(""), nil)
}

// Ping asks the guest's agent for a sign of life.
func (s *Sandbox) Ping(ctx context.Context) (api.Pong, error) {
	return call[api.Pong](ctx, s.client, http.MethodPost, s.path("/ping"), nil)
}

// Logs returns the guest's console log.
func (s *Sandbox) Logs(ctx context.Context) ([]byte, error) {
	response, err := s.client.do(ctx, http.MethodGet, s.path("/logs"), nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}

// Eval runs Python in the warm interpreter. An exception is no error of the
// call: it is in the result.
func (s *Sandbox) Eval(ctx context.Context, request api.EvalRequest) (api.EvalResult, error) {
	return call[api.EvalResult](ctx, s.client, http.MethodPost, s.path("/eval"), request)
}

// EvalStream is Eval with output and charts passed to handle as they come.
func (s *Sandbox) EvalStream(ctx context.Context, request api.EvalRequest, handle Handler) (api.EvalResult, error) {
	return follow(ctx, s.client, http.MethodPost, s.path("/eval/stream"), request, handle, func(e api.Event) *api.EvalResult { return e.Result })
}

// Interrupt raises KeyboardInterrupt in the Python that is running.
func (s *Sandbox) Interrupt(ctx context.Context) error {
	return s.client.act(ctx, http.MethodPost, s.path("/eval/interrupt"), nil)
}
