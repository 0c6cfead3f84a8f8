package disk

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/diskspace"
	"github.com/forkd-go/forkd/internal/pages"
)

const mib = 1 << 20

// A host is a filesystem whose free space the test sets.
type host struct{ available atomic.Int64 }

func newHost(t *testing.T, available int64) *host {
	h := new(host)
	h.available.Store(available)
	checkSpace = func(_ *os.File, need int64) error {
		if h.available.Load() < need {
			return unix.ENOSPC
		}
		return nil
	}
	t.Cleanup(func() { checkSpace = diskspace.Check })
	return h
}

// A writer is a disk that leaves 8 MiB free, and its guest.
type writer struct {
	*Disk
	held atomic.Bool
}

func newWriter(t *testing.T) *writer {
	private, err := os.Create(filepath.Join(t.TempDir(), "private"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { private.Close() })
	w := new(writer)
	if w.Disk, err = New(pages.Image{Map: pages.Map{Pages: 64 * mib / pages.Size}}, private, Options{Reserve: 8 * mib, OnHold: w.held.Store}); err != nil {
		t.Fatal(err)
	}
	return w
}

// write returns once the write has ended or is held.
func (w *writer) write(data []byte, off int64) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := w.WriteAt(data, off)
		done <- err
	}()
	synctest.Wait()
	return done
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	rand.Read(data)
	return data
}

func TestHeaviestWriterIsHeldFirstAndGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, heavy, light := newHost(t, 1<<40), newWriter(t), newWriter(t)
		if err := <-heavy.write(randomBytes(16*mib), 0); err != nil {
			t.Fatal(err)
		}
		h.available.Store(10 * mib)
		data := randomBytes(mib)
		waiting := heavy.write(data, 32*mib)
		if err := <-light.write(data, 0); err != nil || light.held.Load() || !heavy.held.Load() {
			t.Fatalf("the light writer got %v and is held: %t; the heavy one is held: %t", err, light.held.Load(), heavy.held.Load())
		}
		time.Sleep(time.Hour)
		if len(waiting) > 0 {
			t.Fatalf("the write gave up: %v", <-waiting)
		}

		h.available.Store(20 * mib)
		got := make([]byte, len(data))
		errWrite := <-waiting
		if _, err := heavy.ReadAt(got, 32*mib); err != nil || errWrite != nil || !bytes.Equal(got, data) || heavy.held.Load() {
			t.Errorf("once there was space: the write got %v and the read %v; it is held: %t", errWrite, err, heavy.held.Load())
		}
	})
}

func TestRecoveredDiskMayUseItsMargin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, w := newHost(t, 1<<40), newWriter(t)
		if err := <-w.write(randomBytes(16*mib), 0); err != nil {
			t.Fatal(err)
		}
		h.available.Store(10 * mib)
		options := w.options
		options.Durable = true
		var err error
		if w.Disk, err = New(w.base, w.private, options); err != nil {
			t.Fatal(err)
		}
		defer w.Close()
		if done := w.write(randomBytes(mib), 32*mib); w.held.Load() || <-done != nil {
			t.Error("it can't write")
		}
	})
}

func TestNoWriterTakesTheReserve(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newHost(t, 8*mib)
		w := newWriter(t)
		waiting := w.write(make([]byte, 512), 0)
		if !w.held.Load() {
			t.Error("it isn't held")
		}
		w.Close()
		if err := <-waiting; !errors.Is(err, errClosed) {
			t.Errorf("after Close: got %v", err)
		}
	})
}

func TestViewIsWholeOrFailsWhileTheHostIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, w, fixed := newHost(t, 1<<40), newWriter(t), randomBytes(pages.Size)
		if err := <-w.write(fixed, 0); err != nil {
			t.Fatal(err)
		}
		view := w.Fix("", "")
		h.available.Store(0)
		waiting := w.write(randomBytes(pages.Size), 0)
		var stream bytes.Buffer
		if err := errors.Join(view.Send(&stream), view.Close()); err != nil || !bytes.Contains(stream.Bytes(), fixed) {
			t.Errorf("a view that was sent during a hold lacks its page: %v", err)
		}
		h.available.Store(1 << 40)
		if err := <-waiting; err != nil {
			t.Fatal(err)
		}

		// There is space for the guest's write, and none to set the old page aside.
		view, calls := w.Fix("", ""), 0
		checkSpace = func(*os.File, int64) error {
			if calls++; calls > 1 {
				return unix.ENOSPC
			}
			return nil
		}
		if errWrite, err := <-w.write(fixed, 0), view.Send(io.Discard); errWrite != nil || !diskspace.IsFull(err) {
			t.Errorf("the write got %v, and the view %v", errWrite, err)
		}
	})
}
