package timeline_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

const origin record.Time = 1_800_000_000_000

type fire struct {
	at         record.Time
	skipReason string
}

// newRandomJob returns settings with a few edits, and their fires for item 0 in the first two minutes, computed by
// brute force.
func newRandomJob(random *rand.Rand) (*record.Active, []fire) {
	a := &record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: 2, After: origin + record.Time(random.IntN(20))*500}}}
	cut := origin + record.Time(20+random.IntN(200))*500
	a.Counts = append(a.Counts, record.ShardEpoch{Epoch: 2, Shards: 3, After: cut})
	var fires []fire
	after := origin
	for remaining := random.IntN(6); remaining >= 0; remaining-- {
		seconds, through := random.IntN(5), after+record.Time(random.IntN(30))*500
		p := record.Period{After: after, Paused: random.IntN(4) == 0, Disabled: record.Items{random.IntN(4)}}
		if seconds > 0 {
			p.Cron = fmt.Sprintf("@every %ds", seconds)
		}
		if a.Past = append(a.Past, p); remaining == 0 {
			a.Past, through = a.Past[:len(a.Past)-1], cut
			a.Since, a.Schedule, a.Paused, a.Disabled = after, p.Schedule, p.Paused, p.Disabled
		}
		skipReason := ""
		if p.Paused {
			skipReason = record.ReasonPaused
		} else if p.Disabled[0] == 0 {
			skipReason = record.ReasonDisabled
		}
		for t := origin; seconds > 0 && t <= min(through, cut); t += 1000 {
			if t > max(after, a.Counts[0].After) && t%record.Time(seconds*1000) == 0 {
				fires = append(fires, fire{t, skipReason})
			}
		}
		after = through
	}
	return a, fires
}

func newTimeline(t *testing.T, a *record.Active) *timeline.Timeline {
	t.Helper()
	jobTimeline, err := timeline.New(a)
	if err != nil {
		t.Fatal(err)
	}
	return jobTimeline
}

func TestTimelineMatchesBruteForce(t *testing.T) {
	t.Parallel()
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, fires := newRandomJob(random)
		jobTimeline := newTimeline(t, a)
		for range 10 {
			span := record.Span{After: origin + record.Time(random.IntN(100))*500}
			span.Through = span.After + record.Time(random.IntN(100))*500
			var next, prev record.Time
			var inside, listed []fire
			var enabled []record.Time
			for _, f := range fires {
				if f.at <= span.After {
					prev = f.at
				} else if next == 0 {
					next = f.at
				}
				if span.Has(f.at) {
					if inside = append(inside, f); f.skipReason == "" {
						enabled = append(enabled, f.at)
					}
				}
			}
			if jobTimeline.Next(span.After) != next || jobTimeline.Prev(span.After) != prev {
				t.Fatalf("seed %d: around %v are %v and %v, want %v and %v", seed, span.After, jobTimeline.Prev(span.After), jobTimeline.Next(span.After), prev, next)
			}
			for s := range jobTimeline.FireRanges(span, 0) {
				before := len(listed)
				for at := s.First; at != 0 && at <= s.Last; at = jobTimeline.Next(at) {
					if listed = append(listed, fire{at, s.SkipReason}); jobTimeline.SkipReason(at, 0) != s.SkipReason {
						t.Fatalf("seed %d: %v is %q in %+v", seed, at, jobTimeline.SkipReason(at, 0), s)
					}
				}
				if int64(len(listed)-before) != s.Fires {
					t.Fatalf("seed %d: %+v has %d fires", seed, s, len(listed)-before)
				}
			}
			if !slices.Equal(listed, inside) {
				t.Fatalf("seed %d: the fire ranges have %v, want %v", seed, listed, inside)
			}
			n, oldest := 1+random.IntN(8), record.Time(0)
			if len(enabled) > 0 {
				oldest = enabled[max(0, len(enabled)-n)]
			}
			if got := jobTimeline.OldestOf(int64(n), span, 0); got != oldest {
				t.Fatalf("seed %d: the oldest of the newest %d is %v, want %v", seed, n, got, oldest)
			}
		}
	}
}

// Iterating over these three billion fires would exceed the test's timeout.
func TestLongSpanIsCountedWithoutIteration(t *testing.T) {
	t.Parallel()
	a := &record.Active{Since: origin, Counts: []record.ShardEpoch{{Shards: 1, After: origin}}}
	a.Cron = "* * * * * *"
	const seconds = 36_500 * 86_400
	jobTimeline, span := newTimeline(t, a), record.Span{After: origin, Through: origin.Add(seconds * time.Second)}
	want := []timeline.FireRange{{First: origin + 1000, Last: span.Through, Fires: seconds}}
	if got := slices.Collect(jobTimeline.FireRanges(span, 0)); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := jobTimeline.OldestOf(1000, span, 0); got != span.Through-999_000 {
		t.Errorf("the backlog starts at %v", got)
	}
}

func TestItemIsDrainedOnlyWithoutPendingWork(t *testing.T) {
	t.Parallel()
	const cut = origin + 10_500
	for name, c := range map[string]struct {
		item      record.Item
		forgotten record.Time
		want      bool
	}{
		"at the last fire":       {item: record.Item{Cursor: origin + 10_000}, want: true},
		"a fire behind":          {item: record.Item{Cursor: origin + 9000}},
		"never held":             {},
		"an open run":            {item: record.Item{Cursor: cut, Open: []record.Run{{Request: "r"}}}},
		"behind trimmed periods": {item: record.Item{Cursor: origin}, forgotten: cut + 5000},
		"trimmed past the cut":   {item: record.Item{Cursor: cut}, forgotten: cut + 5000, want: true},
	} {
		a := &record.Active{Since: max(origin, c.forgotten), TrimmedThrough: c.forgotten, Counts: []record.ShardEpoch{{Shards: 1, After: origin}, {Shards: 2, After: cut}}}
		a.Cron = "@every 1s"
		if got := newTimeline(t, a).Drained(&c.item); got != c.want {
			t.Errorf("%s: drained is %v", name, got)
		}
	}
}

func TestInvalidSettingsAreRejected(t *testing.T) {
	t.Parallel()
	one := []record.ShardEpoch{{Shards: 1}}
	for name, a := range map[string]record.Active{
		"no count":      {},
		"no items":      {Counts: []record.ShardEpoch{{}}},
		"a bad cron":    {Counts: one, Past: []record.Period{{Cron: "soon"}}},
		"a bad exclude": {Counts: one, Settings: record.Settings{Schedule: record.Schedule{Cron: "@daily", Exclude: []string{"Easter"}}}},
	} {
		if _, err := timeline.New(&a); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}

func TestOffset(t *testing.T) {
	t.Parallel()
	getOffset := func(jitter time.Duration) time.Duration {
		return timeline.Offset("a", "b", &record.Active{Jitter: record.Duration(jitter)})
	}
	// The first eight bytes of the SHA-256 of "a/b" are c14cddc033f64b9d.
	if got, expected := getOffset(time.Minute), 0xc14cddc033f64b9d%60_000*time.Millisecond; got != expected {
		t.Errorf("got %v, expected %v", got, expected)
	}
	for _, jitter := range []time.Duration{-time.Second, 0, time.Microsecond, time.Millisecond} {
		if got := getOffset(jitter); got != 0 {
			t.Errorf("jitter %v gives %v", jitter, got)
		}
	}
}
