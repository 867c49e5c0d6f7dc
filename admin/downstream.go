package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
)

// DownstreamBackfill is the progress or the result of a backfill of a job and its dependents.
type DownstreamBackfill struct {
	// ID is unique in the namespace, and Job is the job that the caller named.
	ID  string `json:"id"`
	Job string `json:"job"`
	// Existed is set if ID was already in use, so that the call created no backfill.
	Existed bool      `json:"existed,omitzero"`
	Created time.Time `json:"created"`
	Ended   time.Time `json:"ended,omitzero"`
	// State is Running until it has ended, and then the worst of its fires' states.
	State State `json:"state"`
	// Message describes the first fire that did not succeed, or else the pause that the backfill waits for.
	Message string `json:"message,omitzero"`
	// Jobs is in the order of [DownstreamPlan.Jobs].
	Jobs []DownstreamProgress `json:"jobs"`
}

// DownstreamProgress is one job's part of a [DownstreamBackfill].
type DownstreamProgress struct {
	Job   string `json:"job"`
	Fires int    `json:"fires"`
	// Tally counts the fires by state. One that follows an unsuccessful fire is Interrupted, and has no run.
	Tally map[State]int64 `json:"tally"`
	// Requests is the IDs of the backfill's open requests of the job, one for each running fire.
	Requests []string `json:"requests,omitempty"`
}

func newDownstreamBackfill(b *backfill.Backfill) DownstreamBackfill {
	out := DownstreamBackfill{
		ID: b.ID, Job: b.Graph.Jobs[0].Name, Created: b.Progress.Created.Time(), Ended: b.Progress.Ended.Time(), State: Running, Message: b.Progress.Message,
	}
	total := record.StateCounts{}
	for i, states := range b.Progress.Jobs {
		job := DownstreamProgress{Job: b.Graph.Jobs[i].Name, Fires: len(states), Tally: map[State]int64{}}
		for fire, state := range states {
			job.Tally[state.RunState()]++
			if total[state.RunState()]++; state == dependency.FireRunning {
				job.Requests = append(job.Requests, b.GetRequestID(dependency.Node{Job: i, Fire: fire}, b.Progress.Resumes))
			}
		}
		out.Jobs = append(out.Jobs, job)
	}
	if b.Progress.Ended != 0 {
		out.State = total.State()
	}
	return out
}

func (c *Client) backfills() *backfill.Store { return &backfill.Store{Registry: c.registry()} }

func wrapDownstreamError(id string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("downstream backfill %q: %w", record.TruncateText(id, record.MaxName), err)
}

// BackfillDownstream runs a job's fires in a range, and each due fire that transitively depends on or starts on one of
// them. A fire runs once, after all planned fires in its windows have succeeded, and not at all if one has not. It
// returns once the plan is stored; the instances then execute it.
//
// Parameter and Items apply only to job. While a backfill with options.ID is stored, it returns that one.
func (c *Client) BackfillDownstream(ctx context.Context, job string, options BackfillOptions) (DownstreamBackfill, error) {
	id := cmp.Or(options.ID, "downstream-"+strings.ToLower(rand.Text()[:12]))
	if err := record.CheckName(id); err != nil {
		return DownstreamBackfill{}, fmt.Errorf("backfill id %q %w", record.TruncateText(id, 50), err)
	} else if len(id) > backfill.MaxIDLength {
		return DownstreamBackfill{}, fmt.Errorf("the backfill id has %d bytes, and the limit is %d", len(id), backfill.MaxIDLength)
	}
	for {
		existing, err := c.ReadDownstream(ctx, id)
		if err == nil && existing.Job != job {
			return DownstreamBackfill{}, wrapDownstreamError(id, fmt.Errorf("the id is in use for job %q", existing.Job))
		} else if !errors.Is(err, ErrNoRequest) {
			existing.Existed = err == nil
			return existing, err
		}
		plan, _, _, err := c.buildDownstreamPlan(ctx, job, options)
		if err != nil {
			return DownstreamBackfill{}, err
		}
		plan.Nonce = strings.ToLower(rand.Text()[:6])
		progress := dependency.NewProgress(plan, record.At(time.Now()))
		if isStored, err := c.backfills().Open(ctx, id, plan, progress, 0); err != nil {
			return DownstreamBackfill{ID: id, Job: job}, wrapDownstreamError(id, err)
		} else if isStored {
			return newDownstreamBackfill(&backfill.Backfill{ID: id, Graph: &dependency.Graph{Plan: plan}, Progress: progress}), nil
		}
	}
}

