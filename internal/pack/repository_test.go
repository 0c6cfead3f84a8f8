package pack

import (
	"bytes"
	"net/http"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/internal/pages"
	"github.com/forkd-go/forkd/internal/store"
)

func TestARepositoryRemovesOneKeyEvenIfItCannotDelete(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	registry, ctx := packtest.StartRegistry(t, api.RegistryAuth{}), t.Context()
	r, err := OpenRepository(nil, registry.Host+"/forkd")
	must(err)
	s, err := store.Open(t.TempDir())
	must(err)
	txn := s.Begin()
	defer txn.Close()
	small, err := txn.PutBytes([]byte("small"))
	must(err)
	m := store.Manifest{Settings: store.Settings{VCPUs: 1, MemoryMiB: 128}, Kernel: small, Initramfs: small, State: small, Hot: small}
	m.Memory, err = txn.PutPages(store.Zeros(m.Settings.MemoryBytes()), func(put func(int64, []byte) error) error { return put(0, bytes.Repeat([]byte{1}, pages.Size)) })
	must(err)
	m.Disk = m.Memory
	id, err := txn.PutManifest(m)
	must(err)

	// Its first call fails, which it must not remember.
	red, blue := store.Key{Tenant: "red", Name: "same"}, store.Key{Tenant: "blue", Name: "same"}
	refuse := func(method string) {
		registry.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if r.Method == method {
				w.WriteHeader(http.StatusMethodNotAllowed)
			}
			return r.Method == method
		})
	}
	refuse(http.MethodGet)
	if _, err := r.Lookup(ctx, red); api.CodeOf(err) != api.CodeRegistry {
		t.Errorf("a registry that refuses gave %v", err)
	}
	registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool { w.WriteHeader(http.StatusNotFound); return true })
	if _, err := r.Lookup(ctx, red); api.CodeOf(err) != api.CodeRegistry {
		t.Errorf("a server that is no registry gave %v", err)
	}
	refuse(http.MethodDelete)
	for _, k := range []store.Key{red, blue} { // they are one artifact
		e, err := s.ExportID(k, id)
		must(err)
		defer e.Close()
		_, err = r.Push(ctx, e, false)
		must(err)
	}
	must(r.Remove(ctx, red))
	for k, want := range map[store.Key]int{red: 0, blue: 1} {
		e, err := r.Lookup(ctx, k)
		must(err)
		own, _, err := r.List(ctx, k.Tenant, func(string) bool { return false })
		must(err)
		if len(own) != want || (e != nil) != (want == 1) || e != nil && e.ID != id {
			t.Errorf("%v is %+v, and its tenant has %d", k, e, len(own))
		}
	}
}

func TestARepositoryHasAHostAndNoTag(t *testing.T) {
	for _, text := range []string{"", "forkd", "team/forkd", "example.com/forkd:v1", "example.com/forkd@sha256:00", "https://example.com/forkd"} {
		if _, err := OpenRepository(nil, text); api.CodeOf(err) != api.CodeInvalid {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
