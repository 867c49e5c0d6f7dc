package journal

import (
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// scenario is a synthetic history of one job. Its times are seconds.
type scenario struct {
	History
	job  *JobHistory
	a, b *Process
}

func toTime(seconds float64) time.Time {
	return time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC).Add(time.Duration(seconds * float64(time.Second)))
}

// newScenario has a job with one item and MisfireRunAll. Process a runs its fires at 10 and 20.
func newScenario() *scenario {
	s := &scenario{a: &Process{Name: "a"}, b: &Process{Name: "b"}}
	s.a.Leases, s.b.Leases = []*Lease{{Process: s.a}}, []*Lease{{Process: s.b}}
	s.job = &JobHistory{Name: "j", Misfire: shardjob.MisfireRunAll, Periods: []Period{{After: toTime(0), Every: 10 * time.Second}}}
	s.History = History{LeaseTTL: 5 * time.Second, Jobs: []*JobHistory{s.job}, Processes: []*Process{s.a, s.b}, Through: toTime(29)}
	for _, fire := range []float64{10, 20} {
		s.addAttempt(s.a, fire, fire, fire+1)
		s.job.Ledger = append(s.job.Ledger, admin.Run{FireTime: toTime(fire), Count: 1, State: admin.Succeeded})
	}
	return s
}

func (s *scenario) addAttempt(p *Process, fire, start, end float64) *Attempt {
	call := Call{Job: "j", Count: 1, Fire: toTime(fire), RunID: toTime(fire).String(), Number: 1, Token: int64(1 + slices.Index(s.Processes, p))}
	p.Attempts = append(p.Attempts, &Attempt{Call: call, Lease: p.Leases[0], Start: toTime(start), End: toTime(end), Status: Succeeded})
	return p.Attempts[len(p.Attempts)-1]
}

// getLastAttempt returns process a's attempt at the fire at 20.
func (s *scenario) getLastAttempt() *Attempt { return s.a.Attempts[1] }

// takeOver ends a's lease at 21, and has b repeat the last run from 25 to 26.
func (s *scenario) takeOver() *Attempt {
	s.a.Leases[0].Aborted = toTime(21)
	repeat := s.addAttempt(s.b, 20, 25, 26)
	repeat.Recovered = true
	return repeat
}

// removeLastAttempt keeps only the result of the last run, and sets its state and reason.
func (s *scenario) removeLastAttempt(state admin.State, reason string) {
	s.a.Attempts = s.a.Attempts[:1]
	s.job.Ledger[1].State, s.job.Ledger[1].Reason = state, reason
}

// skipLastFire replaces the last run with a misfire that was recorded at ended.
func (s *scenario) skipLastFire(ended float64) {
	s.removeLastAttempt(admin.Skipped, record.ReasonMisfire)
	s.job.Ledger[1].Ended = toTime(ended)
}

// addRequest adds a trigger at 12, which a runs from 13 to 14.
func (s *scenario) addRequest() *Request {
	s.addAttempt(s.a, 12, 13, 14).Request = "r"
	s.job.Ledger = append(s.job.Ledger, admin.Run{FireTime: toTime(12), Request: "r", Count: 1, State: admin.Succeeded})
	s.job.Requests = []Request{{ID: "r", Count: 1, Fires: []time.Time{toTime(12)}, Tally: map[admin.State]int64{admin.Succeeded: 1}}}
	return &s.job.Requests[0]
}

// addItem gives the fire at 20 a second item, which b runs under the count 2.
func (s *scenario) addItem() {
	second := s.addAttempt(s.b, 20, 20, 21)
	second.Item, second.Count = 1, 2
	s.getLastAttempt().Count, s.getLastAttempt().Token, s.job.Ledger[1].Count = 2, 2, 2
	s.job.Ledger = append(s.job.Ledger, admin.Run{FireTime: toTime(20), Item: 1, Count: 2, State: admin.Succeeded})
}

