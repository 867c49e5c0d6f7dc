package engine

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/engine/metrics"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/slots"
	"github.com/shardjob/shardjob/registry"
)

// tick is the event loop's maximum sleep, since no timer detects a wall clock jump.
const tick = 250 * time.Millisecond

// noDeadline is the delay of something that needs no wake-up.
const noDeadline = time.Duration(math.MaxInt64)

// holder acquires, runs and releases items on one lease. One goroutine owns it and all its state machines.
type holder struct {
	*Instance
	session  *registry.Session
	guard    *failover.Guard
	cache    *registry.Cache
	shutdown func()

	loopTime         record.Time // the time of this iteration of the event loop
	servers          *registry.Servers
	lifecycle        lifecycleState
	jobs             map[string]*job
	timers           timerHeap
	slots            slots.Queue[*runState]
	heldCount        int // items with a machine or an acquisition in flight
	runningCount     int
	retainCount      atomic.Int64 // see Host.RetainSession
	preparedCount    int
	backlogs         map[*jobQueue]*job    // the jobs that have one
	stuckAttempts    map[*Attempt]struct{} // cancelled continuous handlers that have exceeded stuckTimeout
	inboxPausedUntil time.Time             // see stepDueItems
	backgroundTasks  sync.WaitGroup
	workers          sync.WaitGroup // the writer, the reader and the publisher of Owners

	effects  []item.Effect
	messages []message
	reads    itemReader
	writes   itemWriter
	checks   periodicCheckState

	loadRequests chan chan *metrics.Load
	loopDone     chan struct{} // closed when the event loop has returned
}

func newHolder(in *Instance, session *registry.Session, guard *failover.Guard, cache *registry.Cache, shutdown func()) *holder {
	in.liveRecord.resetDeclarations()
	in.Owners.reset(guard)
	in.metrics.RetainJobs(in.Jobs.has)
	h := &holder{
		Instance: in, session: session, guard: guard, cache: cache, shutdown: shutdown,
		jobs: map[string]*job{}, backlogs: map[*jobQueue]*job{}, stuckAttempts: map[*Attempt]struct{}{},
		reads:        itemReader{responses: make(chan *readBatch, 1), unacquiredItems: map[*assignedItem]struct{}{}, lastReread: time.Now()},
		loadRequests: make(chan chan *metrics.Load), loopDone: make(chan struct{}),
	}
	h.writes = h.newItemWriter()
	h.slots.Limit = in.MaxConcurrent
	return h
}

// run blocks until ctx or the guard is cancelled and all items are released.
func (h *holder) run(ctx context.Context) (allHandlersReturned bool) {
	// The writer outlives the guard, to store the results of runs that finished as the lease was lost.
	ioCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer h.workers.Wait()
	defer close(h.writes.batches)
	defer cancel()
	h.workers.Go(func() { h.runWriter(ioCtx) })
	h.workers.Go(func() { h.Owners.runPublisher(ioCtx, h) })
	sub := h.cache.Subscribe()
	defer sub.Close()

	h.servers = h.cache.Servers()
	h.updateLifecycleState(ctx)
	for _, registration := range h.Jobs.list() {
		h.reconcileJob(registration.Name)
	}
	h.runEventLoop(ctx, ioCtx, sub)
	close(h.loopDone)
	if h.heldCount > 0 {
		h.Log.Warn("the drain timed out waiting for etcd; runs whose results are not stored will be recovered", "items", h.heldCount)
	}
	allHandlersReturned = h.runningCount == 0 && !h.checks.abandoned
	for _, j := range h.jobs {
		h.removeAllItems(j)
		j.registered = false
		h.reconcileBackgroundTask(j)
	}
	h.backgroundTasks.Wait()
	if len(h.orphanedAttempts) == 0 {
		h.runners.all.Wait()
	}
	return allHandlersReturned
}

func (h *holder) runEventLoop(ctx, ioCtx context.Context, sub *registry.Subscription) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	stopping, fenced, inbox := ctx.Done(), h.guard.Context().Done(), h.inbox.signal
	for !h.isFinished() {
		var handleEvent func()
		select {
		case <-timer.C:
		case <-stopping:
			stopping = nil
		case <-fenced:
			fenced = nil
		case <-sub.C:
			handleEvent = func() { h.handleChanges(sub.Take()); h.updateLifecycleState(ctx) }
		case <-h.Jobs.signal:
			handleEvent = func() { h.handleChanges(registry.Changes{Jobs: h.Jobs.takeChanged()}) }
		case <-inbox:
			// Taken before the guard is checked, so that a handler that the guard cancelled is known to be fenced.
			h.messages, handleEvent = h.inbox.take(h.messages), h.receiveMessages
		case response := <-h.writes.responses:
			handleEvent = func() { h.handleWriteResponses(response) }
		case response := <-h.reads.responses:
			handleEvent = func() { h.acquireFreeItems(response) }
		case reply := <-h.loadRequests:
			reply <- h.collectLoadMetrics()
		}
		h.updateLifecycleState(ctx)
		if handleEvent != nil {
			handleEvent()
		}
		h.stepDueItems()
		h.grantSlots()
		h.sendReads(ioCtx)
		sleep := min(h.getMaxSleep(), h.flushWrites(), h.timers.getDelay(h.now()))
		if inbox = h.inbox.signal; time.Until(h.inboxPausedUntil) > 0 {
			inbox, sleep = nil, min(sleep, time.Until(h.inboxPausedUntil))
		}
		timer.Reset(sleep)
	}
}

// stepDueItems steps each item whose timer has expired. After a burst of starts it pauses the inbox, so that
// processing the first results does not delay the last starts.
func (h *holder) stepDueItems() {
	const minBurstSize, pausePerStart, maxPause = 100, 4 * time.Microsecond, 20 * time.Millisecond
	before := h.runningCount
	for it := h.timers.peekDue(h.loopTime); it != nil; it = h.timers.peekDue(h.loopTime) {
		h.step(it)
	}
	if started := h.runningCount - before; started >= minBurstSize {
		h.inboxPausedUntil = time.Now().Add(min(time.Duration(started)*pausePerStart, maxPause))
	}
}

// handleChanges applies changes of the cache or of the registrations.
func (h *holder) handleChanges(changes registry.Changes) {
	if changes.ChangesServers() {
		h.servers = h.cache.Servers()
		h.checkMembership()
	}
	for name := range changes.Jobs {
		h.reconcileJob(name)
	}
	for _, name := range h.Jobs.listRenamedFrom(changes.Jobs) {
		h.reconcileJob(name)
	}
	if changes.Members {
		for name, j := range h.jobs {
			if j.published != (h.getPublishedDigest(name) != "") || j.excluded || j.hasPendingSpec || j.conflicts {
				h.reconcileJob(name)
			}
		}
	}
	h.reads.stale = h.reads.stale || changes.Members || changes.Releases
}

// getMaxSleep returns tick, scaled only while no drain timeout or rejected claim depends on the periodic checks.
func (h *holder) getMaxSleep() time.Duration {
	if !h.lifecycle.isServing() || len(h.writes.rejections) > 0 {
		return tick
	}
	return h.Registry.KV.ScaleInterval(tick)
}
