// Package backoff implements exponential backoff with jitter.
package backoff

import (
	"context"
	"iter"
	"math/rand/v2"
	"time"
)

const (
	minDelay = 20 * time.Millisecond
	maxDelay = time.Second
)

// Backoff is a delay that doubles from minDelay to maxDelay. The zero value is ready to use.
type Backoff struct{ delay time.Duration }

// Next returns the next delay, with jitter so that instances do not retry simultaneously.
func (b *Backoff) Next() time.Duration {
	b.delay = min(max(2*b.delay, minDelay), maxDelay)
	return b.delay/2 + rand.N(b.delay/2)
}

// Wait sleeps for the next delay, and returns false if ctx is done.
func (b *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Reset restores the minimum delay.
func (b *Backoff) Reset() { b.delay = 0 }

// Sleep waits for d, and returns false if ctx is done.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return ctx.Err() == nil
	}
}

// Retry is the policy of a retried operation. The zero value retries every error and reports none.
type Retry struct {
	// IsPermanent reports whether an error ends the retries.
	IsPermanent func(error) bool
	// Report receives each error that is retried, and nil on success.
	Report func(error)
}

// Do calls operation until it succeeds or fails permanently, and returns that result. If ctx is done first, it
// returns the cause. The first call is made even if ctx is already done.
func (r Retry) Do(ctx context.Context, operation func() error) error {
	for delay := (Backoff{}); ; {
		err := operation()
		if err != nil && r.IsPermanent != nil && r.IsPermanent(err) {
			return err
		}
		if r.Report != nil && (err == nil || ctx.Err() == nil) {
			r.Report(err)
		}
		if err == nil {
			return nil
		}
		if !delay.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
}

// Attempts is for loops that do not end with the first success. It yields until ctx is done, with a backoff delay
// between iterations. The loop's body can reset that delay.
func Attempts(ctx context.Context) iter.Seq[*Backoff] {
	return func(yield func(*Backoff) bool) {
		var delay Backoff
		for ctx.Err() == nil && yield(&delay) {
			delay.Wait(ctx)
		}
	}
}
