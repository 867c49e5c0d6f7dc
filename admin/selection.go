package admin

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
)

// maxSingleJobReads is the number of names above which one range read of all jobs is cheaper.
const maxSingleJobReads = 64

func isPattern(text string) bool { return strings.ContainsAny(text, "*?[") }

// checkPattern accepts a job's name, and a pattern of [path.Match] that has only the characters of names.
func checkPattern(pattern string) error {
	if !isPattern(pattern) {
		if record.CheckName(pattern) != nil {
			return status.WrapJobError(pattern, ErrNoJob)
		}
		return nil
	}
	_, err := path.Match(pattern, "")
	isForeign := func(c rune) bool { return !record.IsNameRune(c) && !strings.ContainsRune("*?[]^", c) }
	if err != nil || len(pattern) > record.MaxName || strings.ContainsFunc(pattern, isForeign) {
		return fmt.Errorf("%w: pattern %q; use up to %d characters of a name, *, ? and [a-z]", ErrInvalidArgument, record.TruncateText(pattern, 50), record.MaxName)
	}
	return nil
}

// checkEditable returns an error that wraps ErrNoJob if job cannot be paused or resumed.
func checkEditable(job *registry.Job) error {
	switch {
	case job.Rev == 0:
		return status.WrapJobError(job.Name, ErrNoJob)
	case job.Deleted():
		return status.WrapJobError(job.Name, fmt.Errorf("%w: it is being deleted", ErrNoJob))
	case job.Rename != nil && !job.Rename.IsMoving():
		return &registry.RenameError{Rename: job.Rename}
	}
	return nil
}

// selectJobs returns the jobs that patterns name or match, sorted by name, and the instances. It fails if any pattern
// selects no job.
func (c *Client) selectJobs(ctx context.Context, patterns []string) ([]*registry.Job, *registry.Servers, error) {
	if len(patterns) == 0 {
		return nil, nil, fmt.Errorf("%w: the list of job names and patterns is empty", ErrInvalidArgument)
	}
	for _, pattern := range patterns {
		if err := checkPattern(pattern); err != nil {
			return nil, nil, err
		}
	}
	filter := patterns
	if len(patterns) > maxSingleJobReads || slices.ContainsFunc(patterns, isPattern) {
		filter = nil
	}
	cache, err := c.registry().Snapshot(ctx, filter...)
	if err != nil {
		return nil, nil, err
	}
	jobs := slices.DeleteFunc(cache.Jobs(), func(job *registry.Job) bool { return checkEditable(job) != nil })
	isSelected := map[string]bool{}
	var errs []error
	for _, pattern := range patterns {
		if !isPattern(pattern) {
			job, _ := cache.Job(pattern)
			errs, isSelected[pattern] = append(errs, checkEditable(job)), true
			continue
		}
		hasMatch := false
		for _, job := range jobs {
			if record.MatchesJob(pattern, job.Name, "") {
				isSelected[job.Name], hasMatch = true, true
			}
		}
		if !hasMatch {
			errs = append(errs, fmt.Errorf("pattern %q: %w", pattern, ErrNoJob))
		}
	}
	return slices.DeleteFunc(jobs, func(job *registry.Job) bool { return !isSelected[job.Name] }), cache.Servers(), errors.Join(errs...)
}

// omitCoveredSteps removes from jobs each step whose workflow is among them too, unless names has the step.
func omitCoveredSteps(jobs []*registry.Job, names []string) []*registry.Job {
	isSelected, isNamed := map[string]bool{}, map[string]bool{}
	for _, job := range jobs {
		isSelected[job.Name] = true
	}
	for _, name := range names {
		isNamed[name] = true
	}
	return slices.DeleteFunc(jobs, func(job *registry.Job) bool {
		return job.Active != nil && isSelected[job.Active.Owner()] && !isNamed[job.Name]
	})
}
