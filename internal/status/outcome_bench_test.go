package status

import (
	"fmt"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// BenchmarkCachedOutcome has a fire and a span of skips whose results are all buffered, so that each item is a page. Its
// time must be linear in the items.
func BenchmarkCachedOutcome(b *testing.B) {
	for _, shards := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(shards), func(b *testing.B) {
			fire := record.At(time.Now())
			job := &registry.Job{Name: "wide", Active: &record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: shards}}}}
			s := &Snapshot{Job: job, Items: map[int]*itemstore.Item{}, reg: &registry.Registry{}, execution: &ledger.Execution{}}
			for index := range shards {
				s.Items[index] = &itemstore.Item{Buffered: record.CompactResults{
					{Fire: fire.Add(-time.Minute), EndOffset: 2000, Elapsed: 1000, Skipped: 2}, {Fire: fire, EndOffset: 2, Elapsed: 1},
				}}
			}
			s.Items[0].Buffered[0] = record.CompactResult{Fire: fire.Add(-time.Minute), EndOffset: 2, Elapsed: 1} // inside the span
			for b.Loop() {
				if last, _ := s.CachedOutcome(); last == nil || last.Tally[record.Succeeded] != int64(shards) {
					b.Fatalf("the last fire is %+v, expected %d successes", last, shards)
				}
			}
		})
	}
}
