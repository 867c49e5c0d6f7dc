// Package engine implements one scheduler instance. On each lease it runs a watch cache, a heartbeat, a config
// reconciler, an election candidate and a holder, which drives the item state machines and calls handlers.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/controller/requests"
	"github.com/shardjob/shardjob/internal/engine/metrics"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/logqueue"
	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/pressure"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

// Cancellation causes of a handler's context, in addition to failover.ErrLeaseLost.
var (
	ErrStopped      = errors.New("the run was stopped")
	ErrDrained      = errors.New("the instance is stopping and cannot wait for the run")
	ErrYield        = errors.New("the run yielded and will be continued")
	ErrSuperseded   = errors.New("the item's next fire is due")
	ErrMoved        = errors.New("the item is no longer assigned to this instance")
	ErrPaused       = errors.New("the job is paused or the item is disabled")
	ErrCountChanged = errors.New("the job's shard count is changing")
	ErrJobChanged   = errors.New("the job's registration, parameter or mode has changed")
)

// ErrShutdown is what Run returns when an operator shut the instance down.
var ErrShutdown = errors.New("an operator shut the instance down")

// Config is a validated shardjob.Config with its defaults applied.
type Config struct {
	Registry      *registry.Registry
	ID            string
	Record        record.Instance // the immutable fields of the live record
	LeaseTTL      time.Duration
	DrainTimeout  time.Duration
	MaxConcurrent int
	MaxQueue      int
	Strategies    map[string]sharding.Strategy
	Log           *slog.Logger

	// WaitForAtMostOnce exempts at-most-once runs from DrainTimeout, but not from Hurry.
	WaitForAtMostOnce bool
}

// Instance is one scheduler.
type Instance struct {
	Config
	Jobs       *Jobs
	Host       *Host
	Loads      *LoadTable
	Owners     OwnerTable
	health     *healthTracker
	inbox      *inbox
	runners    *runners
	liveRecord *instanceRegistration
	metrics    *metrics.Set // nil without a registerer

	started atomic.Bool
	stopped atomic.Bool
	now     func() time.Time
	leading leaderFlag
	hurried atomic.Bool

	loopCount  atomic.Int64 // iterations of the holder's event loop
	stallCount int          // consecutive stalled sessions; Run's goroutine owns it

	// The holder of the current session owns these.
	clock            *failover.Clock
	orphanedAttempts map[*Attempt]struct{} // cancelled handlers that outlived the release of their item
}

// New returns an instance that is not running.
func New(config Config) *Instance {
	config.Log = logqueue.Wrap(config.Log)
	inbox := &inbox{signal: wake.New()}
	in := &Instance{
		Config:           config,
		Jobs:             &Jobs{signal: wake.New(), byName: map[string]*Job{}, changed: map[string]struct{}{}},
		health:           &healthTracker{log: config.Log, current: map[string]componentError{}},
		Loads:            newLoadTable(),
		inbox:            inbox,
		runners:          &runners{inbox: inbox, measure: pressure.Measure, wake: wake.New()},
		liveRecord:       newInstanceRegistration(config.Record),
		now:              time.Now,
		orphanedAttempts: map[*Attempt]struct{}{},
	}
	in.Host = &Host{Config: &in.Config, Now: func() time.Time { return in.now() }, jobs: in.Jobs, controllerAdded: wake.New()}
	in.Host.drainCtx, in.Host.expireDrain = context.WithCancel(context.Background())
	return in
}

type clockKey struct{}

// WithClock makes an instance that runs under the returned context read its wall clock from now.
// Tests use it for skew and jumps.
func WithClock(ctx context.Context, now func() time.Time) context.Context {
	return context.WithValue(ctx, clockKey{}, now)
}

// Run serves until ctx ends or an operator shuts the instance down, then drains.
func (in *Instance) Run(ctx context.Context) error {
	if in.started.Swap(true) {
		return errors.New("Run was already called; create a new Scheduler")
	}
	defer logqueue.Flush(in.Log)
	defer in.metrics.Unregister()
	if now, ok := ctx.Value(clockKey{}).(func() time.Time); ok {
		in.now = now
	}
	if measure, ok := ctx.Value(meterKey{}).(func(int) admission.Sample); ok {
		in.runners.measure = measure
	}
	in.clock = failover.NewClock(in.now)
	in.liveRecord.update(func(r *record.Instance) { r.Started = record.At(in.now()) })

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var shutdown error
	member := failover.Member{
		Registry: in.Registry, ID: in.ID, TTL: in.LeaseTTL, Now: in.now,
		Record:      func() *record.Instance { return in.liveRecord.getRecordAt(in.now()) },
		Report:      in.health.newReporter("lease"),
		RejoinDelay: in.getRejoinDelay,
		GetStopCause: func() record.EndCause {
			if shutdown != nil {
				return record.EndShutdown
			}
			return record.EndStopped
		},
		Serve: func(session *registry.Session, guard *failover.Guard) bool {
			return in.runSession(ctx, session, guard, func() { shutdown = ErrShutdown; stop() })
		},
	}
	member.Run(ctx)
	in.stopped.Store(true)
	return shutdown
}

