package e2e

import (
	"fmt"
	"os"
	"testing"
)

func TestCollectLosesNothing(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	dir := t.TempDir()
	patch := writeFile(t, dir+"/patches/a.patch", "precious")
	fork := func(out string, command ...string) outcome {
		args := []string{"fork", "--tag", python.ready(t), "--each", dir + "/patches/*.patch", "--cwd", "/mnt", "--collect", ".", "--out", out, "--"}
		return shared.try(t, nil, append(args, command...)...)
	}
	got := fork(dir+"/patches", "true")
	contains(t, fmt.Sprint(got.status, got.stderr), "1forkd: the output "+patch+" overlaps the input "+patch)
	equal(t, "the patch", readFile(t, patch), "precious")

	mine := writeFile(t, dir+"/mine/a.patch/source", "precious")
	contains(t, fork(dir+"/mine", "true").stderr, "is not the result of an earlier --collect")
	equal(t, "the user's file", readFile(t, mine), "precious")

	equal(t, "the first status", fork(dir+"/out", "touch", "earlier").status, 0)
	contains(t, fork(dir+"/out", "rmdir", "/mnt").stderr, "still the result of an earlier run")
	equal(t, "the results after a failure", listing(t, dir+"/out/a.patch"), "/earlier 0\n")
	equal(t, "the status", fork(dir+"/out", "touch", "later").status, 0)
	equal(t, "the results", listing(t, dir+"/out/a.patch"), "/later 0\n")
	entries, err := os.ReadDir(dir + "/out")
	check(t, err)
	equal(t, "the entries of --out, with the directory of markers", len(entries), 2)
}
