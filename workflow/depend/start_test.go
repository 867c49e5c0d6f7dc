package depend_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// pipeline records the handler calls of a test's jobs, each as "<job> <day of the fire>", with "/<item>" for a job that
// has several items.
type pipeline struct {
	*testCluster
	rules   rules
	startOn map[string]string

	mu       sync.Mutex
	calls    []string
	handlers map[string]shardjob.Handler // by call; the others succeed
}

func runPipeline(t *testing.T, test func(t *testing.T, p *pipeline)) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) { test(t, &pipeline{testCluster: c}) })
}

// decemberDate is in the month before the fake clock starts.
func decemberDate(day int) time.Time { return time.Date(1999, 12, day, 6, 0, 0, 0, time.UTC) }

const dailyCron = "0 6 * * *"

func failRun(context.Context, *shardjob.Shard) error { return errors.New("injected failure") }

func (p *pipeline) setHandler(call string, handler shardjob.Handler) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.handlers == nil {
		p.handlers = map[string]shardjob.Handler{}
	}
	p.handlers[call] = handler
}

func (p *pipeline) handleRun(ctx context.Context, s *shardjob.Shard) error {
	call := fmt.Sprint(s.Job, " ", s.FireTime.UTC().Day())
	if s.Count > 1 {
		call += fmt.Sprint("/", s.Item)
	}
	p.mu.Lock()
	handler := p.handlers[call]
	p.calls = append(p.calls, call)
	p.mu.Unlock()
	if handler == nil {
		return nil
	}
	return handler(ctx, s)
}

// applyRules returns job with the rule and the upstream job that p has for name.
func (p *pipeline) applyRules(sched *shardjob.Scheduler, name string, job shardjob.Job) shardjob.Job {
	if upstream := p.startOn[name]; upstream != "" {
		job = p.Must(depend.StartOn(sched, job, upstream))
	}
	if rule, has := p.rules[name]; has {
		job = p.Must(depend.Apply(sched, job, rule))
	}
	return job
}

// startService runs an instance. An element of jobs without Steps is a plain job.
func (p *pipeline) startService(jobs ...workflow.Workflow) *shardjobtest.Instance {
	p.T.Helper()
	in := p.Prepare(shardjob.Config{LeaseTTL: 20 * time.Second})
	for _, w := range jobs {
		if w.Job = p.applyRules(in.Scheduler, w.Name, w.Job); w.Steps == nil {
			w.Handler = p.handleRun
			p.RequireNoError(in.Register(w.Job))
			continue
		}
		w.Steps = slices.Clone(w.Steps)
		for i, step := range w.Steps {
			if step.Workflow == "" {
				step.Handler = p.handleRun
				w.Steps[i].Job = p.applyRules(in.Scheduler, w.Name+"."+step.Name, step.Job)
			}
		}
		p.RequireNoError(workflow.Register(in.Scheduler, w))
	}
	in.Start(context.Background())
	return in
}

// takeCalls returns and clears the calls, after ten seconds of the fake clock.
func (p *pipeline) takeCalls() []string {
	time.Sleep(10 * time.Second)
	p.mu.Lock()
	defer p.mu.Unlock()
	calls := p.calls
	p.calls = nil
	return calls
}

// requireCalls requires that the new calls are want, in any order, and returns them in their own.
func (p *pipeline) requireCalls(want ...string) []string {
	p.T.Helper()
	got := p.takeCalls()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		p.T.Fatalf("calls = %q, want %q", got, want)
	}
	return got
}

// requireOrder requires that calls has the elements of sequence in that order.
func (p *pipeline) requireOrder(calls []string, sequence ...string) {
	p.T.Helper()
	if got := slices.DeleteFunc(slices.Clone(calls), func(call string) bool { return !slices.Contains(sequence, call) }); !slices.Equal(got, sequence) {
		p.T.Fatalf("calls = %q, want the order %q", calls, sequence)
	}
}

func (p *pipeline) runFire(job string, day int, want admin.State) {
	p.T.Helper()
	p.RequireOutcome(p.SendTrigger(job, admin.TriggerOptions{FireTime: decemberDate(day)}), want)
}