// runSession runs all components of the instance on one lease.
func (in *Instance) runSession(ctx context.Context, session *registry.Session, guard *failover.Guard, shutdown func()) (allHandlersReturned bool) {
	leaseCtx, cancel := context.WithCancel(guard.Context())
	var components sync.WaitGroup
	defer in.health.clearExcept("lease", componentStuckItems)
	defer components.Wait()
	defer cancel()

	cache := in.Registry.NewCache()
	components.Go(func() { cache.Run(leaseCtx, func() { guard.Invalidate(etcdkv.ErrRestored) }) })
	if !in.waitForCache(ctx, leaseCtx, cache) {
		return true
	}
	in.Log.Info("joined the namespace", "lease_ttl", session.TTL)

	env := election.Env{
		Session: session, Term: session.NewSessionFencedTerm(), Cache: cache, Now: in.nowMillis, Log: in.Log,
		NewReporter: in.health.newReporter,
	}
	in.Host.env.Store(&env)
	h := newHolder(in, session, guard, cache, shutdown)
	in.Host.holder.Store(h)
	defer in.Host.holder.Store(nil)
	components.Go(func() { in.runHeartbeat(leaseCtx, session, guard, cache) })
	components.Go(func() { in.runConfigReconciler(leaseCtx, session, cache) })
	components.Go(func() { in.reportConflicts(leaseCtx, cache) })
	components.Go(func() { in.Loads.publish(leaseCtx, env) })
	components.Go(func() { in.runControllers(leaseCtx, env) })
	components.Go(func() { in.Host.runControllers(leaseCtx) })
	components.Go(func() { _ = in.Registry.TrimSessions(leaseCtx, cache.Servers()) }) // after an error, the next join trims them
	stalled := make(chan bool, 1)
	go func() { stalled <- h.detectStall(leaseCtx) }()
	allHandlersReturned = h.run(ctx)
	if in.stallCount++; !<-stalled {
		in.stallCount = 0
	}
	if ctx.Err() != nil {
		requests.CompleteBeforeExit(leaseCtx, env)
	}
	return allHandlersReturned
}

// waitForCache waits for the cache's initial list, and reports its errors to Health.
func (in *Instance) waitForCache(ctx, leaseCtx context.Context, cache *registry.Cache) bool {
	for ctx.Err() == nil && leaseCtx.Err() == nil {
		waitCtx, cancel := context.WithTimeout(leaseCtx, tick)
		err := cache.Wait(waitCtx, func() bool { return true })
		if cancel(); err == nil {
			return true
		}
		_, watchErr := cache.LastContact()
		in.health.set("watch", watchErr)
	}
	return false
}

func (in *Instance) nowMillis() record.Time { return record.At(in.now()) }

// Hurry expires the drain timeout immediately.
func (in *Instance) Hurry() {
	in.hurried.Store(true)
	in.inbox.signal.Send()
}

// ReportError records the current error of a component for Health and the log. Nil clears it.
func (in *Instance) ReportError(component string, err error) { in.health.set(component, err) }

// Health returns the current errors of all components, or nil.
func (in *Instance) Health() error {
	if !in.started.Load() {
		return errors.New("Run has not been called")
	}
	if in.stopped.Load() {
		return errors.New("the instance has stopped")
	}
	return errors.Join(in.health.joinErrors(), in.Host.getConfigError(), logqueue.CheckOutput(in.Log))
}

// Ready returns nil if the instance is a member, is not stopping, etcd is not full, and all its jobs are stored.
func (in *Instance) Ready() error {
	h := in.Host.holder.Load()
	if h == nil {
		return errors.Join(errors.New("the instance is not a member of its namespace"), in.Health())
	}
	if _, err := h.cache.LastContact(); err != nil {
		return err
	}
	if err := in.health.joinErrors(); errors.Is(err, etcdkv.ErrNoSpace) {
		return err
	}
	if in.liveRecord.getRecord().Draining {
		return errors.New("the instance is draining")
	}
	servers := h.cache.Servers()
	self := servers.Instance(in.ID)
	for _, registration := range in.Jobs.list() {
		job, _ := h.cache.Job(registration.Name)
		if self != nil && !job.Deleted() && h.cache.IsHeldByRename(job, registration.RenamedFrom, servers) {
			if err := checkRenameProgress(job); err != nil {
				return err
			}
			continue
		}
		if self == nil || job.Active == nil || job.Deleted() {
			return errors.Join(fmt.Errorf("job %q is not stored yet", registration.Name), errors.Join(job.Unreadable()...), in.Health())
		}
		if in.isExcluded(registration, job, servers) {
			continue // a rolling deploy must proceed, or the incumbents would never stop
		}
		if digest, _ := self.LookupJob(registration.Name); digest != registration.Digest || !self.HasLabels(registration.RequiredLabels) {
			return errors.Join(fmt.Errorf("job %q is not published yet", registration.Name), in.Health())
		}
		if !job.Reconciled || servers.HasOtherMembers(job) || in.shouldStoreSpec(registration, job, servers) {
			return errors.Join(fmt.Errorf("job %q has settings that are not active yet", registration.Name), in.Health())
		}
	}
	return nil
}
