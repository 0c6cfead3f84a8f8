package e2e

import (
	"crypto/rand"
	"encoding/json"
	"io/fs"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	it "github.com/forkd-go/forkd/internal/image/imagetest"
	"github.com/forkd-go/forkd/test/testenv"
)

// A draw has one value from each of some generators, by their names.
type draw map[string]string

func parseDraw(t *testing.T, text string) draw {
	t.Helper()
	var d draw
	if err := json.Unmarshal([]byte(text), &d); err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	return d
}

// allDiffer fails unless each named generator gave another value in each draw.
func allDiffer(t *testing.T, what string, draws []draw, generators ...string) {
	t.Helper()
	for _, name := range generators {
		seen := map[string]bool{"": true}
		for i, d := range draws {
			if seen[d[name]] {
				t.Errorf("%s: draw %d from %s gave %q, which is missing or was drawn before", what, i, name, d[name])
			}
			seen[d[name]] = true
		}
	}
}

func forkTwice(t *testing.T, s *client.Sandbox) []*client.Sandbox {
	t.Helper()
	children, err := s.Fork(testenv.Context(t), 2, api.CreateOptions{})
	check(t, err)
	remove(t, children...)
	return children
}

// pythonDraws defines draw, and has used each generator once.
const pythonDraws = `import json, os, random, ssl, tempfile, threading, time, uuid
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
unseeded, seeded = random.Random(), random.Random(1)

def key_share():
    sent = ssl.MemoryBIO()
    try:
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.test").do_handshake()
    except ssl.SSLWantReadError:
        hello = sent.read()
    start = hello.index(bytes.fromhex("003300260024001d0020")) + 10  # the extension, with one X25519 key
    return hello[start:start + 32].hex()

def draw():
    return json.dumps({
        "RAND_bytes": ssl.RAND_bytes(8).hex(), "key share": key_share(), "random": str(random.random()),
        "Random()": str(unseeded.random()), "Random(1)": str(seeded.random()), "numpy": str(np.random.rand()),
        "tempfile": tempfile.mktemp(),
    })

def draw_once_forked(name):
    source = os.uname().nodename
    open("/dev/shm/waiting-" + name, "w").close()
    while os.uname().nodename == source:
        time.sleep(0.1)
    with open("/dev/shm/part-" + name, "w") as f:
        f.write(draw())
    os.rename(f.name, "/dev/shm/drawn-" + name)

draw()`

var pythonGenerators = []string{"RAND_bytes", "key share", "random", "Random()", "numpy", "tempfile"}

func TestInterpretersShareNoRandomState(t *testing.T) {
	t.Parallel()
	ctx, source := testenv.Context(t), python.child(t)
	eval(t, source, pythonDraws)

	// The source is idle. One child is forked again before it has drawn anything.
	children := forkTwice(t, source)
	family := append(forkTwice(t, children[0]), children[0], children[1], source)
	var draws []draw
	for _, s := range family {
		draws = append(draws, parseDraw(t, strings.Trim(eval(t, s, "draw()"), "'")))
		equal(t, "a generator with a seed", draws[len(draws)-1]["Random(1)"], draws[0]["Random(1)"])
	}
	allDiffer(t, "an eval", draws, pythonGenerators...)

	// From here on its heap is large, so each search covers only what was written
	// since the last one.
	eval(t, source, `ballast = [b"x" * (4000 + i % 2) for i in range(6000)]`)
	shared.cli(t, "branch", source.ID, "--tag", untag(t, "searched"))

	// Now it has an eval, a thread and a forked process that all draw as soon as
	// they find themselves in a child.
	evalEnded := make(chan struct{})
	go func() {
		defer close(evalEnded)
		_, _ = source.Eval(ctx, api.EvalRequest{Code: `draw()
if os.fork() == 0:
    draw()
    draw_once_forked("process")
    os._exit(0)
threading.Thread(target=lambda: (draw(), draw_once_forked("thread"))).start()
draw_once_forked("eval")`}) // it ends only when the source is killed
	}()
	sh(t, source, "cd /dev/shm; for name in process thread eval; do until [ -e waiting-$name ]; do sleep 0.1; done; done")
	children = forkTwice(t, source)
	check(t, source.Kill(ctx))
	<-evalEnded
	draws = nil
	for _, s := range children {
		lines := sh(t, s, "cd /dev/shm; for name in process thread eval; do until [ -e drawn-$name ]; do sleep 0.1; done; cat drawn-$name; echo; done")
		for line := range strings.Lines(lines) {
			draws = append(draws, parseDraw(t, line))
		}
	}
	equal(t, "draws by code that was running", len(draws), 6)
	allDiffer(t, "code that was running", draws, pythonGenerators...)
}

// A drawer is a running program that answers each line of its input with a draw
// and that line.
type drawer struct{ pid int }

func startDrawer(t *testing.T, s *client.Sandbox, c api.Command) drawer {
	t.Helper()
	p, err := s.Start(testenv.Context(t), api.ProcessRequest{Command: c, OpenStdin: true})
	check(t, err)
	d := drawer{p.PID}
	d.draw(t, s) // a generator has no state to share until it has been used
	return d
}

