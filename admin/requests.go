package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/tracecontext"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Request is a trigger, a rerun, a backfill or a stop.
type Request struct {
	Job  string `json:"job"`
	ID   string `json:"id"`
	Kind string `json:"kind"` // "trigger", "rerun", "backfill" or "stop"
	// Existed is set if ID was already in use, so that the call created no request.
	Existed bool      `json:"existed,omitzero"`
	Created time.Time `json:"created"`
	// FireTime is what handlers see. A backfill has the fires from FireTime to Through.
	FireTime  time.Time `json:"fire_time,omitzero"`
	Through   time.Time `json:"through,omitzero"`
	NotBefore time.Time `json:"not_before,omitzero"`
	Count     int       `json:"count"`
	Items     []int     `json:"items,omitempty"` // empty: all
	Parameter string    `json:"parameter,omitzero"`
}

func newRequest(job string, r *record.Request) Request {
	return Request{
		Job: job, ID: r.ID, Kind: string(r.Kind), Created: r.Created.Time(), FireTime: r.Fire.Time(), Through: r.Through.Time(),
		NotBefore: r.NotBefore.Time(), Count: r.Count, Items: slices.Clone(r.Items), Parameter: r.Parameter,
	}
}

// Outcome is the progress or the final result of a request.
type Outcome struct {
	Request
	// State is the worst of its runs' states once it has ended. Before, it is Pending or Running.
	State State     `json:"state"`
	Ended time.Time `json:"ended,omitzero"`
	// Runs is the total number of its runs, and Tally counts the ended ones by state.
	Runs    int64           `json:"runs"`
	Tally   map[State]int64 `json:"tally"`
	Message string          `json:"message,omitzero"`
	// Outputs has what each item's handler passed to SetOutput.
	Outputs map[int][]byte `json:"outputs,omitempty"`
}

func newOutcome(job string, o *record.Outcome) Outcome {
	out := Outcome{Request: newRequest(job, &o.Request), State: o.State, Ended: o.Ended.Time(), Tally: o.StateCounts, Message: o.Message, Outputs: newOutputs(o.Outputs)}
	if o.Request.Kind != record.KindStop {
		out.Runs = int64(o.Request.Total())
	}
	if schedule, _ := timeline.Compile(o.Request.Schedule); schedule != nil {
		out.Runs *= 1 + schedule.Count(out.FireTime, out.Through)
	}
	return out
}

func newOutputs(stored map[int]record.Bytes) map[int][]byte {
	if len(stored) == 0 {
		return nil
	}
	outputs := make(map[int][]byte, len(stored))
	for item, output := range stored {
		outputs[item] = output
	}
	return outputs
}

// TriggerOptions customize a trigger. The zero value runs all items once, now.
type TriggerOptions struct {
	// ID is an idempotency key that matches [A-Za-z0-9._-]+. While the job has a request or an outcome with this ID,
	// Trigger returns that request and creates none. Empty: a random ID.
	ID string
	// Parameter replaces the job's for this fire.
	Parameter string
	// Items limits the fire to some items. Nil: all. An empty, non-nil slice is an error.
	Items []int
	// At runs the fire once at that time. Zero: now.
	At time.Time
	// FireTime is the time that handlers see. Zero: At, or now.
	FireTime time.Time
	// Priority, from -2 to 2, ranks the fire ahead of the job's own priority. Zero: the job's.
	Priority int
	// Beside lets the fire overlap another run of the same item, which is otherwise never allowed.
	Beside bool
}

// Trigger requests one fire outside the schedule, and returns once the request is stored. It runs even if the job is
// paused or no instance is up yet, and sees every edit made before the call. After an error, retry with the same ID.
func (c *Client) Trigger(ctx context.Context, job string, options TriggerOptions) (Request, error) {
	return c.submitTrigger(ctx, job, options, false)
}

func (c *Client) submitTrigger(ctx context.Context, job string, options TriggerOptions, isPartial bool) (Request, error) {
	if err := checkSelection(job, "Items", options.Items); err != nil {
		return Request{}, err
	}
	request := record.Request{
		ID: options.ID, Kind: record.KindTrigger, Parameter: options.Parameter, Items: newItemSet(options.Items), Priority: options.Priority,
		NotBefore: record.At(options.At), Fire: cmp.Or(record.At(options.FireTime), record.At(options.At), record.At(time.Now())),
		Partial: isPartial,
	}
	if options.Beside {
		request.Parallel = 2
	}
	return c.submitRequest(ctx, job, request)
}

