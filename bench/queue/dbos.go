package queue

import (
	"context"
	"log"
	"log/slog"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
)

// startDBOS enqueues a delayed workflow for each timer.
func startDBOS(ctx context.Context, config Config) (Queue, error) {
	pool, err := config.openPool(ctx)
	if err != nil {
		return Queue{}, err
	}
	app, err := dbos.NewContext(ctx, dbos.Config{AppName: "bench", ApplicationVersion: "1", SystemDBPool: pool, Logger: NewLogger(slog.LevelError)})
	if err != nil {
		return Queue{}, err
	}
	dbos.RegisterWorkflow(app, func(_ dbos.Context, t Timer) (bool, error) {
		config.Handler(t)
		return true, nil
	}, dbos.WithWorkflowName("timer"))
	if err := dbos.Launch(app); err != nil {
		return Queue{}, err
	}
	_, err = dbos.RegisterQueue(app, "orders", dbos.WithQueueBasePollingInterval(20*time.Millisecond))
	return Queue{
		Set: func(_ context.Context, t Timer) error {
			_, err := dbos.Enqueue[bool](app, "orders", "timer", t, dbos.WithEnqueueWorkflowID(t.formatID()), dbos.WithEnqueueDelay(max(0, time.Until(t.At))))
			return err
		},
		Close: func() {
			if err := dbos.Shutdown(app, 10*time.Second); err != nil {
				log.Print(err)
			}
		},
	}, err
}
