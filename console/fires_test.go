package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestOlderFiresArePagedFilteredAndLinked(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		const fireCount = 100
		var isFixed atomic.Bool
		getFireTime := func(second int) time.Time { return time.Date(2000, 1, 1, 0, 0, second, 0, time.UTC) }
		s.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "@every 1s", End: getFireTime(fireCount), Shards: 2, Handler: func(_ context.Context, shard *shardjob.Shard) error {
			if shard.Item == 1 && shard.FireTime.Second()%20 == 5 && !isFixed.Load() {
				return errors.New("the bank is closed")
			}
			return nil
		}})
		synctest.Sleep((fireCount + 10) * time.Second)
		listSeconds := func(fires []admin.Fire) (seconds []int) {
			for _, f := range fires {
				seconds = append(seconds, int(f.FireTime.Sub(getFireTime(0)).Seconds()))
			}
			return seconds
		}
		expected := listSeconds(s.Must(s.Admin.Fires(s.Ctx, "job", admin.Query{Limit: 1000})))

		page := s.getData[firesPage]("fires?job=job")
		older := listSeconds(page.Fires)
		for page.Older != "" {
			page = s.getData[firesPage]("fires?job=job&until=" + page.Older)
			older = append(older, listSeconds(page.Fires)...)
		}
		newer := listSeconds(page.Fires)
		for page.Newer != "" {
			page = s.getData[firesPage]("fires?job=job&from=" + page.Newer)
			newer = append(listSeconds(page.Fires), newer...)
		}
		if len(expected) < 3*fireTimesPerPage || !slices.Equal(older, expected) || !slices.Equal(newer, expected) {
			t.Errorf("the pages have %v backward and %v forward, want %v", older, newer, expected)
		}

		const firePath = "fire?job=job&fire=2000-01-01T00:00:25Z"
		s.requirePage(firePath, "1 failed", "shardjob rerun job --fire 2000-01-01T00:00:25Z")
		isFixed.Store(true)
		s.RequireOutcome(s.Must(s.Admin.Rerun(s.Ctx, "job", admin.RerunOptions{FireTime: getFireTime(25)})), admin.Succeeded)
		requireAbsent(t, s.requirePage(firePath, "2 succeeded", "A rerun of item 1 succeeded"), "Rerun what")
		for query, want := range map[string]string{
			"state=failed": "[85 65 45 5]", "state=failed,timed_out&until=2000-01-01T00:00:45Z": "[45 5]", "state=FAILED&from=2000-01-01T00:01:05Z": "[85 65]",
			"state=failed&until=2000-01-01": "[85 65 45 5]", "state=failed&until=1999-12-31&zone=America/New_York": "[85 65 45 5]", "until=1999-12-31": "[]", "state=skipped": "[]",
		} {
			if got := fmt.Sprint(listSeconds(s.getData[firesPage]("fires?job=job&" + query).Fires)); got != want {
				t.Errorf("%s: got %s, want %s", query, got, want)
			}
		}
		for _, query := range []string{"state=odd", "until=soon", "from=2000-01-01&until=2000-01-02"} {
			s.get("fires?job=job&"+query, http.StatusBadRequest)
		}

		visited := []int{}
		for target := (&admin.Fire{FireTime: getFireTime(expected[0])}); target != nil; {
			fire := s.getData[firePage]("fire?job=job&fire=" + target.FireTime.Format(time.RFC3339))
			if (fire.Next == nil) != (len(visited) == 0) || fire.Next != nil && fire.Next.FireTime.Sub(fire.FireTime) != time.Second {
				t.Fatalf("the fire at %v is followed by %+v", fire.FireTime, fire.Next)
			}
			visited, target = append(visited, listSeconds([]admin.Fire{*target})...), fire.Previous
		}
		if !slices.Equal(visited, expected) {
			t.Errorf("the previous fires are %v, want %v", visited, expected)
		}
	})
}

func TestFindAnOldFailureAndSeeItsRerun(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	var isFixed atomic.Bool
	c.Start(newConfig("a"), shardjob.Job{Name: "payouts", Cron: "0 0 1 1 *", Shards: 2, Handler: func(_ context.Context, s *shardjob.Shard) error {
		if s.Item == 1 && s.FireTime.Year()%20 == 0 && !isFixed.Load() {
			return errors.New("the bank is closed")
		}
		return nil
	}})
	from := time.Date(1975, 1, 1, 0, 0, 0, 0, time.UTC)
	backfill := c.Must(c.Admin.Backfill(c.Ctx, "payouts", admin.BackfillOptions{ID: "history", From: from, Through: from.AddDate(49, 0, 0), Parallel: 8}))
	c.WaitForOutcome(backfill)

	b := newBrowser(t, serveCluster(t, c))
	b.open("job?job=payouts")
	b.click("#older-fires")
	b.waitForText("#fires", "2024-01-01", "1995-01-01")
	b.checkLayout("fires")
	b.click("#older")
	b.waitForText("#fires tbody tr", "1994-01-01")
	b.evaluate(`document.getElementById("fire-state").value = "failed", document.getElementById("fire-date").value = "1999-12-31"`)
	b.waitForUpdate() // it must keep what was entered
	b.click("#fire-submit")
	b.waitForText("#fires tbody tr", "1980-01-01", "the bank is closed")
	b.click("#fires a")
	b.waitForText("#commands", "shardjob rerun payouts --fire 1980-01-01T00:00:00Z --request history")

	isFixed.Store(true)
	c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "payouts", admin.RerunOptions{FireTime: from.AddDate(5, 0, 0)})), admin.Succeeded)
	b.waitForText("#notes", "A rerun of item 1 succeeded.")
	b.checkLayout("fire-rerun")
	b.click("tr.replaced th a")
	b.waitForText("#rerun", "A rerun of this item succeeded")
	b.checkLayout("run-rerun")
	b.click(".breadcrumbs a:last-child")
	b.click("#next-fire")
	b.waitForText("h1", "Fire at 1981-01-01")
}
