package server

import (
	"context"
	"net/http"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/sandbox"
)

const sandboxPath = "/v1/sandboxes/{id}"

// Target is the part of a request that names a sandbox. Like the other parts
// that inputs embed, it is exported for huma to fill.
type Target struct {
	ID string `path:"id"`

	sandbox *sandbox.Sandbox // set by find
}

func (t *Target) target() *Target { return t }

// find looks up the sandbox of an input that has a Target.
func (s *server) find(ctx context.Context, in any) (err error) {
	if named, ok := in.(interface{ target() *Target }); ok {
		t := named.target()
		t.sandbox, err = s.manager.Get(callerOf(ctx).tenant, t.ID)
	}
	return err
}

func (s *server) addSandboxRoutes() {
	reply(s, operation("create", "POST /v1/sandboxes", "Fork sandboxes from a snapshot: all, or none", http.StatusCreated),
		func(ctx context.Context, in *struct{ Body api.CreateRequest }) ([]api.Sandbox, error) {
			if err := callerOf(ctx).paths.admitVolumes(ctx, in.Body.Volumes); err != nil {
				return nil, err
			}
			return s.manager.Create(ctx, callerOf(ctx).tenant, in.Body)
		})

	reply(s, operation("list-sandboxes", "GET /v1/sandboxes", "List the sandboxes", http.StatusOK),
		func(ctx context.Context, _ *struct{}) ([]api.Sandbox, error) {
			return s.manager.List(callerOf(ctx).tenant), nil
		})

	reply(s, operation("get-sandbox", "GET "+sandboxPath, "Describe a sandbox", http.StatusOK),
		func(_ context.Context, in *Target) (api.Sandbox, error) { return in.sandbox.Measure(), nil })

	act(s, operation("delete-sandbox", "DELETE "+sandboxPath, "End a sandbox, or suspend that of a workspace", http.StatusNoContent),
		func(ctx context.Context, in *Target) error { return s.manager.Kill(ctx, callerOf(ctx).tenant, in.ID) })

	reply(s, operation("ping", "POST "+sandboxPath+"/ping", "Ask the guest's agent for a sign of life", http.StatusOK),
		func(ctx context.Context, in *Target) (api.Pong, error) { return in.sandbox.Ping(ctx) })

	stream(s, operation("logs", "GET "+sandboxPath+"/logs", "Read the guest's console log", http.StatusOK), typeText,
		func(_ context.Context, in *Target, out *body) error {
			log, err := in.sandbox.ConsoleLog()
			if err == nil {
				_, err = out.Write(log)
			}
			return err
		})
}
