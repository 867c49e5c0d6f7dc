package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/timer"
)

func TestFindAFailedTimerAndItsLog(t *testing.T) {
	t.Parallel()
	const markup = `"><script>window.ran = 1</script>`
	c, ctx := cluster.New(t), t.Context()
	instance := c.Prepare(newConfigWithLogs(t, "a"), shardjob.Job{Name: "plain", Handler: cluster.Succeed})
	queue := must(timer.NewQueue(instance.Scheduler, timer.Config[string]{
		Name: "orders", Shards: 2, Description: "Expires unpaid orders",
		Handler: func(ctx context.Context, event timer.Event[string]) error {
			writeLog(ctx, event.Shard, "POST /expire for %s", event.ID)
			return errors.New("the shop responded with 503: " + event.Payload)
		},
	}))
	instance.Start(ctx)
	timers := []timer.Timer[string]{{ID: "order-1", At: time.Now(), Payload: markup}, {ID: markup, At: time.Now()}, {ID: "-it's\n", At: time.Now()}, {ID: "-x", At: time.Now()}}
	for i := range timersPerPage + 1 {
		timers = append(timers, timer.Timer[string]{ID: fmt.Sprintf("order-1%02d", i), Cron: "0 9 29 2 *", TimeZone: "Europe/Berlin", Payload: "unlisted"})
	}
	checkNoError(t, queue.SetBatch(ctx, timers))
	s := serve(t, Config{Etcd: c.Etcd, Namespaces: []string{c.Namespace}, Endpoints: []string{}}).waitUntilLoaded()
	waitForGauges(t, s, map[string]float64{"timers orders total": 30, "timers orders pending": 26, "timers orders overdue": 0, "timers orders failed": 4})

	b := newBrowser(t, s)
	b.open("")
	b.waitForText("#job-orders", "timer queue", "failing", "26 pending, 0 overdue, 4 failed", "shardjob timers orders --failed")
	b.checkLayout("jobs-queue")
	b.click("#job-orders th a")
	b.waitForText("#timers", markup, "shardjob timer rerun orders order-1 --namespace",
		`shardjob timer rerun orders '"-it'\''s\n"' --namespace `+c.Namespace+" --quoted", "--namespace "+c.Namespace+" -- orders -x")
	b.checkLayout("timers")
	b.runActions(chromedp.SendKeys("#search", "order-1"))
	b.waitForUpdate()
	if got := b.evaluate("document.activeElement.value"); got != "order-1" {
		t.Fatalf("the focused element has the value %q after a live update, expected the typed id", got)
	}
	b.runActions(chromedp.KeyEvent(kb.Enter))
	b.waitForText("#payload", "window.ran")
	b.waitForText("#timer", "failed", "503: "+markup)
	b.checkLayout("timer")
	if got := b.evaluate("[window.ran, document.querySelectorAll('script:not([src^=assets])').length]"); got != ",0" {
		t.Errorf("window.ran and the script count are %s, expected no injected script", got)
	}
	b.click("#failed-run")
	b.waitForText(".log", "POST /expire for order-1")
	b.waitForText("#commands", "shardjob timers orders --failed")

	first := decodeData[timersPage](t, s.waitForBody("api/timers?job=orders&id=order-1", "order-100"))
	second := decodeData[timersPage](t, s.waitForBody("api/timers?job=orders&id=order-1&after="+url.QueryEscape(first.After), "order-125"))
	if len(first.Timers) != timersPerPage-1 || len(second.Timers) != 2 || second.After != "" || first.Timers[0].Payload != nil {
		t.Errorf("the pages are %+v and %+v, expected 26 timers in all without payloads", first, second)
	}
	s.waitForBody("timers?job=orders&id=absent", "No timer matches")
	s.waitForBody("job?job=orders", "Runs of each item", "Items and settings")
	for path, expected := range map[string]int{"timers?job=plain": http.StatusNotFound, "timers?job=orders&id=" + strings.Repeat("x", 257): http.StatusBadRequest} {
		if status, _ := s.get(path); status != expected {
			t.Errorf("GET %.40s: got %d, expected %d", path, status, expected)
		}
	}
}

func TestOverdueTimersAreAProblemUnlessTheQueueIsPaused(t *testing.T) {
	t.Parallel()
	c, ctx := cluster.New(t), t.Context()
	instance := c.Prepare(newConfig("a"))
	queue := must(timer.NewQueue(instance.Scheduler, timer.Config[int]{
		Name: "orders", Shards: 1, Handler: func(ctx context.Context, event timer.Event[int]) error { return nil },
	}))
	instance.Start(ctx)
	s := serveCluster(t, c)
	s.waitForBody("api/jobs?show=queues", `"state":"continuous"`)
	checkNoError(t, c.Admin.Pause(ctx, "orders"))
	waitForGauges(t, s, map[string]float64{"job_running_items orders": 0, "job_paused orders": 1})
	checkNoError(t, queue.Set(ctx, timer.Timer[int]{ID: "late", At: time.Now().Add(-time.Hour)}))
	s.waitForBody("api/jobs", `"overdue":1`, `"troubled":0`)

	v := must(s.getView(c.Namespace))
	resumed := *v.snapshot.Load().byName["orders"].jobSnapshot
	resumed.Paused = false
	if j := newJob(&resumed, v.getTimerReading("orders")); j.ProblemKind != problemOverdue {
		t.Errorf("the problem of a running queue with an overdue timer is %q, expected %q", j.ProblemKind, problemOverdue)
	}
}
