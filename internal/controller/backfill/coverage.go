package backfill

import (
	"context"
	"errors"
	"slices"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// This file has the queries with which dependencies and start-on avoid a run that a backfill makes stale or repeats.

// WillRun reports whether b has yet to end job's fire, by a request that is stored after the revision afterRev.
func (b *Backfill) WillRun(job *registry.Job, fire record.Time, afterRev int64) bool {
	node, found := b.Graph.FindNode(job.Name, fire)
	switch {
	case !found || b.Progress.Stopping:
		return false
	case b.Progress.GetState(node) != dependency.FireRunning:
		return b.Progress.GetState(node) == dependency.FirePending
	}
	request := job.Request(b.GetRequestID(node, b.Progress.Resumes))
	return afterRev == 0 || request != nil && request.Rev > afterRev
}

// Blocks reports whether b has yet to request a fire of upstream from first to last. It is false if that request may
// follow a fire of dependent, whose waiting run keeps its item. Both names are jobs or workflows, never steps.
func (b *Backfill) Blocks(dependent, upstream string, first, last record.Time) bool {
	for i := range b.Graph.Jobs {
		if b.Progress.Stopping || !b.Graph.Jobs[i].Runs(upstream) {
			continue
		}
		from, to := b.Graph.FindFires(i, first, last)
		if slices.Contains(b.Progress.Jobs[i][from:to], dependency.FirePending) && !b.Graph.DependsOn(i, dependent) {
			return true
		}
	}
	return false
}

// CoversSuccess reports whether a backfill takes the place of the start of job for an upstream success: that of fire,
// by upstreamRequest, at the revision rev. It does if it requests that fire of job after rev, or reports it as not run.
func (s *Store) CoversSuccess(ctx context.Context, job string, fire record.Time, upstreamRequest string, rev int64) (bool, error) {
	backfills, err := s.ListOpenAfter(ctx, rev)
	if err != nil && !etcdkv.IsDecodeError(err) { // an unreadable backfill requests nothing
		return false, err
	}
	for _, b := range backfills {
		node, found := b.Graph.FindNode(job, fire)
		if !found {
			continue
		}
		var covers bool
		switch state := b.Progress.GetState(node); state {
		case dependency.FirePending:
			covers = true
		case dependency.FireBlocked, dependency.FireCancelled:
			covers = b.HasRequest(upstreamRequest) || record.IsChildRequest(upstreamRequest)
		default:
			if covers, err = s.isRequestedAfter(ctx, b, node, rev); err != nil {
				return false, err
			}
		}
		if covers {
			return true, nil
		}
	}
	return false, nil
}

// isRequestedAfter reports whether a request of node observes the upstream results at rev.
func (s *Store) isRequestedAfter(ctx context.Context, b *Backfill, node dependency.Node, rev int64) (bool, error) {
	job := b.Graph.Jobs[node.Job].Name
	for resumes := b.Progress.Resumes; resumes >= 0; resumes-- {
		id := b.GetRequestID(node, resumes)
		found, _, err := s.Registry.KV.Read(ctx, etcdkv.Key(s.Registry.RequestKey(job, id)), etcdkv.Key(s.Registry.OutcomeKey(job, id)))
		if err != nil {
			return false, err
		}
		switch request, outcome, err := registry.DecodeRequest(id, found[0], found[1]); {
		case errors.Is(err, registry.ErrNoRequest) || etcdkv.IsDecodeError(err):
		case request.UpstreamRev != 0:
			return rev <= request.UpstreamRev, nil
		default: // it was requested together with its upstream fire, and waits for that
			return outcome == nil || rev < found[1][0].ModRevision, nil
		}
	}
	return false, nil
}
