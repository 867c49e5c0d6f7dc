package journal

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// History is the input of Check.
type History struct {
	LeaseTTL time.Duration
	// MaxClockSkew is how far an instance's clock may be ahead of the Recorder's, so that its attempts start early.
	MaxClockSkew time.Duration
	// HasClockJump means that a wall clock jumped, which changes the set of scheduled fires. Their times and results are
	// then not checked, but their attempts and all requests are.
	HasClockJump bool
	Jobs         []*JobHistory
	Pools        map[string]int // the largest size that each pool has had
	Processes    []*Process
	// Through is the time up to which every fire must have ended.
	Through time.Time
	// Survivors were running after the last fault. Each must have started an attempt after Through.
	Survivors []*Process
}

// Violation is a way of breaking a guarantee.
type Violation string

// The violations, in the order of the guarantees that they break.
const (
	RepeatWithoutFault     Violation = "run repeated without a fault"
	UnscheduledRun         Violation = "run that was neither scheduled nor requested"
	WrongAttemptNumber     Violation = "wrong attempt number"
	LostRun                Violation = "run lost"
	RepeatWithoutRecovered Violation = "repeat without Recovered"
	MultipleRepeats        Violation = "one fault repeated several runs of an item"
	ChangedArguments       Violation = "run id or parameter changed"
	LostCheckpoint         Violation = "checkpoint lost"
	Overlap                Violation = "runs overlap on live processes"
	StaleToken             Violation = "token did not increase"
	MixedCounts            Violation = "fire with two counts"
	CountsOverlap          Violation = "runs of two counts overlap"
	MissingResult          Violation = "run without a result in the ledger"
	WrongResult            Violation = "ledger and journal disagree"
	MissingRejoin          Violation = "instance did not rejoin"
	LimitExceeded          Violation = "concurrency limit exceeded"
	WrongHookCall          Violation = "hook missed, repeated or out of order"
	WrongRecords           Violation = "record skipped, or repeated beyond the batches in flight"
	WrongStepOrder         Violation = "step during or before its parent"
	WrongDelay             Violation = "run due too soon after the previous one"
	MissingCancellation    Violation = "run not cancelled by the next fire"
	WrongMembers           Violation = "broadcast missed or repeated an instance"
	WrongPause             Violation = "job paused without enough failures"
	EarlyTimer             Violation = "timer started before its fire time"
	CancelledTimerRan      Violation = "timer ran after it was cancelled or replaced"
	PausedTimerRan         Violation = "timer ran while it was paused"
	WrongCancelResult      Violation = "Cancel returned true for an absent timer"
	WrongTask              Violation = "task that is not in the stored plan"
	WrongTaskResults       Violation = "results missing, repeated or out of plan order"
	WrongFanOutResult      Violation = "fan-out ended or reduced before its tasks"
)

// Report is the result of Check.
type Report struct {
	Violations map[Violation][]string // a description of each occurrence

	RunCount, AttemptCount, RepeatCount, SkipCount, TimerFireCount, TaskCount int
	// StalledOverlapCount counts the attempts that ended after a successor's start because their process was stalled.
	// Only their tokens fence those.
	StalledOverlapCount int
}

// Err returns an error with up to five occurrences of each of the given violations, by default of all, or nil if there
// are none.
func (r *Report) Err(violations ...Violation) error {
	var errs []error
	for _, violation := range slices.Sorted(maps.Keys(r.Violations)) {
		if found := r.Violations[violation]; len(violations) == 0 || slices.Contains(violations, violation) {
			errs = append(errs, fmt.Errorf("%s, %d times:\n\t%s", violation, len(found), strings.Join(found[:min(len(found), 5)], "\n\t")))
		}
	}
	return errors.Join(errs...)
}

func (r *Report) addViolation(violation Violation, format string, args ...any) {
	r.Violations[violation] = append(r.Violations[violation], fmt.Sprintf(format, args...))
}

