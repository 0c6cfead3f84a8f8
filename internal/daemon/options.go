package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/forkd-go/forkd/internal/config"
	"github.com/forkd-go/forkd/internal/engine/engines"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/sandbox"
	"github.com/forkd-go/forkd/internal/server"
)

// DefaultListen is where clients that know nothing else look.
const DefaultListen = "127.0.0.1:8889"

// DefaultMaxSandboxes lets one request make all that it may.
const DefaultMaxSandboxes = 1000

// DefaultSpares covers a few forks at once, for about a MiB each.
const DefaultSpares = 4

// noAudit, as Options.AuditLog, turns the log off.
const noAudit = "/dev/null"

// Options are the settings of forkd serve. But for MaxSandboxes, a limit of zero is none.
type Options struct {
	Config config.File // has the tenants
	Listen string
	// AnyPort takes a free port if that of Listen is in use.
	AnyPort         bool
	TokenFile       string // empty means the home's
	TLSCert, TLSKey string
	AuditLog        string // empty means the home's
	AllowPaths      []string
	NodeName        string // empty means the host's
	Engine          string
	Ephemeral       bool
	SuspendOnStop   bool
	DNS             []string // empty means the host's name servers
	CgroupParent    string
	Spares          int
	E2BTemplate     string // empty means defaultE2BTemplate
	// InsecureRegistries are the hosts, besides loopback, that may be called with plain HTTP.
	InsecureRegistries []string
	// PrivateRanges are public addresses that are closed to guests, as private ones are.
	PrivateRanges []string
	// DetectClusterRanges adds those of the Kubernetes cluster that the daemon runs in.
	DetectClusterRanges bool

	MaxSandboxes int
	Work         sandbox.Limits
	Timeouts     sandbox.Timeouts
	Requests     server.Limits
	StallTimeout time.Duration

	Probes sandbox.Probes
	// Ready, if set, is called once clients can connect.
	Ready func(url, token string)
}

