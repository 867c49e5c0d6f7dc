// Package timeline computes a job's fires across its edits and pauses.
package timeline

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"iter"
	"math"
	"sort"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Compile parses a stored schedule. It returns nil for one that has no cron.
func Compile(s record.Schedule) (*cron.Schedule, error) {
	if s.Cron == "" {
		return nil, nil
	}
	schedule, err := parseCached(s.Cron, s.Zone)
	if err != nil || (s.Start == 0 && s.End == 0 && len(s.Exclude) == 0) {
		return schedule, err
	}
	return schedule.Within(s.Start.Time(), s.End.Time(), s.Exclude)
}

// GetRequestFireAfter returns the request's first fire after the given one, or zero.
func GetRequestFireAfter(request *record.Request, after record.Time) record.Time {
	if after == 0 || after < request.Fire {
		return request.Fire
	}
	if schedule, _ := Compile(request.Schedule); schedule != nil {
		if next := record.At(schedule.Next(after.Time())); next <= request.Through {
			return next
		}
	}
	return 0
}

// Offset returns how long after its time each of a job's fires starts: whole milliseconds in [0, a.Jitter), from a
// hash of the job's name, so it is the same on every machine.
func Offset(namespace, job string, a *record.Active) time.Duration {
	jitter := a.Jitter.D().Milliseconds()
	if jitter < 1 {
		return 0
	}
	sum := sha256.Sum256([]byte(namespace + "/" + job))
	return time.Duration(binary.BigEndian.Uint64(sum[:])%uint64(jitter)) * time.Millisecond
}

// Timeline is the fires of the current shard count, paused ones included. It is not safe for concurrent use.
type Timeline struct {
	periods []period
	modes   *record.Modes
	// disabled and paused are the current settings.
	disabled     record.Items
	paused       bool
	closing      bool
	isFirstCount bool
	// trimmed is the span of the count whose periods are no longer stored.
	trimmed record.Span
	// memo caches Next, which all items of a job call with the same two arguments.
	memo [2]struct{ after, next record.Time }
}

type period struct {
	span     record.Span
	schedule *cron.Schedule
	paused   bool
	disabled record.Items
}

func (p *period) getSkipReason(item int) string { return getSkipReason(p.paused, p.disabled, item) }

func getSkipReason(paused bool, disabled record.Items, item int) string {
	switch {
	case paused:
		return record.ReasonPaused
	case disabled.Has(item):
		return record.ReasonDisabled
	}
	return ""
}

// noModes is shared by the jobs without modes.
var noModes record.Modes

// New compiles a job's settings.
func New(a *record.Active) (*Timeline, error) {
	if len(a.Counts) == 0 || a.Counts[0].Shards < 1 || a.Counts[0].Shards > record.MaxShards {
		return nil, errors.New("it has no valid shard count")
	}
	count := record.Span{After: a.Counts[0].After, Through: math.MaxInt64}
	if len(a.Counts) > 1 {
		count.Through = a.Counts[1].After
	}
	periods := a.Periods()
	t := &Timeline{modes: &noModes, paused: a.Paused, disabled: a.Disabled, closing: len(a.Counts) > 1}
	if modes := a.Modes(); modes != noModes {
		t.modes = new(modes)
	}
	t.isFirstCount = count.After <= periods[0].After
	t.trimmed = record.Span{After: count.After, Through: min(count.Through, a.TrimmedThrough)}
	for i, p := range periods {
		span := record.Span{After: max(p.After, count.After), Through: count.Through}
		if i+1 < len(periods) {
			span.Through = min(span.Through, periods[i+1].After)
		}
		schedule, err := Compile(p.Schedule)
		if err != nil {
			return nil, err
		}
		if schedule != nil && span.After < span.Through {
			t.periods = append(t.periods, period{span, schedule, p.Paused, p.Disabled})
		}
	}
	return t, nil
}

// Closing reports whether the next shard count waits for this one to run its last fire.
func (t *Timeline) Closing() bool { return t.closing }

// IsFirstCount reports whether the current count is the one that the job was created with.
func (t *Timeline) IsFirstCount() bool { return t.isFirstCount }

// Modes returns the job's modes, which the caller must not change.
func (t *Timeline) Modes() *record.Modes { return t.modes }

// GetSingleItemDueTime returns when the next run of an idle continuous or fixed-delay item is due. It returns zero
// if no earlier run delays it.
func (t *Timeline) GetSingleItemDueTime(it *record.Item) record.Time {
	switch {
	case it.BusyUntil == 0:
		return 0
	case t.modes.FixedDelay != 0:
		return it.BusyUntil.Add(t.modes.FixedDelay)
	case t.modes.Continuous && it.LastFailure != nil:
		return it.LastFailure.RestartAt
	}
	return 0
}

