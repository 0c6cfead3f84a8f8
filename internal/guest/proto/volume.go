package proto

import (
	"encoding/binary"
	"errors"
)

// OpVolumes shares folders for as long as the call is open: Volumes; then the
// agent sends VolumeRequests as data and the host VolumeReplies, and a head
// says that all is mounted. It comes before the epoch's first hello, which
// otherwise unmounts whatever the guest has inherited.
const OpVolumes Op = "volumes"

const (
	// VolumeSlots is how many requests may be unanswered.
	VolumeSlots = 16
	// MaxVolumeData bounds the data of a request or a reply.
	MaxVolumeData = 256 << 10
	// MaxVolumePath bounds a path, as Linux does.
	MaxVolumePath = 4095
)

// Volumes lists all the volumes that a guest is to have.
type Volumes struct {
	// Journal names the host's memory of the changes that it has made. An
	// unanswered change may be sent again only to the journal that it went to.
	Journal string   `json:"journal"`
	Mounts  []Volume `json:"mounts"`
}

// A Volume is a shared folder, as the guest knows it.
type Volume struct {
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
	Folder   FileID `json:"folder"`
}

// A FileID tells a file from others that have had its name or its number. Zero
// in a request stands for whatever has the name.
type FileID struct {
	Ino     uint64 `json:"ino"`
	BirthNS uint64 `json:"birth_ns"` // zero if the filesystem doesn't say
}

// A VolumeOp is what a request asks for.
type VolumeOp = uint64

// Each comment gives what is used besides Path and File, and the reply. Where a
// Handle is given, they only serve to open it again on a host that lacks it.
const (
	VolumeStat     VolumeOp = 1 // perhaps Handle; Attr
	VolumeReadlink VolumeOp = 2 // data
	VolumeList     VolumeOp = 3 // Offset; VolumeEntries as data, and the next Offset as Count, or zero
	VolumeOpen     VolumeOp = 4 // Handle; Attr
	VolumeRead     VolumeOp = 5 // Handle, Offset, Size; data
	VolumeSync     VolumeOp = 6 // perhaps Handle
	VolumeClose    VolumeOp = 7 // Handle
	VolumeSpace    VolumeOp = 8 // a VolumeUsage as data

	// LockRequest makes these two. Neither waits, and a host's locks end with its epoch.
	VolumeSetLock VolumeOp = 9  // Handle, unless it unlocks; Attr, or EAGAIN for a conflict
	VolumeGetLock VolumeOp = 10 // Handle; as data, a VolumeLock that conflicts or has LockNone

	// These change the folder.
	VolumeCreate   VolumeOp = 64 // Handle, Mode, Flags of open(2); Attr
	VolumeWrite    VolumeOp = 65 // Handle, Offset, Flags of open(2), Data; Count
	VolumeSetAttr  VolumeOp = 66 // perhaps Handle, Flags that pick from Mode, Size and the times; Attr
	VolumeAllocate VolumeOp = 67 // Handle, Offset, Size, Flags of fallocate(2)
	VolumeMkdir    VolumeOp = 68 // Mode; Attr
	VolumeSymlink  VolumeOp = 69 // the target as Data; Attr
	VolumeLink     VolumeOp = 70 // the new path as Data; Attr
	VolumeRename   VolumeOp = 71 // the new path as Data, Flags of renameat2(2)
	VolumeRemove   VolumeOp = 72 // Flags of unlinkat(2)
)

// The Flags of VolumeSetAttr.
const (
	SetMode = 1 << iota
	SetSize
	SetTimes
)

// A VolumeTime is a timespec, and in a request may be UTIME_NOW or UTIME_OMIT.
type VolumeTime struct{ Sec, Nsec uint64 }

// A VolumeRequest travels as its numbers, the length of Path, Path and Data.
// Numbers are 64 bits, little-endian, and Linux's own where it has any.
type VolumeRequest struct {
	// A slot has one request at a time, each with a higher Serial.
	Slot, Serial uint64
	Volume       uint64 // an index into Volumes.Mounts
	Op           VolumeOp
	File         FileID
	// The guest names its open files. Access is O_RDONLY, O_WRONLY or O_RDWR.
	Handle, Access            uint64
	Flags, Mode, Offset, Size uint64
	Atime, Mtime              VolumeTime

	Path string // "." or clean and relative, with no link before its last part
	Data []byte
}

// Changes reports whether doing the request twice could differ from doing it once.
func (r *VolumeRequest) Changes() bool { return r.Op >= VolumeCreate }

