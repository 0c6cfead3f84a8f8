package pack

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/recent"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/turns"
)

const (
	// emptyType is the config of what takes a removed snapshot's place, and of identityTag.
	emptyType types.MediaType = "application/vnd.forkd.empty.v1+json"

	identityTag string = "forkd-cluster"

	lookupTimeout   = 20 * time.Second
	parallelLookups = 16
)

// A Repository holds all of a cluster's snapshots, each under a tag that is made
// from its tenant and name. Only the cluster writes to it, so what it lists is
// trusted. A key with no tenant is that of a sandbox on its way between nodes.
type Repository struct {
	name  name.Repository
	via   *image.Transport
	login atomic.Pointer[api.RegistryAuth]

	heads      turns.Fresh[store.Key, *Entry]
	identities turns.Fresh[struct{}, string]
	entries    recent.Map[string, *Entry]              // by artifact; nil for a removed one
	layers     recent.Map[store.Digest, v1.Descriptor] // what blobs compress to
	fetching   turns.Keys[store.Digest]

	mu     sync.Mutex
	puller *remote.Puller // keeps the registry's token
}

// An Entry is a snapshot in a Repository.
type Entry struct {
	Key      store.Key
	Artifact string // its digest
	ID       store.Blob
	Manifest *store.Manifest
}

// OpenRepository makes no call. Until SetLogin it is anonymous.
func OpenRepository(via *image.Transport, text string) (*Repository, error) {
	ref, err := ParseReference(text)
	if last := text[strings.LastIndexByte(text, '/')+1:]; err != nil || strings.ContainsAny(last, ":@") {
		return nil, api.Errorf(api.CodeInvalid, "that is not a repository: give HOST/REPOSITORY with no tag, such as registry.example.com/team/forkd")
	}
	r := &Repository{name: via.Reference(ref).Context(), via: via}
	r.entries.Size, r.layers.Size = 1<<13, 1<<15
	r.login.Store(new(api.RegistryAuth))
	return r, nil
}

// Login returns this process's Docker login for the repository, which may be empty.
func (r *Repository) Login() (api.RegistryAuth, error) {
	login, err := image.Credentials("docker://" + r.name.Name())
	return *cmp.Or(login, new(api.RegistryAuth)), err
}

// SetLogin holds for later calls.
func (r *Repository) SetLogin(login api.RegistryAuth) {
	if *r.login.Load() != login {
		r.login.Store(&login)
		r.reset()
	}
}

// reset is for after any failure too, as a Puller remembers its first for ever.
func (r *Repository) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.puller = nil
}

func (r *Repository) reader(ctx context.Context) (*remote.Puller, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.puller != nil {
		return r.puller, nil
	}
	options, err := r.via.Options(ctx, r.name.Tag("any"), r.login.Load())
	if err == nil {
		r.puller, err = remote.NewPuller(options...)
	}
	return r.puller, err
}

// prefix is a hash, as a registry's tag is too short for two names. This is a stored format.
func prefix(tenant string) string {
	if tenant == "" {
		return "transit-"
	}
	return fmt.Sprintf("%.16x-", sha256.Sum256([]byte(tenant)))
}

func (r *Repository) tag(k store.Key) name.Tag { return r.name.Tag(prefix(k.Tenant) + k.Name) }

// failed gives every failure of the registry's one code: the caller of a fork
// didn't name the registry, and must not take its 404 or 403 for their own.
func (r *Repository) failed(err error) error {
	if code := api.CodeOf(err); code != api.CodeForbidden && code != api.CodeNotFound && code != api.CodeRegistry {
		return err
	}
	r.reset()
	return api.Errorf(api.CodeRegistry, "the cluster's registry: %w", err)
}

