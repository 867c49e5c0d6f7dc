package simulation

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

const (
	namespace = "simulation"
	keyPrefix = "/shardjob/" + namespace + "/"
	// recoveryTimeout is the fake time that the cluster gets for each stage of its recovery.
	recoveryTimeout = 5 * time.Minute
)

// cluster is the processes of one scenario, on one memetcd. It exists inside a synctest bubble.
type cluster struct {
	scenario
	t       *testing.T
	log     *slog.Logger
	server  *memetcd.Server
	etcd    *clientv3.Client // has no faults and no latency
	admin   *admin.Client
	actions sync.WaitGroup

	timerProgress workload.TimerProgress

	mu        sync.Mutex // guards the fields below, and scenario.slowOneIn
	processes []*process
	history   journal.History
}

func newCluster(t *testing.T, s scenario, trace io.Writer) *cluster {
	c := &cluster{scenario: s, t: t, server: memetcd.NewServer(t), timerProgress: workload.TimerProgress{}}
	c.log = slog.New(slog.NewTextHandler(trace, nil))
	c.etcd = c.server.NewClient()
	var err error
	operatorLink := &link{ctx: t.Context(), random: rand.New(rand.NewPCG(s.seed, 1))}
	if c.admin, err = admin.New(admin.Config{Etcd: operatorLink.newClient(c.server), Namespace: namespace}); err != nil {
		t.Fatal(err)
	}
	c.history = journal.History{LeaseTTL: leaseTTL, MaxClockSkew: s.maxClockSkew, Jobs: journal.NewJobHistories(s.jobs...), Pools: map[string]int{poolName: poolSize}}
	for _, job := range c.history.Jobs {
		go c.recordPeriods(job, c.etcd.Watch(t.Context(), keyPrefix+"config/"+job.Name+"/"+record.KeyActive))
	}
	t.Cleanup(c.stopProcesses)
	return c
}

// recordPeriods copies each schedule that comes into force into the job's history.
func (c *cluster) recordPeriods(job *journal.JobHistory, watch clientv3.WatchChan) {
	for response := range watch {
		for _, event := range response.Events {
			c.log.Info("settings stored", "job", job.Name, "active", event.Kv.Value)
			period, err := journal.DecodePeriod(event.Kv.Value)
			if err != nil {
				c.t.Errorf("decoding %s: %v", event.Kv.Key, err)
				return
			}
			c.mu.Lock()
			job.Periods = append(job.Periods, period)
			c.mu.Unlock()
		}
	}
}

// simulate runs a scenario in a new bubble, and returns the checked history. It writes the schedulers' logs, the
// actions, the journal and the ledger to trace.
func simulate(t *testing.T, s scenario, trace io.Writer) (history *journal.History, report *journal.Report) {
	synctest.Test(t, func(t *testing.T) {
		c, random := newCluster(t, s, trace), rand.New(rand.NewPCG(s.seed, 2))
		c.log.Info("scenario", "jobs", s.jobs, "slots", s.slots, "max_queue", s.maxQueue, "max_clock_skew", s.maxClockSkew)
		routers := c.startRouters()
		c.runFaultPhase(random)
		c.waitForRecovery(random)
		for job, router := range routers {
			c.waitUntilRouted(job, router)
		}
		c.stopProcesses()
		history, report = &c.history, c.checkHistory()
	})
	return history, report
}

func (c *cluster) runFaultPhase(random *rand.Rand) {
	for range c.processCount {
		c.startProcess(random, "")
	}
	c.waitUntil("the jobs are stored", c.listRunning()[0].scheduler.Ready)
	for _, step := range c.steps {
		random := rand.New(rand.NewPCG(random.Uint64(), 0))
		c.actions.Go(func() {
			time.Sleep(step.offset)
			c.log.Info("action", "name", step.name)
			step.perform(c, random)
		})
	}
	if job := c.history.Jobs[0]; job.Behavior == journal.TimerQueue {
		c.actions.Go(func() { c.runTimerUsers(job) })
	}
	time.Sleep(faultPhase)
	c.actions.Wait()
}

// waitForRecovery ends the remaining faults, and waits until every job has run the fires that are due by then.
func (c *cluster) waitForRecovery(random *rand.Rand) {
	c.log.Info("the fault phase has ended")
	c.mu.Lock()
	c.slowOneIn = 0
	c.mu.Unlock()
	c.startProcess(random, "")
	for _, p := range c.listRunning() {
		p.link.setSlowOneIn(0)
	}
	c.setKey(record.KeyPaused, "")
	c.setKey(record.KeyDisabled, "")
	c.writeKey(poolSizeKey, "")
	c.waitUntil("every instance is ready", func() (err error) {
		for _, p := range c.listRunning() {
			err = errors.Join(err, p.scheduler.Ready())
		}
		return err
	})
	c.waitUntil("the requests and count changes have ended", c.checkEditedJobIsSettled)
	c.history.Through = time.Now().Add(2 * c.maxClockSkew)
	for _, job := range c.history.Jobs {
		if job.Workflow == nil {
			c.waitUntil("job "+job.Name+" has caught up", func() error { return c.checkCaughtUp(job) })
		}
	}
}

