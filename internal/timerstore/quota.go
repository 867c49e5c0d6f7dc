package timerstore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

const (
	// A new timer is refused above maxPercentForNew of etcd's quota, which is above the 50% at which the leader
	// compacts. A replacement adds only history, so a handler can set its own timer up to maxPercentForReplace.
	maxPercentForNew, maxPercentForReplace = 70, 85
	// A usage is measured again after usageMaxAge, or once this store has written 1/usageQuotaDivisor of the quota.
	usageMaxAge, usageQuotaDivisor = time.Second, 64
	// estimateMaxAge replaces usageMaxAge for an estimate, for which etcd counts every timer.
	estimateMaxAge = 30 * time.Second
	// keyOverhead is the approximate number of bytes that etcd stores for a key in addition to the key and the value.
	keyOverhead = 100
)

// storageUsage is etcd's size in bytes. It is zero if it has never been measured.
type storageUsage struct{ inUse, quota int64 }

// quotaMonitor caches etcd's usage. Only a Set refreshes it.
type quotaMonitor struct {
	writeCount, writtenBytes atomic.Int64

	mu             sync.Mutex
	usage          storageUsage // includes the Sets that have applied since it was measured
	reservedBytes  int64        // of the Sets in flight
	expiresAt      time.Time
	expiresAtBytes int64 // of writtenBytes
	isMeasuring    bool
}

func (q *quotaMonitor) recordWrites(count, bytes int) {
	q.writeCount.Add(int64(count))
	q.writtenBytes.Add(int64(bytes + count*keyOverhead))
}

// reserve admits a Set of size bytes, or returns ErrQuota. The caller must then call release.
func (q *quotaMonitor) reserve(size int, isNew bool) error {
	maxPercent := int64(maxPercentForReplace)
	if isNew {
		maxPercent = maxPercentForNew
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if inUse := q.usage.inUse + q.reservedBytes; q.usage.quota > 0 && inUse*100 > q.usage.quota*maxPercent {
		return fmt.Errorf("%w: it uses about %d of its %d bytes, and the limit for this Set is %d%%; cancel timers, compact etcd, or raise its --quota-backend-bytes",
			ErrQuota, inUse, q.usage.quota, maxPercent)
	}
	q.reservedBytes += int64(size)
	return nil
}

func (q *quotaMonitor) release(size int, mayHaveApplied bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.reservedBytes -= int64(size); mayHaveApplied {
		q.usage.inUse += int64(size)
	}
}

// refreshUsage keeps the last known usage if etcd does not respond, or while another goroutine measures it.
func (s *Store) refreshUsage(ctx context.Context) {
	q := &s.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.isMeasuring && q.usage.quota > 0 || time.Now().Before(q.expiresAt) && q.writtenBytes.Load() < q.expiresAtBytes {
		return
	}
	q.isMeasuring = true
	q.mu.Unlock()
	usage, maxAge, err := s.measureUsage(ctx)
	q.mu.Lock()
	if q.isMeasuring = false; err != nil {
		return
	}
	// etcd's status omits the writes of the last 100 ms, so within maxAge the usage only rises.
	if now := time.Now(); now.Before(q.expiresAt) {
		usage.inUse = max(usage.inUse, q.usage.inUse)
	} else {
		q.expiresAt = now.Add(maxAge)
	}
	q.usage, q.expiresAtBytes = usage, q.writtenBytes.Load()+usage.quota/usageQuotaDivisor
}

// measureUsage reads etcd's status. If the etcd user may not, it estimates the size of the namespace's timers.
func (s *Store) measureUsage(ctx context.Context) (usage storageUsage, maxAge time.Duration, err error) {
	kv := s.Registry.KV
	status, err := kv.GetStorageStatus(ctx)
	if !errors.Is(err, etcdkv.ErrDenied) {
		return storageUsage{status.InUse, status.Quota}, usageMaxAge, err
	}
	resp, err := kv.Get(ctx, s.Registry.Prefixes.Timers, clientv3.WithPrefix(), clientv3.WithCountOnly())
	bytesPerTimer := max(4*keyOverhead, s.quota.writtenBytes.Load()/max(1, s.quota.writeCount.Load()))
	return storageUsage{resp.GetCount() * bytesPerTimer, kv.FallbackQuota()}, estimateMaxAge, err
}
