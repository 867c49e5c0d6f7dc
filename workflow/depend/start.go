package depend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/record"
)

// StartOn returns the job so that each success of upstream starts it, with that fire's time; register that with sched.
// upstream is a job, a workflow or a step as "<workflow>.<step>", in any service. It also takes the Job of a workflow,
// and combines with [Apply].
//
// A success starts the job once, through crashes, and so does each later rerun or backfill that leaves the fire
// succeeded. The job has no schedule of its own, and without a TimeZone it has upstream's. While it is paused or no
// instance has it, its starts wait.
func StartOn(sched *shardjob.Scheduler, job shardjob.Job, upstream string) (shardjob.Job, error) {
	job, err := AnnotateStartOn(job, upstream)
	if err != nil {
		return job, err
	}
	d, err := newDependent(sched, job, Rule{Condition: On(upstream)})
	if err != nil {
		return job, err
	}
	d.isStartOn = true
	originalWaitFor := job.WaitFor
	job.WaitFor = func(ctx context.Context, s *shardjob.Shard) error {
		if err := d.checkStart(s); err != nil {
			return shardjob.NoRetry(err)
		}
		s.TimeZone = cmp.Or(s.TimeZone, dependency.FindZone(upstream, d.lookupActive)) // the handler shares s
		if originalWaitFor != nil {
			if err := originalWaitFor(ctx, s); err != nil {
				return err
			}
		}
		if record.IsChildRequest(s.Request) { // a workflow that another one calls has its caller's fire time
			return nil
		}
		return d.waitForRule(ctx, s)
	}
	return job, nil
}

// AnnotateStartOn is the part of [StartOn] that needs no scheduler. Nothing starts the job that it returns, which is
// valid only for [CheckCycles] and [shardjob.Job.Validate].
func AnnotateStartOn(job shardjob.Job, upstream string) (shardjob.Job, error) {
	settings := record.Settings{Annotations: job.Annotations}
	err := Rule{Condition: On(upstream)}.Validate()
	switch {
	case upstream == "":
		err = errors.New("the name of the upstream job is empty")
	case settings.StartOn() != "":
		err = fmt.Errorf("the job already starts on %q; to wait for more jobs, add a rule", settings.StartOn())
	case upstream == job.Name:
		err = fmt.Errorf("%w: %s -> %s", ErrCycle, job.Name, job.Name)
	}
	if err != nil {
		return job, fmt.Errorf("job %q: StartOn: %w", record.TruncateText(job.Name, record.MaxName), err)
	}
	settings.Annotate(record.AnnotationStartOn, upstream)
	settings.RequireCapability(record.CapabilityStartOn)
	job.Annotations = settings.Annotations
	annotateUpstream(&job, upstream)
	return job, nil
}

// checkStart returns an error for a run that reports a gap, or whose success would start it again.
func (d *dependent) checkStart(s *shardjob.Shard) error {
	if message, isGap := strings.CutPrefix(s.Parameter, gapParameterPrefix); isGap {
		return errors.New(message)
	}
	return d.getRules().findStartCycle(s.Job)
}

// checkUpstreamFire is checkCondition for the upstream job of StartOn. The run waits while a request repeats that
// job's fire, and is skipped if the fire has then failed: its next success starts the job again.
func (w *fireWait) checkUpstreamFire(ctx context.Context) (missing string, loaded bool, err error) {
	upstream := w.Condition.Job
	view := w.upstream[upstream]
	missing, loaded = w.evaluate(func(c Condition, first, last record.Time) queryResult {
		if result := view.queryWindow(first, last, false); !result.loaded {
			return result
		}
		var snapshot pendingSnapshot
		if snapshot, err = w.readCurrentPending(ctx, upstream); err == nil {
			err = w.yieldToBackfill(ctx, snapshot.backfills)
		}
		result := view.queryWindow(first, last, false)
		if result.loaded && err == nil {
			result.note = w.findBlockingRequest(c, first, last, snapshot)
			result.met = result.note == ""
		}
		return result
	})
	if missing != "" || err != nil {
		return missing, loaded, err
	}
	// A backfill has the fire times of the upstream schedule, whether they have succeeded or not.
	job, _ := w.host.Env().Cache.Job(w.job)
	request := job.Request(w.request)
	if view.hasFailed(w.fire, request != nil && (request.Kind == record.KindBackfill || request.UpstreamRev != 0)) {
		err = shardjob.Skip(fmt.Sprintf("the fire of %s at %s has not succeeded; its success will start this job", upstream, formatTime(w.localFireTime)))
	}
	return "", true, err
}
