package interp

import (
	"testing"

	"github.com/forkd-go/forkd/internal/guest/proto"
)

func evaluate(t *testing.T, in *Interpreter, code string) string {
	t.Helper()
	got, err := in.Eval(new(recorder), proto.Eval{Code: code})
	if err != nil || got.Result == nil {
		t.Fatalf("%s: %+v, %v", code, got, err)
	}
	return *got.Result
}

// peek returns what each generator would give next, by drawing in a copy of the
// process. The C library's fork runs none of Python's own handlers.
const peekSource = `import ctypes, os, random, sqlite3, tempfile
import numpy as np
database = sqlite3.connect(":memory:")
unseeded, seeded = random.Random(), random.Random(1)
draws = {
    "random": random.random,
    "unseeded": lambda: unseeded.gauss(0, 1),
    "seeded": seeded.random,
    "numpy": np.random.rand,
    "tempfile": tempfile._get_candidate_names().rng.random,
    "sqlite": lambda: database.execute("select random()").fetchone(),
}
for draw in draws.values(): draw()

def peek():
    reader, writer = os.pipe()
    if ctypes.PyDLL(None).fork() == 0:
        os.write(writer, repr({name: draw() for name, draw in draws.items()}).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    with open(reader) as f:
        return eval(f.read())

def changed():
    global last
    before, last = last, peek()
    return " ".join(name for name in draws if before[name] != last[name])

last = peek()
changed()`

func TestWhichGeneratorsAreReseeded(t *testing.T) {
	t.Parallel()
	in := newInterpreter(t)
	expect := func(when, want string) {
		t.Helper()
		if got := evaluate(t, in, "changed()"); got != "'"+want+"'" {
			t.Errorf("%s: %s changed, want '%s'", when, got, want)
		}
	}
	evaluate(t, in, peekSource)
	expect("with no fork", "")
	in.Refresh([]string{"A=1"}, true)
	expect("after a fork", "random unseeded numpy tempfile sqlite")
	in.Reseed()
	expect("after a resume", "random unseeded tempfile sqlite")

	evaluate(t, in, "random.seed(1), changed()")
	in.Reseed()
	expect("after a seed and a resume", "unseeded tempfile sqlite")
	in.Refresh([]string{"A=1"}, true)
	expect("after a seed and a fork", "random unseeded numpy tempfile sqlite")
}

// libuuid on its own gives one clock sequence again and again.
func TestUUID1KeepsNoClockSequence(t *testing.T) {
	got := evaluate(t, newInterpreter(t), `import uuid
drawn = [uuid.uuid1() for _ in range(100)]
len({u.clock_seq for u in drawn}) > 50, {(u.version, u.variant == uuid.RFC_4122) for u in drawn}`)
	if want := "(True, {(1, True)})"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
