package simulation

import (
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/sharding"
)

const (
	leaseTTL = 3 * time.Second
	// faultPhase is the time within which all actions start.
	faultPhase = 14 * time.Second
	// editedJob is the job that the operator's commands apply to.
	editedJob = "edited"
	// maxShortWork is the longest Work with which editedJob catches up on one slot.
	maxShortWork = 150 * time.Millisecond
	// brokenJob is the job that its failures pause.
	brokenJob = "broken"
	// startedJob is the job that the successes of another one start.
	startedJob = "started"
	// Every process declares this pool.
	poolName    = "shared"
	poolSize    = 2
	poolSizeKey = "pools/" + poolName + "/size"
	// unreachableCrashLimit keeps a job's runs from failing for crashes that they did not cause.
	unreachableCrashLimit = 1000
)

// scenario is everything that a seed decides before the cluster starts.
type scenario struct {
	seed         uint64
	jobs         []journal.Job
	processCount int
	slots        int
	maxQueue     int
	maxClockSkew time.Duration
	slowOneIn    int
	steps        []step
	interceptors []interceptor
}

// interceptor returns a gRPC interceptor to put in front of a process's link.
type interceptor func(*link) grpc.DialOption

// step is one action at an offset from the start of the fault phase.
type step struct {
	offset time.Duration
	action
}

