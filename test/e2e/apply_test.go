package e2e

import (
	"fmt"
	"testing"

	ct "github.com/forkd-go/forkd/internal/changeset/changesettest"
)

func TestChangesComeHome(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	const (
		start = `echo old >old.py; echo mine >mine.py; echo 1 >both; echo 1 >"$(printf 'caf\351.txt')"; mkdir d; echo 1 >d/f; echo '*.log' >.gitignore`
		work  = `mv old.py new.py; echo 2 >both; rm -r caf* d; printf '\0' >d; chmod 755 d; ln -s new.py link`
	)
	s, repo, clone := python.child(t), ct.Machine(t, start)+ct.Root, ct.Machine(t, start)+ct.Root
	expect := func(dir string, scripts ...string) {
		t.Helper()
		equal(t, dir, ct.Describe(t, dir), ct.Describe(t, ct.Machine(t, scripts...)+ct.Root))
	}
	shared.cli(t, "cp", repo, s.ID+":/project")
	sh(t, s, "cd /project; echo 1 >test.log; "+work)

	patch := shared.try(t, nil, "changes", s.ID, "/project", "--patch")
	contains(t, patch.stdout+patch.stderr, "--- a/both\n+++ b/both\n@@ -1,1 +1,1 @@\n-1\n+2\n")
	ct.Run(t, clone, fmt.Sprintf("git apply '%s'", writeFile(t, t.TempDir()+"/patch", patch.stdout)))
	expect(clone, start, work)

	const mine = "echo edited >mine.py; echo edited >both"
	ct.Run(t, repo, mine)
	got := shared.try(t, nil, "changes", s.ID, "/project", "--apply", repo)
	contains(t, fmt.Sprint(got.status, got.stdout, got.stderr), "1forkd: nothing was applied", `["both"]`, "--force")
	expect(repo, start, mine)

	contains(t, shared.cli(t, "changes", s.ID, "/project", "--apply", repo, "--force"), "M /project/both", "D /project/old.py")
	expect(repo, start, mine, work, "echo 1 >test.log")

	sh(t, s, "cd /project; echo 3 >both; rm test.log")
	shared.cli(t, "changes", s.ID, "/project", "--apply", repo)
	expect(repo, start, mine, work, "echo 3 >both")

	contains(t, shared.try(t, nil, "changes", s.ID, "/project/both", "--apply", repo).stderr, "is not a directory")
	contains(t, shared.try(t, nil, "changes", s.ID, "--apply", repo).stderr, "need a PATH")
	equal(t, "the changes to the history", shared.try(t, nil, "changes", s.ID, "/.forkd-sync").stdout, "")
}

// The snapshot has the directory, so the starting point is the fork.
func TestChangesSinceTheForkComeHome(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	s, repo := python.child(t), t.TempDir()+"/repo"
	shared.cli(t, "cp", s.ID+":/repo", repo)
	sh(t, s, "cd /repo; rm answer; touch test.sh")
	writeFile(t, repo+"/test.sh", "mine")
	equal(t, "the changes", shared.cli(t, "changes", s.ID, "/repo", "--apply", repo), "D /repo/answer")
	equal(t, "the files", listing(t, repo), "/test.sh 4\n")
}

func TestARefusedLinkComesHomeOnARetry(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	s, repo := python.child(t), ct.Machine(t, "mkdir d; echo 1 >d/f")+ct.Root
	shared.cli(t, "cp", repo, s.ID+":/project")
	sh(t, s, "cd /project; rm -r d; ln -s /etc d")
	contains(t, shared.try(t, nil, "changes", s.ID, "/project", "--apply", repo).stderr, "--outside-links")
	equal(t, "the files", listing(t, repo), "/d/f 2\n")
	shared.cli(t, "changes", s.ID, "/project", "--apply", repo, "--outside-links")
	equal(t, "the link", ct.Run(t, repo, "readlink d"), "/etc\n")
}

func TestAnUploadNeedsNoRecord(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	s := python.child(t)
	sh(t, s, "touch /.forkd-sync") // a file is in the way of the record
	shared.cli(t, "cp", ct.Machine(t, "echo 1 >f")+ct.Root, s.ID+":/project")
	equal(t, "the file", get(t, s, "/project/f"), "1\n")
}
