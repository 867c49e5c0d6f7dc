package itemstore

import (
	"context"
	"errors"
	"strconv"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ReadCheckpoints returns each item's checkpoint under a count, or nil where it has none.
func ReadCheckpoints(ctx context.Context, reg *registry.Registry, job string, count record.ShardEpoch) ([]*record.Checkpoint, error) {
	checkpoints := make([]*record.Checkpoint, count.Shards)
	prefix := reg.CheckpointsKey(job, count.Epoch)
	var unreadable error
	_, err := reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		if n, err := strconv.Atoi(string(kv.Key[len(prefix):])); err == nil && 0 <= n && n < count.Shards {
			checkpoints[n], err = etcdkv.Decode[record.Checkpoint](kv)
			unreadable = errors.Join(unreadable, err)
		}
	})
	return checkpoints, errors.Join(err, unreadable)
}

// ReadCheckpointState summarizes the checkpoints of a job's running count, under the count policy of settings.
func ReadCheckpointState(ctx context.Context, reg *registry.Registry, job *registry.Job, settings *record.Settings) (jobconfig.CheckpointState, error) {
	state := jobconfig.CheckpointState{Policy: record.CountPolicy(settings.Annotations[record.AnnotationCountPolicy])}
	var newest *mvccpb.KeyValue
	_, err := reg.KV.Scan(ctx, etcdkv.Prefix(reg.CheckpointsKey(job.Name, job.Active.Counts[0].Epoch)), 0, func(kv *mvccpb.KeyValue) {
		if state.SavedCount++; newest == nil || kv.ModRevision > newest.ModRevision {
			newest = kv
		}
	}, clientv3.WithKeysOnly())
	if err == nil && newest != nil && state.Policy == "" {
		err = reg.KV.Fetch(ctx, []etcdkv.Fetch{{Key: string(newest.Key), Found: func(kv *mvccpb.KeyValue) {
			if checkpoint, _ := etcdkv.Decode[record.Checkpoint](kv); checkpoint != nil { // its item reports an unreadable one
				state.Policy = checkpoint.CountPolicy
			}
		}}})
	}
	if err == nil && state.Policy == record.CountCarry {
		previous := etcdkv.Prefix(reg.CheckpointsKey(job.Name, job.Active.Previous.Epoch))
		_, err = reg.KV.Scan(ctx, previous, 0, func(*mvccpb.KeyValue) { state.HasPrevious = true }, clientv3.WithKeysOnly())
	}
	return state, err
}

// ReadCountLock returns what forbids the count change that keys ask for, or that is in progress.
// It returns nil if nothing does, or if there is no change. job.Active must be set.
func ReadCountLock(ctx context.Context, reg *registry.Registry, job *registry.Job, keys map[string]string) (*jobconfig.CountLock, error) {
	settings := jobconfig.Preview(keys, job.Active)
	if settings.Shards == job.Active.Counts[0].Shards && len(job.Active.Counts) == 1 && job.Active.NextShards == 0 {
		return nil, nil
	}
	checkpoints, err := ReadCheckpointState(ctx, reg, job, settings)
	if err != nil {
		return nil, err
	}
	cache, err := reg.Snapshot(ctx, job.Name) // the watch of job.Requests can lag behind that of job.Keys
	if err != nil {
		return nil, err
	}
	current, _ := cache.Job(job.Name)
	return jobconfig.FindCountLock(job.Active, checkpoints, current.Requests), nil
}

// ReadCountProgress returns a job and the progress of its running count, which is zero if it has no active.
func ReadCountProgress(ctx context.Context, reg *registry.Registry, name string) (job *registry.Job, progress jobconfig.CountProgress, err error) {
	cache, err := reg.Snapshot(ctx, name)
	if err != nil {
		return nil, progress, err
	}
	if job, _ = cache.Job(name); job.Active == nil {
		return job, progress, nil
	}
	items, _, err := Read(ctx, reg, Query{Job: name, Count: job.Active.Counts[0]})
	if err != nil {
		return nil, progress, err
	}
	for _, it := range items[0] {
		progress.HasSuccess = progress.HasSuccess || it.LastSuccess != 0
	}
	checkpoints, err := ReadCheckpointState(ctx, reg, job, &job.Active.Settings)
	progress.HasCheckpoint = checkpoints.SavedCount > 0
	return job, progress, err
}
