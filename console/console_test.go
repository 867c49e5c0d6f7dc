package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
)

func TestInvalidParametersReturnErrors(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "plain", Handler: cluster.Succeed})
	s := serveCluster(t, testCluster)
	s.waitForBody("api/jobs", "plain")
	for path, want := range map[string]string{
		"jobs?page=0": "400 not a number", "jobs?show=odd": "400 no filter", "jobs?zone=Berlin": "400 time zone",
		"jobs?namespace=other": "404 no namespace", "job?job=odd": "404 has no job", "workflow?job=plain": "404 not a workflow",
		"fire?job=plain": "400 Name a fire", "fire?job=plain&fire=soon": "400 not a time", "fire?job=plain&request=odd": "404 no run",
		"run?id=odd": "400 not a run id", "run?id=plain:20270131T060000Z:-3": "404 no such run",
	} {
		for _, root := range []string{"", "api/"} {
			if status, body := s.get(root + path); fmt.Sprint(status) != want[:3] || !strings.Contains(body, want[4:]) {
				t.Errorf("%s%s: got %d %s, want %s", root, path, status, body, want)
			}
		}
	}
	response, err := http.Post(s.url+"api/jobs", "", nil)
	checkNoError(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusMethodNotAllowed {
		t.Errorf("a POST got %s", response.Status)
	}
}

func TestSearchFiltersAndPaging(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	jobs := []shardjob.Job{{Name: "zebra", Description: "Counts the Stripes", Handler: func(context.Context, *shardjob.Shard) error { return errors.New("lost count") }}}
	for i := range 60 {
		jobs = append(jobs, shardjob.Job{Name: fmt.Sprintf("job-%02d", i), Handler: cluster.Succeed})
	}
	testCluster.Start(newConfig("a"), jobs...)
	testCluster.Trigger("zebra", admin.TriggerOptions{})
	checkNoError(t, testCluster.Admin.Pause(t.Context(), "job-07"))
	s := serveCluster(t, testCluster)
	s.waitForBody("api/jobs", `"troubled":1,`, "lost count", `"state":"paused"`)
	for query, want := range map[string]string{
		"": "50 from zebra", "page=2": "11 from job-49", "page=9": "11 from job-49", "q=+STRIPES+counts": "1 from zebra",
		"q=job-1": "10 from job-10", "show=paused": "1 from job-07", "show=trouble": "1 from zebra",
	} {
		jobs := decodeData[overview](t, s.waitForBody("api/jobs?"+query)).Jobs
		if got := fmt.Sprint(len(jobs), " from ", jobs[0].Name); got != want {
			t.Errorf("%q: got %s, want %s", query, got, want)
		}
	}
	s.waitForBody("jobs?zone=Asia/Tokyo", " JST<", "zone=Asia%2FTokyo")
}

// gatherGauges returns the collector's values by name, without its prefix, and the labels after namespace.
func gatherGauges(t *testing.T, s *site) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	checkNoError(t, registry.Register(s.Collector()))
	values := map[string]float64{}
	for _, family := range must(registry.Gather()) {
		for _, metric := range family.GetMetric() {
			name := strings.TrimPrefix(strings.TrimPrefix(family.GetName(), "shardjob_"), "cluster_")
			for _, label := range metric.GetLabel() {
				if label.GetName() != "namespace" {
					name += " " + label.GetValue()
				}
			}
			values[name] = metric.GetGauge().GetValue()
		}
	}
	return values
}

func waitForGauges(t *testing.T, s *site, want map[string]float64) (got map[string]float64) {
	t.Helper()
	testbed.WaitUntilNoError(t, "the gauges", func() error {
		got = gatherGauges(t, s)
		for name, value := range want {
			if is, has := got[name]; !has || is != value {
				return fmt.Errorf("%s is not %v in %v", name, value, got)
			}
		}
		return nil
	})
	return got
}

