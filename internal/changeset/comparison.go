package changeset

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/forkd-go/forkd/api"
)

// A Comparison finds what has changed below a directory of a sandbox. Its user
// calls UseHistories, then Observe for each file, then Finish, and then Each.
type Comparison struct {
	// Root is the directory's absolute path in the guest.
	Root string
	// Start is the machine at the starting point, and Guest is the sandbox.
	Start, Guest Tree
	Cache        *Cache
	// ForPatch says that the local directory is only a guess, because a patch
	// can be applied anywhere.
	ForPatch bool
	// ForEmptyDir says that the local directory never had the starting point's
	// files, so a file that it lacks is not a local deletion.
	ForEmptyDir bool

	uploaded, applied map[string]sharedVersion // by absolute path
	candidates        map[string]*Candidate
	size              int
	sorted            []*Candidate
}

// A Candidate is a path that may have changed.
type Candidate struct {
	// Name is relative to the comparison's root.
	Name string
	// Start and Guest are what the listings of the two machines say.
	Start, Guest Listed

	uploadedSinceStart, appliedSinceStart bool
}

// Listed is a listing's description of a file.
type Listed struct {
	Type string // as in api.FileInfo; empty if the listing lacks the file
	Size int64
}

// maxCandidateBytes bounds the memory that a guest can make a comparison take.
const maxCandidateBytes = 64 << 20

// UseHistories makes the comparison take account of what the local directory
// has shared with the sandbox. A file that was uploaded after the starting
// point is compared with the version that was uploaded.
func (c *Comparison) UseHistories(local string, start, guest Histories) error {
	own := HistoryName(local, c.Root)
	uploader := guest.uploader(own, c.Root, c.ForPatch)
	c.uploaded, c.applied = guest.get(uploader).uploaded, guest.get(own).applied
	err := c.addShared(start.get(uploader).uploaded, c.uploaded, func(found *Candidate) { found.uploadedSinceStart = true })
	if err != nil {
		return err
	}
	return c.addShared(start.get(own).applied, c.applied, func(found *Candidate) { found.appliedSinceStart = true })
}

// addShared adds the paths that were shared after the starting point, and the directories above them.
func (c *Comparison) addShared(old, now map[string]sharedVersion, mark func(*Candidate)) error {
	for file, n := range now {
		name, ok := below(c.Root, file)
		if !ok || old[file] == n {
			continue
		}
		found, err := c.add(name)
		for dir := path.Dir(name); err == nil && dir != "." && c.candidates[dir] == nil; dir = path.Dir(dir) {
			_, err = c.add(dir)
		}
		if err != nil {
			return err
		}
		mark(found)
	}
	return nil
}

func (c *Comparison) add(name string) (*Candidate, error) {
	if found := c.candidates[name]; found != nil {
		return found, nil
	}
	const overhead = 128
	if c.size += len(name) + overhead; c.size > maxCandidateBytes {
		return nil, api.Errorf(api.CodeTooLarge, "too many files have changed in %s: give a narrower path", c.Root)
	}
	if c.candidates == nil {
		c.candidates = map[string]*Candidate{}
	}
	added := &Candidate{Name: strings.Clone(name)}
	c.candidates[added.Name] = added
	return added, nil
}

// Observe takes what the listings say of an absolute path below the root.
// touched says that the guest has added, written or deleted the file.
func (c *Comparison) Observe(file string, start, guest Listed, touched bool) error {
	name, ok := below(c.Root, file)
	if !ok || !isLocalName(name) {
		return api.Errorf(api.CodeGuest, "the guest listed %.200q, which is not within %s", file, c.Root)
	}
	if !touched && c.candidates[name] == nil {
		return nil
	}
	found, err := c.add(name)
	if err == nil {
		found.Start, found.Guest = start, guest
	}
	return err
}

// Finish ends the listings. It drops the paths that they lack for another
// reason than a deletion, so that no local file is deleted for them. It drops
// git's own files too: with those, a guest could have the user's git run a hook.
func (c *Comparison) Finish() error {
	// With the separator as the lowest byte, a directory's content follows it.
	c.sorted = slices.SortedFunc(maps.Values(c.candidates), func(a, b *Candidate) int {
		return strings.Compare(strings.ReplaceAll(a.Name, "/", "\x00"), strings.ReplaceAll(b.Name, "/", "\x00"))
	})
	mounted, err := c.mountPoints()
	if err != nil {
		return err
	}
	var kept []*Candidate
	dropped := map[string]bool{}
	for _, found := range c.sorted {
		isGitDir := slices.Contains(strings.Split(strings.ToLower(found.Name), "/"), ".git")
		if dropped[path.Dir(found.Name)] || mounted[found.Name] || isGitDir || c.uploadFollowedLink(found) {
			dropped[found.Name] = true
		} else {
			kept = append(kept, found)
		}
	}
	c.sorted = kept
	return nil
}