func (s *scenario) addHooks() {
	s.job.Hooks = true
	for _, a := range s.a.Attempts {
		s.a.Hooks = append(s.a.Hooks, Hook{BeforeFire, a.Call, Interval{a.Start, a.Start}, a.Lease}, Hook{AfterFire, a.Call, Interval{a.End, a.End}, a.Lease})
	}
}

func (s *scenario) addRecords() {
	s.job.Behavior = Streaming
	for _, a := range s.a.Attempts {
		for n, last := GetRecordRange(a.Fire); n <= last; n++ {
			a.Records = append(a.Records, n)
		}
	}
}

// addChild makes the job a workflow whose first step has a's runs, and whose second runs on b.
// It returns the second step's last attempt.
func (s *scenario) addChild() *Attempt {
	s.job.Name, s.job.Steps = "w", []Job{{Name: "parent", Shards: 1}, {Name: "child", Shards: 1, After: []string{"parent"}}}
	s.addAttempt(s.b, 10, 12, 13)
	last := s.addAttempt(s.b, 20, 22, 23)
	for i, p := range s.Processes {
		step := &JobHistory{Job: s.job.Steps[i], Workflow: s.job}
		step.Name = "w." + step.Name
		for _, a := range p.Attempts {
			a.Job, a.Request = step.Name, a.RunID
			step.Ledger = append(step.Ledger, admin.Run{FireTime: a.Fire, Request: a.Request, Count: 1, State: admin.Succeeded})
		}
		s.Jobs = append(s.Jobs, step)
	}
	return last
}

// addFailure is addChild with a parent that fails its fire at 10. The child must run at only one of the two fires,
// but has run at both.
func (s *scenario) addFailure(onFailure bool) {
	s.addChild()
	s.job.Steps[0].Behavior, s.Jobs[2].OnFailure, s.a.Attempts[0].Status = Failing, onFailure, Failed
	s.job.Ledger[0].State, s.Jobs[1].Ledger[0].State = admin.Failed, admin.Failed
}

// addRefund is addFailure with a correct failure branch.
func (s *scenario) addRefund() {
	s.addFailure(true)
	s.b.Attempts = s.b.Attempts[:1]
}

