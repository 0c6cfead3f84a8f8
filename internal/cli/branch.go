package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// branching holds the flags of a branch.
type branching struct {
	api.BranchRequest
	full, noWait bool
}

// addFlags leaves --tag to the caller, and returns the set that it added.
func (b *branching) addFlags(cmd *cobra.Command) *pflag.FlagSet {
	flags := new(pflag.FlagSet)
	flags.BoolVar(&b.Live, "live", false, "pause the sandbox only to fix its state (the default)")
	flags.BoolVar(&b.Diff, "diff", false, "pause it until its changes are written, which needs no spare memory")
	flags.BoolVar(&b.full, "full", false, "as --diff, and store all memory as one layer, with no parent")
	flags.BoolVar(&b.noWait, "no-wait", false, "return once the sandbox has resumed; a fork of the branch waits for it")
	flags.Bool("sync", true, "") // every branch syncs
	flags.BoolVar(&b.Replace, "replace", false, "move the tag if it exists")
	cmd.Flags().AddFlagSet(flags)
	hide(cmd, "sync")
	cmd.MarkFlagsMutuallyExclusive("live", "diff", "full")
	return flags
}

func (b *branching) run(ctx context.Context, a *app, s *client.Sandbox, tagged bool) error {
	if err := api.CheckTag(b.Tag); err != nil && tagged {
		return err
	}
	if b.Wait = new(!b.noWait); b.full {
		b.Mode = api.ModeFull
	}
	snapshot, err := s.Branch(ctx, b.BranchRequest)
	if err != nil {
		return err
	}
	note("Paused %s for %.1f ms; the branch is %s.", s.ID, snapshot.PauseMS, snapshot.Status)
	return a.reportSnapshot(snapshot)
}

func (a *app) reportSnapshot(snapshot api.Snapshot) error {
	if snapshot.Warning != "" {
		note("Warning: %s", snapshot.Warning)
	}
	return a.report(snapshot, func() { fmt.Println(snapshot.Tag) })
}

func (a *app) branchCommand() *cobra.Command {
	var b branching
	cmd := &cobra.Command{
		Use: "branch ID [--tag TAG]", Short: "Snapshot a sandbox's memory, processes and disk; it runs on",
		Example: "  forkd branch k3x --tag before-upgrade",
	}
	cmd.Flags().StringVar(&b.Tag, "tag", "", "the snapshot's `name` (default a new one, which is printed)")
	b.addFlags(cmd)
	return a.onSandbox(a.reporting(cmd), 0, 0, func(ctx context.Context, s *client.Sandbox, _ []string) error {
		return b.run(ctx, a, s, cmd.Flags().Changed("tag"))
	})
}

// changing completes a command that changes a sandbox's state.
func (a *app) changing(cmd *cobra.Command, change func(*client.Sandbox, context.Context) (api.Sandbox, error)) *cobra.Command {
	return a.onSandbox(a.reporting(cmd), 0, 0, func(ctx context.Context, s *client.Sandbox, _ []string) error {
		info, err := change(s, ctx)
		if err != nil {
			return err
		}
		return a.report(info, func() { fmt.Println(info.ID) })
	})
}

func (a *app) suspendCommand() *cobra.Command {
	return a.changing(&cobra.Command{
		Use: "suspend ID", Short: "Store a sandbox, and free its memory and its process", Example: "  forkd suspend k3x",
	}, (*client.Sandbox).Suspend)
}

func (a *app) resumeCommand() *cobra.Command {
	return a.changing(&cobra.Command{
		Use: "resume ID", Short: "Start a suspended sandbox where it stopped", Example: "  forkd resume k3x",
	}, (*client.Sandbox).Resume)
}

func (a *app) rollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "rollback ID --tag TAG", Short: "Put a sandbox back to a snapshot; it keeps its id", Example: "  forkd rollback k3x --tag before-upgrade",
	}
	tag := cmd.Flags().String("tag", "", "the `snapshot`")
	_ = cmd.MarkFlagRequired("tag")
	return a.changing(cmd, func(s *client.Sandbox, ctx context.Context) (api.Sandbox, error) { return s.Rollback(ctx, *tag) })
}
