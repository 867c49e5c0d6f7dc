package item

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

func newBackfill(id string, fires, parallel int) record.Request {
	return record.Request{
		Kind: record.KindBackfill, ID: id, Schedule: record.Schedule{Cron: "* * * * * *"},
		Fire: midnight.Add(-time.Duration(fires) * time.Second), Through: midnight.Add(-time.Second), Parallel: parallel,
	}
}

func TestABackfillOfAMillionFiresKeepsConstantState(t *testing.T) {
	t.Parallel()
	const fires, ran = 1_000_000, 1000
	d := newTestDriver(t, `"cron":"@daily"`)
	d.immediateResult, d.measureWrites = nil, true
	d.acquire()
	d.submit(newBackfill("b", fires, 4))
	for range ran {
		if d.stepUntilIdle(); len(d.running) != 4 || len(d.machine.runs) != 4 || len(d.machine.parts) > 1 {
			t.Fatalf("%d handlers, %d runs and %d parts", len(d.running), len(d.machine.runs), len(d.machine.parts))
		}
		d.finishOldest(AttemptResult{})
	}
	d.submit(record.Request{Kind: record.KindStop, ID: "s", Of: "b"})
	d.immediateResult = &AttemptResult{Status: Errored}
	d.stepUntilIdle()
	part := d.stored.Parts["b"]
	if !part.Done || part.StateCounts[record.Succeeded] != ran || part.StateCounts[record.Stopped] != fires-ran {
		t.Errorf("the part is %+v", part)
	}
	if d.maxWriteBytes > 2<<10 {
		t.Errorf("a write had %d bytes", d.maxWriteBytes)
	}
}

func TestOneWriteFitsInAnEtcdRequest(t *testing.T) {
	t.Parallel()
	for _, parallel := range []int{2, 11, record.MaxParallel} {
		d := newTestDriver(t, `"cron":"@daily"`)
		d.measureWrites = true
		d.immediateResult = nil
		d.acquire()
		for i := range min(100, 4*maxOpenRuns/parallel) { // enough to exceed maxOpenRuns or maxParallelRequests
			d.submit(newBackfill(fmt.Sprint(strings.Repeat("b", record.MaxName-2), i), parallel, parallel))
		}
		d.stepUntilIdle()
		d.immediateResult = &AttemptResult{Status: Errored, Message: strings.Repeat("\x00\"\xff", record.MaxMessage), Output: []byte(strings.Repeat(`"`, record.MaxOutput))}
		if d.stepUntilIdle(); len(d.requests) > 0 || d.maxWriteBytes > 1<<20 {
			t.Errorf("parallel %d: %d requests are left, and a write had %d bytes", parallel, len(d.requests), d.maxWriteBytes)
		}
	}
}

func TestRetryJitterOnlyShortensADelay(t *testing.T) {
	t.Parallel()
	retry, delays := record.Retry{Delay: record.Duration(time.Second), Factor: 1000, Jitter: 0.5}, map[time.Duration]bool{}
	for number := range 100 {
		delay := New(number, Stored{}, 1).getRetryDelay(retry, midnight, 500)
		if delays[delay] = true; delay < defaultMaxDelay/2 || delay > defaultMaxDelay {
			t.Fatalf("item %d waits %v", number, delay)
		}
	}
	if len(delays) < 90 {
		t.Errorf("100 items have only %d delays", len(delays))
	}
}

// newSteadyPath returns a function that runs one fire: its start, its result and the next claim.
func newSteadyPath(tb testing.TB) func() {
	d := newTestDriver(tb, `"cron":"* * * * * *"`)
	d.acquire()
	d.stepUntilIdle()
	m, env, now := d.machine, &d.env, d.wakeTime
	var effects []Effect
	return func() {
		effects, _ = m.Step(env, now, effects[:0])
		m.Finish(env, effects[0].Run, AttemptResult{Started: now, Ended: now})
		m.Step(env, now, nil)
		if w := m.Write(); len(w.Results) != 1 || len(w.Record.Open) != 1 {
			tb.Fatalf("the write is %+v", w)
		}
		m.CompleteWrite(true)
		_, now = m.Step(env, now, nil)
	}
}

func TestAFireAllocatesOnlyItsRunItsClaimAndItsResult(t *testing.T) {
	if allocs := testing.AllocsPerRun(100, newSteadyPath(t)); allocs > 3 && testing.CoverMode() == "" {
		t.Errorf("%v allocations for each fire", allocs)
	}
}

func BenchmarkSteadyPath(b *testing.B) {
	fire := newSteadyPath(b)
	b.ReportAllocs()
	for b.Loop() {
		fire()
	}
}
