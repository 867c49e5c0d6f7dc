package journal

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// timerScenario is a scenario whose job is a queue with one timer and one retry.
type timerScenario struct {
	*scenario
	timer *TimerHistory
}

// newTimerScenario has a Set of version 1 at 1. A one-off timer is due at 10, and a recurring one at 10 and 20.
func newTimerScenario(every time.Duration) timerScenario {
	s := timerScenario{newScenario(), &TimerHistory{ID: "t", Every: every}}
	s.a.Attempts = nil
	*s.job = JobHistory{Name: "j", Continuous: true, Behavior: TimerQueue, Misfire: shardjob.MisfireRunAll, Retries: 1, Timers: []*TimerHistory{s.timer}}
	s.addSet(1, 1, 10)
	return s
}

// addCall adds a call that takes a tenth of a second.
func (s timerScenario) addCall(method TimerMethod, from float64) *TimerCall {
	s.timer.Calls = append(s.timer.Calls, TimerCall{Method: method, Interval: Interval{toTime(from), toTime(from + 0.1)}})
	return &s.timer.Calls[len(s.timer.Calls)-1]
}

func (s timerScenario) addSet(version int, from, at float64) *TimerCall {
	call := s.addCall(SetTimer, from)
	call.Version, call.At = version, toTime(at)
	return call
}

func (s timerScenario) addCancel(from float64, isCancelled bool) *TimerCall {
	call := s.addCall(CancelTimer, from)
	call.IsCancelled = isCancelled
	return call
}

func (s timerScenario) addPause(from, to float64) {
	s.addCall(PauseTimer, from)
	s.addCall(ResumeTimer, to)
}

// addFire adds an attempt that takes one second.
func (s timerScenario) addFire(p *Process, version int, fire, start float64) *Attempt {
	a := s.addAttempt(p, fire, start, start+1)
	a.Timer, a.Version, a.RunID = s.timer.ID, version, fmt.Sprint(version, "@", fire)
	p.Attempts, p.TimerAttempts = nil, append(p.TimerAttempts, a)
	return a
}

// addFirstFire has process a run the fire at 10 on time.
func (s timerScenario) addFirstFire() *Attempt { return s.addFire(s.a, 1, 10, 10) }

// addCrash ends a's lease during the first fire.
func (s timerScenario) addCrash() { s.addFirstFire().Status, s.a.Leases[0].Aborted = "", toTime(11) }

func (s timerScenario) addRecovery() *Attempt {
	recovery := s.addFire(s.b, 1, 10, 15)
	recovery.Recovered = true
	return recovery
}

// addRetry fails the first fire, and retries it at 12.
func (s timerScenario) addRetry() *Attempt {
	s.addFirstFire().Status = Failed
	retry := s.addFire(s.a, 1, 10, 12)
	retry.Number = 2
	return retry
}

func (s timerScenario) addResult(state admin.State, reason string) {
	s.job.Ledger = append(s.job.Ledger, admin.Run{
		ID: "1@10", Request: "r", FireTime: toTime(10), Ended: toTime(21), State: state, Reason: reason, Message: `timer "t": details`,
	})
}

// addStop has an operator stop the first fire.
func (s timerScenario) addStop() {
	s.addFirstFire().Status, s.job.Stops = Stopped, []Stop{{Through: toTime(11)}}
	s.addResult(admin.Stopped, "")
}

type timerCase struct {
	name   string
	change func(timerScenario)
	want   []Violation
}

func runTimerCases(t *testing.T, every time.Duration, tests []timerCase) {
	t.Parallel()
	for _, test := range tests {
		s := newTimerScenario(every)
		test.change(s)
		requireViolations(t, test.name, s.scenario, test.want)
	}
}

var errTimeout = errors.New("timeout")

