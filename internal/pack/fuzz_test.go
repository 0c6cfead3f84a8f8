package pack

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"filippo.io/age"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/internal/store"
)

// FuzzArtifact has a registry serve its input as a snapshot's OCI manifest.
func FuzzArtifact(f *testing.F) {
	r, from, to := packtest.StartRegistry(f, *anonymous), newHost(f), newHost(f)
	from.add(f, "a", "", 1)
	_, err := from.push(f, "a", r.Host+"/snap", anonymous)
	must(f, err)
	ref, err := ParseReference(r.Host + "/snap")
	must(f, err)
	good, err := remote.Get(ref)
	must(f, err)
	f.Add(good.Manifest)
	to.add(f, "other", "", 2)
	before := to.listing(f)
	f.Fuzz(func(t *testing.T, manifest []byte) {
		r.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
			wanted := strings.Contains(req.URL.Path, "/manifests/")
			if wanted {
				w.Header().Set("Content-Type", string(good.MediaType))
				_, _ = w.Write(manifest)
			}
			return wanted
		})
		if _, err := Pull(t.Context(), nil, ref.String(), anonymous, to.as("new"), nil); err == nil {
			must(t, to.NewVerifier().Tag(t.Context(), key("new")))
			_, err = to.Remove(key("new"), store.Force)
			must(t, err)
		} else if api.CodeOf(err) == api.CodeInternal {
			t.Errorf("the error has no code: %v", err)
		}
		to.wantUnchanged(t, before)
	})
}

// What looks encrypted gives the one plain text, or an error.
func FuzzDecrypt(f *testing.F) {
	identity, plain := newIdentity(f), []byte("plain")
	f.Add(encrypt(f, plain, identity.Recipient()))
	f.Add([]byte("-----BEGIN AGE ENCRYPTED FILE-----\nYWdl\n-----END AGE ENCRYPTED FILE-----\n"))
	keys := Keys{Identities: []age.Identity{identity}, Passphrase: func() (string, error) { return "", os.ErrNotExist }}
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := keys.Decrypt(bytes.NewReader(data))
		if err != nil {
			return
		}
		if got, err := io.ReadAll(r); err == nil && !bytes.Equal(got, map[bool][]byte{true: plain, false: data}[isEncrypted(data)]) {
			t.Errorf("got %q", got)
		}
	})
}

func FuzzKeyFile(f *testing.F) {
	f.Add([]byte("\ufeff# a key\r\n" + newIdentity(f).String() + "\r\n"))
	f.Add([]byte("\xff\xfea\x00\r\x00\n\x00"))
	path := f.TempDir() + "/keys"
	f.Fuzz(func(t *testing.T, data []byte) {
		must(t, os.WriteFile(path, data, 0o600))
		identities, errIdentities := ReadIdentities(path)
		recipients, errRecipients := ReadRecipients(path)
		passphrase, err := ReadPassphrase(path)
		if errIdentities == nil && len(identities) == 0 || errRecipients == nil && len(recipients) == 0 || err == nil && passphrase == "" {
			t.Error("got neither a key nor an error")
		}
	})
}

func FuzzReference(f *testing.F) {
	f.Add("oci://registry.example.com/team/python:v1")
	f.Add("https://user:secret@example.com/a?signature=secret")
	f.Fuzz(func(t *testing.T, text string) {
		if ref, err := ParseReference(text); err == nil && ref.Context().RegistryStr() == "" {
			t.Errorf("%v names no registry", ref)
		}
		if u, err := ParseURL(text); err == nil && strings.Contains(u.String(), "?") {
			t.Errorf("%v shows its query", u)
		}
	})
}
