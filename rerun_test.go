package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

func TestRerunFindsAFireThatARequestRan(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("pay", 2, nil)
	job.Cron = "@yearly"
	c.StartInstance("a", job)
	backfilled, triggered := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC), time.Date(2021, 5, 5, 0, 0, 0, 0, time.UTC)
	c.RequireOutcome(c.Must(c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: backfilled, Through: backfilled.AddDate(1, 0, 0)})), admin.Succeeded)
	c.RequireOutcome(c.SendTrigger("pay", admin.TriggerOptions{FireTime: backfilled, Items: []int{1}}), admin.Succeeded)
	c.RequireOutcome(c.SendTrigger("pay", admin.TriggerOptions{FireTime: triggered}), admin.Succeeded)

	for _, fire := range []time.Time{backfilled, triggered} {
		outcome := c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{FireTime: fire, All: true})), admin.Succeeded)
		if outcome.Runs != 2 || !outcome.FireTime.Equal(fire) {
			t.Errorf("got the outcome %+v, want 2 runs at %v", outcome, fire)
		}
		if _, err := c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{FireTime: fire}); !strings.Contains(fmt.Sprint(err), "no item") {
			t.Errorf("a rerun of the succeeded fire at %v returned %v", fire, err)
		}
	}
}

func TestRerunOmitsItemsThatALaterRequestCompleted(t *testing.T) {
	c := newTestCluster(t)
	var callCounts [2]atomic.Int32
	job := c.NewManualJob("pay", 2, func(_ context.Context, s *shardjob.Shard) error {
		callCounts[s.Item].Add(1)
		return nil
	})
	job.Cron = "@yearly"
	c.StartInstance("a", job)
	fire := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	for item := range 2 {
		c.putResult("pay", item, record.RunStatus{Fire: record.At(fire), State: record.Failed}, time.Now().Add(-time.Hour))
	}
	c.RequireOutcome(c.Must(c.Admin.Backfill(c.Ctx, "pay", admin.BackfillOptions{From: fire, Through: fire, Items: []int{0}})), admin.Succeeded)
	c.RequireOutcome(c.SendTrigger("pay", admin.TriggerOptions{FireTime: fire, Items: []int{1}, Parameter: "other work"}), admin.Succeeded)

	c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{})), admin.Succeeded)
	if callCounts[0].Load() != 1 || callCounts[1].Load() != 2 {
		t.Errorf("the items were called %d and %d times, want 1 and 2", callCounts[0].Load(), callCounts[1].Load())
	}
	if _, err := c.Admin.Rerun(c.Ctx, "pay", admin.RerunOptions{}); !errors.Is(err, admin.ErrNoFire) {
		t.Errorf("a second rerun returned %v, want ErrNoFire", err)
	}
}
