package admission

import (
	"fmt"
	"testing"
	"time"
)

// workload is a job of identical runs that sleep and then compute.
type workload struct {
	queuedCount    int
	sleep, compute time.Duration
	descriptors    int
	lockHoldTime   time.Duration // each run first holds a lock that the job's runs share

	lockFreeAt   time.Time
	job          Job
	runs         []*simulatedRun
	maxExecuting int
}

type simulatedRun struct {
	permit  Permit
	wakeAt  time.Time
	compute time.Duration // that is left
}

// simulation is a machine with two CPUs, which its runnable runs share equally.
type simulation struct {
	controller      Controller
	now             time.Time
	otherRunnable   int // goroutines of the rest of the process
	descriptorLimit int
	workloads       []*workload

	maxRunnable, maxDescriptors int
}

const simulationStep = 10 * time.Millisecond

func (s *simulation) measure() Sample {
	sample := Sample{Time: s.now, CPUs: 2, Runnable: s.otherRunnable, Descriptors: Usage{Limit: s.descriptorLimit}}
	for _, w := range s.workloads {
		sample.Descriptors.Used += w.descriptors * len(w.runs)
		for i := 0; w.compute > 0 && i < len(w.runs) && !w.runs[i].wakeAt.After(s.now); i++ {
			sample.Runnable++
		}
	}
	s.maxRunnable, s.maxDescriptors = max(s.maxRunnable, sample.Runnable), max(s.maxDescriptors, sample.Descriptors.Used)
	return sample
}

func (s *simulation) startRuns() {
	for started := true; started; {
		started = false
		for _, w := range s.workloads {
			s.controller.Observe(s.measure())
			if w.queuedCount > 0 && s.controller.CheckInstance(0) == "" && s.controller.CheckJob(&w.job) == "" {
				w.lockFreeAt = s.now.Add(max(w.lockFreeAt.Sub(s.now), 0) + w.lockHoldTime)
				w.runs = append(w.runs, &simulatedRun{s.controller.Start(&w.job), w.lockFreeAt.Add(w.sleep), w.compute})
				w.queuedCount--
				w.maxExecuting, started = max(w.maxExecuting, len(w.runs)), true
			}
		}
	}
}

// advance simulates duration, or less if every run has ended, and returns the simulated time.
func (s *simulation) advance(duration time.Duration) (elapsed time.Duration) {
	for ; elapsed < duration; elapsed += simulationStep {
		if s.startRuns(); s.controller.executing == 0 {
			break
		}
		share := 2 * simulationStep / time.Duration(max(s.measure().Runnable, 2))
		for _, w := range s.workloads {
			for i := 0; i < len(w.runs) && !w.runs[i].wakeAt.After(s.now); i++ {
				w.runs[i].compute -= share
			}
			for len(w.runs) > 0 && !w.runs[0].wakeAt.After(s.now) && w.runs[0].compute <= 0 {
				s.controller.Finish(&w.job, w.runs[0].permit, true)
				w.runs = w.runs[1:]
			}
		}
		s.now = s.now.Add(simulationStep)
	}
	return elapsed
}

func newSimulation(t *testing.T, workloads ...*workload) *simulation {
	t.Parallel()
	return &simulation{now: time.Unix(1, 0), workloads: workloads}
}

func requireAtMost[T int | time.Duration](t *testing.T, name string, got, limit T) {
	t.Helper()
	if got > limit {
		t.Errorf("got %v for %s, want at most %v", got, name, limit)
	}
}

func TestCPUBoundRunsKeepTheCPUsBusyWithFewRunnable(t *testing.T) {
	s := newSimulation(t, &workload{queuedCount: 2000, compute: 100 * time.Millisecond})
	requireAtMost(t, "the total time", s.advance(time.Hour), 110*time.Second)
	requireAtMost(t, "runnable runs", s.maxRunnable, 8)
}

func TestProbesOfLongCPUBoundRunsStayBelowTheInstanceLimit(t *testing.T) {
	s := newSimulation(t, &workload{queuedCount: 2000, compute: time.Hour})
	s.advance(20 * time.Minute)
	requireAtMost(t, "runnable runs", s.maxRunnable, 20)
}

func TestManyCPUBoundJobsShareTheInstanceLimit(t *testing.T) {
	s := newSimulation(t)
	for range 100 {
		s.workloads = append(s.workloads, &workload{queuedCount: 1, compute: 200 * time.Millisecond})
	}
	s.advance(time.Hour)
	requireAtMost(t, "runnable runs", s.maxRunnable, 40)
}

func TestLongRunsDoNotStarveAnEverySecondJob(t *testing.T) {
	createWorkloads := func(count int, template workload) (workloads []*workload) {
		for range count {
			workloads = append(workloads, new(template))
		}
		return workloads
	}
	for name, test := range map[string]struct {
		otherRunnable int
		workloads     []*workload
	}{
		"three wide CPU-bound jobs":             {0, createWorkloads(3, workload{queuedCount: 100, compute: time.Hour})},
		"many one-item CPU-bound jobs":          {0, createWorkloads(34, workload{queuedCount: 1, compute: time.Hour})},
		"sleeping runs in a process under load": {40, createWorkloads(1, workload{queuedCount: 40, sleep: time.Hour})},
	} {
		t.Run(name, func(t *testing.T) {
			s, everySecond := newSimulation(t, test.workloads...), &workload{compute: time.Millisecond}
			s.otherRunnable = test.otherRunnable
			s.advance(10 * time.Second)
			s.workloads = append(s.workloads, everySecond)
			maxQueuedCount := 0
			for range 600 {
				everySecond.queuedCount++
				s.advance(time.Second)
				maxQueuedCount = max(maxQueuedCount, everySecond.queuedCount)
			}
			requireAtMost(t, "queued runs of the every-second job", maxQueuedCount, 0)
		})
	}
}

