package pack

import (
	"errors"
	"net/http"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
)

// In a registry, a snapshot is an OCI artifact. Its config is the snapshot's
// manifest, and each blob is one layer. These names are a stored format.
const (
	artifactFamily                 = "application/vnd.forkd.snapshot."
	artifactType                   = artifactFamily + "v1"
	configType     types.MediaType = artifactFamily + "manifest.v1+json"
	layerType      types.MediaType = artifactFamily + "blob.v1+zstd"

	tagAnnotation         = "forkd.snapshot.tag"
	blobAnnotation        = "forkd.blob.digest" // of a layer, once decompressed
	descriptionAnnotation = "org.opencontainers.image.description"
	baseImageAnnotation   = "org.opencontainers.image.base.name"
)

// ParseReference reads an OCI reference. It must name its registry: a slip must
// not send a guest's secrets to a public one.
func ParseReference(text string) (name.Reference, error) {
	for _, scheme := range []string{"oci://", "docker://"} {
		text = strings.TrimPrefix(text, scheme)
	}
	ref, err := name.ParseReference(text, name.WithDefaultRegistry(""))
	if err != nil || ref.Context().RegistryStr() == "" || strings.ContainsAny(text[:1], "./~") || strings.Contains(text, "://") {
		// The text is left out, as it may be a mistyped URL with a secret in it.
		return nil, api.Errorf(api.CodeInvalid, "that is not a registry reference: give HOST/REPOSITORY[:TAG], such as registry.example.com/team/python:v1; forkd push and pull also take an http(s) URL, and pack and unpack take files")
	}
	return ref, nil
}

// registryError explains a failed call. One that has a code already keeps it.
func registryError(ref name.Reference, err error) error {
	if own, ok := errors.AsType[*api.Error](err); ok {
		return own
	}
	if refusal := image.PlainHTTPRefusal(err); refusal != nil {
		return refusal
	}
	registry := ref.Context().RegistryStr()
	if image.Unreachable(err) {
		return api.Errorf(api.CodeRegistry, "reach the registry %s: %w; check the daemon's network and HTTPS_PROXY", registry, redacted{err})
	}
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		switch reply.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return api.Errorf(api.CodeForbidden, "the registry refuses access to %s: check the name, and run docker login %s", ref, registry)
		case http.StatusNotFound:
			return api.Errorf(api.CodeNotFound, "the registry does not have %s, or a part of it: check the name and the tag (%w)", ref, redacted{err})
		}
	}
	return api.Errorf(api.CodeRegistry, "call the registry for %s: %w; try again, and check that it takes OCI artifacts", ref, redacted{err})
}
