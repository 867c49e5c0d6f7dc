package itemstore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
)

const (
	// instanceMergeTimeout is how long applyEdits waits for a job's live instances, whose clocks are checked, to
	// merge an edit. editPollInterval is how often it reads their result.
	instanceMergeTimeout = time.Second
	editPollInterval     = 10 * time.Millisecond
)

// ReadMergeInput returns the input with which jobconfig merges keys into job.Active. configRev is the revision at
// which job was read.
func ReadMergeInput(ctx context.Context, reg *registry.Registry, job *registry.Job, keys map[string]string, configRev int64, now func() record.Time) (in jobconfig.Input, err error) {
	active := job.Active
	in = jobconfig.Input{Keys: keys, Active: active, Epoch: configRev, Now: now()}
	if active == nil {
		if job.Assignment != nil {
			in.Running = record.ShardEpoch{Epoch: job.Assignment.Epoch, Shards: job.Assignment.Count}
		}
		return in, nil
	}
	if !active.HasMembers() {
		if in.CountLock, err = ReadCountLock(ctx, reg, job, keys); err != nil {
			return in, err
		}
	}
	in.DeferReshard = slices.ContainsFunc(job.Requests, func(r *record.Request) bool {
		return r.Kind == record.KindBackfill && r.Epoch != record.PendingEpoch
	})
	isRecheck := active.InputDigest == jobconfig.ComputeInputDigest(keys) && !jobconfig.IsFutureDated(active, in.Now)
	if !jobconfig.NeedsItems(active) || isRecheck && (active.NextShards == 0 || in.DeferReshard) {
		return in, nil
	}
	items, _, err := Read(ctx, reg, Query{Job: job.Name, Count: active.Counts[0]})
	if err != nil {
		return in, err
	}
	in.Now = now()
	in.Oldest = in.Now
	for _, it := range items[0] {
		in.Newest = max(in.Newest, jobconfig.GetNewestFire(&it.Item, in.Now))
		in.Oldest = min(in.Oldest, max(it.Cursor, active.Counts[0].After))
		in.DeferReshard = in.DeferReshard || slices.ContainsFunc(it.Open, func(run record.Run) bool { return jobconfig.DefersCount(&run, in.Now) })
	}
	return in, nil
}

// ReadPostponement returns jobconfig.Input.Postponement for a broadcast job. It is zero unless the job's pending
// count has a due fire.
func ReadPostponement(ctx context.Context, reg *registry.Registry, job *registry.Job, now record.Time) (jobconfig.Postponement, error) {
	active := job.Active
	offset := timeline.Offset(reg.Namespace(), job.Name, active)
	if postponeTime := jobconfig.GetPostponeTime(active, offset); postponeTime == 0 || postponeTime > now {
		return jobconfig.Postponement{}, nil
	}
	stored, _, err := Read(ctx, reg, Query{Job: job.Name, Count: active.Counts[0]})
	if err != nil {
		return jobconfig.Postponement{}, err
	}
	items := make([]*record.Item, len(stored[0]))
	for index := range items {
		items[index] = &stored[0][index].Item
	}
	hasBackfill := slices.ContainsFunc(job.Requests, func(r *record.Request) bool {
		return r.Kind == record.KindBackfill && r.Epoch == active.Counts[0].Epoch
	})
	return jobconfig.ComputePostponement(active, items, hasBackfill, now.Add(-offset))
}

// ApplyEdits returns once a job's active reflects every key that was stored before the call. If no instance merges
// them within instanceMergeTimeout, it merges them itself.
func ApplyEdits(ctx context.Context, reg *registry.Registry, name string) error {
	now := func() record.Time { return record.At(time.Now()) }
	for start := time.Now(); time.Since(start) < instanceMergeTimeout+etcdkv.CallTimeout; {
		cache, err := reg.Snapshot(ctx, name)
		if err != nil {
			return err
		}
		job, _ := cache.Job(name)
		switch {
		case job.Reconciled:
			return nil
		case job.Active == nil:
			return errors.Join(append(job.Unreadable(), registry.ErrNoJob)...)
		case cache.Servers().HasJob(name) && time.Since(start) < instanceMergeTimeout:
			backoff.Sleep(ctx, editPollInterval) // if ctx ends, the next read fails
			continue
		}
		in, err := ReadMergeInput(ctx, reg, job, maps.Collect(job.Keys.All), cache.ConfigRev(), now)
		if err != nil {
			return err
		}
		active, err := jobconfig.MergeConfig(in)
		if err != nil {
			return err
		}
		u := &etcdkv.Write{}
		u.Guard(reg.ConfigUnchanged(job)...)
		u.Put(reg.ConfigKey(name, record.KeyActive), record.Encode(active))
		if _, _, err := reg.KV.Apply(ctx, nil, u); err != nil {
			return err
		}
	}
	return fmt.Errorf("the job's latest edit was not applied within %v; repeat the command", instanceMergeTimeout+etcdkv.CallTimeout)
}
