package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

var errDown = errors.New("the bank is down")

func TestRetries(t *testing.T) {
	c := newTestCluster(t)
	job := func(name string, retry shardjob.Retry, fail func(attempt int) error) shardjob.Job {
		j := c.NewManualJob(name, 1, func(_ context.Context, s *shardjob.Shard) error { return fail(s.Attempt) })
		j.Retry = retry
		return j
	}
	const delay = 100 * time.Millisecond
	c.StartInstance("a",
		job("growing", shardjob.Retry{Max: 3, Delay: delay, Factor: 2}, func(int) error { return errDown }),
		job("permanent", shardjob.Retry{Max: 3}, func(int) error { return fmt.Errorf("wrapped: %w", shardjob.NoRetry(errDown)) }),
		job("after", shardjob.Retry{Max: 3, Delay: time.Hour}, func(attempt int) error {
			if attempt == 1 {
				return shardjob.RetryAfter(errDown, delay)
			}
			return nil
		}),
		job("skip", shardjob.Retry{Max: 3}, func(int) error { return shardjob.Skip("a holiday") }),
	)
	for name, want := range map[string]struct {
		state    admin.State
		attempts int
		message  string
	}{
		"growing": {admin.Failed, 4, "down"}, "permanent": {admin.Failed, 1, "wrapped"}, "after": {admin.Succeeded, 2, ""}, "skip": {admin.Skipped, 1, "a holiday"},
	} {
		c.RequireOutcome(c.SendTrigger(name, admin.TriggerOptions{}), want.state)
		runs, stored := c.Attempts().ForJob(name), c.WaitForRuns(name, admin.Query{}, 1)[0]
		if len(runs) != want.attempts || stored.Attempts != want.attempts || stored.Instance != "a" || !strings.Contains(stored.Message, want.message) ||
			stored.Started.After(runs[0].Start) || stored.Ended.Before(stored.Started) {
			t.Errorf("%s has %d attempts and the stored result %+v", name, len(runs), stored)
		}
		for i := 1; i < len(runs); i++ {
			if waited := runs[i].Start.Sub(runs[i-1].End); runs[i].Number != i+1 || waited < delay<<(i-1)-2*time.Millisecond {
				t.Errorf("%s: attempt %d started after a delay of %v", name, runs[i].Number, waited)
			}
		}
	}
}

func TestARetryHoldsNoSlotAndItsAttemptsAreCountedAcrossHolders(t *testing.T) {
	c := newTestCluster(t)
	flaky := c.NewManualJob("flaky", 1, func(context.Context, *shardjob.Shard) error { return errDown })
	flaky.Retry = shardjob.Retry{Max: 1, Delay: time.Hour}
	a := c.Start(shardjob.Config{InstanceID: "a", MaxConcurrent: 1}, flaky, c.NewManualJob("other", 1, nil))
	request := c.SendTrigger("flaky", admin.TriggerOptions{})
	testbed.WaitUntil(t, "the status to report the retry", func() bool { return strings.Contains(c.Must(c.Admin.Status(c.Ctx, "flaky")).Why, "is retried at") })
	c.RequireOutcome(c.SendTrigger("other", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(a.Stop())
	c.ClockOffset.Store(int64(time.Hour))
	c.StartInstance("b", flaky)
	c.RequireOutcome(request, admin.Failed)
	if runs := c.Attempts().ForJob("flaky"); len(runs) != 2 || runs[1].Number != 2 || runs[1].Instance != "b" || runs[1].Recovered {
		t.Errorf("unexpected attempts: %+v", runs)
	}
}

func TestEachAttemptHasItsOwnTimeout(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 1, func(ctx context.Context, _ *shardjob.Shard) error {
		<-ctx.Done()
		return ctx.Err()
	})
	job.Timeout, job.Retry = 50*time.Millisecond, shardjob.Retry{Max: 1, Delay: time.Millisecond}
	c.StartInstance("a", job)
	outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.TimedOut)
	if runs := c.Attempts(); len(runs) != 2 || !errors.Is(runs[1].Cause, shardjob.ErrTimeout) || !strings.Contains(outcome.Message, "timed out after 50ms") {
		t.Errorf("the attempts are %+v, and the outcome is %+v", runs, outcome)
	}
}

