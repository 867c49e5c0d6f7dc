package queue

import (
	"context"
	"log"
	"log/slog"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// connectionCount is shared by all processes. On two cores, 12 are as fast, and 90 are a third slower.
const connectionCount = 30

func (c Config) openPool(ctx context.Context) (*pgxpool.Pool, error) {
	return pgxpool.New(ctx, c.Endpoints[0]+"&pool_max_conns="+strconv.Itoa(connectionCount/c.Processes))
}

// NewRiverConfig returns River's settings for the highest throughput.
func NewRiverConfig() *river.Config {
	return &river.Config{
		Queues:  map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: river.QueueNumWorkersMax}},
		Workers: river.NewWorkers(), Logger: NewLogger(slog.LevelError),
		FetchCooldown: 5 * time.Millisecond, FetchPollInterval: 20 * time.Millisecond, CompletedJobRetentionPeriod: 10 * time.Second,
	}
}

// StartRiverClient creates River's tables, and starts a client on them.
func StartRiverClient(ctx context.Context, pool *pgxpool.Pool, config *river.Config) (*river.Client[pgx.Tx], error) {
	migrator, err := rivermigrate.New(riverpgxv5.New(pool), &rivermigrate.Config{Logger: config.Logger})
	if err != nil {
		return nil, err
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { // the lock serializes the processes
		if _, err := tx.Exec(ctx, "SELECT pg_advisory_xact_lock(1)"); err != nil {
			return err
		}
		_, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
		return err
	})
	if err != nil {
		return nil, err
	}
	client, err := river.NewClient(riverpgxv5.New(pool), config)
	if err != nil {
		return nil, err
	}
	return client, client.Start(ctx)
}

// Kind implements [river.JobArgs].
func (Timer) Kind() string { return "timer" }

// startRiver inserts jobs without unique options, so it does not pay for an id that the caller chooses.
func startRiver(ctx context.Context, config Config) (Queue, error) {
	pool, err := config.openPool(ctx)
	if err != nil {
		return Queue{}, err
	}
	riverConfig := NewRiverConfig()
	river.AddWorker(riverConfig.Workers, river.WorkFunc(func(_ context.Context, job *river.Job[Timer]) error {
		config.Handler(job.Args)
		return nil
	}))
	client, err := StartRiverClient(ctx, pool, riverConfig)
	return Queue{
		Set: func(ctx context.Context, t Timer) error {
			_, err := client.Insert(ctx, t, &river.InsertOpts{ScheduledAt: t.At})
			return err
		},
		SetBatch: func(ctx context.Context, timers []Timer) error {
			_, err := client.InsertManyFast(ctx, convertAll(timers, func(t Timer) river.InsertManyParams {
				return river.InsertManyParams{Args: t, InsertOpts: &river.InsertOpts{ScheduledAt: t.At}}
			}))
			return err
		},
		Close: func() {
			defer pool.Close()
			if err := client.Stop(ctx); err != nil {
				log.Print(err)
			}
		},
	}, err
}
