package journal

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// fire is one fire that a job's schedule or a request requires.
type fire struct {
	fireKey
	paused  bool
	items   []int // nil: all
	count   int   // zero until an attempt, a result or the request has one
	results map[int][]*admin.Run
}

// checkFires compares the attempts and the ledger with the expected fires.
func (c *checker) checkFires() {
	fires := c.listExpectedFires()
	byKey := map[fireKey]*fire{}
	for _, f := range fires {
		f.results = map[int][]*admin.Run{}
		byKey[f.fireKey] = f
	}
	fireRanges := map[int]Interval{} // of each item's scheduled attempts, in an inferred history
	for _, a := range c.attempts {
		if c.isInferred && a.Request != "" || c.HasSingleItemFires() && a.Request == "" {
			continue
		}
		key := a.key().fireKey
		if c.history.HasClockJump && a.Request == "" && byKey[key] == nil {
			byKey[key] = &fire{fireKey: key, results: map[int][]*admin.Run{}}
		}
		isEarly := !c.isInferred && !c.history.HasClockJump && a.Start.Add(c.history.MaxClockSkew).Before(a.Fire)
		if f := byKey[key]; f == nil || a.Item >= a.Count || !includesItem(f.items, a.Item) || isEarly {
			c.addViolation(UnscheduledRun, "%v", a)
		} else {
			c.checkCount(f, a.Count)
		}
		if r, exists := fireRanges[a.Item]; c.isInferred {
			if !exists || a.Fire.Before(r.From) {
				r.From = a.Fire
			}
			fireRanges[a.Item] = Interval{r.From, maxTime(r.To, a.Fire)}
		}
	}
	for i := range c.Ledger {
		result := &c.Ledger[i]
		for at := range listFireTimes(result) {
			if f := byKey[fireKey{record.At(at), result.Request}]; f != nil && (result.State.Final() || c.isInferred) {
				c.checkCount(f, result.Count)
				f.results[result.Item] = append(f.results[result.Item], result)
			}
		}
	}
	for _, f := range fires {
		at := f.time.Time()
		for item := range max(f.count, 1) {
			if !includesItem(f.items, item) || c.history.HasClockJump && f.request == "" {
				continue
			}
			isInRange := !at.Before(fireRanges[item].From) && !at.After(fireRanges[item].To)
			if !at.After(c.history.Through) || c.isInferred && (isInRange || len(f.results[item]) > 0) {
				c.checkRun(f, item)
			}
		}
	}
	c.checkTallies(byKey)
	c.checkSingleItemFires()
}

// listFireTimes yields each time at which result can have a fire. A range of skips need not start on a fire, and the
// fires inside it are on whole seconds.
func listFireTimes(result *admin.Run) iter.Seq[time.Time] {
	return func(yield func(time.Time) bool) {
		for at := result.FireTime; !at.After(maxTime(result.FireTime, result.Through)) && yield(at); {
			at = at.Truncate(time.Second).Add(time.Second)
		}
	}
}

// includesItem treats nil as all items.
func includesItem(items []int, item int) bool { return items == nil || slices.Contains(items, item) }

// checkTallies requires that each request's outcome counts the results in the ledger.
func (c *checker) checkTallies(fires map[fireKey]*fire) {
	for _, request := range c.Requests {
		tally := map[admin.State]int64{}
		for _, at := range request.Fires {
			for _, results := range fires[fireKey{record.At(at), request.ID}].results {
				tally[results[0].State]++
			}
		}
		if request.Tally != nil && !maps.Equal(tally, request.Tally) {
			c.addViolation(WrongResult, "the outcome of %s counts %v, and the ledger %v", request.ID, request.Tally, tally)
		}
	}
}

// listExpectedFires returns the fires of the job's schedule and of its requests.
func (c *checker) listExpectedFires() []*fire {
	if c.isInferred {
		return c.inferFires()
	}
	fires := c.listScheduledFires(c.JobHistory)
	for _, request := range c.requests {
		for _, at := range request.Fires {
			fires = append(fires, &fire{fireKey: fireKey{record.At(at), request.ID}, count: request.Count, items: request.Items})
		}
	}
	return fires
}

// listScheduledFires computes the fires of job up to the checker's last attempt, without the cron package.
func (c *checker) listScheduledFires(job *JobHistory) []*fire {
	var fires []*fire
	last := c.history.Through
	for _, a := range c.attempts {
		last = maxTime(last, a.Start.Add(c.history.MaxClockSkew))
	}
	for i, p := range job.Periods {
		through := last
		if i+1 < len(job.Periods) {
			through = job.Periods[i+1].After
		}
		every := record.Time(p.Every.Milliseconds())
		if every == 0 {
			continue
		}
		for at := (record.At(p.After)/every + 1) * every; at <= record.At(through); at += every {
			if job.OnlyFire.IsZero() || at == record.At(job.OnlyFire) {
				fires = append(fires, &fire{time: at, paused: p.Paused})
			}
		}
	}
	return fires
}

// inferFires returns the scheduled fires of the attempts and the ledger. If Every is set, it returns every multiple of
// it in their range instead.
func (c *checker) inferFires() (fires []*fire) {
	observed := map[record.Time]bool{}
	for _, a := range c.attempts {
		if a.Request == "" {
			observed[record.At(a.Fire)] = true
		}
	}
	for _, result := range c.Ledger {
		if result.Request == "" {
			observed[record.At(result.FireTime)], observed[record.At(maxTime(result.FireTime, result.Through))] = true, true
		}
	}
	times := slices.Sorted(maps.Keys(observed))
	if every := record.Time(c.Every.Milliseconds()); every > 0 && len(times) > 0 {
		first, last := times[0], times[len(times)-1]
		for times, first = nil, (first+every-1)/every*every; first <= last; first += every {
			times = append(times, first)
		}
	}
	for _, at := range times {
		fires = append(fires, &fire{time: at})
	}
	return fires
}

func (c *checker) checkCount(f *fire, count int) {
	if f.count != 0 && f.count != count {
		c.addViolation(MixedCounts, "%s at %v %s has the counts %d and %d", c.Name, f.time, f.request, f.count, count)
	}
	f.count = max(f.count, count)
}

// checkRun requires exactly one result in the ledger, which the attempts or a policy explain.
func (c *checker) checkRun(f *fire, item int) {
	attempts, results := c.runs[runKey{f.fireKey, item}], f.results[item]
	succeeded, exhausted := c.getRunStatus(f.time, attempts, len(results) > 0)
	report := func(violation Violation, problem string) {
		c.addViolation(violation, "%s %s; its attempts: %v", record.RunID(c.Name, f.time, item, f.request), problem, attempts)
	}
	switch {
	case len(results) == 0 && (succeeded || exhausted):
		report(MissingResult, "has no result")
	case len(results) == 0:
		report(LostRun, "has no result")
	case len(results) > 1:
		report(WrongResult, fmt.Sprintf("has the results %+v and %+v", *results[0], *results[1]))
	case c.isExpectedResult(f, results[0], attempts, succeeded, exhausted):
		if results[0].State == admin.Skipped {
			c.SkipCount++
		}
	case succeeded || exhausted:
		report(WrongResult, fmt.Sprintf("has the result %+v", *results[0]))
	default:
		report(LostRun, fmt.Sprintf("has the result %+v", *results[0]))
	}
}
