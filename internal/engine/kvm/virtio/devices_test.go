package virtio

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/engine/enginetest"
)

func request(kind uint32, sector uint64, payload ...byte) []byte {
	return append(le.AppendUint64(le.AppendUint64(nil, uint64(kind)), sector), payload...)
}

func discard(sector uint64, count, flags uint32) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(request(11, 0), sector), count), flags)
}

func (d *driver) addRead(sector uint64) { d.add(0, d.data(request(0, sector)), d.room(512, 1)) }

func TestBlock(t *testing.T) {
	const sectors, ioError, unsupported = 2048, 1, 2
	const large = 300 << 10 // more than the device moves at once
	original, payload := enginetest.Pattern(sectors*512), enginetest.Pattern(large + 7)[7:]
	for _, c := range []struct {
		name    string
		request []byte
		room    int
		broken  bool
		status  byte
		reply   []byte
		at      int // where the disk changes, and to what
		change  []byte
	}{
		{name: "read", request: request(0, 3), room: 1024, reply: original[3*512:][:1024]},
		{name: "large read", request: request(0, 1), room: large, reply: original[512:][:large]},
		{name: "read the last sector", request: request(0, sectors-1), room: 512, reply: original[len(original)-512:]},
		{name: "write", request: request(1, 5, payload[:1024]...), at: 5 * 512, change: payload[:1024]},
		{name: "large write", request: request(1, 1, payload...), at: 512, change: payload},
		{name: "discard", request: discard(8, 16, 0), at: 4096, change: make([]byte, 8192)},
		{name: "flush", request: request(4, 0)},
		{name: "flush a broken disk", request: request(4, 0), broken: true, status: ioError},
		{name: "id", request: request(8, 0), room: 20, reply: append([]byte("forkd"), make([]byte, 15)...)},
		{name: "id in a small buffer", request: request(8, 0), room: 3, reply: []byte("for")},
		{name: "read past the end", request: request(0, sectors-1), room: 1024, status: ioError},
		{name: "read part of a sector", request: request(0, 0), room: 511, status: ioError},
		{name: "write past the end", request: request(1, sectors-1, payload[:1024]...), status: ioError},
		{name: "write where the offset wraps", request: request(1, 1<<55, payload[:512]...), status: ioError},
		{name: "write where the end wraps", request: request(1, math.MaxUint64, payload[:1024]...), status: ioError},
		{name: "discard past the end", request: discard(sectors-8, 9, 0), status: ioError},
		{name: "discard cut short", request: discard(0, 8, 0)[:28], status: ioError},
		{name: "discard two ranges", request: append(discard(0, 8, 0), discard(8, 8, 0)[16:]...), status: ioError},
		{name: "discard with unmap", request: discard(0, 8, 1), status: unsupported},
		{name: "unknown", request: request(99, 0), status: unsupported},
		{name: "read a broken disk", request: request(0, 0), room: 512, broken: true, status: ioError},
		{name: "write a broken disk", request: request(1, 0, payload[:512]...), broken: true, status: ioError},
		{name: "discard on a broken disk", request: discard(0, 8, 0), broken: true, status: ioError},
	} {
		t.Run(c.name, func(t *testing.T) {
			want := slices.Clone(original)
			copy(want[c.at:], c.change)
			for _, cut := range []struct {
				refused uint64
				in, out []int
			}{
				{0, []int{16}, []int{c.room, 1}},
				{0, nil, []int{c.room + 1}},
				{1<<28 | 1<<29, []int{1, 0, 14, 2, 513}, []int{c.room / 3, 0, c.room - c.room/3 + 1, 0}},
			} {
				d := start(t, idBlock, cut.refused)
				if c.broken {
					d.disk.Err = errors.New("broken")
				}
				room := d.room(cut.out...)
				for _, buf := range room {
					copy(d.bytes(buf), bytes.Repeat([]byte{0xff}, int(buf.Len)))
				}
				d.add(0, d.data(c.request, cut.in...), room)
				written, got := len(d.wantUsed(0, 1)[0]), d.contents(room)
				if got[c.room] != c.status || written != len(c.reply)+1 || !bytes.HasPrefix(got, c.reply) {
					t.Errorf("cut %v: status %d and %d bytes, want %d and %d; or they differ", cut, got[c.room], written, c.status, len(c.reply)+1)
				}
				if !bytes.Equal(d.disk.Data, want) {
					t.Errorf("cut %v: the disk is wrong", cut)
				}
			}
		})
	}
}

func TestBlockRefusesMoreThanItAdvertised(t *testing.T) {
	d := start(t, idBlock, 0)
	d.disk.Data = make([]byte, 16<<20)
	segment, status := d.room(64<<10), d.room(1)
	for segments, want := range map[int]byte{126: 0, 127: 1} {
		d.add(0, d.data(request(0, 0)), slices.Repeat(segment, segments), status)
		if d.wantUsed(0, 1); d.contents(status)[0] != want {
			t.Errorf("%d full segments got status %d, want %d", segments, d.contents(status)[0], want)
		}
	}
}

