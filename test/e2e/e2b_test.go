package e2e

import (
	"bufio"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

// post returns the status and the body of the reply, as one text.
func (d *daemon) post(t *testing.T, path, body string, headers ...string) string {
	t.Helper()
	r, err := http.NewRequestWithContext(testenv.Context(t), http.MethodPost, d.URL()+path, strings.NewReader(body))
	check(t, err)
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := new(http.Transport).RoundTrip(r)
	check(t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	check(t, err)
	return fmt.Sprintf("%d %s", response.StatusCode, reply)
}

// What E2B's SDKs do is in test/e2b. This is what they can't show.
func TestE2BTokensAndTenants(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, d := testenv.Context(t), configured(t, "[tenants.red]\nshare = ['scratch']\nmax_sandboxes = 1\n[tenants.blue]\n")
	red, blue := d.tenant(t, "red"), d.tenant(t, "blue")
	create := func(body string) string { return d.post(t, "/v2/sandboxes", body, "X-API-Key", red.Token()) }
	contains(t, create(`{"templateID": "base"}`), "404", `snapshot \"python\"`, "--e2b-template")
	contains(t, create(`{"templateID": 1}`), "400", "TemplateID")
	contains(t, create(`"`+strings.Repeat("x", 1<<20)), "413")
	var made struct{ SandboxID, Domain, EnvdAccessToken, TrafficAccessToken string }
	reply := create(`{"templateID": "scratch", "timeout": 9000}`)
	decode(t, strings.TrimPrefix(reply, "201"), &made)
	equal(t, "the reply has the key", strings.Contains(strings.ToLower(reply), strings.ToLower(red.Token())), false)
	contains(t, create(`{"templateID": "scratch"}`), "429", "max_sandboxes")
	contains(t, d.post(t, "/v2/sandboxes/"+made.SandboxID+"/connect", "", "X-API-Key", blue.Token()), "404")
	s := red.Sandbox(made.SandboxID)
	begin(t, s, "", "web", "127.0.0.1:8000", "/page")
	put(t, s, "/page", "<script>")
	watch, err := s.Watch(ctx, api.WatchRequest{Path: "/"})
	check(t, err)

	d.kill()
	check(t, d.start())
	s = d.tenant(t, "red").Sandbox(s.ID)
	stat := func(headers ...string) string {
		return d.post(t, "/filesystem.Filesystem/Stat", `{"path": "/page"}`, headers...)
	}
	opening := []string{"X-Access-Token", made.EnvdAccessToken}
	contains(t, stat(opening...), "200", `"size":"8"`)
	for _, headers := range [][]string{
		{}, {"X-Access-Token", made.TrafficAccessToken}, {"E2b-Traffic-Access-Token", made.TrafficAccessToken},
		append(opening, "E2b-Sandbox-Id", strings.Repeat("a", api.IDLength)),
	} {
		contains(t, stat(headers...), "401")
	}
	contains(t, stat(append(opening, "E2b-Sandbox-Port", "8000")...), "501", "unsupported")
	contains(t, d.post(t, "/v2/sandboxes", `{"templateID": "scratch"}`, "X-API-Key", made.EnvdAccessToken), "401")
	contains(t, d.post(t, "/filesystem.Filesystem/RemoveWatcher", `{"watcherId": ".."}`, opening...), "400")
	contains(t, d.post(t, "/process.Process/SendInput", strings.Repeat(" ", 16<<20+1), opening...), "resource_exhausted")

	// An upload that is cut short leaves the old file, as the download then shows.
	contains(t, d.post(t, "/files?path=/page", "--b\r\nContent-Disposition: form-data; name=file\r\n\r\ncut",
		append(opening, "Content-Type", "multipart/form-data; boundary=b")...), "400", "broke off")
	sum := sha256.Sum256([]byte("/page:read::" + made.EnvdAccessToken))
	signed := d.URL() + "/files?path=/page&signature=v1_" + url.QueryEscape(base64.RawStdEncoding.EncodeToString(sum[:]))
	response, content := fetch(t, signed)
	equal(t, "the download", content, "<script>")
	contains(t, fmt.Sprint(response.Header), "attachment", "application/octet-stream", "nosniff", "sandbox;")
	put(t, s, "/new", "")
	events, err := s.WatchEvents(ctx, watch.ID, 0)
	equal(t, "what a watch saw after the restart", fmt.Sprint(events.Events, err), "[{create new} {write new}] <nil>")

	host := "8000-" + s.ID + "." + made.Domain
	_, page := fetch(t, d.URL()+"/v1/sandboxes", append(opening, "Host", host, "Authorization", "Bearer "+red.Token())...)
	contains(t, page, "<script>\nGET /v1/sandboxes ", "Host: "+host)
	equal(t, "the guest saw a secret", strings.Contains(page, red.Token()) || strings.Contains(page, made.EnvdAccessToken), false)
	response, _ = fetch(t, d.URL(), "Host", strings.Replace(host, s.ID, strings.Repeat("a", api.IDLength), 1))
	equal(t, "its name with another id", response.StatusCode, http.StatusUnauthorized)
	response, _ = fetch(t, d.URL(), "Host", host, "Connection", "Upgrade", "Upgrade", "websocket")
	fmt.Fprintln(response.Body.(io.Writer), "echo")
	line, _ := bufio.NewReader(response.Body).ReadString('\n')
	equal(t, "through a WebSocket", line, "echo\n")

	audited := false
	for line := range strings.Lines(readFile(t, home.Home(d.home).AuditFile())) {
		audited = audited || (strings.Contains(line, "/files/stat") && strings.Contains(line, `"red"`))
	}
	equal(t, "the audit log has the tenant's call", audited, true)
	check(t, os.Remove(home.Home(d.home).TenantTokenFile("red")))
	eventually(t, "the sandbox's token has gone with the key", func() bool { return strings.HasPrefix(stat(opening...), "401") })
}
