package mounts

import (
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/volume"
)

// A guest is a mount that the real host serves. The test makes the kernel's calls.
type guest struct {
	*mount
	t           *testing.T
	table       Table
	config      volume.Config
	host        *volume.Server
	disconnect  func()
	node        uint64 // of "file"
	cacheDrops  atomic.Int32
	nameDropped atomic.Bool
}

func (g *guest) InodeNotify(uint64, int64, int64) fuse.Status {
	g.cacheDrops.Add(1)
	return fuse.OK
}

func (g *guest) EntryNotify(uint64, string) fuse.Status {
	g.nameDropped.Store(true)
	return fuse.OK
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// twoGuests shares a directory that holds one empty file, and returns its path.
func twoGuests(t *testing.T) (a, b *guest, path string) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	check(t, err)
	check(t, os.WriteFile(dir+"/file", nil, 0o644))
	start := func() *guest {
		g := &guest{t: t, mount: newMount(proto.Volume{Path: "/v"}, newLink())}
		g.server, g.table.link, g.table.mounts = g, g.link, []*mount{g.mount}
		g.config = volume.Config{Volumes: []api.Volume{{HostPath: dir, GuestPath: "/v"}}, Journal: t.TempDir() + "/journal"}
		g.connect(false)
		var entry fuse.EntryOut
		g.expect("lookup", g.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, "file", &entry), fuse.OK)
		g.node = entry.NodeId
		return g
	}
	return start(), start(), dir + "/file"
}

// connect starts a new daemon if adopted is set, and otherwise a new machine.
func (g *guest) connect(adopted bool) {
	host, port := net.Pipe()
	hangUp := make(chan struct{})
	go proto.Serve(stubborn{port, hangUp}, map[proto.Op]proto.Handler{proto.OpVolumes: proto.Handle(g.table.Serve)}) //nolint:errcheck // ends with the pipe
	client := proto.Connect(host)
	g.config.Adopted = adopted
	server, err := volume.Serve(g.t.Context(), client, g.config)
	check(g.t, err)
	g.host = server
	g.disconnect = sync.OnceFunc(func() { client.Close(); server.Wait() })
	g.t.Cleanup(func() { close(hangUp) })
	g.t.Cleanup(g.disconnect)
}

