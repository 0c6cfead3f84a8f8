package disk

import (
	"bytes"
	"crypto/rand"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/forkd-go/forkd/internal/pages"
)

func TestDiskMatchesAByteArray(t *testing.T) {
	const size = 8 * pages.Size
	dir, original := t.TempDir(), make([]byte, size)
	rand.Read(original[:size/2])
	if err := os.WriteFile(dir+"/layer", original[:size/2], 0o400); err != nil {
		t.Fatal(err)
	}
	layer, err := os.Open(dir + "/layer")
	if err != nil {
		t.Fatal(err)
	}
	defer layer.Close()
	base := pages.Image{Map: pages.Map{Pages: 8, Extents: []pages.Extent{{Count: 4}}}, Layers: []*os.File{layer}}

	rapid.Check(t, func(t *rapid.T) {
		private, err := os.Create(filepath.Join(dir, "private"))
		if err != nil {
			t.Fatal(err)
		}
		defer private.Close()
		d, err := New(base, private, Options{})
		if err != nil {
			t.Fatal(err)
		}
		model, stored := slices.Clone(original), slices.Clone(original)
		var view *View
		var fixed []byte // the model when view was made
		var views int
		var storedView string
		span := func(t *rapid.T) (int, int) {
			from := rapid.IntRange(0, size/512).Draw(t, "from")
			return from * 512, rapid.IntRange(from, size/512).Draw(t, "to") * 512
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				from, to := span(t)
				copy(model[from:to], bytes.Repeat([]byte{rapid.Byte().Draw(t, "fill")}, to-from))
				if _, err := d.WriteAt(model[from:to], int64(from)); err != nil {
					t.Fatal(err)
				}
			},
			"discard": func(t *rapid.T) {
				from, to := span(t)
				if err := d.Discard(int64(from), int64(to-from)); err != nil {
					t.Fatal(err)
				}
				for page := (from + pages.Size - 1) / pages.Size; page < to/pages.Size; page++ {
					clear(model[page*pages.Size:][:pages.Size])
				}
			},
			"fix": func(t *rapid.T) {
				if view != nil && view.Close() != nil { // as when a branch fails
					t.Fatal("the view didn't close")
				}
				views++
				view, fixed = d.Fix(strconv.Itoa(views), storedView), slices.Clone(model)
			},
			"send": func(t *rapid.T) {
				if view == nil {
					t.Skip("nothing is fixed")
				}
				var stream bytes.Buffer
				err := errors.Join(view.Send(&stream), view.Close(), pages.Receive(&stream, func(start int64, data []byte) error {
					copy(stored[start*pages.Size:], data)
					return nil
				}))
				if view, storedView = nil, strconv.Itoa(views); err != nil || !bytes.Equal(stored, fixed) {
					t.Fatalf("the view is not the disk as it was fixed: %v", err)
				}
			},
			"": func(t *rapid.T) {
				from, to := span(t)
				got := make([]byte, to-from)
				if _, err := d.ReadAt(got, int64(from)); err != nil || !bytes.Equal(got, model[from:to]) {
					t.Fatalf("the disk differs from the model: %v", err)
				}
			},
		})
		for _, off := range []int64{-1, size, math.MaxInt64} {
			if _, err := d.WriteAt([]byte{1}, off); err == nil {
				t.Fatalf("a write at %d was accepted", off)
			}
		}
	})
}

func TestTrimOfUnwrittenSpaceChangesNothing(t *testing.T) {
	private, err := os.Create(filepath.Join(t.TempDir(), "private"))
	if err != nil {
		t.Fatal(err)
	}
	defer private.Close()
	d, err := New(pages.Image{Map: pages.Map{Pages: 1000}}, private, Options{})
	if err != nil {
		t.Fatal(err)
	}
	var stream bytes.Buffer
	if err := errors.Join(d.Discard(0, d.Size()), d.Fix("", "").Send(&stream)); err != nil || stream.Len() >= pages.Size {
		t.Errorf("the view takes %d bytes: %v", stream.Len(), err)
	}
}