// explain doesn't take a server that is no registry, and has no /v2/, for one that lacks a tag.
func (r *Repository) explain(ref name.Reference, err error) error {
	if reply, ok := errors.AsType[*transport.Error](err); ok && reply.StatusCode == http.StatusNotFound && reply.Request != nil && reply.Request.URL.Path == "/v2/" {
		return api.Errorf(api.CodeRegistry, "%s doesn't answer as an OCI registry does: check --registry", r.name.RegistryStr())
	}
	return registryError(ref, err)
}

// Lookup returns what a key names now, or nil.
func (r *Repository) Lookup(ctx context.Context, k store.Key) (*Entry, error) {
	if err := api.CheckTag(k.Name); err != nil {
		return nil, err
	}
	return r.heads.Do(ctx, k, func() (*Entry, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		e, err := r.lookup(ctx, k)
		if api.CodeOf(err) == api.CodeNotFound {
			return nil, nil
		} else if e == nil {
			return nil, r.failed(err)
		}
		return &Entry{k, e.Artifact, e.ID, e.Manifest}, nil
	})
}

func (r *Repository) lookup(ctx context.Context, k store.Key) (*Entry, error) {
	puller, err := r.reader(ctx)
	if err != nil {
		return nil, err
	}
	head, err := puller.Head(ctx, r.tag(k))
	if err != nil {
		return nil, r.explain(r.tag(k), err)
	}
	e := &Entry{Artifact: head.Digest.String()}
	if known, ok := r.entries.Get(e.Artifact); ok {
		return known, nil
	}
	p := &pull{ref: r.name.Digest(e.Artifact), puller: puller}
	if err := p.resolve(ctx); p.artifact.Config.MediaType == emptyType {
		r.entries.Put(e.Artifact, nil)
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	config, err := p.open(ctx, p.artifact.Config)
	if err != nil {
		return nil, r.failed(err)
	}
	defer config.Close()
	data, err := io.ReadAll(io.LimitReader(config, maxArtifactBytes+1))
	if err != nil {
		return nil, err
	}
	if e.Manifest, err = store.DecodeManifest(data); err != nil {
		return nil, store.Damaged(fmt.Sprintf("snapshot %q in the registry", k.Name), err, "replace it")
	}
	e.ID = p.id()
	r.entries.Put(e.Artifact, e)
	return e, nil
}

// List returns a tenant's snapshots by name, and of the operator's those for which shared is true.
func (r *Repository) List(ctx context.Context, tenant string, shared func(tag string) bool) (own, others []*Entry, err error) {
	puller, err := r.reader(ctx)
	if err != nil {
		return nil, nil, err
	}
	listing, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
	defer cancel()
	tags, err := puller.List(listing, r.name)
	if err != nil {
		if err = r.explain(r.name.Tag("any"), err); api.CodeOf(err) != api.CodeNotFound { // a first push makes it
			return nil, nil, r.failed(err)
		}
	}
	slices.Sort(tags)
	found := make([]*Entry, len(tags))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLookups)
	for _, owner := range slices.Compact([]string{tenant, api.Operator}) {
		start := prefix(owner)
		for i, tag := range tags {
			if name, ok := strings.CutPrefix(tag, start); ok && api.CheckTag(name) == nil && (owner == tenant || shared(name)) {
				group.Go(func() (err error) {
					found[i], err = r.Lookup(ctx, store.Key{Tenant: owner, Name: name})
					return err
				})
			}
		}
	}
	err = group.Wait()
	for _, e := range found {
		if e != nil && e.Key.Tenant == tenant {
			own = append(own, e)
		} else if e != nil {
			others = append(others, e)
		}
	}
	return own, others, err
}