func TestCheckOneOffTimers(t *testing.T) {
	type scenario = timerScenario
	runTimerCases(t, 0, []timerCase{
		{"a fire", func(s scenario) { s.addFirstFire() }, nil},
		{"no fire", func(scenario) {}, []Violation{LostRun}},
		{"no fire after a failed Set", func(s scenario) { s.timer.Calls[0].Err = errTimeout }, nil},
		{"a fire after a failed Set", func(s scenario) { s.timer.Calls[0].Err = errTimeout; s.addFirstFire() }, nil},
		{"an early fire", func(s scenario) { s.addFire(s.a, 1, 10, 9.99) }, []Violation{EarlyTimer}},
		{"a fire by a clock that is ahead", func(s scenario) { s.addFire(s.a, 1, 10, 9.5); s.MaxClockSkew = time.Second }, nil},
		{"another fire time", func(s scenario) { s.addFire(s.a, 1, 9, 10) }, []Violation{UnscheduledRun}},
		{"an unknown id", func(s scenario) { s.addFirstFire(); s.addFire(s.a, 1, 10, 10).Timer = "other" }, []Violation{UnscheduledRun}},
		{"more handlers than slots", func(s scenario) {
			s.job.Timers = append(s.job.Timers, &TimerHistory{ID: "other", Calls: s.timer.Calls})
			s.addFirstFire()
			s.addFirstFire().Timer, s.job.TimerSlots = "other", 1
		}, []Violation{LimitExceeded}},

		{"a recovery", func(s scenario) { s.addCrash(); s.addRecovery() }, nil},
		{"no recovery", scenario.addCrash, []Violation{LostRun}},
		{"no recovery after a late Cancel", func(s scenario) { s.addCrash(); s.addCancel(12, false) }, []Violation{LostRun}},
		{"a stop of a cancelled timer's run", func(s scenario) { s.addStop(); s.addCancel(10.5, false) }, nil},
		{"no recovery after a stop", scenario.addStop, []Violation{LostRun}},
		{"a recovery without Recovered", func(s scenario) { s.addCrash(); s.addRecovery().Recovered = false }, []Violation{RepeatWithoutRecovered}},
		{"a recovery with a new RunID", func(s scenario) { s.addCrash(); s.addRecovery().RunID = "new" }, []Violation{ChangedArguments}},
		{"a repeat without a fault", func(s scenario) { s.addFirstFire(); s.addRecovery() }, []Violation{RepeatWithoutFault}},
		{"a recovery during the run", func(s scenario) { s.addCrash(); s.addRecovery(); s.a.TimerAttempts[0].End = toTime(16) }, []Violation{Overlap}},
		{"a recovery during a frozen run", func(s scenario) {
			s.addCrash()
			s.addRecovery()
			s.a.TimerAttempts[0].End, s.a.Stalls = toTime(16), []Interval{{toTime(10.5), toTime(16)}}
		}, nil},

		{"a retry", func(s scenario) { s.addRetry() }, nil},
		{"no retry", func(s scenario) { s.addFirstFire().Status = Failed }, []Violation{LostRun}},
		{"no retry after Cancel", func(s scenario) { s.addFirstFire().Status = Failed; s.addCancel(10.5, false) }, nil},
		{"a retry after Cancel", func(s scenario) { s.addRetry(); s.addCancel(10.5, false) }, []Violation{CancelledTimerRan}},
		{"a retry of a success", func(s scenario) { s.addRetry(); s.a.TimerAttempts[0].Status = Succeeded }, []Violation{WrongAttemptNumber}},
		{"a recorded failure", func(s scenario) { s.addRetry().Status = Failed; s.addResult(admin.Failed, "") }, nil},
		{"a silent failure", func(s scenario) { s.addRetry().Status = Failed }, []Violation{MissingResult}},
		{"a success that is recorded as failed", func(s scenario) { s.addFirstFire(); s.addResult(admin.Failed, "") }, []Violation{WrongResult}},

		{"a Cancel in time", func(s scenario) { s.addCancel(10, true) }, nil},
		{"a late Cancel", func(s scenario) { s.addCancel(10, false); s.addFirstFire() }, nil},
		{"a fire after Cancel returned true", func(s scenario) { s.addCancel(10, true); s.addFirstFire() }, []Violation{CancelledTimerRan}},
		{"no fire after Cancel returned false", func(s scenario) { s.addCancel(10, false) }, []Violation{LostRun}},
		{"a claim before the due time", func(s scenario) { s.addCancel(9, false); s.addFirstFire() }, []Violation{CancelledTimerRan}},
		{"no fire after a failed Cancel", func(s scenario) { s.addCancel(5, false).Err = errTimeout }, nil},
		{"two concurrent calls of Cancel", func(s scenario) { s.addCancel(5, false); s.addCancel(5.05, true) }, nil},
		{"two calls of Cancel that return true", func(s scenario) { s.addCancel(5, true); s.addCancel(5.05, true) }, []Violation{WrongCancelResult}},
		{"a failed Set that applies after a Cancel", func(s scenario) { s.timer.Calls[0].Err = errTimeout; s.addCancel(5, false); s.addFirstFire() }, nil},

		{"a replacement", func(s scenario) { s.addSet(2, 10, 12).IsCancelled = true; s.addFire(s.a, 2, 12, 12) }, nil},
		{"a fire of the replaced version", func(s scenario) {
			s.addSet(2, 10, 12).IsCancelled = true
			s.addFirstFire()
			s.addFire(s.a, 2, 12, 12)
		}, []Violation{CancelledTimerRan}},
		{"a new version that the old one's result deletes", func(s scenario) { s.addFirstFire(); s.addSet(2, 10.5, 12) }, []Violation{LostRun}},
		{"a new version during the old one's run", func(s scenario) { s.addFirstFire(); s.addSet(2, 10.2, 10); s.addFire(s.a, 2, 10, 10.5) }, []Violation{Overlap}},
		{"a new version before the old one", func(s scenario) { s.addSet(2, 10, 10); s.addFire(s.a, 2, 10, 11); s.addFire(s.a, 1, 10, 13) }, []Violation{UnscheduledRun}},
		{"a Cancel of a version behind a claimed one", func(s scenario) { s.addFirstFire(); s.addSet(2, 10.2, 12); s.addCancel(10.5, false) }, nil},

		{"a fire after a pause", func(s scenario) { s.addPause(5, 15); s.addFire(s.a, 1, 10, 15) }, nil},
		{"a fire during a pause", func(s scenario) { s.addPause(5, 15); s.addFirstFire() }, []Violation{PausedTimerRan}},
		{"a fire that was claimed before a pause", func(s scenario) { s.addPause(10, 15); s.addFire(s.a, 1, 10, 11) }, nil},
		{"no fire after a pause", func(s scenario) { s.addPause(5, 15) }, []Violation{LostRun}},
	})
}

