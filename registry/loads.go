package registry

import (
	"context"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// maxItemsPerLoads limits one record.Loads to about 200 kB. A job's other fields take as much as itemsPerJobLoads items.
const maxItemsPerLoads, itemsPerJobLoads = 8000, 12

// StoreLoads replaces the instance's load samples. They expire with its lease.
func (s *Session) StoreLoads(ctx context.Context, jobs []record.JobLoads) error {
	var partitions []record.Loads
	free := 0
	for _, job := range jobs {
		for len(job.Items) > 0 {
			if free <= 0 {
				partitions, free = append(partitions, record.Loads{}), maxItemsPerLoads
			}
			head, n, last := job, min(len(job.Items), free), &partitions[len(partitions)-1]
			head.Items, head.Loads, head.Windows = job.Items[:n], job.Loads[:n], job.Windows[:n]
			job.Items, job.Loads, job.Windows = job.Items[n:], job.Loads[n:], job.Windows[n:]
			last.Jobs, free = append(last.Jobs, head), free-n-itemsPerJobLoads
		}
	}
	prefix := s.reg.Prefixes.Loads + s.ID + "/"
	getKey := func(index int) string { return fmt.Sprintf("%s%04d", prefix, index) }
	writes := []*etcdkv.Write{{}}
	writes[0].Delete(getKey(len(partitions)), clientv3.WithRange(etcdkv.PrefixEnd(prefix)))
	for i := range partitions {
		write := &etcdkv.Write{}
		write.Put(getKey(i), record.Encode(&partitions[i]), s.WithLease())
		writes = append(writes, write)
	}
	_, _, err := s.reg.KV.Apply(ctx, []clientv3.Cmp{s.LiveGuard()}, writes...)
	return err
}

// ReadLoads returns the load samples of each live instance, by its id. It omits unreadable ones, which their instance
// overwrites with its next sample.
func (r *Registry) ReadLoads(ctx context.Context) (map[string][]record.JobLoads, error) {
	loads := map[string][]record.JobLoads{}
	_, err := r.KV.Scan(ctx, etcdkv.Prefix(r.Prefixes.Loads), 0, func(kv *mvccpb.KeyValue) {
		id, _, _ := strings.Cut(string(kv.Key[len(r.Prefixes.Loads):]), "/")
		if partition, err := etcdkv.Decode[record.Loads](kv); err == nil {
			for _, job := range partition.Jobs {
				if len(job.Loads) == len(job.Items) && len(job.Windows) == len(job.Items) {
					loads[id] = append(loads[id], job)
				}
			}
		}
	})
	return loads, err
}
