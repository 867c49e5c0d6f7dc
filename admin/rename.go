package admin

import (
	"context"
	"fmt"

	"github.com/shardjob/shardjob/registry"
)

// JobRenamed is the state of a name whose job has moved to another. It stays until it is deleted.
const JobRenamed JobState = "renamed"

// applyRenameState sets the State and the Why of a job that a rename holds, or has moved away. Other jobs are unchanged.
func applyRenameState(job *Job, stored *registry.Job, servers *registry.Servers) {
	rename, wait := stored.Rename, stored.GetRenameWait()
	if rename != nil {
		job.Unreadable = job.Unreadable[1:] // the first is the registry.RenameError
	}
	switch {
	case stored.Deleted() || rename == nil && wait == nil:
	case rename.IsMoving() && len(servers.Instances) == 0:
		job.State, job.Why = JobOrphaned, fmt.Sprintf("The rename of %s to %s is unfinished, and continues when an instance starts.", rename.From, rename.To)
	case rename.IsMoving():
		job.State, job.Why = JobChanging, fmt.Sprintf("The state of %s is moving to its new name %s, and neither runs until it has.", rename.From, rename.To)
	case wait != nil && stored.Active != nil && job.Instances > 0:
		job.Conflict = ensurePeriod(fmt.Sprintf("It does not run on %s, because %s", wait.Instance, wait.Reason))
	case wait != nil && wait.IsConflict:
		job.State, job.Why = JobOrphaned, ensurePeriod("It is not running, because "+wait.Reason)
	case wait != nil:
		job.State, job.Why = JobChanging, ensurePeriod(fmt.Sprintf("It waits for the state of its former name %s, because %s", wait.From, wait.Reason))
	default:
		if job.State, job.Why = JobRenamed, ensurePeriod("Nothing runs under this name, because "+registry.DescribeFormerName(rename)); job.Instances > 0 {
			job.State = JobOrphaned // an instance of an older release was rolled back
		}
	}
}

// checkNotMoving returns an error while the keys of job move between two names. Deleting either would leave half a job.
func (c *Client) checkNotMoving(ctx context.Context, job *registry.Job) error {
	if !job.Rename.IsMoving() {
		return nil
	}
	names, _, err := c.reader().ReadJobs(ctx, []string{job.Rename.From, job.Rename.To})
	if err != nil || !names[job.Rename.From].IsMovingWith(names[job.Rename.To]) {
		return err
	}
	return fmt.Errorf("%w; delete it once an instance has finished that", &registry.RenameError{Rename: job.Rename})
}

// isRenamedStep reports whether job is the former name of a step of the workflow that was called workflow.
func isRenamedStep(job *registry.Job, workflow string) bool {
	return job.Rename != nil && !job.Rename.IsMoving() && job.Rename.Owner == workflow
}
