package retention

import (
	"cmp"
	"container/heap"
	"math"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// maxRevision is greater than every revision.
const maxRevision = math.MaxInt64

// evictionQueue is a collection's keys in eviction order. That is revision order, which no skewed clock affects.
type evictionQueue struct {
	keys  []*keyMetadata // those that are not evicted yet
	bytes int64          // of the whole collection, less the evicted keys
	// retainFromRevision is the first revision that a follower or an open request still needs.
	retainFromRevision int64
}

func newEvictionQueue(collection *keyCollection, retainFromRevision int64) *evictionQueue {
	p := &evictionQueue{keys: make([]*keyMetadata, 0, len(collection.Keys)), retainFromRevision: retainFromRevision}
	for i := range collection.Keys {
		key := &collection.Keys[i]
		if p.bytes += key.Bytes; key.At != 0 {
			p.keys = append(p.keys, key)
		}
	}
	slices.SortStableFunc(p.keys, func(a, b *keyMetadata) int { return cmp.Or(cmp.Compare(a.Rev, b.Rev), cmp.Compare(a.At, b.At)) }) // a restore merges revisions
	return p
}

// canEvict reports whether the oldest key is neither retained nor the last.
func (p *evictionQueue) canEvict() bool {
	return len(p.keys) > 1 && p.keys[0].Rev < p.retainFromRevision
}

func (p *evictionQueue) evictOldest() (bytes int64) {
	oldest := p.keys[0]
	oldest.Delete, p.keys, p.bytes = true, p.keys[1:], p.bytes-oldest.Bytes
	return oldest.Bytes
}

// limitPages evicts the pages older than before, and those not needed to keep fires results for each of items.
func (p *evictionQueue) limitPages(fires, items int, before record.Time) {
	var results int64
	for _, page := range p.keys {
		results += int64(page.Results)
	}
	for p.canEvict() {
		results -= int64(p.keys[0].Results)
		if results/int64(items) < int64(fires) && p.keys[0].At >= before {
			return
		}
		p.evictOldest()
	}
}

// limitRecords evicts the records older than before, and all but the newest maxCount.
func (p *evictionQueue) limitRecords(maxCount int, before record.Time) {
	for len(p.keys) > maxCount || len(p.keys) > 0 && p.keys[0].At < before {
		p.evictOldest()
	}
}

// enforceBudget evicts keys until the queues fit budget. Records such as outcomes prevent requests from running
// twice, so the ledger cannot displace them from their half.
func enforceBudget(ledgers, records []*evictionQueue, budget int64) {
	evictUntilFits(records, max(budget/2, budget-sumBytes(ledgers)), hasMultipleKeys)
	budget -= sumBytes(records)
	// Retained pages are evicted last, but do not justify emptying the ledger of a small job.
	small := budget / int64(2*max(len(ledgers), 1))
	evictUntilFits(ledgers, budget, func(p *evictionQueue) bool { return p.canEvict() && p.bytes > small })
	evictUntilFits(ledgers, budget, hasMultipleKeys)
}

func hasMultipleKeys(p *evictionQueue) bool { return len(p.keys) > 1 }

func sumBytes(queues []*evictionQueue) (bytes int64) {
	for _, p := range queues {
		bytes += p.bytes
	}
	return bytes
}

// evictUntilFits evicts the oldest key of the largest queue that canEvict accepts, until the queues fit budget.
func evictUntilFits(queues []*evictionQueue, budget int64, canEvict func(*evictionQueue) bool) {
	excess := sumBytes(queues) - budget
	if excess <= 0 {
		return
	}
	largest := queueHeap(slices.Clone(queues))
	heap.Init(&largest)
	for excess > 0 && len(largest) > 0 {
		if canEvict(largest[0]) {
			excess -= largest[0].evictOldest()
			heap.Fix(&largest, 0)
		} else {
			heap.Pop(&largest)
		}
	}
}

// queueHeap is a max-heap of queues by size.
type queueHeap []*evictionQueue

func (h queueHeap) Len() int           { return len(h) }
func (h queueHeap) Less(i, j int) bool { return h[i].bytes > h[j].bytes }
func (h queueHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *queueHeap) Push(p any)        { *h = append(*h, p.(*evictionQueue)) }

func (h *queueHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
