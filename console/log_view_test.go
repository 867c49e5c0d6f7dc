package console

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logstore"
)

// printJob is a job whose attempts print what the test sends, until they are cancelled.
type printJob struct {
	shardjob.Job
	output  chan string
	printed chan struct{}
}

func newPrintJob() *printJob {
	j := &printJob{output: make(chan string), printed: make(chan struct{})}
	j.Job = shardjob.Job{Name: "print", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		out := runlog.Output(ctx, s)
		defer out.Close()
		for {
			select {
			case text := <-j.output:
				fmt.Fprint(out, text)
				j.printed <- struct{}{}
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}}
	return j
}

// print returns once text is in the log.
func (j *printJob) print(text string) {
	j.output <- text
	<-j.printed
}

// startRun triggers the job, and returns the path of the run's page once s shows firstOutput's log there.
func (j *printJob) startRun(c *cluster.Cluster, s *site, firstOutput string) (path string) {
	request := c.SendTrigger(j.Name, admin.TriggerOptions{})
	j.print(firstOutput)
	path = "run?id=" + record.RunID(j.Name, record.At(request.FireTime), 0, request.ID)
	testbed.WaitUntil(s.t, "the log on "+path, func() bool {
		r, w := httptest.NewRequestWithContext(s.t.Context(), http.MethodGet, "/"+path, nil), httptest.NewRecorder()
		r.SetBasicAuth("", s.Token())
		s.ServeHTTP(w, r)
		return strings.Contains(w.Body.String(), "data-url")
	})
	return path
}

// newRunnerConfig returns the config of an instance that serves logs, and cancels its attempts as soon as it stops.
func newRunnerConfig(t *testing.T, id string) shardjob.Config {
	config := newConfigWithLogs(t, id)
	config.DrainTimeout = 1
	return config
}

// requireLogText requires that the whole log on the page is want.
func (b *browser) requireLogText(want string) {
	b.t.Helper()
	if got := b.evaluate("document.getElementById('log').textContent"); got != want {
		b.t.Fatalf("the log on the page is %.2000q, want %.2000q", got, want)
	}
}

// updateUntilText is waitForText without the delay until the next live update.
func (b *browser) updateUntilText(selector string, parts ...string) {
	b.t.Helper()
	b.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
	b.waitForText(selector, parts...)
}

func TestTabsThatFollowLogsDoNotExhaustTheConnections(t *testing.T) {
	t.Parallel()
	const connectionLimit = 6 // of a browser to one HTTP/1.1 server
	c, job := cluster.New(t), newPrintJob()
	c.Start(newRunnerConfig(t, "a"), job.Job)
	s := serveCluster(t, c)
	path := job.startRun(c, s, "first\n")
	tabs := []*browser{newBrowser(t, s)}
	for range connectionLimit {
		tabs = append(tabs, tabs[0].newTab())
	}
	for _, tab := range tabs {
		tab.runActions(chromedp.EmulateViewport(400, 100)) // to paint less
		tab.open(path)
		tab.waitForText(".log", "first")
	}
	job.print("second\n")
	for _, tab := range tabs {
		tab.waitForText(".log", "first\nsecond")
	}
}

// restartableSite is a console that can be replaced at the same address.
type restartableSite struct {
	*site
	current atomic.Pointer[Console] // nil closes each connection
	stop    func()
}

func newRestartableSite(t *testing.T, config Config) *restartableSite {
	s := &restartableSite{}
	server := httptest.NewServer(http.StripPrefix(prefix, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := s.current.Load()
		if c == nil {
			panic(http.ErrAbortHandler)
		}
		c.ServeHTTP(w, r)
	})))
	t.Cleanup(server.Close)
	s.site = &site{t: t, url: server.URL + prefix + "/"}
	s.start(config)
	return s
}

func (s *restartableSite) start(config Config) {
	config.LogToken = func(string, string) string { return testToken }
	s.Console = must(New(config))
	s.stop = background.Start(s.t.Context(), s.Run)
	s.t.Cleanup(s.stop)
	s.current.Store(s.Console)
}

