package console

import (
	"context"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

const fanOutsPerJobPage = 5

// fanOut is a fan-out as a page shows it.
type fanOut struct {
	admin.FanOut
	Job string `json:"job"`
	// Step is set on a workflow's page.
	Step string `json:"step,omitzero"`
}

// barSegment is the tasks in one state, in percent of a progress bar's width.
type barSegment struct {
	State    admin.State
	X, Width string
}

// Segments returns the parts of the progress bar. The pending tasks are its remainder.
func (f fanOut) Segments() (segments []barSegment) {
	offset := 0.0
	add := func(state admin.State, count int) {
		if share := float64(count) / float64(max(f.Total, 1)); count > 0 {
			segments, offset = append(segments, barSegment{state, formatPercent(offset), formatPercent(share)}), offset+share
		}
	}
	add(admin.Succeeded, f.Succeeded)
	add(admin.Skipped, f.Skipped)
	add(admin.Failed, f.Failed)
	add(admin.Running, f.Claimed)
	return segments
}

// EstimateRemaining extrapolates the rate so far to the unfinished tasks. It is zero unless tasks are being processed.
func (f fanOut) EstimateRemaining() time.Duration {
	finishedCount := f.Succeeded + f.Skipped + f.Failed
	if finishedCount == 0 || f.Claimed == 0 {
		return 0
	}
	return time.Duration(float64(f.Updated.Sub(f.Started)) * float64(f.Total-finishedCount) / float64(finishedCount)).Round(time.Second)
}

// Fire returns the identifying fields of the fan-out's fire.
func (f fanOut) Fire() admin.Fire {
	return admin.Fire{Job: f.Job, FireTime: f.FireTime, Request: f.Request}
}

// getFanOuts returns the cached result of read. A fan-out changes only while its job has an open run, so version, which
// identifies the state of those runs, is part of the key. An error is recorded in p.FanOutError.
func (p *page) getFanOuts(key, version string, isOpen bool, read func(context.Context) ([]fanOut, error)) []fanOut {
	ttl := time.Minute
	if isOpen {
		ttl, version = time.Second, ""
	}
	fanOuts, err := p.view.fanOuts.get(p.request.Context(), p.view, key+" "+version, ttl, read)
	if err != nil {
		p.FanOutError = err.Error()
	}
	return fanOuts
}

// getJobFanOuts reads nothing for a job that cannot have a fan-out.
func (p *page) getJobFanOuts(j *job, key string, read func(context.Context) ([]admin.FanOut, error)) []fanOut {
	if j.IsWorkflow() || j.Settings.Continuous || len(j.Recent()) == 0 {
		return nil
	}
	var lastEnd time.Time
	for _, fire := range j.Recent() {
		if fire.Ended.After(lastEnd) {
			lastEnd = fire.Ended
		}
	}
	return p.getFanOuts(j.Name+" "+key, record.At(lastEnd).String(), len(j.cached.OpenRuns) > 0, func(ctx context.Context) (list []fanOut, err error) {
		found, err := read(ctx)
		for _, f := range found {
			list = append(list, fanOut{FanOut: f, Job: j.Name})
		}
		return list, err
	})
}

func (p *page) getRecentFanOuts(j *job) []fanOut {
	return p.getJobFanOuts(j, "recent", func(ctx context.Context) ([]admin.FanOut, error) {
		return p.view.client.FanOuts(ctx, j.Name, admin.FanOutQuery{Limit: fanOutsPerJobPage})
	})
}

func (p *page) getFireFanOuts(j *job, fireTime time.Time, request string) []fanOut {
	return p.getJobFanOuts(j, fmt.Sprint(record.At(fireTime), " ", request), func(ctx context.Context) ([]admin.FanOut, error) {
		found, err := p.view.client.FireFanOut(ctx, j.Name, fireTime, request)
		if found == nil {
			return nil, err
		}
		return []admin.FanOut{*found}, err
	})
}

// getStepFanOuts reads nothing unless a step with ForEach has started.
func (p *page) getStepFanOuts(run admin.WorkflowRun) []fanOut {
	var requests []string
	for _, step := range run.Steps {
		if step.ForEach != "" && step.Request != "" {
			requests = append(requests, step.Request)
		}
	}
	if requests == nil {
		return nil
	}
	return p.getFanOuts(fmt.Sprint(run.ID, requests), string(run.State), !run.State.Final(), func(ctx context.Context) (list []fanOut, err error) {
		found, err := p.view.client.StepFanOuts(ctx, run)
		for _, step := range run.Steps {
			if f := found[step.Name]; f != nil {
				list = append(list, fanOut{*f, step.Job, step.Name})
			}
		}
		return list, err
	})
}
