package journal

import (
	"cmp"
	"slices"
	"time"
)

// checkRepeats requires that each attempt of a run after its first is a retry, follows a yield, or recovers from a
// fault.
func (c *checker) checkRepeats() {
	type itemLease struct {
		lease *Lease
		item  int
	}
	repeated := map[itemLease]*Attempt{}
	for _, attempts := range c.runs {
		for i, next := range attempts {
			if next.RunID != attempts[0].RunID || next.Parameter != c.requests[next.Request].Parameter {
				c.addViolation(ChangedArguments, "%v has the parameter %q; the first attempt was %v", next, next.Parameter, attempts[0])
			}
			last := attempts[max(i-1, 0)]
			retry := i > 0 && last.Status == Failed && next.Number == last.Number+1
			if !c.Continuous && (i == 0 && next.Number != 1 || !retry && next.Number != last.Number || next.Number > c.Retries+1) {
				c.addViolation(WrongAttemptNumber, "%v, then %v", last, next)
			}
			if i == 0 || retry {
				continue
			}
			if !next.Recovered {
				c.addViolation(RepeatWithoutRecovered, "%v, then %v", last, next)
			}
			if last.Status == Yielded {
				continue
			}
			c.RepeatCount++
			if c.AtMostOnce || !c.isTakeover(last, next) {
				c.addViolation(RepeatWithoutFault, "%v, then %v", last, next)
			}
			if c.allowsOverlap(last) {
				continue
			}
			if other := repeated[itemLease{last.Lease, last.Item}]; other != nil {
				c.addViolation(MultipleRepeats, "%v and %v", other, last)
			}
			repeated[itemLease{last.Lease, last.Item}] = last
		}
	}
}

// checkNextAttempt requires that next is the first attempt of a timer's run or of a task, a retry, or a recovery from a
// fault. A retry can follow a successful recovery, if the previous holder's write of the failure was delayed.
func (c *checker) checkNextAttempt(earlier Attempts, next *Attempt, retries int) {
	isRetry := slices.ContainsFunc(earlier, func(a *Attempt) bool { return a.Status == Failed && a.Number == next.Number-1 })
	if next.Number > retries+1 || next.Number != 1 && !isRetry {
		c.addViolation(WrongAttemptNumber, "%v, after %v", next, earlier)
	}
	if len(earlier) == 0 {
		return
	}
	last := earlier[len(earlier)-1]
	if next.RunID != last.RunID || next.Version != last.Version || !next.Fire.Equal(last.Fire) {
		c.addViolation(ChangedArguments, "%v, then %v", last, next)
	}
	if next.Number < last.Number {
		c.addViolation(WrongAttemptNumber, "%v, then %v", last, next)
	}
	if next.Number != last.Number {
		return
	}
	c.RepeatCount++
	if !next.Recovered {
		c.addViolation(RepeatWithoutRecovered, "%v, then %v", last, next)
	}
	// An operator's stop interrupts the handlers, and an error that one of them returns then uses no retry.
	isStopped := len(c.Stops) > 0 && last.Status != Succeeded
	if !isStopped && !c.isTakeover(last, next) {
		c.addViolation(RepeatWithoutFault, "%v, then %v", last, next)
	}
}

// checkSequential requires that each of attempts, which are ordered by token, has ended before a later one starts.
func (c *checker) checkSequential(attempts Attempts) {
	for i, a := range attempts {
		for _, later := range attempts[i+1:] {
			if later.Token > a.Token {
				c.checkEndedBefore(a, later, Overlap)
			} else if a.End.After(later.Start) {
				c.addViolation(Overlap, "%v and %v", a, later)
			}
		}
	}
}

// isTakeover reports whether a fault ended last's lease before another holder started next.
func (c *checker) isTakeover(last, next *Attempt) bool {
	aborted := last.Lease.Aborted
	return !aborted.IsZero() && next.Token != last.Token && c.precedesSuccessor(last.Lease.Process, aborted, next)
}

// getParallelLimit returns how many runs of a's request, or scheduled runs, its item may execute at once.
func (c *checker) getParallelLimit(a *Attempt) int {
	if a.Request == "" {
		return c.MaxOverlap
	}
	return c.requests[a.Request].Parallel
}

func (c *checker) allowsOverlap(a *Attempt) bool { return c.getParallelLimit(a) > 1 }

// precedesSuccessor reports whether an action of p at the given time came before the successor's start, or was late
// only because p was stalled. The lease guard expires a fifth of the TTL before etcd does, so a process that was
// scheduled for that long must have acted.
func (c *checker) precedesSuccessor(p *Process, at time.Time, successor *Attempt) bool {
	margin := c.history.LeaseTTL / 5
	return !at.After(successor.Start) || p.GetScheduledTime(Interval{successor.Start.Add(-margin), at}) < margin
}