func TestFollowingResumesAfterTheConsoleRestarts(t *testing.T) {
	t.Parallel()
	c, job := cluster.New(t), newPrintJob()
	c.Start(newRunnerConfig(t, "a"), job.Job)
	config := Config{Etcd: c.Etcd, Namespaces: []string{c.Namespace}, Token: testToken}
	s := newRestartableSite(t, config)
	path := job.startRun(c, s.site, "one\n\xe2\x82") // it ends inside a character
	b := newBrowser(t, s.site)
	b.open(path + "&zone=Asia/Tokyo&token=" + testToken)
	b.waitForText(".log", "one")

	s.stop()
	job.print("\xac two\n")
	b.updateUntilText("#offline", "The console is not running", "This page is from", "JST")
	s.current.Store(nil)
	b.updateUntilText("#offline", "The console is unreachable")
	b.runActions(chromedp.EmulateViewport(375, 300))
	if got := b.evaluate("scrollTo(0, 1e6), [scrollY > 0, document.getElementById('offline').getBoundingClientRect().top]"); got != "true,0" {
		t.Errorf("whether the page has scrolled, and the banner's top: got %s, want true,0", got)
	}
	b.requireLogText("one\n")
	s.start(config)
	b.updateUntilText(".log", "two")
	b.waitForText("#offline[hidden]")

	config.Token = "the-token-of-the-next-process"
	s.start(config)
	job.print("three\n")
	b.updateUntilText("#offline", "You are signed out", "new sign-in link")
	b.requireLogText("one\n€ two\n")
	b.newTab().open("?token=" + config.Token)
	b.updateUntilText(".log", "three")
	b.requireLogText("one\n€ two\nthree\n")

	// Live updates also work with basic authentication.
	config.Token = "a-token-without-a-cookie"
	s.start(config)
	b.runActions(chromedp.Navigate(strings.Replace(s.url, "//", "//anyone:"+config.Token+"@", 1) + path))
	job.print("four\n")
	b.updateUntilText(".log", "three\nfour")
}

func TestALogIsFollowedOnAPageThatOpenedAsAnError(t *testing.T) {
	t.Parallel()
	c, job := cluster.New(t), newPrintJob()
	c.Start(newRunnerConfig(t, "a"), job.Job)
	s, fireTime := serveCluster(t, c), time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	b := newBrowser(t, s)
	b.open("run?id=" + record.RunID(job.Name, record.At(fireTime), 0, "later"))
	b.waitForText("main[data-error]")
	c.SendTrigger(job.Name, admin.TriggerOptions{ID: "later", FireTime: fireTime})
	job.print("one\n")
	b.updateUntilText(".log", "one")
}

func TestFollowingContinuesOnAnotherRunner(t *testing.T) {
	t.Parallel()
	c, job, config := cluster.New(t), newPrintJob(), newRunnerConfig(t, "first")
	first := c.Start(config, job.Job)
	s := serveCluster(t, c)
	path := job.startRun(c, s, "one\n")
	b := newBrowser(t, s)
	b.open(path)
	b.waitForText(".log", "one")
	pinnedPath := b.evaluate("document.querySelector('#logs .tabs a').getAttribute('href')")

	checkNoError(t, first.Stop())
	b.waitForText("#log-status", "This log is unavailable")
	b.waitForText("#log-tools", "on first")
	b.requireLogText("one\n")

	c.Start(newRunnerConfig(t, "second"), job.Job)
	job.print("two\n")
	b.waitForText(".log", "one\n", "on second from", "two\n")
	b.waitForText("#log-tools", "on second")
	b.waitForText("#log-status:empty")

	// The first runner returns with its log directory, under another id.
	config.InstanceID = "third"
	c.Start(config)
	s.waitForBody(path, "on third")
	b.open(pinnedPath)
	b.waitForText("#log-tools", "on third")
	b.waitForText(".log", "one")
	b.waitForUpdate()
	b.requireLogText("one\n")
}

func TestFollowingResumesFromTheSharedStore(t *testing.T) {
	t.Parallel()
	c, job, backend := cluster.New(t), newPrintJob(), logstore.Directory(t.TempDir())
	store := must(runlog.Open(runlog.Config{Dir: t.TempDir(), Shared: must(logstore.New(backend, c.Namespace))}))
	t.Cleanup(store.Close)
	server := httptest.NewUnstartedServer(nil)
	t.Cleanup(server.Close)
	config := newConfig("a")
	config.LogURL, config.Middleware, config.DrainTimeout = "http://"+server.Listener.Addr().String(), []shardjob.Middleware{store.Middleware}, 1
	handler := must(store.Handler(testToken, config.LogURL))
	var isTruncating atomic.Bool
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isTruncating.Load() || r.URL.Path != "/log" {
			handler.ServeHTTP(w, r)
			return
		}
		if r.FormValue("offset") == "4" {
			_, _ = io.WriteString(flushWriter{w}, "tw")
		}
		panic(http.ErrAbortHandler)
	})
	server.Start()
	runner := c.Start(config, job.Job)
	s := serve(t, Config{Etcd: c.Etcd, Namespaces: []string{c.Namespace}, LogStore: backend}).waitUntilLoaded()
	b := newBrowser(t, s)
	b.open(job.startRun(c, s, "one\n"))
	b.waitForText(".log", "one")

	isTruncating.Store(true)
	job.print("two\n")
	b.updateUntilText("#log-status", "The log cannot be read")
	checkNoError(t, runner.Stop())
	store.Close()
	b.waitForText("#log-tools", "in the shared store")
	b.waitForText(".log", "two")
	b.requireLogText("one\ntwo\n")
}

