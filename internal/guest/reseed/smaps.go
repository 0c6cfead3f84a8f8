package reseed

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
)

// A mapping is what this package needs of one entry of /proc/PID/smaps.
type mapping struct {
	span
	usedBytes uint64 // anonymous memory, in RAM or in swap

	executable bool
	writable   bool
	anonymous  bool // private, and not of a file
	brkHeap    bool
	wipeOnFork bool
	droppable  bool
}

// smapsBuffer is reused, because each page that the agent dirties is stored in
// the snapshot. It holds a line with the longest path, even when escaped.
var smapsBuffer [32 << 10]byte

func readMappings(path string) ([]mapping, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return parseMappings(f)
}

func parseMappings(smaps io.Reader) ([]mapping, error) {
	var mappings []mapping
	lines := bufio.NewScanner(smaps)
	lines.Buffer(smapsBuffer[:], len(smapsBuffer))
	for lines.Scan() {
		name, value := cutField(lines.Bytes())
		if !bytes.HasSuffix(name, []byte(":")) {
			m, err := parseHeading(name, value)
			if err != nil {
				return nil, err
			}
			mappings = append(mappings, m)
		} else if len(mappings) > 0 {
			mappings[len(mappings)-1].setAttribute(name, value)
		}
	}
	return mappings, lines.Err()
}

// parseHeading reads "START-END", and then "PERMISSIONS OFFSET DEVICE INODE NAME".
func parseHeading(addresses, rest []byte) (mapping, error) {
	first, last, _ := bytes.Cut(addresses, []byte("-"))
	start, startErr := strconv.ParseUint(string(first), 16, 64)
	end, endErr := strconv.ParseUint(string(last), 16, 64)
	permissions, rest := cutField(rest)
	if startErr != nil || endErr != nil || len(permissions) != 4 {
		return mapping{}, fmt.Errorf("unexpected line in smaps, starting with %q", addresses)
	}
	_, rest = cutField(rest)
	_, rest = cutField(rest)
	inode, name := cutField(rest)
	return mapping{
		span:       span{start, end},
		writable:   permissions[1] == 'w',
		executable: permissions[2] == 'x',
		anonymous:  permissions[3] == 'p' && string(inode) == "0",
		brkHeap:    string(bytes.TrimSpace(name)) == "[heap]",
	}, nil
}

func (m *mapping) setAttribute(name, value []byte) {
	switch string(name) {
	case "Anonymous:", "Swap:":
		number, _ := cutField(value)
		kib, _ := strconv.ParseUint(string(number), 10, 64)
		m.usedBytes += kib << 10
	case "VmFlags:": // each has two letters
		m.wipeOnFork = bytes.Contains(value, []byte("wf"))
		m.droppable = bytes.Contains(value, []byte("dp"))
	}
}

// cutField splits off the first word of text.
func cutField(text []byte) (field, rest []byte) {
	for len(text) > 0 && text[0] == ' ' {
		text = text[1:]
	}
	if i := bytes.IndexByte(text, ' '); i >= 0 {
		return text[:i], text[i+1:]
	}
	return text, nil
}
