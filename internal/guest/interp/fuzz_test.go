package interp

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// The code that the interpreter runs can write to its channel.
func FuzzChannel(f *testing.F) {
	f.Add([]byte("R\x01\x00\x00\x002Z\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, said []byte) {
		var again []byte
		for p := (&python{replies: bufio.NewReader(bytes.NewReader(said))}); ; {
			kind, payload, err := p.receive()
			if len(payload) > proto.MaxMessage || !bytes.HasPrefix(said, again) {
				t.Fatalf("got %q, and then %d bytes", again, len(payload))
			} else if err != nil {
				return
			}
			again = append(binary.LittleEndian.AppendUint32(append(again, kind), uint32(len(payload))), payload...)
		}
	})
}
