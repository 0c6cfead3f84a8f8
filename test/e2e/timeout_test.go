package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestUpdatedTimeoutsOutliveTheDaemon(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t)
	children, err := d.Fork(ctx, scratch.tag, 1, api.CreateOptions{TTLSecs: new(int64(0))})
	check(t, err)
	s, deadline := children[0], time.Now().Unix()+9000
	equal(t, "its expiry with no timer", s.ExpiresAtUnix, 0)
	for field, bad := range map[string]api.UpdateRequest{
		"ttl_secs": {TTLSecs: new(int64(-1))}, "on_timeout": {OnTimeout: "wait"}, "deadline_unix": {DeadlineUnix: new(int64(300))},
	} {
		_, err := s.Update(ctx, bad)
		refused(t, err, api.CodeInvalid, field)
	}
	_, err = s.Update(ctx, api.UpdateRequest{TTLSecs: new(int64(10000)), DeadlineUnix: &deadline})
	check(t, err)
	_, err = s.Update(ctx, api.UpdateRequest{OnTimeout: api.OnTimeoutSuspend})
	check(t, err)

	d.kill()
	check(t, d.start())
	s = d.Sandbox(s.ID)
	info := infoOf(t, s)
	equal(t, "its timeouts", fmt.Sprintln(*info.TTLSecs, info.OnTimeout, info.ExpiresAtUnix), fmt.Sprintln(10000, "suspend", deadline))
	_, err = s.Update(ctx, api.UpdateRequest{TTLSecs: new(int64(1)), DeadlineUnix: new(int64(0)), OnTimeout: api.OnTimeoutKill})
	check(t, err)
	eventually(t, "it has expired", func() bool {
		_, err := s.Info(ctx)
		return api.CodeOf(err) == api.CodeNotFound
	})

	_, err = d.Sandbox(d.cli(t, "workspace", "create", "w", "--tag", scratch.tag)).Update(ctx, api.UpdateRequest{DeadlineUnix: &deadline})
	refused(t, err, api.CodeInvalid, "never expires")
}

func TestDeadlineCutsACallShort(t *testing.T) {
	t.Parallel()
	ctx := testenv.Context(t)
	s := shared.child(t, scratch.ready(t), api.CreateOptions{OnTimeout: api.OnTimeoutSuspend, DeadlineUnix: time.Now().Unix() + 9000})
	forks, err := s.Fork(ctx, 1, api.CreateOptions{})
	check(t, err)
	remove(t, forks...)
	equal(t, "a fork's deadline", forks[0].DeadlineUnix, 0)

	_, err = s.Stream(ctx, api.ProcessRequest{Command: probe("cat"), OpenStdin: true}, func(api.Event) error {
		_, err := s.Update(ctx, api.UpdateRequest{DeadlineUnix: new(time.Now().Unix())})
		return err
	})
	refused(t, err, api.CodeNotRunning, "suspended during the call")
	_, err = s.Ping(ctx)
	check(t, err)
	info := infoOf(t, s)
	equal(t, "once it is woken", fmt.Sprint(info.State, info.DeadlineUnix), "running0")
}

func TestDefaultTimeoutKeepsASandboxThatHasAJob(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	d := withScratch(t, "--default-ttl", "3s", "--max-kept", "1")
	ctx := testenv.Context(t)
	isGone := func(s *client.Sandbox) func() bool {
		return func() bool { return api.CodeOf(second(s.Info(ctx))) == api.CodeNotFound }
	}
	isSuspended := func(s *client.Sandbox) func() bool {
		return func() bool { return infoOf(t, s).State == api.StateSuspended }
	}
	// The job comes with a branch, so that no slow start can leave the sandbox without one.
	source := d.child(t, scratch.tag, api.CreateOptions{TTLSecs: new(int64(0))})
	job, err := source.Start(ctx, api.ProcessRequest{Command: probe("cat"), OpenStdin: true})
	check(t, err)
	check(t, source.WriteStdin(ctx, job.PID, strings.NewReader("early "), false))
	check(t, second(source.Branch(ctx, api.BranchRequest{Tag: "working"})))
	s := d.child(t, "working", api.CreateOptions{})
	eventually(t, "it is suspended", isSuspended(s))
	if days := time.Until(time.Unix(infoOf(t, s).ExpiresAtUnix, 0)).Round(time.Hour).Hours() / 24; days != 7 {
		t.Errorf("it is kept for %v days", days)
	}

	// A call wakes it, with the job and its output. Its fork has the job too, and a timeout that was chosen.
	check(t, s.WriteStdin(ctx, job.PID, strings.NewReader("late"), false))
	readUntil(t, s, job.PID, 0, "early late")
	chosen, err := s.Fork(ctx, 1, api.CreateOptions{TTLSecs: new(int64(1))})
	check(t, err)
	eventually(t, "the fork with its own time to live is killed", isGone(chosen[0]))

	eventually(t, "it is suspended again", isSuspended(s))
	newer, err := s.Fork(ctx, 1, api.CreateOptions{})
	check(t, err)
	eventually(t, "the older of two is removed", isGone(s))
	equal(t, "the newer", infoOf(t, newer[0]).State, api.StateSuspended)
}

// The snapshot has a server and an interpreter, and neither is a job.
func TestWhatCountsAsAJob(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	for name, c := range map[string]struct {
		leave func(*client.Sandbox)
		kept  bool
	}{
		"work that has ended":   {func(s *client.Sandbox) { sh(t, s, "true"); eval(t, s, "1") }, false},
		"a process left behind": {func(s *client.Sandbox) { sh(t, s, "setsid sleep 1000 >/dev/null 2>&1 &") }, true},
		"a process in a cgroup of its own": {func(s *client.Sandbox) {
			sh(t, s, "mkdir /sys/fs/cgroup/own; sleep 1000 >/dev/null 2>&1 & echo $! >/sys/fs/cgroup/own/cgroup.procs")
		}, true},
		"a thread": {func(s *client.Sandbox) {
			eval(t, s, "import _thread, time; _thread.start_new_thread(time.sleep, (1000,))")
		}, true},
	} {
		s := python.child(t)
		ctx := testenv.Context(t)
		equal(t, "the default", fmt.Sprintln(*s.TTLSecs, s.OnTimeout), "3600 auto\n")
		c.leave(s)
		check(t, second(s.Update(ctx, api.UpdateRequest{TTLSecs: new(int64(1)), OnTimeout: api.OnTimeoutAuto})))
		var info api.Sandbox
		eventually(t, "it has timed out", func() bool {
			info, _ = s.Info(ctx)
			return info.State != api.StateRunning
		})
		equal(t, "is it kept with "+name, info.State == api.StateSuspended, c.kept)
	}
}