// uploadFollowedLink reports whether the guest has a link in the place of an
// uploaded directory. The directory's files then went to the link's target.
func (c *Comparison) uploadFollowedLink(found *Candidate) bool {
	return found.uploadedSinceStart && c.uploaded[c.absolute(found)].Kind == Dir &&
		found.Start.Type == api.TypeSymlink && found.Guest.Type == api.TypeSymlink
}

// mountPoints finds the candidates that exist although the guest's listing
// lacks them: a listing leaves out other filesystems.
func (c *Comparison) mountPoints() (map[string]bool, error) {
	missing := c.Select(func(found Candidate) bool {
		parent := c.candidates[path.Dir(found.Name)]
		return found.Guest.Type == "" && (parent == nil || parent.Guest.Type == api.TypeDir)
	})
	var files []string
	for _, found := range missing.sorted {
		files = append(files, c.absolute(found))
	}
	mounted := map[string]bool{}
	err := c.Guest.Each(files, func(file string, s Source) error {
		name, _ := below(c.Root, file)
		mounted[name] = s.Kind != Absent
		return nil
	})
	return mounted, err
}

func (c *Comparison) absolute(found *Candidate) string { return path.Join(c.Root, found.Name) }

// Candidates returns the paths that may have changed, a directory before its content.
func (c *Comparison) Candidates() []*Candidate { return c.sorted }

// Select returns the comparison of only the candidates that keep accepts.
func (c *Comparison) Select(keep func(Candidate) bool) *Comparison {
	part := *c
	part.sorted = slices.DeleteFunc(slices.Clone(c.sorted), func(found *Candidate) bool { return !keep(*found) })
	return &part
}

// A Pair is a path at the starting point and in the guest. The two may be the same.
type Pair struct {
	*Candidate
	Old Version
	// OldContent is nil if it is too large, or was uploaded and is not cached.
	OldContent []byte
	// New can be read only until the call that was given it returns.
	New Source
}

// Each reads both versions of every candidate. It returns old content of up
// to limit bytes, and with a limit of zero it doesn't use the cache.
func (c *Comparison) Each(limit int64, visit func(Pair) error) error {
	var startFiles, guestFiles []string
	for _, found := range c.sorted {
		// An uploaded file has replaced whatever the starting point had.
		if found.Start.Type != "" && (!found.uploadedSinceStart || found.Start.Type == api.TypeDir) {
			startFiles = append(startFiles, c.absolute(found))
		}
		if found.Guest.Type != "" {
			guestFiles = append(guestFiles, c.absolute(found))
		}
	}
	start, guest := c.Start.open(startFiles), c.Guest.open(guestFiles)
	defer start.close()
	defer guest.close()
	notDirs := map[string]bool{}
	for _, found := range c.sorted {
		pair, err := c.read(found, start, guest, limit)
		if err != nil {
			return err
		}
		blocked := notDirs[path.Dir(found.Name)]
		if blocked && pair.New.Kind != Absent {
			return api.Errorf(api.CodeConflict, "%q changed while it was read: try again", path.Dir(c.absolute(found)))
		}
		notDirs[found.Name] = pair.New.Kind != Dir
		if err := visit(pair); err != nil {
			return err
		}
	}
	if err := start.finish(); err != nil {
		return err
	}
	return guest.finish()
}

func (c *Comparison) read(found *Candidate, start, guest *treeReader, limit int64) (Pair, error) {
	pair, file := Pair{Candidate: found}, c.absolute(found)
	old, err := start.take(file)
	if err != nil {
		return pair, err
	}
	if pair.Old, pair.OldContent, err = old.Read(limit); err != nil {
		return pair, blameGuest(err)
	}
	// An upload leaves the mode of a directory that exists.
	if uploaded := c.uploaded[file].Version; found.uploadedSinceStart && (uploaded.Kind != Dir || old.Kind != Dir) {
		pair.Old, pair.OldContent = uploaded, nil
		if limit > 0 {
			pair.OldContent = c.Cache.content(uploaded)
		}
	}
	pair.New, err = guest.take(file)
	return pair, err
}
