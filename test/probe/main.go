// Command probe runs inside test guests whose image has nothing else.
package main

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

var commands = map[string]func(args []string){
	"cat":      func([]string) { must(io.Copy(os.Stdout, os.Stdin)) },
	"cpus":     func([]string) { fmt.Println(runtime.NumCPU()) },
	"count":    count,
	"unmount":  func([]string) { check(unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY, "")) },
	"whoami":   whoami,
	"sysrq":    sysrq,
	"write":    write,
	"hash":     hash,
	"churn":    churn,
	"straddle": straddle,
	"frames":   frames,
	"modules":  modules,
	"tally":    tally,
	"hold":     hold,
	"rally":    rally,
	"draw":     draw,
}

func main() { commands[os.Args[1]](os.Args[2:]) }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// begun says that the work is under way, and returns what tells it to finish.
func begun() <-chan struct{} {
	fmt.Println("begun")
	finish := make(chan struct{})
	go func() {
		must(bufio.NewReader(os.Stdin).ReadString('\n'))
		close(finish)
	}()
	return finish
}

// count prints some numbered lines of 32 bytes.
func count(args []string) {
	out, line := bufio.NewWriterSize(os.Stdout, 64<<10), []byte(strings.Repeat("0", 31)+"\n")
	for range must(strconv.Atoi(args[0])) {
		must(out.Write(line))
		i := 30
		for ; line[i] == '9'; i-- {
			line[i] = '0'
		}
		line[i]++
	}
	check(out.Flush())
}

func whoami([]string) {
	fmt.Println(os.Getuid(), os.Getgid(), must(os.Getgroups()), must(os.Getwd()))
	fmt.Println(strings.Join(os.Environ(), "\n"))
}

func sysrq(args []string) {
	check(os.WriteFile("/proc/sysrq-trigger", []byte(args[0]), 0))
	time.Sleep(time.Hour)
}

// write fills a file with some MiB of random data, and prints their checksum.
func write(args []string) {
	data := make([]byte, must(strconv.Atoi(args[1]))<<20)
	rand.Read(data)
	check(os.WriteFile(args[0], data, 0o644))
	fmt.Println(crc32.ChecksumIEEE(data))
}

// hash prints the checksum of what is really on the disk.
func hash(args []string) {
	unix.Sync()
	check(os.WriteFile("/proc/sys/vm/drop_caches", []byte("1"), 0))
	data, err := os.ReadFile(args[0])
	if errors.Is(err, fs.ErrNotExist) {
		fmt.Println("missing")
		return
	}
	fmt.Println(crc32.ChecksumIEEE(must(data, err)))
}

func modules([]string) {
	must(os.OpenFile("/dev/fuse", os.O_RDWR, 0))
	_ = unix.Mount("", "/tmp", "overlay", 0, "") // it has no layers, but the kernel has to ask the module
	netlink := must(unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER))
	getGeneration := []byte{20, 0, 0, 0, unix.NFT_MSG_GETGEN, unix.NFNL_SUBSYS_NFTABLES, unix.NLM_F_REQUEST, 19: 0}
	must(unix.Write(netlink, getGeneration))
	var loaded []string
	for _, name := range []string{"fuse", "overlay", "nf_tables"} {
		if _, err := os.Stat("/sys/module/" + name); err == nil {
			loaded = append(loaded, name)
		}
	}
	fmt.Println(strings.Join(loaded, " "))
}
