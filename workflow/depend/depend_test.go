package depend_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

type testCluster struct{ *cluster.Cluster }

func newTestCluster(t *testing.T) *testCluster {
	t.Parallel()
	return &testCluster{cluster.New(t)}
}

// runWithFakeClock is for a test whose result depends on how much time passes between its steps.
func runWithFakeClock(t *testing.T, test func(t *testing.T, c *testCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		test(t, &testCluster{cluster.NewOn(t, memetcd.NewServer(t).NewClient(), "test")}) // NewClient would delay retention
	})
}

// rules has the rule of each job that waits.
type rules map[string]depend.Rule

func (c *testCluster) registerJobs(sched *shardjob.Scheduler, rules rules, jobs ...shardjob.Job) {
	c.T.Helper()
	for _, job := range jobs {
		if job.Handler == nil {
			job.Handler = cluster.Succeed
		}
		if rule, has := rules[job.Name]; has {
			var err error
			job, err = depend.Apply(sched, job, rule)
			c.RequireNoError(err)
		}
		c.RequireNoError(sched.Register(job))
	}
}

func (c *testCluster) startInstance(config shardjob.Config, rules rules, jobs ...shardjob.Job) *shardjobtest.Instance {
	c.T.Helper()
	in := c.Prepare(config)
	c.registerJobs(in.Scheduler, rules, jobs...)
	in.Start(context.Background())
	return in
}

func (c *testCluster) submitTrigger(job string, fire time.Time) admin.Request {
	c.T.Helper()
	return c.SendTrigger(job, admin.TriggerOptions{FireTime: fire, Beside: true})
}

// requireOutcomeMessage waits for request to end, and requires state and a message that contains text.
func (c *testCluster) requireOutcomeMessage(request admin.Request, state admin.State, text string) admin.Outcome {
	c.T.Helper()
	outcome := c.RequireOutcome(request, state)
	if !strings.Contains(outcome.Message, text) {
		c.T.Fatalf("%s ended with the message %q, want %q in it", request.Job, outcome.Message, text)
	}
	return outcome
}

// waitForWaitReason waits until n runs of job have text in their wait reason, and returns one of them.
func (c *testCluster) waitForWaitReason(job string, n int, text string) (run admin.Run) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, job+" to wait for "+text, func() error {
		runs, err := c.Admin.Runs(c.T.Context(), job, admin.Query{States: []admin.State{admin.Waiting}})
		found := 0
		for _, r := range runs {
			if strings.Contains(r.Message, text) && strings.Contains(r.Message, ", until ") {
				run, found = r, found+1
			}
		}
		if found != n {
			return fmt.Errorf("its waiting runs are %+v; error %w", runs, err)
		}
		return nil
	})
	return run
}

func marchDate(n, hour int) time.Time { return time.Date(2026, 3, n, hour, 0, 0, 0, time.UTC) }

func TestMatchingUsesTheScheduledDateInTheWaitingJobsZone(t *testing.T) {
	c := newTestCluster(t)
	const zone = "Pacific/Kiritimati"
	local := func(n, hour int) time.Time { return marchDate(n, hour).Add(-14 * time.Hour) }
	c.startInstance(shardjob.Config{}, rules{"D": {Condition: depend.On("U").AnyIn(depend.Today)}},
		shardjob.Job{Name: "U", TimeZone: zone}, shardjob.Job{Name: "D", TimeZone: zone})
	// In UTC, U of day 1 is on the date of D of day 2, and not on that of D of day 1.
	first, second := c.submitTrigger("D", local(1, 6)), c.submitTrigger("D", local(2, 6))
	c.waitForWaitReason("D", 2, "a fire of U")
	c.requireOutcomeMessage(c.submitTrigger("U", local(1, 20)), admin.Succeeded, "")
	c.requireOutcomeMessage(first, admin.Succeeded, "")
	c.waitForWaitReason("D", 1, "a fire of U from 2026-03-02T00:00:00+14:00 to before 2026-03-03T00:00:00+14:00")
	c.submitTrigger("U", local(2, 20))
	c.requireOutcomeMessage(second, admin.Succeeded, "")
}

