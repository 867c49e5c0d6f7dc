package httptask

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func TestARedirectWithoutLocationFails(t *testing.T) {
	t.Parallel()
	for status, wantSuccess := range map[int]bool{204: true, 304: true, 300: false, 301: false, 302: false, 303: false, 307: false, 308: false} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		_, err := tasktest.Run(t, Config{URL: server.URL, Body: "{}"}, tasktest.NewShard())
		server.Close()
		if (err == nil) != wantSuccess || err != nil && !strings.Contains(err.Error(), fmt.Sprint("status ", status)) {
			t.Errorf("status %d: got %v, want success = %v", status, err, wantSuccess)
		}
	}
}

// The default ports need privileges, so this test calls checkRedirect and sends no request.
func TestRedirectOriginsAreComparedWithDefaultPorts(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		from, to    string
		wantAllowed bool
	}{
		{"http://api.invalid", "https://api.invalid:443", true},
		{"https://api.invalid", "https://api.invalid:443", true},
		{"https://api.invalid:443", "https://API.invalid", true},
		{"http://api.invalid:80", "http://api.invalid", true},
		{"http://api.invalid:8080", "https://api.invalid", true},
		{"https://api.invalid", "https://api.invalid:8443", false},
		{"https://api.invalid", "http://api.invalid:443", false},
		{"https://api.invalid", "https://other.invalid:443", false},
	} {
		next := httptest.NewRequest(http.MethodGet, c.to, nil)
		next.Response = &http.Response{StatusCode: http.StatusTemporaryRedirect}
		if err := checkRedirect(next, []*http.Request{httptest.NewRequest(http.MethodGet, c.from, nil)}); (err == nil) != c.wantAllowed {
			t.Errorf("%s to %s: got %v, want allowed = %v", c.from, c.to, err, c.wantAllowed)
		}
	}
}
