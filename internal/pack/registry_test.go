package pack

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/internal/store"
)

var anonymous = new(api.RegistryAuth)

func (h host) push(t testing.TB, tag, target string, login *api.RegistryAuth) (api.PushResult, error) {
	return Push(t.Context(), nil, h.export(t, tag), api.PushRequest{Target: target, RegistryAuth: login}, nil)
}

func (h host) pull(t *testing.T, source string, login *api.RegistryAuth) error {
	_, err := Pull(t.Context(), nil, source, login, h.as(""), nil)
	return err
}

func TestOnlyMissingLayersTravel(t *testing.T) {
	for name, login := range map[string]*api.RegistryAuth{"open": anonymous, "private": {Username: "ann", Password: "sesame"}} {
		t.Run(name, func(t *testing.T) {
			r, first, second := packtest.StartRegistry(t, *login), newHost(t), newHost(t)
			// The counts include the config, which is the snapshot's manifest.
			push := func(from host, tag, as string, layers, configs int) api.PushResult {
				t.Helper()
				result, err := from.push(t, tag, r.Host+"/team/snap:"+as, login)
				must(t, err)
				if got := r.Uploads(); got != layers+configs || result.SentLayers != layers {
					t.Errorf("pushing %s made %d uploads and gave %+v, want %d layers and %d configs", tag, got, result, layers, configs)
				}
				return result
			}
			pull := func(to host, source string, layers int) {
				t.Helper()
				must(t, to.pull(t, source, login))
				if got := r.Downloads(); got != layers+1 {
					t.Errorf("pulling %s made %d downloads, want %d layers and the config", source, got, layers)
				}
			}
			first.add(t, "a", "", 1)
			pushed := push(first, "a", "1", 8, 1)
			if again := push(first, "a", "again", 0, 0); again.Reference != pushed.Reference {
				t.Errorf("one snapshot became %s and %s", pushed.Reference, again.Reference)
			}
			pull(second, pushed.Reference, 8)
			pull(second, r.Host+"/team/snap:1", 0)
			second.wantSame(t, "a", first, "a")

			// A link adds a state, two layers and two maps.
			second.add(t, "b", "a", 2)
			push(second, "b", "2", 5, 1)
			pull(first, "oci://"+r.Host+"/team/snap:2", 5)
			first.wantSame(t, "b", second, "b")

			third := newHost(t)
			must(t, third.unpack(t, second.pack(t, "b"), ""))
			push(third, "b", "3", 0, 0)
		})
	}
}

// If this changes, hosts with different releases send each other's layers again.
func TestLayerCompressionIsFixed(t *testing.T) {
	var data []byte
	for i := range 200_000 {
		data = fmt.Appendln(data, i*i%9973, noise(byte(i), i%3))
	}
	for _, chunk := range []int{1000, 1 << 20} {
		var out bytes.Buffer
		must(t, compressLayer(&out, func(w io.Writer) error {
			for part := range slices.Chunk(data, chunk) {
				if _, err := w.Write(part); err != nil {
					return err
				}
			}
			return nil
		}))
		if got, want := hashOf(out.Bytes()).Hex, "1727babd0839fbf45509e85afb68e55328e2c587c0d29535cd5b73c833caaa42"; got != want {
			t.Errorf("in writes of %d bytes: got %s, want %s", chunk, got, want)
		}
	}
}

func TestAPullReusesOnlySoundBlobsOfItsTenant(t *testing.T) {
	r, h := packtest.StartRegistry(t, *anonymous), newHost(t)
	h.add(t, "a", "", 1)
	_, err := h.push(t, "a", r.Host+"/snap", anonymous)
	must(t, err)
	_, err = Pull(t.Context(), nil, r.Host+"/snap", anonymous, Destination{Store: h.Store, Tenant: "other"}, nil)
	must(t, err)
	if got := r.Downloads(); got != 9 {
		t.Errorf("another tenant made %d downloads, want all 9", got)
	}

	must(t, os.Remove(filepath.Join(h.Dir(), "blobs", hashOf([]byte("kernel")).Hex)))
	must(t, h.pull(t, r.Host+"/snap", anonymous))
	if _, err := h.Inspect(key("a")); err != nil || r.Downloads() != 2 {
		t.Errorf("got %v; want the lost blob alone to be fetched again", err)
	}
}

