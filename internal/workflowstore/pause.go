package workflowstore

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ReadStepPause returns the pause that holds a step's open request, as text that completes "it waits
// for …", or "" if there is none. active is the settings of job, and may be nil.
func (s Store) ReadStepPause(ctx context.Context, job string, active *record.Active, requestID string) (string, error) {
	switch {
	case active == nil || !active.Paused && len(active.Disabled) == 0:
		return "", nil
	case active.Paused && IsWorkflow(active):
		return fmt.Sprintf("workflow %q to be resumed", job), nil
	case active.Paused:
		return fmt.Sprintf("job %q to be resumed", job), nil
	}
	request, outcome, err := s.ReadRequest(ctx, job, requestID)
	if err == nil {
		request, outcome, err = s.ResolveContinuations(ctx, job, request, outcome)
	}
	if outcome != nil || errors.Is(err, registry.ErrNoRequest) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	parts, err := s.ReadParts(ctx, job, request)
	held := slices.DeleteFunc(slices.Clone(active.Disabled), func(item int) bool {
		return item >= request.Count || !request.Covers(item) || parts[item] != nil && parts[item].Done
	})
	if err != nil || len(held) == 0 {
		return "", err
	}
	noun := "items"
	if len(held) == 1 {
		noun = "item"
	}
	return fmt.Sprintf("%s %s of job %q to be resumed", noun, record.TruncateText(held.String(), 100), job), nil
}