// BackfillOptions name a range of scheduled times.
type BackfillOptions struct {
	// From and Through are both included. Through must not be in the future.
	From, Through time.Time
	// Parallel is how many fires an item runs at once, up to 64. Zero or 1: sequentially, while the item is idle.
	// More: concurrently with each other and with scheduled fires.
	Parallel int
	// ID, Parameter, Items and Priority are as in TriggerOptions.
	ID, Parameter string
	Items         []int
	Priority      int
}

// Backfill requests each fire that the job's schedule has in a range. It is one request, however long the range:
// Progress tracks it and Stop cancels it. Scheduled fires alternate with its fires.
//
// A job that starts on another one has that job's schedule.
func (c *Client) Backfill(ctx context.Context, job string, options BackfillOptions) (Request, error) {
	request, _, err := c.buildBackfill(ctx, job, options)
	if err != nil {
		return Request{}, err
	}
	return c.submitRequest(ctx, job, request)
}

// buildBackfill returns the request for options, and the cluster's time.
func (c *Client) buildBackfill(ctx context.Context, job string, options BackfillOptions) (request record.Request, now record.Time, err error) {
	if err := checkSelection(job, "Items", options.Items); err != nil {
		return request, 0, err
	}
	stored, servers, err := c.reader().ReadActiveJob(ctx, job)
	if err != nil {
		return request, 0, err
	}
	if modes := stored.Active.Modes(); modes.Continuous {
		return request, 0, status.WrapJobError(job, registry.ErrContinuous)
	} else if modes.FixedDelay != 0 {
		return request, 0, status.WrapJobError(job, errors.New("it has FixedDelay, and so no schedule to backfill; trigger it instead"))
	}
	request = record.Request{
		ID: options.ID, Kind: record.KindBackfill, Parameter: options.Parameter, Items: newItemSet(options.Items), Priority: options.Priority,
		Parallel: options.Parallel, Schedule: jobconfig.Preview(maps.Collect(stored.Keys.All), stored.Active).Schedule,
	}
	if stored.Active.StartOn() != "" {
		actives, err := c.readActiveIndex(ctx)
		if err != nil {
			return request, 0, status.WrapJobError(job, err)
		}
		request.Schedule = actives.getSchedule(job)
	}
	now = getClusterTime(servers)
	request.Fire, request.Through, err = getBackfillRange(request.Schedule, options, now)
	return request, now, status.WrapJobError(job, err)
}

func getBackfillRange(s record.Schedule, o BackfillOptions, now record.Time) (first, last record.Time, err error) {
	schedule, err := timeline.Compile(s)
	switch {
	case err != nil:
		return 0, 0, err
	case schedule == nil:
		return 0, 0, errors.New("it has no schedule to backfill")
	case o.Parallel < 0 || o.Parallel > record.MaxParallel:
		return 0, 0, fmt.Errorf("parallel is %d, and must be from 1 to %d", o.Parallel, record.MaxParallel)
	case o.From.Unix() < 1 || o.Through.Before(o.From):
		return 0, 0, errors.New("a backfill needs a start after 1970, and an end that is not before it")
	}
	first, last = record.At(schedule.Next(o.From.Add(-time.Nanosecond))), record.At(schedule.Prev(o.Through))
	switch {
	case first == 0 || first > last:
		return 0, 0, fmt.Errorf("its schedule %q has no fire from %v to %v", s.Cron, record.At(o.From), record.At(o.Through))
	case last > now:
		return 0, 0, fmt.Errorf("the fire at %v is in the future; a backfill is for times that have passed", last)
	}
	return first, last, nil
}

func (c *Client) checkRequestOptions(ctx context.Context, job string, request record.Request) error {
	if record.CheckName(job) != nil {
		return status.WrapJobError(job, ErrNoJob)
	}
	if request.Priority < -2 || request.Priority > 2 {
		return status.WrapJobError(job, fmt.Errorf("priority is %d, and must be from -2 to 2", request.Priority))
	}
	return c.checkWorkflowParameter(ctx, job, request.Parameter)
}

