package shardjob

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// yieldRecheckInterval is how often a run that delays a count change reads its count's progress.
const yieldRecheckInterval = 5 * time.Second

// progressReader reads the progress of a job's running count. Concurrent attempts share one read.
type progressReader struct {
	// lock is held across an RPC. Unlike a mutex, it can be abandoned when ctx ends, and waiting for it
	// does not stop the fake clock of testing/synctest.
	lock        chan struct{}
	readStarted time.Time
	job         *registry.Job
	progress    jobconfig.CountProgress

	warnedEpoch atomic.Int64
}

// read returns the job and the progress of its running count, both read after the call began.
func (r *progressReader) read(ctx context.Context, a *engine.Attempt) (*registry.Job, jobconfig.CountProgress, error) {
	called := time.Now()
	select {
	case r.lock <- struct{}{}:
		defer func() { <-r.lock }()
	case <-ctx.Done():
		return nil, jobconfig.CountProgress{}, context.Cause(ctx)
	}
	if !r.readStarted.After(called) {
		started := time.Now()
		job, progress, err := itemstore.ReadCountProgress(ctx, a.Session.Registry(), a.Job)
		if err != nil {
			return nil, progress, err
		}
		r.readStarted, r.job, r.progress = started, job, progress
	}
	return r.job, r.progress, nil
}

// markWarned reports whether this is the first call for epoch.
func (r *progressReader) markWarned(epoch int64) bool { return r.warnedEpoch.Swap(epoch) != epoch }

// isCountYieldDue reports whether the run may yield for a count change now.
func (s *Shard) isCountYieldDue(ctx context.Context) bool {
	a, policy := s.attempt, s.CountPolicy()
	if policy == CountMerge || policy == CountStartOver {
		return true
	}
	job, progress, err := s.progressReader.read(ctx, a)
	if err != nil || job.Active == nil || len(job.Active.Counts) == 1 {
		if err != nil && ctx.Err() == nil {
			s.Logger().Warn("reading the job's progress for a count change failed", "error", err)
		}
		return false
	}
	if job.Request(record.DeriveContinuationID(a.Count.Epoch, a.Run.Fire, a.Run.Request)) != nil {
		return true // another item has yielded, so the fire runs again in any case
	}
	delay := jobconfig.ComputeYieldDelay(job.Active, progress, policy == CountCarry || s.readsPrevious.Load(), record.At(time.Now()))
	if delay > 0 && s.progressReader.markWarned(job.Active.Counts[1].Epoch) {
		s.Logger().Warn("the count change waits for the job's runs, because a yield would repeat completed work; "+
			"if they never end, stop them or declare CountMerge or CountStartOver", "timeout", delay.Round(time.Second))
	}
	return delay == 0
}

// waitUntilYieldIsDue blocks until isCountYieldDue. It returns false if ctx ends first.
func (s *Shard) waitUntilYieldIsDue(ctx context.Context) bool {
	for !s.isCountYieldDue(ctx) {
		// All attempts wake at the same time, so that they share a read.
		if !backoff.Sleep(ctx, time.Until(time.Now().Truncate(yieldRecheckInterval).Add(yieldRecheckInterval))) {
			return false
		}
	}
	return true
}

// canContinueUnderNewCount reports whether the run's fire may move to all items of another count.
func (s *Shard) canContinueUnderNewCount() bool {
	a := s.attempt
	policy, request := s.CountPolicy(), a.Request
	switch {
	case a.Run.SingleItem, a.Active.Modes().Broadcast, a.Active.GetMembers(a.Count.Epoch) != nil:
		return false // the continuation would be a fire of items or instances that never had this one
	case policy == CountRefuse, request != nil && request.Kind == record.KindBackfill:
		return false
	case policy == CountMerge:
		return true
	}
	return !a.Active.AtMostOnce && (request == nil || request.Total() == request.Count)
}

// continueUnderNewCount handles an attempt that yielded for a count change. It stores the request that runs the fire
// under the new count and returns a skip; if it cannot, the run stays open.
func (s *Shard) continueUnderNewCount(ctx context.Context, yielded item.AttemptResult) item.AttemptResult {
	if !s.isCountYieldDue(ctx) { // a handler can save its first checkpoint as it yields
		return yielded
	}
	a := s.attempt
	continuation := record.Request{
		ID: record.DeriveContinuationID(a.Count.Epoch, a.Run.Fire, a.Run.Request), Kind: record.KindTrigger,
		Created: record.At(time.Now()), Fire: a.Run.Fire, Continued: true,
	}
	maxRequests := record.MaxRequests / 2 // a misfire backlog leaves room for operators' requests
	if source := a.Request; source != nil {
		continuation.Parameter, continuation.Priority = source.Parameter, source.Priority
		continuation.Parallel, continuation.WhilePaused = source.Parallel, source.WhilePaused
		continuation.Trace = source.Trace
		maxRequests = 2 * record.MaxRequests // it replaces its source
	}
	err := a.Session.Registry().SubmitContinuation(ctx, a.Job, a.Count.Epoch, continuation, maxRequests, func(stop *record.Request) bool {
		widest := *stop // each holder selects its own cutoff, up to MaxCutoff
		widest.Created = max(stop.Created, stop.MaxCutoff)
		return stop.Covers(a.Item) && item.StopMatchesRun(&widest, a.Request, a.Run.Fire)
	})
	switch {
	case err == nil:
		return item.AttemptResult{Status: item.Skipped, ForCountChange: true,
			Message: fmt.Sprintf("it yielded for a count change, and continues as request %q", continuation.ID)}
	case errors.Is(err, registry.ErrTooManyRequests):
		return item.AttemptResult{Status: item.Skipped, ForCountChange: true,
			Message: fmt.Sprintf("it yielded for a count change, and does not continue, since the job has %d open requests; backfill its fire", maxRequests)}
	case !errors.Is(err, registry.ErrNotContinued) && ctx.Err() == nil:
		s.Logger().Warn("storing the continuation for a count change failed; the run stays open", "error", err)
	}
	return yielded
}