func TestMetricsShowAnOverdueJobWhileEveryInstanceIsDead(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	var broken atomic.Bool
	broken.Store(true)
	in := testCluster.Start(withShortLease(newConfig("a")),
		shardjob.Job{Name: "tick", Cron: "@every 1s", Shards: 3, Handler: cluster.Succeed},
		shardjob.Job{Name: "resting", Cron: "@every 1s", Handler: cluster.Succeed},
		shardjob.Job{Name: "manual", Shards: 2, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && broken.Load() {
				return errors.New("broken")
			}
			return nil
		}})
	checkNoError(t, testCluster.Admin.Pause(t.Context(), "resting"))
	fire := testCluster.Trigger("manual", admin.TriggerOptions{})
	s := serveCluster(t, testCluster)
	got := waitForGauges(t, s, map[string]float64{
		"up": 1, "instances": 1, "leaders": 1, "job_paused resting": 1, "job_paused tick": 0, "job_items tick held": 3,
		"job_last_fire_failed manual": 1, "job_last_fire_failed tick": 0, "etcd_quota_bytes": 2 << 30,
	})
	for _, name := range []string{"job_next_due_timestamp_seconds resting", "job_next_due_timestamp_seconds manual", "job_last_success_timestamp_seconds manual"} {
		if _, has := got[name]; has {
			t.Errorf("%s is not absent", name)
		}
	}
	broken.Store(false)
	must(testCluster.Admin.Wait(t.Context(), "manual", must(testCluster.Admin.Rerun(t.Context(), "manual", admin.RerunOptions{})).ID))
	waitForGauges(t, s, map[string]float64{"job_last_fire_failed manual": 0, "job_last_success_timestamp_seconds manual": float64(fire.FireTime.UnixMilli()) / 1000})
	testbed.WaitUntil(t, "a success", func() bool { return gatherGauges(t, s)["job_last_success_timestamp_seconds tick"] > 0 })

	in.Crash()
	got = waitForGauges(t, s, map[string]float64{"up": 1, "instances": 0, "leaders": 0, "job_items tick held": 0, "job_items tick unheld": 3})
	due := got["job_next_due_timestamp_seconds tick"]
	if last := got["job_last_success_timestamp_seconds tick"]; due <= last || due > float64(time.Now().Unix()) {
		t.Errorf("it is due at %.0f, after a success at %.0f", due, last)
	}
	s.waitForBody("", "No instance is live", "2 of 3 jobs need attention") // the paused one is meant not to run
}

func TestALongRunIsOverrunningUntilItsHolderDies(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	hang := func(ctx context.Context, s *shardjob.Shard) error {
		if s.Item == 1 {
			<-ctx.Done()
		}
		return ctx.Err()
	}
	in := testCluster.Start(withShortLease(newConfig("a")), shardjob.Job{Name: "slow", Cron: "@every 1s", Shards: 2, Handler: hang},
		shardjob.Job{Name: "tick", Cron: "@every 1s", Handler: cluster.Succeed})
	s := serveCluster(t, testCluster)
	waitForGauges(t, s, map[string]float64{"job_overrunning slow": 1, "job_overrunning tick": 0})
	in.Crash()
	got := waitForGauges(t, s, map[string]float64{"job_overrunning slow": 0, "job_items slow unheld": 2})
	if late := float64(time.Now().Unix()) - got["job_next_due_timestamp_seconds slow"]; late < 14 || late > 3600 {
		t.Errorf("it is %.0f s late", late)
	}
}

func TestReadOnlyUserCanLoadEveryPage(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{})
	root, ctx := etcd.NewClient(t), t.Context()
	testCluster := cluster.NewOn(t, root, "billing")
	in := testCluster.Prepare(newConfig("a"))
	checkNoError(t, workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "one", Handler: cluster.Succeed}}}))
	in.Start(ctx)
	testCluster.Trigger("flow", admin.TriggerOptions{})
	run := must(testCluster.Admin.Runs(ctx, "flow.one", admin.Query{}))[0]
	checkNoError(t, in.Stop())
	must(root.Put(ctx, "/shardjob/other/config/secret/paused", "true"))

	everything := serve(t, Config{Etcd: root, Namespaces: []string{"billing"}, Discover: true})
	everything.waitForBody("api/jobs?namespace=other", `"namespaces":["billing","other"]`, "secret")

	must(root.RoleAdd(ctx, "read"))
	must(root.RoleGrantPermission(ctx, "read", "/shardjob/billing/", "/shardjob/billing0", clientv3.PermissionType(clientv3.PermRead)))
	must(root.UserAdd(ctx, "viewer", "password"))
	must(root.UserGrantRole(ctx, "viewer", "read"))
	etcd.EnableAuth("root-password")
	config := etcd.ClientConfig()
	config.Username, config.Password = "viewer", "password"
	s := serve(t, Config{Etcd: testbed.Dial(t, config), Namespaces: []string{"billing"}, Discover: true})
	s.waitForBody("api/jobs", `"namespaces":["billing"]`, `"connected":true`, "flow.one")
	s.waitForBody("job?job=flow.one", "no live instance has it")
	s.waitForBody("fire?job=flow.one&request="+run.Request, "1 succeeded")
	s.waitForBody("run?id="+run.ID, "a is not live")
	s.waitForBody("workflow?job=flow", `class="node succeeded"`)
	s.waitForBody("instances", "No live instances", "Recent departures")
	s.waitForBody("etcd", `class="badge healthy"`, `class="tag leader"`)
	s.waitForBody("audit", "trigger")
	waitForGauges(t, s, map[string]float64{"up": 1, "instances": 0})
}

