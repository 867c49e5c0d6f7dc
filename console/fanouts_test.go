package console

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/backoff"
)

func TestOpenFanOutShowsItsInstancesAndTheTimeLeft(t *testing.T) {
	runWithFakeClock(t, func(_ *testing.T, s *fakeClockSite) {
		handler := must(fanout.Config[int, int]{
			Plan: func(context.Context, *shardjob.Shard) ([]int, error) { return make([]int, 10), nil },
			Process: func(ctx context.Context, _ *shardjob.Shard, _ int) (int, error) {
				backoff.Sleep(ctx, 10*time.Second)
				return 0, ctx.Err()
			},
		}.Handler())
		s.StartInstance("a", shardjob.Job{Name: "bill", Handler: handler})
		s.SendTrigger("bill", admin.TriggerOptions{})
		synctest.Sleep(55 * time.Second)
		s.requirePage("job?job=bill", "5 of 10 tasks succeeded", "on a", "s so far, about 5")
	})
}
