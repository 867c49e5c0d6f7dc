package console

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// axeVariable is the environment variable with the path of axe.min.js, from the npm package axe-core.
const axeVariable = "SHARDJOB_TEST_AXE"

//go:embed testdata/axe_runner.js
var axeRunnerSource string

func readAxeSource(t *testing.T) string {
	path := os.Getenv(axeVariable)
	if path == "" && os.Getenv("CI") == "true" {
		t.Fatalf("%s is not set, and no test is skipped when CI=true", axeVariable)
	} else if path == "" {
		t.Skipf("this test needs axe-core: install it with npm, and set %s to the path of its axe.min.js", axeVariable)
	}
	source, err := os.ReadFile(path)
	checkNoError(t, err)
	return string(source)
}

// serveEveryFeature serves a namespace that uses each feature with a page. Each name and text ends in suffix. Nothing
// fires on a schedule, so the pages do not change.
func serveEveryFeature(t *testing.T, suffix string) *site {
	c, ctx := cluster.New(t), t.Context()
	gate := c.NewGate()
	t.Cleanup(gate.Open)
	failItemOne := func(ctx context.Context, s *shardjob.Shard) error {
		if writeLog(ctx, s, "calling the bank%s", suffix); s.Item == 1 {
			return errors.New("the bank is closed" + suffix)
		}
		return nil
	}
	const yearly = "0 0 1 1 *"
	config := newRunnerConfig(t, "runner"+suffix)
	config.Host, config.Labels, config.Pools = "host"+suffix, map[string]string{"zone": "eu" + suffix}, map[string]int{"warehouse" + suffix: 1}
	instance := c.Prepare(config,
		shardjob.Job{
			Name: "payouts" + suffix, Description: "Pays" + suffix, Parameter: "eur" + suffix, Cron: yearly, Deadline: "1h", Shards: 3,
			Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond}, Handler: failItemOne,
		},
		shardjob.Job{Name: "export" + suffix, Shards: 2, Pool: "warehouse" + suffix, Handler: gate.Wait},
		shardjob.Job{Name: "consumer" + suffix, Continuous: true, Handler: gate.Wait},
		shardjob.Job{Name: "refresh" + suffix, Broadcast: true, Cron: yearly, Handler: cluster.Succeed})
	checkNoError(t, instance.Register(must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "report" + suffix, Handler: cluster.Succeed}, "payouts"+suffix))))
	checkNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{Name: "flow" + suffix, Steps: []workflow.Step{
		{Name: "list", Handler: func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte("[1, 2]")) }},
		{Name: "load" + suffix, After: []string{"list"}, ForEach: "list", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			if workflow.InputOf(ctx).Task.Index == 1 {
				return errors.New("the warehouse is read-only" + suffix)
			}
			return nil
		}},
		{Name: "post", After: []string{"load" + suffix}, Handler: cluster.Succeed},
	}}))
	queue := must(timer.NewQueue(instance.Scheduler, timer.Config[string]{
		Name: "orders" + suffix, Shards: 1, Handler: func(context.Context, timer.Event[string]) error { return errors.New("503" + suffix) },
	}))
	instance.Start(ctx)
	departing := c.Start(newConfig("departed" + suffix))
	checkNoError(t, queue.SetBatch(ctx, []timer.Timer[string]{{ID: "order" + suffix, At: time.Now(), Payload: "payload" + suffix}}))
	c.SendTrigger("export"+suffix, admin.TriggerOptions{})
	for _, name := range []string{"payouts", "refresh", "flow"} {
		c.Trigger(name+suffix, admin.TriggerOptions{})
	}
	checkNoError(t, c.Admin.Pause(ctx, "refresh"+suffix))
	must(c.Admin.Silence(ctx, "payouts"+suffix, time.Hour))

	s := serve(t, Config{Etcd: c.Etcd, Namespaces: []string{c.Namespace, "empty" + suffix}}).waitUntilLoaded()
	s.waitForBody("", "the bank is closed", "the warehouse is read-only", "1 failed")
	checkNoError(t, departing.Stop())
	testbed.WaitUntil(t, "the departure", func() bool { _, body := s.get(""); return strings.Contains(body, "1 live instance") })
	return s
}

