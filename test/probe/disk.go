package main

import (
	"crypto/rand"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

func init() {
	commands["store"] = store
	commands["sync"] = func([]string) { unix.Sync() }
	commands["reboot"] = func([]string) { check(unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)) }
}

// store is write for a file that may be larger than the guest's free memory. It syncs the file.
func store(args []string) {
	f, sum := must(os.Create(args[0])), crc32.NewIEEE()
	must(io.CopyN(io.MultiWriter(f, sum), rand.Reader, int64(must(strconv.Atoi(args[1])))<<20))
	check(f.Sync())
	fmt.Println(sum.Sum32())
}
