package reseed

import (
	"encoding/binary"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// twisterKeySize is the size of a Mersenne Twister's key. Any bytes are a valid
// key, and the position in the key is kept elsewhere. So a key can be replaced
// at any instruction of the code that uses it.
const twisterKeySize = 624 * 4

// The layout of the table in forkd_generators.py, in 64-bit words. Zero is an empty slot.
const (
	tableWords = 4096
	tokenWords = 2
	// The token is followed by the addresses of the two global generators' keys.
	noneSlot      = tokenWords + 2 // the address of None
	keyOffsetSlot = noneSlot + 1   // where a generator has its key
	// Each later slot has the address of a pointer: to a generator that was given
	// no seed, or to None once that has been freed.
	firstUnseededSlot = keyOffsetSlot + 1
)

// Python describes the warm interpreter. The zero value says that there is none.
type Python struct {
	PID int
	// Table is the address of its list of Mersenne Twisters, which starts with
	// Token. A process that it has forked has its own list at the same address.
	Table uint64
	Token [8 * tokenWords]byte
}

// twisterKeys are the addresses of a Python's keys.
type twisterKeys struct {
	global   []uint64 // of random and numpy.random, however they were seeded
	unseeded []uint64
	// quiet marks the interpreter itself, if it runs user code only on request.
	quiet bool
}

func (k twisterKeys) empty() bool { return len(k.global) == 0 && len(k.unseeded) == 0 }

func (k twisterKeys) toReplace(r Restore) []uint64 {
	switch {
	case k.quiet && r.PythonNotified: // it reseeds itself, and this is the path of most forks
		return nil
	case r.Forked:
		return slices.Concat(k.global, k.unseeded)
	}
	return k.unseeded
}

// keysIn returns the keys that a process lists, if it is this Python or a fork of it.
func (python Python) keysIn(p *process) twisterKeys {
	var keys twisterKeys
	if python.Table == 0 {
		return keys
	}
	var token [len(python.Token)]byte
	if p.read(python.Table, token[:]) != nil || token != python.Token {
		return keys
	}
	table := searchBuffer[:8*tableWords]
	if p.read(python.Table, table) != nil {
		return keys
	}
	word := func(slot int) uint64 { return binary.LittleEndian.Uint64(table[8*slot:]) }
	for slot := tokenWords; slot < noneSlot; slot++ {
		if word(slot) != 0 {
			keys.global = append(keys.global, word(slot))
		}
	}
	for slot := firstUnseededSlot; slot < tableWords; slot++ {
		var pointer [8]byte
		if word(slot) == 0 || p.read(word(slot), pointer[:]) != nil {
			continue
		}
		if generator := binary.LittleEndian.Uint64(pointer[:]); generator != word(noneSlot) {
			keys.unseeded = append(keys.unseeded, generator+word(keyOffsetSlot))
		}
	}
	keys.quiet = p.pid == python.PID && p.isQuiet()
	return keys
}

// isQuiet reports whether a Python has no second thread and no signal handler of the user's.
func (p *process) isQuiet() bool {
	// The interpreter handles SIGINT, and the C library signals 32 to 34.
	const ownSignals = 1<<(unix.SIGINT-1) | 0b111<<31
	status, err := p.status()
	if err != nil {
		return false
	}
	caught, err := strconv.ParseUint(status.lastValue("SigCgt"), 16, 64)
	return err == nil && caught&^ownSignals == 0 && status.lastValue("Threads") == "1"
}
