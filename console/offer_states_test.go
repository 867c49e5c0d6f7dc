//go:build unix

package console

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// offerState is a state of a namespace in which pages offer commands.
type offerState struct {
	name string
	// routes is the pages that the crawl follows links to. It starts at the job list and at paths.
	routes, paths []string
	// expected is prefixes of descriptions that must be offered.
	expected []string
	// only is expected for a state whose other commands are the same in another state, and are not run in this one.
	only []string
	// build returns once the state is stable. The job that offerEffects check is called "job".
	build func(s *offerSite)
}

const yearly = "0 0 1 1 *"

// fireRoutes omits the Job page, whose many commands depend on no fire.
var fireRoutes = []string{"fire", "fires", "run", "workflow"}

var firePaths = []string{"fires?job=job"}

var offerStates = []offerState{
	{name: "an empty namespace", expected: []string{"shardjob run"}, build: func(s *offerSite) {
		s.RequireNoError(os.WriteFile(filepath.Join(s.home, "jobs.yaml"), []byte("jobs:\n  - {name: job, shell: 'true'}\n"), 0o600))
	}},
	{name: "a job with overrides", routes: []string{"job"}, expected: []string{"Pause", "Restore the code's cron", "Restore the code's shards"}, build: func(s *offerSite) {
		s.PutConfig("job", "cron", "0 0 2 2 *")
		s.PutConfig("job", "shards", "3")
		s.start(shardjob.Job{Name: "job", Cron: yearly, Shards: 2, Handler: s.succeed})
	}},
	{name: "a paused job with an open run", routes: []string{"job", "fire", "run"}, expected: []string{"Resume", "Stop its open runs", "Stop it"}, build: func(s *offerSite) {
		s.PutConfig("job", "paused", "true")
		s.isBlocking.Store(true)
		s.start(shardjob.Job{Name: "job", Handler: s.succeed})
		s.SendTrigger("job", admin.TriggerOptions{})
		s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Running}}, 1)
	}},
	{name: "a job that no instance has registered", routes: []string{"job"}, expected: []string{"Print its keys", "List the instances"}, build: func(s *offerSite) {
		s.PutConfig("job", "paused", "true")
	}},
	{name: "a failing continuous job", routes: []string{"job"}, expected: []string{"Print its output", "Restart its handlers"}, build: func(s *offerSite) {
		s.isBlocking.Store(true)
		s.startWith(newConfigWithLogs(s.T, "a"), shardjob.Job{Name: "job", Shards: 2, Continuous: true, Retry: shardjob.Retry{Delay: time.Hour, MaxDelay: time.Hour}, Handler: s.failUntilFixed})
		s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Running, admin.Failed}}, 2)
		s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Failed}}, 1)
	}},

	{name: "a run that waits for its retry", expected: []string{"Show its items"}, build: func(s *offerSite) {
		s.start(shardjob.Job{Name: "job", Retry: shardjob.Retry{Max: 1, Delay: time.Hour, MaxDelay: time.Hour}, Handler: s.failUntilFixed})
		s.SendTrigger("job", admin.TriggerOptions{})
		s.getSite().waitForBody("api/jobs", `"trouble":"retrying"`)
	}},
	{name: "a failed trigger", routes: fireRoutes, expected: []string{"Rerun what did not succeed", "Print its output"}, build: func(s *offerSite) {
		s.startWith(newConfigWithLogs(s.T, "a"), shardjob.Job{Name: "job", Shards: 2, Handler: s.failUntilFixed})
		s.Trigger("job", admin.TriggerOptions{})
	}},
	{name: "a fire that has succeeded", routes: fireRoutes, expected: []string{"Run the whole fire again"}, build: func(s *offerSite) {
		s.start(shardjob.Job{Name: "job", Shards: 2, Handler: s.succeed})
		s.Trigger("job", admin.TriggerOptions{})
	}},
	{name: "a failed fire with an open rerun", routes: fireRoutes, expected: []string{"Wait for the rerun", "Stop the request"}, build: func(s *offerSite) {
		s.failScheduledFire(1)
		s.isBlocking.Store(true)
		s.isFixed.Store(true)
		s.Must(s.Admin.Rerun(s.Ctx, "job", admin.RerunOptions{}))
		s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Running}}, 1)
	}},
	{name: "an open fire with a failed item", routes: fireRoutes, expected: []string{"Rerun what did not succeed", "Stop it"}, build: func(s *offerSite) {
		s.isBlocking.Store(true)
		s.failScheduledFire(2)
		s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Running}}, 1)
	}},
	{name: "a failed fire of an earlier count", routes: fireRoutes, expected: []string{"Run the fire as a new request"}, build: func(s *offerSite) {
		s.failScheduledFire(1)
		s.RequireNoError(s.Admin.SetShards(s.Ctx, "job", 2))
		s.WaitForJob("job", func(job admin.Job) bool { return job.Count == 2 && job.State == admin.JobScheduled })
		s.WaitForHolders("job", "a")
	}},
	{name: "fires that a pause skipped", routes: fireRoutes, paths: firePaths, expected: []string{"Backfill the skipped fires"}, build: func(s *offerSite) {
		s.skipYears(3, "paused", "true")
	}},
	{name: "one fire that a pause skipped", routes: fireRoutes, paths: firePaths, expected: []string{"Rerun what did not succeed"}, build: func(s *offerSite) {
		s.skipYears(1, "paused", "true")
	}},
	{name: "skipped fires of which one was backfilled, during another pause", routes: fireRoutes, paths: firePaths, expected: []string{"Backfill the skipped fires"}, build: func(s *offerSite) {
		first := s.skipYears(3, "paused", "true").FireTime
		s.RequireOutcome(s.Must(s.Admin.Backfill(s.Ctx, "job", admin.BackfillOptions{From: first, Through: first})), admin.Succeeded)
		s.RequireNoError(s.Admin.Pause(s.Ctx, "job"))
		s.WaitForJob("job", func(job admin.Job) bool { return job.State == admin.JobPaused })
	}},
	{name: "a fire that a disabled item skipped", routes: fireRoutes, paths: firePaths, expected: []string{"Enable its disabled items"}, build: func(s *offerSite) {
		s.PutConfig("job", "disabled", "1")
		s.start(shardjob.Job{Name: "job", Shards: 2, Handler: s.succeed})
		s.Trigger("job", admin.TriggerOptions{})
	}},
	{name: "a failed step of a called workflow", routes: []string{"fire", "run"}, expected: []string{"Rerun what did not succeed, in the calling workflow"}, build: func(s *offerSite) {
		s.failWorkflow()
	}, paths: []string{"fires?job=child.load"}},
	{name: "a failed step of an open workflow run", routes: []string{"fire"}, paths: []string{"fires?job=job.load"}, expected: []string{"Show its steps, in the calling workflow"}, build: func(s *offerSite) {
		s.startWorkflows(workflow.Workflow{Name: "job", Steps: []workflow.Step{{Name: "load", Handler: s.failUntilFixed}, {Name: "slow", Handler: s.gate.Wait}}})
		s.SendTrigger("job", admin.TriggerOptions{})
		s.waitForFires("job.load", 1, admin.Failed)
		s.WaitForRuns("job.slow", admin.Query{States: []admin.State{admin.Running}}, 1)
	}},
	{name: "a failed called workflow", paths: []string{"workflow?job=child"}, only: []string{"Rerun what did not succeed, in the calling workflow"}, build: (*offerSite).failWorkflow},
	{name: "a failed called workflow whose caller is open", paths: []string{"workflow?job=child"}, only: []string{"Show its steps, in the calling workflow"}, build: func(s *offerSite) {
		s.startWorkflows(
			workflow.Workflow{Name: "child", Steps: []workflow.Step{{Name: "load", Handler: s.failUntilFixed}}},
			workflow.Workflow{Name: "job", Steps: []workflow.Step{{Name: "call", Workflow: "child"}, {Name: "slow", Handler: s.gate.Wait}}},
		)
		s.SendTrigger("job", admin.TriggerOptions{})
		s.waitForFires("child", 1, admin.Failed)
	}},
	{name: "an earlier failed run of a workflow", paths: []string{"workflow?job=job&request=earlier"}, only: []string{"Rerun what did not succeed"}, build: func(s *offerSite) {
		s.failEarlierRun()
		s.isFixed.Store(true)
		s.Trigger("job", admin.TriggerOptions{})
	}},
	{name: "a failed run whose steps were trimmed", paths: []string{"workflow?job=job"}, only: []string{"Run the whole fire again"}, build: func(s *offerSite) {
		s.failEarlierRun()
		s.Must(s.Etcd.Delete(s.Ctx, s.Key("execution/job/"+workflowstore.KeyPrefix), clientv3.WithPrefix()))
		s.PutKey("execution/job/"+workflowstore.KeyPrefix+"forgotten", record.Encode(&workflowstore.TrimWatermark{Fire: record.At(earlierFireTime)}))
	}},
	{name: "a run that timed out on a dependency", paths: []string{"workflow?job=job"}, only: []string{"Rerun what did not succeed"}, build: func(s *offerSite) {
		instance := s.Prepare(newConfig("a"), shardjob.Job{Name: "upstream", Handler: cluster.Succeed})
		job := s.Must(depend.Apply(instance.Scheduler, shardjob.Job{Name: "job"}, depend.Rule{Condition: depend.On("upstream"), Timeout: time.Millisecond}))
		s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Job: job, Steps: []workflow.Step{{Name: "load", Handler: s.succeed}}}))
		instance.Start(s.Ctx)
		s.RequireOutcome(s.SendTrigger("job", admin.TriggerOptions{FireTime: earlierFireTime}), admin.TimedOut)
		s.Trigger("upstream", admin.TriggerOptions{FireTime: earlierFireTime})
	}},
	{name: "a workflow's fires that a pause skipped", routes: []string{"workflow"}, paths: firePaths, expected: []string{"Backfill the skipped fires"}, build: func(s *offerSite) {
		s.PutConfig("job", "paused", "true")
		start := func() *shardjobtest.Instance {
			return s.startWorkflows(workflow.Workflow{Name: "job", Cron: yearly, Steps: []workflow.Step{{Name: "load", Handler: s.succeed}}})
		}
		s.startYearsAgo(2, start)
		start()
		s.RequireNoError(s.Admin.Resume(s.Ctx, "job"))
		s.waitForFires("job", 1, admin.Skipped)
	}},

	{name: "a refused edit of a pause", expected: []string{"Remove the refused edit"}, build: func(s *offerSite) { s.refuseOverOverrides("paused", "ture") }},
	{name: "a refused edit of a cron", expected: []string{"Remove the refused edit"}, build: func(s *offerSite) { s.refuseOverOverrides("cron", "soon") }},
	{name: "a refused edit of a count", expected: []string{"Remove the refused edit"}, build: func(s *offerSite) { s.refuseOverOverrides("shards", "many") }},
	{name: "a refused edit of the disabled items", expected: []string{"Remove the refused edit"}, build: func(s *offerSite) { s.refuseOverOverrides("disabled", "2-1") }},
	{name: "an unknown key that looks like a flag", expected: []string{"Remove the refused edit"}, build: func(s *offerSite) { s.refuseOverOverrides("--paused", "false") }},
	{name: "a count that a deploy cannot apply", expected: []string{"Keep the count"}, build: func(s *offerSite) {
		job := shardjob.Job{Name: "job", Shards: 2, Handler: shardjob.WithCountPolicy(shardjob.CountRefuse,
			func(ctx context.Context, shard *shardjob.Shard) error { return shard.SaveCheckpoint(ctx, []byte("1")) })}
		instance := s.start(job)
		s.Trigger("job", admin.TriggerOptions{})
		job.Shards = 3
		s.RequireNoError(instance.Replace(job))
		s.WaitForJob("job", func(job admin.Job) bool { return len(job.Refused) > 0 })
	}},

	{name: "a failed and a paused timer", routes: []string{"timers"}, paths: []string{"timers?job=job&id=paused", "timers?job=job&id=pending"}, expected: []string{"Rerun its failed fire", "Resume it"}, build: func(s *offerSite) {
		instance := s.Prepare(newConfigWithLogs(s.T, "a"))
		queue := s.Must(timer.NewQueue(instance.Scheduler, timer.Config[string]{
			Name: "job", Shards: 1, Handler: func(ctx context.Context, event timer.Event[string]) error {
				if s.isFixed.Load() {
					return s.succeed(ctx, event.Shard)
				}
				writeLog(ctx, event.Shard, "output of item 0")
				return errors.New("the bank is closed")
			},
		}))
		instance.Start(s.Ctx)
		s.RequireNoError(queue.SetBatch(s.Ctx, []timer.Timer[string]{{ID: "failed", At: time.Now()}, {ID: "paused", Cron: yearly}, {ID: "pending", Cron: yearly}}))
		s.RequireNoError(queue.Pause(s.Ctx, "paused"))
		s.waitUntil("the timer's failure", func() bool { return s.Must(s.Admin.CountTimers(s.Ctx, "job")).Failed == 1 })
		s.getSite().waitForBody("api/jobs", `"trouble":"failing"`)
	}},
	{name: "an open downstream backfill", paths: []string{"job?job=report"}, only: []string{"Stop it"}, build: func(s *offerSite) { s.startDownstreamBackfill() }},
	{name: "a stopped downstream backfill", paths: []string{"job?job=report"}, only: []string{"Continue it"}, build: func(s *offerSite) {
		s.startDownstreamBackfill()
		s.Must(s.Admin.StopDownstream(s.Ctx, "backfill"))
		s.Must(s.Admin.WaitDownstream(s.Ctx, "backfill"))
		s.WaitForJob("report", func(job admin.Job) bool { return len(job.Requests) == 0 })
	}},

	{name: "a live, a disabled and a departed instance", routes: []string{"instances", "instance", "etcd"}, expected: []string{"Put b back in service", "List the departures"}, build: func(s *offerSite) {
		s.start(shardjob.Job{Name: "job", Handler: s.succeed})
		s.RequireNoError(s.Start(newConfig("b")).Stop())
		s.PutKey("servers/disabled/b", "true")
		s.getSite().waitForBody("api/instance?id=b", "List the departures")
		s.getSite().waitForBody("api/etcd", "endpoint status")
	}},
	{name: "a resized pool", routes: []string{"instances", "pools"}, only: []string{"Resize the pool", "Restore its declared size"}, build: func(s *offerSite) {
		config := newConfig("a")
		config.Pools = map[string]int{"warehouse": 3}
		s.startWith(config, shardjob.Job{Name: "job", Pool: "warehouse", Handler: s.succeed})
		s.RequireNoError(s.Admin.SetPoolSize(s.Ctx, "warehouse", 5))
		s.getSite().waitForBody("api/pools", "--reset")
	}},
	{name: "a silence and a pause of all jobs", routes: []string{"deadlines", "silences", "audit"}, expected: []string{"End the silence", "Undo the pause of all jobs"}, build: func(s *offerSite) {
		s.start(shardjob.Job{Name: "job", Handler: s.succeed})
		s.Must(s.Admin.Silence(s.Ctx, "j*", time.Hour))
		s.Must(s.Admin.PauseAll(s.Ctx, admin.PauseOptions{}))
		s.WaitForJob("job", func(job admin.Job) bool { return job.State == admin.JobPaused })
		s.getSite().waitForBody("api/silences", "unsilence", "--all")
	}},
}

