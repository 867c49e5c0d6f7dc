package deadlines

import (
	"context"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// jobResults is a job's results by fire time. Every run for a fire time counts, whichever request made it.
type jobResults struct {
	*status.Snapshot
	byFire map[record.Time][]epochResult
	spans  []epochResult
}

// epochResult is a result with the shard count that it belongs to.
type epochResult struct {
	record.Result
	epoch int64
	count int
}

// readResults reads the results of the fires after the given time. If stopsAtFire is not nil, it omits the fires
// before the newest one that has a result for which stopsAtFire is true.
func readResults(ctx context.Context, snapshot *status.Snapshot, after record.Time, stopsAtFire func(record.Result) bool) (*jobResults, error) {
	r := &jobResults{Snapshot: snapshot, byFire: map[record.Time][]epochResult{}}
	for page, err := range snapshot.ReadPages(ctx, max(0, after.Add(-record.MaxSkew))) {
		if err != nil {
			return nil, status.WrapJobError(snapshot.Job.Name, err)
		}
		if page.Written < after.Add(-record.MaxSkew) {
			break
		}
		if page.Unreadable != nil { // its results count as trimmed
			continue
		}
		for result := range page.Results() {
			switch entry := (epochResult{result, page.Epoch, page.Count}); {
			case max(result.Fire, result.Through) <= after:
			case result.Through != 0:
				r.spans = append(r.spans, entry)
			default:
				if r.byFire[result.Fire] = append(r.byFire[result.Fire], entry); stopsAtFire != nil && stopsAtFire(result) {
					after = result.Fire - 1
				}
			}
		}
	}
	return r, nil
}

func (r *jobResults) listResults(fire record.Time) []epochResult {
	results := slices.Clip(r.byFire[fire])
	for _, span := range r.spans {
		if span.Covers(fire) {
			results = append(results, span)
		}
	}
	return results
}

// isWholeTrigger reports whether result belongs to a trigger of all items.
func isWholeTrigger(result record.Result) bool {
	return result.Kind == record.KindTrigger && result.Total == 0 && result.Reason != record.ReasonPartial
}

// isIntendedSkip reports whether the handler or an operator decided that the item has no work for the fire.
func isIntendedSkip(result record.Result) bool {
	return result.State == record.Skipped &&
		slices.Contains([]string{record.ReasonHandler, record.ReasonPaused, record.ReasonDisabled, record.ReasonMemberAbsent}, result.Reason)
}

// completion is the state of a fire in which every item of one shard count has succeeded or had no work.
type completion struct {
	// time is when the last item first succeeded. It is zero if none did, or if their results were trimmed.
	time record.Time
	// isSkipped is set if every item has an intended skip.
	isSkipped bool
}

// itemProgress is the best result of one item for a fire.
type itemProgress struct {
	succeeded record.Time // the end of its first success
	isSkipped bool
}

// findCompletion returns the earliest completion of fire under any shard count, or false if there is none.
func (r *jobResults) findCompletion(fire record.Time) (earliest completion, isComplete bool) {
	type epochProgress struct {
		count       int
		isScheduled bool // the schedule gave the fire to this count
		items       map[int]itemProgress
	}
	active, results := r.Job.Active, r.listResults(fire)
	current := active.Counts[0]
	isCurrent := fire > current.After && (len(active.Counts) == 1 || fire <= active.Counts[1].After)
	period := getPeriod(active, fire)
	if period.Cron != "" && fire <= current.After && len(results) == 0 {
		return completion{}, true // an earlier count has ended it, and its results were trimmed
	}
	epochs := map[int64]*epochProgress{current.Epoch: {current.Shards, period.Cron != "" && isCurrent, map[int]itemProgress{}}}
	for _, result := range results {
		if epochs[result.epoch] == nil {
			epochs[result.epoch] = &epochProgress{count: result.count, items: map[int]itemProgress{}}
		}
		epoch := epochs[result.epoch]
		progress := epoch.items[result.Item]
		if result.State == record.Succeeded && result.Reason != record.ReasonPartial && (progress.succeeded == 0 || result.Ended < progress.succeeded) {
			progress.succeeded = result.Ended
		}
		progress.isSkipped = progress.isSkipped || isIntendedSkip(result.Result)
		epoch.items[result.Item], epoch.isScheduled = progress, epoch.isScheduled || result.Request == ""
	}
	for id, epoch := range epochs {
		c, item := completion{isSkipped: true}, 0
		for ; item < epoch.count; item++ {
			progress, hasResult := epoch.items[item]
			// A disabled item stores its skips only once it is enabled.
			if progress.isSkipped || epoch.isScheduled && period.Disabled.Has(item) {
				continue
			}
			isTrimmed := !hasResult && epoch.isScheduled && (id != current.Epoch || r.hasEndedWithoutFailure(item, fire))
			if !hasResult && !epoch.isScheduled && id == current.Epoch {
				lastSuccess := r.Items[item].LastSuccess
				isTrimmed = lastSuccess == fire || lastSuccess > fire && len(epoch.items) > 0 && r.findOpenRequest(fire) == nil
			}
			if progress.succeeded == 0 && !isTrimmed {
				break
			}
			c = completion{time: max(c.time, progress.succeeded)}
		}
		if item == epoch.count && (!isComplete || c.time < earliest.time) {
			earliest, isComplete = c, true
		}
	}
	return earliest, isComplete
}

// hasEndedWithoutFailure reports whether an item has ended a scheduled fire, which is not its last failure.
func (r *jobResults) hasEndedWithoutFailure(item int, fire record.Time) bool {
	it := r.Items[item]
	return it.HasEnded(fire) && (it.LastFailure == nil || it.LastFailure.Fire != fire || it.LastSuccess == fire)
}

// hasSucceededSince reports whether every item has had a success for fire or for a later one.
func (r *jobResults) hasSucceededSince(fire record.Time) bool {
	for _, it := range r.Items {
		if it.LastSuccess < fire {
			return false
		}
	}
	return true
}

// findFailure returns the newest result of fire whose item has not succeeded or been skipped on purpose since.
func (r *jobResults) findFailure(fire record.Time) (failure epochResult, exists bool) {
	results := r.listResults(fire)
	hasPassed := map[[2]int64]bool{}
	for _, result := range results {
		if result.State == record.Succeeded || isIntendedSkip(result.Result) {
			hasPassed[[2]int64{result.epoch, int64(result.Item)}] = true
		}
	}
	for _, result := range results {
		if !hasPassed[[2]int64{result.epoch, int64(result.Item)}] && result.Reason != record.ReasonCountChange && (!exists || result.Ended > failure.Ended) {
			failure, exists = result, true
		}
	}
	for item := 0; !exists && len(results) < len(r.Items) && item < len(r.Items); item++ { // the result may have been trimmed
		if it := r.Items[item]; it.LastFailure != nil && it.LastFailure.Fire == fire && it.LastSuccess != fire {
			failure.Item, failure.State, failure.Message, failure.count, exists = item, it.LastFailure.State, it.LastFailure.Message, len(r.Items), true
		}
	}
	return failure, exists
}

// findOpenRequest returns a request that has yet to run fire, or nil.
func (r *jobResults) findOpenRequest(fire record.Time) *record.Request {
	for _, request := range r.Job.Requests {
		if request.Fire == fire && (request.Kind == record.KindTrigger || request.Kind == record.KindRerun) {
			return request
		}
	}
	return nil
}

// isUnrequested reports whether nothing shows that the job was asked to run fire.
func (r *jobResults) isUnrequested(fire record.Time) bool {
	return len(r.byFire[fire]) == 0 && r.findOpenRequest(fire) == nil
}

// listRequestIDs returns the request of each run for fire, which is "" for the scheduled one.
func (r *jobResults) listRequestIDs(fire record.Time) (ids []string) {
	for _, result := range r.byFire[fire] {
		ids = append(ids, result.Request)
	}
	for _, run := range r.OpenRuns {
		if record.At(run.FireTime) == fire {
			ids = append(ids, run.Request)
		}
	}
	return ids
}
