package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

func (a *app) workspaceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "workspace (create | suspend | resume | list | delete)",
		Short:   "Keep named sandboxes that never expire",
		Example: "  id=$(forkd workspace create dev --tag python)\n  forkd workspace suspend dev",
		Args:    arguments(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	suspend := a.onWorkspace("suspend NAME", "Store a workspace and end its process; prints the tag of its state", (*client.Client).SuspendWorkspace)
	suspend.Flags().Bool("diff", true, "") // every suspend stores only changes
	hide(suspend, "diff")
	cmd.AddCommand(a.workspaceCreateCommand(), suspend, a.workspaceListCommand(),
		a.onWorkspace("resume NAME", "Start a workspace; prints its sandbox's id", (*client.Client).ResumeWorkspace),
		a.reporting(&cobra.Command{
			Use: "delete NAME...", Short: "Remove workspaces, with their sandboxes and their state",
			Example: "  forkd workspace delete dev", Args: arguments(1, -1),
			RunE: a.connected(func(ctx context.Context, c *client.Client, names []string) error {
				return a.removeEach(names, func(name string) (string, error) { return name, c.DeleteWorkspace(ctx, name) })
			}),
		}))
	return cmd
}

func (a *app) onWorkspace(use, short string, change func(*client.Client, context.Context, string) (api.Workspace, error)) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: arguments(1, 1),
		RunE: a.connected(func(ctx context.Context, c *client.Client, args []string) error {
			w, err := change(c, ctx, args[0])
			if err != nil {
				return err
			}
			if w.Warning != "" {
				note("The workspace %s: %s.", w.Name, w.Warning)
			}
			return a.report(w, func() { fmt.Println(*cmp.Or(w.LiveSandboxID, w.CurrentStateTag, &w.Status)) })
		}),
	}
	cmd.Example = "  forkd workspace " + cmd.Name() + " dev"
	return a.reporting(cmd)
}

func (a *app) workspaceCreateCommand() *cobra.Command {
	var r api.WorkspaceRequest
	cmd := a.onWorkspace("create NAME --tag TAG", "Fork a snapshot into a workspace; prints its sandbox's id",
		func(c *client.Client, ctx context.Context, name string) (api.Workspace, error) {
			r.Name = name
			return c.CreateWorkspace(ctx, r)
		})
	cmd.Example += " --tag python"
	cmd.Flags().StringVar(&r.SnapshotTag, "tag", "", "the `snapshot`")
	cmd.Flags().StringVar(&r.SnapshotTag, "snapshot", "", "the same as --tag")
	cmd.MarkFlagsOneRequired("tag", "snapshot")
	createFlags(cmd, &r.CreateOptions)
	envFlag(cmd, &r.Env)
	hide(cmd, "snapshot", "ttl", "on-timeout")
	return cmd
}

func (a *app) workspaceListCommand() *cobra.Command {
	return a.reporting(&cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the workspaces", Example: "  forkd workspace list", Args: arguments(0, 0),
		RunE: a.connected(func(ctx context.Context, c *client.Client, _ []string) error {
			workspaces, err := c.Workspaces(ctx)
			if err != nil {
				return err
			}
			return a.report(workspaces, func() {
				var rows []string
				for _, w := range workspaces {
					rows = append(rows, fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%s", w.Name, w.Status, w.SourceSnapshotTag,
						orDash(w.LiveSandboxID), orDash(w.CurrentStateTag), age(w.LastActiveUnix)))
				}
				table("NAME\tSTATUS\tSOURCE\tSANDBOX\tLAST SUSPEND\tACTIVE", rows)
			})
		}),
	})
}

func orDash(text *string) string {
	if text == nil || *text == "" {
		return "-"
	}
	return *text
}
