package memetcd_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// runInBubble runs test beside the other bubbles of this package, which share the engine's process-global state.
func runInBubble(t *testing.T, test func(*testing.T, *shardjobtest.Cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(t, shardjobtest.NewClusterOn(t, memetcd.NewClient(t), "test")) })
}

// timeline records when handlers start, as offsets from its creation.
type timeline struct {
	start   time.Time
	mu      sync.Mutex
	offsets []time.Duration
}

func (l *timeline) record() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.offsets = append(l.offsets, time.Since(l.start))
}

// require allows each start to be late by the delays of the batch writer.
func (l *timeline) require(t *testing.T, want ...time.Duration) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.EqualFunc(l.offsets, want, func(got, want time.Duration) bool { return got >= want && got < want+time.Second }) {
		t.Errorf("handlers started at %v, want %v", l.offsets, want)
	}
}

func TestPollScaleDelaysNoTimeoutRetryOrTrigger(t *testing.T) {
	runInBubble(t, func(t *testing.T, cluster *shardjobtest.Cluster) {
		starts := timeline{start: time.Now()}
		cluster.Start(shardjob.Config{}, shardjob.Job{
			Name: "job", Timeout: 10 * time.Second, Retry: shardjob.Retry{Max: 1},
			Handler: func(ctx context.Context, s *shardjob.Shard) error {
				if starts.record(); s.Attempt > 1 {
					return nil
				}
				<-ctx.Done()
				return shardjob.RetryAfter(ctx.Err(), 7*time.Second)
			},
		})
		synctest.Sleep(time.Until(starts.start.Add(40 * time.Minute))) // long after the last heartbeat
		outcome := cluster.Trigger("job", admin.TriggerOptions{})
		if want := starts.start.Add(40 * time.Minute); outcome.State != admin.Succeeded || !outcome.FireTime.Equal(want) {
			t.Errorf("outcome = %+v, want a success with the fire time %v", outcome, want)
		}
		starts.require(t, 40*time.Minute, 40*time.Minute+17*time.Second)
	})
}

func TestPollScaleDelaysNoDrainOrFailover(t *testing.T) {
	runInBubble(t, func(t *testing.T, cluster *shardjobtest.Cluster) {
		starts := timeline{start: time.Now()}
		job := shardjob.Job{Name: "job", Cron: "0 1 * * *", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			starts.record()
			<-ctx.Done()
			return context.Cause(ctx)
		}}
		config := shardjob.Config{LeaseTTL: 10 * time.Second, DrainTimeout: 7 * time.Second}
		first := cluster.Start(config, job)
		synctest.Sleep(time.Until(starts.start.Add(2 * time.Hour)))
		second := cluster.Start(config, job) // it must not mistake the old heartbeat for clock skew
		requireNoError(t, errors.Join(first.Health(), second.Health(), first.Stop()))
		synctest.Sleep(time.Second)
		starts.require(t, time.Hour, 2*time.Hour+7*time.Second)

		cluster.Start(config, job)
		second.Crash()
		synctest.Sleep(config.LeaseTTL + time.Second)
		runs, err := cluster.Admin.Runs(t.Context(), "job", admin.Query{})
		requireNoError(t, err)
		if starts.mu.Lock(); len(starts.offsets) != 3 {
			t.Errorf("one TTL after the crash, handlers had started at %v, want 3 starts; runs: %+v", starts.offsets, runs)
		}
		starts.mu.Unlock()
	})
}

func TestWorkflowDependencyAndHookRunUnderAFakeClock(t *testing.T) {
	runInBubble(t, func(t *testing.T, cluster *shardjobtest.Cluster) {
		starts := timeline{start: time.Now()}
		work := func(context.Context, *shardjob.Shard) error {
			starts.record()
			time.Sleep(time.Minute)
			return nil
		}
		instance := cluster.Prepare(shardjob.Config{})
		requireNoError(t, workflow.Register(instance.Scheduler, workflow.Workflow{
			Name: "load", Cron: "0 1 * * *",
			Steps: []workflow.Step{{Name: "extract", Handler: work}, {Name: "store", Handler: work, After: []string{"extract"}}},
		}))
		report := shardjob.Job{Name: "report", Cron: "0 1 * * *", Handler: work, MaxConcurrent: 1}
		report.AfterFire = func(context.Context, shardjob.Fire, shardjob.Outcome) error {
			starts.record()
			return nil
		}
		report, err := depend.Apply(instance.Scheduler, report, depend.Rule{Condition: depend.On("load").AllIn(depend.SameFire)})
		requireNoError(t, err)
		requireNoError(t, instance.Register(report))
		instance.Start(t.Context())
		synctest.Sleep(2 * time.Hour)
		starts.require(t, time.Hour, time.Hour+time.Minute, time.Hour+2*time.Minute, time.Hour+3*time.Minute)
	})
}

// Admission control measures the real process, whose goroutines are all runnable at a wide fire.
func TestWideJobRunsUnderAFakeClock(t *testing.T) {
	runInBubble(t, func(t *testing.T, cluster *shardjobtest.Cluster) {
		const itemCount = 2000
		var runCount atomic.Int64
		cluster.Start(shardjob.Config{Logger: slog.New(slog.DiscardHandler)}, shardjob.Job{
			Name: "job", Cron: "@hourly", Shards: itemCount,
			Handler: func(context.Context, *shardjob.Shard) error {
				time.Sleep(time.Minute)
				runCount.Add(1)
				return nil
			},
		})
		synctest.Sleep(2*time.Hour + 50*time.Minute)
		if got := runCount.Load(); got != 2*itemCount {
			t.Errorf("%d runs ended, want %d", got, 2*itemCount)
		}
	})
}