func TestBadArtifactsChangeNothing(t *testing.T) {
	r, from, to := packtest.StartRegistry(t, *anonymous), newHost(t), newHost(t)
	from.add(t, "a", "", 1)
	_, err := from.push(t, "a", r.Host+"/snap", anonymous)
	must(t, err)
	ref, err := ParseReference(r.Host + "/snap")
	must(t, err)
	good, err := remote.Get(ref)
	must(t, err)
	asKernel := func(data []byte) func(*v1.Manifest) {
		must(t, remote.WriteLayer(ref.Context(), static.NewLayer(data, layerType)))
		return func(m *v1.Manifest) { m.Layers[0].Digest, m.Layers[0].Size = hashOf(data), int64(len(data)) }
	}
	before := to.listing(t)
	for name, c := range map[string]struct {
		edit func(*v1.Manifest)
		code api.Code
		says string
	}{
		"a later format":     {func(m *v1.Manifest) { m.Config.MediaType = artifactFamily + "manifest.v2+json" }, api.CodeIncompatible, "upgrade"},
		"a path as its tag":  {func(m *v1.Manifest) { m.Annotations[tagAnnotation] = "../x" }, api.CodeBadPack, "not a valid tag"},
		"a shorter manifest": {func(m *v1.Manifest) { m.Config.Size-- }, api.CodeBadPack, "manifest doesn't match"},
		"a missing layer":    {func(m *v1.Manifest) { m.Layers = m.Layers[1:] }, api.CodeBadPack, "lacks the blob"},
		"a layer twice":      {func(m *v1.Manifest) { m.Layers = append(m.Layers, m.Layers[0]) }, api.CodeBadPack, "9 layers for 8"},
		"a huge layer":       {func(m *v1.Manifest) { m.Layers[0].Size = 1 << 30 }, api.CodeBadPack, "for a blob of 6"},
		"a lost last layer":  {func(m *v1.Manifest) { m.Layers[7].Digest = hashOf([]byte("lost")) }, api.CodeNotFound, "a part of it"},
		"other content":      {asKernel(compress([]byte("KERNEL"))), api.CodeBadPack, "doesn't match its hash"},
		"less content":       {asKernel(compress([]byte("k"))), api.CodeBadPack, "shorter"},
		"a bomb":             {asKernel(compress(make([]byte, 64<<20))), api.CodeBadPack, "longer"},
		"more content":       {asKernel(compress([]byte("kernels"))), api.CodeBadPack, "longer"},
		"no zstd":            {asKernel([]byte("kernel")), api.CodeBadPack, "decompress"},
		"a window bomb":      {asKernel([]byte(zstdMagic + "\x00\xa0\x01\x00\x00")), api.CodeBadPack, "window"},
	} {
		t.Run(name, func(t *testing.T) {
			m, err := v1.ParseManifest(bytes.NewReader(good.Manifest))
			must(t, err)
			c.edit(m)
			data, err := json.Marshal(m)
			must(t, err)
			must(t, remote.Put(ref, rawManifest(data)))
			wantError(t, to.pull(t, ref.String(), anonymous), c.code, c.says)
			to.wantUnchanged(t, before)
		})
	}
	must(t, remote.Write(ref, empty.Image))
	wantError(t, to.pull(t, ref.String(), anonymous), api.CodeBadPack, "from-image")
}

func TestRegistryFailures(t *testing.T) {
	login := &api.RegistryAuth{Username: "ann", Password: "sesame"}
	r, h := packtest.StartRegistry(t, *login), newHost(t)
	h.add(t, "a", "", 1)
	target := r.Host + "/snap"
	for _, wrong := range []*api.RegistryAuth{anonymous, {Username: "ann", Password: "wrong"}} {
		_, err := h.push(t, "a", target, wrong)
		wantError(t, err, api.CodeForbidden, "docker login "+r.Host)
		wantError(t, h.pull(t, target, wrong), api.CodeForbidden, "docker login "+r.Host)
	}
	_, err := h.push(t, "a", target+"@"+hashOf(nil).String(), login)
	wantError(t, err, api.CodeInvalid, "give a tag")

	// The registry hands layers on to an object store, which hangs up.
	r.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if req.URL.Path == "/store" {
			panic(http.ErrAbortHandler)
		} else if req.Method != http.MethodPost {
			return false
		}
		w.Header().Set("Location", "/store?signature=secret")
		w.WriteHeader(http.StatusAccepted)
		return true
	})
	_, err = h.push(t, "a", target, login)
	if wantError(t, err, api.CodeRegistry, r.Host); strings.Contains(err.Error(), "secret") {
		t.Errorf("the error shows a query: %v", err)
	}
	wantError(t, h.pull(t, target, login), api.CodeNotFound, "check the name and the tag")
	r.Close()
	wantError(t, h.pull(t, target, login), api.CodeRegistry, "reach the registry")
}

func TestAReferenceNamesItsRegistry(t *testing.T) {
	for _, text := range []string{"", "python", "out.pack", "team/python", "./a/b", "../x", "/abs/x", "ann:secret@example.test/a", "s3://bucket/a?secret", "example.test/a?secret"} {
		_, err := ParseReference(text)
		if wantError(t, err, api.CodeInvalid, "HOST/REPOSITORY"); err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("the error shows a secret: %v", err)
		}
	}
}

func TestAPullOfATakenTagFetchesNoLayer(t *testing.T) {
	r, from, to := packtest.StartRegistry(t, *anonymous), newHost(t), newHost(t)
	from.add(t, "a", "", 1)
	to.add(t, "a", "", 2)
	_, err := from.push(t, "a", r.Host+"/snap", anonymous)
	must(t, err)
	if wantError(t, to.pull(t, r.Host+"/snap", anonymous), api.CodeConflict, "exists"); r.Downloads() > 1 {
		t.Error("layers were fetched")
	}
	_, err = Pull(t.Context(), nil, r.Host+"/snap", anonymous, Destination{Store: to.Store, Tenant: store.DefaultTenant, ImportOptions: api.ImportOptions{Replace: true}}, nil)
	must(t, err)
	to.wantSame(t, "a", from, "a")
}
