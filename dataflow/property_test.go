package dataflow_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

var errInjected = errors.New("injected")

// model is a source of the records 0 to len(done)-1, whose positions count records. It injects failures, and checks
// the invariants at each call.
type model struct {
	t        *testing.T
	flow     dataflow.Flow[int, int]
	shard    *shardjob.Shard
	pageSize int // records per fetch
	keyCount int // zero: no Key
	owned    []bool

	mu          sync.Mutex
	random      *rand.Rand
	done        []bool
	faults      int // remaining to inject
	injected    bool
	cancel      context.CancelCauseFunc
	start       int          // the checkpoint when the attempt began
	seen        map[int]bool // what the attempt has processed
	activeCalls int
}

func newModel(t *testing.T, seed uint64) *model {
	r := rand.New(rand.NewPCG(seed, 0))
	m := &model{t: t, random: r, shard: &shardjob.Shard{Count: 1}, pageSize: 1 + r.IntN(12), faults: r.IntN(8), done: make([]bool, r.IntN(120))}
	share := []float64{1, 0.3}[r.IntN(2)]
	for range m.done {
		m.owned = append(m.owned, r.Float64() < share)
	}
	m.flow = dataflow.Flow[int, int]{Fetch: m.fetch, Process: m.process, Stream: r.IntN(4) > 0, Workers: 1, InFlight: 1}
	if r.IntN(2) == 0 {
		m.keyCount, m.flow.Workers = 1+r.IntN(6), 1+r.IntN(5)
		m.flow.Key = func(record int) string { return strconv.Itoa(record % m.keyCount) }
	}
	if r.IntN(2) == 0 {
		m.flow.Mode, m.flow.Workers, m.flow.InFlight = dataflow.HighThroughput, 1+r.IntN(8), 1+r.IntN(5)
	}
	return m
}

// parsePosition returns an item's checkpoint as a number.
func parsePosition(s *shardjob.Shard) int {
	n, _ := strconv.Atoi(strings.TrimSpace(string(s.Checkpoint()))) // none is 0
	return n
}

// simulateWork sleeps for a random time, and may inject an error, a panic, a Goexit or a cancellation.
func (m *model) simulateWork() error {
	m.mu.Lock()
	delay, fault := time.Duration(m.random.ExpFloat64()*float64(time.Second)), -1
	if m.faults > 0 && m.random.IntN(15) == 0 {
		m.faults, m.injected, fault = m.faults-1, true, m.random.IntN(4)
	}
	m.mu.Unlock()
	time.Sleep(delay)
	switch fault {
	case 0:
		return errInjected
	case 1:
		panic(errInjected)
	case 2:
		runtime.Goexit()
	case 3:
		m.cancel(shardjob.ErrLeaseLost)
		return context.Canceled
	}
	return nil
}

// checkCheckpoint requires m.mu. An invariant that holds at every call also holds after a crash.
func (m *model) checkCheckpoint() {
	for record := range parsePosition(m.shard) {
		if m.owned[record] && !m.done[record] {
			m.t.Errorf("the checkpoint %d is past record %d, which is not processed", parsePosition(m.shard), record)
			return
		}
	}
}

func (m *model) fetch(_ context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
	m.mu.Lock()
	m.checkCheckpoint()
	m.mu.Unlock()
	if ahead := after - parsePosition(s); ahead > (m.flow.InFlight-1)*m.pageSize {
		m.t.Errorf("a fetch began %d records past the checkpoint, with %d batches of %d", ahead, m.flow.InFlight, m.pageSize)
	}
	batch := dataflow.Batch[int, int]{Next: min(after+m.pageSize, len(m.done))}
	for record := after; record < batch.Next; record++ {
		if m.owned[record] {
			batch.Records = append(batch.Records, record)
		}
	}
	batch.More = batch.Next < len(m.done)
	return batch, m.simulateWork()
}

func (m *model) process(_ context.Context, _ *shardjob.Shard, records []int) error {
	m.addActiveCalls(1)
	defer m.addActiveCalls(-1)
	if len(records) == 0 {
		m.t.Error("Process got no records")
	}
	for _, record := range records {
		if err := m.simulateWork(); err != nil {
			return err
		}
		m.markProcessed(record)
	}
	return nil
}

func (m *model) addActiveCalls(delta int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.activeCalls += delta; m.activeCalls > m.flow.Workers {
		m.t.Errorf("%d calls of Process at once, with %d workers", m.activeCalls, m.flow.Workers)
	}
}

func (m *model) markProcessed(record int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.checkCheckpoint()
	if record < m.start || m.seen[record] {
		m.t.Errorf("record %d was processed again in an attempt that began at %d", record, m.start)
	}
	if m.keyCount > 0 || m.flow.Mode == dataflow.Ordered {
		stride := cmp.Or(m.keyCount, 1)
		for earlier := record - stride; earlier >= m.start; earlier -= stride {
			if m.owned[earlier] && !m.seen[earlier] {
				m.t.Errorf("record %d was processed before record %d", record, earlier)
			}
		}
	}
	m.done[record], m.seen[record] = true, true
}

func (m *model) checkAttempt(handler shardjob.Handler) {
	ctx, cancel := context.WithCancelCause(m.t.Context())
	defer cancel(nil)
	m.cancel, m.injected, m.start, m.seen = cancel, false, parsePosition(m.shard), map[int]bool{}
	err := handler(ctx, m.shard)
	m.checkCheckpoint()
	want := len(m.done)
	if !m.flow.Stream {
		want = min(m.start+m.pageSize, want)
	}
	switch got := parsePosition(m.shard); {
	case m.injected != (err != nil):
		m.t.Errorf("the handler returned %v; a failure was injected: %v", err, m.injected)
	case m.activeCalls != 0:
		m.t.Errorf("the handler returned during %d calls of Process", m.activeCalls)
	case got < m.start || err == nil && got != want:
		m.t.Errorf("the checkpoint went from %d to %d, want %d; error: %v", m.start, got, want, err)
	}
}

// synctest fails a seed that leaks a goroutine or deadlocks.
func TestNothingIsSkippedOrReorderedUnderFailures(t *testing.T) {
	t.Parallel()
	for seed := range uint64(1500) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := newModel(t, seed)
				handler := mustHandler(t, m.flow)
				for !t.Failed() && parsePosition(m.shard) < len(m.done) {
					m.checkAttempt(handler)
				}
				if !slices.Equal(m.done, m.owned) {
					t.Errorf("processed %v, want %v", m.done, m.owned)
				}
			})
		})
		if t.Failed() {
			return
		}
	}
}
