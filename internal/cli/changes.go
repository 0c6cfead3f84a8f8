package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// changesFlags holds the flags of forkd changes.
type changesFlags struct {
	client.ChangesOptions
	applyTo                         string
	tar, patch, force, outsideLinks bool
}

func (a *app) changesCommand() *cobra.Command {
	var f changesFlags
	cmd := &cobra.Command{
		Use:   "changes ID [PATH] [--apply DIR | --patch | --tar]",
		Short: "List the files that a sandbox has changed, or bring the changes home",
		Long: `List the files that a sandbox has added (A), modified (M) and deleted (D) since
its fork or its last rollback: under PATH, or on its whole root disk.

--apply makes the changes below PATH in a local directory, deletions included. A
file that only you have changed stays as it is. If both sides have changed a
file, it names every such conflict and changes nothing.

For --apply and --patch, a directory that you copied in with forkd cp is compared
with what you copied.`,
		Example: "  forkd changes k3x /repo\n  forkd changes k3x /repo --apply .\n  forkd changes k3x /repo --patch > fix.patch",
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Path, "path", "", "the `path`, in place of the argument")
	flags.StringVar(&f.Since, "since", "", "compare with this `snapshot`, which it descends from")
	flags.StringVar(&f.applyTo, "apply", "", "make the changes in this local `directory`")
	flags.BoolVar(&f.force, "force", false, "with --apply, take the sandbox's version of each file that is in conflict, and repeat changes that you reverted")
	flags.BoolVar(&f.patch, "patch", false, "print a diff for git apply, without the files that .gitignore names")
	flags.BoolVar(&f.outsideLinks, "outside-links", false, outsideLinksUsage)
	flags.BoolVar(&f.tar, "tar", false, "write a tar of the added and modified files, relative to PATH; it holds no deletions")
	a.reporting(cmd).MarkFlagsMutuallyExclusive("tar", "patch", "json")
	cmd.MarkFlagsMutuallyExclusive("tar", "patch", "apply")
	return a.onSandbox(cmd, 0, 1, func(ctx context.Context, s *client.Sandbox, args []string) error {
		if err := f.check(cmd, args); err != nil {
			return err
		}
		switch {
		case f.tar:
			return f.writeTar(ctx, s)
		case f.patch:
			return f.writePatch(ctx, s)
		case f.applyTo != "":
			return f.apply(ctx, a, s)
		}
		changes, err := s.Changes(ctx, f.ChangesOptions)
		if err != nil {
			return err
		}
		return a.report(changes, func() { printChanges(changes) })
	})
}

// check takes PATH from args, and refuses flags that don't go together.
func (f *changesFlags) check(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		if f.Path != "" {
			return usage(cmd)
		}
		f.Path = args[0]
	}
	applying := cmd.Flags().Changed("apply")
	switch {
	case applying && f.applyTo == "":
		return errors.New("--apply is empty: give a local directory")
	case f.force && !applying:
		return errors.New("--force needs --apply")
	case f.outsideLinks && !applying && !f.patch:
		return errors.New("--outside-links needs --apply or --patch")
	case f.Path == "" && (applying || f.patch):
		return errors.New("--apply and --patch need a PATH: give the directory in the sandbox, such as /repo")
	}
	return nil
}

func (f *changesFlags) apply(ctx context.Context, a *app, s *client.Sandbox) error {
	changes, err := s.ApplyChanges(ctx, f.Path, f.applyTo, client.ApplyOptions{Since: f.Since, Force: f.force, OutsideLinks: f.outsideLinks})
	if _, conflict := errors.AsType[*client.ConflictError](err); conflict {
		return fmt.Errorf("%w (pass --force to take the sandbox's versions, or merge them with --patch)", err)
	} else if err != nil && !errors.Is(err, client.ErrOutsideLinks) {
		return err
	}
	return errors.Join(a.report(changes, func() { printChanges(changes) }), withLinksHint(err))
}

// writePatch prints nothing until it has the whole patch, because git apply
// would take a part of one.
func (f *changesFlags) writePatch(ctx context.Context, s *client.Sandbox) error {
	patch, err := s.ChangesPatch(ctx, client.PatchOptions{Path: f.Path, Since: f.Since, OutsideLinks: f.outsideLinks})
	if err != nil {
		return err
	}
	defer patch.Close()
	spool, err := os.CreateTemp("", "forkd-patch-")
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return err
	}
	size, err := io.Copy(spool, patch)
	if err != nil {
		return fmt.Errorf("receive the patch: %w", err)
	}
	whole := io.NewSectionReader(spool, 0, size)
	if term.IsTerminal(int(os.Stdout.Fd())) {
		return copyInert(os.Stdout, whole)
	}
	_, err = io.Copy(os.Stdout, whole)
	return err
}

// copyInert copies a guest's text, and escapes what a terminal could act on.
func copyInert(w io.Writer, text io.Reader) error {
	in, out := bufio.NewReader(text), bufio.NewWriter(w)
	for {
		r, _, err := in.ReadRune()
		if errors.Is(err, io.EOF) {
			return out.Flush()
		} else if err != nil {
			return err
		}
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			_, err = fmt.Fprintf(out, `\x%02x`, r)
		} else {
			_, err = out.WriteRune(r)
		}
		if err != nil {
			return err
		}
	}
}

func (f *changesFlags) writeTar(ctx context.Context, s *client.Sandbox) error {
	if term.IsTerminal(int(os.Stdout.Fd())) {
		return errors.New("a tar can't go to a terminal: add > FILE, or use --apply DIR to make the changes in a directory")
	}
	tar, err := s.ChangesTar(ctx, f.ChangesOptions)
	if err != nil {
		return err
	}
	defer tar.Close()
	_, err = io.Copy(os.Stdout, tar)
	return err
}

func printChanges(changes api.Changes) {
	var lines []string
	for letter, paths := range map[string][]string{"D": changes.Deleted, "A": changes.Added, "M": changes.Modified} {
		for _, path := range paths {
			lines = append(lines, letter+" "+printable(path))
		}
	}
	slices.SortFunc(lines, func(a, b string) int { return strings.Compare(a[2:], b[2:]) })
	for _, line := range lines {
		fmt.Println(line)
	}
}

// printable quotes text from a guest if a terminal could act on it.
func printable(text string) string {
	if quoted := fmt.Sprintf("%q", text); quoted != `"`+text+`"` {
		return quoted
	}
	return text
}
