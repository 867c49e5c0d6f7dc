package journal

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/shardjob/shardjob/admin"
)

// findToken returns the smallest token at which match is true.
func findToken(match func(token int64) bool) (token int64) {
	for token = 1; !match(token); token++ {
	}
	return token
}

// useOneFire leaves only the run at 10, which lasts until 15.
func (s *scenario) useOneFire() *Attempt {
	s.Through, s.a.Attempts, s.job.Ledger = toTime(19), s.a.Attempts[:1], s.job.Ledger[:1]
	s.a.Attempts[0].End = toTime(15)
	return s.a.Attempts[0]
}

// addPhase adds a call of a fan-out at the fire at 10, which takes half a second.
func (s *scenario) addPhase(p *Process, job string, phase Phase, task Task, token int64, start float64) *Attempt {
	call := Call{Job: job, Fire: toTime(10), RunID: fmt.Sprint(phase, task.Index), Number: 1, Token: token, Phase: phase, Task: task}
	a := &Attempt{Call: call, Lease: p.Leases[0], Start: toTime(start), End: toTime(start + 0.5), Status: Succeeded}
	p.FanOutAttempts = append(p.FanOutAttempts, a)
	return a
}

// twoTasksToken is the token of a plan with two tasks at the fire at 10.
var twoTasksToken = findToken(func(token int64) bool { return len(ListTasks(toTime(10), token)) == 2 })

// addTasks has b run the two tasks of job from 11, and returns them with their results.
func (s *scenario) addTasks(job string) (attempts Attempts, results []int64) {
	for _, task := range ListTasks(toTime(10), twoTasksToken) {
		attempts = append(attempts, s.addPhase(s.b, job, TaskPhase, task, twoTasksToken+1, 11))
		results = append(results, GetTaskResult(task, twoTasksToken+1))
	}
	return attempts, results
}

// fanOutScenario has one fire, which a plans at 10 and reduces at 14.
type fanOutScenario struct {
	*scenario
	tasks  Attempts
	reduce *Attempt
}

// repeatTask ends b's lease, and has a run task 1 again.
func (s fanOutScenario) repeatTask() *Attempt {
	s.b.Leases[0].Aborted = toTime(12)
	repeat := s.addPhase(s.a, "j", TaskPhase, s.tasks[1].Task, twoTasksToken+2, 13)
	repeat.Recovered, s.reduce.Records[1] = true, GetTaskResult(repeat.Task, repeat.Token)
	return repeat
}

// failFire fails the item, without a call of Reduce.
func (s fanOutScenario) failFire() {
	s.a.Attempts[0].Status, s.job.Ledger[0].State = Failed, admin.Failed
	s.a.FanOutAttempts = s.a.FanOutAttempts[:1]
}

// retryTask fails task 1, and gives its retry status.
func (s fanOutScenario) retryTask(status Status) {
	retry := s.addPhase(s.b, "j", TaskPhase, s.tasks[1].Task, twoTasksToken+2, 12)
	s.tasks[1].Status, retry.Number, retry.Status, s.reduce.Records[1] = Failed, 2, status, GetTaskResult(retry.Task, retry.Token)
}

func requireViolations(t *testing.T, name string, s *scenario, want []Violation) {
	t.Helper()
	violations := Check(&s.History).Violations
	if got := slices.Sorted(maps.Keys(violations)); !slices.Equal(got, want) {
		t.Errorf("%s: found %q, want %q", name, violations, want)
	}
}