// crawlEveryPage returns pages that together have all the markup of s.
func (s *site) crawlEveryPage() []crawledPage {
	pages := selectCoveringPages(s.crawl("jobs", "job?job=missing"))
	unreached := []string{}
	for name := range pageBuilders {
		if !slices.ContainsFunc(pages, func(page crawledPage) bool { return page.name == name }) {
			unreached = append(unreached, name)
		}
	}
	if len(unreached) > 0 {
		s.t.Errorf("no link leads to the pages %v; add their feature to serveEveryFeature", unreached)
	}
	return pages
}

// replacePage shows path in the open document, which is far cheaper than loading the scripts again. It pauses live
// updates, expands the details, and waits for a log.
func (b *browser) replacePage(path string) {
	b.t.Helper()
	if b.evaluate(fmt.Sprintf(`fetch(%q).then((response) => response.text()).then((html) => {
		const next = new DOMParser().parseFromString(html, "text/html");
		[document.title, document.body] = [next.title, next.body];
		Object.assign(document.getElementById("live"), {checked: false}).parentElement.hidden = false;
		for (const details of document.querySelectorAll("main details")) details.open = true;
		document.dispatchEvent(new CustomEvent("pageupdate", {detail: document}));
		return document.querySelector("#log-tools [data-url]") !== null;
	})`, path)) == "true" {
		b.waitForText(".log > :nth-last-child(2)")
	}
}

// openWithoutUpdates opens a page for replacePage, once no live update is in flight.
func (b *browser) openWithoutUpdates() {
	b.t.Helper()
	b.open("")
	b.evaluate(waitForUpdateScript + `.then(() => document.getElementById("live").checked = false)`)
}

func TestEveryPagePassesAxeInEachScheme(t *testing.T) {
	t.Parallel()
	source := readAxeSource(t)
	s := serveEveryFeature(t, "")
	b := newBrowser(t, s)
	b.openWithoutUpdates()
	b.runActions(chromedp.Evaluate[chromedp.Void](source), chromedp.Evaluate[chromedp.Void](axeRunnerSource))
	for _, page := range s.crawlEveryPage() {
		b.replacePage(page.path)
		// Only these two rules depend on the scheme.
		for scheme, options := range map[string]string{"light": "{}", "dark": `{runOnly: ["color-contrast", "link-in-text-block"]}`} {
			b.emulateColorScheme(scheme)
			if violations := b.evaluate("findViolations(" + options + ")"); violations != "" {
				t.Errorf("%s, %s: %s", page.path, scheme, violations)
			}
		}
	}
}

func TestLongNamesFitAPhone(t *testing.T) {
	t.Parallel()
	s := serveEveryFeature(t, strings.Repeat("W", 80))
	b := newBrowser(t, s)
	b.runActions(chromedp.EmulateViewport(360, 700))
	b.openWithoutUpdates()
	for _, page := range s.crawlEveryPage() {
		b.replacePage(page.path)
		// A grid or a graph is in a .scroll, and a .flush card would otherwise hide its overflow.
		if overflowing := b.evaluate(`document.querySelector(".menu").open = true,
			[document.documentElement, ...document.querySelectorAll(".card:not(.scroll)")].filter((box) => box.scrollWidth > box.clientWidth).map((box) =>
				box.cloneNode().outerHTML + " with " + [...box.querySelectorAll(":not(.scroll *)")].findLast((element) => element.getBoundingClientRect().right > 360)?.outerHTML.slice(0, 200))`); overflowing != "" {
			t.Errorf("%s is too wide: %s", page.path, overflowing)
		}
	}
}