// requireRun requires that job has a run in state whose message contains text.
func (p *pipeline) requireRun(job string, state admin.State, text string) {
	p.T.Helper()
	runs := p.Must(p.Admin.Runs(p.Ctx, job, admin.Query{}))
	if !slices.ContainsFunc(runs, func(run admin.Run) bool { return run.State == state && strings.Contains(run.Message, text) }) {
		p.T.Fatalf("runs of %s = %+v, want one that is %s with %q", job, runs, state, text)
	}
}

func TestStartOnRunsAChainOnceForEachSuccess(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"b": "a", "c": "b.load", "d": "b"}
		p.startService(workflow.Workflow{Name: "a", Cron: "30 0 0 * * *", Shards: 2})
		p.runFire("a", 1, admin.Succeeded)
		p.startService(workflow.Workflow{Name: "b", Steps: []workflow.Step{{Name: "load"}}}, workflow.Workflow{Name: "c"}, workflow.Workflow{Name: "d"})
		p.requireCalls("a 1/0", "a 1/1") // a success before the first deploy starts nothing

		time.Sleep(20 * time.Second)
		p.requireCalls("a 1/0", "a 1/1", "b.load 1", "c 1", "d 1")
		scheduled := time.Date(2000, 1, 1, 0, 0, 30, 0, time.UTC)
		if runs := p.ReadLedger("c"); len(runs) != 1 || !runs[0].FireTime.Equal(scheduled) {
			t.Fatalf("runs of c = %+v, want one for %v", runs, scheduled)
		}
		p.Must(p.Admin.Rerun(p.Ctx, "a", admin.RerunOptions{FireTime: scheduled, All: true}))
		p.requireCalls("a 1/0", "a 1/1", "b.load 1", "c 1", "d 1")
		p.Must(p.Admin.Backfill(p.Ctx, "a", admin.BackfillOptions{From: decemberDate(3), Through: decemberDate(5)}))
		p.requireCalls("a 4/0", "a 4/1", "b.load 4", "c 4", "d 4", "a 5/0", "a 5/1", "b.load 5", "c 5", "d 5")
	})
}

func TestStartOnNeedsEveryItem(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up", Shards: 2}, workflow.Workflow{Name: "down"})
		p.setHandler("up 1/1", failRun)
		p.runFire("up", 1, admin.Failed)
		p.requireCalls("up 1/0", "up 1/1")
		p.setHandler("up 1/1", nil)
		p.Must(p.Admin.Rerun(p.Ctx, "up", admin.RerunOptions{}))
		p.requireCalls("up 1/1", "down 1")

		p.SendTrigger("up", admin.TriggerOptions{FireTime: decemberDate(2), Items: []int{0}})
		p.requireCalls("up 2/0")
		p.SendTrigger("up", admin.TriggerOptions{FireTime: decemberDate(2), Items: []int{1}})
		p.requireCalls("up 2/1", "down 2")

		p.RequireNoError(p.Admin.SetShards(p.Ctx, "up", 3))
		p.runFire("up", 3, admin.Succeeded)
		p.requireCalls("up 3/0", "up 3/1", "up 3/2", "down 3")
	})
}

func TestStartOnSurvivesDowntimeAndAReplayedLedger(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up", History: 1})
		down := p.startService(workflow.Workflow{Name: "down"})
		p.takeCalls()
		const positionKey = "execution/up/followers/start-on@down"
		oldPosition := string(p.GetKeys(positionKey).Kvs[0].Value)
		p.runFire("up", 1, admin.Succeeded)
		testbed.WaitUntil(t, "the outcome of down", func() bool { return p.CountKeys("execution/down/outcomes/") == 1 })
		down.Crash()
		// The crash precedes the write of the position, and the outcome that reserves the request's ID expires.
		p.PutKey(positionKey, oldPosition)
		p.Must(p.Etcd.Delete(p.Ctx, p.Key("execution/down/outcomes/"), clientv3.WithPrefix()))
		p.runFire("up", 2, admin.Succeeded)
		p.runFire("up", 3, admin.Succeeded)
		time.Sleep(time.Minute)
		p.requireCalls("up 1", "down 1", "up 2", "up 3")
		p.startService(workflow.Workflow{Name: "down"})
		p.requireOrder(p.requireCalls("down 2", "down 3"), "down 2", "down 3")
	})
}

