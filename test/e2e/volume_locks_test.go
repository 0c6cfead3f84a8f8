package e2e

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestVolumeLocksAndAppendsAcrossSandboxes(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, dir := testenv.Context(t), t.TempDir()
	for name, text := range map[string]string{"file": "none", "counter": "\x00", "own-a": "", "own-b": ""} {
		writeFile(t, dir+"/"+name, text)
	}
	source := shared.child(t, scratch.ready(t), api.CreateOptions{Volumes: []api.Volume{{HostPath: dir, GuestPath: "/v"}}})
	holder, err := source.Start(ctx, api.ProcessRequest{Command: probe("lock", "/v/file"), OpenStdin: true})
	check(t, err)
	readUntil(t, source, holder.PID, 0, "begun")
	release := func(s *client.Sandbox, verdict string) {
		check(t, s.WriteStdin(ctx, holder.PID, strings.NewReader("\n"), false))
		readUntil(t, s, holder.PID, 0, verdict)
	}
	shared.cli(t, "suspend", source.ID)
	shared.cli(t, "resume", source.ID)
	onHost, err := os.Open(dir + "/file")
	check(t, err)
	defer onHost.Close()
	equal(t, "the host's flock after a resume", unix.Flock(int(onHost.Fd()), unix.LOCK_SH|unix.LOCK_NB), error(unix.EAGAIN))

	shared.cli(t, "branch", source.ID, "--tag", "holding-locks")
	shared.cli(t, "rollback", source.ID, "--tag", "holding-locks")
	shared.cli(t, "rmi", "holding-locks")
	equal(t, "the host's flock after a rollback", unix.Flock(int(onHost.Fd()), unix.LOCK_SH|unix.LOCK_NB), error(unix.EAGAIN))

	children, err := source.Fork(ctx, 1, api.CreateOptions{})
	check(t, err)
	remove(t, children...)
	child := children[0]
	release(child, "input/output error")

	finishWaiter := begin(t, child, "held", "await-lock", "/v/file")
	grandchildren, err := child.Fork(ctx, 1, api.CreateOptions{})
	check(t, err)
	equal(t, "the warning of a fork during a wait", grandchildren[0].Warning, "")
	shared.cli(t, "kill", grandchildren[0].ID)
	release(source, "<nil>")
	finishWaiter(child)

	pair := []*client.Sandbox{source, child}
	finish := []func(*client.Sandbox){begin(t, source, "done", "increment", "/v", "a"), begin(t, child, "done", "increment", "/v", "b")}
	each(pair, func(i int, s *client.Sandbox) { finish[i](s) })
	equal(t, "the counter", readFile(t, dir+"/counter")[0], 200)
	for _, letter := range []string{"a", "b"} {
		equal(t, "whole lines of "+letter, strings.Count(readFile(t, dir+"/log"), strings.Repeat(letter, 3000)+"\n"), 100)
	}
}
