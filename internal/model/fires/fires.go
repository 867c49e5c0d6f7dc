// Package fires aggregates the ledger's per-item results into fires.
package fires

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Key names a fire. A rerun has the key of the fire that it repeats.
type Key struct {
	Fire    record.Time
	Through record.Time // set for a span of skipped fires
	Request string      // empty for the schedule
	// SingleItem is set for a continuous or fixed-delay run, which is a fire of Item alone.
	SingleItem bool
	Item       int
}

// GetKey returns the key of the fire that r belongs to. For the rerun of a single-item fire, which r does not tell
// from that of a shared one, it returns the shared key.
func GetKey(r record.Result) Key {
	switch {
	case r.IsSingleItemFire():
		return Key{Fire: r.Fire, SingleItem: true, Item: r.Item}
	case r.Kind == record.KindRerun:
		return Key{Fire: r.Fire, Through: r.Through, Request: r.Of}
	}
	return Key{Fire: r.Fire, Through: r.Through, Request: r.Request}
}

// Fire holds the results of one fire, or of one span.
type Fire struct {
	Key
	Fires int64 // in a span; zero if unknown
	Kind  record.Kind
	Epoch int64
	Count int
	Total int // the number of items that run the fire

	// Results has each item's newest result, also where that is a span which covers the fire.
	Results map[int]record.Result

	// firstStarted and firstEnded bound the runs that are not reruns. They are zero if none of those has started.
	firstStarted, firstEnded record.Time
}

// GetFirstRunTimes returns the first start and the last end of the fire without its reruns, which can be any time
// later. If only reruns have started, it returns their times.
func (f *Fire) GetFirstRunTimes() (started, ended record.Time) {
	if f.firstStarted != 0 {
		return f.firstStarted, f.firstEnded
	}
	s := f.Summary()
	return s.Started, s.Ended
}

func (f *Fire) addFirstRunTimes(started, ended record.Time) {
	if started != 0 {
		f.firstStarted, f.firstEnded = min(cmp.Or(f.firstStarted, started), started), max(f.firstEnded, ended)
	}
}

// Join adds the single-item fire other to f, which has the same time.
func (f *Fire) Join(other *Fire) {
	f.Results[other.Item] = other.Results[other.Item]
	f.Total++
	f.addFirstRunTimes(other.firstStarted, other.firstEnded)
}

// Ended reports whether every item has a result. A span always has ended.
func (f *Fire) Ended() bool { return f.Through != 0 || len(f.Results) >= f.Total }

// Summary is the aggregate outcome of a fire.
type Summary struct {
	State           record.State // Running or Unknown until the fire has ended
	Tally           record.StateCounts
	Reason, Message string // of the first item that is in the worst state
	Started, Ended  record.Time
	Recovered       bool
}

// Summary aggregates the fire's results.
func (f *Fire) Summary() Summary {
	s, succeededCount := Summary{Tally: record.StateCounts{}}, int64(0)
	for _, r := range f.Results {
		if r.State == record.Succeeded { // the common state, counted without a map lookup
			succeededCount++
		} else {
			s.Tally[r.State]++
		}
		if r.Started != 0 && (s.Started == 0 || r.Started < s.Started) {
			s.Started = r.Started
		}
		s.Ended, s.Recovered = max(s.Ended, r.Ended), s.Recovered || r.Recovered
	}
	if succeededCount > 0 {
		s.Tally[record.Succeeded] = succeededCount
	}
	first := -1
	if s.State = s.Tally.State(); s.State != record.Succeeded {
		for item, r := range f.Results {
			if r.State == s.State && (first < 0 || item < first) {
				first, s.Reason, s.Message = item, r.Reason, r.Message
			}
		}
	}
	if s.Message != "" && f.Count > 1 {
		s.Message = fmt.Sprintf("item %d: %s", first, s.Message)
	}
	if !f.Ended() {
		if s.Ended = 0; s.State != record.Unknown {
			s.State = record.Running
		}
	}
	return s
}

// Index aggregates one job's pages, in any order. Add is idempotent. The zero value is empty. It is not safe for
// concurrent use.
type Index struct {
	points map[Key]*Fire // the fires that are not spans
	spans  map[Key]*Fire
}