func TestAPauseHoldsStartsAndARevokedSuccessIsSkipped(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up"}, workflow.Workflow{Name: "down"})
		p.RequireNoError(p.Admin.Pause(p.Ctx, "down"))
		for day := 1; day <= 3; day++ {
			p.runFire("up", day, admin.Succeeded)
		}
		p.setHandler("up 2", failRun)
		p.runFire("up", 2, admin.Failed)
		p.requireCalls("up 1", "up 2", "up 3", "up 2")
		p.RequireNoError(p.Admin.Resume(p.Ctx, "down"))
		p.requireOrder(p.requireCalls("down 1", "down 3"), "down 1", "down 3")
		p.requireRun("down", admin.Skipped, "the fire of up at 1999-12-02T06:00:00Z has not succeeded")
	})
}

func TestAFullRequestQueueDelaysStarts(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up"}, workflow.Workflow{Name: "down"})
		p.SendTrigger("down", admin.TriggerOptions{ID: "timed", At: time.Now().Add(time.Hour)})
		value := string(p.GetKeys("requests/down/timed").Kvs[0].Value)
		for i := range registry.MaxAutomaticRequests - 1 {
			p.PutKey(fmt.Sprint("requests/down/copy-", i), value)
		}
		p.runFire("up", 1, admin.Succeeded)
		p.runFire("up", 2, admin.Succeeded)
		p.requireCalls("up 1", "up 2")
		p.Must(p.Admin.Stop(p.Ctx, "down", admin.StopOptions{Request: "timed"}))
		p.requireCalls("down 1", "down 2")
	})
}

func TestLostUpstreamResultsFailARunWithoutCallingTheHandler(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up"})
		down := p.startService(workflow.Workflow{Name: "down"})
		p.takeCalls()
		p.RequireNoError(down.Stop())
		p.runFire("up", 1, admin.Succeeded)
		page := p.GetKeys("execution/up/runs/", clientv3.WithPrefix()).Kvs[0]
		p.PutKey("execution/up/trimmed", fmt.Sprintf(`{"v":1,"rev":%d,"through":"2000-01-01T00:00:10Z"}`, page.ModRevision))
		p.Must(p.Etcd.Delete(p.Ctx, string(page.Key)))
		p.runFire("up", 2, admin.Succeeded)
		p.startService(workflow.Workflow{Name: "down"})
		p.requireCalls("up 1", "up 2", "down 2")
		p.requireRun("down", admin.Failed, "was trimmed before the follower had read it")
		p.requireOutcomeMessage(p.Must(p.Admin.Rerun(p.Ctx, "down", admin.RerunOptions{})), admin.Failed, "backfill this job")
		p.requireCalls()
	})
}

func TestDeletingTheUpstreamJobLosesNoStart(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.startService(workflow.Workflow{Name: "up"})
		down := p.startService(workflow.Workflow{Name: "down"})
		p.takeCalls()
		p.RequireNoError(down.Stop())
		p.runFire("up", 1, admin.Succeeded)
		ctx, cancel := context.WithTimeout(p.Ctx, 5*time.Second)
		defer cancel()
		if err := p.Admin.Delete(ctx, "up"); err == nil || !strings.Contains(err.Error(), "start-on@down") {
			t.Fatalf("Delete = %v, want it to wait for the follower of down", err)
		}
		p.startService(workflow.Workflow{Name: "down"})
		p.requireCalls("up 1", "down 1")
		if count := p.CountKeys("execution/up/"); count != 0 {
			t.Fatalf("the deleted job has %d keys, want 0", count)
		}
		p.startService(workflow.Workflow{Name: "up"})
		p.runFire("up", 2, admin.Succeeded)
		p.requireCalls("up 2", "down 2")
	})
}

func TestRestoringStartOnDoesNotCatchUp(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startService(workflow.Workflow{Name: "up"})
		for day, upstream := range []string{"up", "", "up"} {
			p.startOn = map[string]string{"down": upstream}
			down := p.startService(workflow.Workflow{Name: "down"})
			p.requireCalls()
			p.runFire("up", day+1, admin.Succeeded)
			if calls := p.takeCalls(); slices.Contains(calls, fmt.Sprint("down ", day+1)) != (upstream != "") {
				t.Fatalf("calls with StartOn %q = %q", upstream, calls)
			}
			p.RequireNoError(down.Stop())
		}
	})
}

