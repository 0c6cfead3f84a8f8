package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	ct "github.com/forkd-go/forkd/internal/changeset/changesettest"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestOutputsMayNotOverlapInputs(t *testing.T) {
	dir := t.TempDir()
	ct.Run(t, dir, `mkdir -p patches/deep cases/a results/0/data results/b.patch shared linked
touch patches/a.patch b.patch results/b.patch/real
ln -s patches alias; ln -s patches/deep deep; ln -s ../cases linked/a.patch
ln -s results/b.patch/real inward.patch; ln -s ../../b.patch results/b.patch/hop; ln -s results/b.patch/hop chain`)
	t.Chdir(dir)
	before := ct.Describe(t, dir)
	for _, c := range []struct {
		out, volume string
		inputs      []string
		overlaps    string
	}{
		{out: "patches", inputs: []string{"patches/a.patch"}, overlaps: "the input patches/a.patch"},
		{out: "./cases/../patches/", inputs: []string{dir + "/patches/a.patch"}, overlaps: "a.patch"},
		{out: "alias", inputs: []string{"patches/a.patch"}, overlaps: "a.patch"},
		{out: "patches", inputs: []string{"alias/a.patch"}, overlaps: "a.patch"},
		{out: "deep/..", inputs: []string{"patches/a.patch"}, overlaps: "a.patch"},
		{out: "cases/a/new/out", inputs: []string{"cases/a"}, overlaps: "cases/a"},
		{out: "out", inputs: []string{"."}, overlaps: "the input ."},
		{out: "linked", inputs: []string{"patches/a.patch", "cases/a"}, overlaps: "cases/a"},
		{out: "results", inputs: []string{"b.patch", "inward.patch"}, overlaps: "inward.patch"},
		{out: "results", inputs: []string{"b.patch", "chain"}, overlaps: "chain"},
		{out: "shared/out", volume: "shared", overlaps: "the volume"},
		{out: "results", volume: "results/0/data", overlaps: "the volume"},
		{out: "results", inputs: []string{"patches/a.patch", "cases/a"}, volume: "shared"},
		{out: ".", inputs: []string{"patches/a.patch"}},
	} {
		f := fanOut{n: 1, out: c.out, inputs: c.inputs, collect: []string{"."}}
		if c.volume != "" {
			f.options.Volumes = []api.Volume{{HostPath: filepath.Join(dir, c.volume), GuestPath: "/mnt"}}
		}
		err := f.prepareOut(t.Context(), f.jobs())
		if c.overlaps == "" {
			testenv.Check(t, err)
		} else {
			testenv.Contains(t, fmt.Sprint(c, ": ", err), "overlaps")
			testenv.Contains(t, fmt.Sprint(err), c.overlaps)
		}
	}
	testenv.Equal(t, "the files", ct.Describe(t, dir), before)
}

func TestOnlyAnEarlierResultIsReplaced(t *testing.T) {
	dir := t.TempDir()
	ct.Run(t, dir, "mkdir -p specs/src src")
	t.Chdir(dir)
	f := fanOut{out: ".", inputs: []string{"specs/src"}}
	prepare := func(collect ...string) error {
		f.collect = collect
		return f.prepareOut(t.Context(), f.jobs())
	}
	testenv.Check(t, prepare("."))

	ct.Run(t, dir, "echo mine >src/main.go")
	testenv.Contains(t, fmt.Sprint(prepare("log", ".")), "src is not the result")
	testenv.Contains(t, fmt.Sprint(prepare("/repo/main.go")), "src/main.go is not the result")
	testenv.Check(t, prepare("log"))

	testenv.Check(t, f.markCollected("src"))
	testenv.Check(t, prepare("main.go", "."))

	ct.Run(t, dir, "mv src old; mkdir src; echo mine >src/main.go")
	testenv.Contains(t, fmt.Sprint(prepare(".")), "src is not the result")
}

func TestAJobsDirectoryIsBelowOut(t *testing.T) {
	dir := t.TempDir()
	ct.Run(t, dir, "mkdir -p parent/here")
	t.Chdir(dir + "/parent/here")
	jobs := (&fanOut{inputs: []string{".", ".."}}).jobs()
	testenv.Equal(t, "the names", jobs[0].name+" "+jobs[1].name, "here parent")
}

func TestOnlyACompleteResultReplacesAnEarlierOne(t *testing.T) {
	dir := t.TempDir()
	result, broken := dir+"/result", errors.New("the copy broke off")
	collect := func(script string, failure error) (bool, error) {
		return replaceResult(result, func(draft string) error {
			ct.Run(t, dir, fmt.Sprintf("draft='%s'; %s", draft, script))
			if errors.Is(failure, client.ErrOutsideLinks) {
				return fmt.Errorf("%w %s: [up]", failure, draft)
			}
			return failure
		})
	}
	expect := func(want string) {
		t.Helper()
		testenv.Equal(t, "the files", ct.Run(t, dir, "find . -mindepth 1 | LC_ALL=C sort | xargs"), want+"\n")
	}

	_, err := collect(`mkdir "$draft"; touch "$draft/first"; chmod 555 "$draft"`, nil)
	testenv.Check(t, err)
	expect("./result ./result/first")

	replaced, err := collect(`mkdir "$draft"; touch "$draft/half"`, broken)
	testenv.Equal(t, "replaced", replaced, false)
	testenv.Contains(t, fmt.Sprint(err), broken.Error(), "earlier run")
	expect("./result ./result/first")

	replaced, err = collect(`mkdir "$draft"; touch "$draft/second"`, client.ErrOutsideLinks)
	testenv.Equal(t, "replaced", replaced && errors.Is(err, client.ErrOutsideLinks), true)
	testenv.Contains(t, fmt.Sprint(err), result+": [up]")
	expect("./result ./result/second")

	_, err = collect(`echo third >"$draft"`, nil)
	testenv.Check(t, err)
	expect("./result")
	content, err := os.ReadFile(result)
	testenv.Check(t, err)
	testenv.Equal(t, "the result", string(content), "third\n")
}
