package journal

import (
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// hasFireEnded reports whether each item of a fire had succeeded or exhausted its retries by t.
func (c *checker) hasFireEnded(attempts []*Attempt, t time.Time) bool {
	ended := map[int]bool{}
	for _, a := range attempts {
		if (a.Status == Succeeded || c.isExhausted(a)) && !a.End.After(t) {
			ended[a.Item] = true
		}
	}
	return len(attempts) > 0 && len(ended) == attempts[0].Count
}

func (c *checker) isExhausted(a *Attempt) bool {
	return a.Status == FailedPermanently || a.Status == Failed && a.Number > c.Retries
}

// checkHooks requires a BeforeFire before each fire's first attempt and an AfterFire after its last. Only a fault
// may repeat either.
func (c *checker) checkHooks() {
	if !c.Hooks {
		return
	}
	calls := map[EventKind]map[record.Time][]Hook{BeforeFire: {}, AfterFire: {}}
	for _, p := range c.history.Processes {
		for _, hook := range p.Hooks {
			if hook.Job == c.Name {
				calls[hook.Kind][record.At(hook.Fire)] = append(calls[hook.Kind][record.At(hook.Fire)], hook)
			}
		}
	}
	for fire, attempts := range c.byFire {
		first := slices.MinFunc(attempts, compareStarts)
		before, after := calls[BeforeFire][fire], calls[AfterFire][fire]
		if !slices.ContainsFunc(before, func(h Hook) bool { return !h.To.After(first.Start) }) || isHookRepeated(before) {
			c.addViolation(WrongHookCall, "%v has these calls of BeforeFire: %v", first, before)
		}
		missed := len(after) == 0 && !fire.Time().After(c.history.Through)
		if missed || isHookRepeated(after) || slices.ContainsFunc(after, func(h Hook) bool { return !c.hasFireEnded(attempts, h.From) }) {
			c.addViolation(WrongHookCall, "%v have these calls of AfterFire: %v", attempts, after)
		}
	}
}

// isHookRepeated reports whether more than one of calls was on a lease that no fault ended.
func isHookRepeated(calls []Hook) bool {
	return len(slices.DeleteFunc(slices.Clone(calls), func(h Hook) bool { return !h.Lease.Aborted.IsZero() })) > 1
}

// checkRecords requires that each successful run of a stream has processed exactly its records. Only a fault may
// repeat records, and only those in flight.
func (c *checker) checkRecords() {
	if c.Behavior != Streaming {
		return
	}
	for key, attempts := range c.runs {
		processor, repeated := map[int64]*Attempt{}, map[*Attempt]int{}
		for _, a := range attempts {
			for _, n := range a.Records {
				if earlier := processor[n]; earlier != nil {
					repeated[earlier]++
				}
				processor[n] = a
			}
		}
		for a, n := range repeated {
			if a.Lease.Aborted.IsZero() || n > BatchesInFlight*RecordsPerBatch {
				c.addViolation(WrongRecords, "%d records of %v were repeated in %v", n, a, attempts)
			}
		}
		first, last := GetRecordRange(key.time.Time())
		records := slices.Sorted(maps.Keys(processor))
		isComplete := len(records) == RecordsPerFire && records[0] == first && records[len(records)-1] == last
		if !isComplete && attempts[len(attempts)-1].Status == Succeeded {
			c.addViolation(WrongRecords, "%v processed %v, and not %d to %d", attempts, records, first, last)
		}
	}
}
