package virtio

import (
	"errors"

	"github.com/forkd-go/forkd/internal/engine/kvm/codec"
	"github.com/forkd-go/forkd/internal/engine/kvm/virtq"
)

// A Device is what one kind of device adds to the transport. The transport's
// lock is held for all of its methods.
type Device interface {
	describe() description
	// process does what can be done without blocking. A queue that the
	// driver has not set up is nil.
	process(queues []*virtq.Queue, features uint64, readable bool) (Wait, error)
	// owes reports whether saved state holds something for the driver.
	owes() bool
	reset()
	visit(*codec.Codec)
}

// description is fixed for good, but for new features: running guests have read it.
type description struct {
	name     string
	id       uint32
	features uint64
	queues   []uint16 // the largest size of each
	config   []byte
	// requests are the queues in which an offered chain is work to do. In the
	// others, chains wait for something to arrive.
	requests []int
}

// Wait says what a device needs next, besides a notification.
type Wait struct {
	Again       bool // it stopped only to let others run
	Read, Write bool // its socket
}

// batch bounds the chains that one Process takes from a queue, so that a guest
// that never stops offering can't starve other devices, or a pause.
const batch = 64

// errBlocked leaves a chain in its queue until the device's socket is ready.
var errBlocked = errors.New("the socket is not ready")

// serve passes a batch of chains to handle, which returns how many bytes it
// wrote into the chain, or errBlocked.
func serve(q *virtq.Queue, c *virtq.Chain, wait *Wait, handle func() (int, error)) error {
	if q == nil {
		return nil
	}
	for range batch {
		if ok, err := q.Pop(c); !ok {
			return err
		}
		written, err := handle()
		if errors.Is(err, errBlocked) {
			wait.Write = true
			return nil
		} else if err != nil {
			return err
		}
		q.Push(c.Head, written)
	}
	wait.Again = true
	return nil
}
