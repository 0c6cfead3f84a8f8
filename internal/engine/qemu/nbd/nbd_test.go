package nbd

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/forkd-go/forkd/internal/engine/enginetest"
)

const diskSize = 8192

func option(number uint32, data string) []byte {
	return append(be.AppendUint32(be.AppendUint32([]byte("IHAVEOPT"), number), uint32(len(data))), data...)
}

func request(command uint16, off uint64, length uint32, payload string) []byte {
	b := append(be.AppendUint16([]byte{0x25, 0x60, 0x95, 0x13, 0, 0}, command), "a cookie"...)
	return append(be.AppendUint32(be.AppendUint64(b, off), length), payload...)
}

func reply(errno byte, payload string) string {
	return "\x67\x44\x66\x98\x00\x00\x00" + string(errno) + "a cookie" + payload
}

var (
	clientFlags = []byte{0, 0, 0, 1}
	opening     = slices.Concat(clientFlags, option(7, "\x00\x00\x00\x00\x00\x00"))
)

func converse(disk *enginetest.Disk, input ...[]byte) (string, error) {
	var out strings.Builder
	err := Serve(struct {
		io.Reader
		io.Writer
	}{iotest.HalfReader(bytes.NewReader(slices.Concat(input...))), &out}, disk)
	return out.String(), err
}

func newDisk() *enginetest.Disk { return &enginetest.Disk{Data: enginetest.Pattern(diskSize)} }

func TestNegotiation(t *testing.T) {
	const magic = "0003e889045565a9"
	want := hex.EncodeToString([]byte("NBDMAGICIHAVEOPT")) + "0001" +
		magic + "00000008" + "80000001" + "00000000" + // no structured replies
		magic + "00000007" + "00000003" + "0000000c" + "0000" + "0000000000002000" + "0025" +
		magic + "00000007" + "00000003" + "0000000e" + "0003" + "00000001" + "00001000" + "00100000" +
		magic + "00000007" + "00000001" + "00000000"
	if got, err := converse(newDisk(), clientFlags, option(8, ""), opening[4:]); err != nil || hex.EncodeToString([]byte(got)) != want {
		t.Errorf("got %x, %v\nwant %s", got, err, want)
	}
}

var exchanges = []struct {
	name     string
	requests [][]byte
	broken   bool
	want     string
}{
	{"read", [][]byte{request(0, 1, 2, ""), request(0, 0, diskSize, "")}, false, reply(0, "\x02\x03") + reply(0, string(enginetest.Pattern(diskSize)))},
	{"write", [][]byte{request(1, 1, 2, "hi"), request(0, 0, 4, "")}, false, reply(0, "") + reply(0, "\x01hi\x04")},
	{"trim", [][]byte{request(4, 1, 2, ""), request(0, 0, 4, "")}, false, reply(0, "") + reply(0, "\x01\x00\x00\x04")},
	{"flush", [][]byte{request(3, 0, 0, "")}, false, reply(0, "")},
	{"disconnect", [][]byte{request(2, 0, 0, ""), request(0, 0, 1, "")}, false, ""},
	{"unknown", [][]byte{request(99, 0, 0, ""), request(0, 0, 1, "")}, false, reply(22, "") + reply(0, "\x01")},
	{"outside", [][]byte{
		request(0, diskSize, 1, ""), request(1, diskSize-1, 2, "hi"), request(0, math.MaxUint64, 2, ""),
		request(0, math.MaxInt64, 2, ""), request(4, 0, math.MaxUint32, ""),
	}, false, strings.Repeat(reply(22, ""), 5)},
	{"broken disk", [][]byte{request(0, 0, 1, ""), request(1, 0, 2, "hi"), request(4, 0, 1, ""), request(3, 0, 0, "")}, true, strings.Repeat(reply(5, ""), 4)},
}

func TestRequests(t *testing.T) {
	greeting, _ := converse(newDisk(), opening)
	for _, c := range exchanges {
		disk := newDisk()
		if c.broken {
			disk.Err = errors.New("broken")
		}
		if got, err := converse(disk, opening, slices.Concat(c.requests...)); err != nil || got != greeting+c.want {
			t.Errorf("%s: got %.80x, %v, want %.80x", c.name, strings.TrimPrefix(got, greeting), err, c.want)
		}
	}
}

func TestBrokenProtocol(t *testing.T) {
	for name, input := range map[string][][]byte{
		"option's magic":  {clientFlags, make([]byte, 16)},
		"long option":     {clientFlags, option(7, strings.Repeat("x", maxOption+1))},
		"export name":     {clientFlags, option(1, "")},
		"request's magic": {opening, make([]byte, 28)},
		"long read":       {opening, request(0, 0, maxPayload+1, "")},
		"long write":      {opening, request(1, 0, math.MaxUint32, "")},
		"half a write":    {opening, request(1, 0, 4, "hi")},
	} {
		disk := newDisk()
		if _, err := converse(disk, input...); err == nil || disk.Bytes > 0 {
			t.Errorf("%s: got %v, and %d bytes of the disk were touched", name, err, disk.Bytes)
		}
	}
}

func FuzzServe(f *testing.F) {
	for _, c := range exchanges {
		f.Add(slices.Concat(opening, slices.Concat(c.requests...)))
	}
	f.Add(slices.Concat(clientFlags, option(8, ""), option(10, "context"), opening[4:]))
	f.Fuzz(func(t *testing.T, input []byte) {
		disk := newDisk()
		out, _ := converse(disk, input)
		// The longest answer, to an option of 16 bytes, has 86.
		if len(out) > 18+6*len(input)+disk.Bytes {
			t.Errorf("%d bytes got an answer of %d, with %d from the disk", len(input), len(out), disk.Bytes)
		}
	})
}
