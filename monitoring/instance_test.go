package monitoring_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// newMixedJob has an item for each outcome: success, success after a retry, failure, timeout and skip.
func newMixedJob() shardjob.Job {
	return shardjob.Job{
		Name: "mixed", Shards: 5, Timeout: time.Second, Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			switch {
			case s.Item == 1 && s.Attempt == 1:
				return shardjob.RetryAfter(errors.New("busy"), time.Millisecond)
			case s.Item == 2:
				return shardjob.NoRetry(errors.New("declined"))
			case s.Item == 3:
				<-ctx.Done()
				return ctx.Err()
			case s.Item == 4:
				return shardjob.Skip("a holiday")
			}
			return nil
		},
	}
}

// newBlockingHandler returns a handler that returns once release is closed or its context ends.
func newBlockingHandler(release <-chan struct{}) shardjob.Handler {
	return func(ctx context.Context, _ *shardjob.Shard) error {
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestEveryRunIsCountedOnceByItsOutcome(t *testing.T) {
	c := newTestCluster(t)
	c.Start(shardjob.Config{}, newMixedJob())
	c.waitForTotals(map[string]float64{"runs_total outcome=failed": 0, "skips_total reason=misfire": 0, "items state=held": 5})

	startTime := time.Now()
	c.Trigger("mixed", admin.TriggerOptions{FireTime: startTime.Add(-time.Hour)})
	c.waitForTotals(map[string]float64{
		"runs_total": 4, "runs_total outcome=succeeded": 2, "runs_total outcome=failed": 1, "runs_total outcome=timed_out": 1,
		"skips_total": 1, "skips_total reason=handler job_name=mixed namespace=" + c.Namespace: 1,
		"retries_total": 2, "attempt_duration_seconds": 7, "start_lag_seconds": 5, "failovers_total": 0, "cut_off_runs_total": 0,
		"last_success_timestamp_seconds": 0, "leader": 1, "healthy": 1, "running_attempts": 0, "items state=unheld": 0,
	})
	for selector, least := range map[string]float64{"attempt_duration_seconds sum": 1.99, "busy_seconds_total": 1.99, "start_lag_seconds sum": 0} {
		if got, most := c.getTotal(selector), 5*time.Since(startTime).Seconds(); got <= least || got > most {
			t.Errorf("%s is %v, want from %v to %v", selector, got, least, most)
		}
	}
	if writes, bytes := c.getTotal("etcd_write_duration_seconds"), c.getTotal("etcd_write_size_bytes sum"); writes < 3 || bytes < 1000 {
		t.Errorf("%v writes of %v bytes were counted", writes, bytes)
	}
	if margin := c.getTotal("lease_margin_seconds"); margin <= 0 || margin >= c.Defaults.LeaseTTL.Seconds() {
		t.Errorf("the margin of a lease of %v is %v s", c.Defaults.LeaseTTL, margin)
	}
	if due := c.getValues("next_due_timestamp_seconds"); due != nil {
		t.Errorf("a job with no schedule is due at %v", due)
	}

	families, err := c.registry.Gather()
	c.RequireNoError(err)
	if problems, err := promlint.NewWithMetricFamilies(families).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("promlint: %v %v", problems, err)
	}
}

func TestAPauseCountsEachFireThatItSkipped(t *testing.T) {
	c := newTestCluster(t)
	c.Start(shardjob.Config{}, shardjob.Job{Name: "tick", Cron: cluster.EverySecond, Shards: 2, Handler: cluster.Succeed})
	testbed.WaitUntil(t, "a success", func() bool { return c.getTotal("last_success_timestamp_seconds") > 0 })
	c.RequireNoError(c.Admin.Pause(t.Context(), "tick"))
	c.waitForNoSeries("next_due_timestamp_seconds")
	paused := time.Now()
	testbed.WaitUntil(t, "three fires to pass", func() bool { return time.Since(paused) > 3100*time.Millisecond })
	c.RequireNoError(c.Admin.Resume(t.Context(), "tick"))
	resumed := float64(time.Now().Unix())
	testbed.WaitUntil(t, "a success after the pause", func() bool { return c.getTotal("last_success_timestamp_seconds") > resumed })

	runs, err := c.Admin.Runs(t.Context(), "tick", admin.Query{})
	c.RequireNoError(err)
	var skipped float64
	for _, run := range runs {
		if run.Reason == "paused" {
			skipped += float64(max(run.Fires, 1))
		}
	}
	if got := c.getTotal("skips_total reason=paused"); got != skipped || got < 6 {
		t.Errorf("%v skips were counted, and the ledger has %v, which should be 6 or more", got, skipped)
	}
}

func TestNextDueIsTheOldestFireThatHasNotStarted(t *testing.T) {
	c := newTestCluster(t)
	release, fires := make(chan struct{}), make(chan time.Time, 1000)
	c.Start(shardjob.Config{},
		shardjob.Job{Name: "yearly", Cron: "@yearly", Handler: cluster.Succeed},
		shardjob.Job{Name: "slow", Cron: cluster.EverySecond, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			fires <- s.FireTime
			return newBlockingHandler(release)(ctx, s)
		}})
	first := <-fires
	testbed.WaitUntil(t, "two more fires to be due", func() bool { return time.Since(first) > 2*time.Second })
	c.waitForTotals(map[string]float64{
		"next_due_timestamp_seconds job_name=slow":   float64(first.Unix() + 1),
		"next_due_timestamp_seconds job_name=yearly": float64(time.Date(first.Year()+1, 1, 1, 0, 0, 0, 0, time.UTC).Unix()),
	})
	close(release)
	testbed.WaitUntil(t, "the job to catch up", func() bool {
		return c.getTotal("next_due_timestamp_seconds job_name=slow") > float64(first.Unix()+2) && c.getTotal("skips_total reason=misfire") >= 1
	})
}

