package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
)

// StopOptions select the runs to stop. The zero value selects all that are open or due.
type StopOptions struct {
	// Request stops a trigger or a backfill, whether it has started or not.
	Request string
	// FireTime stops one scheduled fire, or with Request, one running fire of that backfill.
	FireTime time.Time
	// Items limits the stop to some items. Nil: all. An empty, non-nil slice is an error.
	Items []int
}

// Stop cancels runs on every instance: their contexts end with shardjob.ErrStopped, and they are not retried. Later
// fires run as usual. Wait on the returned request to know that they have ended. Stopping a workflow run also stops
// its steps.
//
// With the zero options, each instance's own clock decides what is due.
func (c *Client) Stop(ctx context.Context, job string, options StopOptions) (Request, error) {
	if err := checkSelection(job, "Items", options.Items); err != nil {
		return Request{}, err
	}
	stored, servers, err := c.reader().ReadActiveJob(ctx, job)
	if err != nil {
		return Request{}, err
	}
	stop := record.Request{Kind: record.KindStop, Of: options.Request, Fire: record.At(options.FireTime), Items: newItemSet(options.Items)}
	if options.Request != "" {
		return c.stopRequest(ctx, stored, stop)
	}
	if err := c.setCutoffBounds(ctx, &stop, stored, servers); err != nil {
		return Request{}, err
	}
	switch {
	case stop.Fire > stop.MaxCutoff:
		return Request{}, status.WrapJobError(job, fmt.Errorf("the fire at %v is in the future; pause the job instead", stop.Fire))
	case stop.Fire != 0 && !stored.Active.Modes().HasSingleItemFires() && !isScheduledFire(stored.Active, stop.Fire):
		return Request{}, status.WrapJobError(job, fmt.Errorf("its schedule has no fire at %v; to stop a trigger or a backfill, name its request", stop.Fire))
	}
	runs, err := c.findStoppedRuns(ctx, stored, stop)
	if err != nil {
		return Request{}, err
	}
	if stop.Fire == 0 && len(stop.Items) == 0 {
		for _, request := range stored.Requests {
			if request.Epoch == record.PendingEpoch && request.NotBefore <= stop.Created {
				if _, err := c.stopRequest(ctx, stored, record.Request{Kind: record.KindStop, Of: request.ID}); err != nil && !errors.Is(err, ErrNoRequest) {
					return Request{}, err
				}
			}
		}
	}
	ctx = registry.WithSingleEntry(ctx)
	var first Request
	for i, count := range stored.Active.Counts { // during a count change, runs may wait under the next count too
		stop.Epoch = count.Epoch
		if i > 0 && len(stop.Items) > 0 {
			break
		}
		request, err := c.submitRequest(ctx, job, stop)
		if err != nil {
			return request, err
		}
		if i == 0 {
			first = request
		}
	}
	return first, c.stopSteps(ctx, job, runs)
}

// stopRequest stops the request stop.Of and those that continue it under later counts. It returns the
// stop of the first that was open.
func (c *Client) stopRequest(ctx context.Context, job *registry.Job, stop record.Request) (first Request, err error) {
	ctx = registry.WithSingleEntry(ctx)
	runs, err := c.findStoppedRuns(ctx, job, stop)
	if err != nil {
		return Request{}, err
	}
	notOpen := status.WrapJobError(job.Name, fmt.Errorf("request %q is not open: %w", stop.Of, ErrNoRequest))
	for startTime := time.Now(); ; {
		// A continuation is refused while a stop of its source is open, so a read after the stop finds any.
		target, outcome, err := c.registry().ReadRequest(ctx, job.Name, stop.Of)
		if errors.Is(err, ErrNoRequest) || err == nil && outcome == nil && first.ID != "" && len(stop.Items) > 0 {
			break
		} else if err != nil {
			return first, status.WrapJobError(job.Name, err)
		}
		if outcome == nil {
			request, isStopped, err := c.stopOpenRequest(ctx, job, target, stop)
			if errors.Is(err, registry.ErrCountChanged) && time.Since(startTime) < etcdkv.CallTimeout {
				backoff.Sleep(ctx, migrationPollInterval) // if ctx ends, the next read fails
				continue
			} else if err != nil {
				return request, err
			} else if !isStopped {
				continue
			} else if first.ID == "" {
				first = request
			}
		}
		stop.Of = target.ContinuationID()
	}
	if first.ID == "" {
		return Request{}, notOpen
	}
	return first, c.stopSteps(ctx, job.Name, runs)
}

// migrationPollInterval is how often a stop reads a request whose count was replaced. It fails after
// etcdkv.CallTimeout, since only a leader moves the request.
const migrationPollInterval = 20 * time.Millisecond

// stopOpenRequest reports false if target has changed since it was read, so that stop missed it.
func (c *Client) stopOpenRequest(ctx context.Context, job *registry.Job, target *record.Request, stop record.Request) (Request, bool, error) {
	if stop.Epoch = target.Epoch; target.Epoch == record.PendingEpoch {
		if stop.Fire != 0 || len(stop.Items) > 0 {
			return Request{}, false, status.WrapJobError(job.Name, fmt.Errorf("request %q waits for count %d and has no runs yet; stop it without a fire time or items", target.ID, target.Count))
		}
		if isClosed, err := c.registry().StopPendingRequest(ctx, job.Name, target, record.At(time.Now())); !isClosed {
			return Request{}, false, status.WrapJobError(job.Name, err)
		}
		stop.Epoch = job.Active.Counts[0].Epoch // the caller waits for the stop, which has nothing left to end
	}
	request, err := c.submitRequest(ctx, job.Name, stop)
	current, outcome, readErr := c.registry().ReadRequest(ctx, job.Name, target.ID)
	if readErr == nil && outcome == nil && current.Epoch != target.Epoch {
		return Request{}, false, nil
	}
	return request, true, err
}

// setCutoffBounds sets the stop's MinCutoff, MaxCutoff and Created from the instances' clocks and the
// job's open runs. The caller's clock is a bound only if no instance is live.
func (c *Client) setCutoffBounds(ctx context.Context, stop *record.Request, job *registry.Job, servers *registry.Servers) error {
	items, _, err := c.reader().ReadItems(ctx, job)
	if err != nil {
		return err
	}
	now := record.At(time.Now())
	earliest, latest := getClockBounds(servers)
	latest = cmp.Or(latest, now)
	stop.MinCutoff, stop.MaxCutoff = earliest, latest
	for _, it := range items {
		for _, run := range it.Open {
			due := run.Fire
			if run.Request != "" {
				due = cmp.Or(job.Request(run.Request), &record.Request{}).NotBefore
			}
			stop.MaxCutoff = max(stop.MaxCutoff, due)
			mayBeClaimedAhead := run.Request == "" && run.Started == 0 && run.Failures == 0 && !run.Recovered && due <= latest
			if it.Alive && !mayBeClaimedAhead {
				stop.MinCutoff = max(stop.MinCutoff, due)
			}
		}
	}
	stop.Created = stop.GetCutoff(now)
	return nil
}

// isScheduledFire reports whether fire is, or may have been, a fire of one of the job's schedules.
func isScheduledFire(active *record.Active, fire record.Time) bool {
	return fire <= active.TrimmedThrough || slices.ContainsFunc(active.Periods(), func(p record.Period) bool {
		schedule, _ := timeline.Compile(p.Schedule)
		return schedule != nil && record.At(schedule.Prev(fire.Time())) == fire
	})
}
