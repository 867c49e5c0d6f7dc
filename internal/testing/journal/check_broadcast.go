package journal

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// isAbsenceResult reports whether another instance stored result on behalf of a broadcast's member.
func isAbsenceResult(result *admin.Run) bool { return result.Reason == record.ReasonMemberAbsent }

// checkMembers requires of a broadcast that the items of a fire have different members, and that only its member runs an
// item. An instance that has run a scheduled fire must be a member of every later one, and must not be recorded as absent,
// for as long as it stays in service on the same lease.
func (c *checker) checkMembers() {
	if !c.Broadcast {
		return
	}
	type fireMember struct {
		fireKey
		member string
	}
	byMember := map[fireMember]*admin.Run{}
	for _, result := range c.listResults(func(*admin.Run) bool { return true }) {
		key := getRunKey(result)
		if i := slices.IndexFunc(c.runs[key], func(a *Attempt) bool { return a.Instance != result.Member }); i >= 0 || result.Member == "" {
			c.addViolation(WrongMembers, "%s belongs to the member %q; its attempts: %v", result.ID, result.Member, c.runs[key])
		}
		for at := range listFireTimes(result) {
			member := fireMember{fireKey{record.At(at), result.Request}, result.Member}
			if other := byMember[member]; other != nil && other.Item != result.Item {
				c.addViolation(WrongMembers, "%s and %s both belong to the member %q", other.ID, result.ID, result.Member)
			}
			byMember[member] = result
		}
	}
	if c.history.HasClockJump {
		return
	}
	firstAttempts := map[*Lease]*Attempt{}
	for _, a := range c.attempts {
		if a.Request == "" && firstAttempts[a.Lease] == nil {
			firstAttempts[a.Lease] = a
		}
	}
	tolerance := c.history.getClockTolerance() + time.Second // an edit is dated up to a second early or late
	for _, f := range c.listScheduledFires(c.JobHistory) {
		at := f.time.Time()
		decided := at // a fire that waits for a new list of members omits those that leave in the meantime
		if attempts := c.byFire[f.time]; len(attempts) > 0 {
			decided = maxTime(at, slices.MinFunc(attempts, compareStarts).Start)
		}
		for lease, first := range firstAttempts {
			if !at.After(first.Start.Add(tolerance)) || at.After(c.history.Through) {
				continue
			}
			result := byMember[fireMember{f.fireKey, first.Instance}]
			// An id that has left and returned can run older fires, and then be missing from a count decided in between.
			isNewID := lease == lease.Process.Leases[0] && first.Instance == lease.Process.Name
			if result == nil && isNewID && lease.isInServiceAt(decided.Add(tolerance), c.history.LeaseTTL) {
				c.addViolation(WrongMembers, "the fire of %s at %v omits the instance that ran %v", c.Name, f.time, first)
			} else if result != nil && isAbsenceResult(result) && lease.isInServiceAt(result.Ended.Add(tolerance), c.history.LeaseTTL) {
				c.addViolation(WrongMembers, "%s is %s (%s), although its member is in service since %v", result.ID, result.State, result.Message, first)
			}
		}
	}
}
