package status

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// FireDetail is one fire, or all fires of one request, with its runs and reruns. It is immutable.
type FireDetail struct {
	// FireTime is zero for a request that has several fires or none yet. Request is never that of a rerun.
	FireTime time.Time
	Request  string
	// Fires is oldest first. For one time it has the fire, if any item ran it, and the spans of skips that begin there
	// or stand for it.
	Fires []*fires.Fire
	// Others is the fires of other requests, or of the schedule, at the times of Fires.
	Others []*fires.Fire
	// Runs has the open ones first, and includes those whose result a rerun has replaced.
	Runs []Run
}

// ReadFire returns the fire that query's FireTime and Request name, as in admin.RerunOptions. query.Items filters
// only Runs. Of its errors, only ErrUnreadable comes with a result.
func (h *History) ReadFire(ctx context.Context, query Query) (d FireDetail, unreadable error) {
	first, last := h.resolveQuery(&query)
	s, pages, all := h.snapshot, h.listReadablePages(), []*fires.Fire(nil)
	if h.index != nil {
		var err error
		if s, err = h.readPages(ctx, func(entry ledger.IndexEntry) bool { return entry.Overlaps(first, last) }); err != nil {
			return d, err
		}
		pages, unreadable = s.decodeCachedPages()
		all = s.aggregateFires(pages)
	} else if all = h.CachedFires(); s.execution.Truncated && (first > last || !h.isCachedFrom(first)) {
		return d, ErrNotCached
	}
	all = slices.DeleteFunc(MergeSingleItemFires(all), func(f *fires.Fire) bool { return f.Fire > last || max(f.Fire, f.Through) < first })
	fireTime := record.At(query.FireTime)
	if query.Request == "" && !slices.ContainsFunc(all, func(f *fires.Fire) bool { return f.Request == "" }) && len(all) > 0 {
		query.Request = all[len(all)-1].Request
	}
	d = FireDetail{FireTime: query.FireTime, Request: query.Request}
	for _, f := range all {
		switch {
		case f.Request != query.Request:
			d.Others = append(d.Others, f)
		case fireTime == 0 || f.Fire == fireTime || f.Through != 0 && f.Fire < fireTime && fireTime <= f.Through:
			d.Fires = append(d.Fires, f)
		default: // another item ran this fire of a span
			d.Others = append(d.Others, f)
		}
	}
	if slices.ContainsFunc(d.Fires, func(f *fires.Fire) bool { return f.Through == 0 }) {
		d.Fires = slices.DeleteFunc(d.Fires, func(f *fires.Fire) bool { return f.Through != 0 && f.Fire != fireTime })
	}
	if fireTime == 0 && len(d.Fires) == 1 && d.Fires[0].Kind != record.KindBackfill {
		d.FireTime = d.Fires[0].Fire.Time()
	}
	runCount := len(query.Items) // a capacity hint, since a Run is large
	if runCount == 0 && len(d.Fires) > 0 {
		runCount = len(d.Fires[0].Results)
	}
	d.Runs = s.appendFireRuns(make([]Run, 0, runCount), pages, query)
	return d, unreadable
}

// resolveQuery replaces a rerun's id in query with the fire that it repeats. It returns the range of the fire times
// that match, which includes their spans, and is empty if there is none.
func (h *History) resolveQuery(query *Query) (first, last record.Time) {
	if request := h.snapshot.Job.Request(query.Request); request != nil && request.Kind == record.KindRerun {
		query.Request, query.FireTime = request.Of, request.Fire.Time()
	}
	first, last = math.MaxInt64, 0
	var spans []ledger.IndexEntry
	fireTime, hasRun := record.At(query.FireTime), false
	for entry := range h.entries {
		switch {
		case fireTime != 0 && !entry.Overlaps(fireTime, fireTime):
		case entry.IsRerun && entry.Request == query.Request:
			query.Request, query.FireTime = entry.Of, entry.Fire.Time()
			return entry.Fire, entry.Fire
		case query.Request != "" && entry.Request != query.Request:
		case entry.Through != 0:
			spans = append(spans, entry)
		default:
			first, last, hasRun = min(first, entry.Fire), max(last, entry.Fire), hasRun || entry.Request == ""
		}
	}
	for _, span := range spans {
		if !hasRun || span.Fire == fireTime {
			first, last = min(first, span.Fire), max(last, span.Through)
		}
	}
	return first, last
}

// CountCachedEntries counts, by state, the open runs and cached ledger entries at query's FireTime or, without one, of its
// Request.
func (h *History) CountCachedEntries(query Query) record.StateCounts {
	counts, fireTime := record.StateCounts{}, record.At(query.FireTime)
	for entry := range h.entries {
		if entry.Fire == fireTime || fireTime == 0 && (entry.Request == query.Request || entry.Of == query.Request) {
			counts[entry.State]++
		}
	}
	return counts
}

// appendFireRuns appends what CachedRuns returns, except that an empty query.Request selects only the schedule's runs
// and their reruns.
func (s *Snapshot) appendFireRuns(runs []Run, pages []*record.Page, query Query) []Run {
	isSelected := func(v record.RunStatus, item int) bool {
		return query.matchesRun(v, item) && fires.GetKey(record.Result{RunStatus: v}).Request == query.Request
	}
	for _, run := range s.OpenRuns {
		if isSelected(s.getRunStatus(run), run.Item) {
			runs = append(runs, run)
		}
	}
	for _, page := range pages {
		if !slices.ContainsFunc(page.Entries, func(entry record.Entry) bool { return query.matchesFireKey(entry.RunStatus) }) {
			continue
		}
		for r := range page.Results() {
			if isSelected(r.RunStatus, r.Item) {
				runs = append(runs, NewRun(s.Job.Name, page, r))
			}
		}
	}
	return runs
}

// FindReplacement returns the result that counts for the item and fire of run in place of run's own: that of its newest
// rerun or, if run is not a success, a later success of another request with the same fire time and count.
func (d *FireDetail) FindReplacement(run Run, isSameWork func(a, b *fires.Fire) bool) (replacement record.Result, isReplaced bool) {
	fireTime := record.At(run.FireTime)
	if !d.FireTime.IsZero() {
		fireTime = record.At(d.FireTime)
	}
	index, _ := slices.BinarySearchFunc(d.Fires, fireTime, func(f *fires.Fire, t record.Time) int { return cmp.Compare(f.Fire, t) })
	if index == len(d.Fires) || d.Fires[index].Fire != fireTime || d.Fires[index].Through != 0 {
		return replacement, false
	}
	f := d.Fires[index]
	replacement, hasResult := f.Results[run.Item]
	for _, other := range d.Others {
		if replacement.State != record.Succeeded && IsLaterSuccess(f, other, run.Item) && isSameWork(f, other) {
			replacement = other.Results[run.Item]
		}
	}
	return replacement, hasResult && replacement.Request != run.Request
}