func TestTheFinalOutcomeOfAllItemsCountsAndWaitingHoldsNoSlot(t *testing.T) {
	c := newTestCluster(t)
	var broken atomic.Bool
	broken.Store(true)
	c.startInstance(shardjob.Config{MaxConcurrent: 1}, rules{"down": {Condition: depend.On("up")}},
		shardjob.Job{Name: "down", Shards: 4},
		shardjob.Job{Name: "up", Shards: 3, Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && broken.Load() {
				return errors.New("broken")
			}
			return nil
		}})
	rerun := func(of admin.Request, all bool, want admin.State) {
		request, err := c.Admin.Rerun(t.Context(), "up", admin.RerunOptions{Request: of.ID, All: all})
		c.RequireNoError(err)
		c.requireOutcomeMessage(request, want, "")
	}
	up := c.submitTrigger("up", marchDate(1, 0))
	c.requireOutcomeMessage(up, admin.Failed, "broken")
	down := c.submitTrigger("down", marchDate(1, 0))
	c.waitForWaitReason("down", 4, "the success of up at 2026-03-01T00:00:00Z")
	broken.Store(false)
	rerun(up, false, admin.Succeeded)
	c.requireOutcomeMessage(down, admin.Succeeded, "")

	broken.Store(true)
	rerun(up, true, admin.Failed)
	c.submitTrigger("down", marchDate(1, 0))
	c.waitForWaitReason("down", 4, "the success of up")
}

func TestAllOfAWindowAndOr(t *testing.T) {
	c := newTestCluster(t)
	rule := depend.Rule{Condition: depend.And(depend.On("hourly").AllIn(depend.Yesterday), depend.Or(depend.On("absent"), depend.On("rates")))}
	c.startInstance(shardjob.Config{}, rules{"report": rule}, shardjob.Job{Name: "report"}, shardjob.Job{Name: "rates"}, shardjob.Job{Name: "hourly", Cron: "@hourly", Shards: 2})
	backfill := func(from, through time.Time) {
		request, err := c.Admin.Backfill(t.Context(), "hourly", admin.BackfillOptions{From: from, Through: through, Parallel: 8})
		c.RequireNoError(err)
		c.requireOutcomeMessage(request, admin.Succeeded, "")
	}
	backfill(marchDate(1, 0), marchDate(1, 11))
	backfill(marchDate(1, 13), marchDate(2, 3))
	report := c.submitTrigger("report", marchDate(2, 6))
	c.waitForWaitReason("report", 1, "[there is no such job] or rates at")
	c.submitTrigger("rates", marchDate(2, 6))
	c.waitForWaitReason("report", 1, "all fires of hourly from 2026-03-01T00:00:00Z to before 2026-03-02T00:00:00Z, until")
	backfill(marchDate(1, 12), marchDate(1, 12))
	c.requireOutcomeMessage(report, admin.Succeeded, "")
}

func TestAFrequentJobIsFollowedFireByFire(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		var ran sync.Map
		var followed atomic.Int32
		c.startInstance(shardjob.Config{}, nil, shardjob.Job{Name: "up", Cron: "* * * * * *", Misfire: shardjob.MisfireRunAll, Handler: func(_ context.Context, s *shardjob.Shard) error {
			ran.Store(s.FireTime, true)
			return nil
		}})
		// Each wait would be superseded if it lasted until up's buffered successes were written to a page.
		c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up"), Supersede: true}},
			shardjob.Job{Name: "down", Cron: "* * * * * *", Handler: func(_ context.Context, s *shardjob.Shard) error {
				if _, ok := ran.Load(s.FireTime); !ok {
					t.Errorf("the fire at %v ran before up's", s.FireTime)
				}
				if _, ok := ran.Load(s.FireTime.Add(time.Second)); !ok && s.LastSuccess.Equal(s.FireTime.Add(-time.Second)) {
					followed.Add(1)
				}
				return nil
			}})
		testbed.WaitUntil(t, "fires in a row", func() bool { return followed.Load() >= 3 })
	})
}

func TestAWaitKeepsItsDeadlineAfterAFailover(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		var calls atomic.Int32
		jobs := []shardjob.Job{
			{Name: "up"},
			{Name: "long-wait", AtMostOnce: true, Handler: func(context.Context, *shardjob.Shard) error { calls.Add(1); return nil }},
			{Name: "short-wait", Retry: shardjob.Retry{Max: 3}},
		}
		all := rules{"long-wait": {Condition: depend.On("up")}, "short-wait": {Condition: depend.On("never"), Timeout: 6 * time.Second}}
		first := c.startInstance(shardjob.Config{LeaseTTL: cluster.ShortTTL}, all, jobs...)
		longWait := c.submitTrigger("long-wait", marchDate(1, 0))
		reason := c.waitForWaitReason("long-wait", 1, "up").Message
		shortWait := c.submitTrigger("short-wait", marchDate(1, 0))
		c.waitForWaitReason("short-wait", 1, "never")
		first.Crash()
		second := c.startInstance(shardjob.Config{}, all, jobs...)

		outcome := c.requireOutcomeMessage(shortWait, admin.TimedOut, "timed out after 6s of waiting for the success of never")
		runs, err := c.Admin.Runs(t.Context(), "short-wait", admin.Query{})
		if err != nil || len(runs) != 1 || runs[0].Attempts != 1 || outcome.Ended.Sub(shortWait.Created) < 6*time.Second {
			t.Errorf("the runs are %+v, %v", runs, err)
		}
		// The reason ends with the deadline, which would be later if the wait had restarted.
		testbed.WaitUntil(t, "the takeover", func() bool { return c.waitForWaitReason("long-wait", 1, reason).Instance == second.ID })
		c.submitTrigger("up", marchDate(1, 0))
		if c.requireOutcomeMessage(longWait, admin.Succeeded, ""); calls.Load() != 1 {
			t.Errorf("the handler was called %d times", calls.Load())
		}
	})
}

