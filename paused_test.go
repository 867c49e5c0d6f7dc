package shardjob_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestDeclaredPauseIsStoredWithTheJob(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("job", 1, nil)
	job.Continuous, job.Paused = true, true
	c.StartInstance("a", job)
	if stored := c.Must(c.Admin.Job(c.Ctx, "job")); !stored.Paused {
		t.Fatalf("the job is %s, want paused", stored.State)
	}
	if paused, active := c.GetKeys("config/job/paused").Kvs[0], c.GetKeys("config/job/active").Kvs[0]; paused.CreateRevision != active.CreateRevision {
		t.Errorf("paused was created at revision %d, and active at %d", paused.CreateRevision, active.CreateRevision)
	}
	c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
	c.WaitForAttempts("job", 1)
}

func TestDeclaredPauseAppliesOnce(t *testing.T) {
	for name, isNewJob := range map[string]bool{"new job": true, "existing job": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := cluster.NewOn(t, memetcd.NewClient(t), "test")
				requireRunning := func(event string, want bool) {
					t.Helper()
					synctest.Sleep(2 * time.Second)
					attemptCount := len(c.Attempts())
					if synctest.Sleep(2 * time.Second); (len(c.Attempts()) > attemptCount) != want {
						t.Fatalf("after %s the job runs: %t, want %t", event, !want, want)
					}
				}
				stop := func() error { return nil }
				deploy := func(isPaused bool) {
					c.RequireNoError(stop())
					job := c.NewJob("job", 2, nil)
					job.Paused = isPaused
					stop = c.Start(shardjob.Config{}, job).Stop
				}
				if !isNewJob {
					deploy(false)
					requireRunning("the first deploy", true)
				}
				deploy(true)
				if requireRunning("the declaration", false); isNewJob && len(c.Attempts()) > 0 {
					t.Fatal("a fire ran before the pause")
				}
				deploy(false)
				requireRunning("the removal of the declaration", false)
				c.RequireNoError(c.Admin.Resume(c.Ctx, "job"))
				for _, isPaused := range []bool{true, true, false, true} {
					deploy(isPaused)
					requireRunning("a resume and a deploy", true)
				}
				c.Must(c.Etcd.Delete(c.Ctx, c.ConfigKey("job", "active")))
				requireRunning("the deletion of active", true)
			})
		})
	}
}
