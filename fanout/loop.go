package fanout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// The state and the other claims' leases are read pollsPerTTL times in each lease TTL.
	pollsPerTTL = 4
	// etcd's size is read after firstSpaceCheckBytes were written, and then after each 1/spaceCheckDivisor of its quota.
	firstSpaceCheckBytes, spaceCheckDivisor = 256 << 10, 64
)

// allRounds is after every round.
var allRounds = fanoutstore.Round{RequestRev: math.MaxInt64}

// errConflict means that a commit did not apply because its snapshot was outdated.
var errConflict = errors.New("the fan-out's state has changed")

// committer is the part of a coordinator that only its goroutine accesses.
type committer struct {
	*handler
	store      fanoutstore.Store
	keys       fanoutstore.Keys
	session    *registry.Session
	id         fanoutstore.ID
	crashLimit int

	snapshot    fanoutstore.Snapshot
	endedLeases map[int64]bool
	nextPollAt  time.Time // zero if the snapshot must be read
	// latency is the moving average of a commit's duration.
	latency time.Duration

	admission admission
	// planPages has the most recently read pages, newest last, of the state whose Start round has planStartRev.
	planPages    []*fanoutstore.PlanPage
	planStartRev int64
	// openResults is the last result page, if it is small enough to be rewritten with more results.
	openResults resultPage

	bytesUntilSpaceCheck int64
	spaceErr             error // wraps fanoutstore.ErrQuota until a commit has stored it
}

// run commits until the coordinator has no worker and no claim. ctx ends with the lease.
func (c *coordinator) run(ctx context.Context) {
	var watching sync.WaitGroup
	watchCtx, cancelWatch := context.WithCancel(ctx)
	defer func() {
		cancelWatch()
		watching.Wait()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.releaseLastWorker()
	}()
	var watched atomic.Pointer[mvccpb.KeyValue]
	startWatch := sync.OnceFunc(func() {
		rev := c.snapshot.ReadRev
		watching.Go(func() { c.watchState(watchCtx, rev, &watched) })
	})
	c.bytesUntilSpaceCheck = firstSpaceCheckBytes
	reporter := errorlog.Reporter{Log: c.log, Message: "the fan-out cannot store its progress"}
	var retry backoff.Backoff
	timer := time.NewTimer(0)
	defer timer.Stop()
	for !c.extension.removeCoordinator(c) {
		c.adoptState(watched.Swap(nil))
		dueAt, err := c.reconcile(ctx, &reporter)
		switch {
		case err == nil:
			retry.Reset()
			reporter.Report(nil)
			startWatch()
			if delay := time.Until(dueAt); delay > 0 {
				timer.Reset(delay)
				select {
				case <-c.wakeup:
				case <-timer.C:
				case <-ctx.Done():
					c.nextPollAt = time.Time{}
				}
			}
		case errors.Is(err, errConflict):
		case ctx.Err() != nil || errors.Is(err, etcdkv.ErrFenced):
			c.abort(shardjob.ErrYield)
			return
		case isPermanentError(err):
			c.abort(shardjob.NoRetry(err))
			return
		default:
			reporter.Report(err)
			retry.Wait(ctx)
		}
	}
}

// abort ends all workers with err, and removes the coordinator once they have left.
func (c *coordinator) abort(err error) {
	for c.publishError(err, allRounds); !c.extension.removeCoordinator(c); {
		<-c.wakeup
	}
}

// watchState stores each value of the state after rev in latest. Polling covers the events that it misses.
func (c *coordinator) watchState(ctx context.Context, rev int64, latest *atomic.Pointer[mvccpb.KeyValue]) {
	options := []clientv3.OpOption{clientv3.WithFilterDelete(), clientv3.WithRev(rev + 1)}
	for range backoff.Attempts(ctx) {
		for response := range c.store.KV.Etcd.Watch(ctx, c.keys.State, options...) {
			if count := len(response.Events); count > 0 {
				latest.Store(response.Events[count-1].Kv)
				c.wakeup.Send()
			}
		}
		options = options[:1]
	}
}

// adoptState replaces the snapshot with a newer state from the watch. kv can be nil.
func (c *coordinator) adoptState(kv *mvccpb.KeyValue) {
	if kv == nil || kv.ModRevision <= c.snapshot.ReadRev {
		return
	}
	if state, err := etcdkv.Decode[fanoutstore.State](kv); err == nil && !c.snapshot.IsExpired {
		c.snapshot = fanoutstore.Snapshot{State: state, Rev: kv.ModRevision, ReadRev: kv.ModRevision}
	} else {
		c.nextPollAt = time.Time{}
	}
}

// poll reads the snapshot and the leases of the other claims, if that is due.
func (c *coordinator) poll(ctx context.Context) error {
	c.mu.Lock()
	if c.needsPoll {
		c.needsPoll, c.nextPollAt = false, time.Time{}
	}
	c.mu.Unlock()
	if time.Now().Before(c.nextPollAt) {
		return nil
	}
	snapshot, err := c.store.ReadSnapshot(ctx, c.keys)
	if err != nil {
		return err
	}
	c.snapshot = snapshot
	var others []fanoutstore.Claim
	if snapshot.State != nil {
		for _, claim := range snapshot.State.Claims {
			if claim.Lease != c.session.Lease {
				others = append(others, claim)
			}
		}
	}
	if c.endedLeases, err = c.store.FindEndedLeases(ctx, others); err == nil {
		c.nextPollAt = time.Now().Add(c.session.TTL / pollsPerTTL)
	}
	return err
}

