package reseed

// OpenSSL detects a fork only by its process ID, which a copy of the whole
// machine keeps. Each of its generators (DRBGs) records that ID in a field,
// fork_id, and reseeds before a draw if getpid returns anything else. This file
// finds those fields and clears them. OpenSSL then does the reseeding itself,
// under its own locks, as it would after fork(2).
//
// A needless reseed does no harm. So the fields are cleared before the snapshot,
// and a copy has nothing left to do.
//
// No symbol leads to a DRBG, and many programs link OpenSSL statically. A DRBG
// is instead recognized in the heap by its limits, which are constants.

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"
)

// drbgMaxRequest is the max_request of every kind of DRBG. The search looks for it.
const drbgMaxRequest = 1 << 16

// A drbgWindow is the memory around a possible max_request field, in 64-bit words.
type drbgWindow [maxAdinLen + 1]uint64

// These index a drbgWindow. From strength on, struct prov_drbg_st of OpenSSL 3 and 4
// and struct rand_drbg_st of OpenSSL 1.1.1 have the same fields.
const (
	strength = iota + 16
	maxRequest
	minEntropyLen
	maxEntropyLen
	minNonceLen
	maxNonceLen
	maxPersLen
	maxAdinLen

	// In OpenSSL 3, fork_id and the flags come just before strength.
	forkID3 = strength - 1
	// In OpenSSL 1.1.1, two pointers come between, and the cipher's NID is in
	// the upper half of the word before.
	forkID111 = strength - 3
)

// largeHeap is the size above which a search is worth avoiding. Tracking writes
// costs the process a minor fault for each page, in every child too.
const largeHeap = 16 << 20

// searchBuffer is reused, because each page that the agent dirties is stored in
// the snapshot.
var searchBuffer [32 << 10]byte

// expireOpenSSL clears the fork_id of each DRBG in the process.
//
// A DRBG that has reseeded since the last search has written to its page. So in
// a large heap only the pages that were written since then are searched.
func (p *process) expireOpenSSL() error {
	heaps := p.smallAllocations()
	var total, searched uint64
	for _, m := range heaps {
		total += m.usedBytes
	}
	incremental := total > largeHeap && hasSoftDirty()
	list := p.usedPages
	if incremental {
		list = p.writtenPages
	}
	for _, m := range heaps {
		spans, err := list(m)
		if err != nil {
			return err
		}
		for _, pages := range spans {
			searched += pages.end - pages.start
			// The word that we look for may be on the page next to the written one.
			const margin = 64
			if err := p.expireDRBGsIn(span{max(m.start, pages.start-margin), min(m.end, pages.end+margin)}); err != nil {
				return err
			}
		}
	}
	if incremental && searched > largeHeap {
		return p.forgetWrites()
	}
	return nil
}

func (p *process) expireDRBGsIn(pages span) error {
	for address := pages.start; address < pages.end; address += uint64(len(searchBuffer)) {
		if time.Now().After(p.deadline) {
			return errDeadline
		}
		chunk := searchBuffer[:min(uint64(len(searchBuffer)), pages.end-address)]
		if err := p.read(address, chunk); err != nil {
			return fmt.Errorf("read memory at %#x: %w", address, err)
		}
		for i := nextMaxRequest(chunk, 0); i >= 0; i = nextMaxRequest(chunk, i+8) {
			if i > 0 && !isStrength(binary.LittleEndian.Uint64(chunk[i-8:])) {
				continue
			}
			if err := p.expireIfDRBG(address + uint64(i) - 8*maxRequest); err != nil {
				return err
			}
		}
	}
	return nil
}

// nextMaxRequest returns the offset of the first word that is drbgMaxRequest,
// at or after from. It returns -1 if there is none.
func nextMaxRequest(chunk []byte, from int) int {
	for rest := chunk[from:]; len(rest) >= 8; rest = rest[8:] {
		if binary.LittleEndian.Uint64(rest) == drbgMaxRequest {
			return len(chunk) - len(rest)
		}
	}
	return -1
}

// expireIfDRBG examines the drbgWindow at address.
func (p *process) expireIfDRBG(address uint64) error {
	var window drbgWindow
	var raw [8 * len(window)]byte
	if p.read(address, raw[:]) != nil {
		return nil //nolint:nilerr // no DRBG lies partly outside the heap
	}
	for i := range window {
		window[i] = binary.LittleEndian.Uint64(raw[8*i:])
	}
	index, ok := window.forkIDIndex(p.isCode)
	if !ok {
		return nil
	}
	pid, err := p.ownPID()
	if err != nil {
		return err
	}
	// With any other value it is either no DRBG, or due to reseed already.
	if uint32(window[index]) != uint32(pid) {
		return nil
	}
	if err := p.write(address+8*uint64(index), zeroPage[:4]); err != nil {
		return fmt.Errorf("mark OpenSSL's generator at %#x: %w", address, err)
	}
	return nil
}

// forkIDIndex returns the word whose lower half is fork_id, if this is a DRBG.
func (w *drbgWindow) forkIDIndex(isCode func(address uint64) bool) (int, bool) {
	if !w.hasDRBGLimits() {
		return 0, false
	}
	// The limits can outlast a DRBG in memory that was freed and reused. So the
	// start of the structure, which a new owner overwrites first, must match too.
	const firstCTRNID, lastCTRNID = 904, 906 // NID_aes_128_ctr and NID_aes_256_ctr
	if nid := w[forkID111-1] >> 32; nid >= firstCTRNID && nid <= lastCTRNID {
		return forkID111, true
	}
	// OpenSSL 3 has its instantiate, uninstantiate, reseed and generate methods
	// in a row. Their distance from fork_id depends on the release.
	const methods = 4
	run := 0
	for _, word := range w[:forkID3-7] {
		if !isCode(word) {
			run = 0
			continue
		}
		run++
		if run == methods {
			return forkID3, true
		}
	}
	return 0, false
}

func isStrength(bits uint64) bool { return bits == 128 || bits == 192 || bits == 256 }

// hasDRBGLimits reports whether the limits are those of NIST SP 800-90A, as OpenSSL sets them.
func (w *drbgWindow) hasDRBGLimits() bool {
	const unlimited = 1<<31 - 1 // DRBG_MAX_LENGTH
	const aesBlockSize = 16
	keySize := w[strength] / 8
	seedSize := keySize + aesBlockSize
	usual := [6]uint64{keySize, unlimited, keySize / 2, unlimited, unlimited, unlimited}
	withoutDerivation := [6]uint64{seedSize, seedSize, 0, 0, seedSize, seedSize}
	limits := [6]uint64(w[minEntropyLen:])
	return isStrength(w[strength]) && w[maxRequest] == drbgMaxRequest && (limits == usual || limits == withoutDerivation)
}

func (p *process) isCode(address uint64) bool {
	return slices.ContainsFunc(p.mappings, func(m mapping) bool { return m.executable && m.start <= address && address < m.end })
}
