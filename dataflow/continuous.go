package dataflow

import (
	"context"
	"errors"
	"time"

	"github.com/shardjob/shardjob"
)

const (
	defaultPollInterval = time.Second
	// gracePeriod is how long the batches in flight may delay the end of a cancelled continuous run.
	gracePeriod = 5 * time.Second
)

// withGracePeriod returns a context that ends gracePeriod after ctx, or at once for a stop or a lost lease. A
// continuous run is cancelled at the start of each handover, and its successor would repeat the batches in flight.
func withGracePeriod(ctx context.Context, s *shardjob.Shard) (context.Context, context.CancelFunc) {
	graceCtx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	go func() {
		select {
		case <-ctx.Done():
		case <-graceCtx.Done():
			return
		}
		cause := context.Cause(ctx)
		if !errors.Is(cause, shardjob.ErrStopped) {
			select {
			case <-s.LeaseLost():
				cause = shardjob.ErrLeaseLost
			case <-time.After(gracePeriod):
			case <-graceCtx.Done():
			}
		}
		cancel(cause)
	}()
	return graceCtx, func() { cancel(nil) }
}
