package status

import (
	"reflect"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

func TestTheNewestFiresAreASuffixOfTheCachedFires(t *testing.T) {
	const fireCount = 10
	getFireTime := func(index int) record.Time { return record.At(time.Date(2027, 1, 1, 0, index, 0, 0, time.UTC)) }
	job := &registry.Job{Name: "job", Active: &record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: 2}}}}
	s := &Snapshot{Job: job, Items: map[int]*itemstore.Item{0: {}, 1: {}}, reg: &registry.Registry{}, execution: &ledger.Execution{}}
	// Item 1 has skipped fires 3 to 6 in one span, and its result of fire 8 is not cached.
	s.Items[1].Cursor = getFireTime(fireCount - 1)
	for index := range fireCount {
		success := record.CompactResult{Fire: getFireTime(index), EndOffset: 2, Elapsed: 1}
		switch s.Items[0].Buffered = append(s.Items[0].Buffered, success); {
		case index == 3:
			s.Items[1].Buffered = append(s.Items[1].Buffered, record.CompactResult{Fire: success.Fire, EndOffset: 200_000, Elapsed: 180_000, Skipped: 4})
		case index < 3 || index == 7 || index == 9:
			s.Items[1].Buffered = append(s.Items[1].Buffered, success)
		}
	}
	for _, hasFire8 := range []bool{false, true} {
		if hasFire8 {
			s.Items[1].Buffered = append(s.Items[1].Buffered, record.CompactResult{Fire: getFireTime(8), EndOffset: 2, Elapsed: 1})
		}
		history := NewCachedHistory(s)
		all := history.CachedFires()
		if hasFire8 != (len(all) == fireCount) {
			t.Fatalf("hasFire8 is %v, and CachedFires has %d fires", hasFire8, len(all))
		}
		for count := 1; count <= fireCount+1; count++ {
			newest, expectedCount := history.AggregateNewestFires(count), min(count, len(all))
			if len(newest) < expectedCount || hasFire8 && len(newest) > expectedCount || !reflect.DeepEqual(newest, all[len(all)-len(newest):]) {
				t.Errorf("hasFire8 is %v, and AggregateNewestFires(%d) returned %d fires, expected the newest %d", hasFire8, count, len(newest), expectedCount)
			}
		}
	}
}
