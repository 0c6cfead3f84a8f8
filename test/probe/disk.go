package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

func init() {
	commands["store"] = store
	commands["sums"] = sums
	commands["sync"] = func([]string) { unix.Sync() }
	commands["reboot"] = func([]string) { check(unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)) }
}

// store is write for a file that may be larger than the guest's free memory. It syncs the file.
func store(args []string) {
	check(os.MkdirAll(filepath.Dir(args[0]), 0o755))
	f, sum := must(os.Create(args[0])), crc32.NewIEEE()
	must(io.CopyN(io.MultiWriter(f, sum), rand.Reader, int64(must(strconv.Atoi(args[1])))<<20))
	check(f.Sync())
	fmt.Println(sum.Sum32())
}

// sums prints the name and checksum of each file in a directory, which may be
// missing. It syncs nothing, but drops the caches first, so that all which has been
// written back is read from the disk.
func sums(args []string) {
	check(os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0))
	entries, err := os.ReadDir(args[0])
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	for _, entry := range must(entries, err) {
		data, err := os.ReadFile(filepath.Join(args[0], entry.Name()))
		if !errors.Is(err, fs.ErrNotExist) { // an upload may have been renamed or removed
			fmt.Println(entry.Name(), crc32.ChecksumIEEE(must(data, err)))
		}
	}
}
