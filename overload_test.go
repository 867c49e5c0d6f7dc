package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// simulatedCPU counts blocked handlers as runnable, so that these tests do not starve the parallel
// ones. The chaos test and the command's tests use real load.
type simulatedCPU struct {
	cluster.Gate
	runnable, descriptors atomic.Int64
}

// compute counts as runnable until the gate opens.
func (cpu *simulatedCPU) compute(ctx context.Context, s *shardjob.Shard) error {
	cpu.runnable.Add(1)
	defer cpu.runnable.Add(-1)
	return cpu.Wait(ctx, s)
}

func (cpu *simulatedCPU) start(c *testCluster, config shardjob.Config, jobs ...shardjob.Job) *shardjobtest.Instance {
	in := c.Prepare(config, jobs...)
	in.Start(engine.WithMeter(context.Background(), func(startCount int) admission.Sample {
		// A real sample includes the handlers that were started and have yet to reach compute.
		if startCount > 0 {
			time.Sleep(2 * time.Millisecond)
		}
		return admission.Sample{
			Time: time.Now(), CPUs: 2, Runnable: int(cpu.runnable.Load()),
			Descriptors: admission.Usage{Used: int(cpu.descriptors.Load()), Limit: 1 << 20},
		}
	}))
	return in
}

// waitUntilQueued waits until each of a job's itemCount runs has either started or is queued for
// CPU, and at least half are queued. It returns the number of queued runs.
func (c *testCluster) waitUntilQueued(job string, itemCount int) (queuedCount int) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "runs to be queued for CPU", func() error {
		queuedCount = 0
		for _, it := range c.Must(c.Admin.Items(c.Ctx, job)) {
			if slices.ContainsFunc(it.Open, func(run admin.Run) bool { return run.State == admin.Pending && run.QueuedFor == "CPU" }) {
				queuedCount++
			}
		}
		if startCount := len(c.Attempts().ForJob(job)); queuedCount < itemCount/2 || queuedCount+startCount != itemCount {
			return fmt.Errorf("%d runs have started and %d are queued", startCount, queuedCount)
		}
		return nil
	})
	return queuedCount
}

// requireStartedOnce fails unless each item of a job has had exactly one handler call.
func (c *testCluster) requireStartedOnce(job string, itemCount int) {
	c.T.Helper()
	if count := len(c.Attempts().ForJob(job)); count != itemCount {
		c.T.Errorf("got %d starts of %s, want %d", count, job, itemCount)
	}
}

func TestRunsQueueForCPUWhileOtherJobsContinue(t *testing.T) {
	c := newTestCluster(t)
	const itemCount, sleeperCount = 200, 300
	cpu, sleepers := &simulatedCPU{Gate: c.NewGate()}, c.NewGate()
	cpu.start(c, shardjob.Config{}, c.NewManualJob("wide", itemCount, cpu.compute), c.NewManualJob("sleepers", sleeperCount, sleepers.Wait), c.NewJob("tick", 10, cluster.Succeed))
	wide := c.SendTrigger("wide", admin.TriggerOptions{})
	c.waitUntilQueued("wide", itemCount)
	if why := c.Must(c.Admin.Status(c.Ctx, "wide")).Why; !strings.Contains(why, "queued for CPU") {
		t.Errorf("got the status %q, want it to name CPU", why)
	}

	c.WaitForFires("tick", 2)
	c.SendTrigger("sleepers", admin.TriggerOptions{})
	c.WaitForAttempts("sleepers", sleeperCount)
	c.waitUntilQueued("wide", itemCount)

	cpu.Open()
	c.RequireOutcome(wide, admin.Succeeded)
	c.requireStartedOnce("wide", itemCount)
}

func TestStatusReportsTheCurrentLimitingResource(t *testing.T) {
	c := newTestCluster(t)
	const itemCount = 100
	cpu := &simulatedCPU{Gate: c.NewGate()}
	cpu.start(c, shardjob.Config{}, c.NewManualJob("wide", itemCount, cpu.compute))
	c.SendTrigger("wide", admin.TriggerOptions{})
	c.waitUntilQueued("wide", itemCount)
	cpu.descriptors.Store(1 << 20)
	testbed.WaitUntil(t, "the status to name file descriptors", func() bool {
		return strings.Contains(c.Must(c.Admin.Status(c.Ctx, "wide")).Why, "queued for file descriptors")
	})
}

