package admin

import (
	"context"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// Item is the state of one item.
type Item struct {
	Item int `json:"item"`
	// Holder is the live instance that holds the item, and Assigned the one that it is assigned to.
	Holder   string `json:"holder,omitzero"`
	Assigned string `json:"assigned,omitzero"`
	Token    int64  `json:"token,omitzero"`
	Disabled bool   `json:"disabled,omitzero"`
	// Stuck names an instance on which a cancelled handler of the item has not returned.
	Stuck string `json:"stuck,omitzero"`
	// Member is the instance that a broadcast job's item belongs to.
	Member string `json:"member,omitzero"`
	// Cursor is the newest scheduled fire that it has finished or skipped.
	Cursor      time.Time `json:"cursor,omitzero"`
	LastSuccess time.Time `json:"last_success,omitzero"` // a fire time
	// LastFailure outlives the ledger. Of its times, only FireTime is set.
	LastFailure *Run  `json:"last_failure,omitzero"`
	Open        []Run `json:"open,omitempty"`
	// Unreadable says why the item's record cannot be read; the item then does not run.
	Unreadable string `json:"unreadable,omitzero"`

	// Next is when an idle item of a fixed-delay job is due, or when the backoff of a continuous item ends.
	Next time.Time `json:"next,omitzero"`
	// ConsecutiveFailures counts the failed runs of a continuous item since its handler last stayed up for a minute.
	ConsecutiveFailures int `json:"consecutive_failures,omitzero"`
	// Load is the item's newest sample under the strategy "load": what its handler reports, or else its seconds for
	// each run.
	Load float64 `json:"load,omitzero"`

	isContinuous bool
}

// IsFailing reports whether the item has not recovered from its last failure: by a later success or, if it is
// continuous, by staying up for a minute.
func (it Item) IsFailing() bool {
	if it.isContinuous {
		return it.ConsecutiveFailures > 0
	}
	return it.LastFailure != nil && it.LastFailure.FireTime.After(it.LastSuccess)
}

// Items returns the state of each of a job's items, under the count that runs now.
func (c *Client) Items(ctx context.Context, job string) ([]Item, error) {
	snapshot, err := c.reader().ReadActiveSnapshot(ctx, job)
	if err != nil {
		return nil, err
	}
	return c.readItems(ctx, snapshot)
}

// readItems reads etcd only for the loads of a job that has them.
func (c *Client) readItems(ctx context.Context, s *status.Snapshot) ([]Item, error) {
	job, count := s.Job, s.Job.Active.Counts[0]
	loads, err := c.reader().ReadLoads(ctx, job)
	if err != nil {
		return nil, status.WrapJobError(job.Name, err)
	}
	items := make([]Item, count.Shards)
	var owners []string
	if a := job.Assignment; a != nil && a.Epoch == count.Epoch {
		owners = a.Owners()
	}
	for index := range items {
		stored, it := s.Items[index], &items[index]
		*it = Item{Item: index, Token: stored.Token, Disabled: job.Active.Disabled.Has(index), LastSuccess: stored.LastSuccess.Time()}
		it.Member, it.Load = s.GetMember(index), loads[job.Name][index]
		it.isContinuous, it.ConsecutiveFailures = s.Modes.Continuous, s.CountConsecutiveFailures(index)
		if stored.Cursor > count.After {
			it.Cursor = stored.Cursor.Time()
		}
		if stored.Alive {
			it.Holder = stored.Holder
		}
		if index < len(owners) {
			if it.Assigned = owners[index]; len(job.Assignment.Rotation) > 0 {
				it.Assigned = job.Assignment.RotationOwner(stored.Turn)
			}
		}
		if f := stored.LastFailure; f != nil {
			it.LastFailure = new(Run(status.NewRun(job.Name, &record.Page{Count: count.Shards}, record.Result{
				Fire: f.Fire, Request: f.Request, State: f.State, Message: f.Message, FormerJob: f.FormerJob, Item: index,
			})))
		}
		if stored.Unreadable != nil {
			it.Unreadable = stored.Unreadable.Error()
		}
	}
	for index, due := range s.ListSingleItemDueTimes() {
		items[index].Next = due.Time()
	}
	for _, run := range s.OpenRuns {
		items[run.Item].Open = append(items[run.Item].Open, Run(run))
	}
	for _, instance := range s.Servers.Instances {
		for _, index := range instance.Stuck[job.Name] {
			if index < len(items) {
				items[index].Stuck = instance.ID
			}
		}
	}
	return items, nil
}
