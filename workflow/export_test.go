package workflow

import (
	"context"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// NewRunCreator returns a function that stores an empty run of job, as the driver with token would.
func NewRunCreator(ctx context.Context, sched *shardjob.Scheduler, job string, token int64) (func() error, error) {
	e, err := attachExecutor(sched)
	if err != nil {
		return nil, err
	}
	cached, _ := e.host.Env().Cache.Job(job)
	writer, err := e.newRunWriter(ctx, cached, token)
	return func() error { return writer.createRun(ctx, &workflowstore.Run{}) }, err
}
