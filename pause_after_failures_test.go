package shardjob_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/registry"
)

// failWithParameter fails item 0 with the run's parameter, unless that is empty.
func failWithParameter(_ context.Context, s *shardjob.Shard) error {
	if s.Parameter == "" || s.Item != 0 {
		return nil
	}
	return errors.New(s.Parameter)
}

func readPauseReason(c *cluster.Cluster) *record.PauseReason {
	c.T.Helper()
	reason, _, err := c.Must(registry.New(c.Etcd, c.Namespace, 0)).ReadPauseReason(c.T.Context(), "job")
	c.RequireNoError(err)
	return reason
}

// requirePaused checks the job's pause once the follower has read the ledger.
func requirePaused(c *cluster.Cluster, event string, expected bool) {
	c.T.Helper()
	synctest.Sleep(2 * time.Second)
	if job := c.Must(c.Admin.Job(c.T.Context(), "job")); job.Paused != expected {
		c.T.Fatalf("after %s Paused is %v, expected %v", event, job.Paused, expected)
	}
}

func triggerWithParameters(c *cluster.Cluster, parameters ...string) {
	for _, parameter := range parameters {
		c.Trigger("job", admin.TriggerOptions{Parameter: parameter})
	}
}

func TestConsecutiveFailedFiresPauseAJobWithAReason(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("job", 3, failWithParameter)
	job.Parameter, job.PauseAfterFailures = "boom", 2
	c.StartInstance("a", job)
	c.StartInstance("b", job)
	c.WaitForJob("job", func(job admin.Job) bool { return job.Paused })
	if reason := readPauseReason(c.Cluster); reason == nil || reason.String() != "2 consecutive fires failed; the last error was: item 0: boom" {
		t.Errorf("the reason is %+v", reason)
	}
	c.RequireNoError(c.Admin.Pause(c.Ctx, "job"))
	if reason := readPauseReason(c.Cluster); reason != nil {
		t.Errorf("an operator's pause has the reason %+v", reason)
	}
}

func TestASuccessAndAResumeRestartTheFailureCount(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		job := shardjob.Job{Name: "job", Shards: 2, PauseAfterFailures: 3, Handler: failWithParameter}
		instance := c.StartInstance("a", job)
		triggerWithParameters(c, "boom", "boom", "", "boom", "boom")
		c.Trigger("job", admin.TriggerOptions{Items: []int{1}})
		requirePaused(c, "two failures in a row", false)
		c.RequireNoError(instance.Stop())
		c.StartInstance("a", job)
		triggerWithParameters(c, "boom")
		requirePaused(c, "a restart and a third failure", true)

		triggerWithParameters(c, "while paused", "while paused")
		c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
		synctest.Sleep(time.Second)
		triggerWithParameters(c, "boom", "boom")
		requirePaused(c, "a resume and two failures", false)

		c.RequireNoError(c.Admin.Pause(c.Ctx, "job"))
		requirePaused(c, "an operator's pause", true)
		c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
		synctest.Sleep(time.Second)
		triggerWithParameters(c, "boom", "boom")
		requirePaused(c, "an operator's resume and two failures", false)
		triggerWithParameters(c, "boom")
		requirePaused(c, "the third failure", true)
	})
}

func TestAFollowerThatRepeatsFiresDoesNotPauseAResumedJob(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		job := shardjob.Job{Name: "job", PauseAfterFailures: 2, Handler: failWithParameter}
		instance := c.StartInstance("a", job)
		triggerWithParameters(c, "boom")
		requirePaused(c, "one failure", false)
		const positionKey = "execution/job/followers/pause-after-failures"
		position := string(c.GetKeys(positionKey).Kvs[0].Value)
		triggerWithParameters(c, "boom")
		requirePaused(c, "two failures", true)
		c.RequireNoError(instance.Stop())

		c.Must(c.Etcd.Put(c.Ctx, c.Key(positionKey), position)) // as if it had crashed before it stored the position
		c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
		c.StartInstance("a", job)
		requirePaused(c, "a replay", false)
		triggerWithParameters(c, "boom")
		requirePaused(c, "a replay and one failure", false)
	})
}

func TestTheFailuresOfSingleItemFiresCountForEachItem(t *testing.T) {
	for name, job := range map[string]shardjob.Job{
		"fixed delay": {FixedDelay: time.Minute},
		"continuous":  {Continuous: true, Retry: shardjob.Retry{Delay: time.Minute, Factor: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			runOnMemetcd(t, func(c *cluster.Cluster) {
				start := time.Now()
				job.Name, job.Shards, job.PauseAfterFailures = "job", 4, 3
				job.Handler = func(ctx context.Context, s *shardjob.Shard) error {
					if s.Item == 0 || time.Since(start) < 30*time.Second { // the other items fail once
						return errors.New("boom")
					}
					if s.Continuous {
						<-ctx.Done()
					}
					return nil
				}
				c.StartInstance("a", job)
				synctest.Sleep(90 * time.Second)
				requirePaused(c, "two failures of item 0", false)
				synctest.Sleep(time.Minute)
				requirePaused(c, "three failures of item 0", true)
			})
		})
	}
}
