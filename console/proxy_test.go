package console

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// proxiedSite is a console with a random token, behind a proxy that terminates TLS and strips a path prefix.
type proxiedSite struct {
	*site
	client     *http.Client // trusts the proxy
	signInLink string
	job        *printJob
	runPath    string // of job's run, which is running
}

func newProxiedSite(t *testing.T) *proxiedSite {
	c, job, consoleLog := cluster.New(t), newPrintJob(), testbed.NewLog(t)
	c.Start(newRunnerConfig(t, "a"), job.Job, shardjob.Job{Name: "payouts", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		writeLog(ctx, s, "calling the bank")
		return errors.New("the bank is closed")
	}})
	c.Trigger("payouts", admin.TriggerOptions{})

	proxy := httptest.NewUnstartedServer(nil)
	publicURL := "https://" + proxy.Listener.Addr().String() + prefix + "/"
	console := must(New(Config{
		Etcd: c.Etcd, Namespaces: []string{c.Namespace}, URL: publicURL, Logger: consoleLog.Logger,
		LogToken: func(string, string) string { return testToken },
	}))
	t.Cleanup(background.Start(t.Context(), console.Run))
	backend := httptest.NewServer(console)
	t.Cleanup(backend.Close)

	mux, discard := http.NewServeMux(), log.New(io.Discard, "", 0) // browsers cancel requests and handshakes
	mux.Handle(prefix+"/", http.StripPrefix(prefix, &httputil.ReverseProxy{ErrorLog: discard, Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(must(url.Parse(backend.URL)))
		r.SetXForwarded()
	}}))
	mux.HandleFunc("/", func(_ http.ResponseWriter, r *http.Request) {
		t.Errorf("the request for %s is outside the prefix", r.URL)
	})
	proxy.Config.Handler, proxy.Config.ErrorLog = mux, discard
	proxy.StartTLS()
	t.Cleanup(proxy.Close)

	s := &proxiedSite{site: &site{Console: console, t: t, url: publicURL}, client: proxy.Client(), job: job}
	testbed.WaitUntil(t, "the sign-in link", func() bool { return consoleLog.Contains("link=") })
	s.signInLink = regexp.MustCompile(`link="(.*)"`).FindStringSubmatch(consoleLog.String())[1]
	s.runPath = job.startRun(c, s.site, "\x1b[32mstarted\x1b(B\x1b[m\n")
	return s
}

// webDriver is what Chromium and Firefox both offer to a test.
type webDriver interface {
	open(path string)
	click(selector string)
	// pressKeys focuses an element, and types keys as package kb encodes them.
	pressKeys(selector, keys string)
	evaluate(expression string) string
	waitForText(selector string, parts ...string)
}

// checkMainPaths signs in, searches, follows a failure to its log, and follows a running log.
func (s *proxiedSite) checkMainPaths(b webDriver) {
	b.open(strings.TrimPrefix(s.signInLink, s.url))
	b.waitForText("#job-payouts", "failing", "the bank is closed")
	if got, want := b.evaluate("[location.href, document.images[0].naturalWidth > 0, getComputedStyle(document.body).margin]"), s.url+",true,0px"; got != want {
		s.t.Errorf("the address, whether the icon has loaded, and the body's margin: got %s, want %s", got, want)
	}

	b.pressKeys(".menu summary", kb.Enter)
	b.waitForText(".menu[open]")
	b.pressKeys(".menu a", kb.Escape)
	b.waitForText(".menu:not([open]) summary:focus")

	b.click("#job-payouts th a")
	b.click(".grid tbody a.failed")
	b.waitForText("#message", "the bank is closed")
	b.waitForText(".log", "calling the bank")

	b.click(".brand")
	b.pressKeys("#search", "no-such-job"+kb.Enter)
	b.waitForText("main", "No job matches")
	b.evaluate("void setTimeout(() => history.back())")
	b.waitForText("#job-payouts")
	b.evaluate(waitForUpdateScript) // by then the browser has restored the form
	b.waitForText("#search:placeholder-shown")

	b.open(s.runPath)
	b.waitForText(".log", "started")
	s.job.print("1%\r100% €\n")
	b.waitForText(".log", "started\n100% €")
}

func TestConsoleWorksBehindATLSProxyWithAPathPrefix(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	s.client.Jar = must(cookiejar.New(nil))
	get := func(address string) (http.Response, string) {
		response, err := s.client.Get(address)
		checkNoError(t, err)
		defer response.Body.Close()
		return *response, string(must(io.ReadAll(response.Body)))
	}
	if response, _ := get(s.url); response.StatusCode != http.StatusUnauthorized {
		t.Errorf("before signing in: got %s, want 401", response.Status)
	}
	response, _ := get(s.url + "job?job=payouts&token=" + s.Token())
	if response.StatusCode != http.StatusOK || response.Request.URL.String() != s.url+"job?job=payouts" {
		t.Fatalf("signing in led to %s with %s, want the job's page", response.Request.URL, response.Status)
	}
	if cookie := response.Request.Response.Cookies()[0]; !cookie.Secure || !cookie.HttpOnly {
		t.Errorf("the cookie is %v, want Secure and HttpOnly", cookie)
	}
	if cookies := s.client.Jar.Cookies(must(url.Parse(s.url)).JoinPath("../other/")); len(cookies) > 0 {
		t.Errorf("another application behind the proxy receives the cookies %v", cookies)
	}

	b := newBrowser(t, s.site)
	s.checkMainPaths(b)
	if _, body := get(b.evaluate("document.getElementById('download').href")); body != "\x1b[32mstarted\x1b(B\x1b[m\n1%\r100% €\n" {
		t.Errorf("the download is %q, want the bytes as they were printed", body)
	}
}

func TestSessionCookieIsSecureOnlyOverHTTPS(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		header, value, configURL string
		tls                      *tls.ConnectionState
		want                     bool
	}{
		{want: false},
		{tls: &tls.ConnectionState{}, want: true},
		{header: "X-Forwarded-Proto", value: "HTTPS, http", want: true},
		{header: "X-Forwarded-Proto", value: "http, https", want: false},
		{header: "Forwarded", value: `for=192.0.2.1;proto="https", proto=http`, want: true},
		{header: "Forwarded", value: "proto=http", want: false},
		{configURL: "https://example.com", want: true},
		{configURL: "https://example.com:8443/ops/", want: false}, // the request did not pass through that proxy
	} {
		r, w := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "http://example.com/?token="+testToken, nil), httptest.NewRecorder()
		r.TLS, r.Header = c.tls, http.Header{c.header: {c.value}}
		(&Console{config: Config{Token: testToken, URL: c.configURL}}).ServeHTTP(w, r)
		if got := must(http.ParseSetCookie(w.Header().Get("Set-Cookie"))).Secure; got != c.want {
			t.Errorf("%+v: Secure is %v", c, got)
		}
	}
}
