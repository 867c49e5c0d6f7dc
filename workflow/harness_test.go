package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/workflow"
)

// testCluster records the handler calls of its steps, with their inputs.
type testCluster struct {
	*cluster.Cluster
	inputs sync.Map // from attemptKey to workflow.Input
}

type attemptKey struct {
	runID  string
	number int
	token  int64
}

func newTestClusterOn(t testing.TB, etcd *clientv3.Client) *testCluster {
	c := &testCluster{Cluster: cluster.NewOn(t, etcd, testbed.NewNamespace(t))}
	c.Defaults.DrainTimeout = 2 * time.Second
	return c
}

func newTestCluster(t *testing.T) *testCluster {
	t.Parallel()
	return newTestClusterOn(t, testbed.NewClient(t))
}

func (c *testCluster) prepareInstance(config shardjob.Config, workflows ...workflow.Workflow) *shardjobtest.Instance {
	c.T.Helper()
	in := c.Prepare(config)
	for _, w := range workflows {
		c.RequireNoError(workflow.Register(in.Scheduler, w))
	}
	return in
}

func (c *testCluster) startInstance(config shardjob.Config, workflows ...workflow.Workflow) *shardjobtest.Instance {
	c.T.Helper()
	in := c.prepareInstance(config, workflows...)
	in.Start(context.Background())
	return in
}

// startStepService starts an instance that has only the given steps of a workflow.
func (c *testCluster) startStepService(name string, steps ...workflow.Step) *shardjobtest.Instance {
	c.T.Helper()
	in := c.prepareInstance(shardjob.Config{})
	for _, step := range steps {
		c.RequireNoError(workflow.RegisterStep(in.Scheduler, name, step.Job))
	}
	in.Start(context.Background())
	return in
}

// newStep returns a step whose calls are recorded. With a nil handler it succeeds.
func (c *testCluster) newStep(name string, handler shardjob.Handler, after ...string) workflow.Step {
	recorded := c.Recorder.WrapHandler(handler)
	return workflow.Step{Name: name, After: after, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		c.inputs.Store(attemptKey{s.RunID(), s.Attempt, s.Token}, workflow.InputOf(ctx))
		return recorded(ctx, s)
	}}
}

func (c *testCluster) getInput(a *journal.Attempt) workflow.Input {
	input, _ := c.inputs.Load(attemptKey{a.RunID, a.Number, a.Token})
	return input.(workflow.Input)
}

func newRemoteStep(name string, after ...string) workflow.Step {
	return workflow.Step{Name: name, After: after, Remote: true}
}

func newCallStep(name, child string, after ...string) workflow.Step {
	return workflow.Step{Name: name, After: after, Workflow: child}
}

func withWhen(w workflow.When, step workflow.Step) workflow.Step {
	step.When = w
	return step
}

func newWorkflow(name string, steps ...workflow.Step) workflow.Workflow {
	return workflow.Workflow{Name: name, Steps: steps}
}

func newOutputHandler(text string) shardjob.Handler {
	return func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(text)) }
}

// waitForStop waits until job's first call has returned with ErrStopped.
func (c *testCluster) waitForStop(job string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, job+" to be stopped", func() bool { return errors.Is(c.Attempts().ForJob(job)[0].Cause, shardjob.ErrStopped) })
}

// assertCallCounts compares the handler call counts with want, formatted as "job=n job=n" in name order.
func (c *testCluster) assertCallCounts(want string) {
	c.T.Helper()
	counts := map[string]int{}
	for _, call := range c.Attempts() {
		counts[call.Job]++
	}
	var got []string
	for _, job := range slices.Sorted(maps.Keys(counts)) {
		got = append(got, fmt.Sprintf("%s=%d", job, counts[job]))
	}
	if got := strings.Join(got, " "); got != want {
		c.T.Errorf("calls are %q, want %q", got, want)
	}
}

func (c *testCluster) submitRerun(name string, options admin.RerunOptions) admin.Request {
	c.T.Helper()
	return c.Must(c.Admin.Rerun(c.Ctx, name, options))
}

// waitForRun waits for request to end, and returns its run.
func (c *testCluster) waitForRun(request admin.Request) admin.WorkflowRun {
	c.T.Helper()
	c.WaitForOutcome(request)
	run, err := c.Admin.WorkflowRun(c.Ctx, request.Job, admin.WorkflowQuery{ID: record.RunID(request.Job, record.At(request.FireTime), 0, request.ID)})
	c.RequireNoError(err)
	return run
}

func (c *testCluster) runWorkflow(name, parameter string) admin.WorkflowRun {
	c.T.Helper()
	return c.waitForRun(c.SendTrigger(name, admin.TriggerOptions{Parameter: parameter}))
}

// formatRun formats run as "state: step=state step=state(cause) step=state[wait reason]".
func formatRun(run admin.WorkflowRun) string {
	text := string(run.State) + ":"
	for _, step := range run.Steps {
		text += fmt.Sprintf(" %s=%s", step.Name, step.State)
		if step.Kept {
			text += "(kept)"
		}
		if step.Cause != "" {
			text += "(" + step.Cause + ")"
		}
		if step.WaitsFor != "" {
			text += "[" + step.WaitsFor + "]"
		}
	}
	return text
}

func (c *testCluster) assertRunState(run admin.WorkflowRun, want string) {
	c.T.Helper()
	if got := formatRun(run); got != want {
		c.T.Errorf("the run is\n%s (%s), want\n%s", got, run.Message, want)
	}
}

// waitForRunState waits until formatRun returns want for request's run.
func (c *testCluster) waitForRunState(request admin.Request, want string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, want, func() error {
		run, err := c.Admin.WorkflowRun(c.Ctx, request.Job, admin.WorkflowQuery{Request: request.ID})
		if err == nil && formatRun(run) != want {
			err = errors.New(formatRun(run))
		}
		return err
	})
}

func (c *testCluster) waitForHolder(job string) (id string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "a holder of "+job, func() bool {
		items, err := c.Admin.Items(c.Ctx, job)
		c.RequireNoError(err)
		id = items[0].Holder
		return id != ""
	})
	return id
}

// listKeys returns the namespace's keys that contain text, except for the audit log, which outlives a job.
func (c *testCluster) listKeys(text string) []string {
	c.T.Helper()
	var keys []string
	for _, kv := range c.GetKeys("", clientv3.WithPrefix(), clientv3.WithKeysOnly()).Kvs {
		if key := string(kv.Key); strings.Contains(key, text) && !strings.HasPrefix(key, c.Key("audit/log/")) {
			keys = append(keys, key)
		}
	}
	return keys
}

func assertContains(t testing.TB, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%q does not contain %q", got, want)
	}
}