// AddFlags gives each setting a flag, and its default.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.Listen, "listen", DefaultListen, "the `address` of the API")
	flags.BoolVar(&o.AnyPort, "any-port", false, "take a free port if that one is in use")
	flags.StringVar(&o.Engine, "engine", sandbox.Auto, "the `engine`: "+sandbox.Auto+", "+strings.Join(engines.Names(), ", "))
	flags.StringVar(&o.NodeName, "node-name", "", "the `name` that a gateway knows this daemon by (default the host's)")
	flags.StringVar(&o.TokenFile, "token-file", "", "the `file` with the operator's token, made if missing (default $FORKD_HOME/token)")
	flags.StringVar(&o.TLSCert, "tls-cert", "", "serve HTTPS with the certificate chain in this PEM `file`, which is read again when it changes")
	flags.StringVar(&o.TLSKey, "tls-key", "", "the PEM `file` with its key")
	flags.StringVar(&o.AuditLog, "audit-log", "", "append a JSON line for each request and change to this `file`; "+noAudit+" for none (default $FORKD_HOME/audit.log)")
	flags.StringArrayVar(&o.AllowPaths, "allow-path", nil, "let the operator's remote calls name the host's files under this `folder`; repeatable")
	flags.StringSliceVar(&o.DNS, "dns", nil, "a name server for guests, as `ADDRESS[:PORT]`; repeatable (default the host's)")
	flags.StringSliceVar(&o.PrivateRanges, "private-range", nil, "close this `CIDR` to guests, as private addresses are; repeatable")
	flags.BoolVar(&o.DetectClusterRanges, "detect-cluster-ranges", true, "in a Kubernetes pod, also close an estimate of the cluster's service and pod ranges")
	addInsecureRegistryFlag(flags, &o.InsecureRegistries)
	flags.StringVar(&o.CgroupParent, "cgroup-parent", "", "give every sandbox a cgroup beneath this `path`, such as /forkd (default: only those with limits, beneath the daemon's own)")
	flags.IntVar(&o.Spares, "spares", DefaultSpares, "how many processes, each with an empty VM, wait for the next forks")
	flags.StringVar(&o.E2BTemplate, "e2b-template", defaultE2BTemplate, "the `snapshot` that stands for E2B's default templates")
	flags.BoolVar(&o.Ephemeral, "ephemeral", false, "end the sandboxes when the daemon ends, however it does")
	flags.BoolVar(&o.SuspendOnStop, "suspend-on-stop", false, "suspend the running sandboxes when the daemon is stopped, for the next to resume; for a container")

	flags.IntVar(&o.MaxSandboxes, "max-sandboxes", DefaultMaxSandboxes, "the most sandboxes that may exist at once")
	flags.IntVar(&o.Work.MinFreeMemoryMiB, "min-free-memory-mib", 256, "start no machine while the host, or a cgroup that holds the sandboxes, has less memory available")
	flags.IntVar(&o.Work.MinFreeDiskMiB, "min-free-disk-mib", 256, "begin no sandbox or snapshot while the home's disk has less available")
	flags.IntVar(&o.Work.MaxBranches, "max-branches", 256, "the most branches that a tenant may have in progress")
	flags.IntVar(&o.Work.MaxBuilds, "max-builds", 64, "the most builds, compactions, unpacks and pulls that a tenant may have in progress")
	flags.DurationVar(&o.Timeouts.DefaultTTL, "default-ttl", time.Hour, "the time to live of a sandbox that is given none")
	flags.DurationVar(&o.Timeouts.KeepFor, "keep-for", 7*24*time.Hour, "how long a sandbox stays that was suspended because it had a background job at its default timeout")
	flags.IntVar(&o.Timeouts.MaxKept, "max-kept", 100, "the most such sandboxes that a tenant may have; the oldest is removed")
	flags.IntVar(&o.Requests.MaxRequests, "max-requests", 4096, "the most requests that a tenant may have in progress")
	flags.IntVar(&o.Requests.MaxUploadMiB, "max-upload-mib", 128<<10, "the largest file, tar or pack that may be uploaded")
	flags.DurationVar(&o.StallTimeout, "stall-timeout", 10*time.Minute, "drop a client that sends none of its body, or takes none of its reply, for this long")
	config.Mark(flags, config.Path, "token-file", "tls-cert", "tls-key", "audit-log", "allow-path")
}

func addInsecureRegistryFlag(flags *pflag.FlagSet, hosts *[]string) {
	flags.StringSliceVar(hosts, "insecure-registry", nil, "allow plain HTTP, which exposes logins and snapshots, to the registry at `HOST[:PORT]`; repeatable (default only loopback)")
}

// Check refuses settings that can't hold.
func (o Options) Check() error {
	if o.MaxSandboxes < 1 {
		return fmt.Errorf("--max-sandboxes is %d: give 1 or more", o.MaxSandboxes)
	}
	if (o.TLSCert == "") != (o.TLSKey == "") {
		return errors.New("--tls-cert and --tls-key go together: give both")
	}
	for _, root := range o.AllowPaths {
		if _, err := os.Stat(root + "/"); err != nil {
			return fmt.Errorf("--allow-path: %w; give a folder that exists", err)
		}
	}
	if _, err := image.NewTransport(nil, o.InsecureRegistries); err != nil {
		return err
	}
	if _, err := o.privateRanges(); err != nil {
		return err
	}
	return checkE2BTemplate(o)
}

// privateRanges returns the ranges that were given, and then those that were detected.
func (o Options) privateRanges() ([]netip.Prefix, error) {
	ranges, err := network.ParseRanges(o.PrivateRanges)
	if err != nil {
		return nil, fmt.Errorf("--private-range: %w", err)
	}
	if !o.DetectClusterRanges {
		return ranges, nil
	}
	detected, err := network.ClusterRanges()
	return append(ranges, detected...), err
}
