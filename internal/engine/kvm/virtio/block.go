package virtio

import (
	"errors"

	"github.com/forkd-go/forkd/internal/engine"
	"github.com/forkd-go/forkd/internal/engine/kvm/codec"
	"github.com/forkd-go/forkd/internal/engine/kvm/virtq"
)

// Section 5.2.
const (
	blkFSizeMax  = 1 << 1
	blkFSegMax   = 1 << 2
	blkFFlush    = 1 << 9
	blkFTopology = 1 << 10
	blkFDiscard  = 1 << 13

	blkTIn      = 0
	blkTOut     = 1
	blkTFlush   = 4
	blkTGetID   = 8
	blkTDiscard = 11

	blkSOK     = 0
	blkSIOErr  = 1
	blkSUnsupp = 2

	blkHeaderSize  = 16
	blkDiscardSize = 16
	sectorSize     = 512
)

// What the driver is told, and held to, so that no request takes long.
const (
	blkMaxSegments       = 126
	blkMaxSegmentBytes   = 64 << 10
	blkMaxDiscardSectors = 1 << 30 / sectorSize
)

// block offers a write cache. The driver in an older snapshot didn't take that
// feature, and never flushes.
type block struct {
	disk  engine.Disk
	chain virtq.Chain
	// A request in many pieces goes through buf, to be one call on the disk.
	buf []byte
}

// NewBlock returns a block device.
func NewBlock(disk engine.Disk) Device { return &block{disk: disk} }

func (b *block) describe() description {
	config := make([]byte, 48)
	le.PutUint64(config[0:], uint64(b.disk.Size()/sectorSize))
	le.PutUint32(config[8:], blkMaxSegmentBytes)
	le.PutUint32(config[12:], blkMaxSegments)
	config[24] = 3               // a physical block is 2^3 sectors,
	le.PutUint16(config[26:], 8) // which is the least I/O that pays
	le.PutUint32(config[36:], blkMaxDiscardSectors)
	le.PutUint32(config[40:], 1) // ranges in a discard
	le.PutUint32(config[44:], 8) // their alignment
	return description{
		name: "block", id: 2, features: blkFSizeMax | blkFSegMax | blkFFlush | blkFTopology | blkFDiscard,
		queues: []uint16{128}, config: config, requests: []int{0},
	}
}

func (b *block) owes() bool         { return false }
func (b *block) reset()             {}
func (b *block) visit(*codec.Codec) {}

func (b *block) process(queues []*virtq.Queue, _ uint64, _ bool) (wait Wait, err error) {
	err = serve(queues[0], &b.chain, &wait, func() (int, error) {
		var header [blkHeaderSize]byte
		room := b.chain.Writable.Len() - 1 // the last byte takes the status
		if b.chain.Readable.CopyTo(header[:], 0) < len(header) || room < 0 {
			return 0, errors.New("a request lacks its header or its status")
		}
		written, status := b.execute(le.Uint32(header[:]), le.Uint64(header[8:]), room)
		b.chain.Writable.CopyFrom([]byte{status}, room)
		return written + 1, nil
	})
	return wait, err
}

func (b *block) execute(kind uint32, sector uint64, room int) (written int, status byte) {
	in, out := b.chain.Readable, b.chain.Writable
	ok := false
	switch kind {
	case blkTIn:
		if ok = b.transfer(sector, room, func(buf []byte, done int, at int64) error {
			_, err := b.disk.ReadAt(buf, at)
			if err == nil {
				out.CopyFrom(buf, done)
			}
			return err
		}); ok {
			written = room
		}
	case blkTOut:
		ok = b.transfer(sector, in.Len()-blkHeaderSize, func(buf []byte, done int, at int64) error {
			in.CopyTo(buf, blkHeaderSize+done)
			_, err := b.disk.WriteAt(buf, at)
			return err
		})
	case blkTFlush:
		ok = b.disk.Flush() == nil
	case blkTDiscard:
		var r [blkDiscardSize]byte
		in.CopyTo(r[:], blkHeaderSize)
		sector, count, flags := le.Uint64(r[:]), le.Uint32(r[8:]), le.Uint32(r[12:])
		if flags != 0 {
			return 0, blkSUnsupp
		}
		ok = in.Len() == blkHeaderSize+blkDiscardSize && count <= blkMaxDiscardSectors && b.holds(sector, uint64(count)) &&
			b.disk.Discard(int64(sector)*sectorSize, int64(count)*sectorSize) == nil
	case blkTGetID:
		id := [20]byte{'f', 'o', 'r', 'k', 'd'}
		return out.CopyFrom(id[:min(room, len(id))], 0), blkSOK
	default:
		return 0, blkSUnsupp
	}
	if !ok {
		return 0, blkSIOErr
	}
	return written, blkSOK
}

func (b *block) holds(sector, count uint64) bool {
	sectors := uint64(b.disk.Size() / sectorSize)
	return sector <= sectors && count <= sectors-sector
}

// transfer has move handle size bytes from sector, a buffer at a time.
func (b *block) transfer(sector uint64, size int, move func(buf []byte, done int, at int64) error) bool {
	if size%sectorSize != 0 || size > blkMaxSegments*blkMaxSegmentBytes || !b.holds(sector, uint64(size/sectorSize)) {
		return false
	}
	if b.buf == nil {
		b.buf = make([]byte, 256<<10)
	}
	for done := 0; done < size; done += len(b.buf) {
		if move(b.buf[:min(len(b.buf), size-done)], done, int64(sector)*sectorSize+int64(done)) != nil {
			return false
		}
	}
	return true
}
