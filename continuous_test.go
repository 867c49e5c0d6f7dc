package shardjob_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// modeCluster is a cluster on a fake clock that records the calls of every handler.
type modeCluster struct{ *cluster.Cluster }

func runWithModeCluster(t *testing.T, test func(t *testing.T, c modeCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := modeCluster{cluster.NewOn(t, memetcd.NewClient(t), "test")}
		c.Ctx, c.Defaults.LeaseTTL = t.Context(), 10*time.Second
		c.Defaults.Middleware = []shardjob.Middleware{c.Recorder.WrapHandler}
		test(t, c)
	})
}

// requireRunning waits for a second, and returns the running attempts, of which there must be expectedCount.
func (c modeCluster) requireRunning(expectedCount int) journal.Attempts {
	c.T.Helper()
	synctest.Sleep(time.Second)
	running := c.Attempts().Filter(func(a *journal.Attempt) bool { return !a.HasEnded() })
	if len(running) != expectedCount {
		c.T.Fatalf("%d attempts are running, expected %d; all attempts: %v", len(running), expectedCount, c.Attempts())
	}
	return running
}

// requireResults requires that the ended runs of job are expected, oldest first, each as "state" or "state/reason".
func (c modeCluster) requireResults(job string, expected ...string) (runs []admin.Run) {
	c.T.Helper()
	runs = slices.DeleteFunc(c.ReadLedger(job), func(run admin.Run) bool { return run.Ended.IsZero() })
	slices.SortStableFunc(runs, func(a, b admin.Run) int { return a.FireTime.Compare(b.FireTime) })
	var actual []string
	for _, run := range runs {
		actual = append(actual, strings.TrimSuffix(string(run.State)+"/"+run.Reason, "/"))
	}
	if !slices.Equal(actual, expected) {
		c.T.Fatalf("job %q has the results %q, expected %q", job, actual, expected)
	}
	return runs
}

func (c modeCluster) revokeLease(instanceID string) {
	c.Must(c.Etcd.Revoke(c.Ctx, clientv3.LeaseID(c.GetKeys("servers/live/" + instanceID).Kvs[0].Lease)))
}

func requireCause(t *testing.T, attempt *journal.Attempt, expected error) {
	t.Helper()
	if !errors.Is(attempt.Cause, expected) {
		t.Fatalf("attempt %v has the cause %v, expected %v", attempt, attempt.Cause, expected)
	}
}

func waitForCancellation(ctx context.Context, _ *shardjob.Shard) error {
	<-ctx.Done()
	return ctx.Err()
}

func newContinuousJob(shards int, handler shardjob.Handler) shardjob.Job {
	return shardjob.Job{Name: "consumer", Shards: shards, Continuous: true, Handler: handler}
}

func TestContinuousItemsAreHandedOverWithTheirCheckpoints(t *testing.T) {
	c := newTestCluster(t)
	job := newContinuousJob(4, c.Recorder.WrapHandler(func(ctx context.Context, s *shardjob.Shard) error {
		<-s.Yield()
		if ctx.Err() == nil || !s.Continuous {
			t.Errorf("after Yield, ctx.Err() = %v and Continuous = %t; expected an error and true", ctx.Err(), s.Continuous)
		}
		return s.SaveCheckpoint(context.WithoutCancel(ctx), append(s.Checkpoint(), s.Instance...))
	}))
	first := c.StartInstance("a", job)
	c.WaitForAttempts(job.Name, 4)
	c.StartInstance("b", job)
	c.WaitForAttempts(job.Name, 6)
	c.RequireNoError(first.Stop())
	attempts := c.WaitForAttempts(job.Name, 8)
	c.RequireNoError(attempts.CheckNoOverlap())

	causeCounts := map[error]int{}
	for _, predecessor := range attempts[:4] {
		causeCounts[predecessor.Cause]++
		successor := attempts[4:].Filter(func(a *journal.Attempt) bool { return a.Item == predecessor.Item })[0]
		if successor.Instance != "b" || successor.Checkpoint != "a" || successor.Token <= predecessor.Token || successor.Recovered {
			t.Errorf("the successor of %+v is %+v; expected instance b, checkpoint a, a higher token and no recovery", predecessor.Call, successor.Call)
		}
	}
	if causeCounts[shardjob.ErrMoved] != 2 || causeCounts[shardjob.ErrDrained] != 2 {
		t.Errorf("the causes are %v, expected ErrMoved and ErrDrained twice each", causeCounts)
	}
	c.WaitForRuns(job.Name, newStateQuery(admin.Stopped), 4)
}

