package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// selectRerun returns the fire that options name, and those of its items that are to run again.
func (c *Client) selectRerun(ctx context.Context, snapshot *status.Snapshot, options RerunOptions) (*fires.Fire, record.Items, error) {
	job := snapshot.Job
	query, err := snapshot.ResolveRerun(ctx, status.Query{Request: options.Request, FireTime: options.FireTime, Limit: 1000})
	if err != nil {
		return nil, nil, err
	}
	all, unreadable := snapshot.CollectFires(ctx, query)
	if isFatalReadError(unreadable) {
		return nil, nil, unreadable
	}
	hasTime := !query.FireTime.IsZero()
	if len(all) == 0 && unreadable == nil && workflowstore.IsWorkflow(job.Active) {
		page, err := c.readStoredRuns(ctx, job.Name, query.FireTime, query.Request)
		if err != nil {
			return nil, nil, err
		}
		var index fires.Index
		all = index.Add(page)
	}
	all = status.MergeSingleItemFires(slices.DeleteFunc(all, func(f *fires.Fire) bool {
		return f.SingleItem && !f.Results[f.Item].State.Final() && f.Results[f.Item].Kind != record.KindRerun // its first run is open
	}))
	candidates := slices.DeleteFunc(slices.Clone(all), func(f *fires.Fire) bool { return options.Request != "" && f.Request != query.Request })
	if hasTime {
		slices.SortStableFunc(candidates, func(a, b *fires.Fire) int { return compareRerunPreference(job, a, b) })
	}
	var preferred *fires.Fire
	for _, fire := range slices.Backward(candidates) {
		state := fire.Summary().State
		isSearch := !hasTime && (query.Request == "" || fire.Kind == record.KindBackfill)
		switch {
		case isSearch && unreadable != nil:
			return nil, nil, fmt.Errorf("%w; or name the fire to run again", unreadable)
		case fire.Through != 0, isSearch && (!state.Final() || !options.All && state == Skipped):
			continue
		}
		items, err := c.getRerunItems(ctx, job, fire, all, options.All)
		if err != nil || len(items) > 0 || !state.Final() {
			return fire, items, err
		}
		if !isSearch {
			preferred = cmp.Or(preferred, fire)
		}
	}
	switch {
	case preferred != nil:
		return preferred, nil, nil
	case hasTime && len(candidates) > 0:
		return nil, nil, status.WrapJobError(job.Name, fmt.Errorf("the fire at %v was skipped by every item; backfill it instead", record.At(query.FireTime)))
	}
	return nil, nil, cmp.Or(unreadable, status.WrapJobError(job.Name, fmt.Errorf("found nothing to run again: %w", ErrNoFire)))
}

// compareRerunPreference orders fires that have the same fire time. The greatest has the current
// shard count, is no trigger, has the most items, and ended last.
func compareRerunPreference(job *registry.Job, a, b *fires.Fire) int {
	getRank := func(f *fires.Fire) int {
		switch {
		case f.Count != job.Active.Shards:
			return 0
		case f.Kind == record.KindTrigger:
			return 1
		}
		return 2
	}
	return cmp.Or(cmp.Compare(getRank(a), getRank(b)), cmp.Compare(a.Total, b.Total), cmp.Compare(a.Summary().Ended, b.Summary().Ended))
}

// getRerunItems returns the items of fire that have ended. Unless includeSucceeded is set, it omits
// those that succeeded in fire, or later in one of others with the same time, count and parameter.
func (c *Client) getRerunItems(ctx context.Context, job *registry.Job, fire *fires.Fire, others []*fires.Fire, includeSucceeded bool) (record.Items, error) {
	if includeSucceeded {
		return newItemSet(slices.DeleteFunc(slices.Collect(maps.Keys(fire.Results)), func(item int) bool { return !fire.Results[item].State.Final() })), nil
	}
	var readErr error
	items := status.ListRerunItems(fire, others, func(a, b *fires.Fire) bool {
		same, err := status.HaveSameParameter(job, a, b, func(id string) (*record.Request, error) {
			request, _, err := c.registry().ReadRequest(ctx, job.Name, id)
			return request, err
		})
		readErr = cmp.Or(readErr, err)
		return same
	})
	return items, status.WrapJobError(job.Name, readErr)
}
