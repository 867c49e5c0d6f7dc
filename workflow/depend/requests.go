package depend

import (
	"cmp"
	"context"
	"slices"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// pendingRequest is an open request that has yet to finish the fires from first to last of an upstream job.
type pendingRequest struct {
	*record.Request
	// job has the request: it is the upstream job, that job's workflow, or a caller of either.
	job         string
	first, last record.Time
	// rootRev is Rev or, for a call, the rootRev of the caller's request.
	rootRev int64
	// runStarted is set if job is not the upstream job, and its run of first has started.
	runStarted bool

	// The remaining fields are set only for a caller. callNodes is as in listCallNodes.
	callNodes []string
	// queuedBehind is the latest open fire of job if the run of first is not open yet, and otherwise zero.
	queuedBehind record.Time
}

// pendingReader is one read of an upstream job's pending requests.
type pendingReader struct {
	workflowstore.Store
	// chain has the jobs whose requests count, in the order in which they request each other. It ends with the
	// upstream job.
	chain     []string
	callNodes map[string][]string
	rootRevs  map[string]int64 // by the ID of a call's request
}

// readPendingRequests returns the requests that have yet to finish fires of job. origin is job's workflow, or else job.
func readPendingRequests(ctx context.Context, store workflowstore.Store, rules *ruleIndex, job, origin string) (pending []pendingRequest, err error) {
	chain := rules.listCallChain(origin)
	r := pendingReader{Store: store, chain: slices.Compact(append(chain, job)), callNodes: rules.listCallNodes(chain), rootRevs: map[string]int64{}}
	// The reads are in the order of a run's state transitions, so no run is missed between two reads.
	for _, owner := range r.chain {
		requests, err := r.ReadOpenRequests(ctx, owner)
		if err != nil {
			return nil, err
		}
		for _, request := range requests {
			if request.Kind == record.KindStop {
				continue
			}
			p := pendingRequest{
				Request: request, job: owner, last: max(request.Fire, request.Through),
				rootRev: cmp.Or(r.rootRevs[request.ID], request.Rev), callNodes: r.callNodes[owner],
			}
			if p.first, err = r.readFirstPendingFire(ctx, &p); err == nil && owner != job {
				err = r.skipFinishedRuns(ctx, &p)
			}
			if err == nil && p.callNodes != nil && p.first != 0 && !p.runStarted {
				p.queuedBehind, err = r.readQueuedBehind(ctx, &p)
			}
			if err != nil {
				return nil, err
			}
			if p.first != 0 {
				pending = append(pending, p)
			}
		}
	}
	return pending, nil
}

// readFirstPendingFire returns the oldest fire of p that some item has not finished, or zero.
func (r *pendingReader) readFirstPendingFire(ctx context.Context, p *pendingRequest) (record.Time, error) {
	parts, err := r.ReadParts(ctx, p.job, p.Request)
	if err != nil || len(parts) < p.Total() {
		return p.Fire, err
	}
	var fires []record.Time
	for _, part := range parts {
		if next := timeline.GetRequestFireAfter(p.Request, part.Cursor); next != 0 && !part.Done {
			fires = append(fires, next)
		}
	}
	if p.Parallel > 1 && p.Through != 0 { // a fire before a part's cursor can still be open
		var runs []record.Run
		runs, err = r.readOpenRuns(ctx, p)
		for _, run := range runs {
			if run.Request == p.ID {
				fires = append(fires, run.Fire)
			}
		}
	}
	if len(fires) == 0 {
		return 0, err
	}
	return slices.Min(fires), err
}

// readOpenRuns returns the open runs of all items of p.job.
func (r *pendingReader) readOpenRuns(ctx context.Context, p *pendingRequest) (runs []record.Run, err error) {
	items, _, err := itemstore.Read(ctx, r.Registry, itemstore.Query{Job: p.job, Count: record.ShardEpoch{Epoch: p.Epoch, Shards: p.Count}})
	if err != nil {
		return nil, err
	}
	for _, item := range items[0] {
		runs = append(runs, item.Open...)
	}
	return runs, nil
}

func (r *pendingReader) readQueuedBehind(ctx context.Context, p *pendingRequest) (latest record.Time, err error) {
	runs, err := r.readOpenRuns(ctx, p)
	for _, run := range runs {
		if run.Request == p.ID && run.Fire == p.first {
			return 0, nil
		}
		latest = max(latest, run.Fire)
	}
	return latest, err
}

// skipFinishedRuns advances p.first, possibly to zero, past each workflow run that will not run the upstream job
// again. A caller's run is finished once it has made its calls: their requests then take its place, and the rest of
// the called workflow may be waiting for the dependant.
func (r *pendingReader) skipFinishedRuns(ctx context.Context, p *pendingRequest) error {
	isCaller := p.callNodes != nil
	for ; p.first != 0; p.first = timeline.GetRequestFireAfter(p.Request, p.first) {
		run, err := r.ReadPlan(ctx, p.job, workflowstore.RunID{Fire: p.first, Request: p.ID})
		if p.runStarted = run != nil && run.Head.RequestRev == p.Rev; !p.runStarted {
			return ignoreDecodeError(err)
		}
		steps := slices.DeleteFunc(run.Plan.Graph.Steps, func(step workflowstore.Step) bool { return !slices.Contains(r.chain, step.Job(p.job)) })
		stepRuns, err := r.ReadSteps(ctx, run, steps)
		finished := err == nil
		for _, step := range stepRuns {
			if isCaller && step.State == record.Running {
				r.rootRevs[step.Request] = p.rootRev
			} else if !step.HasEnded() {
				finished = false
			}
		}
		if !finished {
			return ignoreDecodeError(err)
		}
	}
	return nil
}

// ignoreDecodeError is for a record that a wait can do without. A workflow's driver reports its unreadable run.
func ignoreDecodeError(err error) error {
	if etcdkv.IsDecodeError(err) {
		return nil
	}
	return err
}
