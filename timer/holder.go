package timer

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

const (
	maxTime = record.Time(math.MaxInt64)
	// maxSleep bounds the delay after a step of the wall clock, which Go's timers do not follow.
	maxSleep = time.Second
)

// holder fires the timers of one item's partitions. One goroutine, its event loop, owns its state.
//
// Only the watch changes its view of etcd, never the response to a write. So when it sees its own claim, it has seen
// every Set and Cancel that preceded the claim, and all later ones see the claim.
type holder struct {
	*queueRunner
	token                        int64
	parameter                    string
	owner                        timerstore.Owner
	releaseItem                  func()
	guard                        *failover.Guard
	session                      *registry.Session
	cache                        *registry.Cache
	firstPartition, endPartition int

	ioCtx, handlerCtx       context.Context
	servingCtx              context.Context // ends with ioCtx, or when the handover begins
	stopServing             context.CancelFunc
	goroutines              sync.WaitGroup
	readErrors, writeErrors errorlog.Reporter
	decodeErrors            errorlog.Limiter
	gauges                  gaugeValues

	// The view of etcd, as of rev.
	entries      map[string]*entry
	watermarks   [timerstore.PartitionCount]timerstore.Watermarks
	failureTimes map[string]record.Time // of the timers that have a Failure
	rev          int64
	firstListRev int64 // zero until the first list has completed
	generation   uint8 // of the latest list
	updates      chan etcdkv.Update
	watchErrors  chan error
	restartWatch wake.Signal
	listBackoff  backoff.Backoff

	// Each entry that has a due time is in one of these, or has a run.
	uncached, cached entryHeap
	runningElsewhere map[*entry]struct{}
	suspected        []*entry
	fetching         []*entry
	cachedBytes      int
	fetchResults     chan fetchResult
	fetchAfter       time.Time
	fetchBackoff     backoff.Backoff

	runs map[*run]struct{}
	// These lists can include runs that have since left the phase.
	unclaimed, ready, dirty      []*run
	unstartedCount, runningCount int

	returnMu     sync.Mutex
	returned     []*run // their handlers have returned; returnMu guards it
	returnSignal wake.Signal

	isCommitting    bool
	commitResults   chan commitResult
	barrierRev      int64 // the next commit waits until rev reaches it
	barrierDeadline time.Time
	conflictDelay   time.Duration
	commitAfter     time.Time
	commitBackoff   backoff.Backoff
	completeAt      time.Time // when to advance the Completed watermarks, or zero if no run waits for that
	evictAfter      time.Time

	ownersCheckedAt time.Time
	clock           *failover.Clock
	misdated        map[string]struct{} // the ids of the timers for the next correction

	isStopping, isFenced bool
	// hasReleasedPartitions is set once the holder writes no more watermarks. It then keeps only its open runs.
	hasReleasedPartitions bool
}

// runLoop returns once ctx is cancelled and all results are stored, or once the holder is fenced.
func (h *holder) runLoop(ctx context.Context) {
	if !h.listAndWatch(ctx) {
		return
	}
	sleep := time.NewTimer(maxSleep)
	defer sleep.Stop()
	for itemDone := ctx.Done(); !h.isFenced; {
		// A forward jump of the wall clock invalidates the lease, and must not claim the timers that it makes due.
		now, wallTime := time.Now(), h.host.Now()
		if !h.guard.Valid() {
			return
		}
		if !h.isStopping && ctx.Err() != nil {
			h.beginHandover()
		}
		wakeAt := h.step(now, wallTime)
		if h.hasReleasedPartitions && len(h.runs) == 0 {
			return
		}
		var slots, isolation chan<- struct{}
		if len(h.ready) > 0 {
			slots = h.slots
		}
		if len(h.suspected) > 0 && !h.isStopping {
			isolation = h.isolation
		}
		if sleep.Stop(); !wakeAt.IsZero() {
			sleep.Reset(min(time.Until(wakeAt), h.store.Registry.KV.ScaleInterval(maxSleep)))
		}
		select {
		case <-sleep.C:
		case slots <- struct{}{}:
			if ctx.Err() != nil {
				<-h.slots
			} else {
				h.startReadyRuns()
			}
		case isolation <- struct{}{}:
			h.openIsolatedRun()
		case update := <-h.updates:
			h.applyUpdate(update)
		case <-h.returnSignal:
			h.handleReturnedRuns()
		case result := <-h.commitResults:
			h.handleCommitResult(result)
		case result := <-h.fetchResults:
			h.handleFetchResult(result)
		case err := <-h.watchErrors:
			h.readErrors.Report(err)
			h.isFenced = !h.listBackoff.Wait(h.ioCtx) || !h.listAndWatch(h.ioCtx)
		case <-itemDone:
			itemDone = nil
		case <-h.ioCtx.Done():
			return
		}
	}
}

// step does everything that is due, and returns when it must be called again, or zero. That result and now are on the
// monotonic clock, and timers are due by wallTime.
func (h *holder) step(now, wallTime time.Time) (wakeAt time.Time) {
	scheduleWake := func(t time.Time) {
		if !t.IsZero() && (wakeAt.IsZero() || t.Before(wakeAt)) {
			wakeAt = t
		}
	}
	if !h.isStopping {
		h.checkOwners(now)
		h.startCorrection()
		if due := h.openDueRuns(record.At(wallTime)); due != 0 {
			scheduleWake(now.Add(due.Time().Sub(wallTime)))
		}
		if len(h.runningElsewhere) > 0 {
			scheduleWake(h.ownersCheckedAt.Add(ownerCheckInterval))
		}
		scheduleWake(h.startFetch(now, wallTime))
		scheduleWake(h.startEviction(now))
	}
	scheduleWake(h.startCommit(now, record.At(wallTime)))
	h.publishGauges(gaugeValues{held: len(h.entries), failed: len(h.failureTimes), waiting: h.unstartedCount, running: h.runningCount})
	return wakeAt
}
