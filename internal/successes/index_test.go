package successes

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

var start = record.At(time.Date(2027, 3, 1, 0, 0, 0, 0, time.UTC))

func newSchedule(t *testing.T, cron string) *timeline.Timeline {
	t.Helper()
	schedule, err := BuildTimeline(&record.Active{Cron: cron, Since: start.Add(time.Hour)})
	if err != nil {
		t.Fatal(err)
	}
	return schedule
}

func newPage(count, item int, v record.RunStatus) *record.Page {
	p := &record.Page{Count: count}
	p.Add(record.Result{RunStatus: v, Item: item})
	return p
}

// roundTrip encodes and decodes index, and also returns the encoded size.
func roundTrip(t *testing.T, index *Index) (*Index, int) {
	t.Helper()
	text := record.Encode(index.Summarize(1))
	summary, err := record.Decode[record.Successes]([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return NewIndex(index.schedule, summary), len(text)
}

func TestIndexAgreesWithATableOfEveryResult(t *testing.T) {
	const items, minutes = 2, 24 // the even minutes are scheduled
	at := func(minute int) record.Time { return start.Add(time.Duration(minute) * time.Minute) }
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		index := NewIndex(newSchedule(t, "*/2 * * * *"), nil)
		var done [minutes][items]bool
		for step := range 250 {
			minute, item := random.IntN(minutes), random.IntN(items)
			v := record.RunStatus{Fire: at(minute), State: record.Succeeded, Kind: []record.Kind{"", record.KindRerun, record.KindBackfill}[random.IntN(3)]}
			if random.IntN(5) == 0 {
				v.State = []record.State{record.Failed, record.Skipped, record.Stopped}[random.IntN(3)]
			}
			if v.State == record.Succeeded || v.State == record.Failed || v.Kind == record.KindRerun {
				done[minute][item] = v.State == record.Succeeded
			}
			if index.AddPage(newPage(items, item, v)); random.IntN(20) == 0 {
				index, _ = roundTrip(t, index)
			}

			first := random.IntN(minutes)
			last := first + random.IntN(min(6, minutes-first))
			wantAny, wantAll := false, true
			for m := first; m <= last; m++ {
				whole := done[m] == [items]bool{true, true}
				wantAny, wantAll = wantAny || whole, wantAll && (whole || m%2 == 1 && first < last)
			}
			if gotAny, gotAll := index.AnySucceeded(at(first), at(last)), index.AllSucceeded(at(first), at(last)); gotAny != wantAny || gotAll != wantAll {
				t.Fatalf("seed %d, step %d: minutes %d to %d have any %v and all %v; results: %v", seed, step, first, last, gotAny, gotAll, done)
			}
		}
	}
}

func TestWithoutAScheduleAllMeansEveryKnownFire(t *testing.T) {
	index := NewIndex(newSchedule(t, ""), nil)
	for _, step := range []struct {
		fire  record.Time
		state record.State
		want  bool
	}{{start + 1, record.Succeeded, true}, {start + 2, record.Failed, false}, {start + 2, record.Succeeded, true}} {
		index.AddPage(newPage(1, 0, record.RunStatus{Fire: step.fire, State: step.state}))
		if index, _ = roundTrip(t, index); index.AllSucceeded(start, start+10) != step.want {
			t.Errorf("after %+v, All is %v", step, !step.want)
		}
	}
	if index.AllSucceeded(start+20, start+30) {
		t.Error("a window with no fire is met")
	}
}

func TestItemsOfDifferentCountsMakeNoCompleteFire(t *testing.T) {
	index, v := NewIndex(newSchedule(t, ""), nil), record.RunStatus{Fire: start, State: record.Succeeded}
	index.AddPage(newPage(2, 0, v))
	if index.AddPage(newPage(3, 1, v)); index.AnySucceeded(start, start) {
		t.Error("the fire has succeeded")
	}
}

func TestSummaryOfAFlakyJobStaysSmallAndKnowsEveryDay(t *testing.T) {
	const days, perDay, step = 70, 288, 5 * time.Minute
	index := NewIndex(newSchedule(t, "*/5 * * * *"), nil)
	at := func(n int) record.Time { return start.Add(time.Duration(n) * step) }
	for n := range days * perDay {
		day := n / perDay // every tenth day succeeds, the next day fails, and the others alternate
		for item := range 2 {
			if day%10 == 0 || day%10 != 1 && (n%3 != 0 || item == 0) {
				index.AddPage(newPage(2, item, record.RunStatus{Fire: at(n), State: record.Succeeded}))
			}
		}
	}
	index, size := roundTrip(t, index)
	if size > 64<<10 {
		t.Errorf("the summary has %d bytes", size)
	}
	for day := range days {
		first, last := at(day*perDay), at((day+1)*perDay)-1
		if gotAny, gotAll := index.AnySucceeded(first, last), index.AllSucceeded(first, last); gotAny != (day%10 != 1) || gotAll != (day%10 == 0) {
			t.Errorf("day %d has any %v and all %v", day, gotAny, gotAll)
		}
	}
	for n := days*perDay - 3*perDay; n < days*perDay; n++ {
		if index.AnySucceeded(at(n), at(n)) != (n%3 != 0) {
			t.Fatalf("the answer for the recent fire %v is wrong", at(n))
		}
	}
}
