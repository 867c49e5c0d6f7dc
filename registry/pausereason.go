package registry

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

func (r *Registry) pauseReasonKey(job string) string { return r.ExecutionKey(job) + "pause-reason" }

// ReadPauseReason returns why a job was paused automatically, or nil if it is not paused or an operator has written
// the paused key since. rev is the revision of the last automatic pause, even if that has ended, or zero.
func (r *Registry) ReadPauseReason(ctx context.Context, job string) (reason *record.PauseReason, rev int64, err error) {
	found, _, err := r.KV.Read(ctx, etcdkv.Key(r.pauseReasonKey(job)), etcdkv.Key(r.ConfigKey(job, record.KeyPaused)))
	if err != nil || len(found[0]) == 0 {
		return nil, 0, err
	}
	if rev = found[0][0].ModRevision; len(found[1]) > 0 && found[1][0].ModRevision == rev {
		reason, _ = etcdkv.Decode[record.PauseReason](found[0][0]) // an unreadable reason must not fail a status
	}
	return reason, rev, nil
}

// PauseWithReason pauses job and reports true, unless its config in etcd is newer than job. It returns
// etcdkv.ErrFenced if fence does not hold.
func (r *Registry) PauseWithReason(ctx context.Context, fence clientv3.Cmp, job *Job, reason *record.PauseReason) (bool, error) {
	write := &etcdkv.Write{}
	write.Guard(r.ConfigUnchanged(job)...)
	write.Put(r.ConfigKey(job.Name, record.KeyPaused), "true")
	write.Put(r.pauseReasonKey(job.Name), record.Encode(reason))
	r.AddAuditEntry(write, record.AuditEntry{ // without reason's error text, which the entry would outlive
		Source: record.SourceInstance, Action: "pause", Job: job.Name, Target: record.KeyPaused, Reason: "its consecutive failures reached PauseAfterFailures",
	})
	applied, _, err := r.KV.Apply(ctx, []clientv3.Cmp{fence}, write)
	return applied > 0, err
}
