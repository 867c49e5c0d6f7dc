// Package hooks implements the steps around a handler that coordinate through etcd: Job.BeforeFire, Job.AfterFire,
// Job.MaxConcurrent, Job.Pool and Job.PauseAfterFailures.
package hooks

import (
	"context"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/internal/engine"
)

// slotReleaseDelay is how long a run waits before it releases its slot and stores its wait reason, which takes two
// writes.
const slotReleaseDelay = 50 * time.Millisecond

// callHook calls hook like a handler: under timeout, and with a panic converted to an error.
func callHook(ctx context.Context, name string, timeout time.Duration, hook func(context.Context) error) error {
	err := engine.CallWithTimeout(ctx, timeout, func(ctx context.Context) error {
		return engine.CallWithRecovery(func() error { return hook(ctx) })
	})
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// waitWithCallback waits for done, and calls onDelay if that takes longer than delay.
func waitWithCallback(ctx context.Context, done <-chan struct{}, delay time.Duration, onDelay func()) error {
	timer := time.NewTimer(delay)
	defer timer.Stop()
	for {
		select {
		case <-done:
			return context.Cause(ctx)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-timer.C:
			onDelay()
		}
	}
}
