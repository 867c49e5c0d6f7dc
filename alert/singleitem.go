package alert

import (
	"context"
	"slices"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// The items of a continuous or fixed-delay job share no fire. Such a job is failing while any of its items is.
const (
	// minContinuousFailures is the consecutive failure of a continuous item from which alerts are raised.
	minContinuousFailures = 3
	// stallChecksPerLate is how often such a job's items are read within Route.Late.
	stallChecksPerLate = 5
)

// setItemsFailing adds sorted items of epoch to n.FailingItems, or removes them. It does not modify the old slice.
func (n *jobAlertState) setItemsFailing(epoch int64, items record.Items, isFailing bool) {
	if n.Epoch != epoch {
		n.Epoch, n.FailingItems = epoch, nil
	}
	if isFailing && slices.ContainsFunc(items, func(item int) bool { return !n.FailingItems.Has(item) }) {
		n.FailingItems = slices.Concat(n.FailingItems, items)
		slices.Sort(n.FailingItems)
		n.FailingItems = slices.Compact(n.FailingItems)
	} else if !isFailing && slices.ContainsFunc(items, n.FailingItems.Has) {
		n.FailingItems = slices.DeleteFunc(slices.Clone(n.FailingItems), items.Has)
	}
}

// updateItemState sets n.FailingItems from a single-item fire, and reports whether every enabled item has recovered.
func (n *jobAlertState) updateItemState(fire *follow.Fire, disabled record.Items) bool {
	if fire.HasFailed() || fire.HasRecovered() && n.Failing {
		n.setItemsFailing(fire.Epoch, record.Items{fire.Item}, fire.HasFailed())
	}
	return !slices.ContainsFunc(n.FailingItems, func(item int) bool { return !disabled.Has(item) })
}

// stall is an item that should run and does not, since the first check that found it at cursor.
type stall struct{ since, cursor record.Time }

// checkSingleItemJob reports the items that have been stalled for Route.Late, and the recovery of a continuous job,
// which has no ledger record. It returns the job's next check.
func (e *alertEvaluator) checkSingleItemJob(ctx context.Context, snapshot *status.Snapshot, previous overdueCheck) (overdueCheck, error) {
	job, now := snapshot.Job, record.At(snapshot.Time)
	next := overdueCheck{activeRev: job.ActiveRev, checkTime: now.Add(e.route.Late / stallChecksPerLate), stalls: map[int]stall{}}
	jobTimeline, err := timeline.New(job.Active)
	if err != nil {
		return next, nil // the job's status reports it
	}
	var overdueItems record.Items
	oldest, enabledCount, stableCount := now, 0, 0
	for index, it := range snapshot.Items {
		if jobTimeline.CurrentSkipReason(index) != "" {
			continue
		}
		if enabledCount++; isStableItem(it, now) {
			stableCount++
		}
		if hasStartedRun(it) || len(it.Open) == 0 && jobTimeline.GetSingleItemDueTime(&it.Item) > now {
			continue
		}
		itemStall, wasStalled := previous.stalls[index]
		if !wasStalled || itemStall.cursor != it.Cursor {
			itemStall = stall{now, it.Cursor}
		}
		if next.stalls[index] = itemStall; now.Sub(itemStall.since) >= e.route.Late {
			overdueItems, oldest = append(overdueItems, index), min(oldest, itemStall.since)
		}
	}
	if stableCount > 0 && stableCount == enabledCount {
		e.reportStableJob(job.Name)
	}
	if len(overdueItems) == 0 || !e.route.includesKind(Missed) {
		return next, nil
	}
	return next, e.reportOverdue(ctx, snapshot, oldest, func(n *jobAlertState) bool {
		n.setItemsFailing(job.Active.Counts[0].Epoch, overdueItems, true)
		return n.Failing && n.Overdue != 0
	})
}

func hasStartedRun(it *itemstore.Item) bool {
	return it.Alive && slices.ContainsFunc(it.Open, func(run record.Run) bool { return run.Claimed || run.Waiting != "" || run.Failures > 0 })
}

// isStableItem reports whether a continuous item runs and, if its last run failed, has stayed up since.
func isStableItem(it *itemstore.Item, now record.Time) bool {
	hasFailed := it.LastFailure != nil && it.LastFailure.Consecutive > 0
	return it.Alive && slices.ContainsFunc(it.Open, func(run record.Run) bool {
		return run.Continuous && run.Claimed && (!hasFailed || now.Sub(run.Fire) >= record.StableRunDuration)
	})
}

func (e *alertEvaluator) reportStableJob(job string) {
	e.outbox.updateState(job, func(n *jobAlertState) bool {
		if !n.Failing {
			return false
		}
		if n.Overdue = 0; n.markRecovered() && e.route.includesKind(Recovery) {
			n.addAlert(e.completeAlert(Alert{Kind: Recovery, Job: job, State: admin.Running, Message: "All of its items are running."}))
		}
		return true
	})
}
