package disk

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/forkd-go/forkd/internal/pages"
)

const sectorSize = 512

// onesImage returns an image whose every byte is 1.
func onesImage(t *testing.T, count int64) pages.Image {
	path := filepath.Join(t.TempDir(), "layer")
	if err := os.WriteFile(path, bytes.Repeat([]byte{1}, int(count)*pages.Size), 0o400); err != nil {
		t.Fatal(err)
	}
	layer, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { layer.Close() })
	return pages.Image{Map: pages.Map{Pages: count, Extents: []pages.Extent{{Count: count}}}, Layers: []*os.File{layer}}
}

var errPowerCut = errors.New("the power was cut")

// After a power cut, each sector of the private file is as it was at its last
// fdatasync or as it is now. Each sector of the disk must then be as it was at
// the last flush, or as some later write left it.
func TestDurableDiskOutlastsPowerCuts(t *testing.T) {
	const sectors = 6 * pages.Size / sectorSize
	base, path := onesImage(t, 6), filepath.Join(t.TempDir(), "private")
	t.Cleanup(func() { fdatasync = unix.Fdatasync })
	rapid.Check(t, func(t *rapid.T) {
		check := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		read := func() []byte {
			data, err := os.ReadFile(path)
			check(err)
			return data
		}
		private, err := os.Create(path)
		check(err)
		defer private.Close()
		var d *Disk
		var synced []byte
		var guestFlushes bool
		syncsLeft := -1 // before the power is cut; negative for no end
		fdatasync = func(int) error {
			if syncsLeft--; syncsLeft == -1 {
				return errPowerCut
			}
			synced = read()
			return nil
		}
		var allowed [sectors][]byte // the values that each sector may have, with its present one last
		boot := func() {
			d, err = New(base, private, Options{Durable: true})
			check(err)
			synced, guestFlushes, syncsLeft = read(), false, -1
		}
		settle := func() {
			for i, values := range allowed {
				allowed[i] = values[len(values)-1:]
			}
		}
		for i := range allowed {
			allowed[i] = []byte{1}
		}
		boot()
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				from := rapid.IntRange(0, sectors-1).Draw(t, "from")
				to, value := rapid.IntRange(from+1, sectors).Draw(t, "to"), rapid.Byte().Draw(t, "value")
				_, err := d.WriteAt(bytes.Repeat([]byte{value}, (to-from)*sectorSize), int64(from)*sectorSize)
				check(err)
				for i := from; i < to; i++ {
					allowed[i] = append(allowed[i], value)
					if !guestFlushes {
						allowed[i] = []byte{value}
					}
				}
			},
			"discard": func(t *rapid.T) {
				const perPage = pages.Size / sectorSize
				page := rapid.IntRange(0, 5).Draw(t, "page")
				check(d.Discard(int64(page)*pages.Size, pages.Size))
				for i := page * perPage; i < (page+1)*perPage; i++ {
					allowed[i] = append(allowed[i], 0)
				}
			},
			"flush": func(*rapid.T) {
				check(d.Flush())
				guestFlushes = true
				settle()
			},
			"cut the power": func(t *rapid.T) {
				if rapid.Bool().Draw(t, "during a flush") {
					syncsLeft = rapid.IntRange(0, 1).Draw(t, "syncs")
					if d.Flush() == nil {
						settle()
					}
				}
				left := read()
				for at := 0; at < len(left); at += sectorSize {
					if old := synced[at:][:sectorSize]; !bytes.Equal(old, left[at:][:sectorSize]) && rapid.Bool().Draw(t, "lost") {
						copy(left[at:], old)
					}
				}
				check(os.WriteFile(path, left, 0o600))
				boot()
				got := make([]byte, d.Size())
				_, err := d.ReadAt(got, 0)
				check(err)
				for i := range allowed {
					if value := got[i*sectorSize]; slices.Contains(allowed[i], value) {
						allowed[i] = []byte{value}
					} else {
						t.Fatalf("sector %d holds %d, want one of %v", i, value, allowed[i])
					}
				}
			},
		})
	})
}

// This is the first format, written out by hand. Every later release must read it.
func TestFirstFormat(t *testing.T) {
	const count = groupPages + 10
	private, err := os.Create(filepath.Join(t.TempDir(), "private"))
	if err != nil {
		t.Fatal(err)
	}
	defer private.Close()
	for off, data := range map[int64][]byte{
		0:                             {7}, // never flushed, so not in the page map
		9 * pages.Size:                {8},
		(groupPages + 1) * pages.Size: {9},
		count * pages.Size:            {0b100, 0b10}, // page 2 was discarded
		count*pages.Size + 512:        {0b10},
		(count + 5) * pages.Size:      {6}, // scratch
	} {
		if _, err := private.WriteAt(data, off); err != nil {
			t.Fatal(err)
		}
	}
	d, err := New(onesImage(t, count), private, Options{Durable: true})
	if err != nil {
		t.Fatal(err)
	}
	for page, want := range map[int64]byte{0: 1, 2: 0, 9: 8, groupPages: 1, groupPages + 1: 9} {
		var got [1]byte
		if _, err := d.ReadAt(got[:], page*pages.Size); err != nil || got[0] != want {
			t.Errorf("page %d: got %d and %v, want %d", page, got[0], err, want)
		}
	}
}

func TestFailedSyncIsNeverForgotten(t *testing.T) {
	private, err := os.Create(filepath.Join(t.TempDir(), "private"))
	if err != nil {
		t.Fatal(err)
	}
	defer private.Close()
	d, err := New(onesImage(t, 1), private, Options{Durable: true})
	if err != nil {
		t.Fatal(err)
	}
	fdatasync = func(int) error { return unix.ENOSPC }
	first := d.Flush()
	fdatasync = unix.Fdatasync
	if second := d.Flush(); first == nil || second == nil {
		t.Errorf("the flushes got %v and %v", first, second)
	}
}
