package pages

import (
	"bytes"
	"os"
	"reflect"
	"testing"

	"pgregory.net/rapid"
)

func TestLayersMatchAByteArray(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		scratch := func(int64) (*os.File, error) {
			f, err := os.CreateTemp(dir, "")
			t.Cleanup(func() { f.Close(); os.Remove(f.Name()) })
			return f, err
		}
		check := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		count := rapid.Int64Range(1, 48).Draw(t, "pages")
		model, im := make([]byte, count*Size), Image{Map: Map{Pages: count}}
		var sizes []int64
		for range rapid.IntRange(1, 4).Draw(t, "layers") {
			var changed []Range
			for page := range count {
				if fill := rapid.IntRange(-3, 3).Draw(t, "fill"); fill >= 0 {
					copy(model[page*Size:], bytes.Repeat([]byte{byte(fill * (int(page) + 1))}, Size))
					changed = AddRange(changed, Range{page, 1})
				}
			}
			var stream bytes.Buffer
			check(Send(&stream, bytes.NewReader(model), changed))
			f, err := scratch(0)
			check(err)
			b := NewBuilder(im.Map, len(im.Layers), f)
			b.Bridge = rapid.Int64Range(0, 3).Draw(t, "bridge")
			check(Receive(&stream, b.Put))
			sizes = append(sizes, b.written*Size)
			im.Map, err = DecodeMap(b.Finish().Encode(), sizes)
			check(err)
			im.Layers = append(im.Layers, f)
		}

		limit := rapid.IntRange(1, 8).Draw(t, "limit")
		merged, err := im.Merge(limit, rapid.Int64Range(-1, 8).Draw(t, "short"), scratch)
		check(err)
		flat, err := im.Flatten(scratch)
		check(err)
		if len(merged.Extents) > limit || len(flat.Extents) != 1 {
			t.Fatalf("merged into %d extents with a limit of %d, flattened into %d", len(merged.Extents), limit, len(flat.Extents))
		}
		from := rapid.IntRange(0, len(model)).Draw(t, "from")
		to := rapid.IntRange(from, len(model)).Draw(t, "to")
		for name, view := range map[string]Image{"layered": im, "merged": merged, "flat": flat} {
			got := bytes.Repeat([]byte{0xee}, to-from)
			_, err := view.ReadAt(got, int64(from))
			if err != nil || !bytes.Equal(got, model[from:to]) {
				t.Fatalf("the %s image differs from the model: %v", name, err)
			}
		}
	})
}

func TestStoredMapFormat(t *testing.T) {
	stored := "FKDM\x01\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00" +
		"\x02\x00\x00\x00\x03\x00\x00\x00\x01\x00\x00\x00\x04\x00\x00\x00"
	want := Map{9, []Extent{{Start: 2, Count: 3, Layer: 1, Offset: 4}}}
	got, err := DecodeMap([]byte(stored), []int64{0, 7 * Size})
	if err != nil || !reflect.DeepEqual(got, want) || string(want.Encode()) != stored {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestBadMapsAreRefused(t *testing.T) {
	for name, extents := range map[string][]Extent{
		"overlap":        {{0, 2, 0, 0}, {1, 1, 0, 0}},
		"past the image": {{7, 2, 0, 0}},
		"past the layer": {{0, 2, 0, 3}},
		"no such layer":  {{0, 1, 1, 0}},
		"empty":          {{0, 0, 0, 0}},
	} {
		if _, err := DecodeMap(Map{8, extents}.Encode(), []int64{4 * Size}); err == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func FuzzDecodeMap(f *testing.F) {
	f.Add(Map{8, []Extent{{1, 2, 0, 1}}}.Encode())
	f.Fuzz(func(t *testing.T, stored []byte) {
		if m, err := DecodeMap(stored, []int64{4 * Size}); err == nil && !bytes.Equal(m.Encode(), stored) {
			t.Errorf("%q came back as %q", stored, m.Encode())
		}
	})
}
