package assignment

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

const (
	// confirmationRounds is for how many consecutive rounds an imbalance must last before items move. Holders publish
	// at different times, so the first round after a change sees only a part of it.
	confirmationRounds = 3
	// moveCooldown is how long an item that moved for its load stays where it is.
	moveCooldown = time.Minute

	// The first moves after a change rest on few samples, and can leave an imbalance just below the default threshold,
	// which noise would cross at some later time. settleThreshold therefore applies once, while the heaviest item's
	// sample count is from settleFrom to settleThrough.
	settleThreshold           = 0.035
	settleFrom, settleThrough = 24, 29
)

// loadTracker places the jobs that use sharding.Load. Once per round it takes their holders' samples and may
// rebalance them. Between rounds it only places items that have no eligible owner. It does no I/O and has no clock.
type loadTracker struct {
	jobs             map[string]*trackedJob
	nextRound        time.Time
	imbalancedRounds int
}

// trackedJob is the loads of one count of a job.
type trackedJob struct {
	epoch      int64
	active     *record.Active
	assignment *record.Assignment
	// firesPerSecond and fixedDelay convert the duration of a handler's call to its share of the time.
	firesPerSecond float64
	fixedDelay     time.Duration
	items          []trackedItem
}

type trackedItem struct {
	loadEstimate
	holder  string // of the last sample
	window  int64
	movedAt time.Time
}

// setJobs tracks those of jobs that use sharding.Load, and forgets all others. A new job makes a round due.
func (t *loadTracker) setJobs(jobs []*registry.Job) {
	previous := t.jobs
	t.jobs = map[string]*trackedJob{}
	for _, job := range jobs {
		if job.Active.Placement.Strategy != sharding.Load {
			continue
		}
		tracked, count := previous[job.Name], job.Active.Counts[0]
		if tracked == nil || tracked.epoch != count.Epoch {
			tracked = &trackedJob{epoch: count.Epoch, items: make([]trackedItem, count.Shards)}
		}
		if previous[job.Name] == nil && job.Assignment != nil {
			t.nextRound = time.Time{} // without its loads, the job would be placed by its item counts
		}
		if tracked.active != job.Active {
			tracked.firesPerSecond, tracked.fixedDelay = getFiresPerSecond(job.Active), job.Active.Modes().FixedDelay
		}
		tracked.active, tracked.assignment, t.jobs[job.Name] = job.Active, job.Assignment, tracked
	}
}

// getFiresPerSecond returns the mean rate of a job's cron over a year. A job without one counts as firing each minute.
func getFiresPerSecond(active *record.Active) float64 {
	const year = 366 * 24 * time.Hour
	schedule, _ := timeline.Compile(record.Schedule{Cron: active.Cron, Zone: active.Zone})
	if schedule == nil {
		return 1 / time.Minute.Seconds()
	}
	return float64(max(schedule.Count(active.Since.Time(), active.Since.Time().Add(year)), 1)) / year.Seconds()
}

func (t *loadTracker) isRoundDue(now time.Time) bool {
	return len(t.jobs) > 0 && !now.Before(t.nextRound)
}

// getRoundDelay returns the time until the next round, or zero if there are no jobs.
func (t *loadTracker) getRoundDelay(now time.Time) time.Duration {
	if len(t.jobs) == 0 {
		return 0
	}
	return max(t.nextRound.Sub(now), time.Millisecond)
}

// startRound adds the new samples, which are by instance id, to the estimates.
func (t *loadTracker) startRound(samples map[string][]record.JobLoads, now time.Time) {
	itemCount := 0
	for holder, jobs := range samples {
		for _, loads := range jobs {
			itemCount += len(loads.Items)
			if job := t.jobs[loads.Job]; job != nil && job.epoch == loads.Epoch && job.assignment != nil {
				job.addSamples(holder, loads)
			}
		}
	}
	t.nextRound = now.Add(record.GetLoadInterval(itemCount))
}

func (j *trackedJob) addSamples(holder string, loads record.JobLoads) {
	assigned := j.assignment.Items.Get(holder)
	for i, index := range loads.Items {
		if index < 0 || index >= len(j.items) || !assigned.Has(index) || loads.Loads[i] < 0 {
			continue
		}
		item, sample := &j.items[index], float64(loads.Loads[i])
		if item.holder == holder && item.window == loads.Windows[i] {
			continue
		}
		switch {
		case loads.Reported:
		case j.fixedDelay > 0:
			sample /= sample + j.fixedDelay.Seconds()
		default:
			sample *= j.firesPerSecond
		}
		item.holder, item.window = holder, loads.Windows[i]
		item.addSample(sample)
	}
}

// assign is sharding.Assign with the tracked loads.
func (t *loadTracker) assign(inputs []sharding.Job, custom map[string]sharding.Strategy, isRound bool, now time.Time) []sharding.Assignment {
	kept := t.assignWithFrozen(inputs, custom, func(*trackedItem) bool { return true })
	if !isRound {
		return kept
	}
	rebalanced := t.assignWithFrozen(inputs, custom, func(item *trackedItem) bool { return now.Sub(item.movedAt) < moveCooldown })
	if slices.EqualFunc(kept, rebalanced, func(a, b sharding.Assignment) bool { return slices.Equal(a.Owners, b.Owners) }) {
		t.imbalancedRounds = 0
		return kept
	}
	if t.imbalancedRounds++; t.imbalancedRounds < confirmationRounds {
		return kept
	}
	t.imbalancedRounds = 0
	for i, input := range inputs {
		for index, owner := range rebalanced[i].Owners {
			if job := t.jobs[input.Name]; job != nil && owner != kept[i].Owners[index] {
				job.items[index].movedAt = now
			}
		}
	}
	return rebalanced
}

func (t *loadTracker) assignWithFrozen(inputs []sharding.Job, custom map[string]sharding.Strategy, isFrozen func(*trackedItem) bool) []sharding.Assignment {
	threshold := t.getThreshold()
	for i := range inputs {
		input, job := &inputs[i], t.jobs[inputs[i].Name]
		if job == nil {
			continue
		}
		input.Threshold = threshold
		input.Loads, input.Frozen = make([]float64, len(job.items)), make([]bool, len(job.items))
		for index := range job.items {
			item := &job.items[index]
			if input.Loads[index], input.Frozen[index] = item.load, isFrozen(item); item.sampleCount == 0 {
				input.Loads[index] = -1
			}
		}
	}
	return sharding.Assign(inputs, custom)
}

// getThreshold returns the sharding.Job.Threshold of all jobs.
func (t *loadTracker) getThreshold() float64 {
	var heaviest loadEstimate
	for _, job := range t.jobs {
		for i := range job.items {
			if job.items[i].load > heaviest.load {
				heaviest = job.items[i].loadEstimate
			}
		}
	}
	if settleFrom <= heaviest.sampleCount && heaviest.sampleCount <= settleThrough {
		return settleThreshold
	}
	return 0
}
