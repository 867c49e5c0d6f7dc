package timerstore

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// OverdueAfter is how long after its due time an unclaimed timer counts as overdue.
const OverdueAfter = 5 * time.Second

// GetStats samples the first maxSampleSize keys of each partition, or about maxSampleBytes. Its first page is small,
// since the size of a record is not known yet.
const maxSampleSize, maxSampleBytes, firstSamplePageSize = 256, 256 << 10, 8

// Stats is the number of a queue's timers.
type Stats struct {
	// Total is all stored timers, and Failed those that have a failed run.
	Total  int64 `json:"total"`
	Failed int64 `json:"failed"`
	// Pending is the timers that are pending or retrying, and Overdue those of them that were due over 5 s ago.
	Pending int64 `json:"pending"`
	Overdue int64 `json:"overdue"`
	// IsEstimate is set if Pending and Overdue are extrapolated from a sample of each partition.
	IsEstimate bool `json:"is_estimate,omitzero"`
}

// GetStats counts the queue's timers at one revision. It needs no live instance.
func (s *Store) GetStats(ctx context.Context) (stats Stats, err error) {
	kv := s.Registry.KV
	failed, err := kv.Get(ctx, s.Keys.getFailureKey(""), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return Stats{}, fmt.Errorf("queue %q: %w", s.Queue, err)
	}
	stats.Failed = failed.Count
	sampler := statsSampler{store: s, rev: failed.Header.Revision, overdueBefore: time.Now().Add(-OverdueAfter)}
	for partition := range PartitionCount {
		sample, total, err := sampler.samplePartition(ctx, partition)
		if err != nil {
			return Stats{}, fmt.Errorf("queue %q: %w", s.Queue, err)
		}
		if total > sample.Total && sample.Total > 0 {
			stats.IsEstimate, sample.Pending, sample.Overdue = true, sample.Pending*total/sample.Total, sample.Overdue*total/sample.Total
		}
		stats.Total, stats.Pending, stats.Overdue = stats.Total+total, stats.Pending+sample.Pending, stats.Overdue+sample.Overdue
	}
	return stats, nil
}

type statsSampler struct {
	store         *Store
	rev           int64
	overdueBefore time.Time
	// timerCount and byteCount are of all timers read so far, and size the next page.
	timerCount, byteCount int
}

// samplePartition returns the counts of the partition's first timers, and the number of all its timers.
func (p *statsSampler) samplePartition(ctx context.Context, partition int) (sample Stats, total int64, err error) {
	var watermarks Watermarks
	keys, byteLimit := p.store.Keys.GetRange(partition, partition+1), p.byteCount+maxSampleBytes
	for keyCount := 0; ; {
		pageSize := firstSamplePageSize
		if p.byteCount > 0 {
			pageSize = max(pageSize, min(maxSampleSize-keyCount, maxSampleBytes*p.timerCount/p.byteCount))
		}
		page, err := p.store.Registry.KV.Get(ctx, keys.From, clientv3.WithRange(keys.To), clientv3.WithLimit(int64(pageSize)), clientv3.WithRev(p.rev))
		if err != nil {
			return Stats{}, 0, err
		}
		for _, kv := range page.Kvs {
			_, id := p.store.Keys.ParseKey(kv.Key)
			if id == nil {
				_ = watermarks.Update(kv, false) // Get and List report an unreadable key
				continue
			}
			sample.Total, p.timerCount, p.byteCount = sample.Total+1, p.timerCount+1, p.byteCount+len(kv.Value)
			if timer, err := Decode(string(id), kv); err == nil {
				sample.addTimer(timer.buildInfo(&watermarks), p.overdueBefore)
			}
		}
		if keyCount += len(page.Kvs); !page.More || keyCount >= maxSampleSize || p.byteCount >= byteLimit {
			return sample, sample.Total + page.Count - int64(len(page.Kvs)), nil
		}
		keys.From = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
	}
}

func (s *Stats) addTimer(info Info, overdueBefore time.Time) {
	if info.State == Pending || info.State == Retrying {
		if s.Pending++; info.Next.Before(overdueBefore) {
			s.Overdue++
		}
	}
}
