package journal

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// isExpectedResult reports whether the attempts, a policy or a command explain result.
func (c *checker) isExpectedResult(f *fire, result *admin.Run, attempts []*Attempt, succeeded, exhausted bool) bool {
	if c.isInferred {
		// Without the job's policies, only a success or a skip can contradict the attempts.
		isInvalidSkip := result.State == admin.Skipped && (len(attempts) > 0 || result.Reason == "")
		return !isInvalidSkip && (result.State != admin.Succeeded || len(attempts) > 0)
	}
	if c.Continuous {
		return c.isExpectedContinuousResult(result, attempts)
	}
	if c.Broadcast && isAbsenceResult(result) {
		return !slices.ContainsFunc(attempts, c.hasEndedRun) // checkMembers verifies the absence
	}
	if result.Reason == record.ReasonOverlap {
		hasFailed := slices.ContainsFunc(attempts, func(a *Attempt) bool { return a.Status == Failed })
		hasSucceeded := slices.ContainsFunc(attempts, func(a *Attempt) bool { return a.Status == Succeeded && c.hasEndedRun(a) })
		return c.isSuperseded(f, result) && !hasSucceeded && (result.State == admin.Stopped || result.State == admin.Failed && hasFailed)
	}
	// A crash after a claim leaves no attempt, so the results of crashes are compared with the aborted leases.
	switch result.State {
	case admin.Succeeded:
		return succeeded
	case admin.Failed, admin.TimedOut:
		const defaultCrashLimit = 3
		return exhausted || result.Reason == record.ReasonCrashLoop && c.history.countAbortedLeases() >= cmp.Or(c.CrashLimit, defaultCrashLimit)
	case admin.Interrupted:
		return c.AtMostOnce && c.history.countAbortedLeases() > 0 && !slices.ContainsFunc(attempts, c.hasEndedRun)
	case admin.Stopped:
		return slices.ContainsFunc(c.Stops, func(stop Stop) bool { return stop.matches(runKey{f.fireKey, result.Item}) })
	case admin.Skipped:
		return c.isExpectedSkip(f, result, attempts)
	}
	return false
}

// hasEndedRun reports whether a's status is final, and no fault kept its holder from storing it.
func (c *checker) hasEndedRun(a *Attempt) bool {
	return a.Lease.Aborted.IsZero() && a.Status != Yielded && (a.Status != Failed || c.isExhausted(a))
}

func (c *checker) isExpectedSkip(f *fire, result *admin.Run, attempts []*Attempt) bool {
	isUnstartedFire := f.request == "" && len(attempts) == 0
	switch result.Reason {
	case record.ReasonPaused: // a holder that has not observed a pause may start the fire that it had claimed
		return f.paused && !slices.ContainsFunc(attempts, c.hasEndedRun)
	case record.ReasonDisabled:
		return slices.ContainsFunc(c.Periods, func(p Period) bool { return p.Disabled.Has(result.Item) }) && !slices.ContainsFunc(attempts, c.hasEndedRun)
	case record.ReasonMisfire:
		return isUnstartedFire && (c.allowsMisfire(result.Ended.Sub(f.time.Time())) || c.isSupersededByEdit(f.time, record.At(result.Ended)))
	case record.ReasonQueueFull:
		return isUnstartedFire && slices.ContainsFunc(c.history.Processes, func(p *Process) bool { return p.Slots > 0 && p.MaxQueue > 0 })
	case record.ReasonHandler:
		return slices.ContainsFunc(attempts, func(a *Attempt) bool { return a.Status == Skipped })
	}
	return false
}

// isSupersededByEdit reports whether the first fire of a later schedule was due at skipTime. It can follow fireTime by
// less than any interval, and a policy that runs only the newest fire then skips fireTime.
func (c *checker) isSupersededByEdit(fireTime, skipTime record.Time) bool {
	return c.Misfire != shardjob.MisfireRunAll && slices.ContainsFunc(c.Periods, func(p Period) bool {
		after, every := record.At(p.After), record.Time(p.Every.Milliseconds())
		return every > 0 && after >= fireTime && (after/every+1)*every <= skipTime
	})
}

// allowsMisfire reports whether the job's policy can skip a fire that is late by delay. It assumes the shortest
// interval that the job has had, since a later edit can remove the newer fires that caused the skip.
func (c *checker) allowsMisfire(delay time.Duration) bool {
	interval := slices.MinFunc(c.Periods, func(a, b Period) int { return cmp.Compare(a.Every, b.Every) }).Every
	switch {
	// While a broadcast's members change, an item does not catch up after a long run.
	case c.Misfire == shardjob.MisfireSkip, c.Broadcast && c.Misfire != shardjob.MisfireRunAll:
		return delay+2*c.history.MaxClockSkew > 0
	case c.Misfire == shardjob.MisfireRunAll:
		return c.MisfireBacklog > 0 && delay >= time.Duration(c.MisfireBacklog)*interval
	default:
		return delay >= interval
	}
}

func (h *History) countAbortedLeases() (count int) {
	for _, p := range h.Processes {
		for _, lease := range p.Leases {
			if !lease.Aborted.IsZero() {
				count++
			}
		}
	}
	return count
}

func (s Stop) matches(run runKey) bool {
	if !includesItem(s.Items, run.item) {
		return false
	}
	if s.Request == "" && s.FireTime.IsZero() {
		return !run.time.Time().After(s.Through)
	}
	return s.Request == run.request && (s.FireTime.IsZero() || record.At(s.FireTime) == run.time)
}

// checkStops requires that no run of a request starts after its stop has ended.
func (c *checker) checkStops() {
	for _, stop := range c.Stops {
		if stop.Request == "" || stop.Ended.IsZero() {
			continue
		}
		for _, a := range c.attempts {
			if stop.matches(a.key()) && a.Start.After(stop.Ended) && !a.mayOutliveLease() {
				c.addViolation(UnscheduledRun, "%v started after its stop had ended at %v", a, stop.Ended)
			}
		}
	}
}
