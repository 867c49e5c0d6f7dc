// Package successes records in bounded space which fires of a job have succeeded.
package successes

import (
	"cmp"
	"maps"
	"math/big"
	"slices"
	"sort"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// The limits on the incomplete fires in a summary, and on the bytes of their item lists.
const maxIncompleteFires, maxIncompleteBytes = 2000, 64 << 10

// Index aggregates results by fire time. A fire has succeeded once each item of one shard count has succeeded for
// it, by the schedule or by any request. A later run can revoke an item's success; see revokesSuccess. An Index is
// not safe for concurrent use.
type Index struct {
	schedule               *timeline.Timeline
	scheduled, unscheduled fireRanges
	incomplete             map[record.Time]*incompleteFire
	updateCount            int64
}

// incompleteFire is a fire time for which some item has not succeeded.
type incompleteFire struct {
	byCount    map[int]*itemSet
	lastUpdate int64
}

type itemSet struct {
	bits big.Int
	size int
}

func (s *itemSet) setItem(item int, included bool) {
	if was := s.bits.Bit(item) == 1; included && !was {
		s.bits.SetBit(&s.bits, item, 1)
		s.size++
	} else if was && !included {
		s.bits.SetBit(&s.bits, item, 0)
		s.size--
	}
}

// BuildTimeline returns every fire of a job, regardless of its shard counts. The oldest known schedule also applies
// to earlier times, which a backfill can run.
func BuildTimeline(active *record.Active) (*timeline.Timeline, error) {
	all := record.Active{}
	if active != nil {
		all = *active
	}
	if all.Past = slices.Clone(all.Past); len(all.Past) > 0 {
		all.Past[0].After = 0
	} else {
		all.Since = 0
	}
	all.Counts = []record.ShardEpoch{{Shards: 1}}
	return timeline.New(&all)
}

// NewIndex returns an index for schedule that starts from summary, which may be nil.
func NewIndex(schedule *timeline.Timeline, summary *record.Successes) *Index {
	b := &Index{schedule: schedule, incomplete: map[record.Time]*incompleteFire{}}
	if summary == nil {
		return b
	}
	b.scheduled, b.unscheduled = slices.Clone(summary.Scheduled), slices.Clone(summary.Extra)
	for _, group := range summary.Unfinished {
		for _, fire := range group.Fires {
			items := b.getItemSet(record.Time(fire), group.Count)
			for _, item := range group.Items {
				items.setItem(item, true)
			}
		}
	}
	for _, u := range b.incomplete {
		u.lastUpdate = 0
	}
	return b
}

func (b *Index) getItemSet(fire record.Time, count int) *itemSet {
	u := b.incomplete[fire]
	if u == nil {
		u = &incompleteFire{byCount: map[int]*itemSet{}}
		b.incomplete[fire] = u
	}
	if u.byCount[count] == nil {
		u.byCount[count] = &itemSet{}
	}
	b.updateCount++
	u.lastUpdate = b.updateCount
	return u.byCount[count]
}

// AddPage adds the results in page. Pages must be added in revision order; a duplicate success is allowed.
func (b *Index) AddPage(page *record.Page) {
	var fire record.Time
	var succeeded bool
	for r := range page.Results() {
		if r.IsSingleItemFire() || r.Item < 0 || r.Item >= page.Count || page.Count > record.MaxShards {
			continue
		}
		if r.Fire != fire {
			fire, succeeded = r.Fire, b.AnySucceeded(r.Fire, r.Fire)
		}
		succeeded = b.addResult(r, page.Count, succeeded)
	}
	b.scheduled, b.unscheduled = b.scheduled.downsample(), b.unscheduled.downsample()
	if len(b.incomplete) > 2*maxIncompleteFires {
		for _, fire := range b.listIncompleteFires()[maxIncompleteFires:] {
			delete(b.incomplete, fire)
		}
	}
}

// addResult returns whether r's fire has succeeded, given whether it had before r.
func (b *Index) addResult(r record.Result, count int, succeeded bool) bool {
	switch {
	case r.Reason == record.ReasonPartial:
	case r.State == record.Succeeded && !succeeded:
		items := b.getItemSet(r.Fire, count)
		if items.setItem(r.Item, true); items.size == count {
			delete(b.incomplete, r.Fire)
			b.insertSuccess(r.Fire)
			return true
		}
	case r.State == record.Succeeded:
	case revokesSuccess(r):
		items := b.getItemSet(r.Fire, count)
		if succeeded {
			b.removeSuccess(r.Fire)
			for item := range count {
				items.setItem(item, true)
			}
		}
		items.setItem(r.Item, false)
		return false
	case !succeeded && !b.isScheduled(r.Fire): // AllSucceeded has no other record of an unscheduled fire
		b.getItemSet(r.Fire, count)
	}
	return succeeded
}

// revokesSuccess reports whether the unsuccessful result r cancels the item's earlier success for the same fire: r
// belongs to a rerun, or its handler may have left partial work.
func revokesSuccess(r record.Result) bool {
	return r.Kind == record.KindRerun || r.State != record.Skipped && (r.State != record.Stopped || r.Started != 0 || r.Recovered)
}

// LacksScheduledFire reports whether the job has a schedule with no fire in [first, last].
func (b *Index) LacksScheduledFire(first, last record.Time) bool {
	return b.schedule.Next(first-1) > last
}

func (b *Index) isScheduled(fire record.Time) bool { return b.schedule.Next(fire-1) == fire }

func (b *Index) insertSuccess(fire record.Time) {
	merged := record.FireRange{int64(fire), int64(fire)}
	if !b.isScheduled(fire) {
		b.unscheduled = slices.Insert(b.unscheduled, b.unscheduled.search(fire), merged)
		return
	}
	from := b.scheduled.search(fire)
	to := from
	if to < len(b.scheduled) && int64(b.schedule.Next(fire)) == b.scheduled[to][0] {
		merged[1] = b.scheduled[to][1]
		to++
	}
	if from > 0 && b.schedule.Next(record.Time(b.scheduled[from-1][1])) == fire {
		from--
		merged[0] = b.scheduled[from][0]
	}
	b.scheduled = slices.Replace(b.scheduled, from, to, merged)
}

// removeSuccess removes fire, which must have succeeded.
func (b *Index) removeSuccess(fire record.Time) {
	if i := b.unscheduled.search(fire); i < len(b.unscheduled) && b.unscheduled[i][0] == int64(fire) {
		b.unscheduled = slices.Delete(b.unscheduled, i, i+1)
		return
	}
	i := b.scheduled.search(fire)
	var rest []record.FireRange
	if first, last := b.scheduled[i][0], int64(b.schedule.Prev(fire-1)); first <= last {
		rest = append(rest, record.FireRange{first, last})
	}
	if first, last := int64(b.schedule.Next(fire)), b.scheduled[i][1]; first != 0 && first <= last {
		rest = append(rest, record.FireRange{first, last})
	}
	b.scheduled = slices.Replace(b.scheduled, i, i+1, rest...)
}

// AnySucceeded reports whether a fire in [first, last] has succeeded.
func (b *Index) AnySucceeded(first, last record.Time) bool {
	if i := b.unscheduled.search(first); i < len(b.unscheduled) && b.unscheduled[i][0] <= int64(last) {
		return true
	}
	i := b.scheduled.search(first)
	if i == len(b.scheduled) || b.scheduled[i][0] > int64(last) {
		return false
	}
	if b.scheduled[i][0] >= int64(first) || b.scheduled[i][1] <= int64(last) {
		return true
	}
	next := b.schedule.Next(first - 1)
	return next != 0 && next <= last
}

// AllSucceeded reports whether every scheduled fire in [first, last] has succeeded. If there is none, it requires at
// least one success and no known incomplete fire.
func (b *Index) AllSucceeded(first, last record.Time) bool {
	if next := b.schedule.Next(first - 1); next != 0 && next <= last {
		i := b.scheduled.search(next)
		return i < len(b.scheduled) && b.scheduled[i][0] <= int64(next) && b.scheduled[i][1] >= int64(b.schedule.Prev(last))
	}
	for fire := range b.incomplete {
		if first <= fire && fire <= last {
			return false
		}
	}
	return b.AnySucceeded(first, last)
}

// IsIncomplete reports whether fire has a result, and some item has not succeeded for it.
func (b *Index) IsIncomplete(fire record.Time) bool { return b.incomplete[fire] != nil }

// LacksSuccess reports whether fire is known not to have succeeded. It can be false for a fire before the exact ranges.
func (b *Index) LacksSuccess(fire record.Time) bool {
	return b.IsIncomplete(fire) || fire >= b.getExactStart() && !b.AnySucceeded(fire, fire)
}

// getExactStart returns the time before which a success outside the schedule may have been dropped.
func (b *Index) getExactStart() record.Time {
	if len(b.unscheduled) <= exactRanges {
		return 0
	}
	return record.Time(b.unscheduled[len(b.unscheduled)-exactRanges][0])
}

// AllSucceededOn is AllSucceeded for a job that has the fire times of another job's schedule. Before the exact ranges,
// it requires only that no fire is incomplete.
func (b *Index) AllSucceededOn(schedule *timeline.Timeline, first, last record.Time) bool {
	if next := schedule.Next(first - 1); next == 0 || next > last {
		return b.AllSucceeded(first, last)
	}
	for fire := range b.incomplete {
		if first <= fire && fire <= last && schedule.Next(fire-1) == fire {
			return false
		}
	}
	for fire := schedule.Next(max(first, b.getExactStart()) - 1); fire != 0 && fire <= last; fire = schedule.Next(fire) {
		if !b.AnySucceeded(fire, fire) {
			return false
		}
	}
	return b.AnySucceeded(first, last)
}

// listIncompleteFires returns the incomplete fires, most recently updated first.
func (b *Index) listIncompleteFires() []record.Time {
	return slices.SortedFunc(maps.Keys(b.incomplete), func(x, y record.Time) int {
		return cmp.Or(cmp.Compare(b.incomplete[y].lastUpdate, b.incomplete[x].lastUpdate), cmp.Compare(y, x))
	})
}

// Summarize returns the stored form of the index, which includes all pages up to rev.
func (b *Index) Summarize(rev int64) *record.Successes {
	summary := &record.Successes{Rev: rev, Scheduled: slices.Clone(b.scheduled), Extra: slices.Clone(b.unscheduled)}
	type groupKey struct {
		count int
		bits  string
	}
	groups, bytes := map[groupKey]int{}, 0
	fires := b.listIncompleteFires()
	for _, fire := range fires[:min(len(fires), maxIncompleteFires)] {
		for count, items := range b.incomplete[fire].byCount {
			k := groupKey{count, string(items.bits.Bytes())}
			i, known := groups[k]
			if !known && bytes > maxIncompleteBytes {
				continue
			}
			if !known {
				group := record.Unfinished{Count: count, Items: items.listItems()}
				i, bytes = len(summary.Unfinished), bytes+len(group.Items.String())+40
				groups[k], summary.Unfinished = i, append(summary.Unfinished, group)
			}
			summary.Unfinished[i].Fires = append(summary.Unfinished[i].Fires, int64(fire))
		}
	}
	return summary
}

func (s *itemSet) listItems() (items record.Items) {
	for item := range s.bits.BitLen() {
		if s.bits.Bit(item) == 1 {
			items = append(items, item)
		}
	}
	return items
}

const (
	// maxRanges limits a list's length. The newest exactRanges are never dropped.
	maxRanges, exactRanges = 1000, 500
	// horizon is how far a full list extends before its newest range.
	horizon = 100 * 24 * time.Hour
)

// fireRanges is sorted and has no overlaps.
type fireRanges []record.FireRange

// search returns the index of the first range that ends at or after t.
func (s fireRanges) search(t record.Time) int {
	return sort.Search(len(s), func(i int) bool { return s[i][1] >= int64(t) })
}

// downsample bounds the list by dropping old ranges whose neighbours are less than a gap apart. A longer window that
// overlaps a dropped range also overlaps a neighbour, so AnySucceeded is unchanged for it. Every day is longer than
// the largest gap.
func (s fireRanges) downsample() fireRanges {
	if len(s) <= maxRanges {
		return s
	}
	const targetLength = maxRanges * 9 / 10 // headroom, so that this does not run for each page
	s = slices.Delete(s, 0, min(len(s)-targetLength, s.search(record.Time(s[len(s)-1][1]).Add(-horizon))))
	for _, gap := range []time.Duration{time.Minute, time.Hour, 22 * time.Hour} {
		kept := s[:1]
		for i := 1; i < len(s); i++ {
			enough := len(kept)+len(s)-i <= targetLength || i >= len(s)-exactRanges
			if enough || s[i+1][0]-kept[len(kept)-1][1] > gap.Milliseconds() {
				kept = append(kept, s[i])
			}
		}
		s = kept
	}
	return slices.Delete(s, 0, max(0, len(s)-targetLength))
}