func TestStopEndsOneItemOrAFireAndNothingIsRetried(t *testing.T) {
	c := newTestCluster(t)
	long := c.NewGate()
	job := c.NewJob("j", 4, long.Wait)
	job.Cron, job.Retry = "@every 8760h", shardjob.Retry{Max: 5, Delay: time.Millisecond}
	c.RequireNoError(c.StartInstance("a", job).Stop())
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	c.WaitForHolders("j", "a", "b")
	running, queued := c.SendTrigger("j", admin.TriggerOptions{}), c.SendTrigger("j", admin.TriggerOptions{})
	c.WaitForAttempts("j", 4)

	c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: queued.ID})), admin.Succeeded)
	c.RequireOutcome(queued, admin.Stopped)
	c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: running.ID, Items: []int{2}})), admin.Succeeded)
	ended := c.Attempts().Filter(func(r *journal.Attempt) bool { return r.HasEnded() })
	if len(ended) != 1 || ended[0].Item != 2 || !errors.Is(ended[0].Cause, shardjob.ErrStopped) {
		t.Errorf("the runs that ended are %+v", ended)
	}
	if fire := c.Must(c.Admin.Fires(c.Ctx, "j", admin.Query{Request: running.ID}))[0]; fire.State != admin.Running || fire.Tally[admin.Stopped] != 1 {
		t.Errorf("unexpected fire: %+v", fire)
	}
	c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{}))
	c.RequireOutcome(running, admin.Stopped)
	if runs := c.Attempts(); len(runs) != 4 {
		t.Errorf("unexpected runs: %+v", runs)
	}
}

func TestStoppingAScheduledFireDoesNotStopLaterFires(t *testing.T) {
	c := newTestCluster(t)
	var first atomic.Int64
	long := c.NewGate()
	c.StartInstance("a", c.NewJob("j", 2, func(ctx context.Context, s *shardjob.Shard) error {
		if first.CompareAndSwap(0, s.FireTime.Unix()); first.Load() == s.FireTime.Unix() {
			return long.Wait(ctx, s)
		}
		return nil
	}))
	c.WaitForAttempts("j", 2)
	fire := c.Attempts()[0].Fire
	c.RequireOutcome(c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{FireTime: fire})), admin.Succeeded)
	c.WaitForFires("j", 1)
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
	if stopped := c.Must(c.Admin.Fires(c.Ctx, "j", newStateQuery(admin.Stopped))); len(stopped) != 1 || !stopped[0].FireTime.Equal(fire) {
		t.Errorf("unexpected stopped fires: %+v", stopped)
	}
}

func TestTriggers(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 3, func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(s.Parameter)) })
	job.Parameter = "default"
	c.RequireNoError(c.StartInstance("a", job).Stop())
	c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))

	options := admin.TriggerOptions{ID: "order-17", Parameter: "mine", Items: []int{2, 0}}
	request := c.SendTrigger("j", options) // no instance is live, and the job is paused
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	if outcome := c.RequireOutcome(request, admin.Succeeded); len(outcome.Outputs) != 2 || string(outcome.Outputs[2]) != "mine" || outcome.Runs != 2 {
		t.Errorf("unexpected outcome: %+v", outcome)
	}
	if again := c.SendTrigger("j", options); !again.Existed || !again.FireTime.Equal(request.FireTime) {
		t.Errorf("a trigger with the same ID returned %+v", again)
	}

	at := time.Now().Add(1500 * time.Millisecond).Truncate(time.Millisecond)
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{At: at}), admin.Succeeded)
	runs := c.Attempts()
	if len(runs) != 5 || runs[2].Start.Before(at) || !runs[2].Fire.Equal(at) || runs[2].Parameter != "default" {
		t.Errorf("unexpected runs: %+v", runs)
	}

	for want, options := range map[string]admin.TriggerOptions{
		"are not all among": {Items: []int{3}}, "contains ' '": {ID: "a b"}, "the limit is": {Parameter: strings.Repeat("x", 1<<20)}, "priority is 9": {Priority: 9},
	} {
		if _, err := c.Admin.Trigger(c.Ctx, "j", options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Trigger returned %v, want %q", err, want)
		}
	}
	if _, err := c.Admin.Trigger(c.Ctx, "k", admin.TriggerOptions{}); !errors.Is(err, admin.ErrNoJob) {
		t.Errorf("Trigger of an unknown job returned %v", err)
	}
	if _, err := c.Admin.Wait(c.Ctx, "j", "unknown"); !errors.Is(err, admin.ErrNoRequest) {
		t.Errorf("Wait for an unknown request returned %v", err)
	}
}