// checkHandovers requires that an attempt has ended before any with a larger token starts, on the same item or under
// another count. Tokens are revisions, so those of a later count are all larger.
func (c *checker) checkHandovers() {
	firstOfItem, firstOfCount := map[int]*Attempt{}, map[int]*Attempt{}
	updateFirst := func(first map[int]*Attempt, key int, a *Attempt) {
		if first[key] == nil || a.Start.Before(first[key].Start) {
			first[key] = a
		}
	}
	newerIndex := len(c.attempts)
	for _, a := range slices.Backward(c.attempts) {
		for ; c.attempts[newerIndex-1].Token > a.Token; newerIndex-- {
			newer := c.attempts[newerIndex-1]
			updateFirst(firstOfItem, newer.Item, newer)
			updateFirst(firstOfCount, newer.Count, newer)
		}
		if next := firstOfItem[a.Item]; next != nil && next.Start.Before(a.Start) {
			c.checkEndedBefore(a, next, StaleToken)
		} else if next != nil {
			c.checkEndedBefore(a, next, Overlap)
		}
		for count, next := range firstOfCount {
			if count != a.Count {
				c.checkEndedBefore(a, next, CountsOverlap)
			}
		}
	}
}

func (c *checker) checkEndedBefore(a, successor *Attempt, violation Violation) {
	switch {
	case !a.End.After(successor.Start):
	case !a.Lease.Aborted.IsZero() && c.precedesSuccessor(a.Lease.Process, a.End, successor):
		c.StalledOverlapCount++
	default:
		c.addViolation(violation, "%v and its successor %v", a, successor)
	}
}

// checkHolders requires for each item that a token has one holder, that a holder runs one attempt at a time, and
// that each attempt gets the last acknowledged checkpoint, unless overlapping runs can overwrite it.
func (c *checker) checkHolders() {
	hasOverlappingSaves := slices.ContainsFunc(c.attempts, func(a *Attempt) bool { return c.allowsOverlap(a) && c.Behavior == Counting })
	last, lastSequential, lastSaver := map[int]*Attempt{}, map[int]*Attempt{}, map[int]*Attempt{}
	for _, a := range c.attempts {
		if before := last[a.Item]; before != nil && before.Token == a.Token && (before.Lease != a.Lease || before.Instance != a.Instance) {
			c.addViolation(StaleToken, "%v and %v", before, a)
		}
		last[a.Item] = a
		if !c.allowsOverlap(a) {
			if before := lastSequential[a.Item]; before != nil && before.Token == a.Token && before.End.After(a.Start) {
				c.addViolation(Overlap, "%v and %v", before, a)
			}
			lastSequential[a.Item] = a
		}
		if before := lastSaver[a.Item]; before != nil && ParseCounter(a.Checkpoint) < before.Saved {
			c.addViolation(LostCheckpoint, "%v saved %d, and %v got %q", before, before.Saved, a, a.Checkpoint)
		}
		if a.Saved > 0 && !hasOverlappingSaves {
			lastSaver[a.Item] = a
		}
	}
}

// checkParallelRuns requires that a holder stays within getParallelLimit.
func (c *checker) checkParallelRuns() {
	type requestPart struct {
		request string
		item    int
		token   int64
	}
	parts := map[requestPart][]*Attempt{}
	for _, a := range c.attempts {
		if c.allowsOverlap(a) {
			part := requestPart{a.Request, a.Item, a.Token}
			parts[part] = append(parts[part], a)
		}
	}
	for part, attempts := range parts {
		c.checkLimit(cmp.Or(part.request, c.Name), c.getParallelLimit(attempts[0]), attempts)
	}
}

// mayOutliveLease reports whether an attempt may have continued after its lease, in a stalled process.
func (a *Attempt) mayOutliveLease() bool {
	aborted := a.Lease.Aborted
	return !aborted.IsZero() && slices.ContainsFunc(a.Lease.Process.Stalls, Interval{a.Start.Add(-time.Second), a.End}.Overlaps)
}

// checkLimit requires that at most limit of the attempts run concurrently. Zero is no limit.
func (r *Report) checkLimit(name string, limit int, attempts []*Attempt) {
	if limit == 0 {
		return
	}
	var running []*Attempt
	for _, a := range slices.SortedFunc(slices.Values(attempts), func(a, b *Attempt) int { return cmp.Or(a.Start.Compare(b.Start), a.End.Compare(b.End)) }) {
		running = append(slices.DeleteFunc(running, func(other *Attempt) bool { return !other.End.After(a.Start) }), a)
		if len(running) > limit {
			r.addViolation(LimitExceeded, "%s has a limit of %d, and ran %v", name, limit, running)
		}
	}
}
