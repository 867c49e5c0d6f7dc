package journal

import (
	"cmp"
	"hash/crc32"
	"slices"
	"strconv"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Branches are the outputs of a Choosing step.
var Branches = [2]string{"left", "right"}

// SelectBranch returns the output of a Choosing step's attempt. A recovery can select another branch than the attempt
// whose output was lost, so only the stored output explains the steps that follow.
func SelectBranch(fire time.Time, token int64) string { return Branches[hashAttempt(fire, token)%2] }

func hashAttempt(fire time.Time, token int64) int {
	return int(crc32.ChecksumIEEE(strconv.AppendInt(nil, fire.UnixMilli()+token, 10)) >> 8)
}

// findStep returns the checker of a step in the same workflow.
func (c *checker) findStep(name string) *checker { return c.checkers[c.Workflow.Name+"."+name] }

// findLastAttempt returns the attempt whose output a step with one item has stored for fire, or nil.
func (c *checker) findLastAttempt(fire record.Time) *Attempt {
	if attempts := c.byFire[fire]; len(attempts) > 0 {
		return attempts[len(attempts)-1]
	}
	return nil
}

// isTaken reports whether the step's condition holds at fire, and it has a parent for which that is true or has none.
func (c *checker) isTaken(fire record.Time) bool {
	if c.If.Step != "" {
		if source := c.findStep(c.If.Step).findLastAttempt(fire); source == nil || SelectBranch(source.Fire, source.Token) != c.If.Output {
			return false
		}
	}
	return len(c.After) == 0 || slices.ContainsFunc(c.After, func(parent string) bool { return c.findStep(parent).isTaken(fire) })
}

// listStepRequests returns the one request that a step must get for each fire at which it runs. Its id is that of
// the first attempt, so the attempts of any other request are an UnscheduledRun.
func (c *checker) listStepRequests() []Request {
	if c.Workflow == nil {
		return nil
	}
	var requests []Request
	for _, f := range c.listScheduledFires(c.Workflow) {
		if c.Workflow.isStepFailing(f.time, c.After...) != c.OnFailure || !c.isTaken(f.time) {
			continue
		}
		request := Request{ID: "unrequested-" + f.time.String(), Count: cmp.Or(c.Shards, 1), Fires: []time.Time{f.time.Time()}}
		if attempts := c.byFire[f.time]; len(attempts) > 0 {
			request.ID = attempts[0].Request
		} else if i := slices.IndexFunc(c.Ledger, func(run admin.Run) bool { return record.At(run.FireTime) == f.time }); i >= 0 && c.ForEach != "" {
			request.ID = c.Ledger[i].Request // only its tasks are in the journal, and it may have none
		}
		requests = append(requests, request)
	}
	return requests
}

// isStepFailing reports whether one of the named steps of a workflow must fail at fire.
func (j *Job) isStepFailing(fire record.Time, steps ...string) bool {
	return IsFailingFire(fire.Time()) && slices.ContainsFunc(j.Steps, func(s Job) bool { return s.Behavior == Failing && slices.Contains(steps, s.Name) })
}

// getRunStatus returns whether a run succeeded, and whether it exhausted its retries. A workflow has no handler: it
// must fail exactly when a step does, and its steps are checked against the same fires.
func (c *checker) getRunStatus(fire record.Time, attempts []*Attempt, hasResult bool) (succeeded, exhausted bool) {
	if c.ForEach != "" {
		return c.hasForEachSucceeded(fire), false
	}
	if len(c.Steps) > 0 && hasResult {
		fails := slices.ContainsFunc(c.Steps, func(s Job) bool { return c.isStepFailing(fire, s.Name) })
		return !fails, fails
	}
	return slices.ContainsFunc(attempts, func(a *Attempt) bool { return a.Status == Succeeded }), slices.ContainsFunc(attempts, c.isExhausted)
}

// checkStepOrder requires that a step starts only after parent has ended on all items, and that parent runs no
// attempt after that. A join does not wait for an untaken branch.
func (c *checker) checkStepOrder(parent *checker) {
	if parent.ForEach != "" {
		return // checkFanOuts compares the step with its parent's tasks
	}
	parents := parent.byFire
	for _, a := range c.attempts {
		if !parent.isTaken(record.At(a.Fire)) {
			continue
		}
		if !parent.hasFireEnded(parents[record.At(a.Fire)], a.Start) {
			c.addViolation(WrongStepOrder, "%v, whose parent has %v", a, parents[record.At(a.Fire)])
			continue
		}
		for _, earlier := range parents[record.At(a.Fire)] {
			c.checkEndedBefore(earlier, a, WrongStepOrder)
		}
	}
}
