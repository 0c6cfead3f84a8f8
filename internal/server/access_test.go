package server

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestACallerBehindAProxyOnThisHostIsRemote(t *testing.T) {
	handler := withoutManager(t, HostPaths{})
	body := `{"snapshot_tag": "t", "volumes": [{"host_path": "` + t.TempDir() + `/missing", "guest_path": "/v"}]}`
	for header, want := range map[string]int{
		"User-Agent":        http.StatusBadRequest, // a local caller is told that the path is missing
		"Forwarded":         http.StatusForbidden,
		"X-Forwarded-For":   http.StatusForbidden,
		"X-Forwarded-Proto": http.StatusForbidden,
		"X-Real-IP":         http.StatusForbidden,
	} {
		r, w := httptest.NewRequest(http.MethodPost, "/v1/sandboxes", strings.NewReader(body)), httptest.NewRecorder()
		r.RemoteAddr = "127.0.0.1:40000"
		r.Header.Set("Authorization", "Bearer token")
		r.Header.Set(header, "any")
		handler.ServeHTTP(w, r)
		if w.Code != want {
			t.Errorf("with %s: got %d %s, want %d", header, w.Code, w.Body, want)
		}
	}
}
