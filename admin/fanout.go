package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

const defaultFanOutLimit = 20

// FanOut is the progress of one fire of a job whose handler is from package fanout.
type FanOut struct {
	FireTime time.Time `json:"fire_time"`
	// Request is the fire's first request, or empty for a scheduled fire. Reruns do not change it.
	Request string `json:"request,omitzero"`
	// Phase is "planning", "processing", "reducing", "succeeded", "failed" or "skipped".
	Phase string `json:"phase"`
	// Total is the number of tasks in the plan, and the sum of the other five counts. Claimed tasks are running or about
	// to. Pending tasks wait for an item or for a retry.
	Total     int `json:"total"`
	Succeeded int `json:"succeeded"`
	Skipped   int `json:"skipped"`
	Failed    int `json:"failed"`
	Claimed   int `json:"claimed"`
	Pending   int `json:"pending"`
	// Instances have claims. An unfinished fan-out has none while it is stopped or paused, or waits for a retry.
	Instances []string `json:"instances,omitempty"`
	// Message is the error of a failed fan-out, or the reason for a skip.
	Message string    `json:"message,omitzero"`
	Started time.Time `json:"started"`
	Updated time.Time `json:"updated"`
	// Expired is set if the plan and the results of a fan-out that has not succeeded were deleted, so that a rerun
	// cannot continue it.
	Expired bool `json:"expired,omitzero"`
	// Failures has up to 10 of the first failed tasks, by index.
	Failures []TaskFailure `json:"failures,omitempty"`
}

// TaskFailure is a task that has failed and has no retry left.
type TaskFailure struct {
	Index    int    `json:"index"`
	Attempts int    `json:"attempts"`
	Message  string `json:"message"`
}

// String returns a summary such as "412 of 1000 tasks succeeded, 2 failed".
func (f FanOut) String() string {
	if f.Total == 0 && f.Phase != string(fanoutstore.Reducing) && f.Phase != string(fanoutstore.Succeeded) {
		return "no tasks are planned"
	}
	text := fmt.Sprintf("%d of %d tasks succeeded", f.Succeeded, f.Total)
	if f.Skipped > 0 {
		text += fmt.Sprintf(", %d skipped", f.Skipped)
	}
	if f.Failed > 0 {
		text += fmt.Sprintf(", %d failed", f.Failed)
	}
	return text
}

func newFanOut(state fanoutstore.Progress) FanOut {
	fanOut := FanOut{
		FireTime: state.Fire.Time(), Request: state.Request, Phase: string(state.Phase), Started: state.Started.Time(), Updated: state.Updated.Time(),
		Total: state.Total, Succeeded: state.SucceededCount, Skipped: state.SkippedCount, Failed: state.FailedCount,
		Pending: state.Total - state.Next + state.QueuedCount, Expired: state.IsExpired,
	}
	for _, claim := range state.Claims {
		fanOut.Claimed += fanoutstore.CountTasks(claim.Spans)
		fanOut.Instances = append(fanOut.Instances, claim.Instance)
	}
	slices.Sort(fanOut.Instances)
	if state.Error != nil {
		fanOut.Message = state.Error.Message
	}
	for _, span := range state.FirstFailures {
		for i := range min(span.Count, fanoutstore.MaxListedFailures-len(fanOut.Failures)) {
			fanOut.Failures = append(fanOut.Failures, TaskFailure{Index: span.First + i, Attempts: span.FailureCount, Message: span.Message})
		}
	}
	slices.SortFunc(fanOut.Failures, func(a, b TaskFailure) int { return cmp.Compare(a.Index, b.Index) })
	return fanOut
}

// FanOutQuery selects fan-outs. Its zero value selects the newest.
type FanOutQuery struct {
	// FireTime and Request, where set, are those of the fire, as in [Fire].
	FireTime time.Time
	Request  string
	// Limit is the maximum number of results. Zero: 20.
	Limit int
}

// FanOuts returns the progress of job's fan-outs, the newest fire first. It returns none for a job without any. If a
// record cannot be decoded, it returns the others with [ErrUnreadable].
func (c *Client) FanOuts(ctx context.Context, job string, query FanOutQuery) ([]FanOut, error) {
	if query.Limit < 0 {
		return nil, status.WrapJobError(job, fmt.Errorf("FanOutQuery.Limit is %d, and must not be negative", query.Limit))
	}
	store := fanoutstore.Store{Registry: c.registry(), Job: job}
	stored, err := store.ReadProgress(ctx, record.At(query.FireTime), query.Request, cmp.Or(query.Limit, defaultFanOutLimit))
	var fanOuts []FanOut
	for _, progress := range stored {
		fanOuts = append(fanOuts, newFanOut(progress))
	}
	switch {
	case etcdkv.IsDecodeError(err):
		return fanOuts, status.WrapJobError(job, fmt.Errorf("%w: %w", ErrUnreadable, err))
	case err == nil && len(fanOuts) == 0:
		_, _, err = c.reader().ReadJob(ctx, job)
	}
	return fanOuts, err
}
