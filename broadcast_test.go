package shardjob_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// broadcastTest is a broadcast job that fires each minute of a fake clock. It starts half a minute after a fire.
type broadcastTest struct {
	*cluster.Cluster
	job   shardjob.Job
	start time.Time

	mu    sync.Mutex
	calls map[int][]string // by minute of the fire: the instance, item and count of each scheduled call
}

// runBroadcastTest calls test under a fake clock. handler, unless nil, is called after each call is recorded.
func runBroadcastTest(t *testing.T, handler func(ctx context.Context, s *shardjob.Shard, minute int) error, test func(*broadcastTest)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := &broadcastTest{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test"), start: time.Now(), calls: map[int][]string{}}
		b.Ctx, b.Defaults.LeaseTTL = t.Context(), 10*time.Second
		b.job = shardjob.Job{Name: "refresh", Cron: "* * * * *", Broadcast: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			minute := int(s.FireTime.Sub(b.start).Minutes())
			if s.Request == "" {
				b.mu.Lock()
				b.calls[minute] = append(b.calls[minute], fmt.Sprintf("%s:%d/%d", s.Instance, s.Item, s.Count))
				b.mu.Unlock()
			}
			if handler == nil {
				return nil
			}
			return handler(ctx, s, minute)
		}}
		b.sleepPastFire(0)
		test(b)
	})
}

// sleepPastFire sleeps until half a minute after the fire of minute.
func (b *broadcastTest) sleepPastFire(minute int) {
	synctest.Sleep(time.Until(b.start.Add(time.Duration(minute)*time.Minute + 30*time.Second)))
}

func (b *broadcastTest) requireCalls(minute int, want string) {
	b.T.Helper()
	b.sleepPastFire(minute)
	b.mu.Lock()
	defer b.mu.Unlock()
	if got := strings.Join(slices.Sorted(slices.Values(b.calls[minute])), " "); got != want {
		b.T.Fatalf("the fire of minute %d had calls %q, want %q", minute, got, want)
	}
}

func (b *broadcastTest) requireStates(minute int, want ...admin.State) {
	b.T.Helper()
	got := make([]admin.State, len(want))
	for _, run := range b.ReadLedger(b.job.Name) {
		if run.FireTime.Equal(b.start.Add(time.Duration(minute) * time.Minute)) {
			got[run.Item] = run.State
		}
	}
	if !slices.Equal(got, want) {
		b.T.Fatalf("the fire of minute %d has states %v, want %v", minute, got, want)
	}
}

// sleepUnlessCancelled is a handler's work of the given duration.
func sleepUnlessCancelled(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}

func TestBroadcastFollowsJoinsDrainsAndDisabledInstances(t *testing.T) {
	runBroadcastTest(t, nil, func(b *broadcastTest) {
		b.job.Placement.Selector = "!spot"
		b.StartInstance("0-leader-without-the-job")
		b.Start(shardjob.Config{InstanceID: "1-spot", Labels: map[string]string{"spot": ""}}, b.job)
		first := b.StartInstance("b", b.job)
		b.requireCalls(1, "b:0/1")
		b.StartInstance("a", b.job)
		b.StartInstance("c", b.job)
		b.requireCalls(2, "a:0/3 b:1/3 c:2/3")
		b.RequireNoError(first.Stop())
		b.StartInstance("d", b.job)
		b.requireCalls(3, "a:0/3 c:1/3 d:2/3")
		b.PutKey("servers/disabled/c", "true")
		b.requireCalls(4, "a:0/2 d:1/2")
		b.requireStates(3, admin.Succeeded, admin.Succeeded, admin.Succeeded)

		b.RequireNoError(b.Admin.Delete(b.Ctx, b.job.Name))
		if count := b.CountKeys("execution/") + b.CountKeys("config/") + b.CountKeys("servers/sharding/"); count != 0 {
			b.T.Errorf("the deleted job left %d keys", count)
		}
	})
}

func TestBroadcastRecordsACrashedInstanceAsInterrupted(t *testing.T) {
	handler := func(ctx context.Context, s *shardjob.Shard, minute int) error {
		if s.Instance == "a" {
			return sleepUnlessCancelled(ctx, time.Hour)
		}
		return nil
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		leader := b.StartInstance("a", b.job)
		b.StartInstance("b", b.job)
		b.requireCalls(1, "a:0/2 b:1/2")
		leader.Crash()
		b.requireCalls(2, "b:0/1")
		b.requireCalls(1, "a:0/2 b:1/2")
		b.requireStates(1, admin.Interrupted, admin.Succeeded)
		if count := b.CountKeys("execution/refresh/items/"); count != 1 {
			b.T.Errorf("the job has %d item records, want 1", count)
		}
	})
}

