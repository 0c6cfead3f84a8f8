package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

func age(unix int64) string {
	if unix == 0 {
		return "unknown"
	}
	return humanize.Time(time.Unix(unix, 0))
}

// removeEach tries every name, and reports those that went.
func (a *app) removeEach(names []string, remove func(string) (string, error)) error {
	removed, err := removeAll(names, remove)
	return errors.Join(err, a.reportLines(removed))
}

func (a *app) reportLines(lines []string) error {
	return a.report(lines, func() {
		for _, line := range lines {
			fmt.Println(line)
		}
	})
}

func removeAll(names []string, remove func(string) (string, error)) (removed []string, failures error) {
	removed = []string{}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(32)
	for _, name := range names {
		group.Go(func() error {
			name, err := remove(name)
			mu.Lock()
			defer mu.Unlock()
			if failures = errors.Join(failures, err); err == nil {
				removed = append(removed, name)
			}
			return nil
		})
	}
	_ = group.Wait() // the failures are gathered above
	return removed, failures
}

func (a *app) lsCommand() *cobra.Command {
	var quiet bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List the sandboxes", Example: "  forkd ls", Args: arguments(0, 0),
		RunE: a.connected(func(ctx context.Context, c *client.Client, _ []string) error {
			sandboxes, err := c.Sandboxes(ctx)
			if err != nil {
				return err
			}
			return a.report(sandboxes, func() {
				var rows []string
				for _, s := range sandboxes {
					if quiet {
						fmt.Println(s.ID)
					}
					if s.HoldCause != "" {
						s.State = "held (" + s.HoldCause + ")"
					} else if s.FailureCause != "" {
						s.State += " (" + s.FailureCause + ")"
					}
					rows = append(rows, fmt.Sprintf("%s\t%s\t%s\t%s\t%d\t%s\t%s\t%s",
						s.ID, s.SnapshotTag, s.State, s.Engine, s.PID, byteSize(s.MemoryPrivateBytes), byteSize(s.MemorySharedBytes), age(s.CreatedAtUnix)))
				}
				if !quiet {
					table("ID\tSNAPSHOT\tSTATE\tENGINE\tPID\tPRIVATE\tSHARED\tCREATED", rows)
				}
			})
		}),
	}
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only the ids")
	return a.reporting(cmd)
}

func (a *app) killCommand() *cobra.Command {
	var tag string
	var all bool
	cmd := &cobra.Command{
		Use: "kill ID... | --tag TAG | --all", Short: "End sandboxes; a workspace's is suspended instead", Example: "  forkd kill --tag python",
		Args: func(cmd *cobra.Command, ids []string) error {
			byTag := cmd.Flags().Changed("tag")
			if (len(ids) > 0) == (byTag || all) || (byTag && all) {
				return usage(cmd)
			} else if byTag {
				return api.CheckTag(tag)
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, c *client.Client, ids []string) error {
			if len(ids) > 0 {
				return a.removeEach(ids, killer(ctx, c))
			}
			ended, err := sweep(ctx, c, func(s api.Sandbox) bool { return all || s.SnapshotTag == tag })
			return errors.Join(err, a.reportLines(ended))
		}),
	}
	cmd.Flags().StringVar(&tag, "tag", "", "all that were forked from this `snapshot`")
	cmd.Flags().BoolVar(&all, "all", false, "every sandbox")
	return a.reporting(cmd)
}

// sweep kills the sandboxes that match, and returns those that have gone.
func sweep(ctx context.Context, c *client.Client, match func(api.Sandbox) bool) (ended []string, failures error) {
	sandboxes, failures := c.Sandboxes(ctx)
	var ids []string
	for _, s := range sandboxes {
		if !match(s) {
			continue
		}
		if s.Workspace == "" {
			ids = append(ids, s.ID)
		} else {
			failures = errors.Join(failures, killWorkspace(ctx, c, s))
		}
	}
	ended, err := removeAll(ids, func(id string) (string, error) { return id, c.Sandbox(id).Kill(ctx) })
	return ended, errors.Join(failures, err)
}

func killer(ctx context.Context, c *client.Client) func(string) (string, error) {
	return func(prefix string) (string, error) {
		s, err := resolve(ctx, c, prefix)
		if err != nil {
			return "", err
		}
		// If this fails, the kill says why.
		if info, _ := s.Info(ctx); info.Workspace != "" {
			return s.ID, killWorkspace(ctx, c, info)
		}
		return s.ID, s.Kill(ctx)
	}
}

// killWorkspace kills a workspace's sandbox, and says what is left of it.
func killWorkspace(ctx context.Context, c *client.Client, s api.Sandbox) error {
	if err := c.Sandbox(s.ID).Kill(ctx); err != nil {
		return err
	}
	switch w, _ := c.Workspace(ctx, s.Workspace); w.Status { // the kill has succeeded in any case
	case api.WorkspaceSuspended:
		note("The workspace %s is suspended; forkd workspace delete removes it.", w.Name)
	case api.WorkspaceStale:
		note("The workspace %s is stopped, without its memory; forkd workspace resume starts it, and forkd workspace delete removes it.", w.Name)
	}
	return nil
}

func (a *app) pingCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ping ID", Short: "Check that a sandbox answers", Example: "  forkd ping k3x"}
	return a.onSandbox(a.reporting(cmd), 0, 0, func(ctx context.Context, s *client.Sandbox, _ []string) error {
		start := time.Now()
		pong, err := s.Ping(ctx)
		if err != nil {
			return err
		}
		return a.report(pong, func() { fmt.Printf("pong from %s in %.1f ms\n", s.ID, milliseconds(time.Since(start))) })
	})
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

func (a *app) logsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "logs ID", Short: "Print a sandbox's console log: its kernel's errors and last words", Example: "  forkd logs k3x"}
	return a.onSandbox(a.reporting(cmd), 0, 0, func(ctx context.Context, s *client.Sandbox, _ []string) error {
		log, err := s.Logs(ctx)
		if err != nil {
			return err
		}
		return a.report(map[string]string{"id": s.ID, "log": string(log)}, func() { os.Stdout.Write(log) })
	})
}
