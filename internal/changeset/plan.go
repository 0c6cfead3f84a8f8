package changeset

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/tartree"
)

// sharedWrite is the write permission of the group and of others.
const sharedWrite = 0o022

// A step takes one local path from one version to another.
type step struct {
	name     string
	from, to Version
	content  *io.SectionReader // nil unless the content changes
	staged   string            // the temporary file that holds the content
}

// removes reports whether the local file has to go first. In other cases a
// rename replaces it.
func (s *step) removes() bool {
	return s.from.Kind != Absent && (s.to.Kind == Absent || (s.from.Kind == Dir) != (s.to.Kind == Dir))
}

// target returns the content of a link. The kernel refuses one that is cut at PathMax.
func (s *step) target() (string, error) {
	target, err := io.ReadAll(io.NewSectionReader(s.content, 0, syscall.PathMax))
	return string(target), err
}

// A plan is the result of the three-way comparison. Making it changes nothing.
type plan struct {
	ApplyOptions
	root *os.Root
	// steps are keyed by name. They include those that override a conflict.
	steps     map[string]*step
	conflicts map[string]bool
	deleted   map[fileID]bool // the local files that steps delete
	refused   map[string]bool // the links that are left out
}

func makePlan(root *os.Root, b *Bundle, options ApplyOptions) (*plan, error) {
	p := &plan{
		ApplyOptions: options, root: root, steps: map[string]*step{},
		conflicts: map[string]bool{}, deleted: map[fileID]bool{}, refused: map[string]bool{},
	}
	// Deletions come first, because addEntry looks for them.
	for _, deletions := range []bool{true, false} {
		for _, e := range b.Entries {
			if (e.State == absent.state()) != deletions {
				continue
			}
			if err := p.addEntry(e, b.members[e.Member]); err != nil {
				return nil, err
			}
		}
	}
	if err := p.refuseLinks(); err != nil {
		return nil, err
	}
	for _, s := range p.ordered() {
		if err := p.checkSurroundings(s); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// ordered returns the steps, with a directory before its content.
func (p *plan) ordered() []*step {
	var steps []*step
	for _, name := range slices.Sorted(maps.Keys(p.steps)) {
		steps = append(steps, p.steps[name])
	}
	return steps
}

func (p *plan) addEntry(e api.ChangeEntry, content *io.SectionReader) error {
	name, to, err := parseEntry(e)
	if err != nil {
		return fmt.Errorf("the sandbox sent a bad change: %w", err)
	}
	if to.Kind.HasContent() && content == nil {
		return fmt.Errorf("the sandbox sent no content for %q", name)
	}
	local, err := p.observe(name)
	if err != nil {
		return err
	}
	id, err := p.identify(name, local)
	if err != nil {
		return err
	}
	if local.Kind == to.Kind && len(e.OldModes) == 0 {
		to.Mode = local.Mode // only the user may have changed it
	} else if local.Kind != Absent {
		to.Mode &^= sharedWrite &^ local.Mode // never let more users write
	}
	switch {
	case to.Kind != Absent && p.deleted[id]:
		local = absent // the disk ignores case, and the file's old name is to be deleted
	case e.Applied && !p.Force:
		return nil
	case changedLocally(e, to, local):
		if e.Synced {
			return nil
		}
		p.conflicts[name] = true
	}
	if local.equal(to) {
		return nil
	}
	s := &step{name: name, from: local, to: to}
	if to.Kind.HasContent() && local.state() != to.state() {
		s.content = content
	}
	p.steps[name] = s
	if to.Kind == Absent {
		p.deleted[id] = true
	}
	return nil
}

// A fileID is the same for all spellings of one name on a disk that ignores case.
type fileID struct {
	device, inode uint64
	name          string // in lower case, and set only to tell hard links apart
}

// identify returns the zero fileID for an absent file.
func (p *plan) identify(name string, local Version) (fileID, error) {
	if local.Kind == Absent {
		return fileID{}, nil
	}
	info, err := p.root.Lstat(name)
	if err != nil {
		return fileID{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	id := fileID{device: stat.Dev, inode: stat.Ino}
	if stat.Nlink > 1 && local.Kind != Dir {
		id.name = strings.ToLower(name)
	}
	return id, nil
}

// refuseLinks drops the step of each link that leads out. It also drops the
// steps that would empty a directory to make way for such a link.
func (p *plan) refuseLinks() error {
	for name, s := range p.steps {
		if p.OutsideLinks || s.to.Kind != Link || s.content == nil {
			continue
		}
		target, err := s.target()
		if err != nil {
			return err
		}
		if p.leadsOut(name, target) {
			p.refused[name] = true
		}
	}
	for name := range p.steps {
		if atOrBelow(p.refused, name) {
			delete(p.steps, name)
			delete(p.conflicts, name)
		}
	}
	return nil
}

// leadsOut judges a link whose parent directories may not exist yet.
func (p *plan) leadsOut(name, target string) bool {
	if tartree.TargetLeadsOut(path.Dir(name), target) {
		return true
	}
	destination := path.Join(path.Dir(name), target)
	_, blocker, err := p.descend(destination + "/")
	if s := p.steps[blocker]; s != nil && s.to.Kind != Link {
		return false // any local link on the way is about to go
	}
	return err != nil || tartree.LeadsOut(p.root, tartree.TempName("link"), destination)
}

// atOrBelow reports whether names has name or a directory above it.
func atOrBelow(names map[string]bool, name string) bool {
	for !names[name] && name != path.Dir(name) {
		name = path.Dir(name)
	}
	return names[name]
}

// changedLocally reports whether the entry would overwrite a local change.
func changedLocally(e api.ChangeEntry, to, local Version) bool {
	if state := local.state(); state != e.State && !slices.Contains(e.Replaces, state) {
		return true
	}
	if local.Kind != to.Kind || len(e.OldModes) == 0 {
		return false
	}
	// The usual umasks differ in these bits, so they show no local change.
	isLocal := func(mode uint32) bool { return mode&^sharedWrite == local.Mode&^sharedWrite }
	return !isLocal(e.Mode) && !slices.ContainsFunc(e.OldModes, isLocal)
}

// checkSurroundings finds the local files that are in a step's way although
// the sandbox has not changed them.
func (p *plan) checkSurroundings(s *step) error {
	if s.to.Kind == Absent {
		return nil
	}
	_, blocker, err := p.descend(s.name)
	if err != nil {
		return err
	}
	if blocker != "" && p.steps[blocker] == nil {
		local, err := p.observe(blocker)
		if err != nil {
			return err
		}
		if local.Kind != Absent {
			p.conflicts[blocker] = true
			p.steps[blocker] = &step{name: blocker, from: local, to: absent}
		}
	}
	if s.from.Kind != Dir || s.to.Kind == Dir {
		return nil
	}
	kept, err := p.keepsContent(s.name)
	if kept {
		p.conflicts[s.name] = true
	}
	return err
}

// keepsContent reports whether a directory has anything that no step deletes.
func (p *plan) keepsContent(dir string) (bool, error) {
	f, err := p.root.Open(dir)
	if err != nil {
		return false, err
	}
	defer f.Close()
	names, err := f.Readdirnames(0)
	if err != nil {
		return false, err
	}
	for _, name := range names {
		s := p.steps[path.Join(dir, name)]
		if s == nil || s.to.Kind != Absent {
			return true, nil
		}
		if s.from.Kind != Dir {
			continue
		}
		if kept, err := p.keepsContent(s.name); kept || err != nil {
			return kept, err
		}
	}
	return false, nil
}

// descend walks toward name without following a link. It returns the last
// directory that it reached, and the first parent of name that is missing or
// is not a directory. The latter is empty if all parents are directories.
func (p *plan) descend(name string) (reached, blocker string, err error) {
	reached = "."
	for i := range len(name) {
		if name[i] != '/' {
			continue
		}
		info, err := p.root.Lstat(name[:i])
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", "", err
		}
		if err != nil || !info.IsDir() {
			return reached, name[:i], nil
		}
		reached = name[:i]
	}
	return reached, "", nil
}

// observe returns the local version. What lies behind a link is absent.
func (p *plan) observe(name string) (Version, error) {
	if _, blocker, err := p.descend(name); err != nil || blocker != "" {
		return absent, err
	}
	info, err := p.root.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) {
		return absent, nil
	} else if err != nil {
		return absent, err
	}
	mode := uint32(info.Mode().Perm())
	switch info.Mode().Type() {
	case fs.ModeDir:
		return Version{Kind: Dir, Mode: mode}, nil
	case fs.ModeSymlink:
		target, err := p.root.Readlink(name)
		return Version{Kind: Link, SHA256: digestOf([]byte(target))}, err
	case 0:
		f, err := p.root.Open(name)
		if err != nil {
			return absent, err
		}
		defer f.Close()
		digest := sha256.New()
		_, err = io.Copy(digest, f)
		return Version{Kind: regularKind(mode), Mode: mode, SHA256: hexSum(digest)}, err
	}
	return Version{Kind: special}, nil
}