func (c *cluster) waitUntil(description string, check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(recoveryTimeout)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			c.t.Fatalf("condition %q timed out after %v; last error: %v", description, recoveryTimeout, err)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func (c *cluster) checkEditedJobIsSettled() error {
	status, err := c.admin.Status(c.t.Context(), editedJob)
	if err == nil && (len(status.Requests) > 0 || status.State == admin.JobChanging) {
		return fmt.Errorf("%s; requests: %+v", status.Why, status.Requests)
	}
	return err
}

// checkCaughtUp returns nil once each item, and the job's AfterFire hook, is past history.Through.
func (c *cluster) checkCaughtUp(job *journal.JobHistory) error {
	var live []*journal.Process
	for _, p := range c.listRunning() {
		live = append(live, p.replayJournal())
	}
	status, err := c.admin.Status(c.t.Context(), job.Name)
	if err != nil {
		return err
	}
	if job.PauseAfterFailures > 0 {
		if err := c.resumeAfterFailures(job, status); err != nil {
			return err
		}
	}
	if err := c.history.CheckCaughtUp(job, status, live); err != nil {
		return fmt.Errorf("%w; %s; items: %+v", err, status.Why, status.Items)
	}
	if job.Behavior == journal.TimerQueue {
		return c.timerProgress.CheckCaughtUp(c.t.Context(), c.listRunning()[0].timers, c.history.Through)
	}
	if !job.Hooks {
		return nil
	}
	through := c.history.Through
	for _, p := range live {
		if slices.ContainsFunc(p.Hooks, func(h journal.Hook) bool { return h.Kind == journal.AfterFire && h.Fire.After(through) }) {
			return nil
		}
	}
	return fmt.Errorf("AfterFire has not passed %v", through)
}

// resumeAfterFailures resumes a job whose fires all fail, and returns an error until it has been paused once.
func (c *cluster) resumeAfterFailures(job *journal.JobHistory, status admin.Status) error {
	if status.Paused {
		return errors.Join(errors.New("the job is paused"), c.admin.Resume(c.t.Context(), job.Name))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.ContainsFunc(job.Periods, func(p journal.Period) bool { return p.Paused }) {
		return errors.New("its failures have not paused the job")
	}
	return nil
}

func (c *cluster) listRunning() []*process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.processes), func(p *process) bool { return !p.isRunning() })
}

func (c *cluster) stopProcesses() {
	c.actions.Wait()
	for _, p := range c.listRunning() {
		p.drain()
	}
	for _, p := range c.processes {
		<-p.exited
	}
}

func (c *cluster) checkHistory() *journal.Report {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.processes {
		replayed := p.replayJournal()
		c.history.Processes = append(c.history.Processes, replayed)
		for _, attempt := range slices.Concat(replayed.Attempts, replayed.TimerAttempts, replayed.FanOutAttempts) {
			c.log.Info("journal", "attempt", attempt)
		}
	}
	for _, job := range c.history.Jobs {
		var err error
		if job.Ledger, err = c.admin.Runs(c.t.Context(), job.Name, admin.Query{Limit: math.MaxInt32}); err != nil {
			c.t.Fatal(err)
		}
		for _, run := range job.Ledger {
			c.log.Info("ledger", "run", run.ID, "count", run.Count, "through", run.Through, "state", run.State, "reason", run.Reason, "ended", run.Ended)
		}
		for i := range job.Requests {
			request := &job.Requests[i]
			outcome, err := c.admin.Progress(c.t.Context(), job.Name, request.ID)
			if err != nil {
				c.t.Fatal(err)
			}
			request.Tally, request.Count = outcome.Tally, outcome.Count
			if len(outcome.Tally) == 0 && mayEndWithoutRuns(request, outcome.State, job.Stops) {
				request.Fires = nil
			}
		}
	}
	return journal.Check(&c.history)
}

// mayEndWithoutRuns reports whether state can be that of a request that ended while it waited for a new count: it was
// stopped as a whole, or it was for some items and the count was cancelled. Such a request has only an outcome.
func mayEndWithoutRuns(request *journal.Request, state admin.State, stops []journal.Stop) bool {
	if state == admin.Interrupted {
		return request.Items != nil
	}
	return state == admin.Stopped && slices.ContainsFunc(stops, func(stop journal.Stop) bool {
		return stop.Items == nil && stop.FireTime.IsZero() && (stop.Request == "" || stop.Request == request.ID)
	})
}
