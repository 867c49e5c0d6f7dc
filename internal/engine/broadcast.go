package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// addMembers sets the fields of in that only a broadcast job has.
func (r *configReconciler) addMembers(ctx context.Context, in *jobconfig.Input, job *registry.Job) (err error) {
	servers := r.cache.Servers()
	members := servers.ListMembers(job.Name, jobconfig.Preview(in.Keys, cmp.Or(job.Active, &record.Active{})))
	if members == nil {
		return nil
	}
	if !servers.IsOlderThanMembers(job) {
		in.Members, in.MembersRev = members, servers.Rev
	}
	if job.Active != nil {
		in.Postponement, err = itemstore.ReadPostponement(ctx, r.Registry, job, in.Now)
	}
	return err
}

// isBroadcast reports whether the named job is a broadcast job, whose merge any change of the cache can affect.
func (r *configReconciler) isBroadcast(name string) bool {
	job, _ := r.cache.Job(name)
	return job.Active != nil && job.Active.Modes().Broadcast
}

// getRecheckDelay returns how long after a merge at mergedAt a job with a pending count must be merged again.
func (r *configReconciler) getRecheckDelay(job *registry.Job, mergedAt record.Time) time.Duration {
	if at := jobconfig.GetPostponeTime(job.Active, timeline.Offset(r.Registry.Namespace(), job.Name, job.Active)); at > mergedAt {
		return min(at.Sub(r.nowMillis()), reshardRecheckInterval)
	}
	return reshardRecheckInterval
}
