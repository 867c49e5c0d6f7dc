package console

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
)

func TestPagesAndMetricsShowEachExecutionMode(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	gate := c.NewGate()
	defer gate.Open()
	failItemOne := func(_ context.Context, s *shardjob.Shard) error {
		if s.Item == 1 {
			return errors.New("injected failure")
		}
		return nil
	}
	c.Start(shardjob.Config{InstanceID: "a", Address: "10.0.0.7:8443", Pools: map[string]int{"warehouse": 1}},
		shardjob.Job{Name: "consumer", Shards: 2, Continuous: true, Retry: shardjob.Retry{Delay: time.Hour}, Placement: sharding.Placement{Strategy: sharding.Load},
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				if s.Item == 0 {
					s.ReportLoad(42)
					<-ctx.Done()
				}
				return failItemOne(ctx, s)
			}},
		shardjob.Job{Name: "poll", Shards: 3, FixedDelay: time.Hour, Handler: failItemOne},
		shardjob.Job{Name: "refresh", Broadcast: true, Handler: cluster.Succeed},
		shardjob.Job{Name: "export", Shards: 3, Pool: "warehouse", Handler: gate.Wait},
		shardjob.Job{Name: "settle", Shards: 2, Cron: cluster.EverySecond, PauseAfterFailures: 1, Handler: failItemOne})
	c.SendTrigger("export", admin.TriggerOptions{})
	s := serveCluster(t, c)

	gauges := waitForGauges(t, s, map[string]float64{
		"job_mode consumer continuous": 1, "job_mode poll fixed_delay": 1, "job_mode refresh broadcast": 1,
		"job_running_items consumer": 1, "job_overrunning consumer": 0, "job_last_fire_failed consumer": 1, "job_last_fire_failed poll": 1,
		"job_paused_by_failures settle": 1, "job_load a consumer": 42,
		"pool_size warehouse": 1, "pool_in_use warehouse": 1, "pool_waiting warehouse": 2,
	})
	for _, job := range []string{"consumer", "poll"} {
		if due := gauges["job_next_due_timestamp_seconds "+job]; due < float64(time.Now().Unix()) {
			t.Errorf("job %q is due at %.0f, expected a time in the future", job, due)
		}
	}
	page := s.waitForBody("job?job=consumer", "Runs of each item", "A run of item 1 failed: injected failure", "restarts in", "load 42", "Restart its handlers", ">continuous</th>")
	if strings.Contains(page, "shardjob trigger") || strings.Contains(page, "shardjob rerun") {
		t.Error("the page of a continuous job suggests a trigger or a rerun")
	}
	s.waitForBody("job?job=poll", "A run of item 1 failed", "shardjob rerun poll", ">fixed_delay</th>")
	s.waitForBody("job?job=settle", "because a fire failed")
	s.waitForBody("", "continuously", "1h0m0s after each run ends", "when triggered, on every instance")
	s.waitForBody("instances", "10.0.0.7:8443")
	s.waitForBody("pools", "1 of 1", "shardjob pool warehouse 1")
}
