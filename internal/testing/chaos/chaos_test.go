package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/sharding"
)

var (
	duration   = flag.Duration("chaos.duration", time.Minute, "how long TestChaos injects faults")
	faultCount = flag.Int("chaos.faults", 0, "how many faults TestChaos injects, in place of -chaos.duration")
	seed       = flag.Uint64("chaos.seed", 1, "the seed of the faults' order, victims and lengths, and of the operators' commands")
	keep       = flag.Bool("chaos.keep", false, "keep the journals, the logs and the fault schedule of a test that passes")
)

// newWorkload returns jobs that fire about 270 runs a second.
func newWorkload(seed uint64) []journal.Job {
	const second, all = time.Second, shardjob.MisfireRunAll
	const shortWork = 20 * time.Millisecond
	jobs := []journal.Job{
		{Name: "bulk", Shards: 130, Every: second, Misfire: all, Work: shortWork},
		{Name: "single", Shards: 1, Every: second, Misfire: all, Work: shortWork},
		{Name: "run-once", Shards: 25, Every: second, Work: 400 * time.Millisecond},
		{Name: "skip", Shards: 10, Every: second, Misfire: shardjob.MisfireSkip, Work: 1200 * time.Millisecond},
		{Name: "long", Shards: 5, Every: second, Work: 2 * leaseTTL},
		{Name: "resized", Shards: 12, Every: second, Misfire: all, Work: 100 * time.Millisecond},
		{Name: "rescheduled", Shards: 10, Every: second, Misfire: all, Work: shortWork},
		{Name: "paused", Shards: 10, Every: second, Misfire: all, Work: shortWork},
		{Name: "requested", Shards: 10, Every: second, Misfire: all, Work: 50 * time.Millisecond},
		{Name: "stopped", Shards: 5, Every: second, Work: 2 * second},
		{Name: "flaky", Shards: 10, Every: second, Behavior: journal.Flaky, Retries: 2, Timeout: 200 * time.Millisecond, Work: shortWork},
		{Name: "counting", Shards: 10, Every: second, Behavior: journal.Counting, Work: 150 * time.Millisecond},
		{Name: "at-most-once", Shards: 10, Every: second, Misfire: all, AtMostOnce: true, Work: 100 * time.Millisecond},
		{Name: "limited", Shards: 8, Every: second, MaxConcurrent: 3, Work: 200 * time.Millisecond},
		{Name: "hooked", Shards: 8, Every: second, Misfire: all, Hooks: true, Work: shortWork},
		{Name: "streaming", Shards: 5, Every: second, Misfire: all, Behavior: journal.Streaming, Work: 40 * time.Millisecond},
		{Name: "fixed-delay", Shards: 6, FixedDelay: 700 * time.Millisecond, Work: 300 * time.Millisecond},
		{Name: "broadcast", Broadcast: true, Every: second, Misfire: all, Work: 100 * time.Millisecond},
		{Name: "superseded", Shards: 4, Every: 2 * second, Overlap: shardjob.OverlapCancel, Work: 3 * leaseTTL},
		{Name: "overlapping", Shards: 3, Every: second, Overlap: shardjob.OverlapAllow, MaxOverlap: 2, Work: 2500 * time.Millisecond},
		{Name: "pooled", Shards: 4, Every: second, Pool: poolName, Work: 200 * time.Millisecond},
		{Name: "pooled-limited", Shards: 4, Every: second, Pool: poolName, MaxConcurrent: 2, Work: 200 * time.Millisecond},
		{Name: "broken", Shards: 2, Every: second, Misfire: all, Behavior: journal.Broken, PauseAfterFailures: 3},
		{Name: "fan-out", Shards: 5, Every: 2 * second, Misfire: all, Behavior: journal.FanOut, Work: 2 * shortWork},
		{Name: "branching", Every: 3 * second, Misfire: all, Steps: workload.NewBranchingSteps(3*shortWork, unreachableCrashLimit)},
		{Name: "upstream", Shards: 3, Every: second, Misfire: all, Behavior: journal.Failing, Retries: 1, Work: shortWork},
		{Name: "started", Shards: 2, StartOn: "upstream", Work: shortWork},
		overloadJob,
	}
	random := rand.New(rand.NewPCG(seed, 2))
	for i := range 3 {
		jobs = append(jobs, journal.Job{Name: fmt.Sprint("graph", i), Every: 5 * second, Misfire: all, Steps: newRandomGraph(random)})
	}
	jobs = append(jobs, journal.Job{Name: "payment", Every: 2 * second, Misfire: all, Steps: []journal.Job{
		{Name: "charge", Shards: 3, Behavior: journal.Failing, Retries: 2, Work: 100 * time.Millisecond, CrashLimit: unreachableCrashLimit},
		{Name: "settle", Shards: 2, After: []string{"charge"}, Work: shortWork, CrashLimit: unreachableCrashLimit},
		{Name: "refund", Shards: 2, After: []string{"charge"}, OnFailure: true, Work: shortWork, CrashLimit: unreachableCrashLimit},
	}})
	for i := range jobs {
		jobs[i].CrashLimit = unreachableCrashLimit
	}
	return append(jobs, // CrashLimit does not apply to these
		journal.Job{Name: "continuous", Shards: 10, Continuous: true, Behavior: journal.Counting, Work: second},
		journal.Job{Name: "restarting", Shards: 3, Continuous: true, Behavior: journal.Mixed, Work: second},
		journal.Job{Name: "loaded", Shards: 20, Continuous: true, Strategy: sharding.Load, Behavior: journal.Loaded, Work: second},
		journal.Job{Name: queueName, Shards: 8, Continuous: true, Behavior: journal.TimerQueue, Misfire: all, Retries: 1, TimerSlots: 8, Work: shortWork})
}