func (d *driver) addFrame(frame []byte, sizes ...int) {
	d.add(1, d.data(append(make([]byte, 12), frame...), sizes...))
}

func received(flags byte, chains uint16, frame []byte) []byte {
	return append(le.AppendUint16([]byte{flags, 9: 0}, chains), frame...)
}

func TestNetTransmit(t *testing.T) {
	d := start(t, idNet, 0)
	small, largest := enginetest.Pattern(60), enginetest.Pattern(65520+18)
	d.addFrame(small, 12)
	d.addFrame(nil)
	d.add(1, d.data(make([]byte, 5)))
	d.addFrame(append(largest, 0))
	d.addFrame(largest, 5, 0, 8, 4096)
	if got := d.hostReceive(); !slices.EqualFunc(got, [][]byte{small, largest}, bytes.Equal) {
		t.Errorf("the host got %d frames, want just the two that are whole and fit", len(got))
	}
	d.wantUsed(1, 5)

	unix.Close(d.host)
	d.host = -1
	d.addFrame(small)
	if d.wantUsed(1, 1); d.stopped() {
		t.Error("a frame with nowhere to go stopped the device")
	}
}

func TestNetTransmitWaitsForTheSocket(t *testing.T) {
	d := start(t, idNet, 0)
	var want [][]byte
	for i := range 100 {
		want = append(want, bytes.Repeat([]byte{byte(i)}, 9000))
		d.addFrame(want[i])
	}
	early := len(d.used(1))
	if early == len(want) || !d.wait.Write {
		t.Fatalf("%d frames went into a full socket, and the device waits for %+v", early, d.wait)
	}
	d.hostSend([]byte("the other way"))
	d.add(0, d.room(100))
	d.wantUsed(0, 1)
	d.fork()
	if got := d.hostReceive(); !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("the host got %d frames, want all %d in order", len(got), len(want))
	}
	d.wantUsed(1, len(want)-early)
}

func TestNetReceive(t *testing.T) {
	const guestChecksum, mergeable, valid = 1 << 1, 1 << 15, 2
	for _, c := range []struct {
		refused     uint64
		size        int
		flags       byte
		wantBuffers int
	}{
		{0, 60, valid, 1}, {0, 1500 - 12, valid, 1}, {0, 1500 - 11, valid, 2}, {0, 65520 + 14, valid, 44},
		{guestChecksum, 60, 0, 1}, {mergeable, 1500 - 12, valid, 1}, {mergeable, 1500 - 11, valid, 0},
	} {
		t.Run(fmt.Sprintf("%d bytes without %#x", c.size, c.refused), func(t *testing.T) {
			d, frame := start(t, idNet, c.refused), enginetest.Pattern(c.size)
			for range 50 {
				d.add(0, d.room(7, 1493))
			}
			d.hostSend(frame)
			if got := d.wantUsed(0, c.wantBuffers); len(got) > 0 && !bytes.Equal(slices.Concat(got...), received(c.flags, uint16(len(got)), frame)) {
				t.Errorf("the frame or its header %x is wrong", got[0][:12])
			}
			d.hostSend(frame[:20])
			if got, want := d.wantUsed(0, 1)[0], received(c.flags, 1, frame[:20]); !bytes.Equal(got, want) {
				t.Errorf("the next frame is %x, want %x", got, want)
			}
		})
	}
}

func TestNetReceiveWaitsForBuffers(t *testing.T) {
	d, frame := start(t, idNet, 0), enginetest.Pattern(250)
	d.hostSend(frame)
	d.hostSend(frame[:50])
	for range 3 {
		if d.wantUsed(0, 0); d.wait.Read {
			t.Fatal("a device with no room watches its socket")
		}
		d.add(0, d.room(100))
	}
	if got := slices.Concat(d.wantUsed(0, 3)...); !bytes.Equal(got, received(2, 3, frame)) {
		t.Errorf("got %x", got)
	}
	d.add(0, d.room(100))
	d.wantUsed(0, 1)

	d.hostSend(frame)
	d.add(0, d.room(11))
	if d.settle(); !d.stopped() {
		t.Error("a buffer that can't hold a header was accepted")
	}
}

func control(port uint32, event, value uint16) []byte {
	return le.AppendUint16(le.AppendUint16(le.AppendUint32(nil, port), event), value)
}

// openPort goes through the handshake of section 5.3.6.2.
func (d *driver) openPort() *driver {
	d.t.Helper()
	for _, step := range []struct {
		send []byte
		want [][]byte
	}{
		{control(math.MaxUint32, 0, 1), [][]byte{control(1, 1, 1)}},
		{control(1, 3, 1), [][]byte{append(control(1, 7, 1), "forkd"...), control(1, 6, 1)}},
		{control(1, 6, 1), nil},
	} {
		d.add(3, d.data(step.send, 3))
		d.wantUsed(3, 1)
		for range step.want {
			d.add(2, d.room(32))
		}
		// What is owed must outlast both a lack of buffers and a fork.
		d.fork()
		if got := d.used(2); !slices.EqualFunc(got, step.want, bytes.Equal) {
			d.t.Fatalf("the answer to %x is %x, want %x", step.send, got, step.want)
		}
	}
	return d
}

