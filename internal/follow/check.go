package follow

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// The ledger alone does not end every fire. A disabled item writes its skips only when it is enabled, and a job or a
// request can be deleted before it completes. So a stream that stays open is checked against the config and the
// items, with exponential backoff.
const (
	minCheckInterval  = 500 * time.Millisecond
	itemCheckInterval = 16 * time.Second // above this interval, a check also reads the items
	maxCheckInterval  = time.Minute

	maxTime = record.Time(math.MaxInt64)
)

func (b *fireAggregator) scheduleCheck(s *stream, now time.Time, interval time.Duration) {
	s.checkInterval, s.checkAt = interval, now.Add(interval)
	b.updateNextCheck(s)
}

func (b *fireAggregator) updateNextCheck(s *stream) {
	if b.nextCheck.IsZero() || s.checkAt.Before(b.nextCheck) {
		b.nextCheck = s.checkAt
	}
}

// checkStreams checks each open stream whose checkAt has passed.
func (b *fireAggregator) checkStreams(ctx context.Context, reg *registry.Registry, now time.Time) error {
	var due []*stream
	var sources []ledger.Source
	b.nextCheck = time.Time{}
	for _, s := range b.streams {
		switch {
		case s.openCount == 0 && len(s.spans) == 0:
			s.checkAt = time.Time{}
		case s.checkAt.After(now.Add(minCheckInterval / 4)): // streams that are nearly due share the read
			b.updateNextCheck(s)
		default:
			due, sources = append(due, s), append(sources, s.Source)
			b.scheduleCheck(s, now, min(2*s.checkInterval, maxCheckInterval))
		}
	}
	states, rev, err := ledger.ReadSources(ctx, reg, sources)
	if err != nil {
		return err
	}
	for i, s := range due {
		switch active := states[i].Active; {
		case states[i].Deleted:
			b.setCloseWatermark(s, closeWatermark{rev, maxTime})
		case active != nil && s.openCount > 0 && (len(active.Disabled) > 0 || s.checkInterval > itemCheckInterval):
			if err := b.checkItems(ctx, reg, s, active); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkItems ends the fires of s that get no more results from the job's items.
func (b *fireAggregator) checkItems(ctx context.Context, reg *registry.Registry, s *stream, active *record.Active) error {
	query := itemstore.Query{Job: s.Job, Count: active.Counts[0]}
	if s.checkInterval <= itemCheckInterval {
		query.Items = active.Disabled
	}
	items, rev, err := itemstore.Read(ctx, reg, query)
	if err != nil {
		return err
	}
	if b.addDisabledSkips(s, active, items[0]); query.Items == nil {
		b.setCloseWatermark(s, closeWatermark{rev, getCompletedThrough(items[0], query.Count)})
	}
	return nil
}

// setCloseWatermark keeps an existing watermark, whose revision is reached sooner.
func (b *fireAggregator) setCloseWatermark(s *stream, c closeWatermark) {
	if _, waits := b.closeWatermarks[s]; !waits {
		b.closeWatermarks[s] = c
	}
}

// addDisabledSkips adds the skips that each disabled item will write when it is enabled. Their Through is maxTime.
func (b *fireAggregator) addDisabledSkips(s *stream, active *record.Active, items map[int]*itemstore.Item) {
	jobTimeline, err := timeline.New(active)
	if err != nil {
		return
	}
	members := active.GetMembers(active.Counts[0].Epoch)
	for _, p := range s.fires {
		if p.ended || p.Epoch != active.Counts[0].Epoch {
			continue
		}
		for _, item := range active.Disabled {
			_, has := p.Results[item]
			if reason := jobTimeline.SkipReason(p.fireTime(), item); !has && reason != "" && item < p.Count && !hasReachedFire(items[item], p.fireTime()) {
				skip := record.Result{Item: item, Fire: p.fireTime(), Through: maxTime, State: record.Skipped, Reason: reason}
				if item < len(members) {
					skip.Member = members[item]
				}
				p.Results[item] = skip
			}
		}
		b.endIfComplete(p, b.readRev+1)
	}
}

// hasReachedFire reports whether the item writes its own result for fire, as it does if it started the fire before
// its holder observed that it is disabled.
func hasReachedFire(it *itemstore.Item, fire record.Time) bool {
	return it.Cursor >= fire || slices.ContainsFunc(it.Open, func(run record.Run) bool { return run.Request == "" && run.Fire == fire })
}

// getCompletedThrough returns the newest scheduled fire for which no item will write another result.
func getCompletedThrough(items map[int]*itemstore.Item, count record.ShardEpoch) record.Time {
	through := maxTime
	for _, it := range items {
		through = min(through, ledger.GetFlushedThrough(it))
	}
	return max(through, count.After)
}
