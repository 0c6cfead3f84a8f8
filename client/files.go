package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/realpath"
	"github.com/forkd-go/forkd/internal/tartree"
)

// FileOptions apply to what a call makes in the guest.
type FileOptions struct {
	Mode fs.FileMode // zero keeps an old file's permissions, or gives the usual ones
	User string      // the owner; empty means the image's user
}

func (o FileOptions) query() (query string) {
	if o.Mode != 0 {
		query = fmt.Sprintf("&mode=%o", uint32(o.Mode.Perm()))
	}
	if o.User != "" {
		query += "&user=" + url.QueryEscape(o.User)
	}
	return query
}

func (s *Sandbox) filePath(route, path string) string {
	return s.path("/files" + route + "?path=" + url.QueryEscape(path))
}

// Open returns a file's content, which the caller must close.
func (s *Sandbox) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	response, err := s.client.do(ctx, http.MethodGet, s.filePath("", path), nil)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// ReadFile returns all of a file.
func (s *Sandbox) ReadFile(ctx context.Context, path string) ([]byte, error) {
	content, err := s.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

// WriteFile replaces a file, and makes the folders above it. If the upload
// breaks off, the old file stays.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content io.Reader, options FileOptions) (api.FileInfo, error) {
	return call[api.FileInfo](ctx, s.client, http.MethodPut, s.filePath("", path)+options.query(), content)
}

// Stat describes a file, or what a symbolic link points to.
func (s *Sandbox) Stat(ctx context.Context, path string) (api.FileInfo, error) {
	return call[api.FileInfo](ctx, s.client, http.MethodGet, s.filePath("/stat", path)+"&follow=true", nil)
}

// Lstat describes a file, or a symbolic link itself.
func (s *Sandbox) Lstat(ctx context.Context, path string) (api.FileInfo, error) {
	return call[api.FileInfo](ctx, s.client, http.MethodGet, s.filePath("/stat", path), nil)
}

// ReadDir describes a folder's entries, sorted by name.
func (s *Sandbox) ReadDir(ctx context.Context, path string) ([]api.FileInfo, error) {
	return call[[]api.FileInfo](ctx, s.client, http.MethodGet, s.filePath("/list", path), nil)
}

// Mkdir makes a folder and those above it.
func (s *Sandbox) Mkdir(ctx context.Context, path string, options FileOptions) (api.FileInfo, error) {
	return call[api.FileInfo](ctx, s.client, http.MethodPost, s.filePath("/mkdir", path)+options.query(), nil)
}

// Move renames a file or a folder.
func (s *Sandbox) Move(ctx context.Context, from, to string) (api.FileInfo, error) {
	return call[api.FileInfo](ctx, s.client, http.MethodPost, s.path("/files/move"), api.MoveRequest{From: from, To: to})
}

// Remove deletes a file, an empty folder or, if recursive, any folder.
func (s *Sandbox) Remove(ctx context.Context, path string, recursive bool) error {
	return s.client.act(ctx, http.MethodDelete, s.filePath("", path)+"&recursive="+strconv.FormatBool(recursive), nil)
}

// CopyIn makes the guest's path to a copy of the local file or folder from.
// Files that are in the folder already stay, unless they are replaced.
// Only the User of options applies. The files of a directory become the
// starting point from which ApplyChanges and ChangesPatch find changes.
func (s *Sandbox) CopyIn(ctx context.Context, from, to string, options FileOptions) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.IsDir() {
		_, err := s.WriteFile(ctx, to, f, FileOptions{Mode: info.Mode(), User: options.User})
		return err
	}
	local, err := realpath.Resolve(from)
	if err != nil {
		return err
	}
	tar := tartree.Open(local)
	defer tar.Close()
	query := "?" + url.Values{"path": {to}, "local": {local}}.Encode() + FileOptions{User: options.User}.query()
	return s.client.act(ctx, http.MethodPut, s.path("/changes/base")+query, tar)
}

// CopyOptions apply to a copy out of the guest.
type CopyOptions struct {
	// OutsideLinks also makes the symbolic links that lead out of the folder.
	// A later write below one lands wherever the guest chose.
	OutsideLinks bool
}

// ErrOutsideLinks is wrapped by the error of a copy that is whole but for the
// links that it names.
var ErrOutsideLinks = errors.New("left out the links that lead out of the folder")

// CopyOut makes the local path to a copy of the guest's file or folder from.
// A file replaces a link at to, and a folder follows it. Links that lead out
// of the folder are not made: see ErrOutsideLinks.
func (s *Sandbox) CopyOut(ctx context.Context, from, to string) error {
	return s.CopyOutWith(ctx, from, to, CopyOptions{})
}

// CopyOutWith is CopyOut with options.
func (s *Sandbox) CopyOutWith(ctx context.Context, from, to string, options CopyOptions) error {
	info, err := s.Stat(ctx, from)
	if err != nil {
		return err
	}
	route, dir := "", filepath.Dir(to)
	if info.Type == api.TypeDir {
		route, dir = "/tar", to
	}
	response, err := s.client.do(ctx, http.MethodGet, s.filePath(route, from), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	if info.Type != api.TypeDir {
		return saveFile(response.Body, to, fs.FileMode(info.Mode).Perm())
	}
	var refused []string
	if options.OutsideLinks {
		err = tartree.Unpack(response.Body, to, tartree.Self)
	} else {
		refused, err = tartree.UnpackConfined(response.Body, to)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, response.Body) // a failure may come after the last file
	}
	if err == nil && len(refused) > 0 {
		err = fmt.Errorf("%w %s: %q", ErrOutsideLinks, to, refused)
	}
	return err
}

// isStream tells a device, a pipe or one of the system's links to them, such
// as /dev/stdout, from what a guest could have made.
func isStream(path string, mode fs.FileMode) bool {
	if mode.Type() == fs.ModeSymlink {
		return slices.Contains([]string{"/dev", "/dev/fd", "/proc/self/fd"}, filepath.Dir(path))
	}
	return !mode.IsRegular()
}

// saveFile replaces a file or a link only with all of the new content, and
// keeps a file's mode. A stream is written to.
func saveFile(content io.Reader, path string, mode fs.FileMode) error {
	name, flags := tartree.TempName(path), os.O_CREATE|os.O_EXCL
	old, _ := os.Lstat(path)
	if old != nil && isStream(path, old.Mode()) {
		name, flags = path, os.O_CREATE|os.O_TRUNC
	}
	f, err := os.OpenFile(name, os.O_WRONLY|flags, mode)
	if err != nil {
		return err
	}
	if old != nil && old.Mode().IsRegular() {
		err = f.Chmod(old.Mode().Perm())
	}
	if err == nil {
		_, err = io.Copy(f, content)
	}
	if err = errors.Join(err, f.Close()); name == path {
		return err
	}
	defer os.Remove(name)
	if err != nil {
		return err
	}
	return os.Rename(name, path)
}