func choose[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

func drawDuration(random *rand.Rand, low, high time.Duration) time.Duration {
	return low + time.Duration(random.Int64N(int64(high-low)+1))
}

func generateScenario(seed uint64) scenario {
	random := rand.New(rand.NewPCG(seed, 0))
	s := scenario{
		seed: seed, jobs: generateJobs(random), processCount: 1 + random.IntN(3),
		maxClockSkew: choose(random, 0, 50*time.Millisecond, 2*time.Second), slowOneIn: choose(random, 20, 100, 1000),
	}
	if job := s.jobs[0]; len(s.jobs) == 1 && (job.Work <= maxShortWork || job.Continuous) { // more work would need more slots to catch up
		s.slots, s.maxQueue = choose(random, 0, 1, 2), choose(random, 0, 1)
	}
	// Each seed has only a few kinds of action, so that rare combinations of them repeat.
	actions := slices.DeleteFunc(slices.Concat(faults, commands), func(action) bool { return random.IntN(3) > 0 })
	switch random.IntN(8) {
	case 0: // the checks of the other jobs need the set of scheduled fires
		actions, s.jobs = append(actions, clockJump), s.jobs[:1]
	case 1: // requests that change holders behind stalled watches
		actions = []action{trigger, trigger, backfill, stop, watchStall, watchStall, crash, leaseRevocation, join}
	}
	s.steps = generateSteps(random, actions, min(3*len(actions), choose(random, 8, 16, 32)))
	return s
}

func generateSteps(random *rand.Rand, actions []action, count int) (steps []step) {
	for range count {
		steps = append(steps, step{drawDuration(random, 0, faultPhase), choose(random, actions...)})
	}
	return steps
}

func generateJobs(random *rand.Rand) []journal.Job {
	const second, runAll = time.Second, shardjob.MisfireRunAll
	edited := journal.Job{
		Name: editedJob, Shards: 1 + random.IntN(4), Every: choose(random, second, second, 2*second, 3*second),
		Misfire: choose(random, shardjob.MisfireRunOnce, runAll, shardjob.MisfireSkip), Jitter: choose(random, 0, 0, 300*time.Millisecond, 2500*time.Millisecond),
		Retries: random.IntN(3), Timeout: choose(random, 0, 2*second), AtMostOnce: random.IntN(5) == 0, CrashLimit: choose(random, 0, 0, 1, 2),
		Behavior: choose[journal.Behavior](random, "", journal.Mixed, journal.Mixed, journal.Counting), Work: drawDuration(random, time.Millisecond, maxShortWork),
	}
	switch edited.Misfire {
	case runAll:
		edited.MisfireBacklog = choose(random, 0, 2)
	case shardjob.MisfireSkip:
		edited.MisfireGrace = choose(random, 0, second)
	}
	if random.IntN(10) == 0 {
		edited.Shards, edited.Strategy = 1, sharding.Rotate
	}
	if random.IntN(2) == 0 {
		edited = applyRandomMode(random, edited)
	}
	switch random.IntN(6) {
	case 0:
		edited = generateQueue(random)
	case 1:
		edited = journal.Job{
			Name: editedJob, Shards: 1 + random.IntN(4), Every: 2 * second, Misfire: choose(random, shardjob.MisfireRunOnce, runAll),
			Behavior: journal.FanOut, Work: drawDuration(random, time.Millisecond, 30*time.Millisecond), CrashLimit: unreachableCrashLimit,
		}
	}
	jobs := []journal.Job{edited}
	if random.IntN(2) == 0 {
		return jobs
	}
	const brief = 20 * time.Millisecond
	for _, job := range []journal.Job{
		{Name: "wide", Shards: 16, Every: 2 * second, Misfire: runAll, Work: brief},
		{Name: "long", Shards: 2, Every: second, Work: 2 * leaseTTL},
		{Name: "limited", Shards: 4, Every: 2 * second, MaxConcurrent: 2, Work: 200 * time.Millisecond},
		{Name: "hooked", Shards: 2, Every: 2 * second, Misfire: runAll, Hooks: true, Work: brief},
		{Name: "streaming", Shards: 1, Every: second, Misfire: runAll, Behavior: journal.Streaming, Work: brief},
		{Name: "payment", Every: 4 * second, Misfire: runAll, Steps: []journal.Job{
			{Name: "charge", Shards: 2, Behavior: journal.Failing, Retries: 1, Work: brief, CrashLimit: unreachableCrashLimit},
			{Name: "settle", After: []string{"charge"}, Work: brief, CrashLimit: unreachableCrashLimit},
			{Name: "refund", After: []string{"charge"}, OnFailure: true, Work: brief, CrashLimit: unreachableCrashLimit},
		}},
		{Name: "branching", Every: 4 * second, Misfire: runAll, Steps: workload.NewBranchingSteps(4*brief, unreachableCrashLimit)},
		{Name: "continuous", Shards: 4, Continuous: true, Strategy: sharding.Load, Behavior: journal.Loaded, Work: second},
		{Name: "broadcast", Broadcast: true, Every: second, Misfire: runAll, Work: brief},
		{Name: "superseded", Shards: 2, Every: 2 * second, Overlap: shardjob.OverlapCancel, Work: 3 * leaseTTL},
		{Name: "pooled", Shards: 4, Every: 2 * second, Pool: poolName, Work: 300 * time.Millisecond},
		{Name: "pooled-limited", Shards: 3, Every: 2 * second, Pool: poolName, MaxConcurrent: 1, Work: 200 * time.Millisecond},
		{Name: brokenJob, Shards: 2, Every: second, Misfire: runAll, Behavior: journal.Broken, PauseAfterFailures: 3},
	} {
		if random.IntN(5) > 0 {
			continue
		}
		if !job.Continuous {
			job.CrashLimit = unreachableCrashLimit
		}
		jobs = append(jobs, job)
	}
	if random.IntN(5) == 0 {
		jobs = append(jobs,
			journal.Job{Name: "upstream", Shards: 2, Every: 2 * second, Misfire: runAll, Behavior: journal.Failing, Retries: 1, Work: brief, CrashLimit: unreachableCrashLimit},
			journal.Job{Name: startedJob, Shards: 2, StartOn: "upstream", Work: brief, CrashLimit: unreachableCrashLimit})
	}
	if random.IntN(6) == 0 {
		jobs = append(jobs, journal.Job{Name: "crashing", Every: second, OnlyFire: bubbleEpoch.Add(6 * second), Behavior: journal.Crashing, CrashLimit: 2})
	}
	return jobs
}

// applyRandomMode returns job with an execution mode, and without the settings that the mode excludes.
func applyRandomMode(random *rand.Rand, job journal.Job) journal.Job {
	longWork := drawDuration(random, 200*time.Millisecond, 3*time.Second)
	if job.Behavior == journal.Counting {
		longWork /= 4 // for each of its steps
	}
	switch random.IntN(6) {
	case 0:
		return journal.Job{Name: job.Name, Shards: job.Shards, Continuous: true, Behavior: job.Behavior, Work: longWork}
	case 1:
		job.Every, job.Jitter, job.Misfire, job.MisfireGrace, job.MisfireBacklog, job.Strategy = 0, 0, "", 0, 0, ""
		job.FixedDelay = choose(random, 200*time.Millisecond, time.Second, 5*time.Second)
	case 2:
		job.Broadcast, job.Shards, job.Strategy = true, 0, ""
		if job.Behavior == journal.Counting { // an item's checkpoint does not follow its member
			job.Behavior = ""
		}
	case 3:
		job.Overlap, job.Work = shardjob.OverlapCancel, choose(random, job.Work, longWork)
		if job.Misfire == shardjob.MisfireRunAll {
			job.Misfire, job.MisfireBacklog = shardjob.MisfireRunOnce, 0
		}
	case 4:
		job.Overlap, job.MaxOverlap, job.Work = shardjob.OverlapAllow, choose(random, 2, 4), choose(random, job.Work, longWork)
	case 5:
		job.Pool = poolName
	}
	return job
}

// bubbleEpoch is the time at which a synctest bubble starts.
var bubbleEpoch = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