func TestQueueAndHandoverMetrics(t *testing.T) {
	c := newTestCluster(t)
	release := make(chan struct{})
	job := shardjob.Job{Name: "wide", Shards: 6, Handler: newBlockingHandler(release)}
	a := c.Start(shardjob.Config{InstanceID: "a", MaxConcurrent: 4}, job)
	c.waitForTotals(map[string]float64{"items state=held": 6})
	_, err := c.Admin.Trigger(t.Context(), "wide", admin.TriggerOptions{})
	c.RequireNoError(err)
	c.waitForTotals(map[string]float64{"running_attempts": 4, "queue_depth": 2})

	c.Start(shardjob.Config{InstanceID: "b"}, job)
	c.RequireNoError(c.Admin.Disable(t.Context(), "a"))
	c.waitForTotals(map[string]float64{
		"items instance_id=a state=held": 4, "items instance_id=b state=held": 2, "items instance_id=b state=unheld": 4, "queue_depth": 0, "leader": 1,
	})
	close(release)
	c.waitForTotals(map[string]float64{"items instance_id=b state=held": 6, "runs_total outcome=succeeded": 6, "failovers_total": 0})
	c.RequireNoError(a.Stop())
	if left := c.getValues("* instance_id=a"); left != nil {
		t.Errorf("%d series outlived Run", len(left))
	}
	c.waitForTotals(map[string]float64{"leader instance_id=b": 1})
}

func TestACrashCountsAFailoverForEachItem(t *testing.T) {
	c := newTestCluster(t)
	a := c.Start(shardjob.Config{InstanceID: "a", LeaseTTL: cluster.ShortTTL}, shardjob.Job{Name: "pay", Shards: 3, Handler: newBlockingHandler(nil)})
	c.waitForTotals(map[string]float64{"items state=held": 3})
	_, err := c.Admin.Trigger(t.Context(), "pay", admin.TriggerOptions{Items: []int{0, 1}})
	c.RequireNoError(err)
	c.waitForTotals(map[string]float64{"running_attempts": 2})
	a.Crash()
	c.Start(shardjob.Config{InstanceID: "b"}, shardjob.Job{Name: "pay", Shards: 3, Handler: cluster.Succeed})
	c.waitForTotals(map[string]float64{
		"failovers_total instance_id=b": 3, "cut_off_runs_total instance_id=b": 2, "runs_total instance_id=b": 2, "retries_total": 0,
	})
}