func TestContinuousHandlerIsCancelledWithACause(t *testing.T) {
	type scheduler = *shardjob.Scheduler
	job := newContinuousJob(1, waitForCancellation)
	changed := job
	changed.Parameter = "new"
	tests := []struct {
		name                 string
		change               func(c modeCluster, s scheduler) error
		expectedCause        error
		expectedResult       string
		expectedRunningCount int
		expectedParameter    string
	}{
		{"pause", func(c modeCluster, _ scheduler) error { return c.Admin.Pause(c.Ctx, job.Name) }, shardjob.ErrPaused, "stopped/paused", 0, ""},
		{"disabled item", func(c modeCluster, _ scheduler) error { return c.Admin.DisableItems(c.Ctx, job.Name, 0) }, shardjob.ErrPaused, "stopped/disabled", 0, ""},
		{"disabled instance", func(c modeCluster, _ scheduler) error { return c.Admin.Disable(c.Ctx, "a") }, shardjob.ErrMoved, "stopped/moved", 0, ""},
		{"count", func(c modeCluster, _ scheduler) error { return c.Admin.SetShards(c.Ctx, job.Name, 3) }, shardjob.ErrCountChanged, "stopped/count_change", 3, ""},
		{"parameter of the majority", func(c modeCluster, _ scheduler) error {
			c.StartInstance("b", changed)
			c.StartInstance("c", changed)
			return nil
		}, shardjob.ErrJobChanged, "stopped/job_changed", 1, "new"},
		{"replacement", func(_ modeCluster, s scheduler) error { return s.Replace(job) }, shardjob.ErrJobChanged, "stopped/job_changed", 1, ""},
		{"replacement with a parameter", func(_ modeCluster, s scheduler) error { return s.Replace(changed) }, shardjob.ErrJobChanged, "stopped/job_changed", 1, "new"},
		{"unregistration", func(_ modeCluster, s scheduler) error { return s.Unregister(job.Name) }, shardjob.ErrJobChanged, "stopped/job_changed", 0, ""},
		{"stop", func(c modeCluster, _ scheduler) error {
			_, err := c.Admin.Stop(c.Ctx, job.Name, admin.StopOptions{})
			return err
		}, shardjob.ErrStopped, "stopped", 1, ""},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			runWithModeCluster(t, func(t *testing.T, c modeCluster) {
				in := c.StartInstance("a", job)
				c.requireRunning(1)
				c.RequireNoError(test.change(c, in.Scheduler))
				for _, running := range c.requireRunning(test.expectedRunningCount) {
					if running.Parameter != test.expectedParameter {
						t.Errorf("Parameter = %q, expected %q", running.Parameter, test.expectedParameter)
					}
				}
				requireCause(t, c.Attempts()[0], test.expectedCause)
				c.requireResults(job.Name, test.expectedResult)
			})
		})
	}
}

func TestContinuousRunKeepsItsStopReasonIfItsItemIsEnabledBeforeItReturns(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", newContinuousJob(1, func(ctx context.Context, s *shardjob.Shard) error {
			defer time.Sleep(10 * time.Second)
			return waitForCancellation(ctx, s)
		}))
		c.requireRunning(1)
		c.RequireNoError(c.Admin.DisableItems(c.Ctx, "consumer", 0))
		synctest.Sleep(5 * time.Second)
		c.RequireNoError(c.Admin.EnableItems(c.Ctx, "consumer", 0))
		synctest.Sleep(time.Minute)
		c.requireResults("consumer", "stopped/disabled")
	})
}

func TestContinuousJobRestartsOnResumeAndLeavesNoKeyWhenDeleted(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", newContinuousJob(2, waitForCancellation))
		c.requireRunning(2)
		c.RequireNoError(c.Admin.Pause(c.Ctx, "consumer"))
		synctest.Sleep(time.Minute)
		c.RequireNoError(c.Admin.Resume(c.Ctx, "consumer"))
		c.requireRunning(2)
		c.requireResults("consumer", "stopped/paused", "stopped/paused")

		c.RequireNoError(c.Admin.Delete(c.Ctx, "consumer"))
		c.requireRunning(0)
		requireCause(t, c.Attempts()[3], shardjob.ErrStopped)
		synctest.Sleep(time.Minute)
		for _, kv := range c.GetKeys("", clientv3.WithPrefix()).Kvs {
			if strings.Contains(string(kv.Key), "consumer") && !strings.HasPrefix(string(kv.Key), c.Key("audit/log/")) {
				t.Errorf("key %q outlived the job", kv.Key)
			}
		}
	})
}