// unreachableCrashLimit is a CrashLimit that no run reaches, since no handler causes the injected crashes.
const unreachableCrashLimit = 1000

func newRandomGraph(random *rand.Rand) []journal.Job {
	steps := make([]journal.Job, 4+random.IntN(4))
	for i := range steps {
		steps[i] = journal.Job{Name: fmt.Sprint("step", i), Shards: 1 + random.IntN(3), Work: time.Duration(random.IntN(300)) * time.Millisecond, CrashLimit: unreachableCrashLimit}
		for _, parent := range steps[:i] {
			if random.IntN(5) < 2 {
				steps[i].After = append(steps[i].After, parent.Name)
			}
		}
	}
	return steps
}

var periodicCommands = []periodicCommand{
	{"resized", 4 * time.Second, (*operator).resize},
	{"rescheduled", 5 * time.Second, (*operator).reschedule},
	{"paused", 10 * time.Second, (*operator).pause},
	{"requested", 3 * time.Second, (*operator).triggerOrBackfill},
	{"stopped", 4 * time.Second, (*operator).stop},
	{"broken", 5 * time.Second, (*operator).resume},
	{"fan-out", 8 * time.Second, (*operator).resizeOrPause},
	{queueName, 6 * time.Second, (*operator).resizeOrPause},
}

func TestChaos(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{Members: 3, PeerProxies: true, Flags: []string{"--log-level=error"}})
	s := &faultInjector{testCluster: newTestCluster(t, etcd, testbed.BuildProgram(t, "./worker"), newWorkload(*seed)...)}
	const slots = 24
	s.replicas = []*cluster.Worker{s.startWorker("", 0), s.startWorker("", 0), s.startWorker("", slots), s.startWorker("fixed-a", 0), s.startWorker("fixed-b", slots)}
	s.waitUntilJoined()

	stop := s.startOperators(*seed, periodicCommands)
	stopTimerUsers := s.startTimerUsers(*seed)
	s.injectFaults(planFaults(*seed, *faultCount, *duration))
	stop()
	stopTimerUsers()
	report := s.stopAndCheck(s.replicas...)

	t.Logf("seed %d\n%s", *seed, formatSummary(&s.history, s.faults, report, "bulk"))
	if err := report.Err(); err != nil {
		t.Error(err)
	}
	var schedule strings.Builder
	for _, fault := range s.faults {
		fmt.Fprintln(&schedule, fault.From.UTC().Format(time.StampMilli), "to", fault.To.UTC().Format(time.StampMilli), fault.Kind, fault.Killed)
	}
	s.RequireNoError(os.WriteFile(s.getPath("faults"), []byte(schedule.String()), 0o600))
}
