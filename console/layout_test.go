package console

import (
	"context"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
)

var screenshots = flag.String("screenshots", "", "save a screenshot of every page in this `directory`")

func newSleepHandler(length time.Duration) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		backoff.Sleep(ctx, length*time.Duration(4+(s.FireTime.Unix()*7+int64(s.Item))%5)/8)
		return ctx.Err()
	}
}

func sampleJobs(broken time.Time) []shardjob.Job {
	pay := func(ctx context.Context, s *shardjob.Shard) error {
		writeLog(ctx, s, "loaded 412 payouts for partition %d of %d\nPOST /v2/batches, attempt %d", s.Item, s.Count, s.Attempt)
		if err := newSleepHandler(200*time.Millisecond)(ctx, s); err != nil || s.Item != 2 || s.FireTime.Before(broken) {
			return err
		}
		writeLog(ctx, s, "503 Service Unavailable\nno payout of this batch was sent")
		return errors.New("the bank's gateway answered 503 Service Unavailable")
	}
	return []shardjob.Job{
		{Name: "payouts", Description: "Sends merchants their money", Cron: "@every 1s", Shards: 6, Timeout: time.Minute, Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond}, Handler: pay},
		{Name: "invoices", Description: "Issues what is due", Cron: "*/2 * * * * *", Shards: 12, Handler: newSleepHandler(300 * time.Millisecond)},
		{Name: "fx-rates", Cron: "@every 1s", Handler: newSleepHandler(40 * time.Millisecond)},
		{Name: "dunning", Description: "Reminds late payers", Cron: "0 9 * * MON-FRI", TimeZone: "Europe/Berlin", Shards: 4, Handler: cluster.Succeed},
		{Name: "statements", Cron: "0 6 1 * *", Shards: 8, Handler: cluster.Succeed},
	}
}

func sampleWorkflow() workflow.Workflow {
	step := func(name string, length time.Duration, after ...string) workflow.Step {
		return workflow.Step{Name: name, Handler: newSleepHandler(length), After: after}
	}
	return workflow.Workflow{Name: "settle", Cron: "0 2 * * *", Description: "Closes the day", Steps: []workflow.Step{
		step("extract", 4*time.Second), step("cards", 3*time.Second, "extract"), step("transfers", time.Hour, "extract"),
		step("post", time.Second, "cards", "transfers", "extract"),
	}}
}

// startSampleCluster starts jobs in every state, and waits until payouts has had more than fires fires.
func startSampleCluster(t *testing.T, fires int) *cluster.Cluster {
	testCluster, ctx := cluster.NewOn(t, testbed.NewClient(t), "payments"), t.Context()
	t.Cleanup(func() {
		must(testCluster.Etcd.Delete(context.Background(), "/shardjob/payments/", clientv3.WithPrefix()))
	})
	jobs := sampleJobs(time.Now().Add(time.Duration(fires-3) * time.Second))
	for _, id := range []string{"pay-1", "pay-2", "pay-3"} {
		config := newConfigWithLogs(t, id)
		config.Host, config.Labels, config.DrainTimeout = "node-"+id[4:], map[string]string{"zone": "eu-" + id[4:]}, time.Millisecond
		in := testCluster.Prepare(config, jobs...)
		checkNoError(t, workflow.Register(in.Scheduler, sampleWorkflow()))
		in.Start(ctx)
	}
	checkNoError(t, testCluster.Admin.Pause(ctx, "dunning"))
	checkNoError(t, testCluster.Admin.SetShards(ctx, "statements", 16))
	must(testCluster.Etcd.Put(ctx, (*status.Reader)(testCluster.Admin).Registry().ConfigKey("statements", "cron"), "0 6 31 2 *"))
	must(testCluster.Admin.Trigger(ctx, "settle", admin.TriggerOptions{}))
	testbed.WaitUntil(t, "the fires", func() bool {
		list := must(testCluster.Admin.Fires(ctx, "payouts", admin.Query{}))
		return len(list) > fires && list[1].State == admin.Failed
	})
	return testCluster
}

func TestEveryPageFitsEachViewportAndTheme(t *testing.T) {
	t.Parallel()
	fires := 3
	if *screenshots != "" {
		fires = 26
	}
	testCluster := startSampleCluster(t, fires)
	run := must(testCluster.Admin.Runs(t.Context(), "payouts", admin.Query{States: []admin.State{admin.Failed}}))[0]
	s := serve(t, Config{Etcd: testCluster.Etcd, Namespaces: []string{"payments", "empty"}, Endpoints: []string{"etcd:2379"}}).waitUntilLoaded()
	b := newBrowser(t, s)
	for _, page := range []struct{ name, path, text string }{
		{"jobs", "", "gateway answered 503"},
		{"job", "job?job=payouts", "Start lag"},
		{"fire", "fire?job=payouts&fire=" + run.FireTime.Format(time.RFC3339), "5 succeeded"},
		{"run", "run?id=" + run.ID, "no payout of this batch"},
		{"workflow", "workflow?job=settle", "Waits for"},
		{"instances", "instances", "leader"},
		{"job-edited", "job?job=statements", "the code has 8"},
		{"jobs-empty", "?namespace=empty", "No jobs yet"},
		{"instances-empty", "instances?namespace=empty", "No live instances"},
		{"missing", "job?job=gone", "has no job"},
	} {
		b.open(page.path)
		b.waitForText("main", page.text)
		b.checkLayout(page.name)
	}
}

// checkLayout checks the open page in each viewport and theme, and saves its screenshots under name.
func (b *browser) checkLayout(name string) {
	t := b.t
	t.Helper()
	backgrounds := map[string]bool{}
	for _, theme := range []struct {
		name, scheme string
		width        int64
	}{{"light", "light", 1360}, {"dark", "dark", 1360}, {"phone", "light", 375}} {
		b.runActions(chromedp.EmulateViewport(theme.width, 700))
		b.emulateColorScheme(theme.scheme)
		if overflow := b.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"); overflow != "0" {
			t.Errorf("%s, %s: the page is %s px too wide", name, theme.name, overflow)
		}
		backgrounds[b.evaluate("getComputedStyle(document.body).backgroundColor")] = true
		if *screenshots != "" {
			checkNoError(t, os.WriteFile(filepath.Join(*screenshots, name+"-"+theme.name+".png"), must(chromedp.Run(b.ctx, chromedp.FullScreenshot(100))), 0o644))
		}
	}
	if len(backgrounds) != 2 {
		t.Errorf("%s: light and dark have the backgrounds %v", name, backgrounds)
	}
}

func (b *browser) emulateColorScheme(scheme string) {
	must(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}}))
}