// reconcile makes a commit if one is due, and returns when to call it again.
func (c *coordinator) reconcile(ctx context.Context, reporter *errorlog.Reporter) (time.Time, error) {
	if err := c.poll(ctx); err != nil {
		return time.Time{}, err
	}
	state, now := c.snapshot.State, time.Now()
	// Only this goroutine modifies c.held.
	if len(c.held) > 0 && (state == nil || state.FindClaim(c.session.Lease) == nil) {
		return now, fmt.Errorf("%w: %s no longer has this instance's claim", fanoutstore.ErrMissingPage, c.keys.State)
	}
	c.publishState()
	b, dueAt := c.collectBatch(now, c.needsMaintenance(now))
	dueAt = getEarlierTime(dueAt, c.nextPollAt)
	if state != nil && state.QueuedCount > 0 && state.NextDue.Time().After(now) {
		dueAt = getEarlierTime(dueAt, state.NextDue.Time())
	}
	if b == nil {
		return dueAt, nil
	}
	if err := c.checkSpace(ctx); err != nil {
		return now, err
	}
	t, err := c.buildTransition(ctx, b, now)
	if errors.Is(err, errTrimmed) {
		c.publishError(shardjob.NoRetry(err), b.newestWorker.round)
		return now, nil
	} else if err != nil || t == nil {
		return dueAt, err
	}
	return now, c.commit(ctx, t, reporter)
}

// needsMaintenance reports whether the state needs a commit that no local task causes.
func (c *coordinator) needsMaintenance(now time.Time) bool {
	state := c.snapshot.State
	if state == nil || state.Phase.IsFinal() {
		return false
	}
	for _, claim := range state.Claims {
		if c.isAbandoned(claim) {
			return true
		}
	}
	return state.Error == nil && (c.snapshot.IsExpired || state.RequeueBefore != 0) ||
		state.Deadline != 0 && !c.snapshot.IsExpired && c.isDeadlineOutdated(state, record.At(now))
}

// isAbandoned reports whether no instance runs the tasks of claim.
func (c *coordinator) isAbandoned(claim fanoutstore.Claim) bool {
	return c.endedLeases[claim.Lease] || claim.Lease == c.session.Lease && len(c.held) == 0
}

// isDeadlineOutdated reports whether the data would be kept for less than the retention if the fan-out stopped now.
func (c *committer) isDeadlineOutdated(state *fanoutstore.State, now record.Time) bool {
	return state.Deadline < now.Add(c.retention)
}

// checkSpace sets c.spaceErr if etcd is too full, after every so many written bytes.
func (c *committer) checkSpace(ctx context.Context) error {
	if c.bytesUntilSpaceCheck > 0 || c.snapshot.State == nil {
		return nil
	}
	quota, err := c.store.CheckSpace(ctx, c.snapshot.State.DataBytes, 0)
	if err != nil && !errors.Is(err, fanoutstore.ErrQuota) {
		return err
	}
	c.bytesUntilSpaceCheck, c.spaceErr = quota/spaceCheckDivisor, err
	return nil
}

// commit stores t. After an error it sends the same transaction again until the outcome is known, since the
// compare-and-swap applies at most once.
func (c *coordinator) commit(ctx context.Context, t *transition, reporter *errorlog.Reporter) error {
	write, startedAt, sendCount := t.buildWrite(), time.Now(), 0
	retry := backoff.Retry{IsPermanent: isPermanentError, Report: reporter.Report}
	var rev int64
	err := retry.Do(ctx, func() (err error) {
		sendCount++
		rev, err = c.store.Apply(ctx, c.session, write)
		return err
	})
	if err != nil {
		return err
	}
	if sendCount == 1 {
		// One stall must not multiply the horizon.
		c.latency += (min(time.Since(startedAt), c.getHorizon()) - c.latency) / 8
	}
	if rev != 0 {
		c.snapshot = fanoutstore.Snapshot{State: t.state, Rev: rev, ReadRev: rev, IsExpired: t.isExpired}
	} else {
		err := retry.Do(ctx, func() (err error) {
			c.snapshot, err = c.store.ReadSnapshot(ctx, c.keys)
			return err
		})
		if err != nil {
			return err
		}
		// gRPC can also have sent the transaction twice.
		if !t.isAppliedIn(c.snapshot.State) {
			return errConflict
		}
		rev = c.snapshot.Rev
	}
	c.bytesUntilSpaceCheck -= int64(write.Bytes)
	c.openResults, c.spaceErr = t.openResults, nil
	stored := t.batch.finished
	if t.remainingPlan != nil {
		stored[0].plan, stored = t.remainingPlan, nil
	}
	c.metrics.planned.Add(float64(t.plannedCount))
	runIDPrefix := record.RunID(cmp.Or(t.state.FormerJob, c.store.Job), c.id.Fire, 0, t.state.Round.Request) + ":"
	for _, claimed := range t.claimed {
		claimed.token, claimed.runIDPrefix, claimed.needsResult, claimed.taskCount = rev, runIDPrefix, t.state.HasReduce, t.state.Total
	}
	c.applyCommit(stored, t.claimed)
	return nil
}
