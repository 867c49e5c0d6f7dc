package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ErrInvalidArgument means that a pattern or a duration is malformed or past its limit.
var ErrInvalidArgument = errors.New("invalid argument")

// PauseOptions configures PauseJobs and PauseAll.
type PauseOptions struct {
	// For ends the pause after this long, from a second to 366 days. It never shortens a job's pause, and a later
	// pause can extend it. Zero: the pause lasts until it is resumed.
	For time.Duration
}

// PauseResult is the state of one job after a pause or a resume.
type PauseResult struct {
	Job string `json:"job"`
	// Changed is false if the call did not have to edit the job.
	Changed bool `json:"changed"`
	Paused  bool `json:"paused"`
	// Until is when the pause ends by itself, or zero.
	Until time.Time `json:"until,omitzero"`
	// Why is a clause on what keeps the job paused.
	Why string `json:"why,omitzero"`
}

// PauseJobs pauses, as Pause does, the jobs that patterns name or match in the syntax of [path.Match]. A pattern omits
// the steps of a workflow that is selected too: the workflow's pause holds its runs, and a paused step would also block
// its triggers.
//
// If a name or a pattern selects no job, it returns [ErrNoJob] and changes nothing. It writes in batches, so after
// another error some jobs may be paused; repeat the call.
func (c *Client) PauseJobs(ctx context.Context, patterns []string, options PauseOptions) ([]PauseResult, error) {
	return c.pauseJobs(ctx, patterns, options, false)
}

// PauseAll is PauseJobs for every job, with a pause that ResumeAll undoes.
func (c *Client) PauseAll(ctx context.Context, options PauseOptions) ([]PauseResult, error) {
	return c.pauseJobs(ctx, []string{"*"}, options, true)
}

func (c *Client) pauseJobs(ctx context.Context, patterns []string, options PauseOptions, isAll bool) ([]PauseResult, error) {
	if options.For != 0 {
		if err := checkIncidentDuration(options.For); err != nil {
			return nil, err
		}
	}
	jobs, servers, err := c.selectJobs(ctx, patterns)
	if err != nil {
		return nil, err
	}
	var until record.Time
	if options.For != 0 {
		until = getClusterTime(servers).Add(options.For)
	}
	return c.editPauses(ctx, omitCoveredSteps(jobs, patterns), "pause", isAll, func(old registry.Pause) registry.Pause {
		return addPause(old, until, isAll)
	})
}

func checkIncidentDuration(duration time.Duration) error {
	if duration < time.Second || duration > record.MaxIncidentDuration {
		return fmt.Errorf("%w: the duration %v is not from 1 second to %d days", ErrInvalidArgument, duration, record.MaxIncidentDuration/(24*time.Hour))
	}
	return nil
}

// addPause returns old with a pause that ends at until or, if that is zero, when it is resumed.
func addPause(old registry.Pause, until record.Time, isAll bool) registry.Pause {
	if old.IsPaused && old.Scope == nil {
		return old
	}
	if until == 0 && !isAll {
		return registry.Pause{IsPaused: true}
	}
	var scope record.PauseScope
	if old.Scope != nil {
		scope = *old.Scope
	}
	switch {
	case !isAll:
		scope.Until = max(scope.Until, until)
	case until == 0 || scope.All && scope.AllUntil == 0:
		scope.All, scope.AllUntil = true, 0
	default:
		scope.All, scope.AllUntil = true, max(scope.AllUntil, until)
	}
	if old.Scope != nil && scope == *old.Scope {
		return old
	}
	return registry.Pause{IsPaused: true, Scope: &scope}
}

// ResumeJobs ends every pause of the jobs that patterns name or match, whoever made it. Its errors are as in PauseJobs.
func (c *Client) ResumeJobs(ctx context.Context, patterns []string) ([]PauseResult, error) {
	jobs, _, err := c.selectJobs(ctx, patterns)
	if err != nil {
		return nil, err
	}
	return c.editPauses(ctx, jobs, "resume", false, func(registry.Pause) registry.Pause { return registry.Pause{} })
}

