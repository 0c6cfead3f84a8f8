package reseed

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A subject is a real Python process, which prints the value of each line that it is sent.
type subject struct {
	t      *testing.T
	pid    int
	input  io.Writer
	output *bufio.Reader
}

func startSubject(t *testing.T, setup string) subject {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "/usr/bin/python3", "-Bu", "-c", setup+"\nimport sys\nfor line in sys.stdin: print(eval(line))")
	cmd.Dir, cmd.Stderr = "../interp", os.Stderr
	input, err := cmd.StdinPipe()
	check(t, err)
	output, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	s := subject{t, cmd.Process.Pid, input, bufio.NewReader(output)}
	s.eval("'started'")
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s subject) eval(code string) string {
	s.t.Helper()
	_, err := fmt.Fprintln(s.input, code)
	check(s.t, err)
	line, err := s.output.ReadString('\n')
	check(s.t, err)
	return strings.TrimSpace(line)
}

func (s subject) expect(code, want string) {
	s.t.Helper()
	if got := s.eval(code); got != want {
		s.t.Errorf("%s is %s, want %s", code, got, want)
	}
}

// snapshot stops the process, prepares a plan, passes it to use, and lets the process go on.
func (s subject) snapshot(python Python, use func(*Plan) error) {
	s.t.Helper()
	check(s.t, unix.Kill(s.pid, unix.SIGSTOP))
	check(s.t, unix.Waitid(unix.P_PID, s.pid, new(unix.Siginfo), unix.WSTOPPED, nil))
	plan, err := Prepare([]int{s.pid}, python, time.Now().Add(time.Minute))
	check(s.t, err)
	defer plan.Close()
	check(s.t, use(&plan))
	check(s.t, unix.Kill(s.pid, unix.SIGCONT))
}

func asChild(plan *Plan) error { return plan.Apply(Restore{Forked: true}) }

func asSource(plan *Plan) error {
	plan.Abandon()
	return asChild(plan)
}

// reseeds draws from OpenSSL, and returns how often its primary DRBG has been
// seeded. That DRBG is made in the pool's thread, so it lies in a thread's arena.
const opensslSubject = `import ctypes, ssl
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
crypto = ctypes.CDLL("libcrypto.so.3")
crypto.RAND_get0_primary.restype = c_void_p
class Param(ctypes.Structure):
    _fields_ = [("key", c_char_p), ("type", c_uint), ("data", c_void_p), ("size", c_size_t), ("returned", c_size_t)]
def reseeds():
    ssl.RAND_bytes(8)
    count = c_uint()
    params = (Param * 2)(Param(b"reseed_counter", 2, ctypes.addressof(count), 4, 0))
    assert crypto.EVP_RAND_CTX_get_params(c_void_p(crypto.RAND_get0_primary(None)), params)
    return count.value
pool = ThreadPoolExecutor(1)
first = pool.submit(reseeds).result()
reseeds()`

func TestOpenSSLReseedsOnceAfterEachSnapshot(t *testing.T) {
	s := startSubject(t, opensslSubject)
	s.expect("reseeds() - first", "0")
	s.snapshot(Python{}, asSource)
	s.expect("reseeds() - first, reseeds() - first", "(1, 1)")
	s.snapshot(Python{}, asSource)
	s.snapshot(Python{}, asSource)
	s.expect("pool.submit(reseeds).result() - first, reseeds() - first", "(2, 2)")
}

func TestOpenSSLReseedsInALargeHeap(t *testing.T) {
	s := startSubject(t, "ballast = [b'x' * (4000 + i % 2) for i in range(10_000)]\n"+opensslSubject)
	for round := 1; round <= 3; round++ {
		s.snapshot(Python{}, asSource)
		s.expect("reseeds() - first", strconv.Itoa(round))
	}
}

