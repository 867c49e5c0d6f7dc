package status

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Run converts to and from admin.Run, which documents its fields.
type Run struct {
	ID, Job                   string
	Item, Count               int
	FireTime, Through         time.Time
	Fires                     int64
	Request                   string
	State                     record.State
	Reason, Message, Instance string
	Attempts                  int
	Recovered                 bool
	Started, Ended, RetryAt   time.Time
	QueuedFor, Member         string
}

// NewRun returns the run of result r, which is in page.
func NewRun(job string, page *record.Page, r record.Result) Run {
	return Run{
		ID: r.GetRunID(job), Job: job, Item: r.Item, Count: page.Count,
		FireTime: r.Fire.Time(), Through: r.Through.Time(), Fires: r.Fires, Request: r.Request,
		State: r.State, Reason: r.Reason, Message: r.Message, Instance: page.Instance, Attempts: r.Attempts, Recovered: r.Recovered,
		Started: r.Started.Time(), Ended: r.Ended.Time(), Member: r.Member,
	}
}

// ReadRuns returns the open and the ended runs that match query, the most recent first. query.Items must be sorted.
// With ErrUnreadable it returns those that it could read.
func (s *Snapshot) ReadRuns(ctx context.Context, query Query) ([]Run, error) {
	var ended []Run
	var unreadable []error
	var err error
	orderedCount := 0
	for page, readErr := range s.pages(ctx, query.getMinPageTime(), nil) {
		if err = readErr; err != nil {
			break
		} else if page.Unreadable != nil {
			unreadable = append(unreadable, page.Unreadable)
			continue
		}
		previousCount := len(ended)
		if ended = s.appendEndedRuns(ended, page.Page, &query); !page.Unordered {
			orderedCount += len(ended) - previousCount
		}
		if orderedCount >= query.getLimit() {
			break
		}
	}
	slices.SortFunc(ended, func(a, b Run) int {
		return cmp.Or(b.Ended.Compare(a.Ended), b.FireTime.Compare(a.FireTime), a.Item-b.Item)
	})
	runs := append(s.filterOpenRuns(&query), ended...)
	return runs[:min(len(runs), query.getLimit())], WrapJobError(s.Job.Name, cmp.Or(err, newUnreadableError(unreadable)))
}

// CachedRuns returns all cached runs that match query, the open ones first. query.Items must be sorted.
func (s *Snapshot) CachedRuns(query Query) []Run {
	runs := s.filterOpenRuns(&query)
	for page := range s.cachedPages {
		runs = s.appendEndedRuns(runs, page, &query)
	}
	return runs
}

func (s *Snapshot) filterOpenRuns(query *Query) []Run {
	return slices.DeleteFunc(slices.Clone(s.OpenRuns), func(run Run) bool { return !query.matchesRun(s.getRunStatus(run), run.Item) })
}

func (s *Snapshot) appendEndedRuns(runs []Run, page *record.Page, query *Query) []Run {
	for r := range page.Results() {
		if query.matchesRun(r.RunStatus, r.Item) && r.Ended >= record.At(query.Since) {
			runs = append(runs, NewRun(s.Job.Name, page, r))
		}
	}
	return runs
}
