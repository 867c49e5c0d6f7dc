package status

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// Fire converts to and from admin.Fire, which documents its fields.
type Fire struct {
	Job               string
	FireTime, Through time.Time
	Fires             int64
	Request           string
	Count             int
	State             record.State
	Tally             map[record.State]int64
	Reason, Message   string
	Recovered         bool
	Started, Ended    time.Time
	DurationMS        int64
	Item              *int
	Members           []string
}

// NewFire summarizes f.
func NewFire(job string, f *fires.Fire) Fire {
	s := f.Summary()
	fire := Fire{
		Job: job, FireTime: f.Fire.Time(), Through: f.Through.Time(), Fires: f.Fires, Request: f.Request, Count: f.Count,
		State: s.State, Tally: s.Tally, Reason: s.Reason, Message: s.Message, Recovered: s.Recovered,
		Started: s.Started.Time(), Ended: s.Ended.Time(),
	}
	if !fire.State.Final() {
		fire.Ended = time.Time{}
	} else if started, ended := f.GetFirstRunTimes(); started != 0 {
		fire.DurationMS = int64(ended - started)
	}
	if f.SingleItem && len(f.Results) == 1 {
		fire.Item = new(f.Item)
	}
	for _, r := range f.Results {
		if r.Member != "" {
			fire.Members = append(fire.Members, r.Member)
		} else if r.State == record.Succeeded { // it is not a broadcast fire
			break
		}
	}
	slices.Sort(fire.Members)
	return fire
}

// ReadFires returns the fires that match query, open ones too, the newest fire time first. With ErrUnreadable it
// returns those of which it could read every result.
func (s *Snapshot) ReadFires(ctx context.Context, query Query) ([]Fire, error) {
	hasRequest := query.Request != ""
	query, err := s.ResolveRerun(ctx, query)
	if err != nil {
		return nil, err
	}
	all, err := s.CollectFires(ctx, query)
	var list []Fire
	for _, f := range slices.Backward(all) {
		if len(list) < query.getLimit() && query.matchesFire(f) && (!hasRequest || f.Request == query.Request) {
			list = append(list, NewFire(s.Job.Name, f))
		}
	}
	return list, err
}

// CollectFires returns, oldest first, a superset of the newest query.Limit fires that match query. Of its errors,
// only ErrUnreadable comes with fires.
func (s *Snapshot) CollectFires(ctx context.Context, query Query) ([]*fires.Fire, error) {
	c := s.newFireCollector(query)
	var unreadable []error
	// Pages are ordered by write time, not by fire time, but no page is written before its fire.
	floor, since, limit := record.Time(0), query.getMinPageTime(), query.getLimit()
	for page, err := range s.pages(ctx, 0, nil) {
		if err != nil {
			return nil, WrapJobError(s.Job.Name, err)
		} else if page.Unreadable != nil {
			unreadable = append(unreadable, page.Unreadable)
			continue
		}
		if page.Written < since {
			floor, since = c.getOldestIncomplete(since), 0
		}
		if page.Written < floor.Add(-record.MaxSkew) || len(c.newest) >= limit && page.Written < c.newest[limit-1].Add(-record.MaxSkew) {
			break
		}
		c.addPage(page.Page)
	}
	return c.listFires(), WrapJobError(s.Job.Name, newUnreadableError(unreadable))
}

// aggregateFires returns the fires that pages have in full, open ones too, oldest first. It does not modify pages.
func (s *Snapshot) aggregateFires(pages []*record.Page) []*fires.Fire {
	if s.Job.Active == nil {
		return nil
	}
	c := s.newFireCollector(Query{})
	for _, page := range pages {
		c.addPage(page)
	}
	return c.listFires()
}

// fireCollector accumulates the fires of one query while the ledger is read.
type fireCollector struct {
	*Snapshot
	query    Query
	timeline *timeline.Timeline
	disabled record.Items // in the current or any earlier period

	index      fires.Index
	isComplete map[fires.Key]bool // true once a fire has all its results
	newest     []record.Time      // times of the complete fires that match query, newest first
}

