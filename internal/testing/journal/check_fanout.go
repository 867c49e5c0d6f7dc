package journal

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// fanOut is the calls of one fire's fan-out. Each list is ordered by token.
type fanOut struct {
	plans, reduces Attempts
	tasks          map[int]Attempts // by index
	// source is the attempt whose plan is stored, if any is: the last call of Plan, or of the step that ForEach names.
	source *Attempt
}

// getFanOut returns the fan-out of a fire. A step has one request for each fire time.
func (c *checker) getFanOut(key fireKey) *fanOut {
	if c.ForEach != "" {
		key.request = ""
	}
	if c.fanOuts[key] == nil {
		c.fanOuts[key] = &fanOut{tasks: map[int]Attempts{}}
		if c.ForEach != "" {
			c.fanOuts[key].source = c.findStep(c.ForEach).findLastAttempt(key.time)
		}
	}
	return c.fanOuts[key]
}

func (c *checker) groupFanOuts() {
	c.fanOuts = map[fireKey]*fanOut{}
	var attempts Attempts
	for _, p := range c.history.Processes {
		attempts = append(attempts, p.FanOutAttempts.ForJob(c.Name)...)
	}
	slices.SortStableFunc(attempts, compareTokens)
	for _, a := range attempts {
		switch f := c.getFanOut(a.key().fireKey); a.Phase {
		case PlanPhase:
			f.plans, f.source = append(f.plans, a), a
		case TaskPhase:
			f.tasks[a.Task.Index] = append(f.tasks[a.Task.Index], a)
		case ReducePhase:
			f.reduces = append(f.reduces, a)
		}
	}
}

func (f *fanOut) listTasks() []Task {
	if f.source == nil || f.source.Status != Succeeded {
		return nil
	}
	return ListTasks(f.source.Fire, f.source.Token)
}

// hasEndedBy reports whether the last of attempts, whose result is the one that can be stored, had status by t.
func hasEndedBy(attempts Attempts, status Status, t time.Time) bool {
	return len(attempts) > 0 && attempts[len(attempts)-1].Status == status && !attempts[len(attempts)-1].End.After(t)
}

// hasProcessedBy reports whether the plan and each of its tasks had succeeded by t.
func (f *fanOut) hasProcessedBy(t time.Time) bool {
	isMissing := func(task Task) bool { return !hasEndedBy(f.tasks[task.Index], Succeeded, t) }
	return f.source != nil && f.source.Status == Succeeded && !slices.ContainsFunc(f.listTasks(), isMissing)
}

// hasFailedBy reports whether each task had succeeded or used up its retries by t, and one the latter.
func (f *fanOut) hasFailedBy(t time.Time) bool {
	return !f.hasProcessedBy(t) && len(f.listTasks()) > 0 && !slices.ContainsFunc(f.listTasks(), func(task Task) bool {
		attempts := f.tasks[task.Index]
		return !hasEndedBy(attempts, Succeeded, t) && (!hasEndedBy(attempts, Failed, t) || attempts[len(attempts)-1].Number <= TaskRetries)
	})
}

// checkFanOuts requires that Plan, each task and Reduce run once unless they are retried or recovered, that all tasks are
// of the stored plan, and that an item ends with the result of the whole fan-out.
func (c *checker) checkFanOuts() {
	for key, f := range c.fanOuts {
		c.checkRecoverable(f.plans, 0)
		c.checkRecoverable(f.reduces, 0)
		tasks := f.listTasks()
		runIDs := map[string]bool{}
		for _, attempts := range f.tasks {
			c.checkRecoverable(attempts, TaskRetries)
			c.TaskCount++
			if runIDs[attempts[0].RunID] {
				c.addViolation(ChangedArguments, "%v has the RunID of another task", attempts[0])
			}
			runIDs[attempts[0].RunID] = true
			for _, a := range attempts {
				if !slices.Contains(tasks, a.Task) || c.ForEach != "" && !c.isTaken(key.time) {
					c.addViolation(WrongTask, "%v; the plan is that of %v", a, f.source)
				}
			}
		}
		for _, reduce := range f.reduces {
			c.checkTaskResults(f, reduce)
		}
	}
	for _, a := range c.attempts {
		switch {
		case c.Behavior == Collecting:
			c.checkTaskResults(c.findStep(c.After[0]).getFanOut(a.key().fireKey), a)
		case c.Behavior != FanOut:
		case a.Status == Succeeded && !hasEndedBy(c.getFanOut(a.key().fireKey).reduces, Succeeded, a.End):
			c.addViolation(WrongFanOutResult, "%v succeeded before Reduce", a)
		case a.Status == Failed && !c.getFanOut(a.key().fireKey).hasFailedBy(a.End):
			c.addViolation(WrongFanOutResult, "%v failed, and its tasks are %v", a, c.getFanOut(a.key().fireKey).tasks)
		}
	}
}

// checkRecoverable checks the attempts of one task, Plan or Reduce.
func (c *checker) checkRecoverable(attempts Attempts, retries int) {
	c.checkSequential(attempts)
	for i, a := range attempts {
		c.checkNextAttempt(attempts[:i], a, retries)
	}
}

// checkTaskResults requires that consumer started after every task had succeeded, and got their results in plan order.
func (c *checker) checkTaskResults(f *fanOut, consumer *Attempt) {
	if !f.hasProcessedBy(consumer.Start) {
		c.addViolation(WrongFanOutResult, "%v started before the tasks %v of %v had succeeded", consumer, f.tasks, f.source)
		return
	}
	var expected []int64
	for _, task := range f.listTasks() {
		attempts := f.tasks[task.Index]
		expected = append(expected, GetTaskResult(task, attempts[len(attempts)-1].Token))
	}
	if consumer.Status == Succeeded && !slices.Equal(consumer.Records, expected) {
		c.addViolation(WrongTaskResults, "%v got %v, expected %v", consumer, consumer.Records, expected)
	}
}

// hasForEachSucceeded reports whether a ForEach step has processed every element at fire.
func (c *checker) hasForEachSucceeded(fire record.Time) bool {
	return c.getFanOut(fireKey{time: fire}).hasProcessedBy(endOfTime)
}
