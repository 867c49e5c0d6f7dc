package timerstore

import (
	"fmt"
	"math/rand/v2"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// SkipThrough advances the cursor of a resolved timer to the fire last, and returns the skip for the ledger. Its
// message describes the span: a follower would keep a result with Through in memory, since that can cover other items.
func (s *Snapshot) SkipThrough(last record.Time, reason string, now record.Time) record.Result {
	first := s.GetFireAfter(s.Cursor)
	result := record.Result{
		Fire: first, Request: AttemptID{Version: s.Version}.GetRequest(), Ended: now, State: record.Skipped, Reason: reason, Message: "skipped 1 fire",
	}
	if last > first {
		result.Message = fmt.Sprintf("skipped %d fires, through %v", 1+s.Fires.Count(first.Time(), last.Time()), last)
	}
	if s.Fires != nil && last.Sub(s.Cursor) > record.MaxSkew {
		s.Gap = record.Span{After: s.Cursor, Through: last}
	}
	s.Cursor = last
	return result
}

// LedgerWriter identifies the writer of a ledger page. It is zero for a client.
type LedgerWriter struct {
	Instance     string
	Lease, Epoch int64
}

// minPageNumber is above the engine's own page numbers. A random number above it makes a page's name unique.
const minPageNumber = 1 << 40

// AddLedgerPage adds the results of the timer id to the job's ledger in write, so that alerts and the history get each
// exactly once. Each is a request that covers one item, the timer's partition.
func (s *Store) AddLedgerPage(write *etcdkv.Write, writer LedgerWriter, id string, results []record.Result, now record.Time) {
	page := record.Page{Instance: writer.Instance, Epoch: writer.Epoch, Count: PartitionCount}
	for _, result := range results {
		result.Item, result.Total, result.Kind = FindPartition(id), 1, record.KindTrigger
		result.Message = record.TruncateText(fmt.Sprintf("timer %q: %s", id, result.Message), record.MaxMessage)
		page.Add(result)
	}
	value := record.Encode(&page)
	name := record.FormatPageName(now.Time(), writer.Lease, minPageNumber+rand.Int64N(1<<62), len(results), len(value))
	write.Put(s.Registry.LedgerKey(s.Queue)+name, value)
}