// newFireCollector returns a collector that has the open runs.
func (s *Snapshot) newFireCollector(query Query) *fireCollector {
	c := &fireCollector{Snapshot: s, query: query, isComplete: map[fires.Key]bool{}}
	if jobTimeline, err := timeline.New(s.Job.Active); err == nil {
		c.timeline = jobTimeline
		for _, period := range s.Job.Active.Periods() {
			c.disabled = append(c.disabled, period.Disabled...)
		}
		slices.Sort(c.disabled)
		c.disabled = slices.Compact(c.disabled)
	}
	open := s.newPage()
	for _, run := range s.OpenRuns {
		open.Add(record.Result{RunStatus: s.getRunStatus(run), Item: run.Item, Started: record.At(run.Started), Ended: record.At(s.Time)})
	}
	c.addPage(open)
	return c
}

// listFires returns the fires that have ended or can still end, oldest first.
func (c *fireCollector) listFires() []*fires.Fire {
	return slices.DeleteFunc(c.index.Fires(), func(f *fires.Fire) bool { return !f.Ended() && !c.hasPendingItem(f) })
}

func (c *fireCollector) addPage(page *record.Page) {
	if isExcluded := func(e record.Entry) bool { return !c.query.matchesFireKey(e.RunStatus) }; slices.ContainsFunc(page.Entries, isExcluded) {
		page.Entries = slices.DeleteFunc(page.Entries, isExcluded)
	}
	for _, f := range c.index.Add(page) {
		complete, seen := c.isComplete[f.Key]
		if complete || f.Through != 0 {
			continue
		}
		if !seen && f.Request == "" && !f.SingleItem && !c.Modes.HasSingleItemFires() && f.Epoch == c.Job.Active.Counts[0].Epoch {
			c.addDisabledSkips(f.Fire)
		}
		if c.isComplete[f.Key] = f.Ended(); f.Ended() && c.query.matchesFire(f) {
			i, _ := slices.BinarySearchFunc(c.newest, f.Fire, func(a, b record.Time) int { return cmp.Compare(b, a) })
			c.newest = slices.Insert(c.newest, i, f.Fire)
		}
	}
}

// addDisabledSkips adds the skips that disabled items store only once they are enabled.
func (c *fireCollector) addDisabledSkips(fire record.Time) {
	page := c.newPage()
	for _, index := range c.disabled {
		if it := c.Items[index]; it != nil && !it.HasEnded(fire) && c.timeline.SkipReason(fire, index) == record.ReasonDisabled {
			page.Add(record.Result{Fire: fire, State: record.Skipped, Reason: record.ReasonDisabled, Item: index, Ended: fire})
		}
	}
	c.index.Add(page)
}

// getOldestIncomplete lowers oldest to the earliest write time of a result that a collected fire lacks.
func (c *fireCollector) getOldestIncomplete(oldest record.Time) record.Time {
	for key, complete := range c.isComplete {
		if !complete && key.Request != "" {
			return 0 // a request's fire time does not bound its run time
		}
		if !complete {
			oldest = min(oldest, key.Fire)
		}
	}
	return oldest
}

// hasPendingItem reports whether some item has not yet reached f. If none has and f lacks results, they were trimmed
// or are in pages that were not read.
func (s *Snapshot) hasPendingItem(f *fires.Fire) bool {
	if f.Request != "" {
		return s.Job.Request(f.Request) != nil
	}
	if s.Modes.HasSingleItemFires() {
		return false // f is a rerun whose single-item fire was not read
	}
	for index, it := range s.Items {
		if _, has := f.Results[index]; !has && f.Epoch == s.Job.Active.Counts[0].Epoch && !it.HasEnded(f.Fire) {
			return true
		}
	}
	return false
}