// failScheduledFire runs one scheduled fire of "job", whose last item fails.
func (s *offerSite) failScheduledFire(shards int) {
	job := shardjob.Job{Name: "job", Cron: yearly, Shards: shards, Misfire: shardjob.MisfireRunAll, Handler: s.failUntilFixed}
	s.startYearsAgo(1, func() *shardjobtest.Instance { return s.start(job) })
	s.start(job)
	s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Failed}}, 1)
	if !s.isBlocking.Load() {
		s.waitForFires("job", 1, admin.Failed)
	}
}

// skipYears returns the fire or the span that "job" has skipped while it had an operator key.
func (s *offerSite) skipYears(years int, key, value string) admin.Fire {
	job := shardjob.Job{Name: "job", Cron: yearly, Shards: 2, Handler: s.succeed}
	s.PutConfig("job", key, value)
	s.startYearsAgo(years, func() *shardjobtest.Instance { return s.start(job) })
	s.start(job)
	s.RequireNoError(s.Admin.Unset(s.Ctx, "job", key))
	s.WaitForRuns("job", admin.Query{States: []admin.State{admin.Skipped}}, 2)
	return s.waitForFires("job", 1, admin.Skipped)[0]
}

func (s *offerSite) startWorkflows(workflows ...workflow.Workflow) *shardjobtest.Instance {
	instance := s.Prepare(newConfig("a"))
	for _, w := range workflows {
		s.RequireNoError(workflow.Register(instance.Scheduler, w))
	}
	instance.Start(s.NewClockContext(0))
	for _, name := range s.Must(s.Admin.JobNames(s.Ctx)) {
		s.WaitForHolders(name, "a")
	}
	return instance
}

