package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Query converts to and from admin.Query, which documents its fields.
type Query struct {
	FireTime time.Time
	Request  string
	Items    []int
	States   []record.State
	Since    time.Time
	Limit    int
}

// ParseRunID is the inverse of record.RunID: it returns the job, and the query that selects the run.
func ParseRunID(id string) (job string, query Query, ok bool) {
	fields := strings.SplitN(id, ":", 4)
	if len(fields) < 3 {
		return "", Query{}, false
	}
	fire, timeErr := time.Parse("20060102T150405Z", fields[1])
	item, itemErr := strconv.Atoi(fields[2])
	return fields[0], Query{FireTime: fire, Items: []int{item}, Request: strings.Join(fields[3:], "")}, timeErr == nil && itemErr == nil
}

func (q *Query) getLimit() int { return cmp.Or(max(q.Limit, 0), 100) }

func (q *Query) matchesFireKey(v record.RunStatus) bool {
	return (q.FireTime.IsZero() || v.Covers(record.At(q.FireTime))) && (q.Request == "" || q.Request == v.Request || q.Request == v.Of)
}

func (q *Query) matchesState(state record.State) bool {
	return len(q.States) == 0 || slices.Contains(q.States, state)
}

func (q *Query) matchesRun(v record.RunStatus, item int) bool {
	return q.matchesFireKey(v) && q.matchesState(v.State) && (len(q.Items) == 0 || record.Items(q.Items).Has(item))
}

func (q *Query) matchesFire(f *fires.Fire) bool {
	if len(q.States) == 0 && q.Since.IsZero() {
		return true
	}
	s := f.Summary()
	return q.matchesState(s.State) && (!s.State.Final() || s.Ended >= record.At(q.Since))
}

// getMinPageTime returns the earliest write time of a page that can match q.
func (q *Query) getMinPageTime() record.Time {
	if q.Since.IsZero() {
		return 0
	}
	return record.At(q.Since.Add(-record.MaxSkew))
}

// ResolveRerun replaces a rerun's id in query with the fire that the rerun repeats.
func (s *Snapshot) ResolveRerun(ctx context.Context, query Query) (Query, error) {
	if query.Request == "" {
		return query, nil
	}
	switch request, _, err := s.reg.ReadRequest(ctx, s.Job.Name, query.Request); {
	case err == nil && request.Kind == record.KindRerun:
		query.Request, query.FireTime = request.Of, request.Fire.Time()
	case err != nil && !errors.Is(err, registry.ErrNoRequest):
		return query, WrapJobError(s.Job.Name, err)
	}
	return query, nil
}
