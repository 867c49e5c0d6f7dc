package journal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// getClockTolerance returns how far two stored times, or a stored time and the journal, can disagree.
func (h *History) getClockTolerance() time.Duration { return 2*h.MaxClockSkew + 2*time.Millisecond }

// listResults returns the final results in the ledger that match, ordered by fire.
func (c *checker) listResults(match func(*admin.Run) bool) (results []*admin.Run) {
	for i := range c.Ledger {
		if result := &c.Ledger[i]; result.State.Final() && match(result) {
			results = append(results, result)
		}
	}
	slices.SortStableFunc(results, func(a, b *admin.Run) int { return a.FireTime.Compare(b.FireTime) })
	return results
}

func isScheduled(result *admin.Run) bool { return result.Request == "" }

func getRunKey(result *admin.Run) runKey {
	return runKey{fireKey{record.At(result.FireTime), result.Request}, result.Item}
}

// checkSingleItemFires is checkFires for the runs that the items schedule themselves. Each needs one result, except that
// an item's last run can be open if it is continuous or is due after History.Through.
func (c *checker) checkSingleItemFires() {
	if !c.HasSingleItemFires() {
		return
	}
	results, lastFires := map[runKey][]*admin.Run{}, map[int]record.Time{}
	for key := range c.runs {
		results[key] = nil
	}
	for _, result := range c.listResults(isScheduled) {
		results[getRunKey(result)] = append(results[getRunKey(result)], result)
	}
	maps.DeleteFunc(results, func(key runKey, _ []*admin.Run) bool { return key.request != "" })
	for key := range results {
		lastFires[key.item] = max(lastFires[key.item], key.time)
	}
	for key, stored := range results {
		isOpen := slices.ContainsFunc(c.Ledger, func(run admin.Run) bool { return getRunKey(&run) == key })
		isLast := key.time == lastFires[key.item] || c.history.HasClockJump && isOpen // a jump leaves results with later fire times
		mayBeOpen := isLast && (c.Continuous && isOpen || key.time.Time().After(c.history.Through))
		if len(stored) > 0 || !mayBeOpen {
			c.checkRun(&fire{fireKey: key.fireKey, results: map[int][]*admin.Run{key.item: stored}}, key.item)
		}
	}
}

// isExpectedContinuousResult requires a failure if the handler returned by itself, and otherwise a cause that occurred.
// A request must not run.
func (c *checker) isExpectedContinuousResult(result *admin.Run, attempts []*Attempt) bool {
	switch {
	case result.Request != "":
		return len(attempts) == 0 && result.State != admin.Succeeded
	case result.State == admin.Failed:
		return slices.ContainsFunc(attempts, func(a *Attempt) bool { return !slices.Contains([]Status{"", Stopped, Interrupted, Yielded}, a.Status) })
	case result.State != admin.Stopped:
		return false
	case result.Reason == record.ReasonPaused:
		return slices.ContainsFunc(c.Periods, func(p Period) bool { return p.Paused })
	case result.Reason == record.ReasonDisabled:
		return slices.ContainsFunc(c.Periods, func(p Period) bool { return p.Disabled.Has(result.Item) })
	case result.Reason == record.ReasonMoved, result.Reason == record.ReasonDrained, result.Reason == record.ReasonCountChange:
		return true
	}
	return slices.ContainsFunc(c.Stops, func(stop Stop) bool { return stop.matches(getRunKey(result)) })
}

// checkDelays requires that an item's run is due at least FixedDelay after its previous run has ended, or RetryDelay
// after a continuous run has failed, and that it does not start before it is due.
func (c *checker) checkDelays() {
	if !c.HasSingleItemFires() || c.history.HasClockJump {
		return
	}
	tolerance, previous := c.history.getClockTolerance(), map[int]*admin.Run{}
	for _, next := range c.listResults(isScheduled) {
		last := previous[next.Item]
		previous[next.Item] = next
		due := next.FireTime
		if attempts := c.runs[getRunKey(next)]; len(attempts) > 0 && c.Continuous {
			due = attempts[0].Start // it does not wait for a fire time that another clock has pushed ahead
		} else if len(attempts) > 0 && attempts[0].Start.Add(tolerance).Before(due) {
			c.addViolation(UnscheduledRun, "%v", attempts[0])
		}
		if last == nil || c.Continuous && last.State != admin.Failed {
			continue
		}
		delay, ended := cmp.Or(c.FixedDelay, RetryDelay), last.Ended
		for _, a := range c.runs[getRunKey(last)] {
			if a.Lease.Aborted.IsZero() {
				ended = maxTime(ended, a.End)
			}
		}
		if next.Count == last.Count && due.Add(tolerance).Before(ended.Add(delay)) {
			c.addViolation(WrongDelay, "%s ended at %v, and %s is due at %v; the delay is %v", last.ID, ended, next.ID, due, delay)
		}
	}
}

// isSuperseded reports whether OverlapCancel can have ended a run, because a later fire was due.
func (c *checker) isSuperseded(f *fire, result *admin.Run) bool {
	interval := time.Second // an edit can move the next fire to any later second
	if len(c.Periods) == 1 {
		interval = c.Periods[0].Every
	}
	return c.Overlap == shardjob.OverlapCancel && f.request == "" && !result.Ended.Add(c.history.getClockTolerance()).Before(result.FireTime.Add(interval))
}

// checkCancellations requires under OverlapCancel that no process continues a scheduled run for a lease TTL, of the time
// in which it is scheduled, after the next fire is due. It does not check a job that was edited.
func (c *checker) checkCancellations() {
	if c.Overlap != shardjob.OverlapCancel || len(c.Periods) != 1 || c.history.HasClockJump {
		return
	}
	for _, a := range c.attempts {
		due := a.Fire.Add(c.Periods[0].Every + c.Jitter + c.history.MaxClockSkew)
		if p := a.Lease.Process; a.Request == "" && p.GetScheduledTime(Interval{maxTime(due, a.Start), a.End}) > c.history.LeaseTTL {
			c.addViolation(MissingCancellation, "%v, although the next fire was due at %v", a, due)
		}
	}
}

// checkFailurePauses requires that PauseAfterFailures consecutive fires have failed before each pause, and after the
// previous one.
func (c *checker) checkFailurePauses() {
	if c.PauseAfterFailures == 0 {
		return
	}
	var lastPause time.Time
	for i, period := range c.Periods {
		if !period.Paused || i > 0 && c.Periods[i-1].Paused {
			continue
		}
		tolerance := c.history.getClockTolerance()
		results := c.listResults(func(result *admin.Run) bool {
			return result.State != admin.Skipped && result.Ended.After(lastPause.Add(-tolerance)) && result.FireTime.Before(period.After.Add(tolerance))
		})
		if count := countConsecutiveFailures(results); count < c.PauseAfterFailures {
			c.addViolation(WrongPause, "%s was paused at %v, after %d consecutive failed fires", c.Name, period.After, count)
		}
		lastPause = period.After
	}
}

// countConsecutiveFailures returns the longest sequence of fires that each have a failed result.
func countConsecutiveFailures(results []*admin.Run) (longest int) {
	hasFailed := map[record.Time]bool{}
	for _, result := range results {
		at := record.At(result.FireTime)
		hasFailed[at] = hasFailed[at] || result.State == admin.Failed
	}
	count := 0
	for _, at := range slices.Sorted(maps.Keys(hasFailed)) {
		if count++; !hasFailed[at] {
			count = 0
		}
		longest = max(longest, count)
	}
	return longest
}