func TestLogViewDecodesScrollsAndTruncates(t *testing.T) {
	t.Parallel()
	c, job := cluster.New(t), newPrintJob()
	c.Start(newRunnerConfig(t, "a"), job.Job)
	s := serveCluster(t, c)
	b := newBrowser(t, s)
	b.open(job.startRun(c, s, "\x1b[1mbold\x1b(B\x1b[m\n10%\r50%\x1b]0;ti"))
	b.waitForText(".log", "50%")
	b.requireLogText("bold\n50%")
	job.print("tle\a\r100%\n")
	b.updateUntilText(".log", "100%")
	b.requireLogText("bold\n100%\n")
	b.checkTerminalDecoder()

	const scrollState = "[log.scrollTop === 0, log.scrollHeight - log.scrollTop - log.clientHeight < 2, follow.checked, document.getElementById('log-truncated').hidden]"
	printAndCheck := func(kibibytes int, lastLine, want string) {
		t.Helper()
		job.print(strings.Repeat(strings.Repeat("x", 127)+"\n", 8*kibibytes) + lastLine + "\n")
		b.updateUntilText(".log > :nth-last-child(2)", lastLine)
		if got := b.evaluate(scrollState); got != want {
			t.Fatalf("after %q, %s is %s, want %s", lastLine, scrollState, got, want)
		}
	}
	printAndCheck(10, "followed", "false,true,true,true")
	b.evaluate("log.scrollTop = 0")
	printAndCheck(1020, "past the limit", "true,false,false,true")
	job.print("paused\n")
	b.updateUntilText("#log-status", "There is more output")
	b.evaluate("log.scrollTop = log.scrollHeight")
	b.waitForText(".log > :nth-last-child(2)", "paused")
	printAndCheck(40, "truncated", "false,true,true,false")
	if got := b.evaluate("[log.textContent.startsWith('xxx'), log.textContent.length >> 15]"); got != "true,32" {
		t.Errorf("whether the head is removed, and the length in units of 32 KiB: got %s, want true,32", got)
	}

	b.runActions(chromedp.Reload())
	b.waitForText(".log > :nth-last-child(2)", "truncated")
	b.waitForText(".log > :first-child", "KiB are omitted here.]\n"+strings.Repeat("x", 127)+"\n")
	b.waitForText("#log-truncated:not([hidden])")
}

// checkTerminalDecoder decodes each sample in chunks of every size.
func (b *browser) checkTerminalDecoder() {
	b.t.Helper()
	samples := map[string]string{
		"\x1b[1;31mred\x1b(B\x1b[m \x1b[38:2::1:2:3mrgb\x0f":               "red rgb\n",
		"\x1b[?25l\x1b7a\x1b8\x1b[2 q\x1b=\x1b[?25h\n":                     "a\n",
		"\x1b]0;title\aa \x1b]8;;https://x.test\x1b\\link\x1b]8;;\x1b\\\n": "a link\n",
		"\x1bP1$r0m\x1b\\a\x1b_b\x1b\\\n":                                  "a\n",
		"\x1b]unterminated\nnext\n\x1b]at the end":                         "unterminated\nnext\nat the end\n",
		"a\r\nb\r\r\n\r\nc\r":                                              "a\nb\n\nc\n",
		"100 files\r\x1b[Kdone\n| a\x1b[1G/ b\x1b[G\x1b[0m\n":              "done\n/ b\n",
		"a\x1b[2Ab\x1b[5;1Hc\x1b[3Cd\n\x1b[1Ae":                            "a\nb\nc d\ne\n",
		"|\b/\b😀\bok\a\x00\tN\bN\n\bx":                                     "ok\tN\nx\n",
		"é€😀 <b>\xff\n\xe2\x82":                                            "é€😀 <b>\ufffd\n\ufffd\n",
	}
	for input, want := range samples {
		got := b.evaluate(fmt.Sprintf(`import("./assets/terminal.js").then(({TerminalDecoder}) => {
			const bytes = Uint8Array.fromBase64(%s), results = new Set();
			for (let size = 1; size <= bytes.length; size++) {
				let decoder = new TerminalDecoder(), text = "";
				for (let start = 0; start < bytes.length; start += size) text += decoder.decode(bytes.subarray(start, start + size));
				results.add(text + decoder.flush());
			}
			return [...results].join(" or ");
		})`, must(json.Marshal([]byte(input)))))
		if got != want {
			b.t.Errorf("decoding %q: got %q, want %q", input, got, want)
		}
	}
}
