package engine

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// stopCutoffs maps the revision of each open stop of a job to its cutoff on this instance's clock.
type stopCutoffs map[int64]record.Time

// apply returns requests with each stop's Created replaced by its cutoff, which is fixed when the
// instance first sees the stop. The caller's clock therefore does not decide which fires are due.
func (c *stopCutoffs) apply(requests []*record.Request, now record.Time) []*record.Request {
	previous := *c
	*c = nil
	for i, request := range requests {
		if request.MaxCutoff == 0 {
			continue
		}
		if *c == nil {
			*c, requests = stopCutoffs{}, slices.Clone(requests) // the cache owns the original
		}
		stop := *request
		if stop.Created = previous[stop.Rev]; stop.Created == 0 {
			stop.Created = stop.GetCutoff(now)
		}
		(*c)[stop.Rev], requests[i] = stop.Created, &stop
	}
	return requests
}
