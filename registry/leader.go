package registry

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Assign stores each job's new assignment unless the stored one or the job's active has changed. It returns the
// revision of the last write, or zero.
func (t *Term) Assign(ctx context.Context, assignments map[*Job]*record.Assignment) (int64, error) {
	var writes []*etcdkv.Write
	for job, assignment := range assignments {
		u, key := &etcdkv.Write{}, t.reg.assignmentKey(job.Name)
		u.Guard(etcdkv.ModifiedAt(key, job.AssignmentRev), etcdkv.ModifiedAt(t.reg.ConfigKey(job.Name, record.KeyActive), job.ActiveRev))
		u.Put(key, record.Encode(assignment))
		writes = append(writes, u)
	}
	_, rev, err := t.Apply(ctx, writes...)
	return rev, err
}

// RequestCompletion ends a request. Without an Outcome, it only deletes the orphaned parts of a deleted request.
type RequestCompletion struct {
	Job, Request string
	Outcome      *record.Outcome
}

// CompleteRequests replaces each request and its parts with its outcome, unless the request has been rewritten since
// Outcome.Request was read.
func (t *Term) CompleteRequests(ctx context.Context, completions []RequestCompletion) error {
	writes := make([]*etcdkv.Write, len(completions))
	for i, c := range completions {
		u, key := &etcdkv.Write{}, t.reg.RequestKey(c.Job, c.Request)
		u.Delete(t.reg.PartsKey(c.Job)+c.Request+"/", clientv3.WithPrefix())
		if c.Outcome == nil {
			u.Guard(etcdkv.CreatedAt(key, 0))
		} else {
			u.Guard(etcdkv.ModifiedAt(key, c.Outcome.Request.ModRev))
			u.Delete(key)
			u.Put(t.reg.OutcomeKey(c.Job, c.Request), record.Encode(c.Outcome))
		}
		writes[i] = u
	}
	_, _, err := t.Apply(ctx, writes...)
	return err
}