func TestCheck(t *testing.T) {
	t.Parallel()
	tests := []struct {
		name   string
		change func(s *scenario)
		want   []Violation
	}{
		{"no fault", func(*scenario) {}, nil},
		{"a fire with no trace", func(s *scenario) { s.Through = toTime(30) }, []Violation{LostRun}},
		{"a result for a run that never started", func(s *scenario) { s.removeLastAttempt(admin.Succeeded, "") }, []Violation{LostRun}},
		{"a run that was interrupted and not repeated", func(s *scenario) { s.getLastAttempt().Status, s.job.Ledger = Interrupted, s.job.Ledger[:1] }, []Violation{LostRun}},
		{"a run with no result", func(s *scenario) { s.job.Ledger = s.job.Ledger[:1] }, []Violation{MissingResult}},
		{"two results", func(s *scenario) { s.job.Ledger = append(s.job.Ledger, s.job.Ledger[1]) }, []Violation{WrongResult}},
		{"a success stored as a failure", func(s *scenario) { s.job.Ledger[1].State = admin.Failed }, []Violation{WrongResult}},
		{"a misfire in a run-all job", func(s *scenario) { s.removeLastAttempt(admin.Skipped, record.ReasonMisfire) }, []Violation{LostRun}},
		{"a misfire in a run-once job", func(s *scenario) { s.skipLastFire(30); s.job.Misfire = "" }, nil},
		{"a misfire before a newer fire is due", func(s *scenario) { s.skipLastFire(29); s.job.Misfire = "" }, []Violation{LostRun}},
		{"a misfire beyond the backlog", func(s *scenario) { s.skipLastFire(40); s.job.MisfireBacklog = 2 }, nil},
		{"a misfire within the backlog", func(s *scenario) { s.skipLastFire(39); s.job.MisfireBacklog = 2 }, []Violation{LostRun}},
		{"a skip of an item that was never disabled", func(s *scenario) { s.removeLastAttempt(admin.Skipped, record.ReasonDisabled) }, []Violation{LostRun}},
		{"a full queue without a limit", func(s *scenario) { s.removeLastAttempt(admin.Skipped, record.ReasonQueueFull) }, []Violation{LostRun}},
		{"a skip that no handler returned", func(s *scenario) { s.removeLastAttempt(admin.Skipped, record.ReasonHandler) }, []Violation{LostRun}},
		{"a crash loop without a crash", func(s *scenario) { s.removeLastAttempt(admin.Failed, record.ReasonCrashLoop) }, []Violation{LostRun}},
		{"an interruption without a fault", func(s *scenario) { s.removeLastAttempt(admin.Interrupted, ""); s.job.AtMostOnce = true }, []Violation{LostRun}},
		{"a request", func(s *scenario) { s.addRequest() }, nil},
		{"a run of an item that was not requested", func(s *scenario) { s.addRequest().Items = []int{1} }, []Violation{UnscheduledRun}},
		{"three fires at once of a backfill that allows two", func(s *scenario) {
			s.addRequest().Parallel = 2
			for _, fire := range []float64{11, 13} {
				s.addAttempt(s.a, fire, 13, 14).Request = "r"
				s.job.Ledger = append(s.job.Ledger, admin.Run{FireTime: toTime(fire), Request: "r", Count: 1, State: admin.Succeeded})
				s.job.Requests[0].Fires, s.job.Requests[0].Tally = append(s.job.Requests[0].Fires, toTime(fire)), nil
			}
		}, []Violation{LimitExceeded}},
		{"a wrong tally", func(s *scenario) { s.addRequest().Tally[admin.Failed] = 1 }, []Violation{WrongResult}},
		{"a start after a stop has ended", func(s *scenario) {
			s.job.Stops = []Stop{{Request: s.addRequest().ID, Ended: toTime(12)}}
		}, []Violation{UnscheduledRun}},
		{"a skip with no reason", func(s *scenario) { s.removeLastAttempt(admin.Skipped, ""); s.job.Misfire = "" }, []Violation{LostRun}},
		{"a skip for a pause that did not happen", func(s *scenario) { s.removeLastAttempt(admin.Skipped, record.ReasonPaused) }, []Violation{LostRun}},
		{"a span of paused fires", func(s *scenario) {
			s.removeLastAttempt(admin.Skipped, record.ReasonPaused)
			s.job.Periods = append(s.job.Periods, Period{After: toTime(15), Every: 10 * time.Second, Paused: true})
			s.job.Ledger[1].Through, s.Through = toTime(40), toTime(45)
		}, nil},
		{"a stop", func(s *scenario) { s.removeLastAttempt(admin.Stopped, ""); s.job.Stops = []Stop{{Through: toTime(20)}} }, nil},
		{"a stop before the fire", func(s *scenario) { s.removeLastAttempt(admin.Stopped, ""); s.job.Stops = []Stop{{Through: toTime(19)}} }, []Violation{LostRun}},
		{"a trigger that never ran", func(s *scenario) { s.job.Requests = []Request{{ID: "r", Count: 1, Fires: []time.Time{toTime(12)}}} }, []Violation{LostRun}},
		{"a fire outside the schedule", func(s *scenario) { s.addAttempt(s.a, 15, 15, 16) }, []Violation{UnscheduledRun}},
		{"an early start", func(s *scenario) { s.getLastAttempt().Start = toTime(19.9) }, []Violation{UnscheduledRun}},

		{"a takeover", func(s *scenario) { s.takeOver() }, nil},
		{"a repeat without Recovered", func(s *scenario) { s.takeOver().Recovered = false }, []Violation{RepeatWithoutRecovered}},
		{"a repeat without a fault", func(s *scenario) { s.takeOver(); s.a.Leases[0].Aborted = time.Time{} }, []Violation{RepeatWithoutFault}},
		{"a repeat before the fault", func(s *scenario) { s.takeOver(); s.a.Leases[0].Aborted = toTime(28) }, []Violation{RepeatWithoutFault}},
		{"a repeat in an at-most-once job", func(s *scenario) { s.takeOver(); s.job.AtMostOnce = true }, []Violation{RepeatWithoutFault}},
		{"two repeats for one fault", func(s *scenario) { s.takeOver(); s.addAttempt(s.b, 10, 23, 24).Recovered = true }, []Violation{MultipleRepeats}},
		{"a new run id", func(s *scenario) { s.takeOver().RunID = "other" }, []Violation{ChangedArguments}},
		{"a lost checkpoint", func(s *scenario) { s.takeOver().Checkpoint, s.getLastAttempt().Saved = "1", 2 }, []Violation{LostCheckpoint}},
		{"a retry", func(s *scenario) {
			s.job.Retries, s.getLastAttempt().Status, s.addAttempt(s.a, 20, 22, 23).Number = 1, Failed, 2
		}, nil},
		{"a retry too many", func(s *scenario) { s.getLastAttempt().Status, s.addAttempt(s.a, 20, 22, 23).Number = Failed, 2 }, []Violation{WrongAttemptNumber}},
		{"a fault that uses a retry", func(s *scenario) { s.job.Retries, s.getLastAttempt().Status, s.takeOver().Number = 1, Interrupted, 2 }, []Violation{WrongAttemptNumber}},

		{"an overlap", func(s *scenario) { s.takeOver(); s.getLastAttempt().End = toTime(25.1) }, []Violation{Overlap}},
		{"an overlap on one holder", func(s *scenario) { s.a.Attempts[0].End = toTime(20.5) }, []Violation{Overlap}},
		{"an overlap while frozen", func(s *scenario) {
			s.takeOver()
			s.getLastAttempt().End, s.a.Stalls = toTime(28.1), []Interval{{toTime(21), toTime(28)}}
		}, nil},
		{"an overlap long after a thaw", func(s *scenario) {
			s.takeOver()
			s.getLastAttempt().End, s.a.Stalls = toTime(28), []Interval{{toTime(21), toTime(26)}}
		}, []Violation{Overlap}},
		{"an overlap before a freeze", func(s *scenario) {
			s.takeOver()
			s.getLastAttempt().End, s.a.Stalls = toTime(28), []Interval{{toTime(25.5), toTime(28)}}
		}, []Violation{Overlap}},
		{"a token that decreases", func(s *scenario) { s.a.Attempts[0].Token = 9 }, []Violation{StaleToken}},
		{"a token with two holders", func(s *scenario) { s.getLastAttempt().Lease = s.b.Leases[0] }, []Violation{StaleToken}},

		{"a new count", (*scenario).addItem, nil},
		{"a fire with two counts", func(s *scenario) { s.addItem(); s.job.Ledger[1].Count = 1 }, []Violation{MixedCounts}},
		{"half a fire", func(s *scenario) { s.addItem(); s.b.Attempts, s.job.Ledger = nil, s.job.Ledger[:2] }, []Violation{LostRun}},
		{"two counts at once", func(s *scenario) {
			s.addItem()
			s.a.Attempts[0].End, s.getLastAttempt().Start = toTime(20.2), toTime(20.5)
		}, []Violation{CountsOverlap}},
		{"a job over its limit", func(s *scenario) { s.addItem(); s.job.MaxConcurrent = 1 }, []Violation{LimitExceeded}},
		{"hooks", (*scenario).addHooks, nil},
		{"a late BeforeFire", func(s *scenario) { s.addHooks(); s.a.Hooks[0].To = toTime(10.5) }, []Violation{WrongHookCall}},
		{"an early AfterFire", func(s *scenario) { s.addHooks(); s.a.Hooks[1].From = toTime(10.5) }, []Violation{WrongHookCall}},
		{"no AfterFire", func(s *scenario) { s.addHooks(); s.a.Hooks = s.a.Hooks[:3] }, []Violation{WrongHookCall}},
		{"a hook twice", func(s *scenario) { s.addHooks(); s.a.Hooks = append(s.a.Hooks, s.a.Hooks[0]) }, []Violation{WrongHookCall}},
		{"a stream", (*scenario).addRecords, nil},
		{"a skipped record", func(s *scenario) { s.addRecords(); s.getLastAttempt().Records = s.getLastAttempt().Records[1:] }, []Violation{WrongRecords}},
		{"batches in flight repeated", func(s *scenario) { s.addRecords(); s.takeOver().Records = s.getLastAttempt().Records[6:] }, nil},
		{"more than those repeated", func(s *scenario) { s.addRecords(); s.takeOver().Records = s.getLastAttempt().Records[5:] }, []Violation{WrongRecords}},
		{"a workflow", func(s *scenario) { s.addChild() }, nil},
		{"a step during its parent", func(s *scenario) { s.addChild().Start = toTime(20.5) }, []Violation{WrongStepOrder}},
		{"a finished step that runs again", func(s *scenario) {
			s.addChild()
			s.takeOver().Request = s.getLastAttempt().Request
			s.b.Attempts[2].Job = "w.parent"
		}, []Violation{WrongStepOrder}},
		{"a step that is requested twice", func(s *scenario) { s.addChild(); s.addAttempt(s.b, 20, 27, 28).Job = "w.child" }, []Violation{UnscheduledRun}},
		{"a step that is omitted", func(s *scenario) { s.addChild(); s.b.Attempts = s.b.Attempts[:1] }, []Violation{LostRun}},
		{"a failure and its branch", (*scenario).addRefund, nil},
		{"a failure branch after a success", func(s *scenario) { s.addFailure(true) }, []Violation{UnscheduledRun}},
		{"a step after a failure", func(s *scenario) { s.addFailure(false) }, []Violation{UnscheduledRun}},
		{"a failure branch that is omitted", func(s *scenario) { s.addRefund(); s.b.Attempts = nil }, []Violation{LostRun}},
		{"a failure branch before the last retry", func(s *scenario) { s.addRefund(); s.b.Attempts[0].Start = toTime(10.5) }, []Violation{WrongStepOrder}},
		{"a workflow that hides a failure", func(s *scenario) { s.addRefund(); s.job.Ledger[0].State = admin.Succeeded }, []Violation{WrongResult}},
		{"a workflow that fails without a failed step", func(s *scenario) { s.addRefund(); s.job.Ledger[1].State = admin.Failed }, []Violation{WrongResult}},
		{"a survivor that stays idle", func(s *scenario) { s.Survivors = []*Process{s.a} }, []Violation{MissingRejoin}},
	}
	for _, test := range tests {
		s := newScenario()
		test.change(s)
		violations := Check(&s.History).Violations
		if got := slices.Sorted(maps.Keys(violations)); !slices.Equal(got, test.want) {
			t.Errorf("%s: found %q, want %q", test.name, violations, test.want)
		}
	}
}

