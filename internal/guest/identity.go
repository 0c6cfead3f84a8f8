package guest

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

// etcDir holds the files that are mounted over those in /etc. They are in RAM,
// so that a fork writes nothing to its disk.
const etcDir = proto.RuntimeDir + "/etc"

// identity holds open what a fork rewrites, which spares each child the pages
// that opening them would touch.
type identity struct {
	random                     int
	hostname, hosts, machineID int
	hostsName                  string // the name that hosts was last given
}

func openIdentity() (*identity, error) {
	if err := errors.Join(os.MkdirAll(etcDir, 0o755), os.MkdirAll("/etc", 0o755)); err != nil {
		return nil, err
	}
	id := new(identity)
	var resolver int
	for name, fd := range map[string]*int{"hostname": &id.hostname, "hosts": &id.hosts, "machine-id": &id.machineID, "resolv.conf": &resolver} {
		var err error
		if *fd, err = cover(name); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	unix.Close(resolver)
	var err error
	id.random, err = unix.Open("/dev/urandom", unix.O_RDWR|unix.O_CLOEXEC, 0)
	return id, err
}

// cover mounts a new file over /etc/name, and returns it open.
func cover(name string) (int, error) {
	target := "/etc/" + name
	if info, err := os.Lstat(target); err != nil || !info.Mode().IsRegular() {
		os.Remove(target) // often a link into a /run that nothing fills
		if err := os.WriteFile(target, nil, 0o644); err != nil {
			return -1, err
		}
	}
	fd, err := unix.Open(etcDir+"/"+name, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return -1, err
	}
	return fd, unix.Mount(etcDir+"/"+name, target, "", unix.MS_BIND, "")
}

// become gives the guest a new host name and machine id. The kernel must have
// been reseeded first.
func (id *identity) become(next *proto.Identity) error {
	var machine [16]byte
	if _, err := unix.Getrandom(machine[:], 0); err != nil {
		return err
	}
	return errors.Join(
		unix.Sethostname([]byte(next.ID)),
		rewrite(id.hostname, next.ID+"\n"),
		rewrite(id.machineID, hex.EncodeToString(machine[:])+"\n"),
		id.renameInHosts(next.ID),
	)
}

// renameInHosts keeps the lines that the user has added.
func (id *identity) renameInHosts(name string) error {
	hosts := "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t" + name + "\n"
	if id.hostsName != "" {
		var stat unix.Stat_t
		if err := unix.Fstat(id.hosts, &stat); err != nil {
			return err
		}
		old := make([]byte, stat.Size)
		if _, err := unix.Pread(id.hosts, old, 0); err != nil {
			return err
		}
		hosts = strings.ReplaceAll(string(old), id.hostsName, name)
	}
	id.hostsName = name
	return rewrite(id.hosts, hosts)
}

func rewrite(fd int, content string) error {
	if _, err := unix.Pwrite(fd, []byte(content), 0); err != nil {
		return err
	}
	return unix.Ftruncate(fd, int64(len(content)))
}
