package server

import (
	"context"
	"io"
	"net/http"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/sandbox"
)

const typePatch = "text/x-diff"

// ChangesetTarget is a request for the changes that a local directory lacks.
type ChangesetTarget struct {
	ChangesTarget
	Local string `query:"local" doc:"The absolute path of the caller's directory, which selects the uploads that count as the starting point"`
}

func (in *ChangesetTarget) options() sandbox.ChangesetOptions {
	return sandbox.ChangesetOptions{Root: in.Path, Since: in.Since, Local: in.Local}
}

// HistoryTarget is the part of a request that pairs a directory of the caller's with one in a guest.
type HistoryTarget struct {
	FileTarget
	Local string `query:"local" required:"true" doc:"The absolute path of the caller's directory. The daemon uses it only as a name"`
}

func (s *server) addChangesetRoutes() {
	const changes = sandboxPath + "/changes"

	stream(s, operation("changes-bundle", "GET "+changes+"/bundle", "Download what a three-way apply of the changes needs", http.StatusOK), typeTar,
		func(ctx context.Context, in *struct {
			ChangesetTarget
			Empty bool `query:"empty" doc:"The caller's directory is empty, so uploaded files count as changes"`
		}, out *body) error {
			options := in.options()
			options.Empty = in.Empty
			return in.sandbox.WriteBundle(ctx, options, out)
		})

	stream(s, operation("changes-patch", "GET "+changes+"/patch", "Download the changes as a patch for git apply", http.StatusOK), typePatch,
		func(ctx context.Context, in *struct {
			ChangesetTarget
			OutsideLinks bool `query:"outside_links" doc:"Allow symbolic links that lead out of the directory"`
		}, out *body) error {
			return in.sandbox.WritePatch(ctx, in.options(), in.OutsideLinks, out)
		})

	act(s, taking(typeTar, operation("changes-base", "PUT "+changes+"/base", "Unpack a tar into a directory, as the starting point of its changes", http.StatusNoContent)),
		func(ctx context.Context, in *struct {
			HistoryTarget
			Upload
			User string `query:"user" doc:"The owner; the image's user by default"`
		}) error {
			_, err := upload(s, &in.Upload, func(tar io.Reader) (any, error) {
				return nil, in.sandbox.WriteRecordedTree(ctx, in.Path, in.Local, tar, in.User)
			})
			return err
		})

	act(s, operation("changes-applied", "POST "+changes+"/applied", "Record that the entries of a bundle were applied", http.StatusNoContent),
		func(ctx context.Context, in *struct {
			HistoryTarget
			Body api.AppliedRequest
		}) error {
			return in.sandbox.RecordApplied(ctx, in.Path, in.Local, in.Body.Entries)
		})
}