func TestLeaseLossIsCountedAndKeepsCounters(t *testing.T) {
	c := newTestCluster(t)
	proxy := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
	c.Etcd = testbed.NewClient(t, proxy.Addr()) // instances dial its endpoint; Admin keeps its own client
	in := c.Start(shardjob.Config{LeaseTTL: cluster.ShortTTL}, shardjob.Job{Name: "kept", Handler: cluster.Succeed}, shardjob.Job{Name: "tick", Cron: cluster.EverySecond, Handler: cluster.Succeed})
	c.Trigger("kept", admin.TriggerOptions{})
	c.waitForTotals(map[string]float64{"runs_total job_name=kept": 1, "items state=held": 2})

	proxy.Blackhole()
	c.waitForTotals(map[string]float64{"lease_losses_total": 1, "lease_margin_seconds": 0, "healthy": 0, "leader": 0})
	testbed.WaitUntil(t, "a failed write", func() bool { return c.getTotal("etcd_write_errors_total") > 0 })
	c.RequireNoError(in.Unregister("tick"))
	proxy.Restore()
	c.waitForNoSeries("* job_name=tick")
	c.waitForTotals(map[string]float64{"healthy": 1, "items state=held": 1, "runs_total job_name=kept": 1})
}

func TestSeriesAreDeletedWithTheirJob(t *testing.T) {
	c := newTestCluster(t)
	unregistered, deleted := shardjob.Job{Name: "unregistered", Handler: cluster.Succeed}, shardjob.Job{Name: "deleted", Handler: cluster.Succeed}
	in := c.Start(shardjob.Config{}, unregistered, deleted)
	c.Trigger("unregistered", admin.TriggerOptions{})
	c.Trigger("deleted", admin.TriggerOptions{})
	c.RequireNoError(in.Replace(deleted))
	c.waitForTotals(map[string]float64{"runs_total": 2})

	c.RequireNoError(in.Unregister("unregistered"))
	c.RequireNoError(c.Admin.Delete(t.Context(), "deleted"))
	c.waitForNoSeries("* job_name=unregistered")
	c.waitForNoSeries("* job_name=deleted")
	c.RequireNoError(in.Register(unregistered))
	c.waitForTotals(map[string]float64{"items state=held": 1, "runs_total": 0})
}

func TestManyJobsHaveFewSeriesEach(t *testing.T) {
	c := newTestCluster(t)
	const n = 250
	var jobs []shardjob.Job
	for i := range n {
		jobs = append(jobs, shardjob.Job{Name: fmt.Sprint("job-", i), Cron: "@yearly", Shards: 2, Handler: cluster.Succeed})
	}
	c.Start(shardjob.Config{}, jobs...)
	c.Trigger("job-7", admin.TriggerOptions{})
	c.waitForTotals(map[string]float64{"items state=held": 2 * n, "runs_total": 2})
	if series := len(c.getValues("*")); series > 4*n+20 {
		t.Errorf("%d jobs have %d series", n, series)
	}
}

func TestRegistration(t *testing.T) {
	c := newTestCluster(t)
	first := c.Start(shardjob.Config{InstanceID: "a"})
	config := shardjob.Config{Etcd: c.Etcd, Namespace: c.Namespace, InstanceID: "a", Registerer: c.registry}
	if _, err := shardjob.New(config); !errors.As(err, new(prometheus.AlreadyRegisteredError)) || !strings.Contains(err.Error(), `instance "a"`) {
		t.Errorf("a second scheduler with the same id got %v", err)
	}
	if err := first.Run(t.Context()); err == nil || len(c.getValues("healthy")) != 1 {
		t.Errorf("a second Run returned %v, and left %v", err, c.getValues("healthy"))
	}
	c.RequireNoError(first.Stop())
	if _, err := shardjob.New(shardjob.Config{Etcd: c.Etcd, Namespace: c.Namespace, Weight: -1, Registerer: c.registry}); err == nil || c.getValues("*") != nil {
		t.Errorf("after Run and a refused config (%v), %d series are left", err, len(c.getValues("*")))
	}

	for _, config.Namespace = range []string{c.Namespace, "another"} {
		_, err := shardjob.New(config)
		c.RequireNoError(err)
	}
	if healthy := c.getValues("healthy"); !slices.Equal(healthy, []float64{0, 0}) {
		t.Errorf("two schedulers that have yet to run have the health %v", healthy)
	}

	c.Defaults.Registerer = nil
	c.Start(shardjob.Config{})
	families, err := prometheus.DefaultGatherer.Gather()
	c.RequireNoError(err)
	for _, family := range families {
		if strings.HasPrefix(family.GetName(), "shardjob_") {
			t.Errorf("%s is on the global registerer", family.GetName())
		}
	}
}