func TestQueueTimeIsOutsideTheTimeout(t *testing.T) {
	c := newTestCluster(t)
	const itemCount = 100
	cpu := &simulatedCPU{Gate: c.NewGate()}
	job := c.NewManualJob("wide", itemCount, func(ctx context.Context, s *shardjob.Shard) error {
		if deadline, _ := ctx.Deadline(); time.Until(deadline) < time.Hour-2*time.Second {
			return fmt.Errorf("the handler started with %v of its timeout left", time.Until(deadline))
		}
		return cpu.compute(ctx, s)
	})
	job.Timeout = time.Hour
	cpu.start(c, shardjob.Config{}, job, c.NewJob("tick", 1, cluster.Succeed))
	request := c.SendTrigger("wide", admin.TriggerOptions{})
	c.waitUntilQueued("wide", itemCount)
	c.WaitForFires("tick", 4)
	cpu.Open()
	c.RequireOutcome(request, admin.Succeeded)
}

func TestACrashDoesNotInterruptQueuedRuns(t *testing.T) {
	c := newTestCluster(t)
	const itemCount = 100
	cpu := &simulatedCPU{Gate: c.NewGate()}
	job := c.NewManualJob("pay", itemCount, cpu.compute)
	job.AtMostOnce = true
	first := cpu.start(c, shardjob.Config{LeaseTTL: 4 * time.Second}, job)
	request := c.SendTrigger("pay", admin.TriggerOptions{})
	c.waitUntilQueued("pay", itemCount)
	first.Crash()
	startedBeforeCrash := len(c.Attempts().ForJob("pay"))

	job.Handler = c.Recorder.WrapHandler(cluster.Succeed)
	c.StartInstance("second", job)
	c.RequireOutcome(request, admin.Interrupted)
	// One admission probe may have been claimed at the time of the crash.
	const maxClaimed = 2
	succeeded := c.WaitForRuns("pay", newStateQuery(admin.Succeeded), itemCount-startedBeforeCrash-2*maxClaimed)
	for _, run := range succeeded {
		if run.Recovered {
			t.Errorf("item %d was only queued, and is reported as recovered", run.Item)
		}
	}
}

// On the real clock, a slow start or a stall would make the fire later than MisfireGrace before it is queued.
func TestADrainHandsOverQueuedRuns(t *testing.T) {
	t.Parallel()
	synctest.Test(t, testDrainHandsOverQueuedRuns)
}

func testDrainHandsOverQueuedRuns(t *testing.T) {
	c := &testCluster{cluster.NewOn(t, memetcd.NewClient(t), "test")}
	const itemCount = 100
	cpu := &simulatedCPU{Gate: c.NewGate()}
	job := c.NewManualJob("wide", itemCount, cpu.compute)
	// The next holder would skip the fire as late if the queued runs had been dropped.
	job.Cron, job.Misfire, job.MisfireGrace = time.Now().UTC().Add(5*time.Second).Format("5 4 15 * * *"), shardjob.MisfireSkip, time.Second
	first := cpu.start(c, shardjob.Config{InstanceID: "first", DrainTimeout: time.Hour}, job, c.NewJob("tick", 1, cluster.Succeed))
	c.waitUntilQueued("wide", itemCount)
	c.WaitForFires("tick", 2)

	stopped := make(chan error, 1)
	go func() { stopped <- first.Stop() }()
	job.Handler = c.Recorder.WrapHandler(cluster.Succeed)
	c.StartInstance("second", job)
	c.WaitForAttempts("wide", itemCount) // while the runs on the first instance still compute
	cpu.Open()
	c.RequireNoError(<-stopped)
	for _, run := range c.WaitForRuns("wide", newStateQuery(admin.Succeeded), itemCount) {
		if run.Recovered {
			t.Errorf("item %d is reported as recovered", run.Item)
		}
	}
	c.requireStartedOnce("wide", itemCount)
}

func TestAStopEndsQueuedRunsWithoutStartingThem(t *testing.T) {
	c := newTestCluster(t)
	const itemCount = 100
	cpu := &simulatedCPU{Gate: c.NewGate()}
	cpu.start(c, shardjob.Config{}, c.NewManualJob("wide", itemCount, cpu.compute))
	request := c.SendTrigger("wide", admin.TriggerOptions{})
	c.waitUntilQueued("wide", itemCount)
	c.Must(c.Admin.Stop(c.Ctx, "wide", admin.StopOptions{}))
	c.RequireOutcome(request, admin.Stopped)
	if count := len(c.Attempts().ForJob("wide")); count > itemCount/2 {
		t.Errorf("got %d starts, want at most %d", count, itemCount/2)
	}
}