func TestALongBroadcastRunCostsTheOtherInstancesNoFire(t *testing.T) {
	handler := func(ctx context.Context, s *shardjob.Shard, _ int) error {
		if s.Instance == "a" {
			return sleepUnlessCancelled(ctx, 4*time.Minute+10*time.Second)
		}
		return nil
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.StartInstance("a", b.job)
		b.StartInstance("b", b.job)
		leaving := b.StartInstance("c", b.job)
		b.requireCalls(1, "a:0/3 b:1/3 c:2/3")
		b.StartInstance("d", b.job)
		b.requireCalls(2, "b:1/3 c:2/3")
		b.RequireNoError(leaving.Stop())
		b.StartInstance("e", b.job)
		for minute := 3; minute <= 5; minute++ {
			b.requireCalls(minute, "b:1/3")
		}
		b.requireCalls(6, "a:0/4 b:1/4 d:2/4 e:3/4")
	})
}

func TestALongBroadcastRunFromAfterAJoinDelaysNoOtherMember(t *testing.T) {
	handler := func(ctx context.Context, s *shardjob.Shard, minute int) error {
		if s.Instance == "a" && minute == 1 || s.Instance == "b" && minute == 2 {
			return sleepUnlessCancelled(ctx, time.Duration(minute)*100*time.Second)
		}
		return nil
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.StartInstance("a", b.job)
		b.StartInstance("b", b.job)
		b.requireCalls(1, "a:0/2 b:1/2")
		b.StartInstance("c", b.job)
		b.requireCalls(2, "b:1/2")
		for minute := 3; minute <= 5; minute++ {
			b.requireCalls(minute, "a:0/2")
		}
		b.requireCalls(6, "a:0/3 b:1/3 c:2/3")
	})
}

// Each run lasts until after the next fire, and a and b start theirs at alternate fires, so one is always open.
func TestAlternatingBroadcastRunsDelayAJoinForABoundedTime(t *testing.T) {
	handler := func(ctx context.Context, s *shardjob.Shard, minute int) error {
		if s.Instance == "b" && minute == 1 {
			return nil
		}
		return sleepUnlessCancelled(ctx, 80*time.Second)
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.StartInstance("a", b.job)
		b.StartInstance("b", b.job)
		b.requireCalls(1, "a:0/2 b:1/2")
		b.StartInstance("c", b.job)
		b.requireCalls(5, "a:0/2")
		b.requireCalls(6, "a:0/3 b:1/3 c:2/3")
	})
}

// A join of a lower id changes the instance that every index names.
func TestNoItemIndexOfABroadcastJobOutlivesItsMemberList(t *testing.T) {
	handler := func(ctx context.Context, _ *shardjob.Shard, _ int) error {
		return sleepUnlessCancelled(ctx, 50*time.Second)
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.StartInstance("b", b.job)
		b.StartInstance("c", b.job)
		b.requireCalls(1, "b:0/2 c:1/2")
		b.PutConfig(b.job.Name, "disabled", "1")
		b.StartInstance("a", b.job)
		if _, err := b.Admin.Trigger(b.Ctx, b.job.Name, admin.TriggerOptions{Items: []int{1}}); err == nil || !strings.Contains(err.Error(), "instances are changing") {
			b.T.Errorf("Trigger of item 1 during a change of members returned %v, expected a refusal", err)
		}
		b.requireCalls(2, "a:0/3 b:1/3 c:2/3")
		b.RequireOutcome(b.SendTrigger(b.job.Name, admin.TriggerOptions{Items: []int{1}}), admin.Succeeded)
	})
}

func TestOverlappingBroadcastRunsDoNotKeepANewInstanceOut(t *testing.T) {
	handler := func(ctx context.Context, _ *shardjob.Shard, _ int) error {
		return sleepUnlessCancelled(ctx, 80*time.Second)
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.job.Overlap = shardjob.OverlapAllow
		b.StartInstance("a", b.job)
		b.requireCalls(1, "a:0/1")
		b.StartInstance("b", b.job)
		b.requireCalls(2, "a:0/1")
		b.requireCalls(3, "a:0/2 b:1/2")
	})
}

