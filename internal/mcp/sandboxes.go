package mcp

import (
	"cmp"
	"context"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// target is the argument that names a sandbox.
type target struct {
	SandboxID string `json:"sandbox_id" jsonschema:"The id that spawn_sandboxes, fork_sandbox or list_sandboxes gave"`
}

func (t target) on(c *client.Client) *client.Sandbox { return c.Sandbox(t.SandboxID) }

type count struct {
	N *int `json:"n,omitempty" jsonschema:"How many to make: 1 to 1000, and 1 by default"`
}

func (c count) value() int { return *cmp.Or(c.N, new(1)) }

// spawnInput has no volumes and no allow list: a model must not open the host to itself.
type spawnInput struct {
	SnapshotTag string `json:"snapshot_tag,omitempty" jsonschema:"A tag from list_snapshots or branch_sandbox; python by default"`
	count
	TTLSecs   *int64            `json:"ttl_secs,omitempty" jsonschema:"It is killed when it has had no call for this long. By default it times out after 3600, and is then only suspended if it has a background job"`
	Env       map[string]string `json:"env,omitempty" jsonschema:"Environment variables for all that runs in it"`
	Labels    map[string]string `json:"labels,omitempty" jsonschema:"Notes that list_sandboxes shows"`
	NoNetwork bool              `json:"no_network,omitempty" jsonschema:"Cut it off from the internet"`
}

type children struct {
	SandboxIDs []string `json:"sandbox_ids"`
}

func childrenOf(sandboxes []*client.Sandbox, err error) (children, error) {
	var made children
	for _, s := range sandboxes {
		made.SandboxIDs = append(made.SandboxIDs, s.ID)
	}
	return made, err
}

type sandboxInfo struct {
	SandboxID   string            `json:"sandbox_id"`
	SnapshotTag string            `json:"snapshot_tag"`
	State       string            `json:"state" jsonschema:"running, suspended or failed"`
	Failure     string            `json:"failure,omitempty"`
	ForkedFrom  string            `json:"forked_from,omitempty"`
	Workspace   string            `json:"workspace,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
}

func describeSandbox(s api.Sandbox) sandboxInfo {
	return sandboxInfo{s.ID, s.SnapshotTag, s.State, clipped(s.Failure).String(), s.ForkedFrom, s.Workspace, s.Labels}
}

type done struct {
	OK bool `json:"ok"`
}

func (s server) addSandboxTools() {
	add(s, "spawn_sandboxes", adds,
		"Start new, isolated Linux sandboxes from a snapshot, and get their ids. Call this first: the tools that run code or touch files need an id. "+
			"To copy a sandbox that you have already set up, use fork_sandbox instead.",
		func(ctx context.Context, c *client.Client, in spawnInput) (children, error) {
			options := api.CreateOptions{TTLSecs: in.TTLSecs, Env: in.Env, Labels: in.Labels}
			if in.NoNetwork {
				options.Network = &api.Network{Mode: api.NetworkNone}
			}
			return childrenOf(c.Fork(ctx, cmp.Or(in.SnapshotTag, "python"), in.value(), options))
		})

	add(s, "list_sandboxes", reads,
		"List the sandboxes that exist, oldest first, with their ids and states. Some may be in use by others. For what new ones can start from, use list_snapshots.",
		func(ctx context.Context, c *client.Client, in paged) (none page[sandboxInfo], _ error) {
			all, err := c.Sandboxes(ctx)
			if err != nil {
				return none, err
			}
			return pageOf(all, in, describeSandbox)
		})

	add(s, "kill_sandbox", destroys,
		"End a sandbox for good, with its files and processes. Its forks and branches live on, and a workspace's sandbox is only suspended. Call this on each sandbox that you made, once you are done with it.",
		func(ctx context.Context, c *client.Client, in target) (done, error) {
			return done{true}, in.on(c).Kill(ctx)
		})
}
