// Package failover ensures that each item runs on exactly one instance. It has the lease guard, rejoining, clock
// skew detection, and takeover from a dead holder.
//
// Services do not import this package, and its API can change with any release.
package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/starvation"
	"github.com/shardjob/shardjob/registry"
)

// ErrLeaseLost is the cancellation cause of a guard's context.
var ErrLeaseLost = errors.New("the instance cannot prove its lease")

// Guard renews a lease, and cancels its context before etcd can expire the lease.
//
// etcd counts the TTL from when a renewal arrived, which is after it was sent. So the send time plus the TTL is a
// safe deadline, and a margin before it gives handlers time to return.
type Guard struct {
	session     *registry.Session
	now         func() time.Time
	ctx         context.Context
	cancel      context.CancelCauseFunc
	expiry      *time.Timer
	lastRenewal atomic.Pointer[renewalTimestamp]
	lastErr     atomic.Pointer[error]
	goroutines  sync.WaitGroup

	restored atomic.Bool // a snapshot restore of etcd was detected, possibly after the guard was cancelled
}

// renewalTimestamp is when a renewal was sent, by both clocks. The monotonic one can stop while a machine is
// suspended.
type renewalTimestamp struct {
	monotonic time.Time
	wall      int64
}

func newRenewalTimestamp(now func() time.Time) *renewalTimestamp {
	return &renewalTimestamp{time.Now(), now().UnixNano()}
}

// grantLease gets a lease and its guard, which the caller must start with runRenewals. ctx bounds only the call.
func grantLease(ctx context.Context, reg *registry.Registry, id string, ttl time.Duration, now func() time.Time) (*registry.Session, *Guard, error) {
	sent := newRenewalTimestamp(now)
	session, err := reg.Grant(ctx, id, ttl)
	if err != nil {
		return nil, nil, err
	}
	g := &Guard{session: session, now: now}
	g.ctx, g.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	g.lastRenewal.Store(sent)
	g.expiry = time.AfterFunc(g.Margin(), g.expire)
	return session, g, nil
}

// Context is cancelled, with a cause that wraps ErrLeaseLost, when the lease may have expired. It never recovers.
func (g *Guard) Context() context.Context { return g.ctx }

// Margin returns how long the guard stays valid without another renewal.
func (g *Guard) Margin() time.Duration {
	p := g.lastRenewal.Load()
	age := max(time.Since(p.monotonic), time.Duration(g.now().UnixNano()-p.wall))
	return g.session.TTL - min(g.session.TTL/5, 2*time.Second) - age
}

// Valid reports whether a handler may start. It reads the clocks itself, since a process that was
// frozen may not have run its timers yet.
func (g *Guard) Valid() bool {
	if g.Margin() <= 0 {
		g.expire()
	}
	return g.ctx.Err() == nil
}

func (g *Guard) expire() {
	reason := errors.New("no renewal succeeded before the deadline")
	if starvation.IsDetected() {
		reason = fmt.Errorf("the renewal was late because %w", starvation.ErrStarved)
	} else if last := g.lastErr.Load(); last != nil {
		reason = fmt.Errorf("%w: %w", reason, *last)
	}
	g.Invalidate(reason)
}

// Invalidate cancels the guard for an external reason, such as a deleted live key.
func (g *Guard) Invalidate(reason error) {
	if errors.Is(reason, etcdkv.ErrRestored) {
		g.restored.Store(true)
	}
	// reason is not wrapped: a handler must not mistake the cause for its own deadline.
	g.cancel(fmt.Errorf("%w: %s", ErrLeaseLost, reason.Error()))
}

// runRenewals renews the lease until the guard is cancelled. It reports each failure, and nil for each success.
func (g *Guard) runRenewals(report func(error)) {
	defer g.goroutines.Wait()
	defer g.expiry.Stop()
	kv := g.session.Registry().KV
	if kv.PollScale == 1 { // otherwise the clock is fake, and shows no scheduling delay
		g.goroutines.Go(func() { starvation.Monitor(g.ctx) })
	}
	interval := min(kv.ScaleInterval(min(g.session.TTL/5, 5*time.Second)), g.session.TTL/2)
	var renewer *leaseRenewer
	for backoff.Sleep(g.ctx, interval-time.Since(g.lastRenewal.Load().monotonic)) {
		renewer = g.renewWithHedging(renewer, report)
	}
}

// renewalResult is the result of one renewal request.
type renewalResult struct {
	renewer *leaseRenewer
	sent    *renewalTimestamp
	err     error
}

// renewWithHedging retries until a renewal succeeds or the guard is cancelled, and returns the renewer that
// succeeded. A slow request continues in parallel with the next, which uses a new stream to another member, so
// neither an unresponsive member nor a slow etcd loses the lease.
func (g *Guard) renewWithHedging(last *leaseRenewer, report func(error)) *leaseRenewer {
	hedgeDelay := min(max(g.session.TTL/10, 250*time.Millisecond), time.Second)
	results, done := make(chan renewalResult), make(chan struct{})
	defer close(done)
	sendRenewal := func(renewer *leaseRenewer) {
		g.goroutines.Go(func() {
			sent := newRenewalTimestamp(g.now)
			err := renewer.renew(g.ctx, min(g.session.TTL/2, 10*time.Second))
			select {
			case results <- renewalResult{renewer, sent, err}:
			case <-done:
				renewer.close()
			}
		})
	}
	sendRenewal(cmp.Or(last, newLeaseRenewer(g.session)))
	next := time.NewTimer(hedgeDelay)
	defer next.Stop()
	for retryBackoff := (backoff.Backoff{}); ; {
		select {
		case <-g.ctx.Done():
			return nil
		case <-next.C:
			sendRenewal(newLeaseRenewer(g.session))
			next.Reset(hedgeDelay)
		case r := <-results:
			switch {
			case !g.Valid():
				return nil
			case r.err == nil:
				g.lastRenewal.Store(r.sent)
				g.expiry.Reset(g.Margin())
				g.lastErr.Store(nil)
				report(nil)
				return r.renewer
			case errors.Is(r.err, registry.ErrLeaseGone):
				g.Invalidate(r.err)
			case r.renewer != last || errors.Is(r.err, context.DeadlineExceeded): // an old stream's token may just have expired
				g.lastErr.Store(&r.err)
				report(r.err)
			}
			if !errors.Is(r.err, context.DeadlineExceeded) {
				next.Reset(min(retryBackoff.Next(), hedgeDelay))
			}
		}
	}
}