// ResumeAll undoes PauseAll, and leaves every other pause in place, whether it was made before or after. It returns
// the jobs that it resumed and those that stay paused.
func (c *Client) ResumeAll(ctx context.Context) ([]PauseResult, error) {
	jobs, servers, err := c.selectJobs(ctx, []string{"*"})
	if err != nil {
		return nil, err
	}
	now := getClusterTime(servers)
	results, err := c.editPauses(ctx, jobs, "resume", true, func(old registry.Pause) registry.Pause {
		if old.Scope == nil || !old.Scope.All {
			return old
		}
		if old.Scope.Until <= now {
			return registry.Pause{}
		}
		return registry.Pause{IsPaused: true, Scope: &record.PauseScope{Format: old.Scope.Format, Until: old.Scope.Until}}
	})
	return slices.DeleteFunc(results, func(result PauseResult) bool { return !result.Changed && !result.Paused }), err
}

// editPauses replaces the pause of each of jobs, which are sorted, with the result of change, by compare-and-swap.
// change must be idempotent, and return its argument to leave a job as it is.
func (c *Client) editPauses(ctx context.Context, jobs []*registry.Job, action string, isAll bool, change func(registry.Pause) registry.Pause) ([]PauseResult, error) {
	reg, isChanged := c.registry(), map[string]bool{}
	for {
		pauses, err := reg.ReadPauses(ctx, jobs...)
		if err != nil {
			return nil, err
		}
		var commands []registry.Command
		names, results := make([]string, len(jobs)), make([]PauseResult, len(jobs))
		for i, job := range jobs {
			old := pauses[job.Name]
			next := change(old)
			if next != old {
				isChanged[job.Name] = true
				entry := record.AuditEntry{Action: action, Job: job.Name, Target: record.KeyPaused, Detail: describePauseEdit(next, isAll)}
				commands = append(commands, registry.Command{Write: reg.NewPauseWrite(job, old, next), Entry: entry})
			}
			names[i] = job.Name
			results[i] = PauseResult{Job: job.Name, Changed: isChanged[job.Name], Paused: next.IsPaused, Until: next.Scope.End().Time(), Why: describePause(next)}
		}
		applied, _, err := reg.Commit(ctx, commands...)
		isRefused := applied == 0 && (etcdkv.IsAccessDenied(err) || errors.Is(err, etcdkv.ErrNoSpace))
		if err != nil && len(commands) > 1 && !isRefused {
			return nil, fmt.Errorf("at least %d of %d jobs were changed; repeat the %s for the rest: %w", applied, len(commands), action, err)
		} else if err != nil {
			return nil, err
		} else if applied == len(commands) {
			return results, nil
		}
		current, _, err := c.reader().ReadJobs(ctx, names)
		if err != nil {
			return nil, err
		}
		for i, name := range names {
			if jobs[i] = current[name]; checkEditable(jobs[i]) != nil {
				return nil, fmt.Errorf("job %q was deleted or renamed during the %s, and other jobs may have been changed; repeat it", name, action)
			}
		}
	}
}

// describePauseEdit returns the detail of the audit entry of an edit that results in next.
func describePauseEdit(next registry.Pause, isAll bool) string {
	end := next.Scope.End()
	switch {
	case isAll && end != 0:
		return "--all; paused until " + formatTime(end.Time())
	case isAll:
		return "--all"
	case end != 0:
		return "until " + formatTime(end.Time())
	}
	return ""
}

func describePause(pause registry.Pause) string {
	switch {
	case !pause.IsPaused:
		return ""
	case pause.Reason != nil:
		return pause.Reason.String()
	case pause.Scope == nil:
		return "it has its own pause, with no end time"
	case pause.Scope.Until != 0 && pause.Scope.Until == pause.Scope.End():
		return "it has its own timed pause"
	}
	return "all jobs were paused"
}
