package timer

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/internal/wake"
)

// queueRunner is what the items of one queue share on one instance.
type queueRunner struct {
	host    *engine.Host
	store   *timerstore.Store
	metrics *queueMetrics
	log     *slog.Logger
	handler shardjob.Handler // wrapped in its middleware
	slots   chan struct{}    // a semaphore of Config.Concurrency
	// isolation is a semaphore of the attempts that are suspected of crashing their holders.
	isolation chan struct{}

	crashLimit int
	timeout    time.Duration
	retry      record.Retry
	misfire    misfirePolicy
	maxFailed  int
}

// holderCount makes each timerstore.Owner unique.
var holderCount atomic.Int64

// getPartitions returns the range of partitions that an item holds, which excludes end.
func getPartitions(item, count int) (first, end int) {
	return item * timerstore.PartitionCount / count, (item + 1) * timerstore.PartitionCount / count
}

// runItem is the handler of the queue's continuous job. It returns once each of the item's timer handlers has returned
// or is recorded in its timer, so that the next holder neither overlaps a slow one nor waits for it.
func (q *queueRunner) runItem(ctx context.Context, shard *shardjob.Shard) error {
	first, end := getPartitions(shard.Item, shard.Count)
	env := q.host.Env()
	guard, releaseSession := q.host.RetainSession()
	select {
	case <-shard.LeaseLost(): // env and guard may be those of a later lease
		end = first
	default:
	}
	if first == end {
		releaseSession()
		<-ctx.Done()
		return nil
	}
	servers := env.Cache.Servers()
	h := &holder{
		queueRunner: q, token: shard.Token, parameter: shard.Parameter, guard: guard, session: env.Session, cache: env.Cache,
		firstPartition: first, endPartition: end, clock: failover.NewClock(q.host.Now), misdated: map[string]struct{}{},
		owner:   timerstore.Owner{Instance: shard.Instance, Lease: env.Session.Lease, Serial: holderCount.Add(1), ServersRev: servers.Rev},
		entries: map[string]*entry{}, runs: map[*run]struct{}{}, failureTimes: map[string]record.Time{}, runningElsewhere: map[*entry]struct{}{},
		updates: make(chan etcdkv.Update, 16), watchErrors: make(chan error, 1), restartWatch: wake.New(),
		commitResults: make(chan commitResult, 1), fetchResults: make(chan fetchResult, 1), returnSignal: wake.New(),
	}
	if self := servers.Instance(shard.Instance); self != nil {
		h.owner.Started = self.Started
	}
	log := q.log.With("item", shard.Item)
	h.readErrors = errorlog.Reporter{Log: log, Message: "cannot read the queue's timers"}
	h.writeErrors = errorlog.Reporter{Log: log, Message: "cannot store the claims and results of timers"}
	released := make(chan struct{})
	h.releaseItem = sync.OnceFunc(func() { close(released) })
	go func() {
		defer h.releaseItem()
		defer releaseSession()
		h.serve(ctx)
	}()
	<-released
	<-ctx.Done() // an earlier return would be recorded as a failure
	return nil
}

// serve runs the event loop under contexts that outlive ctx, so that a handover interrupts no run and loses no result.
func (h *holder) serve(ctx context.Context) {
	var cancelIO context.CancelFunc
	var cancelHandlers context.CancelCauseFunc
	h.ioCtx, cancelIO = context.WithCancel(context.WithoutCancel(ctx))
	h.handlerCtx, cancelHandlers = context.WithCancelCause(context.WithoutCancel(ctx))
	h.servingCtx, h.stopServing = context.WithCancel(h.ioCtx)
	_, requestsRev := h.cache.Job(h.store.Queue)
	mustStop := func() bool { return h.isJobDeleted() || h.hasStopRequest(requestsRev) }
	var supervisors sync.WaitGroup
	supervisors.Go(func() { // the loop can be blocked in a read
		for itemDone, drainExpired := ctx.Done(), h.host.DrainExpired(); ; {
			select {
			case <-h.ioCtx.Done():
				return
			case <-h.guard.Context().Done():
				cancelHandlers(shardjob.ErrLeaseLost)
				cancelIO()
			case <-drainExpired:
				drainExpired = nil
				cancelHandlers(shardjob.ErrDrained)
			case <-itemDone:
				itemDone = nil
				supervisors.Go(func() {
					if errors.Is(context.Cause(ctx), shardjob.ErrStopped) || h.cache.Wait(h.ioCtx, mustStop) == nil {
						cancelHandlers(shardjob.ErrStopped)
					}
				})
			}
		}
	})
	h.runLoop(ctx)
	// Handlers are still running only if the holder is fenced.
	if !h.guard.Valid() || !h.isJobDeleted() {
		cancelHandlers(shardjob.ErrLeaseLost)
	}
	cancelHandlers(shardjob.ErrStopped)
	cancelIO()
	supervisors.Wait()
	h.goroutines.Wait()
	for r := range h.runs {
		h.releaseRecoverySlot(r)
		r.endIsolation()
	}
	h.publishGauges(gaugeValues{})
}

func (h *holder) isJobDeleted() bool {
	job, _ := h.cache.Job(h.store.Queue)
	return job.Deleted() || job.Active == nil
}

// hasStopRequest reports whether a stop that is newer than afterRev covers one of the holder's partitions. The engine
// does not deliver a stop to the runs that have outlived their item.
func (h *holder) hasStopRequest(afterRev int64) bool {
	job, _ := h.cache.Job(h.store.Queue)
	return slices.ContainsFunc(job.Requests, func(request *record.Request) bool {
		if request.Kind != record.KindStop || request.Rev <= afterRev || request.Of != "" || request.Fire != 0 {
			return false
		}
		return len(request.Items) == 0 || slices.ContainsFunc(request.Items, func(item int) bool {
			first, end := getPartitions(item, max(request.Count, 1))
			return max(first, h.firstPartition) < min(end, h.endPartition)
		})
	})
}
