package retention

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/registry"
)

// Transactions that delete contain no put, so they succeed on a full etcd, except on 3.4.

const (
	// maxDeletes is the approximate limit of keys that one transaction deletes. It blocks all other writes.
	maxDeletes = 2000
	// trimDelayFactor is the delay after such a transaction, as a multiple of its duration. Without it, a pass over
	// many jobs would delay the holders' commits enough to miss a fire.
	trimDelayFactor = 4
)

// deleteEvicted deletes the inventory's keys that have Delete set, adjacent keys as one range. It skips a range that has a
// write after inventory.Rev.
func deleteEvicted(ctx context.Context, term *registry.Term, inventory *keyInventory) error {
	var writes []*etcdkv.Write
	deletes := 0
	for _, job := range inventory.Jobs {
		for _, collection := range job.Collections() {
			for keys := collection.Keys; len(keys) > 0; {
				n := 0
				for n < len(keys) && keys[n].Delete && deletes < maxDeletes {
					n, deletes = n+1, deletes+1
				}
				if n > 0 {
					write, from, to := &etcdkv.Write{}, collection.prefix+keys[0].Name, collection.prefix+keys[n-1].Name+"\x00"
					write.Guard(etcdkv.UnchangedSince(from, to, inventory.Rev))
					write.Delete(from, clientv3.WithRange(to))
					writes = append(writes, write)
				}
				if keys = keys[max(n, 1):]; deletes == maxDeletes {
					start := time.Now()
					if _, _, err := term.Apply(ctx, writes...); err != nil {
						return err
					}
					backoff.Sleep(ctx, min(trimDelayFactor*time.Since(start), time.Second/4))
					writes, deletes = nil, 0
				}
			}
		}
	}
	_, _, err := term.Apply(ctx, writes...)
	return err
}
