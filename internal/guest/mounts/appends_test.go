package mounts

import (
	"bytes"
	"io"
	"os"
	"runtime"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// blockedWriter returns a thread that has called write on a pipe that nobody reads.
func blockedWriter(t *testing.T, write func(fd int)) uint32 {
	var pipe [2]int
	check(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	thread := make(chan int)
	go func() {
		runtime.LockOSThread()
		defer unix.Close(pipe[1])
		thread <- unix.Gettid()
		write(pipe[1])
	}()
	reader, id := os.NewFile(uintptr(pipe[0]), "pipe"), <-thread
	t.Cleanup(func() { reader.Close() })
	_, err := io.ReadFull(reader, make([]byte, 1))
	check(t, err)
	return uint32(id)
}

func TestPiecesOfAnAppendAreJoined(t *testing.T) {
	long := make([]byte, 4<<20) // more than a pipe holds
	for name, write := range map[string]func(int){
		"write":  func(fd int) { _, _ = unix.Write(fd, long) },
		"writev": func(fd int) { _, _ = unix.Writev(fd, [][]byte{long[:1], long[1:]}) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b, path := twoGuests(t)
			thread, page := blockedWriter(t, write), uint64(os.Getpagesize())
			if got := writeLength(thread); got != uint64(len(long)) {
				t.Fatalf("the thread writes %d bytes, want %d", got, len(long))
			}
			const flags = unix.O_RDWR | unix.O_APPEND
			mine, siblings := a.open(flags), b.open(flags)
			add := func(g *guest, handle uint64, thread uint32, offset uint64, text string) {
				in := &fuse.WriteIn{InHeader: g.header(), Fh: handle, Offset: offset, Size: uint32(len(text)), Flags: flags}
				in.Pid = thread
				if n, status := g.Write(nil, in, []byte(text)); n != in.Size || !status.Ok() {
					t.Errorf("wrote %d of %d bytes: %v", n, in.Size, status)
				}
			}
			add(a, mine, thread, page-2, "he")
			add(b, siblings, 0, page-2, "b ") // this whole write ends with its page
			add(a, mine, thread, page, "ad ")
			full := string(bytes.Repeat([]byte("x"), 256<<10))
			add(a, mine, thread, page-1, "<")
			add(a, mine, thread, page, full)
			add(a, mine, thread, page-1, ">") // its rest never comes
			a.Release(nil, &fuse.ReleaseIn{InHeader: a.header(), Fh: mine})
			if got, _ := os.ReadFile(path); string(got) != "b head <"+full+">" {
				t.Errorf("the file has %d bytes, and starts with %.12q", len(got), got)
			}
		})
	}
}
