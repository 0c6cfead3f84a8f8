// Package enginetest has what the tests of several engines share.
package enginetest

// A Disk is an engine.Disk in memory. It panics at an access outside it, which
// its user should have refused.
type Disk struct {
	Data  []byte
	Err   error // if set, every access fails
	Bytes int   // how many have been read or written
	// Flushes counts the calls of Flush.
	Flushes int
}

// Pattern returns bytes that don't repeat at any power of two, so that a
// misplaced sector or page shows.
func Pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(1 + i%251)
	}
	return b
}

// Size returns the disk's size in bytes.
func (d *Disk) Size() int64 { return int64(len(d.Data)) }

func (d *Disk) part(off, length int64) []byte { return d.Data[off : off+length : len(d.Data)] }

func (d *Disk) move(dst, src []byte) (int, error) {
	if d.Err != nil {
		return 0, d.Err
	}
	d.Bytes += len(src)
	return copy(dst, src), nil
}

// ReadAt reads the disk.
func (d *Disk) ReadAt(p []byte, off int64) (int, error) { return d.move(p, d.part(off, int64(len(p)))) }

// WriteAt writes the disk.
func (d *Disk) WriteAt(p []byte, off int64) (int, error) {
	return d.move(d.part(off, int64(len(p))), p)
}

// Discard zeroes a range.
func (d *Disk) Discard(off, length int64) error {
	if part := d.part(off, length); d.Err == nil {
		clear(part)
	}
	return d.Err
}

// Flush counts the call.
func (d *Disk) Flush() error {
	d.Flushes++
	return d.Err
}
