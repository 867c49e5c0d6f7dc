package retention

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Sweep deletes the inventory's unreferenced state. cache may be stale: each delete is guarded by the state from
// which it was decided.
func (s *inventoryScanner) Sweep(ctx context.Context, term *registry.Term, inventory *keyInventory, cache *registry.Cache) error {
	servers := cache.Servers()
	live := map[int64]bool{}
	for _, instance := range servers.Instances {
		live[instance.Lease] = true
	}
	writes, err := itemstore.PlanStaleBatchDeletes(ctx, s.reg, live)
	if err != nil {
		return err
	}
	needed := map[string]int64{}
	for _, jobKeys := range inventory.Jobs {
		job, _ := cache.Job(jobKeys.Name)
		if job.Active == nil {
			writes = append(writes, planOrphanedJobDelete(s.reg, jobKeys, job, servers)...)
			continue
		}
		writes = append(writes, planEndedEpochDeletes(s.reg, jobKeys, job)...)
		stale, err := s.planStaleProgressDeletes(ctx, jobKeys, job.Active.Counts[0], live, needed)
		if err != nil {
			return err
		}
		writes = append(writes, stale...)
	}
	s.referenced = needed
	_, _, err = term.Apply(ctx, writes...)
	return err
}

// planOrphanedJobDelete deletes the state of a job that has no config and no instance. It retains its followers,
// which may start before its first deploy. One that lost its election key would be fenced, and repeat a delivery.
func planOrphanedJobDelete(reg *registry.Registry, jobKeys *jobInventory, job *registry.Job, servers *registry.Servers) []*etcdkv.Write {
	if !jobKeys.hasState || job.Keys.Len() > 0 || job.ActiveRev+job.TriggerRev > 0 || servers.HasJob(job.Name) {
		return nil
	}
	write, state, catalogs := &etcdkv.Write{}, reg.ExecutionKey(job.Name), reg.CatalogsKey()
	write.Guard(etcdkv.CreatedAt(reg.ConfigKey(job.Name, ""), 0).WithPrefix(), etcdkv.UnchangedSince(catalogs, etcdkv.PrefixEnd(catalogs), servers.Rev))
	write.Delete(reg.FanOutsKey(job.Name), clientv3.WithPrefix())
	write.Delete(state, clientv3.WithRange(state+"followers/"))
	write.Delete(etcdkv.PrefixEnd(state+"following/"), clientv3.WithRange(etcdkv.PrefixEnd(state)))
	return []*etcdkv.Write{write}
}

// planEndedEpochDeletes deletes the items and checkpoints of counts that the job no longer lists.
func planEndedEpochDeletes(reg *registry.Registry, jobKeys *jobInventory, job *registry.Job) (writes []*etcdkv.Write) {
	drop := func(epoch int64, prefix func(string, int64) string) {
		if !slices.ContainsFunc(job.Active.Counts, func(c record.ShardEpoch) bool { return c.Epoch == epoch }) {
			write := &etcdkv.Write{}
			write.Guard(etcdkv.ModifiedAt(reg.ConfigKey(job.Name, record.KeyActive), job.ActiveRev))
			write.Delete(prefix(job.Name, epoch), clientv3.WithPrefix())
			writes = append(writes, write)
		}
	}
	for _, epoch := range jobKeys.items {
		drop(epoch, reg.ItemsKey)
	}
	for _, epoch := range jobKeys.checkpoints {
		if !job.Active.RetainsEpoch(epoch) {
			drop(epoch, reg.CheckpointsKey)
		}
	}
	return writes
}

// planStaleProgressDeletes deletes the progress records of expired leases that no item references. An item that
// references such a lease later is newer than the record, which then cannot override it.
func (s *inventoryScanner) planStaleProgressDeletes(ctx context.Context, jobKeys *jobInventory, count record.ShardEpoch, live map[int64]bool, needed map[string]int64) (writes []*etcdkv.Write, err error) {
	var named map[int64]bool
	unreadable := false
	for _, p := range jobKeys.progress {
		if p.epoch != count.Epoch || live[p.lease] {
			continue
		}
		if rev, checked := s.referenced[p.key]; checked && rev == jobKeys.itemsRev {
			needed[p.key] = rev
			continue
		}
		if named == nil {
			items, _, err := itemstore.Read(ctx, s.reg, itemstore.Query{Job: jobKeys.Name, Count: count})
			if err != nil {
				return nil, err
			}
			named = map[int64]bool{}
			for _, it := range items[0] {
				named[it.Lease], unreadable = true, unreadable || it.Unreadable != nil
			}
		}
		if unreadable || named[p.lease] {
			needed[p.key] = jobKeys.itemsRev
			continue
		}
		writes = append(writes, etcdkv.DeleteUnchanged(p.key, p.rev))
	}
	return writes, nil
}

// sweepShutdowns deletes each shutdown key without a live instance, so that it cannot stop a new instance with the
// same id.
func sweepShutdowns(ctx context.Context, env election.Env) {
	reg := env.Term.Registry()
	prefix := reg.ShutdownKey("")
	env.Cache.Reconcile(ctx, env.NewReporter("deleting shutdown keys"), func(changes registry.Changes) (time.Duration, error) {
		if !changes.Members {
			return 0, nil
		}
		var writes []*etcdkv.Write
		servers := env.Cache.Servers()
		_, err := reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
			if id := string(kv.Key[len(prefix):]); servers.Instance(id) == nil {
				write := &etcdkv.Write{}
				write.Guard(etcdkv.CreatedAt(reg.LiveKey(id), 0))
				write.Delete(string(kv.Key))
				writes = append(writes, write)
			}
		}, clientv3.WithKeysOnly())
		if err == nil {
			_, _, err = env.Term.Apply(ctx, writes...)
		}
		return 0, err
	})
}

// purgeDeletedJobs completes the deletion of jobs, in case the client that requested it has exited.
func purgeDeletedJobs(ctx context.Context, env election.Env) {
	marked := map[string]bool{}
	env.Cache.Reconcile(ctx, env.NewReporter("deleting a job"), func(changes registry.Changes) (time.Duration, error) {
		for name := range changes.Jobs {
			marked[name] = true
		}
		var jobs []*registry.Job
		for name := range marked {
			if job, _ := env.Cache.Job(name); job.Deleted() {
				jobs = append(jobs, job)
			} else {
				delete(marked, name)
			}
		}
		awaited, err := ledger.Purge(ctx, env.Term.Registry(), env.Cache.Servers(), env.Now(), jobs...)
		if len(awaited) > 0 {
			return time.Second, err
		}
		return 0, err
	})
}
