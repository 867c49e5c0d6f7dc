package console

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// caller is a workflow's run above the fire on a page.
type caller struct{ admin.Caller }

// Fire returns the identifying fields of the caller's fire.
func (c caller) Fire() admin.Fire {
	return admin.Fire{Job: c.Workflow, FireTime: c.FireTime, Request: c.Request}
}

func (c caller) isUnsuccessful() bool { return c.State.Final() && c.State != admin.Succeeded }

// findCallers is admin.Client.Callers from the cache. request is the original request of the fire, not a rerun's.
func (p *page) findCallers(j *job, fireTime time.Time, request string) (callers []caller) {
	source := workflowstore.CallerSource{
		ListSites: func(job, _ string) []workflowstore.CallSite { return p.snapshot.relations.listCallSites(job) },
		ListHeads: p.listHeads,
	}
	for _, found := range source.FindCallers(j.Name, record.At(fireTime), request) {
		c := admin.Caller{Workflow: found.Workflow, Step: found.Step, FireTime: fireTime, Request: found.Head.Origin, State: found.Head.State}
		if fire := p.snapshot.byName[c.Workflow].findRecentFire(fireTime, c.Request); fire != nil {
			c.State = fire.State // a head has no state of a run that ended without its driver
		}
		callers = append(callers, caller{c})
	}
	return callers
}

// listHeads returns the heads of a workflow's runs that have the fire time.
func (p *page) listHeads(workflow string, fire record.Time) []*workflowstore.Head {
	j := p.snapshot.byName[workflow]
	if j == nil {
		return nil
	}
	return workflowstore.Store{Registry: p.view.reg}.DecodeHeads(workflow, fire, j.execution.Extras)
}

// hasTrimmedSteps reports whether j is a workflow whose fire cannot be resumed, because its steps are no longer stored.
func (p *page) hasTrimmedSteps(j *job, fireTime time.Time, request string) bool {
	fire := record.At(fireTime)
	return fire <= workflowstore.Store{Registry: p.view.reg}.DecodeTrimWatermark(j.Name, j.execution.Extras) &&
		!slices.ContainsFunc(p.listHeads(j.Name, fire), func(head *workflowstore.Head) bool { return head.Origin == request })
}

// findRecentFire returns the cached fire with the time and the original request, or nil.
func (j *job) findRecentFire(fireTime time.Time, request string) *recentFire {
	recent := j.Recent()
	if i := slices.IndexFunc(recent, func(f recentFire) bool { return f.FireTime.Equal(fireTime) && f.Request == request }); i >= 0 {
		return &recent[i]
	}
	return nil
}
