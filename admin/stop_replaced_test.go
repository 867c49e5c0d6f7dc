package admin_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/registry"
)

func TestAStopWaitsUntilTheRequestOfAReplacedCountHasMoved(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		job := shardjob.Job{Name: "refresh", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
			<-ctx.Done()
			return context.Cause(ctx)
		}}
		c.RequireNoError(c.StartInstance("a", job).Stop())
		c.PutKey("requests/refresh/orphan", `{"v":1,"kind":"trigger","created":"2000-01-01T00:00:00Z","fire":"2000-01-01T00:00:00Z","epoch":1000000,"count":2}`)
		if _, err := c.Admin.Stop(c.Ctx, job.Name, admin.StopOptions{Request: "orphan"}); !errors.Is(err, registry.ErrCountChanged) {
			t.Fatalf("without a leader, Stop returned %v; expected ErrCountChanged", err)
		}
		result := make(chan error)
		go func() {
			_, err := c.Admin.Stop(c.Ctx, job.Name, admin.StopOptions{Request: "orphan"})
			result <- err
		}()
		synctest.Wait()
		c.StartInstance("b", job)
		c.RequireNoError(<-result)
		c.RequireOutcome(admin.Request{Job: job.Name, ID: "orphan"}, admin.Stopped)
	})
}