// CurrentSkipReason returns why item is paused or disabled now, or "" if it is neither.
func (t *Timeline) CurrentSkipReason(item int) string {
	return getSkipReason(t.paused, t.disabled, item)
}

// SkipReason returns why item does not run fire, or "" if it does.
func (t *Timeline) SkipReason(fire record.Time, item int) string {
	for i := len(t.periods) - 1; i >= 0; i-- {
		if p := &t.periods[i]; p.span.Has(fire) {
			return p.getSkipReason(item)
		}
	}
	return ""
}

// Next returns the first fire after the given time, or zero.
func (t *Timeline) Next(after record.Time) record.Time {
	for _, m := range t.memo {
		if m.after == after && after != 0 {
			return m.next
		}
	}
	var next record.Time
	for i := 0; i < len(t.periods) && next == 0; i++ {
		next = t.periods[i].next(after)
	}
	t.memo[1] = t.memo[0]
	t.memo[0].after, t.memo[0].next = after, next
	return next
}

// NextEnabled returns the first fire after the given time that item does not skip, or zero.
func (t *Timeline) NextEnabled(after record.Time, item int) record.Time {
	if next := t.Next(after); next == 0 || t.SkipReason(next, item) == "" {
		return next
	}
	for i := range t.periods {
		if p := &t.periods[i]; p.getSkipReason(item) == "" && p.next(after) != 0 {
			return p.next(after)
		}
	}
	return 0
}

func (p *period) next(after record.Time) record.Time {
	if after >= p.span.Through {
		return 0
	}
	return p.filterBySpan(record.At(p.schedule.Next(max(after, p.span.After, 1).Time())))
}

func (p *period) prev(at record.Time) record.Time {
	if at <= p.span.After {
		return 0
	}
	return p.filterBySpan(record.At(p.schedule.Prev(min(at, p.span.Through).Time())))
}

func (p *period) filterBySpan(fire record.Time) record.Time {
	if p.span.Has(fire) {
		return fire
	}
	return 0
}

// Prev returns the newest fire at or before the given time, or zero.
func (t *Timeline) Prev(at record.Time) record.Time {
	for i := len(t.periods) - 1; i >= 0; i-- {
		if fire := t.periods[i].prev(at); fire != 0 {
			return fire
		}
	}
	return 0
}

// FireRange is consecutive fires that have the same SkipReason.
type FireRange struct {
	First, Last record.Time
	Fires       int64
	SkipReason  string
}

// FireRanges returns the fires in span, oldest first, without iterating over each fire.
func (t *Timeline) FireRanges(span record.Span, item int) iter.Seq[FireRange] {
	return func(yield func(FireRange) bool) {
		for i := range t.periods {
			p := &t.periods[i]
			first := p.next(span.After)
			if first == 0 || first > span.Through {
				continue
			}
			last := p.prev(span.Through)
			if !yield(FireRange{first, last, 1 + p.schedule.Count(first.Time(), last.Time()), p.getSkipReason(item)}) {
				return
			}
		}
	}
}

// OldestOf returns the oldest of the newest n fires in span that item does not skip, or zero.
func (t *Timeline) OldestOf(n int64, span record.Span, item int) record.Time {
	countEnabled := func(after record.Time) (first record.Time, fires int64) {
		for s := range t.FireRanges(record.Span{After: after, Through: span.Through}, item) {
			if s.SkipReason == "" {
				if fires == 0 {
					first = s.First
				}
				fires += s.Fires
			}
		}
		return first, fires
	}
	first, fires := countEnabled(span.After)
	if fires > n {
		first, _ = countEnabled(first + record.Time(sort.Search(int(span.Through-first), func(ms int) bool {
			_, fires := countEnabled(first + record.Time(ms))
			return fires <= n
		})))
	}
	return first
}

// TrimmedSpan returns the span after cursor whose fires can no longer be listed. It is usually empty.
func (t *Timeline) TrimmedSpan(cursor record.Time) record.Span {
	return record.Span{After: max(cursor, t.trimmed.After), Through: t.trimmed.Through}
}

// Drained reports whether an item of a closing count has nothing left to run.
func (t *Timeline) Drained(it *record.Item) bool {
	trimmed := t.TrimmedSpan(it.Cursor)
	return len(it.Open) == 0 && t.Next(it.Cursor) == 0 && trimmed.After >= trimmed.Through
}