func TestABroadcastCheckpointFollowsItsInstance(t *testing.T) {
	for policy, expected := range map[shardjob.CountPolicy]string{
		"": "a:a34 c:c1234 d:d4", shardjob.CountRefuse: "a:a34 c:c1234 d:d4", shardjob.CountStartOver: "a:a4 c:c4 d:d4",
	} {
		t.Run(string(policy), func(t *testing.T) {
			var mu sync.Mutex
			var saved []string
			handler := func(ctx context.Context, s *shardjob.Shard, minute int) error {
				checkpoint := fmt.Sprint(cmp.Or(string(s.Checkpoint()), s.Instance), minute)
				if minute == 4 {
					mu.Lock()
					saved = append(saved, s.Instance+":"+checkpoint)
					mu.Unlock()
				}
				return s.SaveCheckpoint(ctx, []byte(checkpoint))
			}
			runBroadcastTest(t, handler, func(b *broadcastTest) {
				b.job.Handler = shardjob.WithCountPolicy(policy, b.job.Handler)
				leaver := b.StartInstance("b", b.job)
				b.StartInstance("c", b.job)
				b.requireCalls(2, "b:0/2 c:1/2")
				b.StartInstance("a", b.job)
				b.requireCalls(3, "a:0/3 b:1/3 c:2/3")
				b.RequireNoError(leaver.Stop())
				b.StartInstance("d", b.job)
				b.requireCalls(4, "a:0/3 c:1/3 d:2/3")
				if got := strings.Join(slices.Sorted(slices.Values(saved)), " "); got != expected {
					b.T.Errorf("the fourth fire saved %q, expected %q", got, expected)
				}
				if count := b.CountKeys("execution/refresh/checkpoints/"); count != 3 {
					b.T.Errorf("%d checkpoints are stored for 3 members", count)
				}
			})
		})
	}
}

func TestADeployTurnsBroadcastOnAndOff(t *testing.T) {
	handler := func(ctx context.Context, s *shardjob.Shard, _ int) error {
		previous, err := s.PreviousCheckpoints(ctx)
		if len(previous) > 0 {
			return fmt.Errorf("got the checkpoints %q of other instances", previous)
		}
		return errors.Join(err, s.SaveCheckpoint(ctx, []byte(s.Instance)))
	}
	runBroadcastTest(t, handler, func(b *broadcastTest) {
		b.job.Handler = shardjob.WithCountPolicy(shardjob.CountRefuse, b.job.Handler)
		sharded := b.job
		sharded.Broadcast, sharded.Shards, sharded.Placement = false, 2, sharding.Placement{Static: map[int]string{0: "a", 1: "a"}}
		first, second := b.StartInstance("a", sharded), b.StartInstance("b", sharded)
		b.requireCalls(1, "a:0/2 a:1/2")
		b.RequireNoError(errors.Join(first.Replace(b.job), second.Replace(b.job)))
		b.requireCalls(2, "a:0/2 b:1/2")
		third := b.StartInstance("c", b.job)
		b.requireCalls(3, "a:0/3 b:1/3 c:2/3")
		b.requireStates(3, admin.Succeeded, admin.Succeeded, admin.Succeeded)
		b.RequireNoError(errors.Join(first.Replace(sharded), second.Replace(sharded), third.Replace(sharded)))
		b.requireCalls(4, "a:0/2 a:1/2")
	})
}

func TestABroadcastJobResumesAfterAllItsInstancesHaveGone(t *testing.T) {
	runBroadcastTest(t, nil, func(b *broadcastTest) {
		first, second := b.StartInstance("a", b.job), b.StartInstance("b", b.job)
		b.requireCalls(1, "a:0/2 b:1/2")
		b.RequireNoError(first.Stop())
		b.requireCalls(2, "b:0/1")
		b.RequireNoError(second.Stop())
		b.sleepPastFire(4)
		b.StartInstance("c", b.job)
		b.requireCalls(5, "c:0/1")
		b.requireCalls(4, "")
		b.requireStates(4, admin.Skipped)
	})
}

func TestATriggerOfABroadcastJobRunsOnEveryReadyInstance(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	job := c.NewManualJob("refresh", 0, func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(s.Instance)) })
	job.Broadcast = true
	var ids []string
	for _, id := range []string{"a", "b", "c"} {
		c.StartInstance(id, job)
		ids = append(ids, id)
		outcome := c.RequireOutcome(c.SendTrigger(job.Name, admin.TriggerOptions{}), admin.Succeeded)
		var got []string
		for item := range len(outcome.Outputs) {
			got = append(got, string(outcome.Outputs[item]))
		}
		if !slices.Equal(got, ids) {
			t.Fatalf("the trigger ran on %v, want %v", got, ids)
		}
	}
	if err := c.Admin.SetShards(c.Ctx, job.Name, 5); err == nil || !strings.Contains(err.Error(), "Broadcast") {
		t.Errorf("SetShards returned %v, want an error that names Broadcast", err)
	}
}