func TestANewerFireSupersedesAWaitingOne(t *testing.T) {
	c := newTestCluster(t)
	rule := depend.Rule{Condition: depend.On("up"), Supersede: true}
	c.startInstance(shardjob.Config{}, rules{"manual": rule, "scheduled": rule},
		shardjob.Job{Name: "up"}, shardjob.Job{Name: "manual", Shards: 2}, shardjob.Job{Name: "scheduled", Cron: "* * * * * *"})
	older := c.submitTrigger("manual", marchDate(1, 0))
	c.waitForWaitReason("manual", 2, "up")
	newer := c.submitTrigger("manual", marchDate(2, 0))
	c.requireOutcomeMessage(older, admin.Skipped, "superseded by the fire at 2026-03-02T00:00:00Z")
	c.submitTrigger("up", marchDate(2, 0))
	c.requireOutcomeMessage(newer, admin.Succeeded, "")

	testbed.WaitUntil(t, "a scheduled fire to be superseded by the next", func() bool {
		runs, err := c.Admin.Runs(t.Context(), "scheduled", admin.Query{States: []admin.State{admin.Skipped}})
		c.RequireNoError(err)
		return len(runs) > 0 && strings.Contains(runs[0].Message, "superseded by the fire at "+runs[0].FireTime.Add(time.Second).Format(time.RFC3339))
	})
}

func TestACycleAcrossServicesFailsTheRunWithItsPath(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, rules{"a": {Condition: depend.On("b")}}, shardjob.Job{Name: "a"})
	c.startInstance(shardjob.Config{}, rules{"b": {Condition: depend.On("c")}, "c": {Condition: depend.On("a")}}, shardjob.Job{Name: "b"}, shardjob.Job{Name: "c"})
	c.requireOutcomeMessage(c.submitTrigger("a", marchDate(1, 0)), admin.Failed, "a -> b -> c -> a")
}

func TestTrimmingNeverMakesAMetDependencyLookUnmet(t *testing.T) {
	c := newTestCluster(t)
	var broken atomic.Bool
	broken.Store(true)
	up := shardjob.Job{Name: "up", Cron: "@hourly", Shards: 2, History: 1, Handler: func(_ context.Context, s *shardjob.Shard) error {
		if s.Item == 1 && s.FireTime.Equal(marchDate(2, 5)) && broken.Load() {
			return errors.New("broken")
		}
		return nil
	}}
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up").AllIn(depend.Today)}}, up, shardjob.Job{Name: "down"})
	request, err := c.Admin.Backfill(t.Context(), "up", admin.BackfillOptions{From: marchDate(1, 0), Through: marchDate(3, 5)})
	c.RequireNoError(err)
	c.requireOutcomeMessage(request, admin.Failed, "broken")
	testbed.WaitUntil(t, "the ledger to be trimmed", func() bool {
		runs, err := c.Admin.Runs(t.Context(), "up", admin.Query{Limit: 1000, FireTime: marchDate(2, 5)})
		c.RequireNoError(err)
		return len(runs) == 0
	})
	c.requireOutcomeMessage(c.submitTrigger("down", marchDate(1, 0)), admin.Succeeded, "")
	second := c.submitTrigger("down", marchDate(2, 0))
	c.waitForWaitReason("down", 1, "all fires of up")
	broken.Store(false)
	c.Trigger("up", admin.TriggerOptions{FireTime: marchDate(2, 5), Items: []int{1}})
	c.requireOutcomeMessage(second, admin.Succeeded, "")
}

