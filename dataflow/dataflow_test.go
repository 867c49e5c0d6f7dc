package dataflow_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

type intFlow = dataflow.Flow[int, int]

func mustHandler[T, P any](t testing.TB, flow dataflow.Flow[T, P]) shardjob.Handler {
	t.Helper()
	handler, err := flow.Handler()
	if err != nil {
		t.Fatal(err)
	}
	return handler
}

func makeRecords(n int) []int {
	records := make([]int, n)
	for i := range records {
		records[i] = i
	}
	return records
}

func discard(context.Context, *shardjob.Shard, []int) error { return nil }

// newConstantFlow returns a flow whose Fetch always returns the same batch.
func newConstantFlow[P any](next P, records ...int) dataflow.Flow[int, P] {
	return dataflow.Flow[int, P]{Process: discard, Fetch: func(context.Context, *shardjob.Shard, P) (dataflow.Batch[int, P], error) {
		return dataflow.Batch[int, P]{Records: records, Next: next}, nil
	}}
}

func assertError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func assertCheckpoint(t *testing.T, s *shardjob.Shard, want string) {
	t.Helper()
	if got := string(s.Checkpoint()); got != want {
		t.Errorf("the checkpoint is %q, want %q", got, want)
	}
}

func TestHandlerRejectsAnInvalidFlow(t *testing.T) {
	t.Parallel()
	for text, invalidate := range map[string]func(*intFlow){
		"Fetch function is missing":   func(f *intFlow) { f.Fetch = nil },
		"Process function is missing": func(f *intFlow) { f.Process = nil },
		"Mode is 7":                   func(f *intFlow) { f.Mode = 7 },
		"Workers is -1":               func(f *intFlow) { f.Workers = -1 },
		"Workers is 10001":            func(f *intFlow) { f.Mode, f.Workers = dataflow.HighThroughput, 10_001 },
		"InFlight is 101":             func(f *intFlow) { f.Mode, f.InFlight = dataflow.HighThroughput, 101 },
		"set Key":                     func(f *intFlow) { f.Workers = 2 },
		"one batch at a time":         func(f *intFlow) { f.InFlight = 2 },
	} {
		flow := newConstantFlow(1)
		invalidate(&flow)
		_, err := flow.Handler()
		assertError(t, err, text)
	}

	flow := newConstantFlow(dataflow.NoPosition{})
	flow.Mode, flow.InFlight = dataflow.HighThroughput, 2
	_, err := flow.Handler()
	assertError(t, err, "without a position")

	type cursor struct {
		At time.Time
		id int
	}
	_, err = newConstantFlow(map[string][]*cursor{"a": {{id: 1}}}).Handler()
	assertError(t, err, "field id")
}

func TestAPositionRoundTrips(t *testing.T) {
	t.Parallel()
	type cursor struct {
		At  time.Time
		ID  uint64
		Key []byte
	}
	want := cursor{time.Date(2027, 1, 2, 3, 4, 5, 6, time.UTC), math.MaxUint64, []byte{0x80}}
	s, flow := &shardjob.Shard{}, newConstantFlow(want, 1)
	runFlow(flow, s)
	var got cursor
	flow.Fetch = func(_ context.Context, _ *shardjob.Shard, after cursor) (dataflow.Batch[int, cursor], error) {
		got = after
		return dataflow.Batch[int, cursor]{}, nil
	}
	runFlow(flow, s)
	if !got.At.Equal(want.At) || got.ID != want.ID || !slices.Equal(got.Key, want.Key) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestABadPositionFailsAndKeepsTheCheckpoint(t *testing.T) {
	t.Parallel()
	stuck := newConstantFlow(5, 1)
	stuck.Stream = true
	for _, c := range []struct {
		handler    shardjob.Handler
		checkpoint string
		text       string
	}{
		{mustHandler(t, newConstantFlow("key\x80", 1)), `"a"`, "invalid UTF-8"},
		{mustHandler(t, newConstantFlow(map[string]int{"key\x80": 1}, 1)), `{"a":1}`, "invalid UTF-8"},
		{mustHandler(t, newConstantFlow[any](int64(1)<<60+1, 1)), "1", "changes when it is stored"},
		{mustHandler(t, newConstantFlow(math.NaN(), 1)), "1", "cannot be stored"},
		{mustHandler(t, newConstantFlow(strings.Repeat("x", 1<<16), 1)), `"a"`, "the limit is"},
		{mustHandler(t, newConstantFlow(7, 1)), "page-3", "is not a position of type int"},
		{mustHandler(t, stuck), "5", "did not advance from position 5"},
	} {
		s := &shardjob.Shard{}
		if err := s.SaveCheckpoint(t.Context(), []byte(c.checkpoint)); err != nil {
			t.Fatal(err)
		}
		assertError(t, c.handler(t.Context(), s), c.text)
		assertCheckpoint(t, s, c.checkpoint)
	}
}

func TestAnEmptyBatchMovesThePositionOnlyIfItHasOne(t *testing.T) {
	t.Parallel()
	s := &shardjob.Shard{}
	for _, next := range []int{9, 0} {
		flow := newConstantFlow(next)
		flow.Stream = true
		runFlow(flow, s)
		assertCheckpoint(t, s, "9")
	}
}

// synctest's fake clock is exact, so the duration of a run shows what was concurrent.
func TestConcurrencyOfEachMode(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		flow                     intFlow
		minDuration, maxDuration time.Duration
	}{
		"ordered: nothing":                  {intFlow{}, 651 * time.Second, 651 * time.Second},
		"ordered by key: keys":              {intFlow{Key: strconv.Itoa}, 91 * time.Second, 330 * time.Second},
		"high throughput: workers, fetches": {intFlow{Mode: dataflow.HighThroughput, Workers: 32}, 21 * time.Second, 21 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c.flow.Stream = true
				c.flow.Fetch = func(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
					time.Sleep(time.Second)
					return newSliceFetch(makeRecords(640), 64)(ctx, s, after)
				}
				c.flow.Process = func(_ context.Context, _ *shardjob.Shard, records []int) error {
					time.Sleep(time.Duration(len(records)) * time.Second)
					return nil
				}
				startTime := time.Now()
				runFlow(c.flow, &shardjob.Shard{})
				if elapsed := time.Since(startTime); elapsed < c.minDuration || elapsed > c.maxDuration {
					t.Errorf("took %v, want %v to %v", elapsed, c.minDuration, c.maxDuration)
				}
			})
		})
	}
}

