package dataflow_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

// reshardModel runs the flow and the faults of a model on the items of several counts in turn. Its source
// grows between attempts, and the position of record r is r+1.
type reshardModel struct {
	*model
	handler shardjob.Handler
	shards  []*shardjob.Shard
	history [][][]byte
	// scansAll makes a fetch read pages of all items' records. Otherwise it reads only its own, as an SQL filter does.
	scansAll bool
	// available is how many records the source has now.
	available int
	// committed marks the checkpointed records, which must never be processed again.
	committed    []bool
	processCount []int
}

func formatRecordKey(record int) string { return strconv.Itoa(record % 11) }

func newReshardModel(t *testing.T, seed uint64) *reshardModel {
	m := &reshardModel{model: newModel(t, seed)}
	m.scansAll, m.committed, m.processCount = m.random.IntN(2) == 0, make([]bool, len(m.done)), make([]int, len(m.done))
	m.flow.Fetch, m.flow.Process = m.fetchRecords, m.processRecords
	m.flow.Exact = &dataflow.Exact[int, int]{Key: formatRecordKey, Position: func(record int) int { return record + 1 }, Compare: cmp.Compare[int]}
	dataflow.SetHistory(&m.flow, &m.history)
	m.handler = mustHandler(t, m.flow)
	return m
}

func (m *reshardModel) fetchRecords(_ context.Context, s *shardjob.Shard, after int) (batch dataflow.Batch[int, int], err error) {
	for record := after; record < m.available && len(batch.Records) < m.pageSize && (!m.scansAll || record < after+m.pageSize); record++ {
		if s.Owns(formatRecordKey(record)) {
			batch.Records, batch.Next = append(batch.Records, record), record+1
		} else if m.scansAll {
			batch.Next, batch.More = record+1, true
		}
	}
	return batch, m.simulateWork()
}

func (m *reshardModel) processRecords(_ context.Context, s *shardjob.Shard, records []int) error {
	for _, record := range records {
		if err := m.simulateWork(); err != nil {
			return err
		}
		m.mu.Lock()
		if m.committed[record] {
			m.t.Errorf("item %d of %d processed record %d, which was behind a checkpoint", s.Item, s.Count, record)
		}
		m.processCount[record]++
		m.mu.Unlock()
	}
	return nil
}

// changeCount ends the running count as the engine does under shardjob.CountMerge.
func (m *reshardModel) changeCount(count int) {
	var checkpoints [][]byte
	for _, shard := range m.shards {
		checkpoints = append(checkpoints, shard.Checkpoint())
	}
	if slices.ContainsFunc(checkpoints, func(data []byte) bool { return data != nil }) {
		m.history = slices.Insert(m.history, 0, checkpoints)
	}
	m.shards = nil
	for item := range count {
		m.shards = append(m.shards, &shardjob.Shard{Item: item, Count: count})
	}
}

// runAttempt calls the handler once, and reports whether it failed or moved the checkpoint.
func (m *reshardModel) runAttempt(shard *shardjob.Shard) bool {
	ctx, cancel := context.WithCancelCause(m.t.Context())
	defer cancel(nil)
	before := parsePosition(shard)
	m.cancel, m.injected = cancel, false
	err := m.handler(ctx, shard)
	if m.injected != (err != nil) {
		m.t.Errorf("the handler returned %v; a failure was injected: %v", err, m.injected)
	}
	for record := range parsePosition(shard) {
		if shard.Owns(formatRecordKey(record)) {
			if m.committed[record] = true; m.processCount[record] == 0 {
				m.t.Errorf("the checkpoint of item %d of %d is past record %d, which is not processed", shard.Item, shard.Count, record)
			}
		}
	}
	return err != nil || parsePosition(shard) != before
}

func TestExactRepeatsAndSkipsNothingOverCountChanges(t *testing.T) {
	t.Parallel()
	for seed := range uint64(1000) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := newReshardModel(t, seed)
				faultCount := m.faults
				for range 2 + m.random.IntN(7) { // in each count, some items run several times and others never
					m.changeCount(1 + m.random.IntN(14))
					for range m.random.IntN(2 * len(m.shards)) {
						m.available = min(m.available+m.random.IntN(8), len(m.done))
						m.runAttempt(m.shards[m.random.IntN(len(m.shards))])
					}
				}
				m.available = len(m.done)
				for _, shard := range m.shards {
					for hasProgress := true; hasProgress && !t.Failed(); {
						hasProgress = m.runAttempt(shard)
					}
				}
				for record, count := range m.processCount {
					if count == 0 || count > 1+faultCount-m.faults {
						t.Errorf("record %d was processed %d times, with %d injected faults", record, count, faultCount-m.faults)
					}
				}
			})
		})
		if t.Failed() {
			return
		}
	}
}