// Push stores a snapshot under its key, and returns its artifact. Without replace, the
// key must be free, or name it already, both at first and when all else is done.
func (r *Repository) Push(ctx context.Context, e *store.Export, replace bool) (artifact string, err error) {
	free := func() error {
		if replace {
			return nil
		}
		other, err := r.Lookup(ctx, e.Key)
		if other != nil && other.ID != e.ID {
			return store.Taken(e.Key.Name)
		}
		return err
	}
	if err := free(); err != nil {
		return "", err
	}
	result, err := pushTo(ctx, r.via, e, api.PushRequest{Target: r.tag(e.Key).Name(), RegistryAuth: r.login.Load()}, r, free, nil)
	if err != nil {
		for _, b := range e.Blobs { // another release may have compressed them otherwise
			r.layers.Delete(b.Digest)
		}
	}
	_, artifact, _ = strings.Cut(result.Reference, "@")
	return artifact, r.failed(err)
}

// Pull fetches the blobs of an artifact that the store lacks, each only once
// however many pulls need it.
func (r *Repository) Pull(ctx context.Context, artifact string, to Destination) error {
	_, err := pullFrom(ctx, r.via, r.name.Digest(artifact).Name(), r.login.Load(), to, r, nil)
	return r.failed(err)
}

// Remove frees a key. Not every registry deletes, and most delete all the tags of
// an artifact at once. So the tag first moves to an empty artifact of its own.
func (r *Repository) Remove(ctx context.Context, k store.Key) error {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	pusher, digest, err := r.putEmpty(ctx, r.tag(k))
	if err == nil && pusher.Delete(ctx, r.tag(k)) != nil {
		_ = pusher.Delete(ctx, r.name.Digest(digest)) // if it stays, it only slows a list
	}
	return err
}

// putEmpty points a tag at an artifact that is like no other, and returns its digest.
func (r *Repository) putEmpty(ctx context.Context, tag name.Tag) (*remote.Pusher, string, error) {
	options, err := r.via.Options(ctx, tag, r.login.Load())
	if err != nil {
		return nil, "", err
	}
	pusher, err := remote.NewPusher(options...)
	if err != nil {
		return nil, "", err
	}
	config := []byte("{}")
	empty := v1.Descriptor{MediaType: emptyType, Size: int64(len(config)), Digest: hashOf(config)}
	data, err := json.Marshal(v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: empty, Layers: []v1.Descriptor{empty},
		Annotations: map[string]string{"forkd.nonce": rand.Text()},
	})
	if err == nil {
		err = pusher.Upload(ctx, r.name, static.NewLayer(config, emptyType))
	}
	if err == nil {
		err = pusher.Put(ctx, tag, rawManifest(data))
	}
	if err != nil {
		return nil, "", r.failed(registryError(tag, err))
	}
	return pusher, hashOf(data).String(), nil
}

// Identity differs for another repository, and for this one once it has been emptied.
// So it tells a snapshot that was removed from one that the registry never had.
func (r *Repository) Identity(ctx context.Context) (string, error) {
	return r.identities.Do(ctx, struct{}{}, func() (string, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		for tag, made := r.name.Tag(identityTag), false; ; made = true { // another node may make it too
			puller, err := r.reader(ctx)
			if err != nil {
				return "", err
			}
			head, err := puller.Head(ctx, tag)
			if err == nil {
				return head.Digest.String(), nil
			} else if err = r.explain(tag, err); api.CodeOf(err) != api.CodeNotFound || made {
				return "", r.failed(err)
			} else if _, _, err := r.putEmpty(ctx, tag); err != nil {
				return "", err
			}
		}
	})
}

// Has reports whether a reference is into the repository, by the same name.
func (r *Repository) Has(reference string) bool {
	ref, err := ParseReference(reference)
	return err == nil && strings.EqualFold(ref.Context().Name(), r.name.Name())
}

// learn takes the layers of an artifact that the repository, which may be nil, has.
func (r *Repository) learn(layers []v1.Descriptor) {
	for i := 0; r != nil && i < len(layers); i++ {
		r.layers.Put(store.Digest(layers[i].Annotations[blobAnnotation]), v1.Descriptor{Digest: layers[i].Digest, Size: layers[i].Size})
	}
}
