package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/realpath"
	"github.com/forkd-go/forkd/internal/tartree"
)

// collectedName returns the name of a guest's path within a job's directory.
// For a path that has no name, such as ".", it returns "/": the content of that
// path becomes the job's directory.
func collectedName(guestPath string) string { return path.Base(path.Clean("/" + guestPath)) }

// A localPath is a path that the user gave, and all the places that it depends on.
type localPath struct {
	label    string
	resolved string
	links    []string // where the links on the way to it are
}

func traceLocal(label, path string) (localPath, error) {
	resolved, links, err := realpath.Trace(path)
	if err != nil {
		err = fmt.Errorf("%s: %w", label, err)
	}
	return localPath{label, resolved, links}, err
}

// A pathIndex finds which of many paths is at, above or below another.
type pathIndex struct {
	at    map[string]string // labels by path
	below map[string]string // labels by each directory above a path
}

func (x pathIndex) add(path, label string) {
	x.at[path] = label
	for path != "/" {
		path = filepath.Dir(path)
		x.below[path] = label
	}
}

func (x pathIndex) atOrAbove(path string) string {
	for x.at[path] == "" && path != "/" {
		path = filepath.Dir(path)
	}
	return x.at[path]
}

// checkOverlap fails if writing the outputs could change an input: if either is
// within the other, or if the way to an input has a link that is in an output.
func checkOverlap(outputs, inputs []localPath) error {
	written := pathIndex{at: map[string]string{}, below: map[string]string{}}
	for _, output := range outputs {
		written.add(output.resolved, output.label)
	}
	for _, input := range inputs {
		output := written.below[input.resolved]
		for _, place := range append(input.links, input.resolved) {
			output = cmp.Or(output, written.atOrAbove(place))
		}
		if output != "" {
			return fmt.Errorf("%s overlaps %s, and collecting could overwrite it: give another directory as --out", output, input.label)
		}
	}
	return nil
}

// prepareOut makes the directory for results, unless they would overlap an
// input or replace something other than an earlier result.
func (f *fanOut) prepareOut(ctx context.Context, jobs []*job) error {
	if len(f.collect) == 0 {
		return nil
	}
	// filepath.Join would drop a ".." with the name before it, which may be a link.
	if slices.Contains(strings.Split(f.out, "/"), "..") {
		out, err := realpath.Resolve(f.out)
		if err != nil {
			return err
		}
		f.out = out
	}
	volumes := f.options.Volumes
	if f.source != nil {
		source, err := f.source.Info(ctx)
		if err != nil {
			return err
		}
		volumes = f.options.Inherit(source).Volumes
	}
	if err := f.checkOut(jobs, volumes); err != nil {
		return err
	}
	names := []string{"/"} // the other results are within this one
	if !slices.ContainsFunc(f.collect, func(p string) bool { return collectedName(p) == "/" }) {
		names = f.collect
	}
	for _, j := range jobs {
		for _, name := range names {
			if err := f.checkReplaceable(filepath.Join(j.name, collectedName(name))); err != nil {
				return err
			}
		}
	}
	return os.MkdirAll(f.out, 0o777)
}

// markerDir is the directory within --out that has a marker for each result. A
// marker holds the result's identity, so it doesn't vouch for a later file of that name.
const markerDir = ".forkd-collected"

// marker returns the path and the content of the marker for a name within --out.
func (f *fanOut) marker(name string) (file, identity string, _ error) {
	result := filepath.Join(f.out, name)
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, result, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_INO|unix.STATX_BTIME, &stat); err != nil {
		return "", "", &fs.PathError{Op: "statx", Path: result, Err: err}
	}
	file = filepath.Join(f.out, markerDir, fmt.Sprintf("%x", sha256.Sum256([]byte(name))))
	// A filesystem reuses inode numbers, so the time of creation counts too.
	return file, fmt.Sprintln(stat.Ino, stat.Btime.Sec, stat.Btime.Nsec), nil
}

func (f *fanOut) markCollected(name string) error {
	file, identity, err := f.marker(name)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o777); err != nil {
		return err
	}
	return os.WriteFile(file, []byte(identity), 0o666)
}

