package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/image"
)

func (a *app) fromImageCommand() *cobra.Command {
	var r api.BuildRequest
	cmd := &cobra.Command{
		Use:   "from-image IMAGE --tag TAG",
		Short: "Build a warm snapshot from an image",
		Long: `Build a warm snapshot from an image. A snapshot that has the tag already is
replaced once the build has succeeded. A branch is replaced only with --replace.

IMAGE is a registry reference, oci:DIR, oci-archive:FILE, docker-archive:FILE,
docker-daemon:REF, tar:FILE, debootstrap:SUITE, or ` + api.PythonImage + ` for the disk
that quickstart uses. --copy and --run happen in the order given; then come
--preload, --start and --ready.`,
		Example: `  forkd from-image forkd:python --tag repo --copy .:/repo --preload 'numpy as np'
  forkd from-image redis:7 --tag redis --entrypoint --ready 'redis-cli ping'`,
		Args: arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			r.Image = args[0]
			return a.buildAndReport(cmd.Context(), r)
		},
	}
	buildFlags(cmd, &r)
	machineFlags(cmd, &r)
	_ = cmd.MarkFlagRequired("tag")
	replaceBranchFlag(cmd, &r)
	extraFlag(cmd, &r)
	cmd.Flags().IntVar(&r.SizeMiB, "size-mib", 0, "the disk's size (default 8192, or more if the image needs it)")
	cmd.Flags().BoolVar(&r.Entrypoint, "entrypoint", false, "start the image's own entrypoint, and leave it running")
	return a.reporting(cmd)
}

func (a *app) snapshotCommand() *cobra.Command {
	var r api.BuildRequest
	var b branching
	var source string
	cmd := &cobra.Command{
		Use:     "snapshot (--tag TAG --rootfs FILE [--kernel FILE] | --from-sandbox ID [--tag TAG])",
		Short:   "Build a warm snapshot from an ext4 file, which is never written, or branch a sandbox",
		Example: "  forkd snapshot --tag base --kernel vmlinux --rootfs rootfs.ext4\n  forkd snapshot --from-sandbox k3x --tag saved",
		Args:    arguments(0, 0),
	}
	buildFlags(cmd, &r)
	machineFlags(cmd, &r)
	flags := cmd.Flags()
	flags.StringVar(&r.Rootfs, "rootfs", "", "the root disk, an ext4 `file` (default $FORKD_ROOTFS)")
	flags.Bool("rw", true, "") // every guest can write its own copy
	hide(cmd, "rw")
	flags.StringVar(&source, "from-sandbox", "", "branch the sandbox with this `ID`, as forkd branch does")
	branchFlags := b.addFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		branch := flags.Changed("from-sandbox")
		flags.Visit(func(f *pflag.Flag) {
			common := slices.Contains([]string{"tag", "from-sandbox", "json", "replace"}, f.Name) || cmd.InheritedFlags().Lookup(f.Name) != nil
			if !common && branch != (branchFlags.Lookup(f.Name) != nil) {
				err = fmt.Errorf("--%s %s --from-sandbox", f.Name, map[bool]string{true: "can't go with", false: "needs"}[branch])
			}
		})
		if err != nil {
			return err
		} else if branch {
			return a.connected(func(ctx context.Context, c *client.Client, _ []string) error {
				s, err := resolve(ctx, c, source)
				if b.Tag = r.Tag; err != nil {
					return err
				}
				return b.run(ctx, a, s, flags.Changed("tag"))
			})(cmd, args)
		}
		if r.Rootfs = cmp.Or(r.Rootfs, os.Getenv("FORKD_ROOTFS")); r.Rootfs == "" || !flags.Changed("tag") {
			return usage(cmd)
		}
		r.Replace = b.Replace
		return a.buildAndReport(cmd.Context(), r)
	}
	return a.reporting(cmd)
}

func (a *app) snapshotDiffCommand() *cobra.Command {
	var r api.BuildRequest
	cmd := &cobra.Command{
		Use:   "snapshot-diff --from TAG --tag NEW --exec COMMAND",
		Short: "Stack a snapshot on another; it stores only what its steps changed",
		Long: `Fork a snapshot, take the steps in the order given, and store what they changed
as a link. The interpreter keeps its globals, unless --env is given or a module
that it had loaded was changed: then it starts again, with the preloaded modules.`,
		Example: "  forkd snapshot-diff --from python --tag repo --copy .:/repo --exec 'make -C /repo'",
		Args:    arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := api.CheckTag(r.From); err != nil {
				return err
			}
			return a.buildAndReport(cmd.Context(), r)
		},
	}
	buildFlags(cmd, &r)
	replaceBranchFlag(cmd, &r)
	cmd.Flags().StringVar(&r.From, "from", "", "the parent `snapshot`")
	cmd.Flags().Var(cmd.Flags().Lookup("run").Value, "exec", "run a shell `command`, as --run does; repeatable")
	cmd.Flags().BoolVar(&r.Cold, "cold", false, "boot the parent's disk instead of restoring its memory")
	_, _ = cmd.MarkFlagRequired("from"), cmd.MarkFlagRequired("tag")
	return a.reporting(cmd)
}

func replaceBranchFlag(cmd *cobra.Command, r *api.BuildRequest) {
	cmd.Flags().BoolVar(&r.Replace, "replace", false, "move the tag even if it names a branch")
}

