package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/config"
	"github.com/forkd-go/forkd/internal/daemon"
	"github.com/forkd-go/forkd/internal/gateway/members"
	"github.com/forkd-go/forkd/internal/gateway/members/kube"
)

func (a *app) gatewayCommand() *cobra.Command {
	var o daemon.GatewayOptions
	var nodes []string
	var s settings
	var service, kubeconfig string
	var nodeTLS bool
	cmd := &cobra.Command{
		Use:   "gateway",
		Short: "Serve one API in front of many daemons",
		Long: `Serve one API in front of many daemons. A gateway keeps no state, so run as many
as you like. They and the daemons need the same tokens and tenants.

Each setting comes from its flag, or else from its variable (FORKD_REGISTRY),
or else from its key in the configuration file (registry).`,
		Example: "  forkd gateway --node http://10.0.0.1:8889 --node http://10.0.0.2:8889 --registry registry.example.com/team/forkd",
		Args:    arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if o.Config, err = s.apply(a, cmd); err != nil {
				return err
			}
			if err := o.Check(); err != nil {
				return err
			}
			switch {
			case (len(nodes) == 0) == (service == ""):
				err = errors.New("a gateway finds its nodes in one way: give --node URL for each, or --service NAMESPACE/NAME")
			case service == "" && (nodeTLS && cmd.Flags().Changed("node-tls") || kubeconfig != ""):
				err = errors.New("--node-tls and --kubeconfig go with --service: a --node has https in its URL")
			case service == "":
				o.Members, err = members.Fixed(nodes)
			case nodeTLS:
				o.Members, err = kube.Source(kubeconfig, service, "https")
			default:
				o.Members, err = kube.Source(kubeconfig, service, "http")
			}
			if err != nil {
				return err
			}
			return daemon.ServeGateway(cmd.Context(), a.home, o)
		},
	}
	flags := cmd.Flags()
	o.AddFlags(flags)
	flags.StringArrayVar(&nodes, "node", nil, "the `URL` of a daemon; repeatable")
	flags.StringVar(&service, "service", "", "take the daemons from the EndpointSlices of this Kubernetes Service, as `NAMESPACE/NAME`")
	flags.StringVar(&kubeconfig, "kubeconfig", "", "the `file` that leads to Kubernetes (default the pod's service account)")
	flags.BoolVar(&nodeTLS, "node-tls", true, "call the Service's daemons with HTTPS; =false sends them tokens and the registry's login unencrypted")
	s.addFlags(cmd)
	config.Mark(flags, config.Path, "kubeconfig")
	config.Mark(flags, config.OnlyFlag, "config")
	return cmd
}

// atGateway is connected for a command that must start no local daemon.
func (a *app) atGateway(run func(context.Context, *client.Client, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if a.url == "" {
			return errors.New("only a gateway has nodes: set FORKD_URL and FORKD_TOKEN to its address and the operator's token")
		}
		return a.connected(run)(cmd, args)
	}
}

func (a *app) nodesCommand() *cobra.Command {
	return a.reporting(&cobra.Command{
		Use: "nodes", Short: "List a gateway's nodes", Example: "  forkd nodes", Args: arguments(0, 0),
		RunE: a.atGateway(func(ctx context.Context, c *client.Client, _ []string) error {
			nodes, err := c.Nodes(ctx)
			if err != nil {
				return err
			}
			return a.report(nodes, func() {
				var rows []string
				for _, n := range nodes {
					rows = append(rows, strings.Join([]string{
						n.Name, cmp.Or(n.Hint, "-"), n.State, cmp.Or(n.Engine, "-"), fmt.Sprint(n.Sandboxes, " of ", n.MaxSandboxes),
						byteSize(n.MemoryAvailableBytes), n.URL, strings.Join(strings.Fields(n.Detail), " "),
					}, "\t"))
				}
				table("NODE\tHINT\tSTATE\tENGINE\tSANDBOXES\tFREE MEMORY\tURL\tDETAIL", rows)
			})
		}),
	})
}

func (a *app) drainCommand() *cobra.Command {
	var undo, force, untilRestart bool
	cmd := a.reporting(&cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's sandboxes to other nodes, and give it no more",
		Long: `Move a node's sandboxes, workspaces, pools and snapshots to other nodes, and give it
no more until --undo. Ids keep working. After any failure, run it again.`,
		Example: "  forkd drain worker-3\n  forkd drain --undo worker-3",
		Args:    arguments(1, 1),
		RunE: a.atGateway(func(ctx context.Context, c *client.Client, args []string) error {
			drain := c.Drain
			if undo && untilRestart {
				return errors.New("--undo ends a drain, and --until-restart begins one: give one")
			} else if undo {
				return c.Undrain(ctx, args[0], force)
			} else if force {
				return errors.New("--force goes with --undo")
			} else if untilRestart {
				drain = c.DrainUntilRestart
			}
			drained, err := drain(ctx, args[0], func(p api.Progress) { note("%s", p.Step) })
			if err != nil {
				return err
			}
			err = a.report(drained, func() {
				fmt.Printf("Moved %d sandboxes, and pushed %d snapshots. %d sandboxes had failed, and stay.\n", len(drained.Moved), drained.Snapshots, len(drained.Failed))
				for _, p := range drained.Problems {
					note("%s: %s", p.Sandbox+p.Tag, p.Error)
				}
			})
			if len(drained.Problems) > 0 {
				err = fmt.Errorf("%d things are still on %s: mend the causes, and drain it again", len(drained.Problems), drained.Node)
			}
			return err
		}),
	})
	cmd.Flags().BoolVar(&undo, "undo", false, "let the node take sandboxes again")
	cmd.Flags().BoolVar(&untilRestart, "until-restart", false, "let the node take sandboxes again once its daemon has restarted")
	cmd.Flags().BoolVar(&force, "force", false, "with --undo, take back those that it was handing to a node that is gone for good")
	return cmd
}