func TestOldRunsAndWorkflowRunsAreReadOnceForAllViewers(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	in := testCluster.Prepare(newConfig("a"), shardjob.Job{Name: "often", Handler: cluster.Succeed})
	checkNoError(t, workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "one", Handler: cluster.Succeed}}}))
	in.Start(t.Context())
	testCluster.Trigger("flow", admin.TriggerOptions{})
	first := testCluster.Trigger("often", admin.TriggerOptions{})
	for range maxCachedFires + 5 {
		testCluster.Trigger("often", admin.TriggerOptions{})
	}
	client, reads := newCountingClient(t, testCluster.Namespace)
	s := serve(t, Config{Etcd: client, Namespaces: []string{testCluster.Namespace}})
	s.waitForBody("api/jobs", "often")
	if kept := len(must(s.getView(testCluster.Namespace)).snapshot.Load().byName["often"].Recent()); kept != maxCachedFires {
		t.Errorf("the cache has %d fires, want %d", kept, maxCachedFires)
	}
	for _, path := range []string{"api/run?id=" + record.RunID("often", record.At(first.FireTime), 0, first.ID), "api/workflow?job=flow"} {
		before := reads.Load()
		s.waitForBody(path, `"state":"succeeded"`)
		once := reads.Load() - before
		for range 30 {
			s.waitForBody(path, `"state":"succeeded"`)
		}
		// On a slow machine the cached response may expire meanwhile.
		if all := reads.Load() - before; once == 0 || all > 2*once {
			t.Errorf("%s: one view took %d reads, and 31 took %d", path, once, all)
		}
	}
}

func TestLogsComeOnlyFromLiveInstancesAndWithNoRedirect(t *testing.T) {
	t.Parallel()
	var reached atomic.Bool
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Store(true) }))
	defer elsewhere.Close()
	redirecting := httptest.NewServer(http.RedirectHandler(elsewhere.URL, http.StatusFound))
	defer redirecting.Close()
	testCluster, config := cluster.New(t), newConfig("a")
	config.LogURL = redirecting.URL
	testCluster.Start(config, shardjob.Job{Name: "job", Handler: cluster.Succeed})
	testCluster.Trigger("job", admin.TriggerOptions{})
	s := serveCluster(t, testCluster)
	s.waitForBody("run?id="+must(testCluster.Admin.Runs(t.Context(), "job", admin.Query{}))[0].ID, "cannot be read", "302")
	for instance, want := range map[string]int{"a": http.StatusBadGateway, elsewhere.URL: http.StatusNotFound} {
		if status, body := s.get("api/log?run=r&id=1&instance=" + url.QueryEscape(instance)); status != want {
			t.Errorf("instance %s: got %d %s, want %d", instance, status, body, want)
		}
	}
	if reached.Load() {
		t.Error("the console asked an address that is not in the registry")
	}
}

func TestCommandsAreShellQuoted(t *testing.T) {
	t.Parallel()
	p := &page{Namespace: "n", console: &Console{config: Config{Endpoints: []string{"[::1]:2379"}}}}
	const value = `*/5 * 'a' "b" $HOME; #`
	for line, want := range map[string][]string{
		p.formatShardjob("set", "job", "cron", value):       {"shardjob", "set", "job", "cron", value, "--namespace", "n", "--endpoints", "[::1]:2379"},
		p.formatShardjob("set", "-x", "cron", "", "--json"): {"shardjob", "set", "--json", "--namespace", "n", "--endpoints", "[::1]:2379", "--", "-x", "cron", ""},
	} {
		out := testbed.RunProcess(t, exec.Command(testbed.RequireProgram(t, "sh"), "-c", `printf '%s\n' `+line))
		if got := strings.Split(strings.TrimSuffix(out, "\n"), "\n"); !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}
