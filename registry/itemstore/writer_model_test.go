package itemstore_test

import (
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry/itemstore"
)

func TestReadsReturnLastAppliedStateAndEachResultOnce(t *testing.T) {
	t.Parallel()
	for seed := range uint64(24) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			m := newModel(t, seed)
			for range 80 {
				m.step()
				m.check()
			}
		})
	}
}

// model is the expected content of the store, without progress records, buffering or batching.
type model struct {
	*store
	random  *rand.Rand
	numbers []int
	holders []*holder // the live ones, and last the one that lost its lease most recently
	joined  int
	// otherJobs share the job's progress batches and leaf transactions, and are often rejected.
	otherJobs []string
	jobStates map[*holder][]*itemstore.JobWriteState // of otherJobs

	configRev int64
	reads     []map[int]*itemstore.Item // one after each step
	want      map[int]*modelItem
	results   map[attributedResult]int
}

type modelItem struct {
	record.Item
	checkpoint *record.Checkpoint
	parts      map[string]record.Part
}

const liveHolders = 2

func newModel(t *testing.T, seed uint64) *model {
	m := &model{
		store: newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 1100), random: rand.New(rand.NewPCG(seed, 0)),
		want: map[int]*modelItem{}, results: map[attributedResult]int{}, jobStates: map[*holder][]*itemstore.JobWriteState{},
	}
	// A holder of few items buffers results in progress batches. A holder of many uses one progress record for each
	// 1,024.
	m.numbers = []int{0, 1, 1023, 1024, 1025, 2, 1026, 3, 1022, 1027, 4, 5, 1028, 1099}[:[]int{2, 7, 14}[seed%3]]
	for _, number := range m.numbers {
		m.want[number] = &modelItem{}
	}
	if seed%2 == 1 {
		m.addOtherJobs()
	}
	for range liveHolders {
		m.holders = append(m.holders, m.joinHolder())
	}
	m.edit()
	m.check()
	return m
}

// addOtherJobs adds enough jobs for claims without results to use progress batches. They are in the job's bucket,
// and sort before and after its name.
func (m *model) addOtherJobs() {
	bucket := func(name string) uint32 { return crc32.ChecksumIEEE([]byte(name)) % 64 }
	for i := 0; len(m.otherJobs) < 64; i++ {
		if name := fmt.Sprintf("%c%d", "az"[i%2], i); bucket(name) == bucket(jobName) {
			_, err := m.client.Put(m.t.Context(), m.reg.ConfigKey(name, record.KeyPaused), "false")
			m.must(err)
			m.otherJobs = append(m.otherJobs, name)
		}
	}
}

func (m *model) joinHolder() *holder {
	m.joined++
	h := m.join(fmt.Sprint("instance-", m.joined))
	for _, name := range m.otherJobs {
		m.jobStates[h] = append(m.jobStates[h], h.writer.NewJobState(name, m.count))
	}
	return h
}

// buildOtherJobWrites returns a write for each of otherJobs or, randomly, none.
func (m *model) buildOtherJobWrites(h *holder) (writes []*itemstore.Write) {
	if m.chance(30) {
		return nil
	}
	for _, holding := range m.jobStates[h] {
		w := &itemstore.Write{JobState: holding, ConfigRev: m.configRev, Guarded: true, Record: record.Item{Holder: h.ID, Lease: h.Lease}}
		if m.chance(60) {
			w.Record.Open = []record.Run{{Fire: firstFire, Claimed: true}}
		}
		if m.chance(2) {
			w.ConfigRev = 0
		}
		writes = append(writes, w)
	}
	return writes
}

func (m *model) chance(percent int) bool { return m.random.IntN(100) < percent }

func (m *model) edit() {
	put, err := m.client.Put(m.t.Context(), m.reg.ConfigKey(jobName, record.KeyPaused), "false")
	m.must(err)
	m.configRev = put.Header.Revision
}

func (m *model) live(lease int64) bool {
	return lease == m.holders[0].Lease || lease == m.holders[1].Lease
}

// step commits one round of a holder, and randomly injects a fault.
func (m *model) step() {
	if m.chance(10) {
		m.edit()
	}
	i := m.random.IntN(len(m.holders))
	h := m.holders[i]
	writes, mustReject := m.buildRound(h)
	fails, revokes, sends := m.chance(15), i < liveHolders && len(writes) > 0 && m.chance(8), m.chance(60)
	m.onCommit = func(send func() error) error {
		if m.onCommit = nil; !fails && !revokes {
			return send()
		}
		if sends {
			m.must(send())
		}
		if revokes {
			m.must(h.Revoke(m.t.Context()))
		}
		return errNoReply
	}
	h.commit(slices.Concat(writes, m.buildOtherJobWrites(h))...)

	for _, write := range writes {
		// A write may be rejected together with another of its round.
		if write.Applied && mustReject[write] || !write.Applied && len(mustReject) == 0 && !revokes {
			m.t.Fatalf("write %+v: unexpected Applied = %t", write, write.Applied)
		}
		// Without a lease, a write counts as applied even where another holder has the item.
		if write.Applied && (write.Acquire != nil || m.want[write.Item].Lease == h.Lease) {
			m.apply(h, write)
		}
	}
	if revokes {
		if h.lost == nil {
			m.t.Fatal("OnSessionLost was not called after the lease was revoked")
		}
		m.holders = append(m.holders[:liveHolders], h)
		m.holders[i] = m.joinHolder()
	}
}

