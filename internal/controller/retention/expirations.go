package retention

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// keyRevision identifies one value of a key.
type keyRevision struct {
	key string
	rev int64
}

// deleteExpiredData deletes each record.Expiration whose deadline is before now, and its data. It retains an
// unreadable one.
func (s *inventoryScanner) deleteExpiredData(ctx context.Context, term *registry.Term, inventory *keyInventory, now record.Time) error {
	deadlines := map[keyRevision]record.Time{}
	var fetches []etcdkv.Fetch
	var writes []*etcdkv.Write
	for _, job := range inventory.Jobs {
		for _, metadata := range job.expirations {
			key := s.reg.ExpirationKey(job.Name, metadata.Name)
			checkDeadline := func(rev int64, deadline record.Time) {
				if deadlines[keyRevision{key, rev}] = deadline; deadline < now {
					write := etcdkv.DeleteUnchanged(key, rev)
					write.Delete(s.reg.ExpiringDataKey(job.Name, metadata.Name), clientv3.WithPrefix())
					writes = append(writes, write)
				}
			}
			if deadline, isCached := s.deadlines[keyRevision{key, metadata.Rev}]; isCached {
				checkDeadline(metadata.Rev, deadline)
				continue
			}
			fetches = append(fetches, etcdkv.Fetch{Key: key, Found: func(kv *mvccpb.KeyValue) {
				if expiration, err := etcdkv.Decode[record.Expiration](kv); err == nil {
					checkDeadline(kv.ModRevision, expiration.Deadline)
				}
			}})
		}
	}
	if err := s.reg.KV.Fetch(ctx, fetches); err != nil {
		return err
	}
	s.deadlines = deadlines
	_, _, err := term.Apply(ctx, writes...)
	return err
}
