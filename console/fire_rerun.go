package console

import (
	"maps"
	"slices"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// This file decides which work of a fire is missing, and whether a rerun can do it.

func (f *fireState) isSameWork(a, b *fires.Fire) bool {
	same, _ := status.HaveSameParameter(f.job.cached.Job, a, b, f.getRequest) // getRequest has no other error than ErrNoRequest
	return same
}

// listRerunItems returns the items that have yet to succeed in fire or, for a span, in one of its fires.
func (f *fireState) listRerunItems(fire *fires.Fire) record.Items {
	switch {
	case f.job.Settings.Continuous:
		return nil
	case fire.Through == 0:
		items := status.ListRerunItems(fire, f.Others, f.isSameWork)
		if fire.Count != f.job.Count && slices.ContainsFunc(f.Others, func(other *fires.Fire) bool { return other.Fire == fire.Fire && f.isCompleteSuccess(fire, other) }) {
			return nil
		}
		return items
	case fire.Fires > 0 && int64(len(f.listCompletedTimes(fire))) >= fire.Fires:
		return nil
	}
	return slices.Sorted(maps.Keys(fire.Results))
}

// isCompleteSuccess reports whether other has done all the work of fire, under any count.
func (f *fireState) isCompleteSuccess(fire, other *fires.Fire) bool {
	return other.Through == 0 && len(other.Results) >= other.Count && other.Summary().State == admin.Succeeded && f.isSameWork(fire, other)
}

// listCompletedTimes returns, sorted, the times in span at which all of its items have succeeded since.
func (f *fireState) listCompletedTimes(span *fires.Fire) (times []record.Time) {
	for _, other := range slices.Concat(f.Fires, f.Others) {
		if other.Through != 0 || other.Fire < span.Fire || other.Fire > span.Through {
			continue
		}
		hasAllItems := other.Count == span.Count
		for item := range span.Results {
			hasAllItems = hasAllItems && other.Results[item].State == admin.Succeeded
		}
		if hasAllItems && f.isSameWork(span, other) || f.isCompleteSuccess(span, other) {
			times = append(times, other.Fire)
		}
	}
	slices.Sort(times)
	return slices.Compact(times)
}

// findOpenRepeat returns an open request that is running fire again, or nil.
func (f *fireState) findOpenRepeat(fire *fires.Fire) *record.Request {
	if rerun := status.FindOpenRerun(f.job.cached.Job, fire); rerun != nil || fire.Request != "" {
		return rerun
	}
	for _, open := range f.job.cached.Job.Requests {
		isRepeat := open.Kind == record.KindBackfill || open.Kind == record.KindTrigger && open.Fire == fire.Fire
		if isRepeat && open.Parameter == "" && open.Fire <= max(fire.Fire, fire.Through) && fire.Fire <= max(open.Fire, open.Through) {
			return open
		}
	}
	return nil
}

// findRerunObstacle returns why admin.Client.Rerun would refuse items of fire, or "".
func (f *fireState) findRerunObstacle(fire *fires.Fire, items record.Items) string {
	switch {
	case fire.Count != f.job.cached.Job.Active.NewestCount().Shards && !f.job.Settings.Broadcast:
		return "the job's shard count has changed"
	case f.job.cached.HasOtherMembers(fire, items):
		return "the job's instances have changed"
	case fire.Request != "" && (!f.job.IsWorkflow() || f.hasTrimmedSteps(fire)): // a workflow's stored run has its parameter too
		if _, err := f.getRequest(fire.Request); err != nil {
			return "its request, which had its parameter, was trimmed"
		}
	}
	return ""
}

func (f *fireState) hasTrimmedSteps(fire *fires.Fire) bool {
	return f.job.IsWorkflow() && f.page.hasTrimmedSteps(f.job, fire.Fire.Time(), fire.Request)
}

// mayRerunAll is false after a rerun. On a live page, the command that repeats completed work would otherwise appear in
// place of the one that the viewer has just run.
func (f *fireState) mayRerunAll(fire *fires.Fire) bool {
	if slices.ContainsFunc(f.Runs, func(run status.Run) bool { return run.Request != f.Request }) {
		return false
	}
	return !f.job.Settings.Continuous && fire.Through == 0 && fire.Summary().State == admin.Succeeded &&
		status.FindOpenRerun(f.job.cached.Job, fire) == nil && f.findRerunObstacle(fire, slices.Sorted(maps.Keys(fire.Results))) == ""
}
