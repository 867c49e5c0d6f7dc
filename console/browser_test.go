package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/workflow"
)

func TestNavigateFromFailingJobToLog(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	testCluster.Start(newConfigWithLogs(t, "a"), shardjob.Job{Name: "fine", Handler: cluster.Succeed}, shardjob.Job{
		Name: "payouts", Shards: 3, Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if writeLog(ctx, s, "item %d calls the bank, attempt %d", s.Item, s.Attempt); s.Item == 1 {
				return errors.New("the bank is closed")
			}
			return nil
		},
	})
	testCluster.Trigger("payouts", admin.TriggerOptions{})
	b := newBrowser(t, serveCluster(t, testCluster))
	b.open("")
	b.waitForText("h1", "1 of 2 jobs needs attention")
	b.waitForText("#jobs tbody", "payouts", "failing", "the bank is closed", "shardjob rerun payouts --fire")
	b.click("#job-payouts th a")
	b.waitForText("#why", "item 1: the bank is closed")

	b.runActions(chromedp.Focus(`.grid a[tabindex="0"]`), chromedp.KeyEvent(kb.ArrowDown+kb.ArrowDown+kb.Enter))
	b.waitForText("h1", "Item 1 of payouts")
	b.waitForText("#message", "the bank is closed")
	b.waitForText(".log", "item 1 calls the bank, attempt 2")
	b.click("#logs .tabs a:first-child")
	b.waitForText(".log", "item 1 calls the bank, attempt 1")
	response, err := http.Get(b.evaluate("document.getElementById('download').href"))
	checkNoError(t, err)
	defer response.Body.Close()
	if got := response.Header.Get("Content-Disposition"); response.StatusCode != http.StatusOK || !strings.HasPrefix(got, "attachment; filename=payouts_") {
		t.Errorf("the download is %s, %q", response.Status, got)
	}
	b.runActions(chromedp.Click("#commands dd:first-of-type .copy"))
	b.waitForText("#announcement", "ed") // copied, or selected where the clipboard is refused
}

func TestAFailoverAndAnOutageAppearLive(t *testing.T) {
	t.Parallel()
	testCluster, more := cluster.New(t), make(chan struct{})
	job := shardjob.Job{Name: "long", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if writeLog(ctx, s, "recovered: %v", s.Recovered); !s.Recovered {
			<-ctx.Done()
			return ctx.Err()
		}
		select {
		case <-more:
			writeLog(ctx, s, "a later line")
		case <-ctx.Done():
		}
		return ctx.Err()
	}}
	first := testCluster.Start(withShortLease(newConfigWithLogs(t, "first")), job)
	must(testCluster.Admin.Trigger(t.Context(), "long", admin.TriggerOptions{}))
	proxy := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
	s := serve(t, Config{Etcd: testbed.NewClient(t, proxy.Addr()), Namespaces: []string{testCluster.Namespace}})
	b := newBrowser(t, s)
	b.open("job?job=long")
	b.waitForText(".grid tbody .running")
	b.waitForText("#holders", "first")
	b.runActions(chromedp.Focus("#commands dd:first-of-type .copy"))
	b.evaluate("window.focused = document.activeElement")

	testCluster.Start(newConfigWithLogs(t, "second"), job)
	first.Crash()
	b.waitForText("#holders", "second")
	b.waitForText(".grid tbody .running.failed-over")
	if b.evaluate("window.focused === document.activeElement") != "true" {
		t.Error("the page was loaded anew, or an update took the focus")
	}

	b.click(".grid tbody .failed-over")
	b.waitForText(".log", "recovered: true")
	close(more)
	b.waitForText(".log", "recovered: true", "a later line")
	b.waitForText(".title", "succeeded")

	proxy.Disconnect()
	b.waitForText("#connection", "etcd is unreachable", "shows the state of", "UTC", "ago")
	b.waitForText(".title", "succeeded")
	if got := gatherGauges(t, s); len(got) != 1 || got["up"] != 0 {
		t.Errorf("without etcd the gauges are %v", got)
	}
	proxy.Restore()
	b.waitForText(".live-indicator:not(.off)", "Live")
}

