package main

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

type unitArgs struct {
	Unit int   `json:"u"`
	Fire int64 `json:"f"`
}

func (unitArgs) Kind() string { return "unit" }

// fanOutArgs is one fire of a sharded job. River has no shards, so a job is inserted for each.
type fanOutArgs struct{ unitArgs }

func (fanOutArgs) Kind() string { return "fan" }

// runRiver has a periodic job for each one-item job. For sharded work it has one for every 1,000 units, which
// inserts them with COPY, River's fastest method.
func runRiver(ctx context.Context, l load.Load, work handler) error {
	const fanOutWidth = 1000
	pool, err := pgxpool.New(ctx, l.Endpoints[0]+"&pool_max_conns=10")
	if err != nil {
		return err
	}
	config := queue.NewRiverConfig()
	river.AddWorker(config.Workers, river.WorkFunc(func(_ context.Context, job *river.Job[unitArgs]) error {
		work(job.Args.Unit, time.Unix(job.Args.Fire, 0))
		return nil
	}))
	river.AddWorker(config.Workers, river.WorkFunc(func(ctx context.Context, job *river.Job[fanOutArgs]) error {
		var units []river.InsertManyParams
		for unit := job.Args.Unit; unit < min(job.Args.Unit+fanOutWidth, l.Units); unit++ {
			units = append(units, river.InsertManyParams{Args: unitArgs{unit, job.Args.Fire}})
		}
		_, err := river.ClientFromContext[pgx.Tx](ctx).InsertManyFast(ctx, units)
		return err
	}))
	schedule, err := shardjob.ParseCron(l.Cron(), "")
	if err != nil {
		return err
	}
	var periodic []*river.PeriodicJob
	for unit := 0; unit < l.Units; unit++ {
		if l.Items > 1 && unit%fanOutWidth != 0 {
			continue
		}
		periodic = append(periodic, river.NewPeriodicJob(schedule, func() (river.JobArgs, *river.InsertOpts) {
			// River may insert a periodic job a little before its time.
			args := unitArgs{unit, l.GetLastFire(time.Now().Add(100 * time.Millisecond)).Unix()}
			if l.Items > 1 {
				return fanOutArgs{args}, nil
			}
			return args, nil
		}, nil))
	}
	config.PeriodicJobs = periodic
	if l.LogStarts { // River detects a crash only by a run's age; this approximates a lease of 10 s
		config.JobTimeout, config.RescueStuckJobsAfter = 9*time.Second, 10*time.Second
	}
	_, err = queue.StartRiverClient(ctx, pool, config)
	return err
}
