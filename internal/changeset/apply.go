package changeset

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/tartree"
)

// ApplyOptions relax the checks of Apply.
type ApplyOptions struct {
	// Force takes the sandbox's version of each path that is in conflict, and
	// makes the changes of an earlier apply again where they were reverted.
	Force bool
	// OutsideLinks also makes the links that lead out of the directory.
	OutsideLinks bool
}

// A ConflictError names the paths that both sides have changed.
type ConflictError struct {
	Dir   string
	Paths []string // relative to Dir, and sorted
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("nothing was applied, because these changed both in the sandbox and in %s: %q", e.Dir, e.Paths)
}

// Apply makes the bundle's changes in dir, and creates dir if it is missing.
// It returns the links that it left out because they lead out of dir.
//
// It changes nothing until it has found no conflict and has written all new
// content under temporary names. It never writes through a link below dir.
func (b *Bundle) Apply(dir string, options ApplyOptions) (refusedLinks []string, err error) {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(resolved)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	p, err := makePlan(root, b, options)
	if err != nil {
		return nil, err
	}
	if len(p.conflicts) > 0 && !options.Force {
		return nil, &ConflictError{Dir: dir, Paths: slices.Sorted(maps.Keys(p.conflicts))}
	}
	a := applier{plan: p, readOnly: map[string]fs.FileMode{}}
	return slices.Sorted(maps.Keys(p.refused)), a.run()
}

// EntriesWithout returns the entries that Apply did not leave out for the refused links.
func (b *Bundle) EntriesWithout(refusedLinks []string) []api.ChangeEntry {
	refused := map[string]bool{}
	for _, name := range refusedLinks {
		refused[name] = true
	}
	return slices.DeleteFunc(slices.Clone(b.Entries), func(e api.ChangeEntry) bool { return atOrBelow(refused, string(e.Path)) })
}

// An applier carries out a plan.
type applier struct {
	*plan
	readOnly map[string]fs.FileMode // the modes of the directories that unlock made writable
}

func (a *applier) run() error {
	forward := a.ordered()
	backward := slices.Clone(forward)
	slices.Reverse(backward)
	var err error
	phase := func(steps []*step, do func(*step) error) {
		for _, s := range steps {
			if err != nil {
				return
			}
			if failure := do(s); failure != nil {
				err = fmt.Errorf("apply the change to %q: %w", s.name, failure)
			}
		}
	}
	phase(forward, a.unlock)
	phase(forward, a.stage)
	phase(backward, a.remove)
	phase(forward, a.create)
	err = errors.Join(err, a.cleanUp())
	phase(backward, a.setMode)
	return err
}

// unlock lets the owner write to the directory in which a step adds or removes a name.
func (a *applier) unlock(s *step) error {
	dir, _, err := a.descend(s.name)
	if err != nil {
		return err
	}
	info, err := a.root.Lstat(dir)
	if err != nil || info.Mode()&0o200 != 0 {
		return err
	}
	a.readOnly[dir] = info.Mode()
	return a.root.Chmod(dir, info.Mode()|0o200)
}

// cleanUp removes what is still staged, and undoes unlock.
func (a *applier) cleanUp() error {
	var failures []error
	for _, s := range a.steps {
		if s.staged != "" {
			_ = a.root.Remove(s.staged) // the caller hears of the failure that left it
		}
	}
	for dir, mode := range a.readOnly {
		if reached, _, _ := a.descend(dir + "/"); reached == dir { // a step may have removed it
			failures = append(failures, a.root.Chmod(dir, mode))
		}
	}
	return errors.Join(failures...)
}

// stage writes the content as near to its place as it can, so that a rename
// can put it there even if a filesystem is mounted within the directory.
func (a *applier) stage(s *step) error {
	if s.content == nil {
		return nil
	}
	dir, _, err := a.descend(s.name)
	if err != nil {
		return err
	}
	s.staged = tartree.TempName(path.Join(dir, path.Base(s.name)))
	if s.to.Kind == Link {
		target, err := s.target()
		if err != nil {
			return err
		}
		return a.root.Symlink(target, s.staged)
	}
	f, err := a.root.OpenFile(s.staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, io.NewSectionReader(s.content, 0, s.content.Size()))
	return errors.Join(err, f.Chmod(fs.FileMode(s.to.Mode)), f.Close())
}

func (a *applier) remove(s *step) error {
	if !s.removes() {
		return nil
	}
	if a.conflicts[s.name] && s.to.Kind != Absent {
		return a.root.RemoveAll(s.name)
	}
	err := a.root.Remove(s.name)
	if errors.Is(err, syscall.ENOTEMPTY) && s.to.Kind == Absent {
		return nil // it holds files that the sandbox never had
	}
	return err
}

func (a *applier) create(s *step) error {
	newDir := s.to.Kind == Dir && s.from.Kind != Dir
	if !newDir && s.staged == "" {
		return nil
	}
	if err := a.makeParents(s.name); err != nil {
		return err
	}
	if newDir {
		// It exists already if only the case of its name has changed.
		if reached, _, err := a.descend(s.name + "/"); err != nil || reached == s.name {
			return err
		}
		return a.root.Mkdir(s.name, fs.FileMode(s.to.Mode)|0o700)
	}
	if err := a.root.Rename(s.staged, s.name); err != nil {
		return err
	}
	s.staged = ""
	return nil
}

// makeParents fails at a parent that is a file or a link.
func (a *applier) makeParents(name string) error {
	for {
		_, blocker, err := a.descend(name)
		if err != nil || blocker == "" {
			return err
		}
		if err := a.root.Mkdir(blocker, 0o777); err != nil {
			return err
		}
	}
}

// setMode runs last, because a directory may become read-only.
func (a *applier) setMode(s *step) error {
	if s.to.Kind == Absent || s.content != nil {
		return nil
	}
	return a.root.Chmod(s.name, fs.FileMode(s.to.Mode))
}
