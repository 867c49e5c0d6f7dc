package status

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// ListQuery selects consecutive fires. A span of skipped fires has the time of its first.
type ListQuery struct {
	// The list has the fires at and before Bound or, with IsAscending, at and after it.
	Bound       record.Time
	IsAscending bool
	States      []record.State // empty: all
	// Limit counts fire times, so that the fires which share one are on the same page.
	Limit int
}

func (q *ListQuery) includes(fire record.Time) bool {
	return fire == q.Bound || fire > q.Bound == q.IsAscending
}

// FireList is the result of a ListQuery.
type FireList struct {
	// Fires has the nearest to the bound first. The single-item fires that share a time are one fire.
	Fires []Fire
	// HasMore is set if a fire past the last one matches.
	HasMore bool

	timeCount int
}

// add appends those of candidates, which are oldest first, that match q and isSelected.
func (l *FireList) add(job string, candidates []*fires.Fire, q *ListQuery, isSelected func(record.Time) bool) {
	candidates = MergeSingleItemFires(candidates)
	if !q.IsAscending {
		slices.Reverse(candidates)
	}
	for _, f := range candidates {
		if !isSelected(f.Fire) {
			continue
		}
		isNewTime := len(l.Fires) == 0 || record.At(l.Fires[len(l.Fires)-1].FireTime) != f.Fire
		if len(q.States) > 0 && !slices.Contains(q.States, f.Summary().State) {
			continue
		} else if isNewTime && l.timeCount == q.Limit {
			l.HasMore = true
			return
		} else if isNewTime {
			l.timeCount++
		}
		l.Fires = append(l.Fires, NewFire(job, f))
	}
}

// ListFires returns the fires that match q, open ones too. Of its errors, only ErrUnreadable comes with fires.
func (h *History) ListFires(ctx context.Context, q ListQuery) (list FireList, unreadable error) {
	job := h.snapshot.Job.Name
	if h.index == nil {
		list.add(job, h.CachedFires(), &q, func(fire record.Time) bool { return q.includes(fire) && h.isCachedFrom(fire) })
		if !q.IsAscending && len(q.States) == 0 && list.timeCount == q.Limit && q.Limit > 0 {
			list.HasMore = list.HasMore || h.snapshot.execution.Truncated // the cache has evicted an older fire
		}
		if q.IsAscending && !h.isCachedFrom(q.Bound) || !q.IsAscending && !list.HasMore && h.snapshot.execution.Truncated {
			return FireList{}, ErrNotCached
		}
		return list, nil
	}
	ends := h.listCandidates(&q)
	times := slices.Sorted(maps.Keys(ends))
	if !q.IsAscending {
		slices.Reverse(times)
	}
	// A candidate can fail to match, as after a successful rerun, so the batches grow.
	for size := q.Limit + 1; len(times) > 0 && !list.HasMore; size *= 2 {
		batch := slices.Sorted(slices.Values(times[:min(size, len(times))]))
		times = times[len(batch):]
		s, err := h.readPages(ctx, newOverlapFilter(batch, ends))
		if err != nil {
			return FireList{}, err
		}
		var pages []*record.Page
		pages, unreadable = s.decodeCachedPages()
		list.add(job, s.aggregateFires(pages), &q, func(fire record.Time) bool {
			_, isInBatch := slices.BinarySearch(batch, fire)
			return isInBatch
		})
	}
	return list, unreadable
}

// listCandidates returns a superset of the times of the fires that match q, each with the end of its longest span.
func (h *History) listCandidates(q *ListQuery) map[record.Time]record.Time {
	// A fire is open, or has the skip of a disabled item, without any entry in that state.
	endedThrough := record.Time(math.MaxInt64)
	if slices.ContainsFunc(q.States, func(state record.State) bool { return !state.Final() || state == record.Skipped }) {
		for _, it := range h.snapshot.Items {
			endedThrough = min(endedThrough, it.GetEndedThrough())
		}
	}
	isInSpan := func(ledger.IndexEntry) bool { return false }
	if slices.Contains(q.States, record.Skipped) { // a fire can have that state from a span that begins earlier
		spanEnds := map[record.Time]record.Time{}
		for entry := range h.entries {
			if entry.Through != 0 {
				spanEnds[entry.Fire] = max(spanEnds[entry.Fire], entry.Through)
			}
		}
		isInSpan = newOverlapFilter(slices.Sorted(maps.Keys(spanEnds)), spanEnds)
	}
	ends := map[record.Time]record.Time{}
	for entry := range h.entries {
		mayMatch := len(q.States) == 0 || slices.Contains(q.States, entry.State) || !entry.State.Final() || entry.Fire > endedThrough
		if q.includes(entry.Fire) && (mayMatch || isInSpan(entry)) {
			ends[entry.Fire] = max(ends[entry.Fire], entry.Fire, entry.Through)
		}
	}
	return ends
}

// newOverlapFilter matches the entries that overlap a range from one of starts, which are sorted, through its end.
func newOverlapFilter(starts []record.Time, ends map[record.Time]record.Time) func(ledger.IndexEntry) bool {
	maxEnds := make([]record.Time, len(starts)) // of the ranges up to each index
	for i, start := range starts {
		maxEnds[i] = max(ends[start], maxEnds[max(i-1, 0)])
	}
	return func(entry ledger.IndexEntry) bool {
		count, _ := slices.BinarySearchFunc(starts, max(entry.Fire, entry.Through)+1, cmp.Compare)
		return count > 0 && maxEnds[count-1] >= entry.Fire
	}
}