func TestCheckFanOuts(t *testing.T) {
	t.Parallel()
	type scenario = fanOutScenario
	for _, test := range []struct {
		name   string
		change func(scenario)
		want   []Violation
	}{
		{"every task once", func(scenario) {}, nil},
		{"more tasks than slots", func(s scenario) { s.b.Slots = 1 }, []Violation{LimitExceeded}},
		{"a missing task", func(s scenario) { s.b.FanOutAttempts = s.tasks[:1] }, []Violation{WrongFanOutResult}},
		{"a task of another plan", func(s scenario) { s.tasks[0].Task.PlanToken++ }, []Violation{WrongTask}},
		{"two tasks with one RunID", func(s scenario) { s.tasks[0].RunID = s.tasks[1].RunID }, []Violation{ChangedArguments}},
		{"a second plan", func(s scenario) { s.addPhase(s.b, "j", PlanPhase, Task{}, twoTasksToken-1, 9) }, []Violation{RepeatWithoutRecovered, RepeatWithoutFault}},

		{"a recovered task", func(s scenario) { s.repeatTask() }, nil},
		{"a repeat without Recovered", func(s scenario) { s.repeatTask().Recovered = false }, []Violation{RepeatWithoutRecovered}},
		{"a repeat without a fault", func(s scenario) { s.repeatTask(); s.b.Leases[0].Aborted = toTime(30) }, []Violation{RepeatWithoutFault}},
		{"a task twice at a time", func(s scenario) { s.repeatTask(); s.tasks[1].End = toTime(13.2) }, []Violation{Overlap}},
		{"a retry", func(s scenario) { s.retryTask(Succeeded) }, nil},
		{"a failed task", func(s scenario) { s.retryTask(Failed); s.failFire() }, nil},
		{"a success with a failed task", func(s scenario) { s.retryTask(Failed) }, []Violation{WrongFanOutResult}},
		{"a failure without a retry", func(s scenario) { s.tasks[1].Status = Failed; s.failFire() }, []Violation{WrongFanOutResult}},
		{"a failure without a failed task", scenario.failFire, []Violation{WrongFanOutResult}},

		{"results out of order", func(s scenario) { slices.Reverse(s.reduce.Records) }, []Violation{WrongTaskResults}},
		{"a missing result", func(s scenario) { s.reduce.Records = s.reduce.Records[:1] }, []Violation{WrongTaskResults}},
		{"the result of a fenced attempt", func(s scenario) { s.repeatTask().Token++ }, []Violation{WrongTaskResults}},
		{"Reduce during a task", func(s scenario) { s.tasks[0].End = toTime(14.2) }, []Violation{WrongFanOutResult}},
		{"a success before Reduce", func(s scenario) { s.a.Attempts[0].End = toTime(14.2) }, []Violation{WrongFanOutResult}},
	} {
		s := scenario{scenario: newScenario()}
		s.useOneFire()
		s.job.Behavior = FanOut
		s.addPhase(s.a, "j", PlanPhase, Task{}, twoTasksToken, 10)
		s.reduce = s.addPhase(s.a, "j", ReducePhase, Task{}, twoTasksToken+3, 14)
		s.tasks, s.reduce.Records = s.addTasks("j")
		test.change(s)
		requireViolations(t, test.name, s.scenario, test.want)
	}
}

// useSteps makes the job a workflow with one fire, at which no step has run.
func (s *scenario) useSteps(steps ...Job) {
	s.useOneFire()
	s.a.Attempts, s.job.Steps = nil, steps
	for _, step := range NewJobHistories(s.job.Job)[1:] {
		step.Workflow, s.Jobs = s.job, append(s.Jobs, step)
	}
}

// addSuccess adds a successful request for the fire at 10 to the ledger of job.
func (s *scenario) addSuccess(job, request string) {
	history := s.Jobs[slices.IndexFunc(s.Jobs, func(j *JobHistory) bool { return j.Name == job })]
	history.Ledger = append(history.Ledger, admin.Run{FireTime: toTime(10), Request: request, Count: 1, State: admin.Succeeded})
}

// addRun has a run request of job for half a second.
func (s *scenario) addRun(job, request string, start float64) *Attempt {
	s.addSuccess(job, request)
	a := s.addAttempt(s.a, 10, start, start+0.5)
	a.Job, a.Request = job, request
	return a
}