func TestAStartedRunWaitsForItsRuleAndCountsForAllIn(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"down": "up"}
		p.rules = rules{"down": {Condition: depend.On("rates").AnyIn(depend.Today)}, "report": {Condition: depend.On("down").AllIn(depend.Today)}}
		p.startService(workflow.Workflow{Name: "up", Cron: "0 6,18 * * *"}, workflow.Workflow{Name: "rates"}, workflow.Workflow{Name: "down"}, workflow.Workflow{Name: "report"})
		p.submitTrigger("report", decemberDate(1))
		p.runFire("up", 1, admin.Succeeded)
		p.requireCalls("up 1")
		p.runFire("rates", 1, admin.Succeeded)
		p.requireCalls("rates 1", "down 1")
		p.submitTrigger("up", decemberDate(1).Add(12*time.Hour))
		p.requireOrder(p.requireCalls("up 1", "down 1", "report 1"), "down 1", "report 1")
	})
}

func TestAStartedJobHasTheUpstreamTimeZone(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		const zone = "Pacific/Honolulu" // where each fire is on the day before its UTC date
		p.startOn = map[string]string{"down": "up", "flow": "down"}
		p.rules = rules{"flow.load": {Condition: depend.On("rates").AnyIn(depend.Today)}}
		p.startService(workflow.Workflow{Name: "up", TimeZone: zone}, workflow.Workflow{Name: "rates"}, workflow.Workflow{Name: "down"},
			workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "load"}}})
		for _, call := range []string{"down 2", "flow.load 2"} {
			p.setHandler(call, func(_ context.Context, s *shardjob.Shard) error {
				if s.TimeZone != zone {
					t.Errorf("TimeZone of %s = %q, want %q", s.Job, s.TimeZone, zone)
				}
				return nil
			})
		}
		p.submitTrigger("rates", decemberDate(1).Add(12*time.Hour))
		p.runFire("up", 2, admin.Succeeded)
		p.requireCalls("rates 1", "up 2", "down 2", "flow.load 2")
	})
}

func TestACycleOfStartsAcrossServicesFailsItsRun(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"a": "b", "b": "a"}
		p.startService(workflow.Workflow{Name: "a"})
		p.startService(workflow.Workflow{Name: "b"})
		p.requireOutcomeMessage(p.submitTrigger("a", decemberDate(1)), admin.Failed, "a -> b -> a")
		p.requireCalls()
	})
}

func TestStartOnRefusals(t *testing.T) {
	runPipeline(t, func(t *testing.T, p *pipeline) {
		p.startOn = map[string]string{"b": "a", "c": "b", "caller": "called"}
		p.rules = rules{"a": {Condition: depend.On("c").AnyIn(depend.Today)}}
		in := p.startService(workflow.Workflow{Name: "a"}, workflow.Workflow{Name: "b"})
		sched := in.Scheduler
		p.RequireNoError(sched.Register(shardjob.Job{Name: "poll", FixedDelay: time.Hour, Handler: cluster.Succeed}))
		register := func(job shardjob.Job, upstream string) error {
			job.Handler = cluster.Succeed
			job, err := depend.StartOn(sched, job, upstream)
			if err != nil {
				return err
			}
			return sched.Register(job)
		}
		step := p.Must(depend.StartOn(sched, shardjob.Job{Name: "step", Handler: cluster.Succeed}, "a"))
		caller := workflow.Workflow{Job: p.applyRules(sched, "caller", shardjob.Job{Name: "caller"}), Steps: []workflow.Step{{Name: "call", Workflow: "called"}}}
		_, secondErr := depend.AnnotateStartOn(step, "b")
		for want, err := range map[string]error{
			"c -> b -> a -> c":                     register(shardjob.Job{Name: "c"}, "b"),
			"x -> x":                               register(shardjob.Job{Name: "x"}, "x"),
			"caller -> called -> caller":           workflow.Register(sched, caller),
			"Cron: it cannot be combined with":     register(shardjob.Job{Name: "x", Cron: dailyCron}, "a"),
			`cannot start on job "poll"`:           register(shardjob.Job{Name: "x"}, "poll"),
			"upstream job is empty":                register(shardjob.Job{Name: "x"}, ""),
			`the name "a/b"`:                       register(shardjob.Job{Name: "x"}, "a/b"),
			"set it on the workflow":               workflow.RegisterStep(sched, "flow", step),
			`already starts on "a"`:                secondErr,
			"cannot be combined with StartOn: the": p.Admin.SetCron(p.Ctx, "b", dailyCron),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("error = %v, want %q in it", err, want)
			}
		}
	})
}
