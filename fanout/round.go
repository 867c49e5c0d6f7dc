package fanout

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// admission is what a request needs to know before its first round.
type admission struct {
	requestRev int64
	// requestCreated is the creation time of the fire's first request, or zero if it has none or it was trimmed.
	requestCreated record.Time
	isRestart      bool
}

// readAdmission returns the admission of w's request, which it reads once.
func (c *committer) readAdmission(ctx context.Context, w *worker) (admission, error) {
	if c.admission.requestRev == w.round.RequestRev {
		return c.admission, nil
	}
	next := admission{requestRev: w.round.RequestRev, isRestart: w.isRestart}
	if request := w.attempt.Request; request != nil && request.ID == c.id.Request {
		next.requestCreated = request.Created
	} else if c.id.Request != "" {
		first, _, err := c.store.ReadRequest(ctx, c.store.Job, c.id.Request)
		if err == nil {
			next.requestCreated = first.Created
		} else if !errors.Is(err, registry.ErrNoRequest) && !etcdkv.IsDecodeError(err) {
			return next, err
		}
	}
	// A rerun must not continue a state that a request before it should have replaced, but never started.
	if state := c.snapshot.State; state != nil && !next.isRestart {
		hasRestart, err := c.store.HasUnstartedRestart(ctx, state)
		if err != nil {
			return next, err
		}
		isReusedID := next.requestCreated != 0 && state.RequestCreated != 0 && next.requestCreated != state.RequestCreated
		next.isRestart = hasRestart || isReusedID
	}
	c.admission = next
	return next, nil
}

// startRound creates the state, or starts the newest worker's round if it is later than the state's. It reports
// whether the instance may claim tasks.
func (t *transition) startRound(ctx context.Context) (mayClaim bool, err error) {
	w, state := t.batch.newestWorker, t.state
	if w == nil || state != nil && !w.round.IsAfter(state.Round) {
		return w != nil, nil
	}
	if state != nil && w.round.RequestRev == state.Round.RequestRev {
		t.resumeRound(w, false)
		return true, nil
	}
	admission, err := t.readAdmission(ctx, w)
	if err != nil {
		return false, err
	}
	var restartRev int64
	if admission.isRestart {
		restartRev = w.round.RequestRev
	}
	switch {
	case state == nil && t.snapshot.Watermark.Covers(t.id, restartRev, admission.requestCreated):
		return false, errTrimmed
	case state != nil && !admission.isRestart:
		if t.resumeRound(w, true); w.attempt.Request.Kind != record.KindRerun {
			state.OutputItem = w.getFirstItem()
		}
		return true, nil
	case state != nil && len(state.Claims) > 0: // items of an earlier request still run
		return false, nil
	}
	t.state = &fanoutstore.State{
		ID: t.id, Start: w.round, Round: w.round, RequestCreated: admission.requestCreated, Started: t.now,
		Phase: fanoutstore.Planning, OutputItem: w.getFirstItem(),
	}
	t.isChanged, t.failed = true, nil
	clear(t.queued)
	t.deleteData()
	return true, nil
}

// resumeRound starts w's round, which repeats what has failed. Only a new request repeats permanent failures.
func (t *transition) resumeRound(w *worker, isNewRequest bool) {
	state := t.state
	if state.Round, t.isChanged = w.round, true; isNewRequest {
		state.FormerJob = ""
	}
	if state.Phase == fanoutstore.Succeeded || !isNewRequest && state.Error != nil && state.Error.Permanent {
		return
	}
	if state.Error = nil; isNewRequest {
		state.Step = fanoutstore.Attempts{Recovered: state.Step.Recovered}
	}
	if state.Phase.IsFinal() {
		if state.Phase = fanoutstore.Planning; state.IsPlanned {
			state.Phase = fanoutstore.Processing
		}
	}
	if state.FailedCount > 0 {
		state.RequeueBefore, state.RequeueAll = state.NextPage+1, state.RequeueAll || isNewRequest
		state.Failures = fanoutstore.FailureSummary{}
	}
	if !state.IsPlanned && len(state.Claims) == 0 {
		t.deleteData()
	} else if state.ResultBytes > MaxTotalBytes {
		t.halt(fmt.Errorf("the results have %d bytes as JSON, and the limit is %d; %s", state.ResultBytes, MaxTotalBytes, restartAdvice), true)
	}
}
