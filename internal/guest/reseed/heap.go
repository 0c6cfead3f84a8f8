package reseed

import (
	"encoding/binary"
	"slices"
)

// glibcArenaSize is the size and the alignment of each heap that glibc's malloc
// makes for a thread (HEAP_MAX_SIZE).
const glibcArenaSize = 64 << 20

// smallAllocations returns the ranges in which malloc may have put a small
// object. With glibc's malloc that leaves out large buffers and the heaps of
// language runtimes, which are most of a big process. With another allocator
// it is all anonymous memory.
func (p *process) smallAllocations() []mapping {
	glibc := p.usesGlibcMalloc()
	var found []mapping
	var arenaEnd uint64
	for _, m := range p.mappings {
		if !m.anonymous || !m.writable {
			continue
		}
		// A full arena merges with its neighbors into one mapping, and madvise
		// can split an arena into several.
		for start := (m.start + glibcArenaSize - 1) &^ (glibcArenaSize - 1); glibc && start < m.end; start += glibcArenaSize {
			if p.isGlibcArena(start) {
				arenaEnd = start + glibcArenaSize
			}
		}
		if m.usedBytes > 0 && (!glibc || m.brkHeap || m.start < arenaEnd) {
			found = append(found, m)
		}
	}
	return found
}

// usesGlibcMalloc reports whether the brk heap starts with a chunk of glibc's:
// no previous chunk, then a size whose only flag is PREV_INUSE. A static
// program has its thread's storage there instead, and is searched in full.
func (p *process) usesGlibcMalloc() bool {
	i := slices.IndexFunc(p.mappings, func(m mapping) bool { return m.brkHeap })
	var header [16]byte
	if i < 0 || p.read(p.mappings[i].start, header[:]) != nil {
		return false
	}
	previousSize, size := binary.LittleEndian.Uint64(header[:]), binary.LittleEndian.Uint64(header[8:])
	return previousSize == 0 && size&0xf == 1 && size > 32 && size < 1<<20
}

// isGlibcArena reports whether a struct heap_info is at address. That starts
// with a pointer to its arena, a pointer to the previous heap, and its size.
func (p *process) isGlibcArena(address uint64) bool {
	var header [24]byte
	if p.read(address, header[:]) != nil {
		return false
	}
	arena := binary.LittleEndian.Uint64(header[:])
	previous := binary.LittleEndian.Uint64(header[8:])
	size := binary.LittleEndian.Uint64(header[16:])
	return arena != 0 && arena%glibcArenaSize < pageSize && previous%glibcArenaSize == 0 && size > 0 && size <= glibcArenaSize
}
