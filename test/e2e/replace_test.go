package e2e

import (
	"testing"

	"github.com/forkd-go/forkd/test/testenv"
)

func TestABuildReplacesABranchOnlyIfAsked(t *testing.T) {
	onOneEngine(t)
	const tag = "saved-work"
	source := scratch.child(t)
	shared.cli(t, "branch", source.ID, "--tag", tag)
	branchedFrom := func() string {
		snapshot, err := shared.Snapshot(testenv.Context(t), tag)
		check(t, err)
		return snapshot.BranchedFrom
	}
	link := []string{"snapshot-diff", "--from", scratch.tag, "--tag", tag}
	for _, build := range [][]string{
		link,
		{"from-image", scratchImage(t).DockerArchive(t), "--tag", tag},
		{"snapshot", "--rootfs", "unread.ext4", "--tag", tag},
	} {
		got := shared.try(t, nil, build...)
		equal(t, build[0]+" failed", got.status != 0, true)
		testenv.Contains(t, got.stderr, "is a branch of sandbox "+source.ID, "--replace")
	}
	equal(t, "the tag's source after the refusals", branchedFrom(), source.ID)

	shared.cli(t, append(link, "--replace")...)
	equal(t, "the tag's source after --replace", branchedFrom(), "")
	shared.cli(t, link...) // what was built needs no flag
	shared.cli(t, "rmi", tag)
}
