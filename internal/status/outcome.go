package status

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
)

// IsFailure reports whether state is one that an item stores as its last failure.
func IsFailure(state record.State) bool {
	return state == record.Failed || state == record.TimedOut || state == record.Interrupted
}

// CachedOutcome returns the newest fire whose outcome is known, or nil: it has ended and was not skipped, or one of
// its items has failed while others are open. If an enabled item has not recovered from a failure, and that fire is
// no failure, it returns the fire of the item's failure instead.
//
// failedItems is those that failed in the fire or have not recovered. It is empty unless the fire is a failure.
func (s *Snapshot) CachedOutcome() (last *Fire, failedItems record.Items) {
	failingItem := -1
	for index := range len(s.Items) {
		if s.isItemFailing(index) {
			if failedItems = append(failedItems, index); failingItem < 0 || s.Items[index].LastFailure.Fire > s.Items[failingItem].LastFailure.Fire {
				failingItem = index
			}
		}
	}
	if f := s.findLastFire(); f != nil {
		last = new(NewFire(s.Job.Name, f))
		if last.State = record.StateCounts(last.Tally).State(); s.Modes.HasSingleItemFires() && failingItem < 0 {
			return last, nil
		}
		if IsFailure(last.State) && !s.Modes.HasSingleItemFires() {
			for item, result := range f.Results {
				if IsFailure(result.State) {
					failedItems = append(failedItems, item)
				}
			}
			slices.Sort(failedItems)
			return last, slices.Compact(failedItems)
		}
	}
	if failingItem >= 0 {
		failure := s.Items[failingItem].LastFailure
		last = &Fire{
			Job: s.Job.Name, FireTime: failure.Fire.Time(), Request: s.getOriginalRequest(failure), Count: len(s.Items),
			State: failure.State, Message: failure.Message, Item: &failingItem,
		}
	}
	return last, failedItems
}

// isItemFailing is admin.Item.IsFailing for an enabled item.
func (s *Snapshot) isItemFailing(index int) bool {
	it := s.Items[index]
	switch {
	case it.LastFailure == nil || s.Job.Active.Disabled.Has(index):
		return false
	case s.Modes.Continuous:
		return s.CountConsecutiveFailures(index) > 0
	}
	return it.LastFailure.Fire > it.LastSuccess
}

// getOriginalRequest returns the request of the fire that failure belongs to, which differs for a cached rerun.
func (s *Snapshot) getOriginalRequest(failure *record.Failure) string {
	if failure.Request == "" {
		return ""
	}
	for page := range s.cachedPages {
		for _, entry := range page.Entries {
			if entry.Request == failure.Request && entry.Kind == record.KindRerun {
				return entry.Of
			}
		}
	}
	return failure.Request
}

// findLastFire decodes only as many pages as it needs, since the console calls it for every job that changes.
func (s *Snapshot) findLastFire() (last *fires.Fire) {
	var newest record.Time // no fire after it has a success or a failure
	for _, it := range s.Items {
		if newest = max(newest, it.LastSuccess); it.LastFailure != nil {
			newest = max(newest, it.LastFailure.Fire)
		}
	}
	var index fires.Index
	for page := range s.cachedPages {
		hasFailure := slices.ContainsFunc(page.Entries, func(entry record.Entry) bool { return IsFailure(entry.State) })
		hasSpanRun := slices.ContainsFunc(page.Entries, func(entry record.Entry) bool { return entry.Through != 0 && entry.State != record.Skipped })
		for _, f := range index.Add(page) {
			// Each item's buffered results are a page, so a Summary after every page would be quadratic in the items.
			if last != nil && f.Fire <= last.Fire || !hasFailure && !f.Ended() || !hasSpanRun && f.Through != 0 {
				continue
			}
			if tally := f.Summary().Tally; f.Ended() && tally[record.Skipped] < int64(len(f.Results)) || IsFailure(tally.State()) {
				last = f
			}
		}
		if last != nil && last.Fire >= newest && last.Ended() {
			break
		}
	}
	return last
}
