package workload

import (
	"context"
	"errors"
	"time"

	"github.com/shardjob/shardjob/admin"
)

// Key is one line of keyspace.jsonl. Records refer to revisions, so a fixture must keep them.
type Key struct {
	Key            string `json:"key"`
	CreateRevision int64  `json:"create_revision"`
	ModRevision    int64  `json:"mod_revision"`
	Value          string `json:"value"`
}

// State is what package admin reads from the fixture, without the values that depend on the clock.
type State struct {
	Jobs        map[string]JobState `json:"jobs"`
	WorkflowRun admin.WorkflowRun   `json:"workflow_run"`
}

// JobState is one job of a [State].
type JobState struct {
	Job  admin.Job   `json:"job"`
	Runs []admin.Run `json:"runs"` // only those that have ended
}

// ReadState reads every job, its results and the last run of workflow "etl".
func ReadState(ctx context.Context, client *admin.Client) (State, error) {
	state := State{Jobs: map[string]JobState{}}
	jobs, err := client.Jobs(ctx)
	errs := []error{err}
	for _, job := range jobs {
		job.Why, job.Schedule, job.Next = "", "", time.Time{}
		runs, err := client.Runs(ctx, job.Name, admin.Query{Limit: 10_000, States: []admin.State{admin.Succeeded, admin.Failed, admin.Skipped}})
		state.Jobs[job.Name], errs = JobState{Job: job, Runs: runs}, append(errs, err)
	}
	state.WorkflowRun, err = client.WorkflowRun(ctx, "etl", admin.WorkflowQuery{})
	return state, errors.Join(append(errs, err)...)
}