func TestConsoleHoldsInputForAnOpenPort(t *testing.T) {
	d := start(t, idConsole, 0)
	d.add(4, d.room(16))
	d.hostSend([]byte("early"))
	d.add(3, d.data(control(0, 6, 1))) // another port
	d.wantUsed(3, 1)
	d.wantUsed(4, 0)
	if got := d.openPort().wantUsed(4, 1)[0]; string(got) != "early" {
		t.Errorf("got %q", got)
	}
	d.add(3, d.data(control(1, 6, 0)))
	d.add(4, d.room(16))
	d.hostSend([]byte("late"))
	d.wantUsed(4, 0)
}

func TestConsoleReceive(t *testing.T) {
	d, want := start(t, idConsole, 0).openPort(), enginetest.Pattern(30_050)
	d.hostSend(want)
	var got []byte
	for _, buffers := range []int{1, 100, 128, 72} {
		if d.wantUsed(4, 0); d.wait.Read {
			t.Fatal("a device with no room watches its socket")
		}
		for range buffers {
			d.add(4, d.room(100))
		}
		if buffers == 128 {
			d.step()
			d.step()
			d.fork()
		}
		got = append(got, slices.Concat(d.wantUsed(4, buffers)...)...)
	}
	if !bytes.Equal(got, want) {
		t.Errorf("got %d bytes that are not the %d sent", len(got), len(want))
	}
}

func TestConsoleTransmitThroughAFullSocket(t *testing.T) {
	d, want := start(t, idConsole, 0).openPort(), enginetest.Pattern(1<<20)
	d.add(5, d.data(want[:700_001], 1, 0, 300_000))
	d.add(5, d.data(nil))
	d.add(5, d.data(want[700_001:]))
	if d.wantUsed(5, 0); !d.wait.Write {
		t.Fatalf("with a full socket the device waits for %+v", d.wait)
	}
	d.add(4, d.room(16))
	d.hostSend([]byte("the other way"))
	d.wantUsed(4, 1)
	if got := slices.Concat(d.hostReceive()...); !bytes.Equal(got, want) {
		t.Errorf("got %d bytes that are not the %d sent", len(got), len(want))
	}
	d.wantUsed(5, 3)

	// A child's socket is new, so it gets the whole of a half-sent chain.
	d.add(5, d.data(want[:300_000]))
	d.settle()
	old, _ := unix.Read(d.host, make([]byte, len(want)))
	d.fork()
	if got := slices.Concat(d.hostReceive()...); old <= 0 || !bytes.Equal(got, want[:300_000]) {
		t.Errorf("the parent sent %d bytes, and the child %d that are not the chain", old, len(got))
	}
}

func TestConsoleFaults(t *testing.T) {
	hangUp := func(d *driver) { unix.Close(d.host); d.host = -1 }
	for name, cause := range map[string]func(*driver){
		"short control message":   func(d *driver) { d.add(3, d.data(make([]byte, 7))) },
		"readable receive buffer": func(d *driver) { d.add(4, d.data([]byte("x"))); d.hostSend([]byte("x")) },
		"hang-up while receiving": func(d *driver) { d.add(4, d.room(8)); hangUp(d) },
		"hang-up while sending":   func(d *driver) { d.add(5, d.data(make([]byte, 1<<20))); d.settle(); hangUp(d) },
	} {
		d := start(t, idConsole, 0).openPort()
		cause(d)
		if d.settle(); !d.stopped() {
			t.Errorf("%s: the device runs on", name)
		}
	}
}

func TestBalloon(t *testing.T) {
	d := start(t, idBalloon, 0)
	numbers := le.AppendUint32(le.AppendUint32(nil, 100), 511)
	d.add(0, d.data(append(numbers, 1, 2), 3))
	d.add(1, d.data(numbers))
	d.add(2, []desc{{Addr: 200 << 12, Len: 8 << 12, Flags: 2}, {Addr: 300 << 12, Len: 100, Flags: 2}})
	for queue := range 3 {
		d.wantUsed(queue, 1)
	}
	want := [][]byte{d.ram[100<<12 : 101<<12], d.ram[511<<12:], d.ram[200<<12 : 208<<12]}
	if !slices.EqualFunc(d.released, want, func(a, b []byte) bool { return &a[0] == &b[0] && len(a) == len(b) }) {
		t.Errorf("the %d released parts are not the two pages and the whole block", len(d.released))
	}
	d.add(0, d.data(le.AppendUint32(nil, 512)))
	if d.settle(); !d.stopped() || len(d.released) != len(want) {
		t.Error("a page outside RAM was accepted")
	}
}