func TestMarkupIsEscaped(t *testing.T) {
	t.Parallel()
	markup := func(where string) string { return `"></title></pre><script>window.ran = "` + where + `"</script>` }
	handler := func(ctx context.Context, s *shardjob.Shard) error {
		writeLog(ctx, s, "%s", markup("output"))
		return errors.New(markup("error"))
	}
	testCluster := cluster.New(t)
	in := testCluster.Prepare(newConfigWithLogs(t, "a"), shardjob.Job{Name: "odd", Description: markup("description"), Parameter: markup("parameter"), Handler: handler})
	checkNoError(t, workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "one", Handler: handler}}}))
	in.Start(t.Context())
	request := testCluster.Trigger("odd", admin.TriggerOptions{})
	testCluster.Trigger("flow", admin.TriggerOptions{Parameter: markup("parameter")})
	run := must(testCluster.Admin.Runs(t.Context(), "odd", admin.Query{}))[0]
	b := newBrowser(t, serveCluster(t, testCluster))
	for path, shown := range map[string][]string{
		"jobs": {"description", "error"}, "job?job=odd": {"description", "parameter", "error"}, "fire?job=odd&request=" + request.ID: {"error"},
		"run?id=" + run.ID: {"error", "output"}, "workflow?job=flow": {"parameter", "error"},
	} {
		b.open(path)
		for _, where := range shown {
			b.waitForText("main", markup(where))
		}
		if got := b.evaluate("[window.ran, document.querySelectorAll('script:not([src^=assets])').length]"); got != ",0" {
			t.Errorf("%s: what ran, and the number of injected scripts: %s", path, got)
		}
	}
}

func TestTheListTakesNoMoreReadsAfterManyDeploys(t *testing.T) {
	t.Parallel()
	testCluster, ctx := cluster.New(t), t.Context()
	var jobs []shardjob.Job
	for i := range 110 {
		jobs = append(jobs, shardjob.Job{Name: fmt.Sprint("job-", i), Cron: "0 0 29 2 *", Handler: cluster.Succeed})
	}
	client, reads := newCountingClient(t, testCluster.Namespace)
	s := serve(t, Config{Etcd: client, Namespaces: []string{testCluster.Namespace}})
	s.waitForBody("", "No jobs yet")
	toLoad := reads.Load()

	var pair [2]*shardjobtest.Instance
	for round := range 26 {
		for i, old := range pair {
			if old != nil && i == 0 {
				// Revoke its lease now instead of waiting for it to expire.
				lease := must((*status.Reader)(testCluster.Admin).Registry().Snapshot(ctx, "job-0")).Servers().Instance(old.ID).Lease
				old.Crash()
				must(testCluster.Etcd.Revoke(ctx, clientv3.LeaseID(lease)))
			} else if old != nil {
				checkNoError(t, old.Stop())
			}
			pair[i] = testCluster.Start(newConfig(fmt.Sprint("instance-", round, "-", i)), jobs...)
		}
	}
	b := newBrowser(t, s)
	b.open("")
	b.waitForText(".title", "No job has a problem", "2 live instances")
	b.waitForText(".paging", "110 in all")
	for range 20 {
		for _, path := range []string{"jobs?page=3", "job?job=job-7", "instances", "api/jobs"} {
			s.waitForBody(path, "instances")
		}
	}
	t.Logf("%d reads to load, %d in all", toLoad, reads.Load())
	// A slow read is sent twice, and a watch that a busy machine starves is listed again.
	if all := reads.Load(); all > 4*toLoad {
		t.Errorf("an empty namespace took %d reads, and the deploys and 80 views made that %d", toLoad, all)
	}
	checkNoError(t, testCluster.Admin.Dump(ctx, "job-0", func(key, _ string) {
		if strings.Contains(key, "instance-") && !strings.Contains(key, "instance-25-") {
			t.Errorf("%s is still stored", key)
		}
	}))
}
