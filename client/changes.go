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
	"strconv"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	"github.com/forkd-go/forkd/internal/realpath"
)

// ChangesOptions say what to compare.
type ChangesOptions struct {
	Path  string // empty for the whole root disk
	Since string // a snapshot; empty for the sandbox's fork, or its last rollback
}

func (o ChangesOptions) values() url.Values {
	values := url.Values{}
	for name, value := range map[string]string{"path": o.Path, "since": o.Since} {
		if value != "" {
			values.Set(name, value)
		}
	}
	return values
}

// Changes lists the files that were added, modified and deleted.
func (s *Sandbox) Changes(ctx context.Context, options ChangesOptions) (api.Changes, error) {
	return call[api.Changes](ctx, s.client, http.MethodGet, s.path("/changes?")+options.values().Encode(), nil)
}

// ChangesTar returns a tar of those added and modified, with names relative to
// the path. The caller must close it.
func (s *Sandbox) ChangesTar(ctx context.Context, options ChangesOptions) (io.ReadCloser, error) {
	return s.openChanges(ctx, "tar", options.values())
}

func (s *Sandbox) openChanges(ctx context.Context, form string, query url.Values) (io.ReadCloser, error) {
	response, err := s.client.do(ctx, http.MethodGet, s.path("/changes/"+form+"?")+query.Encode(), nil)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// PatchOptions say which changes a patch holds.
type PatchOptions struct {
	// Path is a directory in the guest. Since is as in ChangesOptions.
	Path, Since string
	// Local is the directory that the patch is for. Its uploads count as the
	// starting point. Empty means the working directory.
	Local string
	// OutsideLinks allows symbolic links that lead out of the directory.
	OutsideLinks bool
}

// ChangesPatch returns the changes as a patch that git apply takes, without the
// files that .gitignore names. The caller must close it, and must use it only
// after reading it to its end with no error.
func (s *Sandbox) ChangesPatch(ctx context.Context, options PatchOptions) (io.ReadCloser, error) {
	local, err := realpath.Resolve(options.Local)
	if err != nil {
		return nil, err
	}
	query := ChangesOptions{Path: options.Path, Since: options.Since}.values()
	query.Set("local", local)
	query.Set("outside_links", strconv.FormatBool(options.OutsideLinks))
	return s.openChanges(ctx, "patch", query)
}

// ApplyOptions apply to ApplyChanges.
type ApplyOptions struct {
	// Since is as in ChangesOptions.
	Since string
	// Force takes the sandbox's version of each path that is in conflict, and
	// makes the changes of an earlier apply again where they were reverted.
	Force bool
	// OutsideLinks is as in CopyOptions.
	OutsideLinks bool
}

// A ConflictError names the paths that changed both in the sandbox and in the
// local directory. Its field Dir is the directory, and Paths lists the paths within it.
type ConflictError = changeset.ConflictError

// ApplyChanges makes the changes below the guest's directory path in the local
// directory dir, deletions included, and returns them. A file that changed only
// in dir stays as it is. If any changed on both sides, nothing is applied, and
// the error wraps a *ConflictError. Links are treated as by CopyOut.
func (s *Sandbox) ApplyChanges(ctx context.Context, path, dir string, options ApplyOptions) (api.Changes, error) {
	if path == "" || dir == "" {
		return api.Changes{}, api.Errorf(api.CodeInvalid, "a path is empty: give a directory in the sandbox and a local one")
	}
	local, err := realpath.Resolve(dir)
	if err != nil {
		return api.Changes{}, err
	}
	empty, err := isMissingOrEmpty(local)
	if err != nil {
		return api.Changes{}, err
	}
	query := ChangesOptions{Path: path, Since: options.Since}.values()
	query.Set("local", local)
	query.Set("empty", strconv.FormatBool(empty))
	bundle, err := s.readBundle(ctx, query)
	if err != nil {
		return api.Changes{}, err
	}
	defer bundle.Close()

	refused, err := bundle.Apply(local, changeset.ApplyOptions{Force: options.Force, OutsideLinks: options.OutsideLinks})
	if _, conflict := errors.AsType[*ConflictError](err); conflict {
		return api.Changes{}, api.Errorf(api.CodeConflict, "%w", err)
	} else if err != nil {
		return api.Changes{}, err
	}
	if entries := bundle.EntriesWithout(refused); len(entries) > 0 {
		// The changes are made. Without this record, a later apply may only report a conflict.
		route := s.path("/changes/applied?") + url.Values{"path": {path}, "local": {local}}.Encode()
		_ = s.client.act(ctx, http.MethodPost, route, api.AppliedRequest{Entries: entries})
	}
	if len(refused) > 0 {
		return bundle.Changes, fmt.Errorf("%w %s: %q", ErrOutsideLinks, dir, refused)
	}
	return bundle.Changes, nil
}

func (s *Sandbox) readBundle(ctx context.Context, query url.Values) (*changeset.Bundle, error) {
	body, err := s.openChanges(ctx, "bundle", query)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return changeset.ReadBundle(body)
}

func isMissingOrEmpty(dir string) (bool, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil
	}
	return len(entries) == 0, err
}
