package registry

import (
	"context"
	"errors"
	"slices"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// StopPendingRequest ends a request with record.PendingEpoch as stopped. No holder serves such a request,
// so none could serve a stop of it. It reports false if the request has changed since it was read.
func (r *Registry) StopPendingRequest(ctx context.Context, job string, request *record.Request, now record.Time) (bool, error) {
	u, key := &etcdkv.Write{}, r.RequestKey(job, request.ID)
	u.Guard(etcdkv.ModifiedAt(key, request.ModRev))
	u.Delete(key)
	u.Put(r.OutcomeKey(job, request.ID), record.Encode(&record.Outcome{Request: *request, Ended: now, State: record.Stopped}))
	applied, _, err := r.Commit(ctx, Command{u, newRequestEntry(job, &record.Request{Kind: record.KindStop, Of: request.ID})})
	return applied > 0, err
}

// ErrNotContinued means that a run must stay under its count: it is being stopped, or the change was cancelled.
var ErrNotContinued = errors.New("the run cannot continue under a new count")

// SubmitContinuation stores request for the job's newest count, unless a request with its id exists. epoch
// is the count that it continues from. It fails with ErrNotContinued if matchesStop holds for an open stop
// of that count, and with ErrTooManyRequests if the job has maxRequests open ones.
func (r *Registry) SubmitContinuation(ctx context.Context, name string, epoch int64, request record.Request, maxRequests int, matchesStop func(*record.Request) bool) error {
	for {
		if _, _, err := r.ReadRequest(ctx, name, request.ID); !errors.Is(err, ErrNoRequest) {
			return err
		}
		cache, err := r.Snapshot(ctx, name)
		if err != nil {
			return err
		}
		job, requestsRev := cache.Job(name)
		switch {
		case job.Request(request.ID) != nil:
			return nil
		case job.Active == nil || job.Deleted() || len(job.Active.Counts) == 1 || job.Active.Counts[0].Epoch != epoch,
			slices.ContainsFunc(job.Requests, func(r *record.Request) bool { return r.Kind == record.KindStop && r.Epoch == epoch && matchesStop(r) }):
			return ErrNotContinued
		case len(job.Requests) >= maxRequests:
			return ErrTooManyRequests
		}
		request.Epoch, request.Count = job.Active.NewestCount().Epoch, job.Active.NewestCount().Shards
		u, all := &etcdkv.Write{}, r.RequestKey(name, "")
		u.Guard(r.ConfigUnchanged(job)...)
		u.Guard(etcdkv.UnchangedSince(all, etcdkv.PrefixEnd(all), requestsRev), etcdkv.CreatedAt(r.OutcomeKey(name, request.ID), 0))
		u.Put(r.RequestKey(name, request.ID), record.Encode(&request))
		if applied, _, err := r.KV.Apply(ctx, nil, u); applied > 0 || err != nil {
			return err
		}
	}
}

// ResolveContinuations returns the last continuation of request and its outcome. If request is open (outcome is nil)
// or was not continued under a later count, it returns its arguments.
func (r *Registry) ResolveContinuations(ctx context.Context, job string, request *record.Request, outcome *record.Outcome) (*record.Request, *record.Outcome, error) {
	for outcome != nil && outcome.StateCounts[record.Interrupted] > 0 {
		next, nextOutcome, err := r.ReadRequest(ctx, job, request.ContinuationID())
		if errors.Is(err, ErrNoRequest) {
			break
		} else if err != nil {
			return nil, nil, err
		}
		request, outcome = next, nextOutcome
	}
	return request, outcome, nil
}