func TestAPauseHoldsRunsThatAreClaimedAndNotYetAdmitted(t *testing.T) {
	c := newTestCluster(t)
	const itemCount, admittedCount = 10, 4
	var yieldCount atomic.Int64
	finish := c.NewGate()
	in := c.Prepare(shardjob.Config{}, c.NewManualJob("wide", itemCount, func(ctx context.Context, s *shardjob.Shard) error {
		select {
		case <-s.Yield():
		case <-finish.Opened:
			return nil
		}
		// The reply comes after the holder has applied the pause to every item.
		if err := s.SaveCheckpoint(ctx, []byte("paused")); err != nil {
			return err
		}
		yieldCount.Add(1)
		return nil
	}))
	// A constant sample time keeps the claimed runs from being deferred.
	sample := admission.Sample{Time: time.Now(), CPUs: 2, Descriptors: admission.Usage{Used: 1024, Limit: 1024}}
	in.Start(engine.WithMeter(context.Background(), func(int) admission.Sample { return sample }))
	request := c.SendTrigger("wide", admin.TriggerOptions{At: time.Now()})
	c.WaitForRuns("wide", newStateQuery(admin.Running), itemCount)
	c.WaitForAttempts("wide", admittedCount)

	c.RequireNoError(c.Admin.Pause(c.Ctx, "wide"))
	testbed.WaitUntil(t, "no run to be claimed", func() bool { return len(c.Must(c.Admin.Runs(c.Ctx, "wide", newStateQuery(admin.Running)))) == 0 })
	if count := yieldCount.Load(); count != admittedCount {
		t.Errorf("got %d starts before the resume, expected %d", count, admittedCount)
	}
	finish.Open()
	c.RequireNoError(c.Admin.Resume(c.Ctx, "wide"))
	c.RequireOutcome(request, admin.Succeeded)
	c.requireStartedOnce("wide", itemCount)
}

func TestRunsQueueForCPUAfterAWait(t *testing.T) {
	c := newTestCluster(t)
	const itemCount = 200
	cpu, input := &simulatedCPU{Gate: c.NewGate()}, c.NewGate()
	cpu.start(c, shardjob.Config{}, c.NewManualJob("wide", itemCount, func(ctx context.Context, s *shardjob.Shard) error {
		err := s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
			setWaitReason("its input")
			return input.Wait(ctx, s)
		})
		if err != nil {
			return err
		}
		return cpu.compute(ctx, s)
	}))
	request := c.SendTrigger("wide", admin.TriggerOptions{})
	c.WaitForAttempts("wide", itemCount)
	input.Open()
	testbed.WaitUntil(t, "the runs to compute or to wait for CPU", func() bool {
		waiting := slices.DeleteFunc(c.Must(c.Admin.Items(c.Ctx, "wide")), func(it admin.Item) bool {
			return len(it.Open) == 0 || it.Open[0].State != admin.Waiting || it.Open[0].Message != "CPU"
		})
		return len(waiting) >= itemCount/2 && len(waiting)+int(cpu.runnable.Load()) == itemCount
	})
	cpu.Open()
	c.RequireOutcome(request, admin.Succeeded)
	c.requireStartedOnce("wide", itemCount)
}

func TestSlotsAreSharedFairlyBetweenJobs(t *testing.T) {
	c := newTestCluster(t)
	const itemCount, slotCount = 100, 4
	releases := make(chan struct{}, itemCount)
	c.Start(shardjob.Config{MaxConcurrent: slotCount}, c.NewManualJob("narrow", 1, cluster.Succeed),
		c.NewManualJob("wide", itemCount, func(ctx context.Context, _ *shardjob.Shard) error {
			select {
			case <-releases:
			case <-t.Context().Done():
			}
			return nil
		}))
	c.WaitForHolders("wide", c.Must(c.Admin.Instances(c.Ctx))[0].ID)
	c.SendTrigger("wide", admin.TriggerOptions{})
	c.WaitForAttempts("wide", slotCount)
	narrow := c.SendTrigger("narrow", admin.TriggerOptions{})
	testbed.WaitUntil(t, "the narrow job to be queued", func() bool {
		return strings.Contains(c.Must(c.Admin.Status(c.Ctx, "narrow")).Why, "waiting for a slot")
	})
	releases <- struct{}{}
	c.RequireOutcome(narrow, admin.Succeeded)
}

func TestNoHandlerStartsAfterTheLeaseDeadline(t *testing.T) {
	c := newTestCluster(t)
	const leaseTTL = 10 * time.Second
	var expiredToken atomic.Int64
	job := c.NewManualJob("job", 1, func(_ context.Context, s *shardjob.Shard) error {
		if s.Token == expiredToken.Load() {
			return shardjob.NoRetry(errors.New("the handler started on an expired lease"))
		}
		return nil
	})
	job.AtMostOnce = true
	job.WaitFor = func(_ context.Context, s *shardjob.Shard) error {
		if expiredToken.CompareAndSwap(0, s.Token) {
			c.ClockOffset.Store(int64(leaseTTL))
		}
		return nil
	}
	c.Start(shardjob.Config{LeaseTTL: leaseTTL}, job)
	c.RequireOutcome(c.SendTrigger("job", admin.TriggerOptions{}), admin.Succeeded)
	c.requireStartedOnce("job", 1)
}
