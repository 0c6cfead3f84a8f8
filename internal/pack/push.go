package pack

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/store"
)

// parallelLayers is how many layers are compressed or sent at once.
const parallelLayers = 4

// Push sends a snapshot to a registry, without the layers that the repository
// has. The target's tag moves only once all of them are there.
func Push(ctx context.Context, via *image.Transport, e *store.Export, request api.PushRequest, report api.Reporter) (api.PushResult, error) {
	return pushTo(ctx, via, e, request, nil, nil, report)
}

func pushTo(ctx context.Context, via *image.Transport, e *store.Export, request api.PushRequest, cluster *Repository, last func() error, report api.Reporter) (api.PushResult, error) {
	ref, err := ParseReference(request.Target)
	if err != nil {
		return api.PushResult{}, err
	}
	if _, pinned := ref.(name.Digest); pinned {
		return api.PushResult{}, api.Errorf(api.CodeInvalid, "%s has a digest, which a push can't choose: give a tag", ref)
	}
	if err := checkNotes(request.PackNotes); err != nil {
		return api.PushResult{}, err
	}
	ref = via.Reference(ref)
	options, err := via.Options(ctx, ref, request.RegistryAuth)
	if err != nil {
		return api.PushResult{}, err
	}
	p := &push{export: e, ref: ref, report: report, cluster: cluster, last: last}
	if p.pusher, err = remote.NewPusher(options...); err != nil {
		return api.PushResult{}, err
	}
	result, err := p.run(ctx, request.PackNotes)
	if err != nil {
		return api.PushResult{}, registryError(ref, err)
	}
	return result, nil
}

type push struct {
	export *store.Export
	ref    name.Reference
	pusher *remote.Pusher
	report api.Reporter
	// cluster, if set, remembers digests, so that a branch compresses only its new layers.
	cluster *Repository
	last    func() error // if set, may refuse just before the tag moves
}

func (p *push) run(ctx context.Context, notes api.PackNotes) (api.PushResult, error) {
	e, repository := p.export, p.ref.Context()
	result := api.PushResult{Tag: e.Key.Name, Manifest: string(e.ID.Digest), Layers: len(e.Blobs)}

	// The config goes first, so that a wrong login shows before the long work.
	p.report.Step("Connecting to " + repository.RegistryStr())
	config := static.NewLayer(e.Manifest, configType)
	if err := p.pusher.Upload(ctx, repository, config); err != nil {
		return result, err
	}
	layers, err := p.measure(ctx)
	if err != nil {
		return result, err
	}
	if err := p.upload(ctx, layers); err != nil {
		return result, err
	}

	manifest := v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, ArtifactType: artifactType,
		Config:      v1.Descriptor{MediaType: configType, Size: e.ID.Size, Digest: hashOf(e.Manifest)},
		Annotations: map[string]string{tagAnnotation: e.Key.Name, descriptionAnnotation: notes.Description, baseImageAnnotation: notes.BaseImage},
	}
	maps.DeleteFunc(manifest.Annotations, func(_, value string) bool { return value == "" })
	for _, l := range layers {
		manifest.Layers = append(manifest.Layers, v1.Descriptor{
			MediaType: layerType, Size: l.size, Digest: l.digest, Annotations: map[string]string{blobAnnotation: string(l.blob.Digest)},
		})
		if l.sent.Load() {
			result.SentLayers++
			result.SentBytes += l.size
		}
	}
	p.cluster.learn(manifest.Layers)
	data, err := json.Marshal(manifest)
	if err != nil {
		return result, err
	}
	if p.last != nil {
		if err := p.last(); err != nil {
			return result, err
		}
	}
	result.Reference = repository.Digest(hashOf(data).String()).String()
	return result, p.pusher.Put(ctx, p.ref, rawManifest(data))
}

func hashOf(data []byte) v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sha256.Sum256(data))}
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// measure learns each layer's digest, by which the registry is asked for it.
func (p *push) measure(ctx context.Context) ([]*layer, error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(parallelLayers, runtime.NumCPU()))
	progress := newMeter(ctx, p.report, "Hashing the layers", store.TotalSize(p.export.Blobs))
	var layers []*layer
	for _, b := range p.export.Blobs {
		l := &layer{export: p.export, blob: b}
		layers = append(layers, l)
		if p.cluster != nil {
			if d, known := p.cluster.layers.Get(b.Digest); known {
				l.digest, l.size = d.Digest, d.Size
				progress.add(b.Size)
				continue
			}
		}
		group.Go(func() (err error) {
			compressed := l.open(progress)
			defer compressed.Close()
			l.digest, l.size, err = v1.SHA256(compressed)
			return err
		})
	}
	return layers, group.Wait()
}

func (p *push) upload(ctx context.Context, layers []*layer) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	progress := newMeter(ctx, p.report, "Pushing to "+p.ref.String(), store.TotalSize(p.export.Blobs))
	defer progress.stop()
	for _, l := range layers {
		l.progress = progress
		group.Go(func() error {
			whole, err := partial.CompressedToLayer(l)
			if err == nil {
				err = p.pusher.Upload(ctx, p.ref.Context(), whole)
			}
			if err == nil && !l.sent.Load() {
				progress.add(l.blob.Size)
			}
			return err
		})
	}
	return group.Wait()
}

// A layer is a blob as a registry holds it. It is compressed anew whenever it
// is read, so a push needs no disk space.
type layer struct {
	export   *store.Export
	blob     store.Blob
	digest   v1.Hash
	size     int64
	progress *meter
	sent     atomic.Bool
}

func (l *layer) Digest() (v1.Hash, error)            { return l.digest, nil }
func (l *layer) Size() (int64, error)                { return l.size, nil }
func (l *layer) MediaType() (types.MediaType, error) { return layerType, nil }

// Compressed is called only for a layer that the registry lacks.
func (l *layer) Compressed() (io.ReadCloser, error) {
	if retry := l.sent.Swap(true); retry {
		return l.open(io.Discard), nil
	}
	return l.open(l.progress), nil
}

func (l *layer) open(progress io.Writer) io.ReadCloser {
	r, w := io.Pipe()
	stream := &layerStream{PipeReader: r}
	stream.writer.Go(func() {
		w.CloseWithError(compressLayer(w, func(w io.Writer) error { return l.export.Copy(io.MultiWriter(progress, w), l.blob) }))
	})
	return stream
}

type layerStream struct {
	*io.PipeReader
	writer sync.WaitGroup
}

func (s *layerStream) Close() error {
	defer s.writer.Wait()
	return s.PipeReader.Close()
}

// compressLayer makes the same bytes of a blob on every host. That is what
// lets a registry tell that it has a layer, whoever pushed it.
func compressLayer(w io.Writer, fill func(io.Writer) error) error {
	compressed, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedDefault), zstd.WithWindowSize(window),
		zstd.WithEncoderConcurrency(1), zstd.WithZeroFrames(true))
	if err != nil {
		return err
	}
	if err := fill(compressed); err != nil {
		return err
	}
	return compressed.Close()
}
