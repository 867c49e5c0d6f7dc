package follow

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

func newRunResult(item int, fire record.Time, state record.State) record.Result {
	return record.Result{Fire: fire, State: state, Attempts: 1, Item: item, Started: fire, Ended: fire + 1}
}

func newSkipResult(item int, first, last record.Time) record.Result {
	r := record.Result{Fire: first, State: record.Skipped, Reason: record.ReasonMisfire, Item: item, Ended: last}
	if last > first {
		r.Through, r.Fires = last, int64(last-first)/1000+1
	}
	return r
}

// newPages puts each result on a separate page.
func newPages(count int, results ...record.Result) (pages []ledger.Page) {
	for i, r := range results {
		page := &record.Page{Epoch: 1, Count: count}
		page.Add(r)
		pages = append(pages, ledger.Page{Job: "job", Rev: int64(i + 1), Page: page})
	}
	return pages
}

func formatFire(f *Fire) string {
	s := f.Summary()
	return fmt.Sprintf("%s%d-%d×%d %s %v", f.Request, f.Key.Fire/1000, f.Through/1000, f.Fires, s.State, s.Tally)
}

func drainReady(b *fireAggregator, limit int) (lines []string) {
	for ; b.peekReady() != nil && len(lines) < limit; b.popReady() {
		lines = append(lines, formatFire(b.peekReady()))
	}
	return lines
}

func TestFireIsDeliveredOnceWithAllResults(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		results []record.Result
		want    []string
	}{
		"one outcome": {
			[]record.Result{newRunResult(0, 1000, record.Succeeded), newRunResult(0, 2000, record.Succeeded), newRunResult(1, 1000, record.Failed)},
			[]string{"1-0×0 failed map[failed:1 succeeded:1]"},
		},
		"a span is one event": {
			[]record.Result{newSkipResult(0, 1000, 9000), newSkipResult(1, 1000, 9000)},
			[]string{"1-9×9 skipped map[skipped:2]"},
		},
		"a run splits a span": {
			[]record.Result{newSkipResult(0, 1000, 9000), newSkipResult(1, 1000, 4000), newRunResult(1, 5000, record.Succeeded), newSkipResult(1, 6000, 9000)},
			[]string{"1-4×4 skipped map[skipped:2]", "5-0×0 skipped map[skipped:1 succeeded:1]", "6-9×4 skipped map[skipped:2]"},
		},
		"a fire that an item never had": {
			[]record.Result{newRunResult(0, 1000, record.Succeeded), newRunResult(0, 2000, record.Succeeded), newRunResult(1, 2000, record.Succeeded)},
			[]string{"1-0×0 interrupted map[succeeded:1]", "2-0×0 succeeded map[succeeded:2]"},
		},
		"a disabled item's late skips": {
			[]record.Result{newSkipResult(1, 1000, 4000), newRunResult(0, 5000, record.Succeeded), newRunResult(1, 5000, record.Succeeded)},
			[]string{"5-0×0 succeeded map[succeeded:2]"},
		},
	} {
		b, pages := newFireAggregator(record.Follower{}), newPages(2, c.results...)
		b.addPages(pages, int64(len(pages)), time.Now())
		if got := drainReady(b, 100); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

// newRandomLedger returns the pages of a schedule whose items skip at random and of a backfill whose fires end out
// of order, and the number of failed runs of each fire.
func newRandomLedger(random *rand.Rand, count int) ([]ledger.Page, map[string]int64) {
	const fires = 30
	var queues [][]record.Result
	failures := map[string]int64{}
	for item := range count {
		var scheduled, backfilled []record.Result
		result := func(request string, fire record.Time) record.Result {
			r := newRunResult(item, fire*1000, []record.State{record.Succeeded, record.Failed}[random.IntN(2)])
			if r.Request = request; r.State == record.Failed {
				failures[fmt.Sprint(request, int64(fire))]++
			}
			return r
		}
		for fire := record.Time(1); fire <= fires; fire++ {
			if first := fire; random.IntN(4) == 0 {
				fire = min(fires, fire+record.Time(random.IntN(5)))
				scheduled = append(scheduled, newSkipResult(item, first*1000, fire*1000))
			} else {
				scheduled = append(scheduled, result("", fire))
			}
		}
		for fire := range record.Time(fires) {
			backfilled = slices.Insert(backfilled, max(0, len(backfilled)-random.IntN(5)), result("b", fire+1))
		}
		queues = append(queues, scheduled, backfilled)
	}
	var results []record.Result
	for len(queues) > 0 {
		i := random.IntN(len(queues))
		results, queues[i] = append(results, queues[i][0]), queues[i][1:]
		queues = slices.DeleteFunc(queues, func(q []record.Result) bool { return len(q) == 0 })
	}
	return newPages(count, results...), failures
}

func TestAggregatorResumesFromStoredPosition(t *testing.T) {
	t.Parallel()
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 1))
		count := 1 + random.IntN(4)
		pages, failures := newRandomLedger(random, count)

		uninterrupted := newFireAggregator(record.Follower{})
		uninterrupted.addPages(pages, int64(len(pages)), time.Now())
		var want []string
		covered, failed := map[string]int{}, map[string]int64{}
		for ; uninterrupted.peekReady() != nil; uninterrupted.popReady() {
			f := uninterrupted.peekReady()
			want = append(want, formatFire(f))
			for fire := f.Key.Fire; fire <= max(f.Key.Fire, f.Through); fire += 1000 {
				covered[fmt.Sprint(f.Request, int64(fire/1000))] += len(f.Results)
			}
			if n := f.Summary().Tally[record.Failed]; n > 0 {
				failed[fmt.Sprint(f.Request, int64(f.Key.Fire/1000))] = n
			}
		}
		if len(covered) != 60 || slices.ContainsFunc(slices.Collect(maps.Values(covered)), func(n int) bool { return n != count }) || !maps.Equal(failed, failures) {
			t.Fatalf("seed %d: the fires have %v results of %d, and the failures %v of %v", seed, covered, count, failed, failures)
		}

		var got []string
		var position record.Follower
		b := newFireAggregator(position)
		for b.readRev < int64(len(pages)) || b.peekReady() != nil {
			next := min(b.readRev+random.Int64N(6), int64(len(pages)))
			b.addPages(pages[b.readRev:next], next, time.Now())
			if got = append(got, drainReady(b, random.IntN(4))...); b.isReplaying() {
				continue
			}
			position = record.Follower{}
			if b.fillPosition(&position); random.IntN(3) == 0 {
				b = newFireAggregator(position)
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("seed %d: with restarts\n%q\nand without\n%q", seed, got, want)
		}
		position = record.Follower{}
		if b.fillPosition(&position); len(position.Open) > 0 || position.Rev != int64(len(pages)) || len(b.streams) > 0 {
			t.Fatalf("seed %d: all fires have ended, and the position is %+v", seed, position)
		}
	}
}

