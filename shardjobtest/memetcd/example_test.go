package memetcd_test

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// Two schedulers run a week of hourly fires under the fake clock, in a few seconds.
func ExampleNewClient() {
	// In your package this is func TestReport(t *testing.T).
	_ = func(t *testing.T) { synctest.Test(t, checkWeekOfHourlyFires) }
}

func checkWeekOfHourlyFires(t *testing.T) {
	etcd := memetcd.NewClient(t)
	var schedulers sync.WaitGroup
	t.Cleanup(schedulers.Wait) // t.Context ends first, and the client closes afterwards

	var runCounts [2]atomic.Int64
	for i := range runCounts {
		scheduler, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: "billing", Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
		if err != nil {
			t.Fatal(err)
		}
		err = scheduler.Register(shardjob.Job{Name: "report", Cron: "@hourly", Shards: 4, Handler: func(context.Context, *shardjob.Shard) error {
			runCounts[i].Add(1)
			return nil
		}})
		if err != nil {
			t.Fatal(err)
		}
		schedulers.Go(func() {
			if err := scheduler.Run(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}

	synctest.Sleep(7*24*time.Hour + time.Minute) // the fake clock starts at midnight UTC on 2000-01-01

	for i := range runCounts {
		if got, want := runCounts[i].Load(), int64(7*24*2); got != want {
			t.Errorf("scheduler %d had %d runs, want %d: two items of each fire", i, got, want)
		}
	}
}