func TestSleepingRunsAreNotLimitedByOtherLoad(t *testing.T) {
	for name, setUp := range map[string]func(*simulation){
		"none":                    func(*simulation) {},
		"the rest of the process": func(s *simulation) { s.otherRunnable = 20 },
		"long CPU-bound runs":     func(s *simulation) { s.workloads = []*workload{{queuedCount: 2000, compute: time.Hour}} },
		"short CPU-bound runs":    func(s *simulation) { s.workloads = []*workload{{queuedCount: 2000, compute: 50 * time.Millisecond}} },
		"a shortage of descriptors": func(s *simulation) {
			s.descriptorLimit, s.workloads = 1024, []*workload{{queuedCount: 2000, sleep: time.Hour, descriptors: DescriptorsPerRun}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, sleepers := newSimulation(t), &workload{queuedCount: 2000, sleep: time.Hour}
			setUp(s)
			s.advance(10 * time.Second)
			s.workloads = append(s.workloads, sleepers)
			s.advance(4 * time.Second)
			requireAtMost(t, "queued runs", sleepers.queuedCount, 0)
		})
	}
}

func TestAGrownWindowServesTheNextFireAtOnce(t *testing.T) {
	sleepers := &workload{queuedCount: 2000, sleep: 5 * time.Second}
	s := newSimulation(t, sleepers)
	s.advance(time.Hour)
	sleepers.queuedCount = 2000
	s.advance(simulationStep)
	requireAtMost(t, "queued runs", sleepers.queuedCount, 0)
}

func TestRunsThatSleepAndThenComputeDoNotAllWakeTogether(t *testing.T) {
	for _, sleep := range []time.Duration{50 * time.Millisecond, 200 * time.Millisecond, 900 * time.Millisecond} {
		t.Run(sleep.String(), func(t *testing.T) {
			s := newSimulation(t, &workload{queuedCount: 2000, sleep: sleep, compute: 50 * time.Millisecond})
			requireAtMost(t, "the total time", s.advance(time.Hour), 100*time.Second)
			requireAtMost(t, "runnable runs", s.maxRunnable, 200)
		})
	}
}

// On a busy machine a contended mutex, such as a logger's, passes to one handler in each time slice. The others
// are blocked, and look like handlers that wait for I/O.
func TestRunsThatContendForALockStayBelowTheInstanceLimit(t *testing.T) {
	for _, compute := range []time.Duration{50 * time.Millisecond, 200 * time.Millisecond, 2 * time.Second} {
		t.Run(compute.String(), func(t *testing.T) {
			s := newSimulation(t, &workload{queuedCount: 600, lockHoldTime: 12 * time.Millisecond, compute: compute})
			requireAtMost(t, "the total time", s.advance(time.Hour), 350*compute)
			requireAtMost(t, "runnable runs", s.maxRunnable, 2*instanceRunnablePerCPU)
		})
	}
}

func TestAnOverloadShrinksTheWindowForTheNextFire(t *testing.T) {
	late := &workload{queuedCount: 2000, sleep: 5 * time.Second, compute: 50 * time.Millisecond}
	s := newSimulation(t, late)
	s.advance(time.Hour)
	late.queuedCount, s.maxRunnable = 2000, 0
	s.advance(time.Hour)
	requireAtMost(t, "runnable runs", s.maxRunnable, 300)
}

func TestAWideJobLeavesDescriptorsForANarrowOne(t *testing.T) {
	t.Parallel()
	for _, descriptors := range []int{1, 3, DescriptorsPerRun} {
		t.Run(fmt.Sprint(descriptors), func(t *testing.T) {
			wide := &workload{queuedCount: 2000, sleep: time.Hour, descriptors: descriptors}
			narrow := &workload{sleep: time.Hour, descriptors: DescriptorsPerRun}
			s := newSimulation(t, wide, narrow)
			s.descriptorLimit = 1024
			s.advance(2 * time.Minute)
			narrow.queuedCount = unconditionalRuns
			s.advance(simulationStep)
			requireAtMost(t, "queued runs of the narrow job", narrow.queuedCount, 0)
			requireAtMost(t, "descriptors", s.maxDescriptors, 1024*7/8)
			requireAtMost(t, "queued runs of the wide job", wide.queuedCount, 2000-1024*3/4/descriptors)
		})
	}
}

func TestAJobThatWaitedAndNowComputesStaysBelowTheInstanceLimit(t *testing.T) {
	w := &workload{queuedCount: 100, sleep: 100 * time.Millisecond}
	s := newSimulation(t, w)
	s.advance(time.Hour)
	if !w.job.waits {
		t.Fatal("got a job that is not detected as waiting after a fire of sleeping runs")
	}
	w.queuedCount, w.sleep, w.compute = 2000, 0, time.Minute
	s.advance(10 * time.Minute)
	requireAtMost(t, "the runnable runs", s.maxRunnable, 2*instanceRunnablePerCPU-probeHeadroom)
}