func TestNewFollowerSkipsFiresThatEndedEarlier(t *testing.T) {
	t.Parallel()
	pages := newPages(2, newRunResult(1, 1000, record.Failed), newRunResult(0, 2000, record.Succeeded), newRunResult(1, 2000, record.Succeeded),
		newRunResult(0, 3000, record.Failed), newRunResult(1, 3000, record.Succeeded))
	b := newFireAggregator(newPosition(4, false, true))
	b.addPages(pages, 5, time.Now())
	if got, want := drainReady(b, 100), []string{"3-0×0 failed map[failed:1 succeeded:1]"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPageEntriesAreAppliedInFireOrder(t *testing.T) {
	t.Parallel()
	pages := newPages(2, newRunResult(0, 1000, record.Succeeded), newSkipResult(0, 2000, 5000))
	pages[1].Add(newSkipResult(1, 1000, 1000))
	pages[1].Add(newSkipResult(1, 2000, 5000))
	b := newFireAggregator(record.Follower{})
	b.addPages(pages, 2, time.Now())
	if got, want := drainReady(b, 100), []string{"1-0×0 skipped map[skipped:1 succeeded:1]", "2-5×4 skipped map[skipped:2]"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestCloseWatermarkWaitsForEarlierPages(t *testing.T) {
	t.Parallel()
	pages := newPages(3, newRunResult(0, 1000, record.Succeeded), newRunResult(1, 1000, record.Failed))
	b := newFireAggregator(record.Follower{})
	b.addPages(pages[:1], 1, time.Now())
	b.setCloseWatermark(b.streams[streamKey{Source: ledger.Source{Job: "job"}}], closeWatermark{rev: 2, through: maxTime})
	if b.addPages(nil, 1, time.Now()); b.peekReady() != nil {
		t.Fatal("the fire ended before its last page was read")
	}
	b.addPages(pages[1:], 2, time.Now())
	if f := b.peekReady(); f == nil || f.Missing != 1 || formatFire(f) != "1-0×0 failed map[failed:1 succeeded:1]" {
		t.Errorf("got %+v", f)
	}
}
