package main

import (
	"bufio"
	cryptorand "crypto/rand"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// draw prints a line of JSON for each line of its input, with a value from each
// of Go's generators and the state of its MADV_WIPEONFORK memory. It first moves
// to the cgroup that is its argument, and it answers the hook in docs/security.md.
func draw(args []string) {
	check(os.MkdirAll(args[0], 0o755))
	check(os.WriteFile(args[0]+"/cgroup.procs", []byte("0"), 0))

	// The outer pages are ordinary memory, and the middle one is never touched.
	memory := mapPages(5)
	check(unix.Madvise(memory[pageSize:4*pageSize], unix.MADV_WIPEONFORK))
	marks := []int{pageSize - 1, pageSize, 4*pageSize - 1, 4 * pageSize}
	mark := func() {
		for _, offset := range marks {
			memory[offset] = 1
		}
	}
	mark()

	source := rand.NewChaCha8(newSeed())
	hookFile := "/run/reseed/" + strconv.Itoa(os.Getpid())
	hook := make(chan os.Signal, 1)
	signal.Notify(hook, unix.SIGUSR2)
	check(os.MkdirAll("/run/reseed", 0o755))
	check(os.WriteFile(hookFile, nil, 0o644))

	requests := make(chan string)
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			requests <- lines.Text()
		}
	}()
	for {
		select {
		case <-hook:
			source.Seed(newSeed())
			check(os.WriteFile(hookFile, []byte("done"), 0o644))
		case request := <-requests:
			var pages strings.Builder
			for _, offset := range marks {
				fmt.Fprint(&pages, memory[offset])
			}
			mark()
			fmt.Printf("%s %s\n", must(json.Marshal(map[string]string{
				"pages":       pages.String(),
				"crypto/rand": cryptorand.Text(),
				"ChaCha8":     strconv.FormatUint(source.Uint64(), 10),
			})), request)
		}
	}
}

func newSeed() (seed [32]byte) {
	cryptorand.Read(seed[:])
	return seed
}
