// Package workload implements the handlers of a [journal.Job], for the chaos test and the simulation.
package workload

import (
	"context"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// Host is the process in which the handlers run.
type Host struct {
	Recorder *journal.Recorder
	// Sleep is a handler's work: the function [Sleep], or a wrapper that injects faults.
	Sleep func(ctx context.Context, duration time.Duration) error
	// Crash ends the process without a drain.
	Crash func()
	// GatePath is the file whose existence blocks the handlers of journal.Gated jobs.
	GatePath string
}

// Register registers job with sched.
func (host Host) Register(sched *shardjob.Scheduler, job journal.Job) error {
	h := handlers{job, host}
	if h.Behavior == journal.TimerQueue {
		return h.registerQueue(sched)
	}
	if h.Behavior == journal.FanOut {
		return h.registerFanOut(sched)
	}
	if h.StartOn != "" {
		started, err := depend.StartOn(sched, h.newJob(), h.StartOn)
		if err != nil {
			return err
		}
		return sched.Register(started)
	}
	if len(h.Steps) == 0 {
		return sched.Register(h.newJob())
	}
	flow := workflow.Workflow{Job: h.newJob()}
	flow.Handler, flow.Retry = nil, shardjob.Retry{}
	for _, step := range h.Steps {
		when := workflow.OnSuccess
		if step.OnFailure {
			when = workflow.OnFailure
		}
		flow.Steps = append(flow.Steps, workflow.Step{Job: (&handlers{step, host}).newJob(), After: step.After, When: when, If: workflow.Condition(step.If), ForEach: step.ForEach})
	}
	return workflow.Register(sched, flow)
}

func (h *handlers) newJob() shardjob.Job {
	job := shardjob.Job{
		Name: h.Name, Shards: h.Shards, Start: h.OnlyFire, End: h.OnlyFire, Jitter: h.Jitter,
		Misfire: h.Misfire, MisfireGrace: h.MisfireGrace, MisfireBacklog: h.MisfireBacklog, Placement: sharding.Placement{Strategy: h.Strategy},
		Timeout: h.Timeout, Retry: shardjob.Retry{Max: h.Retries, Delay: journal.RetryDelay},
		AtMostOnce: h.AtMostOnce, CrashLimit: h.CrashLimit, MaxConcurrent: h.MaxConcurrent,
		FixedDelay: h.FixedDelay, Broadcast: h.Broadcast, Overlap: h.Overlap, MaxOverlap: h.MaxOverlap,
		Pool: h.Pool, PauseAfterFailures: h.PauseAfterFailures,
		Priority: shardjob.Priority(len(h.Name)%5 - 2), // no level may starve on the workers that have few slots
		Handler:  h.Recorder.WrapHandler(h.handle),
	}
	if h.Continuous {
		job.Continuous, job.Priority, job.Retry.MaxDelay = true, 0, time.Second
		job.Handler = h.Recorder.WrapHandler(h.repeatBehavior)
	}
	if h.ForEach != "" {
		job.Handler = h.processElement
	}
	if h.Every > 0 {
		job.Cron = "@every " + h.Every.String()
	}
	switch h.Behavior {
	case journal.Mixed:
		job.WaitFor = h.waitRandomly
	case journal.Counting:
		job.Handler = shardjob.WithCountPolicy(shardjob.CountRefuse, job.Handler)
	}
	if h.Hooks {
		job.BeforeFire = func(ctx context.Context, fire shardjob.Fire) error { return h.runHook(ctx, journal.BeforeFire, fire) }
		job.AfterFire = func(ctx context.Context, fire shardjob.Fire, _ shardjob.Outcome) error {
			return h.runHook(ctx, journal.AfterFire, fire)
		}
	}
	return job
}

// NewBranchingSteps returns a workflow's steps: two branches, one of them a ForEach, and a join.
func NewBranchingSteps(work time.Duration, crashLimit int) []journal.Job {
	steps := []journal.Job{
		{Name: "choose", Behavior: journal.Choosing},
		{Name: "single", Shards: 2, After: []string{"choose"}, If: journal.Condition{Step: "choose", Output: journal.Branches[0]}},
		{Name: "list", Behavior: journal.Listing, After: []string{"choose"}, If: journal.Condition{Step: "choose", Output: journal.Branches[1]}},
		{Name: "each", Shards: 2, After: []string{"list"}, ForEach: "list", Retries: journal.TaskRetries},
		{Name: "collect", Behavior: journal.Collecting, After: []string{"each"}},
		{Name: "join", After: []string{"single", "collect"}},
	}
	for i := range steps {
		steps[i].Work, steps[i].CrashLimit = work, crashLimit
	}
	return steps
}
