package client

import (
	"context"
	"net/http"

	"github.com/forkd-go/forkd/api"
)

// Branch snapshots the sandbox, which runs on.
func (s *Sandbox) Branch(ctx context.Context, request api.BranchRequest) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, s.client, http.MethodPost, s.path("/branch"), request)
}

// Fork makes n children of the sandbox as it is now. They have its options, with
// those given here laid over them.
func (s *Sandbox) Fork(ctx context.Context, n int, options api.CreateOptions) ([]*Sandbox, error) {
	return s.client.fork(ctx, s.path("/fork"), api.ForkRequest{N: &n, CreateOptions: options})
}

// Rollback puts the sandbox back to a snapshot. It keeps its id and its options.
func (s *Sandbox) Rollback(ctx context.Context, tag string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, s.client, http.MethodPost, s.path("/rollback"), api.RollbackRequest{Tag: tag})
}

// Suspend stores the sandbox, and frees its memory and its process.
func (s *Sandbox) Suspend(ctx context.Context) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, s.client, http.MethodPost, s.path("/suspend"), nil)
}

// Resume starts a suspended sandbox where it stopped.
func (s *Sandbox) Resume(ctx context.Context) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, s.client, http.MethodPost, s.path("/resume"), nil)
}