func (r *VolumeRequest) numbers(pathLength *uint64) []*uint64 {
	return []*uint64{
		&r.Slot, &r.Serial, &r.Volume, &r.Op, &r.File.Ino, &r.File.BirthNS, &r.Handle, &r.Access, &r.Flags, &r.Mode,
		&r.Offset, &r.Size, &r.Atime.Sec, &r.Atime.Nsec, &r.Mtime.Sec, &r.Mtime.Nsec, pathLength,
	}
}

// Append appends the request as it travels.
func (r *VolumeRequest) Append(b []byte) []byte {
	length := uint64(len(r.Path))
	return append(append(appendNumbers(b, r.numbers(&length)), r.Path...), r.Data...)
}

// Decode reads a request and checks its bounds. Data is a part of b.
func (r *VolumeRequest) Decode(b []byte) error {
	var length uint64
	rest, ok := cutNumbers(b, r.numbers(&length))
	if !ok || r.Slot >= VolumeSlots || length > min(MaxVolumePath, uint64(len(rest))) || uint64(len(rest))-length > MaxVolumeData {
		return errVolumeMessage
	}
	r.Path, r.Data = string(rest[:length]), rest[length:]
	return nil
}

// VolumeAttr describes a file. It has no owner: the host's users mean nothing in a guest.
type VolumeAttr struct {
	File                      FileID
	Mode, Links, Size, Blocks uint64
	Atime, Mtime, Ctime       VolumeTime
}

func (a *VolumeAttr) numbers(first, second, third *uint64) []*uint64 {
	return []*uint64{
		first, second, third, &a.File.Ino, &a.File.BirthNS, &a.Mode, &a.Links, &a.Size, &a.Blocks,
		&a.Atime.Sec, &a.Atime.Nsec, &a.Mtime.Sec, &a.Mtime.Nsec, &a.Ctime.Sec, &a.Ctime.Nsec,
	}
}

// A VolumeReply travels as its numbers and Data.
type VolumeReply struct {
	Slot, Errno, Count uint64
	Attr               VolumeAttr
	Data               []byte
}

// Append appends the reply as it travels.
func (r *VolumeReply) Append(b []byte) []byte {
	return append(appendNumbers(b, r.Attr.numbers(&r.Slot, &r.Errno, &r.Count)), r.Data...)
}

// Decode reads a reply. Data is a part of b.
func (r *VolumeReply) Decode(b []byte) error {
	var ok bool
	if r.Data, ok = cutNumbers(b, r.Attr.numbers(&r.Slot, &r.Errno, &r.Count)); !ok || r.Slot >= VolumeSlots {
		return errVolumeMessage
	}
	return nil
}

// A VolumeEntry is one name in a folder. It travels as the length of Name, two
// spare numbers, Attr and Name.
type VolumeEntry struct {
	Name string
	Attr VolumeAttr
}

// Append appends the entry as it travels.
func (e *VolumeEntry) Append(b []byte) []byte {
	length, spare := uint64(len(e.Name)), uint64(0)
	return append(appendNumbers(b, e.Attr.numbers(&length, &spare, &spare)), e.Name...)
}

// Cut reads the first entry of b.
func (e *VolumeEntry) Cut(b []byte) (rest []byte, err error) {
	var length, spare uint64
	rest, ok := cutNumbers(b, e.Attr.numbers(&length, &spare, &spare))
	if !ok || length > uint64(len(rest)) {
		return nil, errVolumeMessage
	}
	e.Name = string(rest[:length])
	return rest[length:], nil
}

// VolumeUsage describes the filesystem that holds a folder.
type VolumeUsage struct{ BlockSize, Blocks, Free, Available, Files, FreeFiles uint64 }

func (u *VolumeUsage) numbers() []*uint64 {
	return []*uint64{&u.BlockSize, &u.Blocks, &u.Free, &u.Available, &u.Files, &u.FreeFiles}
}

// Append appends the usage as it travels.
func (u *VolumeUsage) Append(b []byte) []byte { return appendNumbers(b, u.numbers()) }

// Decode reads a usage.
func (u *VolumeUsage) Decode(b []byte) error {
	if _, ok := cutNumbers(b, u.numbers()); !ok {
		return errVolumeMessage
	}
	return nil
}

var errVolumeMessage = errors.New("a volume's message is cut short or out of bounds")

func appendNumbers(b []byte, numbers []*uint64) []byte {
	for _, n := range numbers {
		b = binary.LittleEndian.AppendUint64(b, *n)
	}
	return b
}

func cutNumbers(b []byte, numbers []*uint64) (rest []byte, ok bool) {
	if len(b) < 8*len(numbers) {
		return nil, false
	}
	for _, n := range numbers {
		*n, b = binary.LittleEndian.Uint64(b), b[8:]
	}
	return b, true
}