// ReadDownstream returns the current state of a downstream backfill, or [ErrNoRequest].
func (c *Client) ReadDownstream(ctx context.Context, id string) (DownstreamBackfill, error) {
	b, err := c.backfills().Read(ctx, id)
	if err != nil {
		return DownstreamBackfill{}, wrapDownstreamError(id, err)
	}
	out := newDownstreamBackfill(b)
	if out.Message == "" && out.State == Running {
		out.Message, err = c.describeDownstreamPause(ctx, b)
	}
	return out, wrapDownstreamError(id, err)
}

// describeDownstreamPause names a paused job that holds a request of b, or returns "".
func (c *Client) describeDownstreamPause(ctx context.Context, b *backfill.Backfill) (string, error) {
	var names []string
	for i, states := range b.Progress.Jobs {
		if slices.Contains(states, dependency.FireRunning) && (i > 0 || !b.Graph.WhilePaused) {
			names = append(names, b.Graph.Jobs[i].Name)
		}
	}
	actives, err := c.registry().ReadActives(ctx, names)
	for _, name := range names {
		if actives[name] != nil && actives[name].Paused {
			return fmt.Sprintf("job %q is paused, and its fires wait until it is resumed", name), nil
		}
	}
	return "", err
}

// ListDownstream returns the open downstream backfills and the newest ended ones, newest first. If a record cannot be
// decoded, it returns the others with [ErrUnreadable].
func (c *Client) ListDownstream(ctx context.Context) ([]DownstreamBackfill, error) {
	stored, err := c.backfills().ListOpenAfter(ctx, 0)
	if etcdkv.IsDecodeError(err) {
		err = fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	var all []DownstreamBackfill
	for _, b := range stored {
		out := newDownstreamBackfill(b)
		if out.Message == "" && out.State == Running && err == nil {
			out.Message, err = c.describeDownstreamPause(ctx, b)
		}
		all = append(all, out)
	}
	slices.SortStableFunc(all, func(a, b DownstreamBackfill) int { return b.Created.Compare(a.Created) })
	return all, err
}

// WaitDownstream blocks until a downstream backfill has ended, and returns its result. It retries while etcd is
// unreachable, and fails if etcd denies access. Its error does not reflect the fires' states.
func (c *Client) WaitDownstream(ctx context.Context, id string) (DownstreamBackfill, error) {
	for store := c.backfills(); ; {
		if err := store.AwaitEnd(ctx, id); err != nil {
			return DownstreamBackfill{}, wrapDownstreamError(id, err)
		}
		switch b, err := store.Read(ctx, id); {
		case err == nil && b.Progress.Ended != 0:
			return newDownstreamBackfill(b), nil
		case errors.Is(err, ErrNoRequest) || etcdkv.IsDecodeError(err) || etcdkv.IsAccessDenied(err):
			return DownstreamBackfill{}, wrapDownstreamError(id, err)
		}
	}
}

// StopDownstream stops the running fires of a downstream backfill, and cancels those that have not started. Use
// [Client.WaitDownstream] to know that they have ended. It does not change a backfill that has ended.
func (c *Client) StopDownstream(ctx context.Context, id string) (DownstreamBackfill, error) {
	ctx = registry.WithSingleEntry(ctx)
	store := c.backfills()
	b, err := store.Read(ctx, id)
	for err == nil && b.Progress.Ended == 0 && !b.Progress.Stopping {
		next, write := b.Progress.Clone(), &etcdkv.Write{}
		next.Stopping = true
		store.PutProgress(write, b, next)
		entry := record.AuditEntry{Action: string(record.KindStop), Job: b.Graph.Jobs[0].Name, Target: id, Detail: "downstream"}
		if _, _, err = c.registry().Commit(ctx, registry.Command{Write: write, Entry: entry}); err == nil {
			b, err = store.Read(ctx, id)
		}
	}
	if err != nil {
		return DownstreamBackfill{}, wrapDownstreamError(id, err)
	}
	out := newDownstreamBackfill(b)
	for _, job := range slices.Backward(out.Jobs) { // a dependent that waits for a stopped request would run
		for _, request := range job.Requests {
			if _, stopErr := c.Stop(ctx, job.Job, StopOptions{Request: request}); !errors.Is(stopErr, ErrNoRequest) && !errors.Is(stopErr, ErrNoJob) {
				err = errors.Join(err, stopErr)
			}
		}
	}
	return out, wrapDownstreamError(id, err)
}

// ResumeDownstream reopens a downstream backfill that has ended without success. It runs the fires that did not
// succeed and, as [Client.Rerun] does, only their items and steps that did not. It does not change a backfill that is
// open or has succeeded.
func (c *Client) ResumeDownstream(ctx context.Context, id string) (DownstreamBackfill, error) {
	for store := c.backfills(); ; {
		b, err := store.Read(ctx, id)
		if err != nil {
			return DownstreamBackfill{}, wrapDownstreamError(id, err)
		}
		switch out := newDownstreamBackfill(b); {
		case out.State == Running && b.Progress.Stopping:
			return out, wrapDownstreamError(id, errors.New("it is stopping; wait until it has ended"))
		case out.State == Running || out.State == Succeeded:
			return out, nil
		}
		plan, progress, err := c.planResume(ctx, b)
		if err == nil {
			_, err = store.Open(ctx, id, plan, progress, b.Rev)
		}
		if err != nil {
			return DownstreamBackfill{}, wrapDownstreamError(id, err)
		}
		if current, err := store.Read(ctx, id); err != nil {
			return DownstreamBackfill{}, wrapDownstreamError(id, err)
		} else if current.Progress.Resumes > b.Progress.Resumes {
			return newDownstreamBackfill(current), nil
		}
	}
}

// planResume returns the plan and the progress with which the ended backfill b continues.
func (c *Client) planResume(ctx context.Context, b *backfill.Backfill) (*dependency.Plan, *dependency.Progress, error) {
	plan, progress := *b.Graph.Plan, b.Progress.Clone()
	plan.Jobs = slices.Clone(plan.Jobs)
	progress.Resumes, progress.Ended, progress.Stopping, progress.Message = progress.Resumes+1, 0, false, ""
	for i, job := range b.Graph.Jobs {
		if !slices.ContainsFunc(progress.Jobs[i], func(state dependency.FireState) bool { return state != dependency.FireSucceeded }) {
			continue
		}
		snapshot, err := c.reader().ReadActiveSnapshot(ctx, job.Name)
		if err != nil {
			return nil, nil, err
		}
		if plan.Jobs[i].Reruns = map[int]dependency.Rerun{}; i == 0 {
			plan.WhilePaused = snapshot.Job.Active.Paused
		}
		startRequests, err := c.findStartRequests(ctx, &plan, progress, i, snapshot.Job.Active.StartOn())
		if err != nil {
			return nil, nil, err
		}
		for fire, state := range b.Progress.Jobs[i] {
			node, request := dependency.Node{Job: i, Fire: fire}, cmp.Or(startRequests[fire], job.Reruns[fire].Of)
			if state == dependency.FireSucceeded {
				continue
			} else if state.HasOutcome() {
				request = b.GetRequestID(node, b.Progress.Resumes)
			}
			progress.SetState(dependency.FirePending, node)
			switch rerun, err := c.findUnfinishedItems(ctx, snapshot, request, job.Fires[fire]); {
			case err != nil:
				return nil, nil, err
			case rerun == nil:
			case len(rerun.Items) == 0: // an operator has completed the fire since
				progress.SetState(dependency.FireSucceeded, node)
			default:
				plan.Jobs[i].Reruns[fire] = *rerun
			}
		}
	}
	return &plan, progress, nil
}

// findUnfinishedItems returns the items of request's fire that have not succeeded, or nil if the whole fire must run.
func (c *Client) findUnfinishedItems(ctx context.Context, snapshot *status.Snapshot, request string, fireTime record.Time) (*dependency.Rerun, error) {
	if request == "" || snapshot.Modes.Broadcast { // the items of a broadcast job may now belong to other instances
		return nil, nil
	}
	fire, items, err := c.selectRerun(ctx, snapshot, RerunOptions{Request: request, FireTime: fireTime.Time()})
	switch {
	case errors.Is(err, ErrNoFire):
		return nil, nil
	case err != nil:
		return nil, err
	case !fire.Summary().State.Final():
		return nil, status.WrapJobError(snapshot.Job.Name, fmt.Errorf("the fire at %v is being rerun; wait until it has ended", fireTime))
	}
	return &dependency.Rerun{Of: fire.Request, Count: fire.Count, Items: items}, status.WrapJobError(snapshot.Job.Name, checkNoRerun(snapshot.Job, fire))
}