func TestCheckRecurringTimers(t *testing.T) {
	type scenario = timerScenario
	addFires := func(s scenario, fires ...float64) {
		for _, fire := range fires {
			s.addFire(s.a, 1, fire, fire)
		}
	}
	runTimerCases(t, 10*time.Second, []timerCase{
		{"every fire", func(s scenario) { addFires(s, 10, 20) }, nil},
		{"no first fire", func(s scenario) { addFires(s, 20) }, []Violation{LostRun}},
		{"no last fire", func(s scenario) { addFires(s, 10) }, []Violation{LostRun}},
		{"a fire off the schedule", func(s scenario) { addFires(s, 10, 15, 20) }, []Violation{UnscheduledRun}},
		{"a fire before the Set", func(s scenario) { s.addFire(s.a, 1, 0, 2); addFires(s, 10, 20) }, []Violation{UnscheduledRun}},
		{"fires out of order", func(s scenario) { addFires(s, 20); s.addFire(s.a, 1, 10, 22) }, []Violation{UnscheduledRun}},
		{"a recovery of a fire that had a successor", func(s scenario) {
			addFires(s, 10, 20)
			s.addFire(s.b, 1, 10, 25).Recovered, s.a.Leases[0].Aborted = true, toTime(22)
		}, []Violation{MultipleRepeats}},

		{"a misfire", func(s scenario) {
			addFires(s, 20)
			s.job.Misfire = ""
			s.addResult(admin.Skipped, record.ReasonMisfire)
		}, nil},
		{"a silent misfire", func(s scenario) { addFires(s, 20); s.job.Misfire = "" }, []Violation{LostRun}},
		{"a misfire under MisfireRunAll", func(s scenario) { addFires(s, 20); s.addResult(admin.Skipped, record.ReasonMisfire) }, []Violation{LostRun}},

		{"a new payload", func(s scenario) { addFires(s, 10); s.addSet(2, 15, 0).IsCancelled = true; s.addFire(s.a, 2, 20, 20) }, nil},
		{"the old payload", func(s scenario) { addFires(s, 10, 20); s.addSet(2, 15, 0).IsCancelled = true }, []Violation{CancelledTimerRan}},
		{"a new payload that skips a fire", func(s scenario) { s.addSet(2, 11, 0).IsCancelled = true; s.addFire(s.a, 2, 20, 20) }, []Violation{LostRun}},
		{"a fire under both payloads", func(s scenario) { addFires(s, 10, 20); s.addSet(2, 20.5, 0); s.addFire(s.a, 2, 20, 22) }, []Violation{UnscheduledRun}},

		{"a Cancel that drops an overdue fire", func(s scenario) { addFires(s, 10); s.addCancel(21, true) }, nil},
		{"a missing fire before a Cancel", func(s scenario) { addFires(s, 20); s.addCancel(25, true) }, []Violation{LostRun}},
		{"a run after Cancel returned true", func(s scenario) { addFires(s, 10, 20); s.addCancel(20, true) }, []Violation{CancelledTimerRan}},

		{"a pause", func(s scenario) { s.addPause(5, 15); addFires(s, 20) }, nil},
		{"a fire of the pause", func(s scenario) { s.addPause(5, 15); s.addFire(s.a, 1, 10, 16); addFires(s, 20) }, []Violation{PausedTimerRan}},
		{"no fire after a pause", func(s scenario) { s.addPause(5, 15) }, []Violation{LostRun}},
	})
}
