package e2b

import (
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
)

// A connect only ever extends the timeout. It must not undo a longer one that is
// set after it has read the deadline.
func TestAConnectDoesNotShortenANewTimeout(t *testing.T) {
	g := newRig(t)
	var deadline atomic.Int64
	deadline.Store(time.Now().Unix() + 10)
	read, extended := make(chan struct{}), make(chan struct{})
	g.rest.HandleFunc("GET /v1/sandboxes/{id}", func(w http.ResponseWriter, _ *http.Request) {
		info := endingAt(deadline.Load())
		close(read)
		select {
		case <-extended:
		case <-time.After(100 * time.Millisecond): // the other request is waiting for this one
		}
		writeJSON(w, http.StatusOK, info)
	})
	g.rest.HandleFunc("PATCH /v1/sandboxes/{id}", func(w http.ResponseWriter, r *http.Request) {
		var update api.UpdateRequest
		if err := json.NewDecoder(r.Body).Decode(&update); err != nil {
			t.Error(err)
			return
		}
		deadline.Store(*update.DeadlineUnix)
		writeJSON(w, http.StatusOK, endingAt(*update.DeadlineUnix))
	})
	g.answer("/v1/sandboxes/{id}/files/stat", api.FileInfo{Path: "/work"})

	var connecting sync.WaitGroup
	connecting.Go(func() {
		g.expect("200", "POST /sandboxes/"+someID+"/connect", strings.NewReader(`{"timeout": 300}`), "X-API-Key", "key")
	})
	<-read
	g.expect("204", "POST /sandboxes/"+someID+"/timeout", strings.NewReader(`{"timeout": 3600}`), "X-API-Key", "key")
	close(extended)
	connecting.Wait()
	if left := deadline.Load() - time.Now().Unix(); left < 3000 {
		t.Errorf("the sandbox has %d seconds left, want about 3600", left)
	}
}
