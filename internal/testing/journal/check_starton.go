package journal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// listSuccesses returns the fires for which the ledger has a success of every item.
func (j *JobHistory) listSuccesses() []record.Time {
	successCounts, counts := map[record.Time]int{}, map[record.Time]int{}
	for _, result := range j.Ledger {
		if fire := record.At(result.FireTime); result.State == admin.Succeeded {
			successCounts[fire], counts[fire] = successCounts[fire]+1, result.Count
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(counts)), func(fire record.Time) bool { return successCounts[fire] != counts[fire] })
}

// listStartOnRequests returns the one request that the job must get for each success of its upstream. Its id is that of
// the first attempt, so the attempts of any other request are an UnscheduledRun.
func (c *checker) listStartOnRequests() (requests []Request) {
	if c.StartOn == "" {
		return nil
	}
	for _, fire := range c.checkers[c.StartOn].listSuccesses() {
		request := Request{ID: "unrequested-" + fire.String(), Count: cmp.Or(c.Shards, 1), Fires: []time.Time{fire.Time()}}
		if attempts := c.byFire[fire]; len(attempts) > 0 {
			request.ID = attempts[0].Request
		} else if !fire.Time().After(c.Periods[0].After.Add(c.history.getClockTolerance())) {
			continue // it can have succeeded before the job was stored
		}
		requests = append(requests, request)
	}
	return requests
}