func TestStepsWaitAndAreWaitedFor(t *testing.T) {
	c := newTestCluster(t)
	in := c.Prepare(shardjob.Config{Logger: testbed.NewLog(t).Logger})
	c.registerJobs(in.Scheduler, rules{"audit": {Condition: depend.And(depend.On("nightly.load").AllIn(depend.Today), depend.On("nightly").AnyIn(depend.Today))}},
		shardjob.Job{Name: "audit"}, shardjob.Job{Name: "load"})
	step, err := depend.Apply(in.Scheduler, shardjob.Job{Name: "load", Handler: cluster.Succeed}, depend.Rule{Condition: depend.On("load").AnyIn(depend.Today)})
	c.RequireNoError(err)
	c.RequireNoError(workflow.Register(in.Scheduler, workflow.Workflow{
		Name: "nightly", Cron: "0 10,22 * * *", TimeZone: "Asia/Tokyo", Steps: []workflow.Step{{Job: step}},
	}))
	in.Start(context.Background())

	audit, first := c.submitTrigger("audit", marchDate(1, 0)), c.submitTrigger("nightly", marchDate(1, 1))
	c.waitForWaitReason("nightly.load", 1, "a fire of load from 2026-03-01T00:00:00+09:00")
	c.submitTrigger("load", marchDate(1, 0))
	c.requireOutcomeMessage(first, admin.Succeeded, "")
	c.waitForWaitReason("audit", 1, "all fires of nightly.load from 2026-03-01T00:00:00Z to before 2026-03-02T00:00:00Z, until")
	c.submitTrigger("nightly", marchDate(1, 13))
	c.requireOutcomeMessage(audit, admin.Succeeded, "")
}

// rpcCounter counts the watches and the reads whose first key has prefix.
type rpcCounter struct {
	grpc.ClientStream
	prefix         string
	watches, reads *atomic.Int32
}

func (s rpcCounter) SendMsg(m any) error {
	if watch, ok := m.(*pb.WatchRequest); ok && len(watch.GetCreateRequest().GetRangeEnd()) > 0 && strings.HasPrefix(string(watch.GetCreateRequest().Key), s.prefix) {
		s.watches.Add(1)
	}
	return s.ClientStream.SendMsg(m)
}

func (s rpcCounter) newClient(t *testing.T) *clientv3.Client {
	return testbed.GetSharedEtcd(t).NewClient(t,
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, cc, method, opts...)
			return rpcCounter{stream, s.prefix, s.watches, s.reads}, err
		}),
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if read, ok := req.(*pb.RangeRequest); ok && strings.HasPrefix(string(read.Key), s.prefix) {
				s.reads.Add(1)
			}
			return call(ctx, method, req, reply, cc, opts...)
		}))
}

func TestAProcessHasOneWatchOfAnUpstreamJobAndDoesNotPoll(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, nil, shardjob.Job{Name: "up"})
	testbed.WaitUntil(t, "the first instance to lead", func() bool { return c.CountKeys("leader/") == 1 }) // a leader reads every ledger
	s := rpcCounter{prefix: c.Key("execution/up/"), watches: new(atomic.Int32), reads: new(atomic.Int32)}
	sched, err := shardjob.New(shardjob.Config{Etcd: s.newClient(t), Namespace: c.Namespace, LeaseTTL: c.Defaults.LeaseTTL, Logger: testbed.NewLog(t).Logger})
	c.RequireNoError(err)
	rule := depend.Rule{Condition: depend.On("up")}
	c.registerJobs(sched, rules{"a": rule, "b": rule}, shardjob.Job{Name: "a", Shards: 20}, shardjob.Job{Name: "b", Shards: 20})
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = sched.Run(t.Context()) }) // it returns nil when the test ends
	testbed.WaitUntilNoError(t, "the scheduler", sched.Ready)

	a, b := c.submitTrigger("a", marchDate(9, 0)), c.submitTrigger("b", marchDate(9, 0))
	c.waitForWaitReason("a", 20, "up")
	c.waitForWaitReason("b", 20, "up")
	// A wait reason can appear before the ledger is loaded, but a met condition cannot.
	c.requireOutcomeMessage(c.submitTrigger("up", marchDate(10, 0)), admin.Succeeded, "")
	c.requireOutcomeMessage(c.submitTrigger("a", marchDate(10, 0)), admin.Succeeded, "")
	reads := s.reads.Load()
	for n := range 8 {
		c.requireOutcomeMessage(c.submitTrigger("up", marchDate(n+1, 0)), admin.Succeeded, "")
	}
	readsWhileUnmet := s.reads.Load() // a condition that looks met is confirmed with a read
	c.submitTrigger("up", marchDate(9, 0))
	c.requireOutcomeMessage(a, admin.Succeeded, "")
	c.requireOutcomeMessage(b, admin.Succeeded, "")
	if s.watches.Load() != 1 || reads == 0 || readsWhileUnmet != reads {
		t.Errorf("%d watches; %d reads before the wait and %d after", s.watches.Load(), reads, readsWhileUnmet)
	}
}