func extraFlag(cmd *cobra.Command, r *api.BuildRequest) {
	cmd.Flags().Func("extra", "one more `package`, by the image's apt-get, apk or dnf; repeatable", func(text string) error {
		r.Extra = append(r.Extra, strings.Fields(strings.ReplaceAll(text, ",", " "))...)
		return nil
	})
}

func kernelFlag(cmd *cobra.Command, r *api.BuildRequest) {
	cmd.Flags().StringVar(&r.Kernel, "kernel", "", "a bzImage or vmlinux `file` (default $FORKD_KERNEL, or the distribution's)")
}

func machineFlags(cmd *cobra.Command, r *api.BuildRequest) {
	kernelFlag(cmd, r)
	cmd.Flags().IntVar(&r.MemSizeMiB, "mem-size-mib", 512, "the guest's RAM")
	cmd.Flags().IntVar(&r.VCPUs, "vcpus", 1, "the guest's CPUs")
}

func buildFlags(cmd *cobra.Command, r *api.BuildRequest) {
	flags := cmd.Flags()
	flags.StringVar(&r.Tag, "tag", "", "the snapshot's `name`")
	envFlag(cmd, &r.Env)
	networkFlags(cmd, &r.Network)
	trustFlag(cmd, r)
	flags.Func("copy", "copy a file, or a folder's content, into the guest, as `SRC:DST`; repeatable", func(text string) error {
		i := strings.LastIndex(text, ":")
		if i <= 0 || i == len(text)-1 {
			return errors.New("give SRC:DST, such as .:/repo")
		}
		from, err := filepath.Abs(text[:i])
		r.Steps = append(r.Steps, api.Step{Copy: &api.Copy{From: from, To: text[i+1:]}})
		return err
	})
	flags.Func("run", "run a shell `command` in the guest; repeatable", func(text string) error {
		r.Steps = append(r.Steps, api.Step{Run: text})
		return nil
	})
	flags.StringSliceVar(&r.Preload, "preload", nil, "import a Python `module` and bind its name, or 'module as name'; repeatable")
	flags.StringVar(&r.Start, "start", "", "a shell `command` to leave running")
	flags.StringVar(&r.Ready, "ready", "", "a shell `command` that succeeds once the guest is ready")
	flags.Var(seconds{&r.BootWaitSecs}, "boot-wait-secs", "the limit for booting, and again for getting ready (default 300)")
	flags.Var(seconds{&r.ExecTimeoutSecs}, "exec-timeout-secs", "the limit for each --copy and --run (default 600)")
}

func (a *app) buildAndReport(ctx context.Context, r api.BuildRequest) error {
	if err := api.CheckTag(r.Tag); err != nil {
		return err
	}
	if r.From == "" && (r.MemSizeMiB == 0 || r.VCPUs == 0) { // the API would take that for "the default"
		return errors.New("--mem-size-mib and --vcpus can't be 0: leave them out for the defaults")
	}
	c, err := a.connect(ctx)
	if err != nil {
		return err
	}
	if !r.Replace && r.From != r.Tag { // a link keeps what its parent has
		if err := checkNotABranch(ctx, c, r.Tag); err != nil {
			return err
		}
	}
	if (r.Start != "" || r.Entrypoint) && r.Ready == "" {
		note("Without --ready, the snapshot is taken as soon as the program has started.")
	}
	snapshot, err := build(ctx, c, r)
	if err != nil {
		return err
	}
	return a.report(snapshot, func() { fmt.Println(snapshot.Tag) })
}

// checkNotABranch keeps a build from replacing saved work. A snapshot that was
// built can be built again, but a branch can't.
func checkNotABranch(ctx context.Context, c *client.Client, tag string) error {
	existing, err := c.Snapshot(ctx, tag)
	switch code := api.CodeOf(err); {
	case code == api.CodeNotFound || code == api.CodeCorrupt || code == api.CodeIncompatible:
		return nil
	case err == nil && existing.BranchedFrom != "" && existing.Status != api.SnapshotFailed:
		return api.Errorf(api.CodeConflict, "snapshot %q is a branch of sandbox %s, and a build would discard what it saved: give another --tag, or --replace", tag, existing.BranchedFrom)
	}
	return err
}

// build adds what only the caller's side knows: its folder and its logins.
func build(ctx context.Context, c *client.Client, r api.BuildRequest) (snapshot api.Snapshot, err error) {
	if r.Replace = true; r.From == "" {
		r.Kernel = cmp.Or(r.Kernel, os.Getenv("FORKD_KERNEL"))
	}
	for _, path := range []*string{&r.Kernel, &r.Rootfs} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	if r.Image != "" && r.Image != api.PythonImage && err == nil {
		if r.Image, err = image.Absolute(r.Image); err == nil {
			r.RegistryAuth, err = image.Credentials(r.Image)
		}
	}
	if err != nil {
		return snapshot, err
	}
	start, display := time.Now(), newProgress()
	snapshot, err = c.Build(ctx, r, display.report)
	if display.finish(); err != nil {
		return snapshot, err
	}
	note("Built %s on %s in %.1f s", snapshot.Tag, snapshot.Engine, time.Since(start).Seconds())
	if snapshot.Warning != "" {
		note("Warning: %s", snapshot.Warning)
	}
	return snapshot, nil
}