// Each decoy is a copy of a real DRBG with one thing wrong.
func TestMemoryThatOnlyResemblesADRBGIsLeftAlone(t *testing.T) {
	s := startSubject(t, opensslSubject+`
import os, struct
drbg = c_void_p.from_address(crypto.RAND_get0_primary(None) + 8).value
real = ctypes.string_at(drbg, 256)
limits = real.index(struct.pack("QQ", 256, 1 << 16))
def copy(offset, data):
    return bytearray(real[:offset] + data + real[offset + len(data):] + bytes(1024))
decoys = [copy(0, bytes(32)), copy(limits - 8, struct.pack("i", os.getpid() + 1)), copy(limits + 56, bytes(8))]
before = [decoy.hex() for decoy in decoys]
exact = copy(0, b"")`)
	s.snapshot(Python{}, asChild)
	s.expect("[decoy.hex() for decoy in decoys] == before", "True")
	s.expect("exact[limits - 8:limits - 4].hex()", "00000000") // so the search did pass their way
}

func TestWipeOnForkPagesAreWipedOnlyInACopy(t *testing.T) {
	s := startSubject(t, `import mmap
memory = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
memory.madvise(18, 4096, (1 << 30) - 8192)  # MADV_WIPEONFORK
marks = [4095, 4096, 1 << 29, (1 << 30) - 4097, (1 << 30) - 4096]
for mark in marks: memory[mark] = 1
def resident_mib(): return int(open("/proc/self/statm").read().split()[1]) >> 8`)
	s.snapshot(Python{}, asSource)
	s.expect("[memory[mark] for mark in marks]", "[1, 1, 1, 1, 1]")
	s.snapshot(Python{}, asChild)
	s.expect("[memory[mark] for mark in marks], resident_mib() < 100", "([1, 0, 0, 0, 1], True)")
}

func TestPythonKeysAreReplaced(t *testing.T) {
	s := startSubject(t, `import forkd_generators, random
forkd_generators.install()
import numpy as np
random.seed(1)
unseeded, seeded, restored = random.Random(), random.Random(1), random.Random()
restored.setstate(seeded.getstate())
for _ in range(10_000): random.Random()  # each frees its slot
late = random.Random()
# This one's callback is cut short, as by a KeyboardInterrupt, and a seeded one may get its memory.
untrack, doomed = forkd_generators.untrack, random.Random()
forkd_generators.untrack = lambda _: None
del doomed
seeded = random.Random(1)
forkd_generators.untrack = untrack
def keys():
    return [g.getstate() for g in (random, unseeded, late, seeded, restored)] + [np.random.get_state()[1].tobytes()]
last = keys()
def changed():
    global last
    before, last = last, keys()
    names = "random unseeded late seeded restored numpy".split()
    return " ".join(name for name, a, b in zip(names, before, last) if a != b)`)
	python := Python{PID: s.pid}
	var token []byte
	_, err := fmt.Sscanf(s.eval("'%d %s' % (forkd_generators.table.buffer_info()[0], forkd_generators.table_location()[16:].hex())"), "%d %x", &python.Table, &token)
	check(t, err)
	s.snapshot(python, asChild)
	s.expect("changed()", "") // the token is wrong

	copy(python.Token[:], token)
	s.snapshot(python, asChild)
	s.expect("changed()", "random unseeded late numpy")
	s.snapshot(python, func(plan *Plan) error { return plan.Apply(Restore{}) })
	s.expect("changed()", "unseeded late")

	// A handler could run before the interpreter reads its request to reseed.
	s.eval("(signal := __import__('signal')).signal(signal.SIGALRM, print)")
	s.snapshot(python, func(plan *Plan) error { return plan.Apply(Restore{Forked: true, PythonNotified: true}) })
	s.expect("changed()", "random unseeded late numpy")
}

func TestPrepareReportsADeadlineAndSkipsAnEndedProcess(t *testing.T) {
	ended := exec.Command("true")
	check(t, ended.Run())
	pids := []int{ended.Process.Pid}
	if _, err := Prepare(pids, Python{}, time.Now().Add(time.Minute)); err != nil {
		t.Errorf("a process that has ended: %v", err)
	}
	if _, err := Prepare(pids, Python{}, time.Now().Add(-time.Second)); err == nil {
		t.Error("a deadline that has passed gave no error")
	}
}
