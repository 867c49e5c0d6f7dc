package journal

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// timerChecker checks one timer id of a queue.
type timerChecker struct {
	*checker
	*TimerHistory
	timerRuns []Attempts  // the attempts of each fire of each version, in the order of their first attempts
	results   []admin.Run // its failures and skips
	// skew is how early a holder's clock can make a claim.
	skew time.Duration
}

// checkTimers checks the handler calls of a timer queue against the calls of its clients.
func (c *checker) checkTimers() {
	if c.Behavior != TimerQueue {
		return
	}
	attemptsByID := map[string]Attempts{}
	for _, p := range c.history.Processes {
		attempts := p.TimerAttempts.ForJob(c.Name)
		c.checkLimit(c.Name+" on "+p.Name, c.TimerSlots, attempts)
		for _, a := range attempts {
			attemptsByID[a.Timer] = append(attemptsByID[a.Timer], a)
		}
	}
	resultsByID := map[string][]admin.Run{}
	for _, result := range c.Ledger {
		var id string
		if _, err := fmt.Sscanf(result.Message, "timer %q", &id); err == nil {
			resultsByID[id] = append(resultsByID[id], result)
		}
	}
	for _, timer := range c.Timers {
		t := &timerChecker{checker: c, TimerHistory: timer, results: resultsByID[timer.ID], skew: c.history.MaxClockSkew}
		if c.history.HasClockJump {
			t.skew = 24 * time.Hour
		}
		t.checkAttempts(attemptsByID[timer.ID])
		t.checkLinearizable()
		delete(attemptsByID, timer.ID)
		c.TimerFireCount += len(t.timerRuns)
	}
	for _, attempts := range attemptsByID {
		c.addViolation(UnscheduledRun, "%v is of a timer that no client has set", attempts[0])
	}
}

// checkAttempts checks what does not depend on the client calls, and groups attempts into timerRuns.
func (t *timerChecker) checkAttempts(attempts Attempts) {
	slices.SortStableFunc(attempts, compareTokens)
	t.checkSequential(attempts)
	for i, a := range attempts {
		if a.Start.Add(t.skew).Before(a.Fire) {
			t.addViolation(EarlyTimer, "%v", a)
		}
		index := slices.IndexFunc(t.timerRuns, func(run Attempts) bool {
			return run[0].RunID == a.RunID || run[0].Version == a.Version && run[0].Fire.Equal(a.Fire)
		})
		if index < 0 {
			index, t.timerRuns = len(t.timerRuns), append(t.timerRuns, nil)
		} else if index < len(t.timerRuns)-1 { // a timer's next run starts only once etcd has the previous result
			t.addViolation(MultipleRepeats, "%v, after %v", a, attempts[i-1])
		}
		t.checkNextAttempt(t.timerRuns[index], a, t.Retries)
		t.timerRuns[index] = append(t.timerRuns[index], a)
	}
	for _, run := range t.timerRuns {
		t.checkFailureResult(run)
	}
}

// checkFailureResult requires one result in the ledger if the run certainly used up its retries, and none unless it
// failed.
func (t *timerChecker) checkFailureResult(run Attempts) {
	last, resultCount := run[len(run)-1], 0
	for _, result := range t.results {
		if result.ID == last.RunID && result.State == admin.Failed {
			resultCount++
		}
	}
	switch {
	case resultCount > 1 || resultCount == 1 && !run.HasStatus(Failed):
		t.addViolation(WrongResult, "%v have %d failures in the ledger", run, resultCount)
	case resultCount == 0 && t.isExhausted(last) && t.isDue(last.End) && !run.HasStatus(Succeeded):
		t.addViolation(MissingResult, "%v", run)
	}
}

// isDue reports whether the test has waited for what the queue had to do at the given time.
func (t *timerChecker) isDue(at time.Time) bool { return !at.After(t.history.Through) }

// checkLinearizable requires one order of the client calls that explains all runs. Otherwise it reports the violations
// of the order that has the fewest.
func (t *timerChecker) checkLinearizable() {
	var best *Report
	for order := range listLinearizations(t.Calls) {
		report := &Report{Violations: map[Violation][]string{}}
		if t.checkModel(t.buildModel(order), report); len(report.Violations) == 0 {
			return
		}
		if best == nil || report.countViolations() < best.countViolations() {
			best = report
		}
	}
	for violation, found := range best.Violations {
		t.addViolation(violation, "timer %q: %s; its calls: %v; its runs: %v", t.ID, strings.Join(found, "; "), t.Calls, t.timerRuns)
	}
}

func (t *timerChecker) checkModel(m timerModel, report *Report) {
	if m.invalidCall != nil {
		report.addViolation(WrongCancelResult, "%v found no timer", m.invalidCall)
	}
	var previous *timerVersion
	for i, run := range t.timerRuns {
		first, v := run[0], m.findVersion(run[0].Version)
		if v == nil || !t.hasFire(m, v, first.Fire) {
			report.addViolation(UnscheduledRun, "no Set has the fire of %v", first)
			continue
		}
		if previous != nil {
			// A new timer starts from the client's clock, which can be behind a fire that has run.
			// So can the cursor after a clock jump.
			isSameSchedule := t.Every > 0 && !t.history.HasClockJump && v.index >= previous.index &&
				!slices.ContainsFunc(m.versions[previous.index+1:v.index+1], func(v *timerVersion) bool { return v.isNew })
			if v.index < previous.index || isSameSchedule && !first.Fire.After(t.timerRuns[i-1][0].Fire) {
				report.addViolation(UnscheduledRun, "%v started after %v", first, t.timerRuns[i-1][0])
			}
		}
		previous = v
		t.checkRunAgainstCalls(v, run, report)
		if !t.hasRunEnded(m, v, run) {
			report.addViolation(LostRun, "%v was not recovered or retried", run[len(run)-1])
		}
	}
	if t.Every == 0 {
		t.checkOneOffVersions(m, report)
	} else if len(m.starts) > 0 && !t.history.HasClockJump {
		t.checkRecurringFires(m, report)
	}
}

