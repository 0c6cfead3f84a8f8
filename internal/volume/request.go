package volume

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// A request is being answered.
type request struct {
	*proto.VolumeRequest
	folder  *folder
	handles *handles
	locks   *locks
	reply   proto.VolumeReply
}

var operations = map[proto.VolumeOp]func(*request) error{
	proto.VolumeStat:     (*request).stat,
	proto.VolumeReadlink: (*request).readlink,
	proto.VolumeList:     (*request).list,
	proto.VolumeOpen:     (*request).open,
	proto.VolumeRead:     (*request).read,
	proto.VolumeSync:     (*request).sync,
	proto.VolumeClose:    (*request).close,
	proto.VolumeSpace:    (*request).space,
	proto.VolumeSetLock:  (*request).setLock,
	proto.VolumeGetLock:  (*request).getLock,
	proto.VolumeCreate:   (*request).create,
	proto.VolumeWrite:    (*request).write,
	proto.VolumeSetAttr:  (*request).setAttr,
	proto.VolumeAllocate: (*request).allocate,
	proto.VolumeMkdir:    (*request).mkdir,
	proto.VolumeSymlink:  (*request).symlink,
	proto.VolumeLink:     (*request).link,
	proto.VolumeRename:   (*request).rename,
	proto.VolumeRemove:   (*request).remove,
}

func (s *Server) perform(in *proto.VolumeRequest) proto.VolumeReply {
	operation := operations[in.Op]
	if operation == nil {
		return failure(in, unix.ENOSYS)
	} else if in.Volume >= uint64(len(s.folders)) || s.folders[in.Volume] == nil {
		return failure(in, unix.EIO)
	}
	r := request{in, s.folders[in.Volume], &s.handles, &s.locks, proto.VolumeReply{Slot: in.Slot}}
	if in.Changes() && r.folder.readOnly {
		return failure(in, unix.EROFS)
	}
	if err := operation(&r); err != nil {
		return failure(in, err)
	}
	return r.reply
}

func failure(in *proto.VolumeRequest, err error) proto.VolumeReply {
	errno, ok := errors.AsType[unix.Errno](err)
	if !ok {
		errno = unix.EIO
	}
	return proto.VolumeReply{Slot: in.Slot, Errno: uint64(errno)}
}

func (r *request) key() handleKey { return handleKey{r.Volume, r.Handle} }

// onHandle calls do with the request's open file.
func (r *request) onHandle(do func(fd int) error) error {
	if h := r.handles.take(r.key()); h != nil {
		defer r.handles.giveBack(h)
		return do(h.fd)
	}
	fd, err := r.folder.open(r.Path, r.File, r.Access, true)
	if err != nil {
		return err
	}
	return r.keep(fd, do)
}

// keep makes fd the request's open file, and calls do with it.
func (r *request) keep(fd int, do func(fd int) error) error {
	h, err := r.handles.add(r.key(), fd)
	if err != nil {
		return err
	}
	defer r.handles.giveBack(h)
	return do(h.fd)
}

// onFile is onHandle, or without a handle gives do an O_PATH descriptor.
func (r *request) onFile(do func(fd int) error) error {
	if r.Handle != 0 {
		return r.onHandle(do)
	}
	fd, _, err := r.folder.find(r.Path, r.File)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return do(fd)
}

func (r *request) describe(fd int) (err error) {
	r.reply.Attr, err = describe(fd, "")
	return err
}