// Add indexes page, and returns the fires and spans that it changed.
func (b *Index) Add(page *record.Page) []*Fire {
	var changed, covered []*Fire // covered is the fires inside last, if that is a span
	var last *Fire
	for r := range page.Results() {
		key := GetKey(r)
		if own := (Key{Fire: r.Fire, SingleItem: true, Item: r.Item}); r.Kind == record.KindRerun && r.Of == "" && b.points[own] != nil {
			key = own
		}
		if last == nil || last.Key != key {
			last = b.getOrCreateFire(key, page)
			covered = b.listCoveredFires(last)
			changed = append(append(changed, last), covered...)
		}
		if r.Kind != record.KindRerun {
			last.Kind, last.Fires, last.Total = r.Kind, r.Fires, cmp.Or(r.Total, page.Count)
		}
		last.mergeResult(r)
		for _, point := range covered {
			point.mergeResult(r)
		}
	}
	changed = slices.DeleteFunc(changed, func(f *Fire) bool { return len(f.Results) == 0 }) // adoptRerun removed it
	slices.SortFunc(changed, compareFires)
	return slices.Compact(changed)
}

// listCoveredFires returns nil unless span is a span.
func (b *Index) listCoveredFires(span *Fire) (covered []*Fire) {
	if span.Through == 0 {
		return nil
	}
	for _, point := range b.points {
		if span.covers(point) {
			covered = append(covered, point)
		}
	}
	return covered
}

func (b *Index) getOrCreateFire(key Key, page *record.Page) *Fire {
	if b.points == nil {
		b.points, b.spans = map[Key]*Fire{}, map[Key]*Fire{}
	}
	set := b.points
	if key.Through != 0 {
		set = b.spans
	}
	f := set[key]
	if f == nil {
		f = &Fire{Key: key, Epoch: page.Epoch, Count: page.Count, Total: page.Count, Results: map[int]record.Result{}}
		set[key] = f
		for _, span := range b.spans {
			span.copyResultsTo(f)
		}
		if key.SingleItem {
			b.adoptRerun(f)
		}
	}
	return f
}

// adoptRerun moves the result of a rerun that was added before the single-item fire f, and thus under the shared key.
func (b *Index) adoptRerun(f *Fire) {
	shared := b.points[Key{Fire: f.Fire}]
	if shared == nil || shared.Results[f.Item].Kind != record.KindRerun {
		return
	}
	f.mergeResult(shared.Results[f.Item])
	delete(shared.Results, f.Item)
	for _, r := range shared.Results {
		if r.Through == 0 { // it is not merely a copy from a span
			return
		}
	}
	clear(shared.Results)
	delete(b.points, shared.Key)
}

// mergeResult keeps the result with the higher precedence: a rerun's, then the fire's own, then a span's.
func (f *Fire) mergeResult(r record.Result) {
	precedence := func(r record.Result) int {
		switch {
		case r.Kind == record.KindRerun:
			return 2
		case r.Through == 0:
			return 1
		}
		return 0
	}
	if r.Kind != record.KindRerun {
		f.addFirstRunTimes(r.Started, r.Ended)
	}
	if old, has := f.Results[r.Item]; !has || cmp.Or(cmp.Compare(precedence(r), precedence(old)), cmp.Compare(r.Ended, old.Ended)) > 0 {
		f.Results[r.Item] = r
	}
}

func (f *Fire) covers(point *Fire) bool {
	return point.Through == 0 && !point.SingleItem && f.Request == point.Request && f.Fire <= point.Fire && point.Fire <= f.Through
}

// copyResultsTo copies the results of the span f to point if f covers it.
func (f *Fire) copyResultsTo(point *Fire) {
	if f.covers(point) {
		for _, r := range f.Results {
			point.mergeResult(r)
		}
	}
}

func compareFires(a, b *Fire) int {
	return cmp.Or(cmp.Compare(a.Fire, b.Fire), cmp.Compare(a.Through, b.Through), cmp.Compare(a.Request, b.Request), cmp.Compare(a.Item, b.Item))
}

// Fires returns the fires, oldest first, with each span that has a fire which no item ran.
func (b *Index) Fires() []*Fire {
	points := slices.SortedFunc(maps.Values(b.points), compareFires)
	all := slices.Clone(points)
	for _, span := range b.spans {
		inside := int64(0)
		first, _ := slices.BinarySearchFunc(points, span.Fire, func(f *Fire, t record.Time) int { return cmp.Compare(f.Fire, t) })
		for _, point := range points[first:] {
			if point.Fire > span.Through {
				break
			}
			if span.covers(point) {
				inside++
			}
		}
		if span.Fires == 0 || inside < span.Fires {
			all = append(all, span)
		}
	}
	slices.SortFunc(all, compareFires)
	return all
}
