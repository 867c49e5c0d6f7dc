package dataflow_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

// newCountingFlow returns a flow whose source has the numbers from 1 to end, in batches of one.
func newCountingFlow(end *atomic.Int64, process func(ctx context.Context, number int) error) intFlow {
	return intFlow{
		Fetch: func(_ context.Context, _ *shardjob.Shard, after int) (batch dataflow.Batch[int, int], _ error) {
			if after < int(end.Load()) {
				batch.Records, batch.Next = []int{after + 1}, after+1
			}
			return batch, nil
		},
		Process: func(ctx context.Context, _ *shardjob.Shard, numbers []int) error { return process(ctx, numbers[0]) },
	}
}

func TestAContinuousFlowPollsAndRepeatsNothingInAHandover(t *testing.T) {
	t.Parallel()
	for _, mode := range []dataflow.Mode{dataflow.Ordered, dataflow.HighThroughput} {
		synctest.Test(t, func(t *testing.T) {
			var end atomic.Int64
			var mu sync.Mutex
			var started []int
			flow := newCountingFlow(&end, func(ctx context.Context, number int) error {
				mu.Lock()
				started = append(started, number)
				mu.Unlock()
				time.Sleep(time.Second)
				return context.Cause(ctx)
			})
			flow.Mode = mode
			c := cluster.NewOn(t, memetcd.NewClient(t), "test")
			c.Ctx, c.Defaults.DrainTimeout = t.Context(), time.Minute
			job := shardjob.Job{Name: jobName, Continuous: true, Handler: mustHandler(t, flow)}
			first := c.StartInstance("a", job)
			synctest.Sleep(time.Minute)
			end.Store(20)
			synctest.Sleep(2500 * time.Millisecond)
			c.RequireNoError(first.Stop())
			c.StartInstance("b", job)
			synctest.Sleep(time.Minute)

			mu.Lock()
			defer mu.Unlock()
			if slices.Sort(started); len(started) != 20 || len(slices.Compact(slices.Clone(started))) != 20 {
				t.Errorf("mode %d processed %v, expected each of 1 to 20 once", mode, started)
			}
			if runs := c.ReadLedger(jobName); len(runs) != 2 || slices.ContainsFunc(runs, func(run admin.Run) bool { return run.State == admin.Failed }) {
				t.Errorf("mode %d has the runs %+v, expected one on each instance", mode, runs)
			}
		})
	}
}

func TestACancelledContinuousFlowWaitsForItsBatchOnlyBriefly(t *testing.T) {
	t.Parallel()
	for cause, expectedDelay := range map[error]time.Duration{shardjob.ErrMoved: 5 * time.Second, shardjob.ErrStopped: 0} {
		synctest.Test(t, func(t *testing.T) {
			var end atomic.Int64
			end.Store(1)
			handler := mustHandler(t, newCountingFlow(&end, func(ctx context.Context, _ int) error {
				<-ctx.Done()
				return context.Cause(ctx)
			}))
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, cause)
			defer cancel()
			s, began := &shardjob.Shard{Continuous: true}, time.Now()
			if err := handler(ctx, s); !errors.Is(err, cause) || time.Since(began) != time.Minute+expectedDelay || s.Checkpoint() != nil {
				t.Errorf("%v: it returned %v after %v, with the checkpoint %q", cause, err, time.Since(began), s.Checkpoint())
			}
		})
	}
}

func TestAFlowRefusesOverlapAllow(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.Ctx = t.Context()
		handler := mustHandler(t, newCountingFlow(new(atomic.Int64), nil))
		c.StartInstance("a", shardjob.Job{Name: jobName, Cron: "@hourly", Overlap: shardjob.OverlapAllow, Handler: handler})
		if outcome := c.RequireOutcome(c.SendTrigger(jobName, admin.TriggerOptions{}), admin.Failed); !strings.Contains(outcome.Message, "OverlapAllow") {
			t.Errorf("the message is %q", outcome.Message)
		}
	})
}

