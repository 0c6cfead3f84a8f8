package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/cachedir"
	"github.com/forkd-go/forkd/internal/image/rootfs"
)

// How long a registry has to resolve a reference.
const (
	resolveTimeout       = time.Minute
	resolveTimeoutCached = 10 * time.Second // when the last answer will do
)

// Credentials returns this process's Docker login for a registry reference.
// It returns nil if there is none, and for the other kinds of source.
func Credentials(ref string) (*api.RegistryAuth, error) {
	kind, location, err := parseRef(ref)
	if err != nil || kind != kindRegistry {
		return nil, err
	}
	parsed, err := name.ParseReference(location)
	if err != nil {
		return nil, errNotARef(ref)
	}
	return dockerLogin(context.Background(), parsed)
}

func dockerLogin(ctx context.Context, ref name.Reference) (*api.RegistryAuth, error) {
	var login *authn.AuthConfig
	auth, err := authn.Resolve(ctx, authn.DefaultKeychain, ref.Context())
	if err == nil {
		login, err = authn.Authorization(ctx, auth)
	}
	if err != nil {
		return nil, api.Errorf(api.CodeHostSetup, "read the Docker login for %s: %w; correct Docker's config.json, or set DOCKER_CONFIG to another folder", ref.Context().RegistryStr(), err)
	}
	found := api.RegistryAuth{Username: login.Username, Password: login.Password, IdentityToken: login.IdentityToken, RegistryToken: login.RegistryToken}
	if found == (api.RegistryAuth{}) {
		return nil, nil
	}
	return &found, nil
}

func (b *builder) fromRegistry(ctx context.Context, location string) (*RootDisk, error) {
	ref, err := name.ParseReference(location)
	if err != nil {
		return nil, errNotARef(b.src.Ref)
	}
	ref = b.src.Transport.Reference(ref)
	last := b.lastPulled(ref)
	timeout := resolveTimeout
	if last != nil {
		if _, pinned := ref.(name.Digest); pinned {
			return last, nil
		}
		timeout = resolveTimeoutCached
	}

	step := "Resolving " + location
	b.report.Step(step)
	// The image's layers are fetched under pullCtx too, so the limit is lifted once it is found.
	pullCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := time.AfterFunc(timeout, func() { cancel(os.ErrDeadlineExceeded) })
	img, err := b.resolve(pullCtx, ref)
	if !limit.Stop() {
		err = registryError(ref, os.ErrDeadlineExceeded)
	}
	if err != nil && last != nil && Unreachable(err) && ctx.Err() == nil {
		b.report.Report(api.Progress{Step: step, Log: "the registry does not answer; using the cached copy\n"})
		return last, nil
	}
	if err != nil {
		return nil, b.badImage(err)
	}

	disk, err := b.cached(ctx, img.digest.String(), func(tree *rootfs.Tree, _ string) (Config, error) {
		return b.unpack(ctx, tree, &img.container, "Pulling "+location)
	})
	if err != nil {
		return nil, err
	}
	if last == nil || last.Path != disk.Path {
		if err := b.rememberPull(ref, img.digest); err != nil {
			return nil, err
		}
	}
	return disk, nil
}

func (b *builder) resolve(ctx context.Context, ref name.Reference) (*ociImage, error) {
	puller, err := b.puller(ctx, ref)
	if err != nil {
		return nil, err
	}
	root, err := puller.Get(ctx, ref)
	if err != nil {
		return nil, registryError(ref, err)
	}
	fetch := func(d v1.Descriptor) (io.ReadCloser, error) {
		at := ref.Context().Digest(d.Digest.String())
		if d.Digest == root.Digest {
			return io.NopCloser(bytes.NewReader(root.Manifest)), nil
		}
		if d.MediaType.IsIndex() || d.MediaType.IsImage() {
			manifest, err := puller.Get(ctx, at)
			if err != nil {
				return nil, err
			}
			return io.NopCloser(bytes.NewReader(manifest.Manifest)), nil
		}
		blob, err := puller.Layer(ctx, at)
		if err != nil {
			return nil, err
		}
		return blob.Compressed()
	}
	return findImage(func(d v1.Descriptor) (io.ReadCloser, error) {
		r, err := fetch(d)
		if err != nil {
			return nil, registryError(ref, err)
		}
		return r, nil
	}, root.Descriptor)
}

func (b *builder) puller(ctx context.Context, ref name.Reference) (*remote.Puller, error) {
	options, err := b.src.Transport.Options(ctx, ref, b.src.Auth)
	if err != nil {
		return nil, err
	}
	return remote.NewPuller(options...)
}

// Options returns the options for calling ref's registry through t. A nil login
// means this process's Docker login.
func (t *Transport) Options(ctx context.Context, ref name.Reference, login *api.RegistryAuth) ([]remote.Option, error) {
	if login == nil {
		var err error
		if login, err = dockerLogin(ctx, ref); err != nil {
			return nil, err
		}
	}
	auth := authn.Anonymous
	if login != nil && *login != (api.RegistryAuth{}) {
		auth = authn.FromConfig(authn.AuthConfig{Username: login.Username, Password: login.Password, IdentityToken: login.IdentityToken, RegistryToken: login.RegistryToken})
	}
	return []remote.Option{
		remote.WithAuth(auth), remote.WithUserAgent("forkd"), remote.WithTransport(t),
		remote.WithRetryBackoff(remote.Backoff{Duration: 200 * time.Millisecond, Factor: 3, Steps: 3}),
	}, nil
}

// Unreachable tells an outage from a refusal. Only an outage may be answered
// from the cache.
func Unreachable(err error) bool {
	if PlainHTTPRefusal(err) != nil {
		return false
	}
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		return reply.StatusCode >= http.StatusInternalServerError || reply.StatusCode == http.StatusTooManyRequests
	}
	_, ok := errors.AsType[net.Error](err)
	return ok
}

func registryError(ref name.Reference, err error) error {
	if refusal := PlainHTTPRefusal(err); refusal != nil {
		return refusal
	}
	registry := ref.Context().RegistryStr()
	if Unreachable(err) {
		return api.Errorf(api.CodeBuildFailed, "reach the registry %s: %w; check the network and HTTPS_PROXY, or use a source that needs no registry, such as debootstrap:SUITE or oci-archive:FILE", registry, err)
	}
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		switch reply.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return api.Errorf(api.CodeForbidden, "the registry refuses access to %s: check the name, and run docker login %s", ref, registry)
		case http.StatusNotFound:
			return api.Errorf(api.CodeBadImage, "the registry does not have %s: check the name and the tag (%w)", ref, err)
		}
	}
	return err
}

// pullRecord returns the file that holds the digest that ref last led to.
func (b *builder) pullRecord(ref name.Reference) string {
	return filepath.Join(b.cacheDir, "image-refs", cachedir.Key(ref.Name()))
}

// lastPulled returns the cached disk that ref last led to, or nil.
func (b *builder) lastPulled(ref name.Reference) *RootDisk {
	digest, err := os.ReadFile(b.pullRecord(ref))
	if err != nil {
		return nil
	}
	disk, _ := loadEntry(b.entryDir(string(digest)))
	return disk
}

// rememberPull needs no fsync or rename: a torn record names no entry, and the
// next pull writes it again.
func (b *builder) rememberPull(ref name.Reference, digest v1.Hash) error {
	file := b.pullRecord(ref)
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	return os.WriteFile(file, fmt.Append(nil, digest), 0o600)
}
