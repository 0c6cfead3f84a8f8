package client

import (
	"context"
	"net/http"

	"github.com/forkd-go/forkd/api"
)

// CreateWorkspace forks a snapshot into a named sandbox that never expires.
func (c *Client) CreateWorkspace(ctx context.Context, request api.WorkspaceRequest) (api.Workspace, error) {
	return call[api.Workspace](ctx, c, http.MethodPost, "/v1/workspaces", request)
}

// Workspaces lists the workspaces.
func (c *Client) Workspaces(ctx context.Context) ([]api.Workspace, error) {
	return call[[]api.Workspace](ctx, c, http.MethodGet, "/v1/workspaces", nil)
}

// Workspace describes one workspace.
func (c *Client) Workspace(ctx context.Context, name string) (api.Workspace, error) {
	return c.onWorkspace(ctx, http.MethodGet, name, "")
}

// SuspendWorkspace stores a workspace, and ends its process.
func (c *Client) SuspendWorkspace(ctx context.Context, name string) (api.Workspace, error) {
	return c.onWorkspace(ctx, http.MethodPost, name, "/suspend")
}

// ResumeWorkspace starts a workspace. One that is stale boots its disk, and its Warning says so.
func (c *Client) ResumeWorkspace(ctx context.Context, name string) (api.Workspace, error) {
	return c.onWorkspace(ctx, http.MethodPost, name, "/resume")
}

// DeleteWorkspace removes a workspace, its sandbox and its state.
func (c *Client) DeleteWorkspace(ctx context.Context, name string) error {
	if err := api.CheckName("workspace name", name); err != nil {
		return err
	}
	return c.act(ctx, http.MethodDelete, "/v1/workspaces/"+name, nil)
}

func (c *Client) onWorkspace(ctx context.Context, method, name, rest string) (api.Workspace, error) {
	if err := api.CheckName("workspace name", name); err != nil {
		return api.Workspace{}, err
	}
	return call[api.Workspace](ctx, c, method, "/v1/workspaces/"+name+rest, nil)
}