func TestRerunRepeatsOnlyTheFailedItemsAndUpdatesTheFireState(t *testing.T) {
	c := newTestCluster(t)
	var fixed atomic.Bool
	c.StartInstance("a", c.NewManualJob("j", 4, func(_ context.Context, s *shardjob.Shard) error {
		if s.Item%2 == 1 && !fixed.Load() {
			return errDown
		}
		return nil
	}))
	request := c.SendTrigger("j", admin.TriggerOptions{Parameter: "p"})
	if outcome := c.RequireOutcome(request, admin.Failed); outcome.Message != "item 1: the bank is down" || outcome.Tally[admin.Failed] != 2 {
		t.Errorf("unexpected outcome: %+v", outcome)
	}
	fixed.Store(true)
	c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "j", admin.RerunOptions{})), admin.Succeeded)
	again := c.Attempts()[4:]
	if len(again) != 2 || again[0].Item*again[1].Item != 3 || again[0].Parameter != "p" || !again[0].Fire.Equal(request.FireTime) {
		t.Errorf("unexpected second runs: %+v", again)
	}
	if fires := c.Must(c.Admin.Fires(c.Ctx, "j", admin.Query{})); len(fires) != 1 || fires[0].State != admin.Succeeded || fires[0].Request != request.ID {
		t.Errorf("unexpected fires: %+v", fires)
	}
	if _, err := c.Admin.Rerun(c.Ctx, "j", admin.RerunOptions{Request: request.ID}); err == nil {
		t.Error("Rerun accepted a fire that succeeded")
	}
}

// getMaxConcurrency returns the maximum number of runs that executed concurrently.
func getMaxConcurrency(runs journal.Attempts) (n int) {
	for _, a := range runs {
		n = max(n, len(runs.Filter(func(r *journal.Attempt) bool {
			return !r.Start.After(a.Start) && (!r.HasEnded() || r.End.After(a.Start))
		})))
	}
	return n
}

func TestABackfillRunsEachFireInOrderThroughAHandOverAndStarvesNothing(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("j", 2, func(context.Context, *shardjob.Shard) error { time.Sleep(50 * time.Millisecond); return nil })
	a := c.StartInstance("a", job)
	from := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	request := c.Must(c.Admin.Backfill(c.Ctx, "j", admin.BackfillOptions{From: from, Through: from.Add(59 * time.Second)}))
	c.WaitForAttempts("j", 10)
	c.StartInstance("b", job)
	c.RequireNoError(a.Stop())
	if outcome := c.RequireOutcome(request, admin.Succeeded); outcome.Runs != 120 || outcome.Tally[admin.Succeeded] != 120 {
		t.Errorf("unexpected outcome: %+v", outcome)
	}
	runs := c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Item == 1 })
	c.RequireNoError(runs.CheckNoOverlap())
	next, liveBetween := from, 0
	for _, r := range runs {
		switch {
		case r.Request != "" && !r.Fire.Equal(next):
			t.Fatalf("fire %v ran instead of %v", r.Fire, next)
		case r.Request != "":
			next = next.Add(time.Second)
		case next.After(from) && next.Before(from.Add(time.Minute)):
			liveBetween++
		}
	}
	if liveBetween < 2 {
		t.Errorf("%d live fires ran during the backfill", liveBetween)
	}
}