func TestAFlowRefusesAWorkflowWithOverlapAllow(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.Ctx = t.Context()
		step := workflow.Step{Name: jobName, Handler: mustHandler(t, newCountingFlow(new(atomic.Int64), nil))}
		instance := c.Prepare(shardjob.Config{})
		for _, w := range []workflow.Workflow{
			{Name: "parent", Cron: "@hourly", Overlap: shardjob.OverlapAllow, Steps: []workflow.Step{step}},
			{Name: "caller", Cron: "@hourly", Overlap: shardjob.OverlapAllow, Steps: []workflow.Step{{Name: "call", Workflow: "child"}}},
			{Name: "child", Steps: []workflow.Step{step}},
		} {
			c.RequireNoError(workflow.Register(instance.Scheduler, w))
		}
		instance.Start(context.Background())
		for _, name := range []string{"parent", "caller"} {
			if outcome := c.RequireOutcome(c.SendTrigger(name, admin.TriggerOptions{}), admin.Failed); !strings.Contains(outcome.Message, "OverlapAllow") {
				t.Errorf("%s: the message is %q", name, outcome.Message)
			}
		}
		c.RequireOutcome(c.SendTrigger("child", admin.TriggerOptions{}), admin.Succeeded)
	})
}

func TestASupersededFlowCheckpointsTheBatchThatItCompletes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var end, callCount atomic.Int64
		end.Store(5)
		flow := newCountingFlow(&end, func(context.Context, int) error {
			callCount.Add(1)
			time.Sleep(25 * time.Second) // a commit that cannot be cancelled
			return nil
		})
		flow.Stream = true
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		c.StartInstance("a", shardjob.Job{Name: jobName, Cron: "@every 1m", Overlap: shardjob.OverlapCancel, Handler: mustHandler(t, flow)})
		synctest.Sleep(10 * time.Minute)
		if callCount.Load() != end.Load() {
			t.Errorf("Process was called %d times for %d batches", callCount.Load(), end.Load())
		}
	})
}

func TestAFlowWithSingleItemFiresRepeatsNothingInACountChange(t *testing.T) {
	t.Parallel()
	for name, job := range map[string]shardjob.Job{"continuous": {Continuous: true}, "fixed delay": {FixedDelay: time.Second}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var callCounts [60]atomic.Int64
				findItem := func(number, count int) int { return number % count }
				job.Name, job.Shards, job.Handler = jobName, 2, mustHandler(t, intFlow{
					Stream: true,
					Fetch: func(_ context.Context, s *shardjob.Shard, after int) (batch dataflow.Batch[int, int], _ error) {
						if after < len(callCounts) {
							if batch.Next, batch.More = after+1, true; findItem(batch.Next, s.Count) == s.Item {
								batch.Records = []int{batch.Next}
							}
						}
						return batch, nil
					},
					Process: func(ctx context.Context, s *shardjob.Shard, numbers []int) error {
						callCounts[numbers[0]-1].Add(1)
						time.Sleep(time.Duration(s.Item+1) * time.Second)
						return context.Cause(ctx)
					},
					Exact: &dataflow.Exact[int, int]{Item: findItem, Position: func(number int) int { return number }, Compare: cmp.Compare[int]},
				})
				c := cluster.NewOn(t, memetcd.NewClient(t), "test")
				c.StartInstance("a", job)
				for _, count := range []int{3, 1} {
					synctest.Sleep(6500 * time.Millisecond)
					c.RequireNoError(c.Admin.SetShards(t.Context(), jobName, count))
				}
				synctest.Sleep(2 * time.Minute)
				c.WaitForJob(jobName, func(job admin.Job) bool { return job.Count == 1 })
				for i := range callCounts {
					if count := callCounts[i].Load(); count != 1 {
						t.Errorf("record %d was processed %d times", i+1, count)
					}
				}
			})
		})
	}
}