func TestAFailedWorkerCancelsTheOthersAndIsTheAttemptsError(t *testing.T) {
	t.Parallel()
	for text, fail := range map[string]func() error{
		"processing: injected": func() error { return errInjected },
		"panic: boom":          func() error { panic("boom") },
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &shardjob.Shard{}
			err := mustHandler(t, intFlow{
				Stream: true, Mode: dataflow.HighThroughput, Workers: 4, Fetch: newSliceFetch(makeRecords(100), 4),
				Process: func(ctx context.Context, _ *shardjob.Shard, records []int) error {
					switch {
					case records[0] < 8:
						return nil
					case records[0] == 9:
						time.Sleep(time.Second)
						return fail()
					}
					<-ctx.Done()
					return ctx.Err()
				},
			})(t.Context(), s)
			assertError(t, err, text)
			assertCheckpoint(t, s, "8")
		})
	}
}

func TestAFailedFetchLetsTheBatchesInFlightFinish(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := &shardjob.Shard{}
		err := mustHandler(t, intFlow{
			Stream: true, Mode: dataflow.HighThroughput,
			Fetch: func(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
				if after == 30 {
					return dataflow.Batch[int, int]{}, errInjected
				}
				return newSliceFetch(makeRecords(100), 10)(ctx, s, after)
			},
			Process: func(ctx context.Context, _ *shardjob.Shard, _ []int) error {
				time.Sleep(time.Second)
				return ctx.Err()
			},
		})(t.Context(), s)
		if !errors.Is(err, errInjected) {
			t.Errorf("got %v, want the fetch's error", err)
		}
		assertCheckpoint(t, s, "30")
	})
}

func TestAPanicInKeyIsAnError(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, flow := &shardjob.Shard{}, newConstantFlow(1, 1)
		flow.Key = func(int) string { panic("boom") }
		assertError(t, mustHandler(t, flow)(t.Context(), s), "panic: boom")
		assertCheckpoint(t, s, "")
	})
}

func TestFetchMayReuseItsSlice(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		buffer := make([]int, 1)
		var sum atomic.Int64
		runFlow(intFlow{
			Stream: true, Mode: dataflow.HighThroughput,
			Fetch: func(_ context.Context, _ *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
				if buffer[0] = after + 1; after == 100 {
					return dataflow.Batch[int, int]{}, nil
				}
				return dataflow.Batch[int, int]{Records: buffer, Next: after + 1}, nil
			},
			Process: func(_ context.Context, _ *shardjob.Shard, records []int) error {
				time.Sleep(time.Second)
				sum.Add(int64(records[0]))
				return nil
			},
		}, &shardjob.Shard{})
		if sum.Load() != 5050 {
			t.Errorf("the records 1 to 100 added up to %d", sum.Load())
		}
	})
}

func TestNoPositionDisablesPrefetch(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var pending atomic.Int64
		pending.Store(25)
		s := &shardjob.Shard{}
		runFlow(dataflow.Flow[int, dataflow.NoPosition]{
			Stream: true, Mode: dataflow.HighThroughput,
			Fetch: func(context.Context, *shardjob.Shard, dataflow.NoPosition) (dataflow.Batch[int, dataflow.NoPosition], error) {
				return dataflow.Batch[int, dataflow.NoPosition]{Records: makeRecords(int(max(0, min(pending.Load(), 10))))}, nil
			},
			Process: func(_ context.Context, _ *shardjob.Shard, records []int) error {
				time.Sleep(time.Second)
				pending.Add(-int64(len(records)))
				return nil
			},
		}, s)
		if pending.Load() != 0 {
			t.Errorf("processed %d records of 25", 25-pending.Load())
		}
		assertCheckpoint(t, s, "")
	})
}

func TestLowestCountsNoPositionAsTheStart(t *testing.T) {
	t.Parallel()
	if got := dataflow.Lowest(nil, []int{-5, 0, 3}); got != 0 {
		t.Errorf("got %d, which is past the start", got)
	}
}
