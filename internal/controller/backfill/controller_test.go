package backfill_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// newIdleCluster returns a namespace that has the daily job "root", and no instance.
func newIdleCluster(t *testing.T) *cluster.Cluster {
	c := cluster.NewOn(t, memetcd.NewClient(t), "test")
	c.RequireNoError(c.Start(shardjob.Config{}, shardjob.Job{Name: "root", Cron: "0 6 * * *", Handler: cluster.Succeed}).Stop())
	return c
}

func startStandby(c *cluster.Cluster, id string) (stop func()) {
	reg := c.Must(registry.New(c.Etcd, c.Namespace, 0))
	session, cache := c.Must(reg.Grant(c.Ctx, id, time.Hour)), reg.NewCache()
	c.RequireNoError(session.Join(c.Ctx, &record.Instance{}))
	env := election.Env{Session: session, Term: session.NewSessionFencedTerm(), Cache: cache, Now: func() record.Time { return record.At(time.Now()) }, Log: slog.New(slog.DiscardHandler)}
	return background.Start(c.Ctx, func(ctx context.Context) {
		defer background.Start(ctx, func(ctx context.Context) { cache.Run(ctx, func() {}) })()
		backfill.Controller{Standby: true}.Run(ctx, env)
	})
}

func newOptions(id string, days int) admin.BackfillOptions {
	return admin.BackfillOptions{ID: id, From: time.Now().AddDate(0, 0, -days), Through: time.Now(), Parallel: 2}
}

func TestStandbysAdvanceABackfillOnceWithoutALeader(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := newIdleCluster(t)
		defer startStandby(c, "a")()
		defer startStandby(c, "b")()
		c.Must(c.Admin.BackfillDownstream(c.Ctx, "root", newOptions("fix", 5)))
		time.Sleep(time.Minute)
		if got := c.Must(c.Admin.ReadDownstream(c.Ctx, "fix")); len(got.Jobs[0].Requests) != 2 || c.CountKeys("requests/root/") != 2 {
			t.Fatalf("backfill = %+v with %d requests, want 2", got, c.CountKeys("requests/root/"))
		}
		c.RequireNoError(c.Admin.Delete(c.Ctx, "root"))
		if got := c.Must(c.Admin.WaitDownstream(c.Ctx, "fix")); got.State != admin.Failed || got.Jobs[0].Tally[admin.Succeeded] != 0 {
			t.Fatalf("backfill of a deleted job = %+v, want a failure", got)
		}
	})
}

func TestStoredBackfillsAreBounded(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := newIdleCluster(t)
		for i := range 20 {
			c.Must(c.Admin.BackfillDownstream(c.Ctx, "root", newOptions(fmt.Sprint("open-", i), 1)))
		}
		if _, err := c.Admin.BackfillDownstream(c.Ctx, "root", newOptions("", 1)); err == nil || !strings.Contains(err.Error(), "20 open downstream backfills") {
			t.Fatalf("error = %v, want the limit of open backfills", err)
		}
		c.Start(shardjob.Config{}, shardjob.Job{Name: "root", Cron: "0 6 * * *", Handler: cluster.Succeed})
		time.Sleep(time.Minute)
		for range 35 {
			c.Must(c.Admin.WaitDownstream(c.Ctx, c.Must(c.Admin.BackfillDownstream(c.Ctx, "root", newOptions("", 1))).ID))
		}
		if ended, plans := c.CountKeys("backfills/ended/"), c.CountKeys("backfills/plans/"); ended != 51 || plans != 51 {
			t.Fatalf("%d ended backfills and %d plans, want 51 of each", ended, plans)
		}
	})
}
