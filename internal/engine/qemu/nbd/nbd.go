// Package nbd serves one disk to one client, in the fixed newstyle of the
// Network Block Device protocol with simple replies.
package nbd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/forkd-go/forkd/internal/engine"
)

const (
	magicHello       = 0x4e42444d41474943
	magicOption      = 0x49484156454f5054
	magicOptionReply = 0x3e889045565a9
	magicRequest     = 0x25609513
	magicReply       = 0x67446698

	flagFixedNewstyle = 1 << 0
	flagHasFlags      = 1 << 0
	flagSendFlush     = 1 << 2
	flagSendTrim      = 1 << 5

	optExportName = 1
	optGo         = 7
	repAck        = 1
	repInfo       = 3
	repErrUnsup   = 1<<31 + 1
	infoExport    = 0
	infoBlockSize = 3

	cmdRead  = 0
	cmdWrite = 1
	cmdDisc  = 2
	cmdFlush = 3
	cmdTrim  = 4

	maxOption  = 8 << 10
	maxPayload = 1 << 20
	replySize  = 16
)

var be = binary.BigEndian

// Serve answers requests until the client leaves, or breaks the protocol.
func Serve(conn io.ReadWriter, disk engine.Disk) error {
	err := negotiate(conn, disk.Size())
	if err == nil {
		err = transmit(conn, disk)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return nil
	}
	return err
}

func negotiate(conn io.ReadWriter, size int64) error {
	if _, err := conn.Write(be.AppendUint16(be.AppendUint64(be.AppendUint64(nil, magicHello), magicOption), flagFixedNewstyle)); err != nil {
		return err
	}
	var header [16]byte
	if _, err := io.ReadFull(conn, header[:4]); err != nil { // the client's flags
		return err
	}
	for {
		if _, err := io.ReadFull(conn, header[:]); err != nil {
			return err
		}
		option, length := be.Uint32(header[8:]), be.Uint32(header[12:])
		if be.Uint64(header[:]) != magicOption || length > maxOption {
			return errors.New("malformed NBD option")
		}
		if _, err := io.CopyN(io.Discard, conn, int64(length)); err != nil {
			return err
		}
		if option == optExportName { // it has no error reply, so a refusal would be read as a size
			return errors.New("the NBD client is too old to use NBD_OPT_GO")
		}
		var out []byte
		reply := func(kind uint32, data []byte) {
			out = be.AppendUint32(be.AppendUint32(be.AppendUint64(out, magicOptionReply), option), kind)
			out = append(be.AppendUint32(out, uint32(len(data))), data...)
		}
		if option == optGo {
			reply(repInfo, be.AppendUint16(be.AppendUint64(be.AppendUint16(nil, infoExport), uint64(size)), flagHasFlags|flagSendFlush|flagSendTrim))
			reply(repInfo, be.AppendUint32(be.AppendUint32(be.AppendUint32(be.AppendUint16(nil, infoBlockSize), 1), 4096), maxPayload))
			reply(repAck, nil)
		} else {
			reply(repErrUnsup, nil)
		}
		if _, err := conn.Write(out); err != nil || option == optGo {
			return err
		}
	}
}

func transmit(conn io.ReadWriter, disk engine.Disk) error {
	var header [28]byte
	buf := make([]byte, replySize)
	for {
		if _, err := io.ReadFull(conn, header[:]); err != nil {
			return err
		}
		command, off, length := be.Uint16(header[6:]), int64(be.Uint64(header[16:])), int(be.Uint32(header[24:]))
		hasPayload := command == cmdRead || command == cmdWrite
		if be.Uint32(header[:]) != magicRequest || (hasPayload && length > maxPayload) {
			return fmt.Errorf("malformed NBD request %d of %d bytes", command, length)
		}
		if hasPayload && len(buf) < replySize+length {
			buf = make([]byte, replySize+min(maxPayload, 2*length))
		}
		if command == cmdWrite {
			if _, err := io.ReadFull(conn, buf[replySize:][:length]); err != nil {
				return err
			}
		}
		var err error
		var errno syscall.Errno
		answer := replySize
		switch {
		case command == cmdDisc:
			return nil
		case off < 0 || int64(length) > disk.Size()-off:
			errno = syscall.EINVAL
		case command == cmdRead:
			if _, err = disk.ReadAt(buf[replySize:][:length], off); err == nil {
				answer += length
			}
		case command == cmdWrite:
			_, err = disk.WriteAt(buf[replySize:][:length], off)
		case command == cmdFlush:
			err = disk.Flush()
		case command == cmdTrim:
			err = disk.Discard(off, int64(length))
		default:
			errno = syscall.EINVAL
		}
		if err != nil {
			errno = syscall.EIO // never ENOSPC, at which QEMU would pause the guest
		}
		be.PutUint64(buf, magicReply<<32|uint64(errno))
		copy(buf[8:], header[8:16]) // the client's cookie
		if _, err := conn.Write(buf[:answer]); err != nil {
			return err
		}
	}
}
