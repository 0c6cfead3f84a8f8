package e2e

import (
	"bufio"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestFloorsRefuse(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	for flag, code := range map[string]api.Code{"--min-free-memory-mib": api.CodeCapacity, "--min-free-disk-mib": api.CodeNoSpace} {
		ctx, d := testenv.Context(t), withScratch(t, "--ephemeral", flag, "2000000000")
		refused(t, second(d.Fork(ctx, scratch.tag, 1, api.CreateOptions{})), code, flag)
		refused(t, second(d.Build(ctx, api.BuildRequest{Tag: "t", From: scratch.tag}, nil)), code, flag)
		d.cli(t, "rmi", scratch.tag)
	}
}

// begin sends the start of a request, and nothing more.
func (d *daemon) begin(t *testing.T, token, route, rest string) net.Conn {
	conn, err := net.Dial("tcp", strings.TrimPrefix(d.URL(), "http://"))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	check(t, second(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: forkd\r\nAuthorization: Bearer %s\r\n%s", route, token, rest)))
	return conn
}

func answerTo(t *testing.T, conn net.Conn) string {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check(t, err)
	return fmt.Sprint(response.StatusCode, " ", string(text))
}

func TestLimitsAreNamed(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral", "--max-upload-mib", "1", "--max-requests", "3", "--max-builds", "1", "--max-branches", "1")
	s := d.child(t, scratch.tag, api.CreateOptions{})
	put(t, s, "/file", "old")
	contains(t, answerTo(t, d.begin(t, d.Token(), "PUT /v1/sandboxes/"+s.ID+"/files?path=/file", "Content-Length: 1048577\r\n\r\n")), "413 ", "--max-upload-mib")
	refused(t, second(s.WriteFile(ctx, "/file", io.LimitReader(rand.Reader, 1<<20+1), client.FileOptions{})), api.CodeTooLarge, "--max-upload-mib")
	equal(t, "the file", get(t, s, "/file"), "old")
	check(t, second(s.WriteFile(ctx, "/file", io.LimitReader(rand.Reader, 1<<20), client.FileOptions{})))
	contains(t, answerTo(t, d.begin(t, d.Token(), "POST /v1/sandboxes", "Content-Length: 33554433\r\n\r\n")), "413 ", "32 MiB")
	status, reply := d.request(t, d.Token(), "POST", "/v1/sandboxes", `{"n": [`+strings.Repeat("{},", 30000)+"{}]}")
	contains(t, fmt.Sprint(status/100, reply), "4{", "the limit is 50000")

	// A stopped machine keeps its branch in progress.
	seen := watch(t, d.Client)
	check(t, syscall.Kill(s.PID, syscall.SIGSTOP))
	branched := make(chan error)
	go func() { branched <- second(s.Branch(ctx, api.BranchRequest{Tag: "b"})) }()
	seen.expect(t, "snapshot.writing b")
	refused(t, second(s.Fork(ctx, 1, api.CreateOptions{})), api.CodeCapacity, "--max-branches")
	check(t, syscall.Kill(s.PID, syscall.SIGCONT))
	check(t, <-branched)

	// The daemon asks for the body once it has made room for the unpack.
	unpacking := d.begin(t, d.Token(), "POST /v1/packs", "Content-Length: 100\r\nExpect: 100-continue\r\n\r\n")
	contains(t, answerTo(t, unpacking), "100 ")
	refused(t, second(d.CompactSnapshot(ctx, "b", api.CopyRequest{To: "c"})), api.CodeCapacity, "--max-builds")
	watch(t, d.Client)
	refused(t, second(d.Sandboxes(ctx)), api.CodeCapacity, "--max-requests")
	unpacking.Close()
	eventually(t, "there is room again", func() bool { return second(d.Sandboxes(ctx)) == nil })
}

func TestSlowClientsAreDropped(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	ctx, d := testenv.Context(t), withScratch(t, "--ephemeral", "--stall-timeout", "2s")
	s := d.child(t, scratch.tag, api.CreateOptions{})
	cat, err := s.Start(ctx, api.ProcessRequest{Command: probe("cat"), OpenStdin: true})
	check(t, err)
	path, half := "/v1/sandboxes/"+s.ID, "Content-Length: 8\r\n\r\nhalf"
	typist := d.begin(t, d.Token(), fmt.Sprint("POST ", path, "/processes/", cat.PID, "/stdin"), half)
	upload, body := d.begin(t, d.Token(), "PUT "+path+"/files?path=/f", half), d.begin(t, d.Token(), "POST /v1/sandboxes", half)
	stranger := d.begin(t, "wrong", "POST /v1/sandboxes", half)
	general := d.begin(t, "wrong", "OPTIONS *", half)
	endless := `{"args": ["/probe", "count", "1000000000"]}`
	deaf := d.begin(t, d.Token(), "POST "+path+"/exec/stream", fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(endless), endless))
	check(t, second(deaf.Read(make([]byte, 1))))

	contains(t, answerTo(t, upload), "400 ", "--stall-timeout")
	contains(t, answerTo(t, body), "400 ", "--stall-timeout")
	contains(t, answerTo(t, stranger), "401 ")
	contains(t, answerTo(t, general), "401 ")
	equal(t, "the stranger's connection", second(stranger.Read(make([]byte, 1))) != nil, true)
	eventually(t, "the command that nobody reads has ended", func() bool {
		return strings.Contains(d.metrics(t), `forkd_exec_seconds_count{kind="command"} 1`)
	})
	check(t, second(io.WriteString(typist, "more")))
	contains(t, answerTo(t, typist), "204 ")
	readUntil(t, s, cat.PID, 0, "halfmore")
}

// certify writes a new certificate for loopback, and its key, to one file.
func certify(t *testing.T, path string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	writeFile(t, path, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))+string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})))
}

func TestTLS(t *testing.T) {
	onOneEngine(t)
	t.Parallel()
	dir, d := t.TempDir(), newHome(t)
	served, first, next := dir+"/served", dir+"/first", dir+"/next"
	certify(t, first)
	certify(t, next)
	contains(t, d.try(t, nil, "serve", "--tls-cert", first).stderr, "give both")
	contains(t, d.try(t, nil, "serve", "--listen", "127.0.0.1:0", "--tls-cert", first, "--tls-key", next).stderr, "not a certificate and its key")
	check(t, os.Link(first, served))
	check(t, d.start("--tls-cert", served, "--tls-key", served))
	found, _, err := home.Home(d.home).Daemon()
	check(t, err)
	list := func(url, trusted string) outcome {
		cmd := d.command(context.Background(), "ls", "--daemon-url", url, "--daemon-token", d.Token())
		cmd.Env = append(cmd.Env, "FORKD_CA_FILE="+trusted)
		return finish(t, cmd)
	}
	equal(t, "trusting it", list(found.TLSURL, first).status, 0)
	contains(t, list(found.TLSURL, next).stderr, "unknown authority")
	contains(t, list(strings.Replace(found.TLSURL, "https", "http", 1), first).stderr, "400")
	d.cli(t, "ls")

	replace(t, served, "half written")
	eventually(t, "the bad file is reported", func() bool {
		equal(t, "meanwhile", list(found.TLSURL, first).status, 0)
		return strings.Contains(d.log.String(), "a change was ignored")
	})
	replace(t, served, readFile(t, next))
	eventually(t, "the new one is served", func() bool { return list(found.TLSURL, next).status == 0 })
}
