package cluster

import (
	"context"

	"github.com/shardjob/shardjob"
)

// EverySecond is a cron expression.
const EverySecond = "* * * * * *"

// Succeed is a handler that does nothing.
func Succeed(context.Context, *shardjob.Shard) error { return nil }

// NewManualJob returns a job without a schedule, whose calls of handler are recorded. A nil handler succeeds.
func (c *Cluster) NewManualJob(name string, shards int, handler shardjob.Handler) shardjob.Job {
	return shardjob.Job{Name: name, Shards: shards, Handler: c.Recorder.WrapHandler(handler)}
}

// NewJob is NewManualJob for a job that fires every second. It uses MisfireRunAll, so that a slow machine skips no fire.
func (c *Cluster) NewJob(name string, shards int, handler shardjob.Handler) shardjob.Job {
	job := c.NewManualJob(name, shards, handler)
	job.Cron, job.Misfire = EverySecond, shardjob.MisfireRunAll
	return job
}

// Gate blocks handlers until Open is called or the test ends.
type Gate struct {
	Open   func()
	Opened <-chan struct{}
}

// NewGate returns a closed gate.
func (c *Cluster) NewGate() Gate {
	ctx, cancel := context.WithCancel(c.T.Context())
	return Gate{Open: cancel, Opened: ctx.Done()}
}

// Wait is a handler that returns nil once the gate is open, or the cause of ctx if that ends first.
func (g Gate) Wait(ctx context.Context, _ *shardjob.Shard) error {
	select {
	case <-g.Opened:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
