package server

import (
	"cmp"
	"context"
	"net/http"

	"github.com/forkd-go/forkd/api"
)

// optionalFor is a request to a sandbox whose JSON body may be left out.
type optionalFor[T any] struct {
	Target
	Body *T
}

func (in *optionalFor[T]) body() T { return *cmp.Or(in.Body, new(T)) }

// ChangesTarget is a request to compare a sandbox's files.
type ChangesTarget struct {
	Target
	Path  string `query:"path" default:"/" doc:"Other filesystems that are mounted below it are left out"`
	Since string `query:"since" doc:"A snapshot that it descends from, to compare with instead"`
}

func (s *server) addBranchRoutes() {
	reply(s, operation("branch", "POST "+sandboxPath+"/branch", "Snapshot a sandbox, which runs on", http.StatusCreated),
		func(ctx context.Context, in *optionalFor[api.BranchRequest]) (api.Snapshot, error) {
			return in.sandbox.Branch(ctx, in.body())
		})

	reply(s, operation("fork", "POST "+sandboxPath+"/fork", "Fork a sandbox, which runs on: all children, or none", http.StatusCreated),
		func(ctx context.Context, in *optionalFor[api.ForkRequest]) ([]api.Sandbox, error) {
			if err := callerOf(ctx).paths.admitVolumes(ctx, in.body().Volumes); err != nil {
				return nil, err
			}
			return in.sandbox.Fork(ctx, in.body())
		})

	reply(s, operation("rollback", "POST "+sandboxPath+"/rollback", "Put a sandbox back to a snapshot", http.StatusOK),
		func(ctx context.Context, in *bodyFor[api.RollbackRequest]) (api.Sandbox, error) {
			return in.sandbox.Rollback(ctx, in.Body.Tag)
		})

	reply(s, operation("suspend", "POST "+sandboxPath+"/suspend", "Store a sandbox, and free its memory and its process", http.StatusOK),
		func(ctx context.Context, in *Target) (api.Sandbox, error) { return in.sandbox.Suspend(ctx) })

	reply(s, operation("resume", "POST "+sandboxPath+"/resume", "Start a suspended sandbox where it stopped", http.StatusOK),
		func(ctx context.Context, in *Target) (api.Sandbox, error) { return in.sandbox.Resume(ctx) })

	reply(s, operation("changes", "GET "+sandboxPath+"/changes", "List the files added, modified and deleted since the fork", http.StatusOK),
		func(ctx context.Context, in *ChangesTarget) (api.Changes, error) {
			return in.sandbox.Changes(ctx, in.Path, in.Since)
		})

	stream(s, operation("changes-tar", "GET "+sandboxPath+"/changes/tar", "Download those added and modified, as a tar", http.StatusOK), typeTar,
		func(ctx context.Context, in *ChangesTarget, out *body) error {
			return in.sandbox.WriteChanges(ctx, in.Path, in.Since, out)
		})

	s.addChangesetRoutes()
}