func TestContinuousHandlerRestartsWithBackoffThatAMinuteOfUptimeResets(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		var callCount atomic.Int64
		c.StartInstance("a", newContinuousJob(1, func(ctx context.Context, s *shardjob.Shard) error {
			switch callCount.Add(1) {
			case 1:
				return nil
			case 2:
				panic("injected")
			case 3:
				return shardjob.NoRetry(errors.New("injected"))
			case 4:
				time.Sleep(2 * time.Minute)
				return errors.New("injected")
			}
			return waitForCancellation(ctx, s)
		}))
		synctest.Sleep(3 * time.Minute)
		c.requireRunning(1)
		runs, attempts := c.requireResults("consumer", "failed", "failed", "failed", "failed"), c.Attempts()
		for i, failureCount := range []int{1, 2, 3, 1} {
			delay, expectedDelay := attempts[i+1].Start.Sub(attempts[i].End), time.Second<<(failureCount-1)
			if (delay-expectedDelay).Abs() > 2*time.Millisecond || runs[i].Attempts != failureCount {
				t.Errorf("failure %d has a delay of %v and Attempts %d, expected %v and %d", i, delay, runs[i].Attempts, expectedDelay, failureCount)
			}
		}
	})
}

func TestCrashesNeitherEndNorDelayAContinuousRun(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		job := newContinuousJob(3, waitForCancellation)
		const crashCount = 6 // twice the default CrashLimit
		for i := range crashCount {
			in := c.StartInstance(strconv.Itoa(i), job)
			for _, running := range c.requireRunning(3) {
				if running.Recovered != (i > 0) || running.Fire != c.Attempts()[0].Fire {
					t.Fatalf("after %d crashes, the attempt is %+v; expected the first run, recovered after a crash", i, running.Call)
				}
			}
			in.Crash()
			synctest.Sleep(c.Defaults.LeaseTTL)
		}
		c.requireResults(job.Name)
	})
}

func TestContinuousRunIsRecoveredAfterALostLease(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		in := c.StartInstance("a", newContinuousJob(1, func(ctx context.Context, _ *shardjob.Shard) error { <-ctx.Done(); return nil }))
		first := c.requireRunning(1)[0]
		c.revokeLease("a")
		second := c.requireRunning(1)[0]
		requireCause(t, c.Attempts()[0], shardjob.ErrLeaseLost)
		if second.RunID != first.RunID || !second.Recovered || second.Token <= first.Token {
			t.Errorf("the successor of %+v is %+v; expected the same run, recovered, with a higher token", first.Call, second.Call)
		}
		c.requireResults("consumer")
		c.RequireNoError(in.Health())
	})
}

func TestContinuousHandlersBypassSlotsAndAdmissionAndWriteNothing(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		const itemCount = 300
		var resumedCount atomic.Int64
		job := newContinuousJob(itemCount, func(ctx context.Context, s *shardjob.Shard) error {
			err := s.Wait(ctx, func(_ context.Context, setWaitReason func(string)) error { setWaitReason("a test"); return nil })
			if err == nil {
				resumedCount.Add(1)
			}
			return waitForCancellation(ctx, s)
		})
		saturated := engine.WithMeter(context.Background(), func(int) admission.Sample {
			return admission.Sample{Time: time.Now(), CPUs: 1, Runnable: 10_000}
		})
		c.Prepare(shardjob.Config{MaxConcurrent: 1, MaxQueue: 1}, job, shardjob.Job{Name: "manual", Handler: cluster.Succeed}).Start(saturated)
		c.requireRunning(itemCount)
		if resumedCount.Load() != itemCount {
			t.Errorf("%d handlers have ended their wait, expected %d", resumedCount.Load(), itemCount)
		}
		c.RequireOutcome(c.SendTrigger("manual", admin.TriggerOptions{}), admin.Succeeded)

		revision := c.GetKeys("none").Header.Revision
		synctest.Sleep(10 * time.Minute)
		if written := c.GetKeys("execution/consumer/", clientv3.WithPrefix(), clientv3.WithMinModRev(revision+1)).Kvs; len(written) > 0 {
			t.Errorf("%d keys of running items were written, such as %q", len(written), written[0].Key)
		}
	})
}

