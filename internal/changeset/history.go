package changeset

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/forkd-go/forkd/api"
)

// HistoryDir is the guest's directory of histories. They are kept in the guest
// so that they follow its files through a fork, a rollback and a migration.
// The guest can therefore forge them: see "Trust" in docs/changes.md.
const HistoryDir = "/.forkd-sync"

// MaxHistoryBytes bounds all the histories of one guest together.
const MaxHistoryBytes = 64 << 20

// A History records the versions that one local directory has shared with a
// sandbox. It holds names and digests, and no content. Its maps are keyed by
// absolute paths in the guest.
type History struct {
	uploaded map[string]sharedVersion
	applied  map[string]sharedVersion
	created  map[string]sharedVersion // the directories that an upload had to make
}

// A sharedVersion is a version that the local directory and the guest both had.
type sharedVersion struct {
	Version
	event string // a random name for the upload or the apply that shared it
}

// NewHistory returns an empty history.
func NewHistory() *History {
	return &History{uploaded: map[string]sharedVersion{}, applied: map[string]sharedVersion{}, created: map[string]sharedVersion{}}
}

// HistoryName returns the name of the history that pairs a local directory with
// one in the guest. The pairs below them get the same name: /home/me/app with
// /srv shares a history with /home/me/app/src and /srv/src. The name is a
// digest, which keeps the local path from the guest.
func HistoryName(local, guest string) string {
	local, guest = path.Join("/", local), path.Join("/", guest)
	for local != "/" && guest != "/" && path.Base(local) == path.Base(guest) {
		local, guest = path.Dir(local), path.Dir(guest)
	}
	return digestOf([]byte(local + "\x00" + guest))[:32]
}

// An Upload is the versions in a tar, keyed by their names.
type Upload map[string]Version

// ScanUpload reads a tar, and offers each file's content to cache.
func ScanUpload(r io.Reader, cache *Cache) (Upload, error) {
	upload, size := Upload{}, 0
	for members := tar.NewReader(r); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return upload, nil
		} else if err != nil {
			return nil, err
		}
		version, content, err := sourceOf(h, members).Read(maxCachedFile)
		if err != nil {
			return nil, err
		}
		cache.add(version, content)
		if first, ok := upload[path.Clean(h.Linkname)]; ok && h.Typeflag == tar.TypeLink {
			version = first
		}
		if name := path.Clean(h.Name); isLocalName(name) && version.Kind != Absent {
			upload[name] = version
			size += len(name) + recordBytes
		}
		if size > MaxHistoryBytes {
			return nil, errors.New("the tar has too many files to record")
		}
	}
}

// AddUpload records an upload into the guest's directory root. created says
// that the directory did not exist before.
func (h *History) AddUpload(root string, upload Upload, created bool) {
	event := newEvent()
	for name, version := range upload {
		h.uploaded[path.Join(root, name)] = sharedVersion{version, event}
		delete(h.applied, path.Join(root, name))
	}
	if created {
		h.created[root] = sharedVersion{Version{Kind: Dir}, event}
	}
}

// AddApplied records that a client has applied entries from the guest's directory root.
func (h *History) AddApplied(root string, entries []api.ChangeEntry) error {
	event := newEvent()
	for _, e := range entries {
		name, version, err := parseEntry(e)
		if err != nil {
			return err
		}
		h.applied[path.Join(root, name)] = sharedVersion{version, event}
	}
	return nil
}

func parseEntry(e api.ChangeEntry) (name string, v Version, err error) {
	if name = string(e.Path); !isLocalName(name) {
		return "", v, fmt.Errorf("the name %q is not within the directory", name)
	}
	v, err = parseVersion(e.State, e.Mode)
	return name, v, err
}

func newEvent() string { return rand.Text()[:12] }

