package shardjob_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func ExampleShard_Date() {
	// A Scheduler sets these fields from the Job and the fire.
	s := &shardjob.Shard{
		FireTime: time.Date(2027, 3, 31, 23, 0, 0, 0, time.UTC), TimeZone: "Europe/Berlin", // 1 April in Berlin
		Dates: map[string]shardjob.Date{
			"day":   {Offset: "yesterday"},
			"month": {Offset: "first day of last month", Format: "yyyyMM"},
		},
	}
	fmt.Println(s.Date("day"))
	fmt.Println(s.Date("month"))
	fmt.Println(s.DateTime("month"))
	// Output:
	// 2027-03-31 <nil>
	// 202703 <nil>
	// 2027-03-01 00:00:00 +0100 CET <nil>
}

func TestInvalidAndUndefinedDatesAreErrors(t *testing.T) {
	err := shardjob.Job{Name: "job", Handler: cluster.Succeed, Dates: map[string]shardjob.Date{
		"Day": {}, "day": {Offset: "yesterdy", Format: "YYYY-mm-DD"},
	}}.Validate()
	for _, expected := range []string{"Dates.Day: the name", "Dates.day.Offset: ", "Dates.day.Format: "} {
		if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("Validate returned %v, expected %q", err, expected)
		}
	}
	if text, err := (&shardjob.Shard{}).Date("day"); err == nil {
		t.Errorf("an undefined date is %q, with no error", text)
	}
}

func TestABackfillGetsTheDatesOfEachFire(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		var mu sync.Mutex
		var got []string
		c.StartInstance("a", shardjob.Job{
			Name: "job", Cron: "30 0 * * *", TimeZone: "Europe/Berlin", Dates: map[string]shardjob.Date{"day": {Offset: "1 day ago"}},
			Handler: func(_ context.Context, s *shardjob.Shard) error {
				day, err := s.Date("day")
				mu.Lock()
				defer mu.Unlock()
				got = append(got, day)
				return err
			},
		})
		from := time.Date(1999, 3, 27, 12, 0, 0, 0, time.UTC) // 28 March has 23 hours
		c.RequireOutcome(c.Must(c.Admin.Backfill(c.Ctx, "job", admin.BackfillOptions{From: from, Through: from.AddDate(0, 0, 3)})), admin.Succeeded)
		mu.Lock()
		defer mu.Unlock()
		if want := []string{"1999-03-27", "1999-03-28", "1999-03-29"}; !slices.Equal(got, want) {
			t.Errorf("the fires got %q, want %q", got, want)
		}
	})
}
