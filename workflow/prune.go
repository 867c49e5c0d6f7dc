package workflow

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/controller/retention"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

const (
	// defaultHistoryLimit is how many succeeded runs, and how many other runs, keep their steps.
	defaultHistoryLimit = 100
	// A workflow's ended runs take at most maxHistoryBytes, and at most 1/quotaDivisor of etcd's quota.
	maxHistoryBytes = 16 << 20
	quotaDivisor    = 128
)

// getByteBudget returns how many bytes the workflow's ended runs may take. It caches etcd's first answer or refusal.
func (e *executor) getByteBudget(ctx context.Context) int {
	if e.byteBudget.Load() == 0 {
		space, err := e.store.KV.GetStorageStatus(ctx)
		if ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
			return maxHistoryBytes
		}
		e.byteBudget.Store(min(maxHistoryBytes, cmp.Or(space.Quota, e.store.KV.FallbackQuota())/quotaDivisor))
	}
	return int(e.byteBudget.Load())
}

// pruneRuns closes the runs that ended without a driver, and deletes old ones. Each new run calls it, so a
// workflow's keys stay bounded without the leader.
func (a *attempt) pruneRuns(ctx context.Context) error {
	var ended, dropped []*workflowstore.Head
	for _, head := range a.heads {
		open := slices.ContainsFunc(a.writer.openRuns, func(r record.Run) bool { return r.Fire == head.Fire && r.Request == head.Request })
		switch {
		case open:
			continue
		case head.State == record.Pending:
			dropped = append(dropped, head)
			continue
		case head.State == record.Running:
			if err := a.closeAbandonedRun(ctx, head); err != nil {
				return err
			}
		}
		if !slices.ContainsFunc(a.job.Requests, func(r *record.Request) bool { return r.Kind == record.KindRerun && r.Fire == head.Fire }) {
			ended = append(ended, head)
		}
	}
	trimmedThrough := a.trimmedThrough
	for _, head := range selectRunsToPrune(ended, a.readHistoryLimit(ctx, len(ended)), a.getByteBudget(ctx)) {
		dropped, trimmedThrough = append(dropped, head), max(trimmedThrough, head.Fire)
	}
	if trimmedThrough > a.trimmedThrough {
		if err := a.writer.advanceTrimWatermark(ctx, trimmedThrough); err != nil {
			return err
		}
	}
	return a.writer.deleteRuns(ctx, dropped...)
}

// readHistoryLimit returns how many runs of each outcome keep their steps: the workflow's History, or else the
// largest of any instance. It reads etcd only if runCount exceeds this instance's limit.
func (a *attempt) readHistoryLimit(ctx context.Context, runCount int) int {
	limit := cmp.Or(a.job.Active.History, a.host.Record.Retention.History, defaultHistoryLimit)
	if a.job.Active.History > 0 || runCount <= limit {
		return limit
	}
	// The leader's record includes the live instances. After an error only the byte budget applies.
	settings, _ := retention.ReadSettings(ctx, a.store.Registry, &registry.Servers{}, 0)
	return max(limit, settings.Longest(defaultHistoryLimit).History)
}

// selectRunsToPrune returns the runs of ended to delete, oldest first. Resumable runs get byteBudget first, and the
// newest succeeded run and the newest other run always stay.
func selectRunsToPrune(ended []*workflowstore.Head, countLimit, byteBudget int) (trimmed []*workflowstore.Head) {
	size := 0
	for _, succeeded := range []bool{false, true} {
		keptCount, full := 0, false
		for _, head := range slices.Backward(ended) {
			if succeeded != (head.State == record.Succeeded) {
				continue
			}
			if full = full || keptCount >= countLimit || keptCount > 0 && size+head.Bytes > byteBudget; full {
				trimmed = append(trimmed, head)
			} else {
				keptCount, size = keptCount+1, size+head.Bytes
			}
		}
	}
	// Also delete the older runs of a pruned run's fire, or a resume would take one for the last.
	type fire struct {
		time   record.Time
		origin string
	}
	lastPrunedStart := map[fire]record.Time{}
	for _, head := range trimmed {
		key := fire{head.Fire, head.Origin}
		lastPrunedStart[key] = max(lastPrunedStart[key], head.Started)
	}
	return slices.DeleteFunc(slices.Clone(ended), func(head *workflowstore.Head) bool {
		started, has := lastPrunedStart[fire{head.Fire, head.Origin}]
		return !has || head.Started > started
	})
}

// closeAbandonedRun ends a run that was stopped or abandoned while it had no driver.
func (a *attempt) closeAbandonedRun(ctx context.Context, head *workflowstore.Head) error {
	flow, err := a.store.ReadRun(ctx, a.job.Name, head.RunID)
	if etcdkv.IsDecodeError(err) {
		a.shard.Logger().Warn("an earlier run of the workflow is unreadable", "error", err)
		return nil
	}
	if err != nil || flow == nil {
		return err
	}
	if flow.Head.State.Final() { // its driver has ended it since
		*head = flow.Head
		return nil
	}
	b := newRunStateMachine(flow, "the run ended before this step")
	all := make([]int, len(flow.Steps))
	for i := range all {
		all[i] = i
	}
	for _, i := range b.stepsToStop {
		if err := a.stopStep(ctx, b.nodes[i].Job(flow.Job), flow.Steps[i].Request); err != nil {
			return err
		}
	}
	flow.Head.State, flow.Head.Ended, flow.Head.Bytes = record.Interrupted, record.At(time.Now()), flow.Bytes()
	flow.Head.Message = "the run ended while it had no driver"
	return a.writer.saveSteps(ctx, flow, all, true)
}