func TestContinuousHandlerThatIgnoresItsCancellationIsStuckAndKeepsItsItem(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		gate := c.NewGate()
		stuck := c.StartInstance("a", newContinuousJob(1, func(context.Context, *shardjob.Shard) error { <-gate.Opened; return nil }))
		c.requireRunning(1)
		c.StartInstance("b", newContinuousJob(1, waitForCancellation))
		c.RequireNoError(c.Admin.Disable(c.Ctx, "a"))
		synctest.Sleep(time.Minute)
		c.WaitForError(stuck.Health, "were cancelled and have not returned")
		if item := c.Must(c.Admin.Items(c.Ctx, "consumer"))[0]; item.Stuck != "a" || c.requireRunning(1)[0].Instance != "a" {
			t.Fatalf("the item is %+v, expected it to be stuck and to run only on instance a", item)
		}
		gate.Open()
		if running := c.requireRunning(1)[0]; running.Instance != "b" {
			t.Errorf("the item runs on instance %s, expected b", running.Instance)
		}
		c.RequireNoError(stuck.Health())
	})
}

func TestContinuousJobKeepsItsCountPolicy(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		var previousCheckpoints atomic.Pointer[[][]byte]
		handler := func(ctx context.Context, s *shardjob.Shard) error {
			if s.Count > 1 {
				checkpoints, err := s.PreviousCheckpoints(ctx)
				previousCheckpoints.Store(&checkpoints)
				return errors.Join(err, waitForCancellation(ctx, s))
			}
			err := s.SaveCheckpoint(ctx, []byte("first"))
			<-ctx.Done()
			return errors.Join(err, s.SaveCheckpoint(context.WithoutCancel(ctx), []byte("last")))
		}
		in := c.StartInstance("a", newContinuousJob(1, shardjob.WithCountPolicy(shardjob.CountRefuse, handler)))
		c.requireRunning(1)
		if err := c.Admin.SetShards(c.Ctx, "consumer", 2); err == nil {
			t.Fatal("SetShards succeeded under CountRefuse with a checkpoint")
		}
		c.requireRunning(1)
		c.requireResults("consumer")

		c.RequireNoError(in.Replace(newContinuousJob(1, shardjob.WithCountPolicy(shardjob.CountCarry, handler))))
		c.requireRunning(1)
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "consumer", 2))
		for _, running := range c.requireRunning(2) {
			if running.Request != "" || running.Recovered {
				t.Errorf("%+v continues a run of the old count", running.Call)
			}
		}
		if checkpoints := *previousCheckpoints.Load(); len(checkpoints) != 1 || string(checkpoints[0]) != "last" {
			t.Errorf("PreviousCheckpoints = %q, expected the one saved after the cancellation", checkpoints)
		}
	})
}

func TestContinuousHandlerThatOutlivesADrainMovesOnlyWhenTheLeaseExpires(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		gate := c.NewGate()
		stuck := c.StartInstance("a", newContinuousJob(1, func(context.Context, *shardjob.Shard) error { <-gate.Opened; return nil }))
		c.requireRunning(1)
		c.StartInstance("b", newContinuousJob(1, waitForCancellation))
		c.RequireNoError(stuck.Stop())
		c.requireRunning(1)
		gate.Open()
		synctest.Sleep(c.Defaults.LeaseTTL)
		if running := c.requireRunning(1)[0]; running.Instance != "b" || !running.Recovered {
			t.Errorf("%+v is running, expected a recovery on instance b", running.Call)
		}
	})
}

func TestRollingDeployNeverCallsAHandlerInTheOtherMode(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		continuous := newContinuousJob(2, func(ctx context.Context, s *shardjob.Shard) error {
			if !s.Continuous {
				t.Error("the continuous handler was called for a fire")
			}
			return waitForCancellation(ctx, s)
		})
		scheduled := shardjob.Job{Name: continuous.Name, Shards: 2, Cron: "@every 10s", Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Continuous {
				t.Error("the scheduled handler was called continuously")
			}
			return nil
		}}
		a, b := c.StartInstance("a", scheduled), c.StartInstance("b", scheduled)
		c.RequireNoError(a.Replace(continuous))
		c.WaitForError(a.Health, "Continuous is true here and false on", "b")
		c.WaitForItemCounts(scheduled.Name, map[string]int{"b": 2})
		c.RequireNoError(b.Replace(continuous))
		c.requireRunning(2)
		c.WaitForHolders(continuous.Name, "a", "b")

		c.StartInstance("c", scheduled)
		c.RequireNoError(a.Stop())
		for _, running := range c.requireRunning(2) {
			if running.Instance != "b" {
				t.Errorf("item %d runs on instance %s, expected b", running.Item, running.Instance)
			}
		}
		c.RequireNoError(b.Stop())
		c.WaitForItemCounts(scheduled.Name, map[string]int{"c": 2})
		c.RequireNoError(c.Attempts().CheckNoOverlap())
	})
}
