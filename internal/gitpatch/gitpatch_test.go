package gitpatch

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
	ct "github.com/forkd-go/forkd/internal/changeset/changesettest"
	"github.com/forkd-go/forkd/internal/tartree"
	"github.com/forkd-go/forkd/test/testenv"
)

var check = testenv.Check

func patchOf(t *testing.T, c *changeset.Comparison) string {
	t.Helper()
	var patch strings.Builder
	check(t, Write(t.Context(), &patch, c, false))
	return patch.String()
}

// git runs a git command in dir, with a patch as its input.
func git(t *testing.T, dir, args, patch string) string {
	t.Helper()
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	file := t.TempDir() + "/patch"
	check(t, os.WriteFile(file, []byte(patch), 0o600))
	return ct.Run(t, dir, fmt.Sprintf("git %s <'%s'", args, file))
}

var cases = map[string]struct{ start, change string }{
	"text": {"seq 100 >f; seq 3 >gone", "sed -i '2d; 50s/$/!/; 99a new' f; rm gone; mkdir d; seq 2 >d/new"},
	"line ends": {`printf a >a; printf 'b\n' >b; printf 'c\r\nd\r\n' >c; printf '\351\n\n' >d`,
		`printf 'a\n' >a; printf b >b; printf 'c\r\ne\r\n' >c; printf '\352\n\n' >d`},
	"lines like a patch": {`printf '%s\n' '-- a/x' '++ b/x' '\ No newline' >f`, `printf '%s\n' '++ b/y' '@@ -1 +1 @@' 'diff --git a/x b/x' >f`},
	"empty files":        {"touch gone filled; echo 1 >emptied", "rm gone; touch new; echo 1 >filled; : >emptied"},
	"binary": {`printf 'a\0b' >f; printf '\0' >gone; echo 1 >text`,
		`{ printf '\0'; seq 3000; } >f; rm gone; printf '\0\1' >new; printf '\0' >text`},
	"modes": {"echo 1 >f; echo 1 >g; echo 1 >h; chmod 755 g h", "chmod 755 f; chmod 644 g; echo 2 >g; echo 2 >h; echo 1 >new; chmod 755 new"},
	"links": {"ln -s a moved; ln -s a gone; ln -s a file; echo 1 >link", "ln -sf b moved; rm gone file; echo 1 >file; ln -sf a link; ln -s a new"},
	"types": {"mkdir d l; echo 1 >d/f; echo 1 >l/f; echo 1 >f", "rm -r d f l; echo 2 >d; mkdir f; echo 2 >f/g; ln -s f l"},
	"odd names": {`for n in 'a b' 'end ' 'q"\' "$(printf 'caf\351')" "$(printf 't\tn\nx')" é; do echo 1 >"$n"; echo 1 >"m$n"; : >"gone$n"; done`,
		`rm gone*; chmod 755 m*; for n in [!m]*; do echo 2 >"$n"; echo 3 >"new$n"; done`},
}

func TestGitAppliesThePatch(t *testing.T) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			start, guest, local := ct.Machine(t, c.start), ct.Machine(t, c.start, c.change), ct.Machine(t, c.start)+ct.Root
			patch := patchOf(t, ct.Compare(t, start, guest))
			git(t, local, "apply", patch)
			testenv.Equal(t, "the tree", ct.Describe(t, local), ct.Describe(t, guest+ct.Root))
		})
	}
}

func TestAPatchCanBeReversed(t *testing.T) {
	start, change := cases["text"].start+";"+strings.ReplaceAll(cases["binary"].start, "gone", "old"), "seq 7 >text; printf '\\0\\2' >f; rm gone old"
	before, guest := ct.Machine(t, start), ct.Machine(t, start, change)
	git(t, guest+ct.Root, "apply -R", patchOf(t, ct.Compare(t, before, guest)))
	testenv.Equal(t, "the tree", ct.Describe(t, guest+ct.Root), ct.Describe(t, before+ct.Root))
}

