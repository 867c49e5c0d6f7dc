package shardjob

import (
	"errors"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/engine"
)

// Cancellation causes of a handler's context. Test for them with errors.Is(context.Cause(ctx), …).
var (
	// ErrLeaseLost means that the instance cannot prove its lease, and another may soon run the item. Return
	// immediately. The handler's error is then not recorded and uses no retry.
	ErrLeaseLost = failover.ErrLeaseLost
	// ErrDrained means that the instance is stopping and [Config.DrainTimeout] has passed. An error
	// that the handler then returns hands the run to the next holder. A continuous handler gets it as soon as the
	// drain begins.
	ErrDrained = engine.ErrDrained
	// ErrStopped means that an operator stopped the run or deleted its job. It is not retried.
	ErrStopped = engine.ErrStopped
	// ErrTimeout means that the attempt has exceeded [Job.Timeout]. A handler's error that wraps it also counts as a
	// timeout.
	ErrTimeout = engine.ErrTimeout
	// ErrSuperseded means that the item's next fire is due under [OverlapCancel]. The run ends as stopped, unless
	// the handler returns nil.
	ErrSuperseded = engine.ErrSuperseded
)

// Further cancellation causes of the handler of a [Job.Continuous] job. Its run then ends as stopped, whatever the
// handler returns, and it can still save a checkpoint under [context.WithoutCancel].
var (
	// ErrMoved means that the item is no longer assigned to this instance.
	ErrMoved = engine.ErrMoved
	// ErrPaused means that an operator paused the job or disabled the item.
	ErrPaused = engine.ErrPaused
	// ErrCountChanged means that the job's shard count is changing.
	ErrCountChanged = engine.ErrCountChanged
	// ErrJobChanged means that the job was replaced or unregistered, or has a new parameter or mode.
	ErrJobChanged = engine.ErrJobChanged
)

// ErrYield is what a handler returns to be called again for the same run, here or on the item's
// next holder, without using a retry. See [Shard.Yield].
var ErrYield = engine.ErrYield

// ErrShutdown is what [Scheduler.Run] returns, after its drain, if an operator shut it down.
var ErrShutdown = engine.ErrShutdown

// ErrAlreadyRegistered is wrapped by the error of [Scheduler.Register] if the scheduler has a job with that name.
var ErrAlreadyRegistered = engine.ErrAlreadyRegistered

// NoRetry marks err as permanent, so the run fails without a retry. It returns nil for nil.
func NoRetry(err error) error {
	if err == nil {
		return nil
	}
	return &engine.ClassifiedError{Err: err, Permanent: true}
}

// RetryAfter sets the delay before the next attempt, overriding the job's. It uses one of [Retry.Max], like any
// error. It returns nil for nil.
func RetryAfter(err error, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return &engine.ClassifiedError{Err: err, RetryAfter: max(delay, time.Millisecond)}
}

// Skip returns the error with which a handler ends its run as skipped, for the given reason.
func Skip(reason string) error { return &engine.ClassifiedError{Err: errors.New(reason), Skip: true} }

// IsSkip reports whether a handler's error ends its run as skipped, as one from [Skip] does. [Middleware] can use it
// to distinguish a skip from a failure.
func IsSkip(err error) bool {
	classified, isClassified := errors.AsType[*engine.ClassifiedError](err)
	return isClassified && classified.Skip
}
