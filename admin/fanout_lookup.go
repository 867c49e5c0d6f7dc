package admin

import (
	"context"
	"errors"
	"slices"
	"time"
)

// FireFanOut returns the fan-out of one fire, or nil if it has none. request is empty for a scheduled fire, and can be
// the id of a rerun, as [StepRun.Request] of a resumed step is.
func (c *Client) FireFanOut(ctx context.Context, job string, fireTime time.Time, request string) (*FanOut, error) {
	const maxFanOutsPerFireTime = 100
	fanOuts, err := c.FanOuts(ctx, job, FanOutQuery{FireTime: fireTime, Limit: maxFanOutsPerFireTime})
	if isFatalReadError(err) {
		return nil, err
	}
	hasRequest := func(f FanOut) bool { return f.Request == request }
	if len(fanOuts) > 0 && request != "" && !slices.ContainsFunc(fanOuts, hasRequest) {
		fires, err := c.Fires(ctx, job, Query{FireTime: fireTime, Request: request, Limit: 1})
		if len(fires) == 0 {
			return nil, err
		}
		request = fires[0].Request
	}
	if i := slices.IndexFunc(fanOuts, hasRequest); i >= 0 {
		return &fanOuts[i], err
	}
	return nil, err
}

// StepFanOuts returns the progress of each step of run that has ForEach and has started, by its name. With
// [ErrUnreadable] it returns those that it could read.
func (c *Client) StepFanOuts(ctx context.Context, run WorkflowRun) (fanOuts map[string]*FanOut, unreadable error) {
	fanOuts = map[string]*FanOut{}
	for _, step := range run.Steps {
		if step.ForEach == "" || step.Request == "" {
			continue
		}
		fanOut, err := c.FireFanOut(ctx, step.Job, run.FireTime, step.Request)
		switch {
		case errors.Is(err, ErrNoJob): // the step has left the workflow
		case isFatalReadError(err):
			return nil, err
		case err != nil:
			unreadable = err
		}
		if fanOut != nil {
			fanOuts[step.Name] = fanOut
		}
	}
	return fanOuts, unreadable
}