func TestAMillionFireBackfillIsOneRequestThatShowsProgressAndCanBeCancelled(t *testing.T) {
	c := newTestCluster(t)
	three := c.NewGate()
	c.StartInstance("a", c.NewJob("j", 1, func(ctx context.Context, s *shardjob.Shard) error {
		if s.Request == "" {
			return nil
		}
		return three.Wait(ctx, s)
	}))
	from := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	request := c.Must(c.Admin.Backfill(c.Ctx, "j", admin.BackfillOptions{From: from, Through: from.Add(999_999 * time.Second), Parallel: 3}))
	backfilled := func() journal.Attempts {
		return c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Request != "" })
	}
	testbed.WaitUntil(t, "three concurrent runs", func() bool { return len(backfilled()) == 3 })

	c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 2))
	c.WaitForJob("j", func(j admin.Job) bool { return strings.Contains(j.Why, "changes to 2 once its backfills") })
	c.WaitForFires("j", 2)
	three.Open()
	testbed.WaitUntil(t, "progress", func() bool {
		progress := c.Must(c.Admin.Progress(c.Ctx, "j", request.ID))
		return progress.State == admin.Running && progress.Runs == 1_000_000 && progress.Tally[admin.Succeeded] > 30
	})
	c.Must(c.Admin.Stop(c.Ctx, "j", admin.StopOptions{Request: request.ID}))
	outcome := c.RequireOutcome(request, admin.Stopped)
	if n := getMaxConcurrency(backfilled()); n != 3 || outcome.Tally[admin.Succeeded]+outcome.Tally[admin.Stopped] != 1_000_000 {
		t.Errorf("%d ran concurrently, and the outcome is %+v", n, outcome)
	}
	c.WaitForJob("j", func(j admin.Job) bool { return j.Count == 2 })

	if _, err := c.Admin.Backfill(c.Ctx, "j", admin.BackfillOptions{From: from, Through: time.Now().Add(time.Hour)}); err == nil {
		t.Error("a backfill into the future was accepted")
	}
}

func TestSlotsAreGrantedByPriorityThenFIFO(t *testing.T) {
	c := newTestCluster(t)
	first := c.NewGate()
	jobs := []shardjob.Job{c.NewManualJob("first", 1, first.Wait)}
	names := []string{"low", "normal-1", "highest", "normal-2", "high"}
	for i, priority := range []shardjob.Priority{shardjob.PriorityLow, 0, shardjob.PriorityHighest, 0, shardjob.PriorityHigh} {
		job := c.NewManualJob(names[i], 1, nil)
		job.Priority = priority
		jobs = append(jobs, job)
	}
	c.Start(shardjob.Config{InstanceID: "a", MaxConcurrent: 1}, jobs...)
	c.SendTrigger("first", admin.TriggerOptions{})
	c.WaitForAttempts("first", 1)
	var last admin.Request
	for _, name := range slices.Backward(names) {
		last = c.SendTrigger(name, admin.TriggerOptions{})
		c.WaitForRuns(name, newStateQuery(admin.Pending), 1)
	}
	testbed.WaitUntil(t, "the last to be in the queue", func() bool { return strings.Contains(c.Must(c.Admin.Status(c.Ctx, "low")).Why, "waiting for a slot") })
	first.Open()
	c.RequireOutcome(last, admin.Succeeded)
	var order []string
	for _, r := range c.Attempts() {
		order = append(order, r.Job)
	}
	if !slices.Equal(order, []string{"first", "highest", "high", "normal-2", "normal-1", "low"}) || getMaxConcurrency(c.Attempts()) != 1 {
		t.Errorf("the order is %v, with %d concurrent runs", order, getMaxConcurrency(c.Attempts()))
	}
}

