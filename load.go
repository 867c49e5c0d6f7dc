package shardjob

import (
	"context"
	"errors"
	"time"

	"github.com/shardjob/shardjob/sharding"
)

// ReportLoad reports the item's current load to the strategy [sharding.Load], in place of the time that the handler
// takes. Report it in every run, or in a continuous handler whenever it changes, and use one unit for all jobs with that
// strategy. It does no I/O, and nothing under another strategy. A negative load or NaN is ignored.
func (s *Shard) ReportLoad(load float64) {
	if s.attempt != nil && load >= 0 {
		s.attempt.RecordLoad(min(load, sharding.MaxLoad), true)
	}
}

// withLoadMeasurement records the duration of each call of handler that is not cancelled.
func withLoadMeasurement(handler Handler) Handler {
	return func(ctx context.Context, s *Shard) error {
		start := time.Now()
		err := handler(ctx, s)
		if !errors.Is(ctx.Err(), context.Canceled) {
			// Below a millisecond, a duration is mostly the noise of the Go scheduler.
			s.attempt.RecordLoad(max(time.Since(start), time.Millisecond).Seconds(), false)
		}
		return err
	}
}