// buildRound returns a holder's writes, and the subset that must be rejected.
func (m *model) buildRound(h *holder) (writes []*itemstore.Write, mustReject map[*itemstore.Write]bool) {
	mustReject = map[*itemstore.Write]bool{}
	now, old := m.reads[len(m.reads)-1], m.reads[m.random.IntN(len(m.reads))]
	for _, number := range m.numbers {
		var write *itemstore.Write
		var refused bool
		switch want := m.want[number]; {
		case m.chance(20):
			continue
		case want.Lease == h.Lease || h.lost != nil && old[number].Lease == h.Lease:
			last := want.Item
			last.Holder, last.Lease = h.ID, h.Lease
			write = m.buildChange(number, last)
			refused = write.Guarded && (write.ConfigRev < m.configRev || h.lost != nil)
		case !m.live(want.Lease) && m.chance(50):
			write, refused = h.newAcquireWrite(number, now[number]), h.lost != nil
		case old[number].Rev != now[number].Rev && m.chance(5):
			write, refused = h.newAcquireWrite(number, old[number]), true
		default:
			continue
		}
		if writes = append(writes, write); refused {
			mustReject[write] = true
		}
	}
	return writes, mustReject
}

// buildChange returns a write of a held item, usually that of a successful run.
func (m *model) buildChange(number int, last record.Item) *itemstore.Write {
	fire := max(last.Cursor, firstFire) + 1000
	w := newSuccessWrite(number, last, fire)
	switch rec := &w.Record; m.random.IntN(24) {
	case 0:
		rec.LastSuccess, rec.LastFailure = last.LastSuccess, &record.Failure{Fire: fire, State: record.Failed}
		w.Results[0].State, w.Results[0].Message = record.Failed, "it failed"
	case 1:
		*rec, w.Results = last, nil
		rec.Open = []record.Run{{Fire: fire, Failures: 1, RetryAt: fire + 500}}
	case 2:
		w.SaveCheckpoint, w.Checkpoint = true, &record.Checkpoint{Data: fmt.Append(nil, m.random.Int()), Fire: fire}
	case 3:
		w.SaveCheckpoint = true
	case 4:
		w.Parts = map[string]record.Part{"request": {RequestRev: 7, Cursor: fire}}
	case 5:
		rec.Holder, rec.Lease, rec.Open = "", 0, nil
		return w
	case 6:
		rec.Open = nil
	case 7:
		rec.LastSuccess = last.LastSuccess
		w.Results[0] = record.Result{Fire: fire, State: record.Skipped, Reason: record.ReasonMisfire, Item: number, Ended: fire}
	case 8:
		*rec, w.Results = last, nil
		rec.Open, rec.Turn = nil, last.Turn+1
	case 9, 10:
		*rec, w.Results = last, nil
		rec.Open = []record.Run{{Fire: fire, Claimed: true}}
	}
	w.AllowBuffering, w.Guarded, w.ConfigRev = m.chance(90), m.chance(70), m.configRev
	if m.chance(4) {
		w.ConfigRev--
	}
	return w
}

func (m *model) apply(h *holder, write *itemstore.Write) {
	want := m.want[write.Item]
	want.Item = write.Record
	if write.Acquire != nil {
		want.Token = write.Rev
	}
	if write.SaveCheckpoint {
		want.checkpoint = write.Checkpoint
	}
	if write.Parts != nil {
		want.parts = write.Parts
	}
	for _, result := range write.Results {
		m.results[attributedResult{result, h.ID}] = 1
	}
}

func (m *model) check() {
	items, results := m.readItems(m.numbers...), m.countLedgerResults()
	m.reads = append(m.reads, items)
	if m.chance(20) { // reading all items uses other key ranges
		items = m.readItems()
	}
	for number, want := range m.want {
		got := *items[number]
		for _, compacted := range got.Buffered {
			results[attributedResult{compacted.Result(number), got.Holder}]++
		}
		if record.Encode(&got.Item) != record.Encode(&want.Item) || got.Alive != m.live(want.Lease) || got.Unreadable != nil ||
			!reflect.DeepEqual(got.Checkpoint, want.checkpoint) || !reflect.DeepEqual(got.Parts, want.parts) {
			m.t.Fatalf("after step %d, item %d is\n%+v, want\n%+v", len(m.reads)-1, number, got, *want)
		}
	}
	if !maps.Equal(results, m.results) {
		maps.DeleteFunc(m.results, func(r attributedResult, _ int) bool { results[r]--; return results[r] >= 0 })
		maps.DeleteFunc(results, func(_ attributedResult, extra int) bool { return extra <= 0 })
		m.t.Fatalf("after step %d, the store lacks %+v and has too many of %+v", len(m.reads)-1, m.results, results)
	}
}
