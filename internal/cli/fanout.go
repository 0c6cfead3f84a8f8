package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// inputDir is where a child finds its file.
const inputDir = "/tmp/forkd-input"

// fanOut runs one command in many children.
type fanOut struct {
	origin
	n        int
	options  api.CreateOptions
	command  api.Command
	patterns []string
	inputs   []string // the files that patterns match
	parallel int
	collect  []string
	copying  client.CopyOptions
	out      string
	keep     bool
	room     room
}

// A job is one child's part, and its line of the report.
type job struct {
	Index int    `json:"index"`
	Input string `json:"input,omitempty"`
	ID    string `json:"id,omitempty"`
	api.ExecResult
	DurationMS float64 `json:"duration_ms"`
	Collected  string  `json:"collected,omitempty"`
	Error      string  `json:"error,omitempty"`

	child *client.Sandbox // if it was forked along with the others
	name  string          // of its folder under --out
	done  chan struct{}
}

func (f *fanOut) check(cmd *cobra.Command, args []string) error {
	f.fromSandbox = cmd.Flags().Changed("from-sandbox")
	before := args
	if dash := cmd.ArgsLenAtDash(); dash >= 0 {
		before, f.command.Args = args[:dash], args[dash:]
	}
	if len(before) > 0 && len(f.patterns) == 0 {
		return usage(cmd)
	}
	for _, name := range []string{"each", "parallel", "collect", "outside-links", "keep", "timeout", "cwd", "user"} {
		if cmd.Flags().Changed(name) && len(f.command.Args) == 0 {
			return fmt.Errorf("--%s needs a command, after --", name)
		}
	}
	if f.n < 1 || f.n > api.MaxForks {
		return fmt.Errorf("-n is %d: give 1 to %d", f.n, api.MaxForks)
	}
	if f.parallel < 1 {
		return fmt.Errorf("--parallel is %d: give 1 or more", f.parallel)
	}
	if len(f.collect) > 0 && f.out == "" && cmd.Flags().Changed("out") {
		return errors.New("--out is empty: give a directory for the results")
	}
	names := map[string]bool{}
	for _, p := range f.collect {
		if names[collectedName(p)] {
			return fmt.Errorf("two --collect paths end in %q, and would overwrite each other: collect a folder above them", collectedName(p))
		}
		names[collectedName(p)] = true
	}
	// A glob that wasn't quoted arrives as its files.
	for _, pattern := range slices.Concat(f.patterns, before) {
		matches, err := filepath.Glob(pattern)
		matches = slices.DeleteFunc(matches, func(match string) bool { return slices.Contains(strings.Split(match, "/"), markerDir) })
		if _, missing := os.Stat(pattern); missing == nil {
			matches, err = []string{pattern}, nil
		}
		if err != nil {
			return fmt.Errorf("--each %s: %w", pattern, err)
		} else if len(matches) == 0 {
			return fmt.Errorf("--each %s matches no file", pattern)
		}
		f.inputs = append(f.inputs, matches...)
	}
	return nil
}

// inputName returns the last element of an input's path. It is never "." or
// "..", with which a job's directory would be --out itself or its parent.
func inputName(input string) string {
	if absolute, err := filepath.Abs(input); err == nil && absolute != "/" {
		return filepath.Base(absolute)
	}
	return "input"
}

// jobs names each job for its input if that tells it from the others, and
// otherwise for its index.
func (f *fanOut) jobs() []*job {
	if len(f.inputs) > 0 {
		f.n = len(f.inputs)
	}
	names := map[string]bool{}
	for _, input := range f.inputs {
		names[inputName(input)] = true
	}
	jobs := make([]*job, f.n)
	for i := range jobs {
		j := &job{Index: i, name: strconv.Itoa(i), done: make(chan struct{})}
		if j.ExitCode = -1; len(f.inputs) > 0 {
			j.Input = f.inputs[i]
			if base := inputName(j.Input); len(names) == f.n {
				j.name = base
			} else {
				j.name += "-" + base
			}
		}
		jobs[i] = j
	}
	return jobs
}

func (f *fanOut) run(ctx context.Context, a *app, c *client.Client) error {
	jobs := f.jobs()
	if err := f.prepareOut(ctx, jobs); err != nil {
		return err
	}
	release, err := f.prepare(ctx, c, jobs)
	if err != nil {
		return err
	}
	defer release()
	go func() {
		var group errgroup.Group
		group.SetLimit(f.parallel)
		for _, j := range jobs {
			group.Go(func() error {
				defer close(j.done)
				if err := f.runJob(ctx, c, j); err != nil {
					j.Error = err.Error()
				}
				return nil
			})
		}
	}()
	failed := 0
	for _, j := range jobs {
		if <-j.done; j.ExitCode != 0 || j.Error != "" {
			failed++
		}
		if !a.json && ctx.Err() == nil {
			j.print()
		}
	}
	if err := errors.Join(ctx.Err(), a.report(jobs, func() {})); err != nil {
		return err
	}
	note("%d passed, %d failed", len(jobs)-failed, failed)
	return exitWith(min(failed, statusFailed))
}

func (f *fanOut) runJob(ctx context.Context, c *client.Client, j *job) error {
	start := time.Now()
	defer func() { j.DurationMS = milliseconds(time.Since(start)) }()
	options := f.options
	options.Env = map[string]string{"FORKD_INDEX": strconv.Itoa(j.Index)}
	if j.Input != "" {
		options.Env["FORKD_INPUT"] = path.Join(inputDir, inputName(j.Input))
	}
	maps.Copy(options.Env, f.options.Env)
	child, err := f.room.enter(func() (*client.Sandbox, error) {
		if j.child != nil {
			return j.child, nil
		}
		children, err := f.fork(ctx, c, 1, options)
		if err != nil {
			return nil, err
		}
		return children[0], nil
	})
	if err != nil {
		return err
	}
	defer f.room.leave()
	if j.ID = child.ID; !f.keep {
		defer discard(ctx, child)
	}
	if j.Input != "" {
		if err := child.CopyIn(ctx, j.Input, options.Env["FORKD_INPUT"], client.FileOptions{User: f.command.User}); err != nil {
			return fmt.Errorf("copy %s in: %w", j.Input, err)
		}
	}
	command := f.command
	command.Env = options.Env
	var output api.Collector
	exit, err := child.Stream(ctx, api.ProcessRequest{Command: command}, output.Add)
	if j.Output = output.Output(); err != nil {
		return err
	}
	j.Exit = exit
	return f.collectFrom(ctx, child, j)
}

func (j *job) print() {
	outcome := fmt.Sprintf("exit %d", j.ExitCode)
	if j.TimedOut {
		outcome = "timed out"
	} else if j.ExitCode < 0 {
		outcome = "didn't finish"
	}
	label := strings.Join(strings.Fields(j.Input+" "+j.ID), " ")
	fmt.Printf("[%d] %s: %s in %.2f s\n", j.Index, label, outcome, j.DurationMS/1000)
	fmt.Print(wholeLines(j.Stdout))
	fmt.Fprint(os.Stderr, wholeLines(j.Stderr))
	if j.Truncated {
		note("[%d] the output was cut at %d MiB", j.Index, api.MaxOutput>>20)
	}
	if j.Error != "" {
		note("[%d] %s", j.Index, j.Error)
	}
}

func wholeLines(text string) string {
	if text == "" || strings.HasSuffix(text, "\n") {
		return text
	}
	return text + "\n"
}
