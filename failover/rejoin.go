package failover

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// initialGrantTimeout is short, so that an unreachable etcd is reported immediately.
	initialGrantTimeout = 500 * time.Millisecond
	// leaveTimeout is how long a stopping instance tries to revoke its lease before it lets it expire.
	leaveTimeout = 2 * time.Second
	// recordEndTimeout is the part of leaveTimeout in which it tries to record why it stops.
	recordEndTimeout = time.Second
)

// Member runs an instance, or a standalone follower, on successive leases.
type Member struct {
	Registry *registry.Registry
	ID       string
	TTL      time.Duration
	Now      func() time.Time
	// Record returns the live record to join with. If it is nil, the member only holds a lease, and failed renewals
	// are not reported.
	Record func() *record.Instance
	// Report receives each failure to grant, renew or revoke a lease, and nil for each success.
	Report func(error)
	// Serve runs the instance on one lease. It returns when it has released its items, which it must do when the
	// guard is cancelled.
	Serve func(*registry.Session, *Guard) (allHandlersReturned bool)
	// GetStopCause, if set, returns why the context of Run has ended. The end of each session is then recorded.
	GetStopCause func() record.EndCause
	// RejoinDelay, if set, returns how long to wait after a session before the next.
	RejoinDelay func() time.Duration

	revision int64 // etcd's highest revision during the last session
}

// Run joins, and rejoins after every fault, until ctx ends and Serve has returned.
func (m *Member) Run(ctx context.Context) {
	timeout := initialGrantTimeout
	for delay := range backoff.Attempts(ctx) {
		grantStarted := time.Now()
		callCtx, cancel := context.WithTimeout(ctx, timeout)
		session, guard, err := grantLease(callCtx, m.Registry, m.ID, m.TTL, m.Now)
		cancel()
		if err == nil {
			m.runSession(ctx, session, guard)
			if time.Since(grantStarted) > session.TTL {
				delay.Reset()
				timeout = initialGrantTimeout
			}
			if m.RejoinDelay != nil {
				backoff.Sleep(ctx, m.RejoinDelay())
			}
		} else if ctx.Err() == nil {
			m.Report(err)
		}
		timeout = min(2*timeout, time.Minute)
	}
}

func (m *Member) runSession(ctx context.Context, session *registry.Session, guard *Guard) {
	var renewing sync.WaitGroup
	joined := m.join(ctx, session, guard, &renewing)
	allHandlersReturned := !joined || m.Serve(session, guard)
	leaseErr := context.Cause(guard.Context())
	guard.Invalidate(errors.New("the session has ended"))
	renewing.Wait()
	session.Wait()
	if joined {
		m.revision = session.Revision()
	}
	if guard.restored.Load() {
		m.Report(etcdkv.ErrRestored)
		m.revision = 0
	}
	leaveCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { backoff.Sleep(leaveCtx, leaveTimeout); cancel() })()
	isRecorded := joined && m.GetStopCause != nil
	if isRecorded && leaseErr == nil { // before the revocation, so that no reader takes the stop for a crash
		m.recordEnd(leaveCtx, session, m.GetStopCause(), "")
	}
	if allHandlersReturned { // otherwise a handler is still running, and the lease must expire
		m.revoke(leaveCtx, session)
	}
	if isRecorded && leaseErr != nil { // after it, since a takeover may be waiting for it
		m.recordEnd(leaveCtx, session, record.EndLeaseLost, leaseErr.Error())
	}
}

func (m *Member) recordEnd(ctx context.Context, session *registry.Session, cause record.EndCause, message string) {
	ctx, cancel := context.WithTimeout(ctx, recordEndTimeout)
	defer cancel()
	_ = session.RecordEnd(ctx, record.At(m.Now()), cause, message) // without it, the departure is shown as an expired lease
}

func (m *Member) join(ctx context.Context, session *registry.Session, guard *Guard, renewing *sync.WaitGroup) bool {
	var joined atomic.Bool
	renewing.Go(func() {
		guard.runRenewals(func(err error) {
			if joined.Load() { // until then, the join error is more informative
				m.Report(err)
			}
		})
	})
	if m.Record == nil {
		m.Report(nil)
		return true
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(guard.Context(), cancel)()
	for range backoff.Attempts(ctx) {
		err := session.Join(ctx, m.Record())
		if ctx.Err() != nil {
			break
		}
		if err == nil && session.Revision() < m.revision {
			m.Report(etcdkv.ErrRestored)
		}
		if m.Report(err); err == nil {
			joined.Store(true)
			return true
		}
		if errors.Is(err, registry.ErrLeaseGone) {
			break
		}
	}
	return false
}

// revoke retries until the lease is revoked. That matters after an outage, when etcd resets every TTL.
func (m *Member) revoke(ctx context.Context, session *registry.Session) {
	timeout := time.Second
	for range backoff.Attempts(ctx) {
		callCtx, done := context.WithTimeout(ctx, timeout)
		err := session.Revoke(callCtx)
		if done(); err == nil || ctx.Err() != nil {
			return
		}
		m.Report(err)
		timeout = min(2*timeout, time.Minute)
	}
}
