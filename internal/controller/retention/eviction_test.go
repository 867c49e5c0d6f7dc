package retention

import (
	"math/rand/v2"
	"testing"
)

// newTestQueue returns keyCount keys of 100 bytes, with revisions from 1.
func newTestQueue(keyCount int, retainFromRevision int64) *evictionQueue {
	collection := &keyCollection{}
	for i := range keyCount {
		collection.Keys = append(collection.Keys, keyMetadata{Rev: int64(i + 1), At: 1, Bytes: 100, Results: 1})
	}
	return newEvictionQueue(collection, retainFromRevision)
}

func TestBudget(t *testing.T) {
	for name, c := range map[string]struct {
		ledgers, records []*evictionQueue
		want             []int
	}{
		"the largest job gives first":              {ledgers: []*evictionQueue{newTestQueue(500, maxRevision), newTestQueue(10, maxRevision)}, want: []int{90, 10}},
		"unread pages go last":                     {ledgers: []*evictionQueue{newTestQueue(70, 1), newTestQueue(70, maxRevision)}, want: []int{70, 30}},
		"unread pages cannot empty a quiet job":    {ledgers: []*evictionQueue{newTestQueue(500, 1), newTestQueue(20, maxRevision)}, want: []int{80, 20}},
		"the ledger cannot push outcomes out":      {ledgers: []*evictionQueue{newTestQueue(500, maxRevision)}, records: []*evictionQueue{newTestQueue(50, maxRevision)}, want: []int{50, 50}},
		"outcomes take what the ledger leaves":     {ledgers: []*evictionQueue{newTestQueue(10, maxRevision)}, records: []*evictionQueue{newTestQueue(500, maxRevision), newTestQueue(5, maxRevision)}, want: []int{10, 85, 5}},
		"a ledger and outcomes that both overflow": {ledgers: []*evictionQueue{newTestQueue(500, 1)}, records: []*evictionQueue{newTestQueue(500, maxRevision)}, want: []int{50, 50}},
	} {
		enforceBudget(c.ledgers, c.records, 100*100)
		for i, p := range append(c.ledgers, c.records...) {
			if len(p.keys) != c.want[i] {
				t.Errorf("%s: queue %d keeps %d keys, want %d", name, i, len(p.keys), c.want[i])
			}
		}
	}
}

func TestAnyInventoryFitsItsBudgetAndKeepsItsNewestKeys(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 500 {
		var queues [2][]*evictionQueue
		var newest []*keyMetadata
		for range 1 + random.IntN(10) {
			p, kind := newTestQueue(1+random.IntN(200), random.Int64N(300)), random.IntN(2)
			queues[kind], newest = append(queues[kind], p), append(newest, p.keys[len(p.keys)-1])
		}
		budget, before := 2000+random.Int64N(50_000), sumBytes(queues[0])+sumBytes(queues[1])
		enforceBudget(queues[0], queues[1], budget)
		if after := sumBytes(queues[0]) + sumBytes(queues[1]); after > budget || after <= min(before, budget)-200 {
			t.Fatalf("round %d: %d bytes became %d under a budget of %d", round, before, after, budget)
		}
		for _, key := range newest {
			if key.Delete {
				t.Fatalf("round %d: a newest key was dropped", round)
			}
		}
	}
}

func TestOutcomesAreLimitedByCount(t *testing.T) {
	p := newTestQueue(minOutcomes+5, maxRevision)
	if p.limitRecords(getOutcomeLimit(20), 0); len(p.keys) != 10_000 || p.keys[0].Rev != 6 {
		t.Errorf("%d outcomes are left, from revision %d", len(p.keys), p.keys[0].Rev)
	}
	if small, huge := getOutcomeLimit(5000), getOutcomeLimit(maxRevision); small != 50_000 || huge < small {
		t.Errorf("the limits are %d and %d", small, huge)
	}
}
