package changeset

import (
	"archive/tar"
	"encoding/json"
	"io"
	"slices"
	"strconv"

	"github.com/forkd-go/forkd/api"
)

// maxBufferedFile is the size up to which a file is compared before it is
// sent. A larger file is sent even if it proves to be unchanged.
const maxBufferedFile = 4 << 20

// WriteBundle writes the changes as a tar. Its members are the new content of
// each file and link, and lastly the manifest. A bundle that is cut short
// therefore has no manifest.
func (c *Comparison) WriteBundle(w io.Writer) error {
	b := bundleWriter{Comparison: c, tar: tar.NewWriter(w)}
	b.manifest = api.ChangeManifest{
		Changes: api.Changes{Added: []string{}, Modified: []string{}, Deleted: []string{}},
		Entries: []api.ChangeEntry{},
	}
	if err := c.Each(0, b.addPair); err != nil {
		return err
	}
	manifest, err := json.Marshal(b.manifest)
	if err != nil {
		return err
	}
	if err := b.writeMember(api.ManifestName, manifest); err != nil {
		return err
	}
	return b.tar.Close()
}

type bundleWriter struct {
	*Comparison
	tar      *tar.Writer
	manifest api.ChangeManifest
	pairs    int
}

func (b *bundleWriter) startMember(name string, size int64) error {
	return b.tar.WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o600, Format: tar.FormatPAX})
}

func (b *bundleWriter) writeMember(name string, content []byte) error {
	if err := b.startMember(name, int64(len(content))); err != nil {
		return err
	}
	_, err := b.tar.Write(content)
	return err
}

// readNew consumes the guest's version. It returns the content of a small
// file, and writes that of a large file as the member.
func (b *bundleWriter) readNew(s Source, member string) (Version, []byte, error) {
	if s.Size <= maxBufferedFile {
		return s.Read(maxBufferedFile)
	}
	if err := b.startMember(member, s.Size); err != nil {
		return Version{}, nil, err
	}
	version, err := s.copyTo(b.tar)
	return version, nil, err
}

func (b *bundleWriter) addPair(p Pair) error {
	b.pairs++
	member, file := strconv.Itoa(b.pairs), b.absolute(p.Candidate)
	now, content, err := b.readNew(p.New, member)
	if err != nil {
		return blameGuest(err)
	}
	old := p.Old
	if now.equal(old) && p.appliedSinceStart {
		old = b.applied[file].Version // the guest may have undone a change that was applied
	}
	if now.equal(old) {
		return nil
	}
	entry := b.entry(p, now)
	if now.Kind.HasContent() {
		entry.Member = member
	}
	b.manifest.Entries = append(b.manifest.Entries, entry)
	b.listChange(file, old, now)
	if entry.Member == "" || content == nil {
		return nil
	}
	return b.writeMember(member, content)
}

// entry tells the client which local versions hold no local change: that of the
// starting point, and those that the directory has shared with the guest.
//
// In these examples, a file has version A at the starting point:
//
//	Events                            State  Replaces  Synced  Applied
//	guest writes B                    B      A         no      no
//	guest writes B, apply             B      A, B      yes     yes
//	guest writes B, apply, writes C   C      A, B      no      no
//	guest writes B, apply, writes A   A      A, B      no      no
//	guest writes U, see below         U      A, U      yes     no
//
// The fourth row has an entry only because of the apply, which must be undone.
// In the last row, U was uploaded or applied before the starting point.
func (b *bundleWriter) entry(p Pair, now Version) api.ChangeEntry {
	e := api.ChangeEntry{Path: []byte(p.Name), State: now.state(), Mode: now.Mode}
	known := []Version{p.Old}
	if uploaded, ok := b.uploaded[b.absolute(p.Candidate)]; ok {
		known = append(known, uploaded.Version)
		e.Synced = uploaded.equal(now)
	}
	// An upload erases the record of an apply, so an apply on record is the later of the two.
	if applied, ok := b.applied[b.absolute(p.Candidate)]; ok {
		known = append(known, applied.Version)
		e.Synced = applied.equal(now)
		e.Applied = e.Synced && p.appliedSinceStart
	}
	// An apply that is interrupted in a change to or from a directory leaves the path absent.
	changesType := slices.ContainsFunc(known, func(v Version) bool { return (v.Kind == Dir) != (now.Kind == Dir) })
	if now.Kind != Absent && (changesType || b.ForEmptyDir) {
		known = append(known, absent)
	}
	for _, v := range known {
		if !slices.Contains(e.Replaces, v.state()) {
			e.Replaces = append(e.Replaces, v.state())
		}
		if v.Kind == now.Kind && v.Mode != now.Mode {
			e.OldModes = append(e.OldModes, v.Mode)
		}
	}
	return e
}

func (b *bundleWriter) listChange(file string, old, now Version) {
	changes := &b.manifest.Changes
	list := func(paths *[]string, v Version) {
		if v.Kind == Dir {
			*paths = append(*paths, file+"/")
		} else if v.Kind != Absent {
			*paths = append(*paths, file)
		}
	}
	if old.Kind == now.Kind || old.Kind.HasContent() && now.Kind.HasContent() {
		list(&changes.Modified, now)
		return
	}
	list(&changes.Deleted, old)
	list(&changes.Added, now)
}