func (r *Report) countViolations() (count int) {
	for _, found := range r.Violations {
		count += len(found)
	}
	return count
}

// fireKey identifies a fire of a job, and runKey one of its runs.
type (
	fireKey struct {
		time    record.Time
		request string
	}
	runKey struct {
		fireKey
		item int
	}
)

func (a *Attempt) key() runKey { return runKey{fireKey{record.At(a.Fire), a.Request}, a.Item} }

// checker checks one job.
type checker struct {
	*Report
	*JobHistory
	history  *History
	attempts []*Attempt // ordered by token, then by start
	runs     map[runKey][]*Attempt
	byFire   map[record.Time][]*Attempt
	requests map[string]Request
	fanOuts  map[fireKey]*fanOut
	checkers map[string]*checker // of all jobs, by name
}

// Check returns every violation in h.
func Check(h *History) *Report {
	report := &Report{Violations: map[Violation][]string{}}
	byJob := map[string][]*Attempt{}
	for _, p := range h.Processes {
		for _, a := range p.Attempts {
			byJob[a.Job] = append(byJob[a.Job], a)
		}
	}
	byPool := map[string][]*Attempt{}
	checkers := map[string]*checker{}
	for _, job := range h.Jobs {
		checkers[job.Name] = newChecker(report, h, job, byJob[job.Name], checkers)
	}
	for _, job := range h.Jobs {
		c := checkers[job.Name]
		c.checkFires()
		c.checkStops()
		c.checkRepeats()
		c.checkHandovers()
		c.checkHolders()
		c.checkParallelRuns()
		c.checkDelays()
		c.checkCancellations()
		c.checkMembers()
		c.checkFailurePauses()
		c.checkHooks()
		c.checkRecords()
		c.checkTimers()
		c.checkFanOuts()
		for _, parent := range job.After {
			c.checkStepOrder(c.findStep(parent))
		}
		if job.StartOn != "" {
			c.checkStepOrder(checkers[job.StartOn])
		}
		permitHolders := slices.DeleteFunc(slices.Clone(c.attempts), (*Attempt).mayOutliveLease)
		c.checkLimit(job.Name, job.MaxConcurrent, permitHolders)
		byPool[job.Pool] = append(byPool[job.Pool], permitHolders...)
		report.RunCount += len(c.runs)
		report.AttemptCount += len(c.attempts)
	}
	for _, p := range h.Processes {
		// A fan-out's item has no slot while it waits for the tasks of other items.
		holdsSlot := func(a *Attempt) bool {
			return !a.Continuous && (checkers[a.Job] == nil || checkers[a.Job].Behavior != FanOut)
		}
		report.checkLimit(p.Name, p.Slots, slices.Concat(p.Attempts.Filter(holdsSlot), p.FanOutAttempts))
	}
	for pool, size := range h.Pools {
		report.checkLimit("pool "+pool, size, byPool[pool])
	}
	for _, p := range h.Survivors {
		if !p.HasAttemptAfter(h.Through) {
			report.addViolation(MissingRejoin, "%s ran nothing after the last fault", p.Name)
		}
	}
	return report
}

// newChecker needs the checkers of a step's ancestors, and of the job that StartOn names.
func newChecker(report *Report, h *History, job *JobHistory, attempts []*Attempt, checkers map[string]*checker) *checker {
	slices.SortStableFunc(attempts, compareTokens)
	c := &checker{Report: report, JobHistory: job, history: h, attempts: attempts, checkers: checkers}
	c.runs, c.byFire, c.requests = map[runKey][]*Attempt{}, map[record.Time][]*Attempt{}, map[string]Request{}
	for _, a := range attempts {
		c.runs[a.key()] = append(c.runs[a.key()], a)
		c.byFire[record.At(a.Fire)] = append(c.byFire[record.At(a.Fire)], a)
	}
	c.groupFanOuts()
	for _, request := range slices.Concat(job.Requests, c.listStepRequests(), c.listStartOnRequests()) {
		c.requests[request.ID] = request
	}
	return c
}
