package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/deadlines"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Status is a job with its items.
type Status struct {
	Job
	Items []Item `json:"items"`
	// Overdue is the oldest scheduled fire that some item should have started and has not.
	Overdue time.Time `json:"overdue,omitzero"`
	// MissedDeadline is the newest fire whose deadline has passed, if it had not succeeded by then.
	MissedDeadline *MissedDeadline `json:"missed_deadline,omitzero"`
}

// Status returns a job with its items. Its Why also covers what only the items show: one that is
// stuck, has no holder, runs, waits or is late.
func (c *Client) Status(ctx context.Context, name string) (Status, error) {
	snapshot, err := c.reader().ReadSnapshot(ctx, name)
	if err != nil {
		return Status{}, err
	}
	silences, err := c.reader().ReadSilences(ctx)
	if err != nil {
		return Status{}, err
	}
	pause := registry.Pause{Reason: snapshot.PauseReason, Scope: snapshot.PauseScope}
	s := Status{Job: newJob(snapshot.Job, snapshot.Servers, pause, silences, snapshot.Time)}
	if snapshot.Job.Active != nil {
		if s.Items, err = c.readItems(ctx, snapshot); err != nil {
			return Status{}, err
		}
		s.Overdue = snapshot.OverdueFire().Time()
	}
	if !c.reader().IsPinned() { // the check reads other jobs and the ledger
		miss, err := deadlines.ReadNewestMiss(ctx, c.reader(), snapshot)
		if err != nil {
			return Status{}, err
		}
		s.MissedDeadline = (*MissedDeadline)(miss)
	}
	for _, it := range s.Items {
		if !it.Next.IsZero() && (s.Next.IsZero() || it.Next.Before(s.Next)) {
			s.Next = it.Next
		}
	}
	if slices.Contains([]JobState{JobScheduled, JobContinuous, JobManual, JobEnded}, s.State) {
		s.Why = cmp.Or(s.describeItems(), s.Why)
	}
	return s, nil
}

// describeItems returns the most severe condition of the job's items, or "".
func (s *Status) describeItems() string {
	findItem := func(match func(Item) bool) *Item {
		if i := slices.IndexFunc(s.Items, match); i >= 0 {
			return &s.Items[i]
		}
		return nil
	}
	open := map[State][]Run{}
	for _, it := range s.Items {
		for _, run := range it.Open {
			open[run.State] = append(open[run.State], run)
		}
	}
	if it := findItem(func(it Item) bool { return it.Unreadable != "" }); it != nil {
		return fmt.Sprintf("Item %d is not running (%s); delete that key to reset the item.", it.Item, it.Unreadable)
	}
	if it := findItem(func(it Item) bool { return it.Stuck != "" && (it.Holder == "" || it.Holder == it.Stuck) }); it != nil {
		return fmt.Sprintf("Item %d is stuck, because its cancelled handler on %s has not returned.", it.Item, it.Stuck)
	}
	if it := findItem(func(it Item) bool { return it.Holder == "" }); it != nil {
		return fmt.Sprintf("Item %d has no holder yet; it is assigned to %s.", it.Item, it.Assigned)
	}
	if it := findItem(func(it Item) bool { return it.ConsecutiveFailures > 0 && !it.Disabled }); it != nil {
		restart := "has restarted"
		if !it.Next.IsZero() {
			restart = "restarts at " + formatTime(it.Next)
		}
		return ensurePeriod(fmt.Sprintf("Item %d %s, after consecutive failure %d: %s", it.Item, restart, it.ConsecutiveFailures, it.LastFailure.Message))
	}
	disabled := findItem(func(it Item) bool { return it.Disabled })
	switch {
	case !s.Overdue.IsZero():
		return fmt.Sprintf("It is overdue: the fire at %s has not started, so check its instances' health.", formatTime(s.Overdue))
	case len(open[Running]) > 0:
		why := fmt.Sprintf("It is running the fire at %s, on %d of %d items.", formatTime(open[Running][0].FireTime), len(open[Running]), s.Count)
		switch {
		case s.IsWorkflow() && open[Running][0].Message != "":
			why = ensurePeriod(fmt.Sprintf("The fire at %s is running %s", formatTime(open[Running][0].FireTime), open[Running][0].Message))
		case s.Settings.Continuous || s.Settings.FixedDelay != 0:
			why = fmt.Sprintf("It is running on %d of %d items.", len(open[Running]), s.Count)
		case s.Settings.MaxOverlap > 0:
			oldest := slices.MinFunc(open[Running], func(a, b Run) int { return a.FireTime.Compare(b.FireTime) })
			why = fmt.Sprintf("Its runs may overlap; the oldest of the %d in progress is for the fire at %s.", len(open[Running]), formatTime(oldest.FireTime))
		}
		if queued := slices.DeleteFunc(open[Pending], func(run Run) bool { return run.QueuedFor == "" }); len(queued) > 0 {
			why += fmt.Sprintf(" Runs queued for %s on %s: %d.", queued[0].QueuedFor, queued[0].Instance, len(queued))
		}
		return why
	case len(open[Waiting]) > 0:
		return ensurePeriod(fmt.Sprintf("The fire at %s is waiting for %s", formatTime(open[Waiting][0].FireTime), open[Waiting][0].Message))
	case disabled != nil && slices.ContainsFunc(s.Requests, func(r Request) bool { return record.IsChildRequest(r.ID) }):
		return fmt.Sprintf("Item %d is disabled, and a workflow run waits until it is resumed.", disabled.Item)
	case len(open[Pending]) > 0 && !open[Pending][0].RetryAt.IsZero():
		run := open[Pending][0]
		return fmt.Sprintf("Item %d has failed attempt %d, and is retried at %s.", run.Item, run.Attempts, formatTime(run.RetryAt))
	case len(open[Pending]) > 0:
		run := open[Pending][0]
		return fmt.Sprintf("Item %d is waiting for %s on %s.", run.Item, cmp.Or(run.QueuedFor, "a slot"), run.Instance)
	case findItem(func(it Item) bool { return !it.Disabled }) == nil:
		return "It is not running, because an operator disabled all its items."
	}
	return ""
}
