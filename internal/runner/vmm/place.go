package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A Place is how the paths of one process's files start. A sandbox's folder
// can have several, as its next machine starts before its last one ends.
type Place string

const (
	socketSuffix = ".sock"
	logSuffix    = ".log"
	endedSuffix  = ".ended"
	oomSuffix    = ".oom"
	diskSuffix   = ".disk"
	writesSuffix = ".writes" // a durable disk, in disk.Format
)

// Places returns those in a folder at which a process was started.
func Places(dir string) (places []Place) {
	entries, _ := os.ReadDir(dir) // a folder that has gone has none
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), socketSuffix); ok {
			places = append(places, Place(filepath.Join(dir, name)))
		}
	}
	return places
}

// Clear removes the files and the cgroup of a process that has ended.
func (at Place) Clear() {
	os.Remove(at.VolumeJournal())
	os.Remove(string(at) + endedSuffix)
	os.Remove(string(at) + oomSuffix)
	os.Remove(string(at) + writesSuffix)
	at.removeGroup()
	os.Remove(string(at) + diskSuffix) // if a daemon died before it could unlink that
	os.Remove(string(at) + logSuffix)
	os.Remove(string(at) + socketSuffix)
}

// VolumeJournal is where daemons note the changes that the guest has made to its volumes.
func (at Place) VolumeJournal() string { return string(at) + ".volumes" }

// Log returns the console log.
func (at Place) Log() ([]byte, error) { return os.ReadFile(string(at) + logSuffix) }

// Failure explains, from its cgroup or its log, why the process ended.
func (at Place) Failure() error {
	if err := at.overLimit(); err != nil {
		return err
	}
	if at.outOfMemory() {
		return errOutOfMemory
	}
	return fmt.Errorf("the machine has stopped%s", at.LogSummary())
}

var tellingWords = []string{"forkd-vmm: ", "forkd-guest: ", "Kernel panic", "panic: ", "fatal error: "}

// LogSummary returns the lines of the console log that best explain a failure,
// ready to follow a message. It is empty if the log is.
func (at Place) LogSummary() string {
	log, _ := at.Log()
	var all, telling []string
	for line := range strings.Lines(string(log)) {
		line = strings.TrimSpace(strings.Map(printable, line[:min(len(line), 2500)]))
		if slices.ContainsFunc(tellingWords, func(word string) bool { return strings.Contains(line, word) }) {
			telling = append(telling, line)
		}
		if line != "" {
			all = append(all, line)
		}
	}
	if len(telling) == 0 {
		telling = all
	}
	if len(telling) == 0 {
		return ""
	}
	return "; its console says: " + strings.Join(telling[max(0, len(telling)-4):], " | ")
}

func printable(r rune) rune {
	if strconv.IsPrint(r) {
		return r
	}
	return ' '
}