// failWorkflow fails the step of a workflow that the workflow "job" calls.
func (s *offerSite) failWorkflow() {
	s.startWorkflows(
		workflow.Workflow{Name: "child", Steps: []workflow.Step{{Name: "load", Handler: s.failUntilFixed}}},
		workflow.Workflow{Name: "job", Steps: []workflow.Step{{Name: "call", Workflow: "child"}}},
	)
	s.Trigger("job", admin.TriggerOptions{})
}

var earlierFireTime = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// failEarlierRun fails the request "earlier" of the workflow "job".
func (s *offerSite) failEarlierRun() {
	s.startWorkflows(workflow.Workflow{Name: "job", Steps: []workflow.Step{{Name: "load", Handler: s.failUntilFixed}}})
	s.RequireOutcome(s.SendTrigger("job", admin.TriggerOptions{ID: "earlier", FireTime: earlierFireTime}), admin.Failed)
}

// refuseOverOverrides sets every operator key of "job", and then puts an invalid value.
func (s *offerSite) refuseOverOverrides(key, value string) {
	for key, value := range map[string]string{"paused": "true", "cron": "0 0 2 2 *", "shards": "3", "disabled": "1"} {
		s.PutConfig("job", key, value)
	}
	s.start(shardjob.Job{Name: "job", Cron: yearly, Shards: 2, Handler: s.succeed})
	s.refuseEdit(key, value)
}

// startDownstreamBackfill returns once the backfill of "job" has reached "report", which blocks.
func (s *offerSite) startDownstreamBackfill() {
	s.isBlocking.Store(true)
	instance := s.Prepare(newConfig("a"), shardjob.Job{Name: "job", Cron: yearly, Handler: cluster.Succeed})
	s.RequireNoError(instance.Register(s.Must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "report", Handler: s.succeed}, "job"))))
	instance.Start(s.Ctx)
	fireTime := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	s.Must(s.Admin.BackfillDownstream(s.Ctx, "job", admin.BackfillOptions{ID: "backfill", From: fireTime, Through: fireTime}))
	s.WaitForRuns("report", admin.Query{States: []admin.State{admin.Running}}, 1)
}
