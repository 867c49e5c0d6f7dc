package ledger

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Purge deletes every key of each job that is marked as deleted and that no live instance has.
// An instance has a job until it has released its items, so no old run can reach a new job.
//
// It skips a job whose results a follower has not read, and returns the names of such followers.
func Purge(ctx context.Context, reg *registry.Registry, servers *registry.Servers, now record.Time, jobs ...*registry.Job) (awaited []string, err error) {
	var deletable []*registry.Job
	for _, job := range jobs {
		if !job.Deleted() || servers.HasJob(job.Name) {
			continue
		}
		if err := itemstore.FlushOrphanedResults(ctx, reg, job.Name, now); err != nil {
			return nil, err
		}
		lagging, err := ListLaggingFollowers(ctx, reg, job.Name, now)
		if err != nil {
			return nil, err
		}
		if awaited = append(awaited, lagging...); len(lagging) == 0 {
			deletable = append(deletable, job)
		}
	}
	return awaited, reg.DeleteJobKeys(ctx, servers, deletable...)
}

// ListLaggingFollowers returns the namespace's unexpired followers, and those of the jobs that start on job, that have
// not read all of its ledger.
func ListLaggingFollowers(ctx context.Context, reg *registry.Registry, job string, now record.Time) (names []string, err error) {
	var newest int64
	_, err = reg.KV.Scan(ctx, etcdkv.Prefix(reg.LedgerKey(job)), 0, func(kv *mvccpb.KeyValue) { newest = max(newest, kv.ModRevision) }, clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	listLagging := func(prefix string) (lagging []string, err error) {
		_, err = reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
			if f, _ := etcdkv.Decode[record.Follower](kv); f != nil && !f.IsExpired(now) && max(f.Rev, f.Read) < newest {
				lagging = append(lagging, string(kv.Key[len(prefix):]))
			}
		})
		return lagging, err
	}
	if names, err = listLagging(reg.Prefixes.Followers); err != nil {
		return nil, err
	}
	dependents, err := listLagging(reg.StartOnPositionKey(job, ""))
	if err != nil {
		return nil, err
	}
	actives, err := reg.ReadActives(ctx, dependents)
	for _, dependent := range dependents {
		if active := actives[dependent]; active != nil && active.StartOn() == job {
			names = append(names, record.StartOnFollowerPrefix+dependent)
		}
	}
	return names, err
}
