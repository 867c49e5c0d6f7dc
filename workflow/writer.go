package workflow

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// runWriter writes the runs of one workflow. Its writes are fenced by the session that holds the workflow's item.
type runWriter struct {
	*executor
	session *registry.Session
	job     string
	// openRuns is the item's open runs when the runWriter was created.
	openRuns []record.Run
}

// newRunWriter returns etcdkv.ErrFenced unless the instance's session holds job's item with token.
func (e *executor) newRunWriter(ctx context.Context, job *registry.Job, token int64) (*runWriter, error) {
	items, _, err := itemstore.Read(ctx, e.store.Registry, itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]})
	if err != nil {
		return nil, err
	}
	item, session := items[0][0], e.host.Env().Session
	if !item.Alive || item.Token != token || item.Lease != session.Lease {
		return nil, etcdkv.ErrFenced
	}
	return &runWriter{executor: e, session: session, job: job.Name, openRuns: item.Open}, nil
}

// createRun stores a run's head and plan.
func (w *runWriter) createRun(ctx context.Context, f *workflowstore.Run) error {
	head, plan, _ := w.store.RunKeys(w.job, f.Head.RunID)
	write := &etcdkv.Write{}
	write.Put(head, record.Encode(&f.Head))
	write.Put(plan, record.Encode(&f.Plan))
	_, err := w.runs.Apply(ctx, w.session, w.job, write)
	return err
}

// saveSteps stores the steps at the given indexes and then, if withHead is set, the run's head.
func (w *runWriter) saveSteps(ctx context.Context, f *workflowstore.Run, steps []int, withHead bool) error {
	head, _, prefix := w.store.RunKeys(w.job, f.Head.RunID)
	writes := make([]*etcdkv.Write, len(steps))
	for n, i := range steps {
		writes[n] = &etcdkv.Write{}
		writes[n].Put(prefix+f.Plan.Graph.Steps[i].Name, record.Encode(&f.Steps[i]))
	}
	if withHead {
		writes = append(writes, &etcdkv.Write{})
		writes[len(steps)].Put(head, record.Encode(&f.Head))
	}
	_, err := w.runs.Apply(ctx, w.session, w.job, writes...)
	return err
}

// advanceTrimWatermark raises the watermark that ReadHeads returns to fire. It never lowers it.
func (w *runWriter) advanceTrimWatermark(ctx context.Context, fire record.Time) error {
	key := w.store.TrimWatermarkKey(w.job)
	for {
		kvs, _, err := w.store.KV.Read(ctx, etcdkv.Key(key))
		if err != nil {
			return err
		}
		var rev int64
		for _, kv := range kvs[0] {
			if stored, err := etcdkv.Decode[workflowstore.TrimWatermark](kv); err != nil || stored.Fire >= fire {
				return err
			}
			rev = kv.ModRevision
		}
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(key, rev))
		write.Put(key, record.Encode(&workflowstore.TrimWatermark{Fire: fire}))
		if applied, err := w.runs.Apply(ctx, w.session, w.job, write); applied > 0 || err != nil {
			return err
		}
	}
}

// deleteRuns deletes each run that has not changed since its head was read.
func (w *runWriter) deleteRuns(ctx context.Context, heads ...*workflowstore.Head) error {
	var writes []*etcdkv.Write
	for _, f := range heads {
		head, plan, steps := w.store.RunKeys(w.job, f.RunID)
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(head, f.Rev))
		write.Delete(head)
		write.Delete(plan)
		write.Delete(steps, clientv3.WithPrefix())
		writes = append(writes, write)
	}
	_, err := w.runs.Apply(ctx, w.session, w.job, writes...)
	return err
}
