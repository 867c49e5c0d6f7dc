package registry

import (
	"context"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// StartOnKey returns the key of a job's record.StartOnState.
func (r *Registry) StartOnKey(job string) string { return r.ExecutionKey(job) + "start-on" }

// StartOnPositionKey returns the key of job's position in the ledger of upstream; with an empty job, the prefix of all
// such positions.
func (r *Registry) StartOnPositionKey(upstream, job string) string {
	return r.ExecutionKey(upstream) + "followers/" + record.StartOnFollowerPrefix + job
}

// updateStartOn adds to write the deletion of job's start-on state, if next removes or changes its upstream
// job. Declaring that upstream job again would otherwise start the job for each success in between. With
// keepsState the upstream job has only been renamed, and the state continues under its other name.
func (r *Registry) updateStartOn(ctx context.Context, write *etcdkv.Write, job *Job, next *record.Active, keepsState bool) error {
	if job.Active == nil || job.Active.StartOn() == "" || job.Active.StartOn() == next.StartOn() {
		return nil
	}
	key := r.StartOnKey(job.Name)
	if !keepsState {
		upstream, err := r.ResolveName(ctx, job.Active.StartOn())
		write.Delete(key)
		write.Delete(r.StartOnPositionKey(upstream, job.Name))
		return err
	}
	found, _, err := r.KV.Read(ctx, etcdkv.Key(key))
	if err != nil || len(found[0]) == 0 {
		return err
	}
	if state, err := etcdkv.Decode[record.StartOnState](found[0][0]); err == nil { // the job's follower reports an unreadable one
		state.Upstream = next.StartOn()
		write.Guard(etcdkv.ModifiedAt(key, found[0][0].ModRevision))
		write.Put(key, record.Encode(state))
	}
	return nil
}