func (c *Client) submitRequest(ctx context.Context, job string, request record.Request) (Request, error) {
	if err := c.checkRequestOptions(ctx, job, request); err != nil {
		return Request{}, err
	}
	request.ID = cmp.Or(request.ID, string(request.Kind)+"-"+strings.ToLower(rand.Text()[:12]))
	request.Created, request.Trace = cmp.Or(request.Created, record.At(time.Now())), tracecontext.Get(ctx)
	stored, created, err := c.registry().Submit(ctx, job, request, itemstore.ApplyEdits)
	if err != nil {
		return Request{Job: job, ID: request.ID}, status.WrapJobError(job, err)
	}
	out := newRequest(job, stored)
	out.Existed = !created
	return out, nil
}

// Wait blocks until a request has ended on all its items, and returns its outcome. It retries while etcd is
// unreachable, and fails if etcd denies access. Its error does not reflect the runs' states.
//
// If its runs yield for a count change, Wait and Progress return the request that continues it.
func (c *Client) Wait(ctx context.Context, job, request string) (Outcome, error) {
	for id := request; ; {
		outcome, err := c.registry().AwaitOutcome(ctx, job, id)
		if errors.Is(err, ErrNoRequest) { // a rename moves a job's requests
			if name, resolveErr := c.registry().ResolveName(ctx, job); name != job || resolveErr != nil && ctx.Err() == nil && !etcdkv.IsAccessDenied(resolveErr) {
				job = name
				continue
			}
		}
		if err != nil {
			return Outcome{}, status.WrapJobError(job, fmt.Errorf("request %q: %w", id, err))
		}
		last, lastOutcome, err := c.registry().ResolveContinuations(ctx, job, &outcome.Request, outcome)
		if lastOutcome != nil {
			return newOutcome(job, lastOutcome), nil
		}
		switch {
		case err == nil:
			id = last.ID
		case etcdkv.IsDecodeError(err):
			return Outcome{}, status.WrapJobError(job, err)
		} // after any other error, AwaitOutcome waits for etcd or reports it
	}
}

// Progress returns the current outcome of a request, whether it has ended or not.
func (c *Client) Progress(ctx context.Context, job, request string) (Outcome, error) {
	stored, outcome, err := c.registry().ReadRequest(ctx, job, request)
	for err == nil {
		if stored, outcome, err = c.registry().ResolveContinuations(ctx, job, stored, outcome); err != nil || outcome != nil {
			break
		}
		if outcome, err = c.readProgress(ctx, job, stored); err == nil && !outcome.State.Final() {
			break
		}
	}
	if err != nil {
		return Outcome{}, status.WrapJobError(job, fmt.Errorf("request %q: %w", request, err))
	}
	return newOutcome(job, outcome), nil
}

// readProgress reads in the order in which a run's state migrates: items, parts, outcome.
func (c *Client) readProgress(ctx context.Context, job string, request *record.Request) (*record.Outcome, error) {
	parts, err := c.registry().ReadParts(ctx, job, request)
	started := len(parts) > 0
	if err == nil && !started {
		if started, err = c.hasStarted(ctx, job, request); err == nil {
			parts, err = c.registry().ReadParts(ctx, job, request)
		}
	}
	if err != nil {
		return nil, err
	}
	if len(parts) == 0 {
		if _, outcome, err := c.registry().ReadRequest(ctx, job, request.ID); outcome != nil || err != nil {
			return outcome, err
		}
	}
	outcome := record.BuildOutcome(request, parts, 0)
	if outcome.State = Pending; started || len(parts) > 0 {
		outcome.State = Running
	}
	return outcome, nil
}

func (c *Client) hasStarted(ctx context.Context, job string, request *record.Request) (bool, error) {
	count := record.ShardEpoch{Epoch: request.Epoch, Shards: request.Count}
	items, _, err := itemstore.Read(ctx, c.registry(), itemstore.Query{Job: job, Count: count})
	if err != nil {
		return false, err
	}
	isStarted := func(run record.Run) bool {
		return run.Request == request.ID && run.RequestRev == request.Rev && (run.Claimed || run.Started != 0 || run.Recovered)
	}
	for _, it := range items[0] {
		if slices.ContainsFunc(it.Open, isStarted) {
			return true, nil
		}
	}
	return false, nil
}
