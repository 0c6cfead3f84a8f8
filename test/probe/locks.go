package main

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func init() {
	commands["lock"] = lock
	commands["await-lock"] = awaitLock
	commands["increment"] = increment
}

// lock holds a flock and a POSIX lock, and at the end says whether a write works.
func lock(args []string) {
	f := must(os.OpenFile(args[0], os.O_RDWR, 0))
	check(unix.Flock(int(f.Fd()), unix.LOCK_EX))
	check(unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
	<-begun()
	_, err := unix.Write(int(f.Fd()), []byte("held"))
	fmt.Println(err)
}

// awaitLock caches a file, waits for both its locks, and prints what it then holds.
func awaitLock(args []string) {
	f, text := must(os.OpenFile(args[0], os.O_RDWR, 0)), make([]byte, 4)
	must(f.ReadAt(text, 0))
	finish := begun()
	check(unix.Flock(int(f.Fd()), unix.LOCK_EX))
	check(unix.FcntlFlock(f.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK}))
	must(f.ReadAt(text, 0))
	<-finish
	fmt.Println(string(text))
}

// increment appends 100 long lines to "log" with no lock. It then adds 100 to the
// first byte of "counter", through a shared mapping and under a lock. Last, it
// locks and closes a file of its own many times.
func increment(args []string) {
	check(os.Chdir(args[0]))
	log := must(os.OpenFile("log", os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o644))
	counter := must(os.OpenFile("counter", os.O_RDWR, 0))
	mapped := must(unix.Mmap(int(counter.Fd()), 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	<-begun()
	for range 100 {
		must(log.WriteString(strings.Repeat(args[1], 3000) + "\n"))
	}
	for range 100 {
		check(unix.FcntlFlock(counter.Fd(), unix.F_OFD_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK}))
		mapped[0]++
		check(unix.FcntlFlock(counter.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}))
	}
	for range 100 { // close(2) returns before the agent hears of it
		f := must(os.Open("own-" + args[1]))
		check(unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB))
		check(f.Close())
	}
	fmt.Println("done")
}
