package main

import (
	"context"
	"fmt"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

func runShardjob(ctx context.Context, l load.Load, work handler) error {
	_, err := queue.StartScheduler(ctx, l.Endpoints, func(sched *shardjob.Scheduler) (err error) {
		for first := 0; err == nil && first < l.Units; first += l.Items {
			err = sched.Register(shardjob.Job{
				Name: fmt.Sprint("job-", first), Cron: l.Cron(), Shards: min(l.Items, l.Units-first),
				Handler: func(_ context.Context, s *shardjob.Shard) error {
					work(first+s.Item, s.FireTime)
					return nil
				},
			})
		}
		return err
	})
	return err
}
