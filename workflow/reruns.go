package workflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// An operator can rerun a step's job or a called workflow directly. A resume adopts the results of
// such reruns, so that it neither repeats their work nor passes on the outputs from before them.

// adoptAllReruns applies adoptReruns to each step of flow, and reports by index which have changed.
func (a *attempt) adoptAllReruns(ctx context.Context, flow *workflowstore.Run) ([]bool, error) {
	adopted := make([]bool, len(flow.Steps))
	var reasonMutex sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentCalls)
	for i, step := range flow.Plan.Graph.Steps {
		group.Go(func() (err error) {
			adopted[i], err = a.adoptReruns(ctx, step.Job(flow.Job), &flow.Steps[i], func(reason string) {
				reasonMutex.Lock()
				defer reasonMutex.Unlock()
				a.setWaitReason(fmt.Sprintf("step %s, which waits for %s", step.Name, reason))
			})
			return err
		})
	}
	return adopted, group.Wait()
}

// adoptReruns waits for the open reruns of run.First, and updates run with the newest result of each
// item. It reports whether run has changed. The state is Succeeded or Failed after a change.
func (a *attempt) adoptReruns(ctx context.Context, job string, run *workflowstore.StepRun, setWaitReason func(string)) (bool, error) {
	if run.First == "" {
		return false, nil
	}
	if err := a.waitForReruns(ctx, job, run.First, setWaitReason); err != nil {
		return false, err
	}
	query := admin.Query{Request: run.First, Limit: math.MaxInt}
	if run.Passed() { // its own request has covered every earlier rerun
		query.Since = run.Started.Add(-record.MaxSkew).Time()
	}
	// An unreadable page is handled by canRerun, if it matters.
	results, err := a.client.Runs(ctx, job, query)
	if err != nil && !errors.Is(err, admin.ErrUnreadable) && !errors.Is(err, admin.ErrNoJob) {
		return false, err
	}
	if len(results) == 0 || results[0].Request == run.Request || record.IsChildRequest(results[0].Request) {
		return false, nil
	}
	newestByItem := map[int]admin.Run{}
	for _, result := range slices.Backward(results) {
		newestByItem[result.Item] = result
	}
	outputs, hasOutputs, err := a.mergeRerunOutputs(ctx, job, run.Outputs, newestByItem)
	if err != nil {
		return false, err
	}
	if !hasOutputs {
		if !run.Passed() {
			run.First = "" // the whole step runs again
		}
		return false, nil
	}
	passed := run.Passed() || len(newestByItem) == results[0].Count
	for _, result := range newestByItem {
		passed = passed && (result.State == admin.Succeeded || result.State == admin.Skipped && result.Reason == record.ReasonHandler)
	}
	run.State, run.Reason, run.Message, run.Cause = record.Failed, "", "", ""
	if passed {
		run.State = record.Succeeded
	}
	run.Request, run.Ended, run.Outputs = results[0].Request, record.At(results[0].Ended), outputs
	return true, nil
}

// waitForReruns returns once job has no open rerun of the request firstID.
func (a *attempt) waitForReruns(ctx context.Context, job, firstID string, setWaitReason func(string)) error {
	for {
		requests, err := a.store.ReadOpenRequests(ctx, job)
		i := slices.IndexFunc(requests, func(r *record.Request) bool {
			return r.Kind == record.KindRerun && r.Of == firstID && !record.IsChildRequest(r.ID)
		})
		if err != nil || i < 0 {
			return err
		}
		setWaitReason(fmt.Sprintf("the end of request %q of job %q", requests[i].ID, job))
		if _, err := a.client.Wait(ctx, job, requests[i].ID); err != nil && !errors.Is(err, admin.ErrNoRequest) {
			return err
		}
	}
}

// mergeRerunOutputs returns previous with the outputs of the operators' reruns in newestByItem. It
// reports false if the outcome of such a rerun was trimmed or exceeded the limit on outputs.
func (a *attempt) mergeRerunOutputs(ctx context.Context, job string, previous map[int]record.Bytes, newestByItem map[int]admin.Run) (map[int]record.Bytes, bool, error) {
	outputs, outcomes := map[int]record.Bytes{}, map[string]*record.Outcome{}
	maps.Copy(outputs, previous)
	for item, result := range newestByItem {
		if record.IsChildRequest(result.Request) {
			continue
		}
		outcome := outcomes[result.Request]
		if outcome == nil {
			var err error
			if _, outcome, err = a.store.ReadRequest(ctx, job, result.Request); err != nil && !errors.Is(err, admin.ErrNoRequest) {
				return nil, false, err
			}
			if outcome == nil || outcome.State != outcome.StateCounts.State() {
				return nil, false, nil
			}
			outcomes[result.Request] = outcome
		}
		if delete(outputs, item); len(outcome.Outputs[item]) > 0 {
			outputs[item] = outcome.Outputs[item]
		}
	}
	return outputs, true, nil
}
