package cli

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// createFlags adds the create options, apart from --env.
func createFlags(cmd *cobra.Command, o *api.CreateOptions) {
	flags := cmd.Flags()
	flags.Func("ttl", "time out a sandbox that has had no call for this `duration`; 0 for never (default 1h)", func(text string) error {
		var secs float64
		err := seconds{&secs}.Set(text)
		o.TTLSecs = new(int64(math.Ceil(secs)))
		return err
	})
	flags.StringVar(&o.OnTimeout, "on-timeout", "", "then `kill` it; suspend it until its next call; or auto, which suspends it only if it has a background job (default auto, or kill with --ttl)")
	flags.Var(pairs{into: &o.Labels}, "label", "attach a label; repeatable")
	volumeFlag(cmd, &o.Volumes)
	networkFlags(cmd, &o.Network)
	flags.BoolVar(&o.Cold, "cold", false, "boot the snapshot's disk instead of restoring its memory")
	flags.BoolVar(&o.LiveFork, "live-fork", false, "")
	flags.BoolVar(&o.Prewarm, "prewarm", false, "")
	flags.BoolVar(&o.Hugepages, "hugepages", false, "")
	limitFlags(cmd, o)
	hide(cmd, "live-fork", "prewarm", "hugepages")
}

func (a *app) forkCommand() *cobra.Command {
	var f fanOut
	cmd := &cobra.Command{
		Use:     "fork (--tag TAG | --from-sandbox ID) [-n N | --each GLOB] [-- COMMAND...]",
		Aliases: []string{"spawn"},
		Short:   "Fork sandboxes from a snapshot or a sandbox, and perhaps run a command in each",
		Long: `Fork sandboxes from a snapshot or a running sandbox, and print one id a line.

With a command, run it in every child with FORKD_INDEX set, report each result,
remove the children, and fail if any failed. --each makes a child for each
matching file, and puts the file at $FORKD_INPUT.`,
		Example: `  forkd fork --tag python -n 10
  forkd fork --tag repo --each 'patches/*.patch' --collect /repo/test.log --out results \
      -- sh -c 'cd /repo && git apply "$FORKD_INPUT" && ./test.sh > test.log'`,
		PreRunE: func(cmd *cobra.Command, args []string) error { return f.check(cmd, args) },
		RunE: a.connected(func(ctx context.Context, c *client.Client, _ []string) (err error) {
			if f.fromSandbox {
				if f.source, err = resolve(ctx, c, f.sourceID); err != nil {
					return err
				}
			}
			if len(f.command.Args) > 0 {
				return f.run(ctx, a, c)
			}
			children, err := f.fork(ctx, c, f.n, f.options)
			if err != nil {
				return err
			}
			if warning := children[0].Warning; warning != "" {
				note("Warning: %s", warning)
			}
			return a.report(children, func() {
				for _, child := range children {
					fmt.Println(child.ID)
				}
			})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.tag, "tag", "", "the `snapshot`")
	flags.StringVar(&f.sourceID, "from-sandbox", "", "fork the sandbox with this `ID` as it is now; the children have its options")
	cmd.MarkFlagsOneRequired("tag", "from-sandbox")
	cmd.MarkFlagsMutuallyExclusive("tag", "from-sandbox")
	flags.IntVarP(&f.n, "n", "n", 1, "how many children")
	createFlags(cmd, &f.options)
	envFlag(cmd, &f.options.Env)
	commandFlags(cmd, &f.command)
	flags.StringArrayVar(&f.patterns, "each", nil, "make a child for each file that matches this `glob`; repeatable")
	flags.IntVar(&f.parallel, "parallel", 256, "the most children that exist at once, with a command")
	flags.StringArrayVar(&f.collect, "collect", nil, "copy this `path` out of each child after its command; repeatable")
	flags.BoolVar(&f.copying.OutsideLinks, "outside-links", false, outsideLinksUsage)
	flags.StringVar(&f.out, "out", "", "the `folder` for --collect, which gets a folder for each child")
	flags.BoolVar(&f.keep, "keep", false, "leave the children running after their commands")
	flags.Int("settle-secs", 0, "") // children are ready when the fork returns
	hide(cmd, "settle-secs")
	cmd.MarkFlagsMutuallyExclusive("n", "each")
	cmd.MarkFlagsRequiredTogether("collect", "out")
	return a.reporting(cmd)
}

func (a *app) runCommand() *cobra.Command {
	var tag string
	var source api.BuildRequest
	var options api.CreateOptions
	var s session
	cmd := &cobra.Command{
		Use:         "run (--tag TAG | --image IMAGE) -- COMMAND...",
		Short:       "Fork a sandbox, run a command in it, and remove it",
		Example:     "  forkd run --tag python -- python3 -c 'print(6 * 7)'",
		Args:        arguments(1, -1),
		Annotations: passesStatus,
		RunE: a.connected(func(ctx context.Context, c *client.Client, args []string) error {
			if source.Image != "" {
				tag = "run-" + strings.ToLower(rand.Text()[:8])
				source.Tag, source.Network = tag, options.Network
				if _, err := build(ctx, c, source); err != nil {
					return err
				}
				defer discardSnapshot(ctx, c, tag)
			}
			children, err := c.Fork(ctx, tag, 1, options)
			if err != nil {
				return err
			}
			defer discard(ctx, children[0])
			return s.run(ctx, a, children[0], args)
		}),
	}
	cmd.Flags().StringVar(&tag, "tag", "", "the `snapshot`")
	cmd.Flags().StringVar(&source.Image, "image", "", "build a snapshot of this `image` for the one command")
	cmd.MarkFlagsOneRequired("tag", "image")
	cmd.MarkFlagsMutuallyExclusive("tag", "image")
	extraFlag(cmd, &source)
	trustFlag(cmd, &source)
	kernelFlag(cmd, &source)
	createFlags(cmd, &options)
	s.addFlags(cmd)
	return a.reporting(cmd)
}
