package pack

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/store"
)

const (
	resolveTimeout   = time.Minute
	maxArtifactBytes = 4 << 20 // of its manifest
)

// Pull stores a snapshot from a registry. It fetches only the blobs that none
// of the tenant's snapshots has. If it fails, the store is as it was.
func Pull(ctx context.Context, via *image.Transport, source string, login *api.RegistryAuth, to Destination, report api.Reporter) (Arrived, error) {
	return pullFrom(ctx, via, source, login, to, nil, report)
}

func pullFrom(ctx context.Context, via *image.Transport, source string, login *api.RegistryAuth, to Destination, cluster *Repository, report api.Reporter) (Arrived, error) {
	if err := to.check(); err != nil {
		return Arrived{}, err
	}
	ref, err := ParseReference(source)
	if err != nil {
		return Arrived{}, err
	}
	ref = via.Reference(ref)
	options, err := via.Options(ctx, ref, login)
	if err != nil {
		return Arrived{}, err
	}
	p := &pull{ref: ref, cluster: cluster}
	if p.puller, err = remote.NewPuller(options...); err != nil {
		return Arrived{}, err
	}
	report.Step("Resolving " + ref.String())
	if err := p.resolve(ctx); err != nil {
		return Arrived{}, err
	}
	im, err := p.begin(ctx, to)
	if err != nil {
		return Arrived{}, err
	}
	defer im.Close()
	layers, err := p.layersOf(im.Missing())
	if err != nil {
		return Arrived{}, err
	}
	if cluster.learn(p.artifact.Layers); cluster == nil {
		im.ReuseOwn()
	} else {
		im.Reuse(im.Missing()...)
	}
	done, err := to.admit(im)
	if err != nil {
		return Arrived{}, err
	}
	defer done()
	if err := p.fill(ctx, im, layers, report); err != nil {
		return Arrived{}, err
	}
	return Arrived{im.Key, im.Manifest}, to.commit(im)
}

type pull struct {
	ref      name.Reference
	puller   *remote.Puller
	artifact v1.Manifest
	cluster  *Repository // nil unless the artifact is trusted
}

func (p *pull) damaged(format string, args ...any) error {
	return api.Errorf(api.CodeBadPack, "%s is damaged: %w; push it again", p.ref, fmt.Errorf(format, args...))
}

func (p *pull) resolve(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	found, err := p.puller.Get(ctx, p.ref)
	if err != nil {
		return registryError(p.ref, err)
	}
	readable := len(found.Manifest) <= maxArtifactBytes && json.Unmarshal(found.Manifest, &p.artifact) == nil
	switch kind, tag := p.artifact.Config.MediaType, p.artifact.Annotations[tagAnnotation]; {
	case !readable || !strings.HasPrefix(string(kind), artifactFamily):
		return api.Errorf(api.CodeBadPack, "%s is not a snapshot: if it is a container image, build one from it with forkd from-image", p.ref)
	case kind != configType:
		return api.Errorf(api.CodeIncompatible, "%s has the format %.80q, and this forkd reads %q: upgrade forkd", p.ref, kind, configType)
	case api.CheckTag(tag) != nil:
		return p.damaged("%.80q in it is not a valid tag", tag)
	}
	return nil
}

// open returns a part of the artifact, which fails at its end if its hash is wrong.
func (p *pull) open(ctx context.Context, d v1.Descriptor) (io.ReadCloser, error) {
	part, err := p.puller.Layer(ctx, p.ref.Context().Digest(d.Digest.String()))
	if err != nil {
		return nil, registryError(p.ref, err)
	}
	body, err := part.Compressed()
	if err != nil {
		return nil, registryError(p.ref, err)
	}
	return struct {
		io.Reader
		io.Closer
	}{explained{io.LimitReader(body, d.Size+1), func(err error) error {
		return api.Errorf(api.CodeRegistry, "download %s from %s: %w; try again, or push it again", d.Digest, p.ref, redacted{err})
	}}, body}, nil
}

func (p *pull) begin(ctx context.Context, to Destination) (*store.Import, error) {
	manifest, err := p.open(ctx, p.artifact.Config)
	if err != nil {
		return nil, err
	}
	defer manifest.Close()
	return to.begin(p.artifact.Annotations[tagAnnotation], p.id(), manifest)
}

func (p *pull) id() store.Blob {
	return store.Blob{Digest: store.Digest(p.artifact.Config.Digest.String()), Size: p.artifact.Config.Size}
}

func (p *pull) fill(ctx context.Context, im *store.Import, layers map[store.Digest]v1.Descriptor, report api.Reporter) error {
	missing := im.Missing()
	progress := newMeter(ctx, report, fmt.Sprintf("Pulling %d of %d layers", len(missing), len(layers)), store.TotalSize(missing))
	for _, b := range missing {
		if err := p.fetch(ctx, im, b, layers[b.Digest], progress); err != nil {
			return err
		}
	}
	return nil
}

// layersOf checks that the artifact has one layer for each blob, and no other.
func (p *pull) layersOf(blobs []store.Blob) (map[store.Digest]v1.Descriptor, error) {
	layers := map[store.Digest]v1.Descriptor{}
	for _, d := range p.artifact.Layers {
		layers[store.Digest(d.Annotations[blobAnnotation])] = d
	}
	for _, b := range blobs {
		if d := layers[b.Digest]; d.MediaType != layerType {
			return nil, p.damaged("it lacks the blob %s", b.Digest)
		} else if d.Size < 0 || d.Size > compressedBound(b.Size) {
			return nil, p.damaged("it has a layer of %d bytes for a blob of %d", d.Size, b.Size)
		}
	}
	if len(p.artifact.Layers) != len(blobs) {
		return nil, p.damaged("it has %d layers for %d blobs", len(p.artifact.Layers), len(blobs))
	}
	return layers, nil
}

func (p *pull) fetch(ctx context.Context, im *store.Import, b store.Blob, d v1.Descriptor, progress *meter) error {
	if p.cluster != nil {
		unlock, err := p.cluster.fetching.Lock(ctx, b.Digest)
		if err != nil {
			return err
		}
		defer unlock()
		if im.Reuse(b) {
			return nil
		}
	}
	body, err := p.open(ctx, d)
	if err != nil {
		return err
	}
	defer body.Close()
	decoder, err := newDecoder(body)
	if err != nil {
		return err
	}
	defer decoder.Close()
	return im.Put(b, io.TeeReader(explained{decoder, func(err error) error {
		if api.CodeOf(err) == api.CodeRegistry {
			return err
		}
		return p.damaged("decompress its layer %s: %w", d.Digest, err)
	}}, progress))
}
