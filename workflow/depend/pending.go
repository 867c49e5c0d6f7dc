package depend

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
)

// A success in the ledger is stale while an open request is about to repeat the fire. The requests
// are read from etcd when a condition looks met, because a watch could lag behind a command that has
// already returned.

// readCooldownFactor is the delay after a read that found pending requests, as a multiple of its duration. It bounds
// the load while a request with many items reports its results.
const readCooldownFactor = 3

// pendingSnapshot is one read of an upstream job's pending requests.
type pendingSnapshot struct {
	requests  []pendingRequest
	backfills []*backfill.Backfill
	// A request may have finished a fire with a failure, so the index is current only once it includes ledgerRev.
	ledgerRev  int64
	startedAt  time.Time
	nextReadAt time.Time
}

// readPending returns a snapshot whose read began after the call. Concurrent callers share a read.
func (v *jobView) readPending(ctx context.Context, e *extension) (pendingSnapshot, error) {
	calledAt := time.Now()
	select {
	case v.readLock <- struct{}{}:
		defer func() { <-v.readLock }()
	case <-ctx.Done():
		return pendingSnapshot{}, context.Cause(ctx)
	}
	if v.pending.startedAt.After(calledAt) {
		return v.pending, nil
	}
	backoff.Sleep(ctx, time.Until(v.pending.nextReadAt))
	origin, seenRev := v.getPosition()
	snapshot := pendingSnapshot{startedAt: time.Now()}
	var err error
	// A backfill's pending fire becomes a request, so this order of reads misses none.
	if snapshot.backfills, err = e.backfills.ListOpen(ctx); ignoreDecodeError(err) != nil {
		return snapshot, err
	}
	if snapshot.requests, err = readPendingRequests(ctx, v.store, e.getRules(), v.job, origin); err != nil {
		return snapshot, err
	}
	notePage := func(kv *mvccpb.KeyValue) { snapshot.ledgerRev = max(snapshot.ledgerRev, kv.ModRevision) }
	if _, err = v.store.KV.Scan(ctx, etcdkv.Prefix(v.store.LedgerKey(v.job)), 0, notePage, clientv3.WithKeysOnly(), clientv3.WithMinModRev(seenRev+1)); err != nil {
		return snapshot, err
	}
	if len(snapshot.requests) > 0 {
		snapshot.nextReadAt = time.Now().Add(readCooldownFactor * time.Since(snapshot.startedAt))
	}
	v.pending = snapshot
	return snapshot, nil
}

// waitForLedger returns once the view has the ledger up to rev, or is no longer loaded.
func (v *jobView) waitForLedger(ctx context.Context, rev int64) error {
	changed := wake.New()
	defer v.subscribe(changed)()
	for {
		v.mu.Lock()
		done := v.rev >= rev || !v.loaded
		v.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// readCurrentPending returns the pending requests of job once the view has the results up to then.
func (w *fireWait) readCurrentPending(ctx context.Context, job string) (pendingSnapshot, error) {
	v := w.upstream[job]
	var snapshot pendingSnapshot
	err := w.retryOperation(ctx, "the open requests of "+job, func(ctx context.Context) (err error) {
		snapshot, err = v.readPending(ctx, w.extension)
		return err
	})
	if err != nil {
		return snapshot, err
	}
	if _, known := w.maxInitialRevs[job]; !known {
		w.maxInitialRevs[job] = 0
		for _, request := range snapshot.requests {
			w.maxInitialRevs[job] = max(w.maxInitialRevs[job], request.rootRev)
		}
	}
	if _, seenRev := v.getPosition(); seenRev < snapshot.ledgerRev {
		err = v.waitForLedger(ctx, snapshot.ledgerRev)
	}
	return snapshot, err
}

// findBlockingRequest returns a note on the first request or backfill that keeps a condition with the window
// [first, last] from being met, or "". It starts a watch for that request's end.
func (w *fireWait) findBlockingRequest(c Condition, first, last record.Time, snapshot pendingSnapshot) string {
	for _, request := range snapshot.requests {
		if request.first > last || request.last < first || request.NotBefore > record.At(time.Now()) || w.wouldDeadlock(c.Job, request) {
			continue
		}
		// A job that always has some request open must not starve a condition that needs one success.
		if !c.All && request.rootRev > w.maxInitialRevs[c.Job] && w.upstream[c.Job].hasSuccessOutside(first, last, snapshot.requests) {
			continue
		}
		if request.job != c.Job && !w.watchedWorkflows[request.job] {
			view := w.getView(request.job)
			w.watchedWorkflows[request.job] = true
			w.cleanups = append(w.cleanups, view.subscribe(w.viewChanged), view.watchRuns())
		}
		return fmt.Sprintf("request %q of %s is open", request.ID, request.job)
	}
	return w.findBlockingBackfill(c.Job, first, last, snapshot.backfills)
}

// wouldDeadlock reports whether request may be unable to run upstreamJob until the waiting run has ended. That is
// checked for the requests of the waiting job, of its workflow, and of the callers of either side.
func (w *fireWait) wouldDeadlock(upstreamJob string, request pendingRequest) bool {
	isUpstreamCaller := request.callNodes != nil
	isOwnCaller := slices.Contains(w.callers, request.job) || isUpstreamCaller && slices.Contains(w.getRules().listCallChain(w.workflow), request.job)
	switch runsConcurrently := request.Parallel > 1 || request.ID == w.request; {
	case request.job != w.job && request.job != w.workflow && (!isOwnCaller || request.runStarted):
		if !isUpstreamCaller {
			return false
		}
	case runsConcurrently && request.first < w.fire:
		return false
	case !request.runStarted: // it is queued behind the waiting run
		return true
	}
	prerequisites := w.getRules().getPrerequisites()
	return prerequisites.mayWaitFor(append([]string{upstreamJob}, request.callNodes...), request.first, w.job, w.localFireTime) ||
		prerequisites.mayWaitFor([]string{request.job}, request.queuedBehind, w.job, w.localFireTime)
}

// hasSuccessOutside reports whether a fire in [first, last] has succeeded that none of requests covers.
func (v *jobView) hasSuccessOutside(first, last record.Time, requests []pendingRequest) bool {
	if first > last || !v.queryWindow(first, last, false).met {
		return false
	}
	for i, request := range requests {
		if request.first <= last && request.last >= first {
			return v.hasSuccessOutside(first, request.first-1, requests[i+1:]) || v.hasSuccessOutside(request.last+1, last, requests[i+1:])
		}
	}
	return true
}