func (d drawer) draw(t *testing.T, s *client.Sandbox) draw {
	t.Helper()
	request := rand.Text() + "\n"
	check(t, s.WriteStdin(testenv.Context(t), d.pid, strings.NewReader(request), false))
	output := strings.TrimSuffix(readUntil(t, s, d.pid, 0, request), request)
	return parseDraw(t, output[strings.LastIndex(output, "\n")+1:])
}

func (d drawer) drawInEach(t *testing.T, sandboxes ...*client.Sandbox) []draw {
	t.Helper()
	var draws []draw
	for _, s := range sandboxes {
		draws = append(draws, d.draw(t, s))
	}
	return draws
}

// probeDraws runs outside the cgroup of the agent's commands, as a container does.
var probeDraws = probe("draw", "/sys/fs/cgroup/containers/one")

func TestWipeOnForkMemoryIsWipedInEachRestore(t *testing.T) {
	t.Parallel()
	const kept, wiped = "1111", "1001"
	ctx, source := testenv.Context(t), scratch.child(t)
	program := startDrawer(t, source, probeDraws)

	draws := program.drawInEach(t, append(forkTwice(t, source), source)...)
	allDiffer(t, "a Go program", draws, "crypto/rand")
	equal(t, "the first child's pages", draws[0]["pages"], wiped)
	equal(t, "the second child's pages", draws[1]["pages"], wiped)
	equal(t, "the source's pages", draws[2]["pages"], kept)

	_, err := source.Suspend(ctx)
	check(t, err)
	_, err = source.Resume(ctx)
	check(t, err)
	equal(t, "its pages after a resume", program.draw(t, source)["pages"], wiped)
}

const nodeDraws = `const crypto = require("node:crypto");
require("node:readline").createInterface({ input: process.stdin }).on("line", (request) => {
  const draw = {
    randomBytes: crypto.randomBytes(8).toString("hex"),
    "private key": crypto.generateKeyPairSync("x25519").privateKey.export({ format: "jwk" }).d,
    randomUUID: crypto.randomUUID(),
    randomInt: String(crypto.randomInt(2 ** 47)),
    "Math.random": String(Math.random()),
  };
  crypto.randomBytes(8, (_, bytes) => {
    console.log(JSON.stringify({ ...draw, "randomBytes in the pool": bytes.toString("hex") }), request);
  });
});`

// hostPrograms returns some of the host's programs, in /bin, with their libraries.
func hostPrograms(t *testing.T, names ...string) []it.Entry {
	t.Helper()
	sources := map[string]string{}
	for _, name := range names {
		path, err := exec.LookPath(name)
		if err != nil {
			t.Fatalf("%v: make test-packages installs it", err)
		}
		sources["/bin/"+name] = path
		libraries, err := exec.CommandContext(t.Context(), "ldd", path).Output()
		check(t, err)
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
			sources[library] = library
		}
	}
	// Debian's Node keeps a few of its own modules in files.
	for _, module := range []string{"acorn", "acorn-walk", "cjs-module-lexer", "minimatch", "undici"} {
		_ = filepath.WalkDir("/usr/share/nodejs/"+module, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				sources[path] = path
			}
			return nil // other builds have none
		})
	}
	var entries []it.Entry
	for target, source := range sources {
		entries = append(entries, it.File(target[1:], readFile(t, source)).WithMode(0o755))
	}
	return entries
}

// documentedHook returns the first block of code in a language, from the manual's section on hooks.
func documentedHook(t *testing.T, language string) string {
	t.Helper()
	_, section, _ := strings.Cut(readFile(t, "../../docs/security.md"), "### Generators that need a hook")
	_, rest, _ := strings.Cut(section, "```"+language+"\n")
	block, _, found := strings.Cut(rest, "```")
	if !found {
		t.Fatalf("docs/security.md has no hook in %s", language)
	}
	return block
}

func TestRunningNodesShareNoRandomState(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	files := append(hostPrograms(t, "node", "sh", "sleep"), testenv.Probe(t),
		it.File("draws.js", nodeDraws), it.File("reseed.js", documentedHook(t, "js")))
	image := it.Image{Layers: []it.Layer{it.NewLayer(it.Plain, files...)}}
	tag := untag(t, "node")
	_, err := shared.Build(testenv.Context(t), api.BuildRequest{Tag: tag, Image: image.OCIDir(t), SizeMiB: 512, MemSizeMiB: 256}, nil)
	check(t, err)
	source := shared.child(t, tag, api.CreateOptions{})
	node := startDrawer(t, source, api.Command{Args: []string{"node", "--require", "/reseed.js", "/draws.js"}, Env: map[string]string{"UV_THREADPOOL_SIZE": "1"}})
	goProgram := startDrawer(t, source, probeDraws)

	// Until the hook is installed, nothing calls on either program's half of it.
	family := append(forkTwice(t, source), source)
	allDiffer(t, "by default", node.drawInEach(t, family...), "randomBytes", "randomBytes in the pool", "private key")

	_, err = source.WriteFile(testenv.Context(t), "/etc/forkd/after-fork.d/reseed",
		strings.NewReader(documentedHook(t, "sh")), client.FileOptions{Mode: 0o755})
	check(t, err)
	family = append(forkTwice(t, source), source)
	allDiffer(t, "Node with the hook", node.drawInEach(t, family...), "randomUUID", "randomInt", "Math.random")
	allDiffer(t, "Go with the hook", goProgram.drawInEach(t, family...), "ChaCha8")
}