func TestGitMergesThePatchWithALocalEdit(t *testing.T) {
	const start, theirs, mine = "seq 9 >f", "sed -i s/4/theirs/ f", "sed -i s/6/mine/ f"
	local := ct.Machine(t, start) + ct.Root
	git(t, local, "init -q", "")
	ct.Run(t, local, "git add f; "+mine+"; git add f")
	git(t, local, "apply --3way", patchOf(t, ct.Compare(t, ct.Machine(t, start), ct.Machine(t, start, theirs))))
	testenv.Equal(t, "the file", ct.Run(t, local, "xargs <f"), "1 2 3 theirs 5 mine 7 8 9\n")
}

func TestAPatchAgainstAnUpload(t *testing.T) {
	for name, c := range cases {
		for _, cached := range []bool{true, false} {
			t.Run(fmt.Sprint(name, "/cached=", cached), func(t *testing.T) {
				start, guest, local := ct.Machine(t), ct.Machine(t, c.start, c.change), ct.Machine(t, c.start)+ct.Root
				comparison, cache := ct.New(t, start, guest), changeset.NewCache(t.TempDir())
				if cached {
					cache = comparison.Cache
				}
				var stream bytes.Buffer
				check(t, tartree.Pack(&stream, local))
				upload, err := changeset.ScanUpload(&stream, cache)
				check(t, err)
				history := changeset.NewHistory()
				history.AddUpload(ct.Root, upload, false)
				check(t, comparison.UseHistories(local, nil, changeset.Histories{changeset.HistoryName(local, ct.Root): history}))

				patch := patchOf(t, ct.Finish(t, comparison, nil, ct.Listing(t, guest)))
				git(t, local, "apply", patch)
				testenv.Equal(t, "the tree", ct.Describe(t, local), ct.Describe(t, guest+ct.Root))
				if name == "text" {
					testenv.Equal(t, "whether the patch shows lines", strings.Contains(patch, "-50\n+50!\n"), cached)
				}
			})
		}
	}
}

// Git itself says which files the rules leave, from the repository's root and from below it.
func TestIgnoredFilesAreLeftOut(t *testing.T) {
	guest := ct.Machine(t, `mkdir -p build src/build src/gen docs/a/b
printf '%s\n' '*.o' '!keep.o' '/repo/build/' '!repo/build/back' '!src' '**/docs/**/*.tmp' '[!a].c' '# comment' >../.gitignore
printf '%s\n' 'gen/*' '!gen/.keep' '!local.o' >src/.gitignore
for f in a.o keep.o build/x build/back src/build/x src/x.o src/local.o src/gen/x src/gen/.keep docs/a/b/x.tmp x.tmp a.c b.c; do echo 1 >$f; done`)
	git(t, guest, "init -q", "")
	want := git(t, guest+ct.Root, "ls-files --others --exclude-standard", "")
	ct.Run(t, guest+ct.Root, "mkdir -p docs/.git; echo 1 >docs/.git/config")
	local := t.TempDir()
	git(t, local, "apply", patchOf(t, ct.Compare(t, ct.Machine(t), guest)))
	testenv.Equal(t, "the files", ct.Run(t, local, "find . -type f | cut -c3- | LC_ALL=C sort"), want)
}

func TestWhatAPatchCannotHoldIsRefusedBeforeItStarts(t *testing.T) {
	for script, want := range map[string]api.Code{
		"ln -s ../outside z":     api.CodeInvalid,
		"truncate -s 33554433 z": api.CodeTooLarge,
	} {
		var patch bytes.Buffer
		err := Write(t.Context(), &patch, ct.Compare(t, ct.Machine(t), ct.Machine(t, "echo 1 >a", script)), false)
		testenv.Equal(t, script, fmt.Sprint(api.CodeOf(err), patch.Len()), fmt.Sprint(want, 0))
		testenv.Contains(t, err.Error(), `["z"]`)
		testenv.Contains(t, patchOf(t, ct.Compare(t, ct.Machine(t), ct.Machine(t, "echo z >.gitignore", script))), "+z\n")
	}
	var patch strings.Builder
	check(t, Write(t.Context(), &patch, ct.Compare(t, ct.Machine(t), ct.Machine(t, "ln -s ../outside z")), true))
	testenv.Contains(t, patch.String(), "new file mode 120000", "+../outside")
}
