package interp

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/forkd-go/forkd/internal/guest/proc"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/guest/reseed"
	"github.com/forkd-go/forkd/internal/unixfd"
)

// The kinds of message that interp.py reads and writes.
const (
	askPreload   = 'P'
	askStale     = 'S' // fails if a file that Python loaded has changed since a time
	askEval      = 'E'
	askDisplays  = 'V' // an eval that renders charts too
	askRefresh   = 'F' // has no answer
	askRehearsal = 'G' // a refresh without the hooks
	askReseed    = 'H' // after a resume; has no answer

	sayResult    = 'R'
	sayError     = 'X'
	sayDisplay   = 'D'
	sayTruncated = 'T'
	sayKeyTable  = 'K' // the fields of reseed.Python, with numbers in 64 bits
	sayDone      = 'Z' // one byte: the exit code
)

// python is one run of the interpreter.
type python struct {
	Process
	channel        *os.File
	replies        *bufio.Reader
	stdout, stderr *proc.Pump
	keyTable       atomic.Pointer[reseed.Python] // nil until it has preloaded
}

func startPython(launch Launcher) (*python, error) {
	channel, theirs, errChannel := unixfd.Pair(syscall.SOCK_STREAM)
	null, errNull := os.Open(os.DevNull)
	outR, outW, errOut := os.Pipe()
	errR, errW, errErr := os.Pipe()
	defer unixfd.CloseAll(null, outW, errW, theirs)

	var process Process
	err := errors.Join(errChannel, errNull, errOut, errErr)
	if err == nil {
		process, err = launch([]*os.File{null, outW, errW, theirs})
	}
	if err != nil {
		unixfd.CloseAll(channel, outR, errR)
		return nil, err
	}
	go func() {
		// A process that it forked may hold the other end open.
		<-process.Done()
		channel.Close()
	}()
	return &python{
		Process: process, channel: channel, replies: bufio.NewReader(channel),
		stdout: proc.NewPump(outR, nil), stderr: proc.NewPump(errR, nil),
	}, nil
}

func (p *python) send(kind byte, payload string) error {
	header := binary.LittleEndian.AppendUint32([]byte{kind}, uint32(len(payload)))
	_, err := p.channel.Write(append(header, payload...))
	return err
}

func (p *python) receive() (kind byte, payload []byte, err error) {
	var header [5]byte
	if _, err := io.ReadFull(p.replies, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.LittleEndian.Uint32(header[1:])
	if size > proto.MaxMessage {
		return 0, nil, errors.New("the code wrote to the interpreter's channel")
	}
	payload = make([]byte, size)
	_, err = io.ReadFull(p.replies, payload)
	return header[0], payload, err
}

// noteKeyTable takes the payload of sayKeyTable.
func (p *python) noteKeyTable(payload []byte) {
	var table reseed.Python
	if len(payload) != 16+len(table.Token) {
		return
	}
	table.PID = int(binary.LittleEndian.Uint64(payload))
	table.Table = binary.LittleEndian.Uint64(payload[8:])
	copy(table.Token[:], payload[16:])
	p.keyTable.Store(&table)
}

func (p *python) ended() bool {
	select {
	case <-p.Done():
		return true
	default:
		return false
	}
}