func TestAFullQueueSkipsRunsWithAReason(t *testing.T) {
	c := newTestCluster(t)
	long := c.NewGate()
	c.Start(shardjob.Config{MaxConcurrent: 1, MaxQueue: 2}, c.NewJob("j", 5, long.Wait))
	skips := c.WaitForRuns("j", newStateQuery(admin.Skipped), 2)
	c.WaitForAttempts("j", 1)
	fire := c.Attempts()[0].Fire
	long.Open()
	testbed.WaitUntil(t, "the first fire to end", func() bool {
		fires := c.Must(c.Admin.Fires(c.Ctx, "j", admin.Query{FireTime: fire}))
		return len(fires) == 1 && fires[0].Tally[admin.Succeeded] == 3 && fires[0].Tally[admin.Skipped] == 2
	})
	if skips[0].Reason != "queue_full" {
		t.Errorf("unexpected skip: %+v", skips[0])
	}
}

func TestAWaitingRunHoldsNoSlotReportsItsReasonAndYieldsToADrain(t *testing.T) {
	c := newTestCluster(t)
	file := c.NewGate()
	waits := c.NewManualJob("waits", 1, nil)
	waits.Timeout = time.Minute
	waits.WaitFor = func(ctx context.Context, s *shardjob.Shard) error {
		return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
			setWaitReason("the bank's file")
			return file.Wait(ctx, s)
		})
	}
	config := shardjob.Config{MaxConcurrent: 1, DrainTimeout: time.Hour}
	a := c.Start(config, waits, c.NewManualJob("other", 1, nil))
	request := c.SendTrigger("waits", admin.TriggerOptions{})
	if run := c.WaitForRuns("waits", newStateQuery(admin.Waiting), 1)[0]; run.Message != "the bank's file" {
		t.Errorf("unexpected run: %+v", run)
	}
	c.RequireOutcome(c.SendTrigger("other", admin.TriggerOptions{}), admin.Succeeded)
	c.RequireNoError(a.Stop())
	c.Start(config, waits)
	c.WaitForRuns("waits", newStateQuery(admin.Waiting), 1)
	file.Open()
	c.RequireOutcome(request, admin.Succeeded)
	if runs := c.Attempts().ForJob("waits"); len(runs) != 1 || runs[0].Number != 1 {
		t.Errorf("unexpected runs: %+v", runs)
	}
}

func TestMiddlewareWrapsEachAttemptInOrder(t *testing.T) {
	c := newTestCluster(t)
	var trace []string
	newTracer := func(name string) shardjob.Middleware {
		return func(next shardjob.Handler) shardjob.Handler {
			return func(ctx context.Context, s *shardjob.Shard) error {
				trace = append(trace, name)
				err := next(ctx, s)
				trace = append(trace, fmt.Sprintf("%s %.11v", name, err))
				return err
			}
		}
	}
	in := c.Start(shardjob.Config{Middleware: []shardjob.Middleware{newTracer("outer"), newTracer("inner")}},
		c.NewManualJob("j", 1, func(context.Context, *shardjob.Shard) error { panic("boom") }))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Failed)
	if c.RequireNoError(in.Stop()); !slices.Equal(trace, []string{"outer", "inner", "inner panic: boom", "outer panic: boom"}) {
		t.Errorf("unexpected trace: %q", trace)
	}
}

func TestACheckpointPersistsAcrossRunsAndHolders(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 1, func(ctx context.Context, s *shardjob.Shard) error {
		seen := fmt.Sprintf("%q by %t", s.Checkpoint(), s.CheckpointRunID() != "" && s.CheckpointRunID() != s.RunID())
		var next []byte
		if s.Parameter != "" {
			next = []byte(s.Parameter)
		}
		return errors.Join(s.SetOutput([]byte(seen)), s.SaveCheckpoint(ctx, next))
	})
	for _, step := range [][2]string{{"one", `"" by false`}, {"", `"one" by true`}, {"two", `"" by false`}} {
		in := c.StartInstance("", job)
		if seen := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{Parameter: step[0]}), admin.Succeeded).Outputs[0]; string(seen) != step[1] {
			t.Errorf("the handler saw %s, want %s", seen, step[1])
		}
		c.RequireNoError(in.Stop())
	}
	c.StartInstance("", job)
	if outcome := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{Parameter: strings.Repeat("x", 70_000)}), admin.Failed); !strings.Contains(outcome.Message, "the limit is 65536") {
		t.Errorf("a large checkpoint returned %q", outcome.Message)
	}
}