func TestCheckBranches(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name  string
		steps []string // that run after choose, in order
		want  []Violation
	}{
		{"the taken branch and the join", []string{"left", "join"}, nil},
		{"the untaken branch too", []string{"left", "right", "join"}, []Violation{UnscheduledRun}},
		{"a step after the untaken branch", []string{"left", "after-right", "join"}, []Violation{UnscheduledRun}},
		{"no join", []string{"left"}, []Violation{LostRun}},
		{"no branch", []string{"join"}, []Violation{LostRun, WrongStepOrder}},
		{"the join first", []string{"join", "left"}, []Violation{WrongStepOrder}},
	} {
		s := newScenario()
		s.useSteps(Job{Name: "choose"},
			Job{Name: "left", After: []string{"choose"}, If: Condition{"choose", SelectBranch(toTime(10), 1)}},
			Job{Name: "right", After: []string{"choose"}, If: Condition{"choose", "other"}},
			Job{Name: "after-right", After: []string{"right"}},
			Job{Name: "join", After: []string{"left", "after-right"}})
		for i, step := range slices.Insert(test.steps, 0, "choose") {
			s.addRun("j."+step, "r", float64(10+i))
		}
		requireViolations(t, test.name, s, test.want)
	}
}

func TestCheckForEach(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name   string
		change func(s *scenario, collect *Attempt)
		want   []Violation
	}{
		{"every element once", func(*scenario, *Attempt) {}, nil},
		{"a missing element", func(s *scenario, _ *Attempt) { s.b.FanOutAttempts = s.b.FanOutAttempts[:1] }, []Violation{WrongFanOutResult, LostRun}},
		{"an element of another list", func(s *scenario, _ *Attempt) { s.b.FanOutAttempts[0].Task.PlanToken++ }, []Violation{WrongTask}},
		{"outputs out of order", func(_ *scenario, collect *Attempt) { slices.Reverse(collect.Records) }, []Violation{WrongTaskResults}},
		{"a child during an element", func(_ *scenario, collect *Attempt) { collect.Start = toTime(11.2) }, []Violation{WrongFanOutResult}},
	} {
		s := newScenario()
		s.useSteps(Job{Name: "list"}, Job{Name: "each", After: []string{"list"}, ForEach: "list"}, Job{Name: "collect", After: []string{"each"}, Behavior: Collecting})
		s.addRun("j.list", "r", 10).Token = twoTasksToken
		s.addSuccess("j.each", "r")
		collect := s.addRun("j.collect", "r", 12)
		_, collect.Records = s.addTasks("j.each")
		test.change(s, collect)
		requireViolations(t, test.name, s, test.want)
	}
}

func TestCheckStartOn(t *testing.T) {
	t.Parallel()
	failUpstream := func(s *scenario) { s.a.Attempts[0].Status, s.job.Ledger[0].State = Failed, admin.Failed }
	for _, test := range []struct {
		name   string
		change func(*scenario)
		want   []Violation
	}{
		{"one request", func(s *scenario) { s.addRun("next", "r", 16) }, nil},
		{"no request", func(*scenario) {}, []Violation{LostRun}},
		{"two requests", func(s *scenario) { s.addRun("next", "r", 16); s.addRun("next", "other", 17) }, []Violation{UnscheduledRun}},
		{"a request during the upstream's run", func(s *scenario) { s.addRun("next", "r", 14) }, []Violation{WrongStepOrder}},
		{"no request after a failure", failUpstream, nil},
		{"a request after a failure", func(s *scenario) { failUpstream(s); s.addRun("next", "r", 16) }, []Violation{UnscheduledRun}},
		{"no request for a success before the job existed", func(s *scenario) { s.Jobs[1].Periods[0].After = toTime(16) }, nil},
	} {
		s := newScenario()
		s.useOneFire()
		s.Jobs = append(s.Jobs, &JobHistory{Name: "next", StartOn: "j", Periods: []Period{{After: toTime(0)}}})
		test.change(s)
		requireViolations(t, test.name, s, test.want)
	}
}