func (t *timerChecker) hasFire(m timerModel, v *timerVersion, fire time.Time) bool {
	if t.Every == 0 {
		return fire.Equal(v.set.At)
	}
	isAfterStart := slices.ContainsFunc(m.starts, func(start Interval) bool { return fire.After(start.From) })
	return isAfterStart && fire.UnixMilli()%t.Every.Milliseconds() == 0
}

// checkRunAgainstCalls requires that a run was claimed while its version was current and not paused.
func (t *timerChecker) checkRunAgainstCalls(v *timerVersion, run Attempts, report *Report) {
	earliestClaim := maxTime(run[0].Fire.Add(-t.skew), v.set.From)
	for _, pause := range v.pauses {
		// A recurring timer skips the fires of a pause, and a one-off timer is due at its end.
		if earliestClaim.After(pause.From) && (run[0].Start.Before(pause.To) || t.Every > 0 && maxTime(run[0].Fire, earliestClaim).Before(pause.To)) {
			report.addViolation(PausedTimerRan, "%v", run[0])
		}
	}
	if v.end == nil || v.end.Err != nil {
		return
	}
	// A recurring timer's earlier fires have ended. Only a holder that has lost its lease can still execute one.
	isOpenAtEnd := slices.ContainsFunc(run, func(a *Attempt) bool { return a.End.After(v.end.To) && a.Lease.Aborted.IsZero() })
	if earliestClaim.After(v.end.To) || v.end.IsCancelled && (t.Every == 0 || isOpenAtEnd) {
		report.addViolation(CancelledTimerRan, "%v, in spite of %v", run[0], v.end)
	}
	for _, retry := range run {
		hasTimelyFailure := slices.ContainsFunc(run, func(a *Attempt) bool { return a.Number == retry.Number-1 && !a.End.After(v.end.To) })
		if retry.Number > 1 && !hasTimelyFailure {
			report.addViolation(CancelledTimerRan, "%v is a retry after %v", retry, v.end)
		}
	}
}

// hasRunEnded reports whether a run needs no further attempt by History.Through.
func (t *timerChecker) hasRunEnded(m timerModel, v *timerVersion, run Attempts) bool {
	last := run[len(run)-1]
	// An operator's stop ends the run of a version that was cancelled or replaced.
	isStopped := func(result admin.Run) bool { return result.ID == last.RunID && result.State == admin.Stopped }
	if v.end != nil && len(t.Stops) > 0 && slices.ContainsFunc(t.results, isStopped) {
		return true
	}
	return t.Every > 0 && !t.isDue(last.Fire) || slices.ContainsFunc(run, func(a *Attempt) bool {
		needsNoRetry := t.isExhausted(a) || v.end != nil || !m.isActive
		return a.Number == last.Number && (a.Status == Succeeded || a.Status == Failed && needsNoRetry)
	})
}

// checkOneOffVersions requires that each version ran, unless a call reported that it never will.
func (t *timerChecker) checkOneOffVersions(m timerModel, report *Report) {
	mayHaveOlderRun := false // while one is claimed, Cancel returns false and still drops the new version
	for _, v := range m.versions {
		hasRun := slices.ContainsFunc(t.timerRuns, func(run Attempts) bool { return run[0].Version == v.set.Version })
		switch {
		case hasRun:
			mayHaveOlderRun = true
		case v.end == nil:
			if m.isActive && t.isDue(v.set.At) {
				report.addViolation(LostRun, "version %d did not run", v.set.Version)
			}
		case v.end.IsCancelled:
			mayHaveOlderRun = false
		case v.end.Err == nil && !mayHaveOlderRun:
			report.addViolation(LostRun, "version %d did not run, and %v did not cancel it", v.set.Version, v.end)
		}
	}
}

// checkRecurringFires requires that each fire ran or misfired, unless the timer was inactive. A pause and a Cancel also
// drop the fires that are overdue, so the fires that ran before one are a prefix of those that were due.
func (t *timerChecker) checkRecurringFires(m timerModel, report *Report) {
	hasRunIn := func(from, through time.Time) bool {
		return slices.ContainsFunc(t.timerRuns, func(run Attempts) bool { return !run[0].Fire.Before(from) && !run[0].Fire.After(through) })
	}
	starts := m.starts
	if !m.isActive {
		starts = append(slices.Clip(starts), Interval{endOfTime, endOfTime})
	}
	first := m.starts[0].From.UnixMilli()/t.Every.Milliseconds() + 1
	for fire := time.UnixMilli(first * t.Every.Milliseconds()); t.isDue(fire); fire = fire.Add(t.Every) {
		if hasRunIn(fire, fire) {
			continue
		}
		isDropped := slices.ContainsFunc(starts, func(start Interval) bool { return !fire.After(start.To) && !hasRunIn(fire, start.From) })
		isMisfire := cmp.Or(t.Misfire, shardjob.MisfireRunOnce) == shardjob.MisfireRunOnce && slices.ContainsFunc(t.results, func(result admin.Run) bool {
			return result.Reason == record.ReasonMisfire && !result.FireTime.After(fire) && !hasRunIn(result.FireTime, fire) && !result.Ended.Before(fire.Add(t.Every))
		})
		if !isDropped && !isMisfire {
			report.addViolation(LostRun, "the fire at %s did not run", formatTime(fire))
			return
		}
	}
}
