package console

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestConsoleRequiresATokenByDefault(t *testing.T) {
	t.Parallel()
	const asset = "/assets/console.css"
	basic := httptest.NewRequest(http.MethodGet, "/", nil)
	basic.SetBasicAuth("anyone", testToken)
	for _, c := range []struct {
		config                    Config
		path, local, host, header string
		wantConsole, wantGuard    int
	}{
		{Config{}, asset, "127.0.0.1", "127.0.0.1:8080", "", 401, 401},
		{Config{}, asset, "127.0.0.1", "localhost", "Bearer ", 401, 401},
		{Config{}, asset + "?token=", "127.0.0.1", "localhost", "", 401, 401},
		{Config{}, asset, "192.0.2.1", "example.com", "Bearer " + getProcessToken(), 200, 200},
		{Config{}, "/metrics", "127.0.0.1", "127.0.0.1:8080", "", 401, 200},
		{Config{}, "/metrics", "::1", "[::1]:8080", "", 401, 200},
		{Config{}, "/ops/metrics", "127.0.0.1", "LocalHost", "", 401, 200},
		{Config{}, "/metrics", "127.0.0.1", "localhost.example.com", "", 401, 401},
		{Config{}, "/metrics", "192.0.2.1", "localhost", "", 401, 401},
		{Config{Token: testToken}, "/metrics", "127.0.0.1", "localhost", "", 401, 401},
		{Config{Token: testToken}, asset, "192.0.2.1", "example.com", "Bearer " + getProcessToken(), 401, 401},
		{Config{Token: testToken}, asset + "?token=wrong", "192.0.2.1", "example.com", "", 401, 401},
		{Config{Token: testToken}, asset + "?token=" + testToken, "192.0.2.1", "example.com", "", 303, 303},
		{Config{Token: testToken + "\n"}, asset, "192.0.2.1", "example.com", "bearer " + testToken, 200, 200},
		{Config{Token: testToken}, asset, "192.0.2.1", "example.com", basic.Header.Get("Authorization"), 200, 200},
		{Config{Unguarded: true}, asset, "192.0.2.1", "example.com", "", 200, 200},
	} {
		c.config.Etcd, c.config.Namespaces = testbed.NewClient(t), []string{"any"}
		console := must(New(c.config))
		getStatus := func(handler http.Handler) int {
			ctx := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.ParseIP(c.local)})
			r, w := httptest.NewRequestWithContext(ctx, http.MethodGet, c.path, nil), httptest.NewRecorder()
			r.Host = c.host
			r.Header.Set("Authorization", c.header)
			r.Header.Set("Cookie", newSessionCookie(r, "the token of another console").String())
			handler.ServeHTTP(w, r)
			return w.Code
		}
		gotConsole, gotGuard := getStatus(console), getStatus(console.Guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
		if gotConsole != c.wantConsole || gotGuard != c.wantGuard {
			t.Errorf("GET %s on %s, Host %s, Authorization %q: got %d and %d from Guard, want %d and %d",
				c.path, c.local, c.host, c.header, gotConsole, gotGuard, c.wantConsole, c.wantGuard)
		}
	}
}

func TestSignInLinkSignsTheBrowserIn(t *testing.T) {
	t.Parallel()
	testCluster, log := cluster.New(t), testbed.NewLog(t)
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "purge", Handler: cluster.Succeed})
	s := serveWithAuthentication(t, Config{Etcd: testCluster.Etcd, Namespaces: []string{testCluster.Namespace}, Logger: log.Logger})
	testbed.WaitUntil(t, "the sign-in link", func() bool { return log.Contains("link=") })
	b := newBrowser(t, s)
	b.open(regexp.MustCompile(`link="\./(.*)"`).FindStringSubmatch(log.String())[1])
	b.open("job?job=purge")
	checkNoError(t, testCluster.Admin.Pause(t.Context(), "purge"))
	b.waitForText("body", "paused") // the page's own requests are authenticated too

	w := httptest.NewRecorder()
	s.ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/job?job=purge&token="+s.Token(), nil))
	if location := w.Header().Get("Location"); location != "./job?job=purge" || strings.Contains(w.Header().Get("Set-Cookie"), s.Token()) {
		t.Errorf("signing in returned the headers %v, want a Location and a cookie without the token", w.Header())
	}
}
