package deadlines_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/deadlines"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/registry/ledger"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestAJobThatStartsOnAnotherHasItsFires(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		newUpstream := func(name string, result error) shardjob.Job {
			return shardjob.Job{Name: name, Cron: "@every 30s", Handler: func(context.Context, *shardjob.Shard) error { return result }}
		}
		newDownstream := func(name, upstream string) shardjob.Job {
			return shardjob.Job{Name: name, Deadline: "10s", Handler: cluster.Succeed, Annotations: map[string]string{"shardjob/start-on": upstream}}
		}
		start := time.Now()
		c.StartInstance("a", newUpstream("failed", errors.New("boom")), newDownstream("second", "failed"), newDownstream("third", "second"),
			newUpstream("skipped", shardjob.Skip("a holiday")), newDownstream("after-skipped", "skipped"), newDownstream("after-unknown", "unknown"))
		reg := (*status.Reader)(c.Admin).Registry()
		executions := ledger.NewExecutionCache(reg, func(string) int64 { return 100 })
		c.RunInBackground(func(ctx context.Context) error { executions.Run(ctx); return nil })
		synctest.Sleep(45 * time.Second)
		cache := c.Must(reg.Snapshot(c.Ctx))
		getSnapshot := func(name string) *status.Snapshot {
			if job, _ := cache.Job(name); job.Active != nil {
				return status.NewCachedSnapshot(reg, job, cache.Servers(), executions.Job(name), nil, time.Now())
			}
			return nil
		}
		for job, want := range map[string]string{
			"second":        "It is waiting for job failed to succeed. The fire of failed has the state failed. It failed: boom.",
			"third":         "It is waiting for job second to succeed. The fire of failed has the state failed. It failed: boom.",
			"after-skipped": "", "after-unknown": "", "failed": "",
		} {
			report := deadlines.CheckCached(getSnapshot(job), getSnapshot)
			for _, miss := range []*admin.MissedDeadline{(*admin.MissedDeadline)(report.Newest), c.Must(c.Admin.Status(c.Ctx, job)).MissedDeadline} {
				if (miss == nil) != (want == "") || miss != nil && (miss.Why != want || !miss.Deadline.Equal(start.Add(40*time.Second))) {
					t.Errorf("job %s has the miss %+v, want %q", job, miss, want)
				}
			}
			if want != "" && !report.NextCheck.Equal(start.Add(72*time.Second)) {
				t.Errorf("job %s has its next check at %v, want 72s after %v", job, report.NextCheck, start)
			}
		}
	})
}