// checkReplaceable fails unless a name within --out is missing, an empty directory or an earlier result.
func (f *fanOut) checkReplaceable(name string) error {
	file, identity, err := f.marker(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if marked, err := os.ReadFile(file); err == nil && string(marked) == identity {
		return nil
	}
	result := filepath.Join(f.out, name)
	if entries, err := os.ReadDir(result); err == nil && len(entries) == 0 {
		return nil
	}
	return fmt.Errorf("%s is not the result of an earlier --collect, and collecting would replace it: move it, or give another directory as --out", result)
}

func (f *fanOut) checkOut(jobs []*job, volumes []api.Volume) error {
	var outputs, inputs []localPath
	for _, j := range jobs {
		dir := filepath.Join(f.out, j.name)
		output, err := traceLocal("the output "+dir, dir)
		if err != nil {
			return err
		}
		// If the job's directory is a link, collecting may replace it or follow it.
		parent, err := realpath.Resolve(f.out)
		if err != nil {
			return err
		}
		outputs = append(outputs, output, localPath{label: output.label, resolved: filepath.Join(parent, j.name)})
	}
	for _, name := range f.inputs {
		input, err := traceLocal("the input "+name, name)
		if err != nil {
			return err
		}
		inputs = append(inputs, input)
	}
	for _, v := range volumes {
		// A volume that this user can't look up is the daemon's to judge.
		if input, err := traceLocal("the volume "+v.HostPath, v.HostPath); err == nil {
			inputs = append(inputs, input)
		}
	}
	return checkOverlap(outputs, inputs)
}

// collectFrom copies the paths of --collect out of a job's child.
func (f *fanOut) collectFrom(ctx context.Context, child *client.Sandbox, j *job) error {
	dir := filepath.Join(f.out, j.name)
	var failures []error
	// A path that becomes the job's directory comes first, or it would replace the others.
	whole := slices.DeleteFunc(slices.Clone(f.collect), func(p string) bool { return collectedName(p) != "/" })
	named := slices.DeleteFunc(slices.Clone(f.collect), func(p string) bool { return collectedName(p) == "/" })
	for _, p := range slices.Concat(whole, named) {
		from := p
		if !path.IsAbs(p) {
			from = path.Join(f.command.Cwd, p)
		}
		replaced, err := replaceResult(filepath.Join(dir, collectedName(p)), func(draft string) error {
			return child.CopyOutWith(ctx, from, draft, f.copying)
		})
		if replaced {
			j.Collected = dir
			err = errors.Join(err, f.markCollected(filepath.Join(j.name, collectedName(p))))
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("collect %s: %w", p, withLinksHint(err)))
		}
	}
	return errors.Join(failures...)
}

// replaceResult has fill make a file or a directory under a temporary name,
// and puts it at result only if it is complete. A copy that lacks only the
// links that lead out of it counts as complete.
func replaceResult(result string, fill func(draft string) error) (replaced bool, _ error) {
	draft := tartree.TempName(result)
	defer removeTree(draft)
	err := fill(draft)
	if err == nil || errors.Is(err, client.ErrOutsideLinks) {
		if err := exchange(draft, result); err != nil {
			return false, err
		}
		return true, renamedError(err, draft, result)
	}
	if _, statErr := os.Lstat(result); statErr == nil {
		err = fmt.Errorf("%w (%s is still the result of an earlier run)", err, result)
	}
	return false, err
}

// renamedError makes an error about links name their final place.
func renamedError(err error, draft, result string) error {
	if err == nil {
		return nil
	}
	detail := strings.TrimPrefix(err.Error(), client.ErrOutsideLinks.Error())
	return fmt.Errorf("%w%s", client.ErrOutsideLinks, strings.Replace(detail, draft, result, 1))
}

// exchange puts draft at result, and leaves any earlier result at draft.
func exchange(draft, result string) error {
	if _, err := os.Lstat(result); errors.Is(err, fs.ErrNotExist) {
		return os.Rename(draft, result)
	}
	if unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, result, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	// Some filesystems, such as NFS, can't exchange two names in one step.
	earlier := tartree.TempName(result)
	if err := os.Rename(result, earlier); err != nil {
		return err
	}
	if err := os.Rename(draft, result); err != nil {
		return errors.Join(err, os.Rename(earlier, result))
	}
	return os.Rename(earlier, draft)
}

// removeTree removes a copy out of a guest, whose directories may be read-only.
func removeTree(root string) {
	_ = filepath.WalkDir(root, func(dir string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(dir, 0o700) // RemoveAll reports what this fails to allow
		}
		return nil
	})
	if err := os.RemoveAll(root); err != nil {
		note("forkd: %v", err)
	}
}