func TestReplayEndsAKilledProcessAtItsLastEvent(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "journal")
	requireNoError(t, os.WriteFile(path, []byte(`{"kind":"joined","at":"2027-01-01T00:00:01Z"}
{"kind":"lease_lost","at":"2027-01-01T00:00:02Z"}
{"kind":"joined","at":"2027-01-01T00:00:03Z"}
{"kind":"start","at":"2027-01-01T00:00:04Z","serial":1,"call":{"job":"j"}}
{"kind":"saved","at":"2027-01-01T00:00:06Z","serial":1,"saved":7}
{"kind":"end","at":"2027-`), 0o600))
	events, err := ReadFile(path)
	requireNoError(t, err)
	p := &Process{Killed: toTime(5)}
	requireNoError(t, p.Replay(events))

	want := Attempt{Job: "j", Lease: p.Leases[1], Start: toTime(4), End: toTime(6), Saved: 7}
	if len(p.Attempts) != 1 || !reflect.DeepEqual(*p.Attempts[0], want) {
		t.Errorf("got %v, want %v", p.Attempts, &want)
	}
	if *p.Leases[0] != (Lease{p, toTime(1), toTime(2), true}) || *p.Leases[1] != (Lease{p, toTime(3), toTime(6), false}) {
		t.Errorf("the leases are %+v and %+v", *p.Leases[0], *p.Leases[1])
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
