package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/daemon"
)

func (a *app) stopCommand() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use: "stop", Short: "End the local daemon; its sandboxes run on", Example: "  forkd stop --all", Args: arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return a.stop(cmd.Context(), all) },
	}
	cmd.Flags().BoolVar(&all, "all", false, "end the running sandboxes too, and suspend workspaces")
	return cmd
}

func (a *app) stop(ctx context.Context, all bool) error {
	local, starting, err := a.home.Daemon()
	left, _ := os.ReadDir(a.home.RunDir())
	if err == nil && local == nil && (starting || (all && len(left) > 0)) {
		local, err = daemon.Ensure(ctx, a.home) // only a daemon can end sandboxes
	}
	if err != nil {
		return err
	}
	if local == nil {
		if note("No daemon is running."); len(left) > 0 {
			note("Sandboxes left for the next daemon: %d. forkd stop --all ends those that are running.", len(left))
		}
		return nil
	}
	staying, err := sandboxesLeft(ctx, all)
	if !all && err != nil { // a daemon that doesn't answer must still be stopped
		note("The sandboxes couldn't be listed: %v", err)
		err = nil
	}
	if err := errors.Join(err, daemon.Stop(ctx, a.home, local)); err != nil {
		return err
	}
	note("The daemon has stopped.")
	if left, _ := os.ReadDir(a.home.RunDir()); len(left) > 0 && all {
		note("Suspended sandboxes left for the next daemon: %d.", len(left))
	} else if len(left) > 0 {
		note("Sandboxes left for the next daemon: %d. forkd stop --all ends those that are running.", len(left))
		noteRunning(staying)
	}
	return nil
}

// sandboxesLeft lists those of every tenant or, with end, ends those that aren't suspended.
func sandboxesLeft(ctx context.Context, end bool) (left []api.Sandbox, failures error) {
	c, err := client.Find("", "")
	if err != nil {
		return nil, err
	}
	defer c.Close()
	if !end {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
	}
	tenants, failures := c.Tenants(ctx)
	for _, t := range tenants {
		var own []api.Sandbox
		if end {
			_, err = sweep(ctx, c.As(t.Name), func(s api.Sandbox) bool { return s.State != api.StateSuspended })
		} else {
			own, err = c.As(t.Name).Sandboxes(ctx)
		}
		left, failures = append(left, own...), errors.Join(failures, err)
	}
	return left, failures
}

func noteRunning(sandboxes []api.Sandbox) {
	const most = 10
	running := slices.DeleteFunc(sandboxes, func(s api.Sandbox) bool {
		suspendedByTheStop := errors.Is(syscall.Kill(s.PID, 0), syscall.ESRCH)
		return s.State != api.StateRunning || suspendedByTheStop
	})
	for _, s := range running[:min(len(running), most)] {
		note("  %s, of %s, runs on as process %d.", s.ID, s.SnapshotTag, s.PID)
	}
	if len(running) > most {
		note("  So do %d more.", len(running)-most)
	}
}

func (a *app) envCommand() *cobra.Command {
	return a.reporting(&cobra.Command{
		Use: "env", Short: "Print the variables that point clients at the daemon", Example: `  eval "$(forkd env)"`, Args: arguments(0, 0),
		RunE: a.connected(func(_ context.Context, c *client.Client, _ []string) error {
			return a.exports(map[string]string{"FORKD_URL": c.URL(), "FORKD_TOKEN": c.Token()}, "FORKD_URL", "FORKD_TOKEN")
		}),
	})
}

// exports prints variables that hold the caller's token, for a shell to evaluate.
func (a *app) exports(variables map[string]string, order ...string) error {
	if a.tenant != "" {
		return errors.New("this prints the caller's own token: a tenant's is in its token_file, by default $FORKD_HOME/token.NAME")
	}
	return a.report(variables, func() {
		for _, name := range order {
			fmt.Printf("export %s='%s'\n", name, strings.ReplaceAll(variables[name], "'", `'\''`))
		}
	})
}
