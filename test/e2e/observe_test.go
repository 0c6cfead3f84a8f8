package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestALifeIsObserved(t *testing.T) {
	t.Parallel()
	const secret = "only-for-the-guest"
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral", "--log-format", "json", "--log-level", "debug")
	seen := watch(t, d.Client)
	s := d.child(t, scratch.tag, api.CreateOptions{Env: map[string]string{"KEY": secret}})
	before := infoOf(t, s)
	execute(t, s, probe("write", "/"+secret, "16"))
	get(t, s, "/no/"+secret)
	d.request(t, secret, "GET", "/v1/sandboxes/"+secret, "")
	d.request(t, d.Token(), "GET", "/v1/sandboxes/"+secret, "")
	if now := infoOf(t, s); now.MemoryPrivateBytes < before.MemoryPrivateBytes+8<<20 || now.MemorySharedBytes < 1<<20 || now.MemSizeMiB != 128 {
		t.Errorf("its memory went from %+v to %+v", before, now)
	}
	contains(t, strings.Join(strings.Fields(d.cli(t, "ls")), " "), "PRIVATE SHARED", " MiB ")

	check(t, second(s.Branch(ctx, api.BranchRequest{Tag: "b"})))
	check(t, second(s.Suspend(ctx)))
	check(t, second(s.Resume(ctx)))
	check(t, second(s.Rollback(ctx, "b")))
	d.cli(t, "rmi", "b")
	refused(t, second(s.Exec(ctx, api.ExecRequest{Command: probe("reboot")})), api.CodeNotRunning)
	seen.expect(t, "sandbox.created "+s.ID, "snapshot.writing b", "snapshot.ready b", "sandbox.suspended "+s.ID, "sandbox.resumed "+s.ID,
		"sandbox.rolled_back "+s.ID, "snapshot.removed b", "sandbox.failed "+s.ID+" stopped")
	check(t, second(s.Update(ctx, api.UpdateRequest{TTLSecs: new(int64(1))})))
	seen.expect(t, "sandbox.removed "+s.ID+" timeout")

	d.request(t, d.Token(), "POST", "/v1/sandboxes/"+secret+"/exec", "{")
	contains(t, d.metrics(t), "forkd_fork_seconds_count 1\n", `forkd_pause_seconds_count{mode="live"} 1`, `forkd_exec_seconds_count{kind="command"} 2`,
		`forkd_sandbox_failures_total{cause="stopped"} 1`, `forkd_request_failures_total{code="not_found"} 2`,
		`forkd_request_failures_total{code="unauthorized"} 1`, `forkd_request_failures_total{code="invalid_request"} 1`, "forkd_snapshots_total 1\n")
	d.cli(t, "stop")
	<-d.exited
	audit := readFile(t, home.Home(d.home).AuditFile())
	contains(t, audit, `"route":"POST /v1/sandboxes/{id}/exec","status":200`, `"change":"sandbox.removed","cause":"timeout"`)
	contains(t, d.log.String(), fmt.Sprintf(`"msg":"sandbox.failed","tenant":"default","name":%q,"cause":"stopped"`, s.ID))
	for line := range strings.Lines(audit + d.log.String()) {
		if !json.Valid([]byte(line)) || strings.Contains(line, secret) || strings.Contains(line, d.Token()) {
			t.Errorf("a log has the line %s", line)
		}
	}
}
