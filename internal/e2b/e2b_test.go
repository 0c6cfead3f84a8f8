package e2b

import (
	"encoding/json"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/forkd-go/forkd/api"
)

var someID = strings.Repeat("a", api.IDLength)

func TestATokenOpensOneThingInOneSandbox(t *testing.T) {
	s, want := newSealer("secret"), grant{someID, "the-key", "/home/user"}
	token := s.seal(forEnvd, want)
	if got, err := newSealer("secret").open(forEnvd, token); err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	for _, wrong := range []string{
		"", someID, token[:len(token)-2], "b" + token[1:], s.seal(forHost, want), s.seal(forTraffic, want), newSealer("other").seal(forEnvd, want),
	} {
		if got, err := s.open(forEnvd, wrong); api.CodeOf(err) != api.CodeUnauthorized || got != (grant{}) {
			t.Errorf("%q gave %+v, %v", wrong, got, err)
		}
	}
}

func TestAPortsNameIsValidAndGivesItsTokenBack(t *testing.T) {
	token := newSealer("secret").seal(forHost, grant{id: someID, apiKey: strings.Repeat("k", 64)})
	name := "65535-" + someID + "." + tokenLabels(token) + ".sandboxes.example.com"
	if len(name) > 253 || slices.ContainsFunc(strings.Split(name, "."), func(label string) bool { return len(label) > 63 }) {
		t.Errorf("%s is too long for DNS", name)
	}
	if got, _ := parsePortHost(strings.ToUpper(name) + ":8889"); got != (portHost{65535, someID, token}) {
		t.Errorf("%s gave %+v", name, got)
	}
}

func TestWhatItTakes(t *testing.T) {
	port := "http://80-" + someID
	for url, want := range map[string]bool{
		"http://h/v2/sandboxes": true, "http://h/files": true, "http://h/health": true, port + ".e2b0abc.h/v1/sandboxes": true,
		"http://h/v1/sandboxes": false, "http://h/healthz": false, "http://h/metrics": false, port + ".h/sandboxes": false,
	} {
		if got := New(Config{}).Takes(httptest.NewRequest("GET", url, nil)); got != want {
			t.Errorf("%s: got %v, want %v", url, got, want)
		}
	}
}

func TestOutputIsPartedWhereverItIsCut(t *testing.T) {
	const mark = "\x1eMARK"
	stream := "é\x1eM😀" + mark + `{"type":` + "\n\u0085" + mark + `"result"}` + "\n" + mark + "\n" + mark + "{cut\n" + mark + "\nend\x1e"
	for size := 1; size <= len(stream); size++ {
		got := ""
		o := cellOutput{mark: []byte(mark), send: func(line []byte) error {
			var m struct{ Type, Text string }
			err := json.Unmarshal(line, &m)
			if got += m.Text; m.Type != api.EventStdout || strings.Contains(string(line), "\u0085") {
				got += "<" + m.Type + ">"
			}
			return err
		}}
		for chunk := range slices.Chunk([]byte(stream), size) {
			if err := o.add(api.Event{Type: api.EventStdout, Data: chunk}); err != nil {
				t.Fatal(err)
			}
		}
		if want := "é\x1eM😀\u0085<result>end\x1e"; o.flush() != nil || got != want {
			t.Errorf("in chunks of %d: got %q, want %q", size, got, want)
		}
	}
	o := cellOutput{mark: []byte(mark)}
	if err := o.add(api.Event{Type: api.EventStdout, Data: []byte(mark + strings.Repeat("x", maxPiece+1))}); api.CodeOf(err) != api.CodeGuest {
		t.Errorf("an endless piece gave %v", err)
	}
}
