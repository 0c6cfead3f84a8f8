package virtio

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine/kvm/virtq"
)

// Guests in snapshots have read all of this, so none of it may change. A feature may
// be added, since a guest goes on with those that it took.
func TestWhatGuestsSee(t *testing.T) {
	for id, want := range map[uint32]string{
		idNet:     "0x13000802b [256 256] 02666b6400020000" + "0000f0ff",
		idBlock:   "0x130002606 [128] 0008000000000000" + "000001007e000000" + "0000000000000000" + "0300080000000000" + "0000000000002000" + "0100000008",
		idConsole: "0x130000002 [2 2 8 8 128 64] 0000000002",
		idBalloon: "0x130000024 [32 32 32] ",
	} {
		d := start(t, id, 0)
		if magic, version, got := d.get(0), d.get(4), d.get(8); magic != le.Uint32([]byte("virt")) || version != 2 || got != id {
			t.Errorf("device %d has magic %#x, version %d and id %d", id, magic, version, got)
		}
		var sizes []uint16
		for _, r := range d.rings {
			sizes = append(sizes, r.Size)
		}
		config := make([]byte, 64)
		for i := range config {
			d.Read(0x100+uint64(i), config[i:i+1])
		}
		if got := fmt.Sprintf("%#x %v %x", d.offeredFeatures(), sizes, bytes.TrimRight(config, "\x00")); got != want {
			t.Errorf("device %d:\n got %s\nwant %s", id, got, want)
		}
	}
}

func TestRefusedFeaturesKeepADeviceOff(t *testing.T) {
	for name, features := range map[string]uint64{"legacy": 0, "packed ring": 1<<32 | 1<<34} {
		d := start(t, idBlock, 0)
		if d.negotiate(features) {
			t.Errorf("%s was accepted", name)
		}
		d.enable(0, d.rings[0].Layout)
		d.set(0x70, 1|2|4)
		d.addRead(0)
		d.wantUsed(0, 0)
	}
}

func TestFaultStopsADeviceUntilReset(t *testing.T) {
	for name, misbehave := range map[string]func(*driver){
		"buffer outside RAM": func(d *driver) { d.add(0, []desc{{Addr: 1 << 40, Len: 16}}) },
		"head outside ring":  func(d *driver) { d.rings[0].Offer(128); d.set(0x50, 0) },
		"short header":       func(d *driver) { d.add(0, d.data(make([]byte, 15)), d.room(1)) },
		"no status":          func(d *driver) { d.add(0, d.data(make([]byte, 16))) },
		"queue too large":    func(d *driver) { d.set(0x30, 0); d.set(0x44, 0); d.enable(0, virtq.Layout{Size: 256}) },
		"queue outside RAM":  func(d *driver) { d.set(0x30, 0); d.set(0x44, 0); d.enable(0, virtq.Layout{Size: 4, Used: 1 << 33}) },
	} {
		t.Run(name, func(t *testing.T) {
			d := start(t, idBlock, 0)
			misbehave(d)
			d.settle()
			if !d.stopped() || d.get(0x60) != 2 || d.interrupts != 1 {
				t.Fatalf("status %#x, interrupt status %d, %d interrupts", d.get(0x70), d.get(0x60), d.interrupts)
			}
			d.fork()
			d.set(0x70, 1|2|8|4)
			d.addRead(0)
			d.set(0x50, 0)
			d.wantUsed(0, 0)
			if strings.Count(d.log.String(), "the block device has stopped") != 1 {
				t.Errorf("the log is %q, want one report", &d.log)
			}

			d.set(0x70, 0)
			if status, pending, ready := d.get(0x70), d.get(0x60), d.get(0x44); status|pending|ready != 0 {
				t.Errorf("a reset left status %d, interrupt status %d and ready %d", status, pending, ready)
			}
			d.initialize(0, 8)
			d.addRead(0)
			d.wantUsed(0, 1)
		})
	}
}

func TestInterrupts(t *testing.T) {
	d := start(t, idBlock, 0)
	d.rings[0].InterruptAfter(3)
	for i, want := range []int{0, 0, 1, 1} {
		d.addRead(0)
		if d.settle(); d.interrupts != want || d.get(0x60) != uint32(want) {
			t.Fatalf("after %d requests: %d interrupts and status %d, want %d", i+1, d.interrupts, d.get(0x60), want)
		}
	}
	if _, interrupting := d.fork(); !interrupting {
		t.Error("an unanswered interrupt was lost")
	}
	d.set(0x64, 1)
	if busy, interrupting := d.fork(); busy || interrupting {
		t.Errorf("an idle device is restored with busy %v and interrupting %v", busy, interrupting)
	}
}

func TestIndexesWrap(t *testing.T) {
	d := start(t, idBalloon, 0)
	chain := d.data(nil)
	for done := 0; done < 1<<16+100; done += 31 {
		before := d.interrupts
		for range 31 {
			d.add(queueDeflate, chain)
		}
		if done > 1<<16-100 {
			d.fork()
		}
		if d.wantUsed(queueDeflate, 31); d.interrupts != before+1 {
			t.Fatalf("%d interrupts at chain %d, want 1", d.interrupts-before, done)
		}
	}
}

// A turn that ends on the last chain has not yet asked for a notification.
func TestForkBetweenTurns(t *testing.T) {
	for _, requests := range []int{1, batch - 1, batch, batch + 1, 2 * batch} {
		for turns := range 3 {
			d := start(t, idBlock, 0)
			for range requests {
				d.addRead(0)
			}
			for range turns {
				d.step()
			}
			if d.disk.Bytes > turns*batch*512 {
				t.Errorf("%d turns served %d requests", turns, d.disk.Bytes/512)
			}
			d.fork()
			d.wantUsed(0, requests)
			d.addRead(0)
			if got := len(d.used(0)); got != 1 || d.disk.Bytes != (requests+1)*512 {
				t.Errorf("forked after %d turns at %d requests: the next got %d answers, and %d were served", turns, requests, got, d.disk.Bytes/512)
			}
		}
	}
}

func TestRAMOnBothSidesOfTheHole(t *testing.T) {
	ram, err := unix.Mmap(-1, 0, virtq.HoleStart+1<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(ram) }()
	d := attach(t, idBlock, ram, 4096)
	d.free = virtq.HoleEnd + 1024
	d.initialize(0, 8)
	d.fork()
	below, above := desc{Addr: virtq.HoleStart - 512, Len: 512, Flags: 2}, desc{Addr: virtq.HoleEnd, Len: 512, Flags: 2}
	d.add(0, d.data(request(0, 0)), []desc{below, above}, d.room(1))
	if d.wantUsed(0, 1); !bytes.Equal(ram[virtq.HoleStart-512:][:1024], d.disk.Data[:1024]) {
		t.Error("a read didn't land on both sides of the hole")
	}
	below.Len = 1024
	d.add(0, d.data(request(0, 0)), []desc{below}, d.room(1))
	if d.settle(); !d.stopped() {
		t.Error("a buffer that runs into the hole was accepted")
	}

	b := attach(t, idBalloon, ram, 0)
	b.initialize(0, 8)
	b.add(queueInflate, b.data(le.AppendUint32(nil, virtq.HoleEnd>>12)))
	b.add(queueReport, slices.Repeat([]desc{{Addr: 1 << 30, Len: 1 << 30, Flags: 2}}, 200))
	b.settle()
	if len(b.released) != 2 || &b.released[0][0] != &ram[virtq.HoleStart] || len(b.released[1]) != 128<<20 {
		t.Errorf("released %d parts, want the first high page and 128 MiB of the report", len(b.released))
	}
}