func (g *guest) expect(what string, got, want fuse.Status) {
	g.t.Helper()
	if got != want {
		g.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (g *guest) header() fuse.InHeader { return fuse.InHeader{NodeId: g.node} }

func (g *guest) open(flags uint32) uint64 {
	var out fuse.OpenOut
	g.expect("open", g.Open(nil, &fuse.OpenIn{InHeader: g.header(), Flags: flags}, &out), fuse.OK)
	return out.Fh
}

func (g *guest) write(handle uint64) fuse.Status {
	_, status := g.Write(nil, &fuse.WriteIn{InHeader: g.header(), Fh: handle, Size: 1}, []byte("x"))
	return status
}

func (g *guest) fcntl(handle, owner uint64, kind uint32, start, end uint64) *fuse.LkIn {
	return &fuse.LkIn{InHeader: g.header(), Fh: handle, Owner: owner, Lk: fuse.FileLock{Typ: kind, Start: start, End: end, Pid: uint32(owner)}}
}

func (g *guest) flock(handle uint64, kind uint32) *fuse.LkIn {
	in := g.fcntl(handle, 1, kind, 0, proto.LockEnd) // the kernel reuses its owner IDs
	in.LkFlags = fuse.LK_FLOCK
	return in
}

func TestPOSIXLocksBelongToTheProcess(t *testing.T) {
	a, b, _ := twoGuests(t)
	reading, writing, other := a.open(unix.O_RDONLY), a.open(unix.O_RDWR), b.open(unix.O_RDWR)
	drops := a.cacheDrops.Load()
	a.expect("read lock", a.SetLk(nil, a.fcntl(reading, 7, unix.F_RDLCK, 0, 9)), fuse.OK)
	if a.cacheDrops.Load() == drops {
		t.Error("a new lock kept the cache")
	}
	a.expect("upgrade through another file", a.SetLk(nil, a.fcntl(writing, 7, unix.F_WRLCK, 0, 9)), fuse.OK)
	a.expect("another process", a.SetLk(nil, a.fcntl(writing, 8, unix.F_RDLCK, 9, 9)), fuse.EAGAIN)
	b.expect("the same number in another guest", b.SetLk(nil, b.fcntl(other, 7, unix.F_RDLCK, 9, 9)), fuse.EAGAIN)
	for g, pid := range map[*guest]uint32{a: 7, b: 0} {
		var out fuse.LkOut
		g.expect("query", g.GetLk(nil, g.fcntl(g.open(unix.O_RDONLY), 8, unix.F_RDLCK, 5, 20), &out), fuse.OK)
		if want := (fuse.FileLock{Typ: unix.F_WRLCK, End: 9, Pid: pid}); out.Lk != want {
			t.Errorf("found %+v, want %+v", out.Lk, want)
		}
	}
	drops = a.cacheDrops.Load()
	a.expect("unlock a part", a.SetLk(nil, a.fcntl(writing, 7, unix.F_UNLCK, 5, 9)), fuse.OK)
	if a.cacheDrops.Load() == drops {
		t.Error("an unlock wrote no dirty pages")
	}
	b.expect("that part", b.SetLk(nil, b.fcntl(other, 7, unix.F_WRLCK, 5, 9)), fuse.OK)
	a.Flush(nil, &fuse.FlushIn{InHeader: a.header(), Fh: writing, LockOwner: 8})
	b.expect("after another's close", b.SetLk(nil, b.fcntl(other, 7, unix.F_WRLCK, 0, 4)), fuse.EAGAIN)
	a.Flush(nil, &fuse.FlushIn{InHeader: a.header(), Fh: a.open(unix.O_RDONLY), LockOwner: 7})
	b.expect("after the owner's close", b.SetLk(nil, b.fcntl(other, 7, unix.F_WRLCK, 0, 4)), fuse.OK)
}

func TestWaitEndsAtAnInterruptOrARelease(t *testing.T) {
	a, b, path := twoGuests(t)
	held, wanted := a.open(unix.O_RDONLY), b.open(unix.O_RDONLY)
	a.expect("lock", a.SetLk(nil, a.flock(held, unix.F_WRLCK)), fuse.OK)
	interrupted := make(chan struct{})
	close(interrupted)
	b.expect("an interrupted wait", b.SetLkw(interrupted, b.flock(wanted, unix.F_WRLCK)), fuse.EINTR)

	check(t, os.Remove(path))
	var holder sync.WaitGroup
	holder.Go(func() { a.Release(nil, &fuse.ReleaseIn{InHeader: a.header(), Fh: held}) })
	b.expect("a wait", b.SetLkw(nil, b.flock(wanted, unix.F_WRLCK)), fuse.OK)
	holder.Wait()
	if !b.nameDropped.Load() {
		t.Error("the kernel still has the name of the removed lock file")
	}
}

func TestFailedConversionIsNotReclaimed(t *testing.T) {
	a, b, _ := twoGuests(t)
	first, second := a.open(unix.O_RDWR), b.open(unix.O_RDWR)
	a.expect("share", a.SetLk(nil, a.flock(first, unix.F_RDLCK)), fuse.OK)
	b.expect("share", b.SetLk(nil, b.flock(second, unix.F_RDLCK)), fuse.OK)
	a.expect("convert", a.SetLk(nil, a.flock(first, unix.F_WRLCK)), fuse.EAGAIN)
	a.disconnect()
	a.connect(true)
	b.expect("convert", b.SetLk(nil, b.flock(second, unix.F_WRLCK)), fuse.OK)
}

func TestLocksOnANewHost(t *testing.T) {
	nothing := func(*guest) {}
	take := func(b *guest) {
		b.expect("take", b.SetLk(nil, b.fcntl(b.open(unix.O_RDWR), 1, unix.F_WRLCK, 20, 20)), fuse.OK)
	}
	change := func(b *guest) { b.expect("change", b.write(b.open(unix.O_RDWR)), fuse.OK) }
	for name, c := range map[string]struct {
		adopted   bool
		meanwhile func(*guest)
		want      fuse.Status
	}{
		"restart":                {true, nothing, fuse.OK},
		"restart, lock taken":    {true, take, fuse.EIO},
		"snapshot":               {false, nothing, fuse.OK},
		"snapshot, lock taken":   {false, take, fuse.EIO},
		"snapshot, file changed": {false, change, fuse.EIO},
	} {
		t.Run(name, func(t *testing.T) {
			a, b, path := twoGuests(t)
			file := a.open(unix.O_RDWR)
			for _, at := range []uint64{10, 20} {
				a.expect("lock", a.SetLk(nil, a.fcntl(file, 1, unix.F_WRLCK, at, at)), fuse.OK)
			}
			a.noteVersions()
			a.disconnect()
			c.meanwhile(b)
			before, err := os.ReadFile(path)
			check(t, err)
			var writers sync.WaitGroup
			if c.adopted { // these fill every slot, and must not overtake the locks
				for range 2 * proto.VolumeSlots {
					writers.Go(func() { a.expect("a waiting write", a.write(file), c.want) })
				}
				for len(a.link.free) > 0 {
					time.Sleep(time.Millisecond)
				}
			}
			a.connect(c.adopted)
			writers.Wait()

			a.expect("write", a.write(file), c.want)
			_, status := a.Read(nil, &fuse.ReadIn{InHeader: a.header(), Fh: file, Size: 1}, nil)
			a.expect("read", status, c.want)
			a.expect("lock more", a.SetLk(nil, a.fcntl(file, 1, unix.F_WRLCK, 30, 30)), c.want)
			status = b.SetLk(nil, b.fcntl(b.open(unix.O_RDWR), 2, unix.F_WRLCK, 10, 10))
			if c.want.Ok() {
				b.expect("a reclaimed range", status, fuse.EAGAIN)
				return
			}
			b.expect("a lost range", status, fuse.OK)
			if after, _ := os.ReadFile(path); string(after) != string(before) {
				t.Errorf("%q was written without the lock", after)
			}
			a.expect("unlock", a.SetLk(nil, a.fcntl(file, 1, unix.F_UNLCK, 0, proto.LockEnd)), fuse.OK)
			a.expect("write after a new open", a.write(a.open(unix.O_RDWR)), fuse.OK)
		})
	}
}

func TestFlushThatTimesOutKeepsNoOldVersion(t *testing.T) {
	serving.Add(1)
	defer serving.Add(-1)
	a, _, _ := twoGuests(t)
	file := a.open(unix.O_RDWR)
	a.expect("lock", a.SetLk(nil, a.flock(file, unix.F_WRLCK)), fuse.OK)
	check(t, a.table.Flush(time.Minute))
	a.expect("write", a.write(file), fuse.OK)
	a.disconnect()
	if a.table.Flush(time.Millisecond) == nil {
		t.Error("a flush succeeded with no host")
	}
	a.connect(false)
	a.expect("write after the resume", a.write(file), fuse.OK)
}

func (g *guest) release(handle uint64) {
	g.Release(nil, &fuse.ReleaseIn{InHeader: g.header(), Fh: handle})
}

func TestLateReleaseLeavesANewerFilesLocks(t *testing.T) {
	a, b, _ := twoGuests(t)
	closed, newer, other := a.open(unix.O_RDWR), a.open(unix.O_RDWR), b.open(unix.O_RDWR)
	for i, file := range []uint64{closed, newer} {
		start := uint64(5 * i)
		a.expect("flock", a.SetLk(nil, a.flock(file, unix.F_RDLCK)), fuse.OK)
		a.expect("OFD lock", a.SetLk(nil, a.fcntl(file, 1, unix.F_WRLCK, start, start+9)), fuse.OK)
	}
	a.release(closed)
	b.expect("the newer flock", b.SetLk(nil, b.flock(other, unix.F_WRLCK)), fuse.EAGAIN)
	b.expect("the newer range", b.SetLk(nil, b.fcntl(other, 1, unix.F_WRLCK, 5, 5)), fuse.EAGAIN)
	b.expect("the closed file's range", b.SetLk(nil, b.fcntl(other, 1, unix.F_WRLCK, 0, 4)), fuse.OK)
	a.release(newer)
	b.expect("every range", b.SetLk(nil, b.fcntl(other, 1, unix.F_WRLCK, 0, 14)), fuse.OK)
}

func TestLockAfterACloseWaitsForItsRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _, _ := twoGuests(t)
		first, second, third := a.open(unix.O_RDWR), a.open(unix.O_RDWR), a.open(unix.O_RDWR)
		a.expect("lock", a.SetLk(nil, a.flock(first, unix.F_WRLCK)), fuse.OK)
		a.Flush(nil, &fuse.FlushIn{InHeader: a.header(), Fh: first})
		time.AfterFunc(releaseWait*9/10, func() { a.release(first) })
		a.expect("after the last close", a.SetLk(nil, a.flock(second, unix.F_WRLCK)), fuse.OK)

		a.Flush(nil, &fuse.FlushIn{InHeader: a.header(), Fh: second})
		for _, want := range []time.Duration{releaseWait, 0} {
			start := time.Now()
			a.expect("after a duplicate's close", a.SetLk(nil, a.flock(third, unix.F_WRLCK)), fuse.EAGAIN)
			if got := time.Since(start); got != want {
				t.Errorf("waited %v, want %v", got, want)
			}
		}
	})
}

func TestRollbackTakesALockOnlyWhenTheOldMachineEnds(t *testing.T) {
	for _, succeeds := range []bool{true, false} {
		old, next, path := twoGuests(t)
		oldFile, nextFile := old.open(unix.O_RDWR), next.open(unix.O_RDWR)
		next.expect("lock before the snapshot", next.SetLk(nil, next.flock(nextFile, unix.F_WRLCK)), fuse.OK)
		next.disconnect()
		old.expect("lock", old.SetLk(nil, old.flock(oldFile, unix.F_WRLCK)), fuse.OK)
		next.config.Replaces = old.host
		next.connect(false)
		if succeeds {
			old.disconnect()
			next.expect("the new machine's write", next.write(nextFile), fuse.OK)
		} else {
			next.disconnect()
			old.expect("the old machine's write", old.write(oldFile), fuse.OK)
		}
		onHost, err := os.Open(path)
		check(t, err)
		if unix.Flock(int(onHost.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil {
			t.Errorf("the lock is free (the rollback succeeds: %v)", succeeds)
		}
		onHost.Close()
	}
}