// A history's file is a header and then its records. A record is the fields
// "section event mode state git-id path", and ends with a NUL.
const (
	historyHeader = "forkd history 1\n"
	recordBytes   = 140 // about the size of a record without its path
	// maxRecords keeps a guest from filling the daemon's memory with tiny records.
	maxRecords = MaxHistoryBytes / recordBytes
)

func countRecords(data []byte) int { return bytes.Count(data, []byte{0}) }

var gitIDPattern = regexp.MustCompile(`^([0-9a-f]{40})?$`)

func (h *History) sections() map[string]map[string]sharedVersion {
	return map[string]map[string]sharedVersion{"uploaded": h.uploaded, "applied": h.applied, "created": h.created}
}

// Encode returns the history's file.
func (h *History) Encode() []byte {
	data := []byte(historyHeader)
	for section, records := range h.sections() {
		for file, n := range records {
			data = fmt.Appendf(data, "%s %s %o %s %s %s\x00", section, n.event, n.Mode, n.state(), n.GitID, file)
		}
	}
	return data
}

// DecodeHistory parses a history's file. A damaged file gives an empty history,
// with which Apply reports a conflict where it would have replaced a file.
func DecodeHistory(data []byte) *History {
	h := NewHistory()
	sections := h.sections()
	data, ok := bytes.CutPrefix(data, []byte(historyHeader))
	ok = ok && countRecords(data) <= maxRecords
	for ok && len(data) > 0 {
		var record []byte
		record, data, ok = bytes.Cut(data, []byte{0})
		ok = ok && decodeRecord(sections, string(record))
	}
	if !ok {
		return NewHistory()
	}
	return h
}

func decodeRecord(sections map[string]map[string]sharedVersion, record string) (ok bool) {
	fields := strings.SplitN(record, " ", 6)
	if len(fields) != 6 {
		return false
	}
	records, event, state, gitID, file := sections[fields[0]], fields[1], fields[3], fields[4], fields[5]
	mode, errMode := strconv.ParseUint(fields[2], 8, 32)
	version, err := parseVersion(state, uint32(mode))
	name, absolute := below("/", file)
	if records == nil || errMode != nil || err != nil || !gitIDPattern.MatchString(gitID) || !absolute || !isLocalName(name) {
		return false
	}
	version.GitID = gitID
	records[file] = sharedVersion{version, event}
	return true
}

// Histories are all those of one guest, keyed by their names.
type Histories map[string]*History

// ReadHistories parses a tar of HistoryDir. It returns none if they are too large.
func ReadHistories(r io.Reader) (Histories, error) {
	all, records := Histories{}, 0
	for members := tar.NewReader(r); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return nil, err
		}
		if sourceOf(h, members).Kind != File {
			continue
		}
		data, err := io.ReadAll(members)
		if err != nil {
			return nil, err
		}
		if records += countRecords(data); records > maxRecords {
			return Histories{}, nil
		}
		all[h.Name] = DecodeHistory(data)
	}
}

func (all Histories) get(name string) *History {
	if h := all[name]; h != nil {
		return h
	}
	return NewHistory()
}

// uploader returns the name of the history whose uploads are the starting point
// of root. That is own, if its directory has uploaded anything there. Otherwise
// it is the history of the upload that created root, since the local directory
// is then likely to be a copy of the one that was uploaded. Failing that, a
// patch takes the only history that has uploads there.
func (all Histories) uploader(own, root string, forPatch bool) string {
	if all.get(own).hasUploadsBelow(root) {
		return own
	}
	names := slices.Sorted(maps.Keys(all))
	for dir := root; dir != "/"; dir = path.Dir(dir) {
		for _, name := range names {
			if _, ok := all[name].created[dir]; ok {
				return name
			}
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return !all[name].hasUploadsBelow(root) })
	if forPatch && len(names) == 1 {
		return names[0]
	}
	return own
}

func (h *History) hasUploadsBelow(root string) bool {
	for file := range h.uploaded {
		if _, ok := below(root, file); ok {
			return true
		}
	}
	return false
}
