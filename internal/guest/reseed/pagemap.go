package reseed

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// An entry of /proc/PID/pagemap describes one page. See the kernel's
// admin-guide/mm/pagemap.rst and soft-dirty.rst.
const (
	pagemapEntrySize = 8

	pagePresent   = 1 << 63
	pageSwapped   = 1 << 62
	pageSoftDirty = 1 << 55
)

// usedPages returns the pages of an anonymous mapping that are in RAM or in
// swap. The others hold zeros, and touching them would allocate memory.
func (p *process) usedPages(m mapping) ([]span, error) {
	if m.usedBytes == m.end-m.start {
		return []span{m.span}, nil
	}
	return p.usedPagesWith(m, 0)
}

// writtenPages returns the used pages that were written since forgetWrites, or
// ever if that was not called. It needs hasSoftDirty.
func (p *process) writtenPages(m mapping) ([]span, error) { return p.usedPagesWith(m, pageSoftDirty) }

func (p *process) forgetWrites() error { return os.WriteFile(p.dir+"/clear_refs", []byte("4"), 0) }

// hasSoftDirty reports whether the kernel tracks writes. If so, it marks every
// page of a process that has never cleared the marks, such as this one.
var hasSoftDirty = sync.OnceValue(func() bool {
	self, err := openProcess(os.Getpid(), time.Now().Add(time.Minute))
	if err != nil {
		return false
	}
	defer self.close()
	for _, m := range self.mappings {
		if m.anonymous && m.usedBytes > 0 {
			written, _ := self.writtenPages(m)
			return len(written) > 0
		}
	}
	return false
})

func (p *process) usedPagesWith(m mapping, flags uint64) ([]span, error) {
	if m.usedBytes == 0 {
		return nil, nil
	}
	pagemap, err := unix.Open(p.dir+"/pagemap", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s/pagemap: %w", p.dir, err)
	}
	defer unix.Close(pagemap)

	var pages []span
	for address := m.start; address < m.end; {
		if time.Now().After(p.deadline) {
			return pages, errDeadline
		}
		entries := searchBuffer[:min(uint64(len(searchBuffer)), (m.end-address)/pageSize*pagemapEntrySize)]
		if err := transfer(unix.Pread, pagemap, address/pageSize*pagemapEntrySize, entries); err != nil {
			return pages, fmt.Errorf("read %s/pagemap: %w", p.dir, err)
		}
		for ; len(entries) > 0; entries = entries[pagemapEntrySize:] {
			entry := binary.LittleEndian.Uint64(entries)
			if entry&(pagePresent|pageSwapped) != 0 && entry&flags == flags {
				pages = appendPage(pages, address)
			}
			address += pageSize
		}
	}
	return pages, nil
}

func appendPage(spans []span, address uint64) []span {
	if last := len(spans) - 1; last >= 0 && spans[last].end == address {
		spans[last].end += pageSize
		return spans
	}
	return append(spans, span{address, address + pageSize})
}
