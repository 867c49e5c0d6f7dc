package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow"
)

// elementRecorder records the elements for which its handler is called. Each element in failing fails.
type elementRecorder struct {
	mu       sync.Mutex
	elements []string
	failing  []string
}

func (r *elementRecorder) handle(ctx context.Context, s *shardjob.Shard) error {
	text := workflow.InputOf(ctx).Task.Text()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.elements = append(r.elements, text); slices.Contains(r.failing, text) {
		return errors.New("injected failure")
	}
	return s.SetOutput([]byte(text + "\n"))
}

// assertElements compares the sorted elements since the last call with want, and sets the failing ones.
func (r *elementRecorder) assertElements(t *testing.T, want string, failing ...string) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if got := strings.Join(slices.Sorted(slices.Values(r.elements)), " "); got != want {
		t.Errorf("the elements are %q, want %q", got, want)
	}
	r.elements, r.failing = nil, failing
}

func newForEachStep(handler shardjob.Handler, after string) workflow.Step {
	return workflow.Step{Name: "each", Shards: 3, Handler: handler, After: []string{after}, ForEach: "list"}
}

func assertStepOutput(t *testing.T, step admin.StepRun, want string) {
	t.Helper()
	if got := string(step.Outputs[0]); got != want || len(step.Outputs) > 1 {
		t.Errorf("the outputs of step %s are %.200v (%s: %s), want %q on item 0", step.Name, step.Outputs, step.State, step.Message, want)
	}
}

func TestForEachOutputsResultsInOrder(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		var recorder elementRecorder
		c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("list", outputParameter), c.newStep("between", nil, "list"), newForEachStep(recorder.handle, "between")))
		run := c.runWorkflow("w", `["a<b", 12345678901234567890, {"k": [1]}, "", null, "007"]`+"\n")
		assertStepOutput(t, run.Steps[2], `["a<b",12345678901234567890,{"k":[1]},null,null,"007"]`)
		recorder.assertElements(t, ` 007 12345678901234567890 a<b null {"k":[1]}`)
		for _, parameter := range []string{"[]", "skip"} {
			assertStepOutput(t, c.runWorkflow("w", parameter).Steps[2], "[]")
		}
		for parameter, want := range map[string]string{"": "has no output", "null": "is not a JSON array", `{"a":1}`: "is not a JSON array", "[1,": "is not a JSON array"} {
			run := c.runWorkflow("w", parameter)
			c.assertRunState(run, "failed: list=succeeded between=succeeded each=failed")
			assertContains(t, run.Message, want)
		}
		assertContains(t, c.RequireOutcome(c.SendTrigger("w.each", admin.TriggerOptions{}), admin.Failed).Message, "trigger its workflow")
		recorder.assertElements(t, "")
	})
}

func TestForEachJoinsArraysAndAppliesSettingsToEachElement(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		list := c.newStep("list", func(_ context.Context, s *shardjob.Shard) error {
			return s.SetOutput(fmt.Appendf(nil, "[%d,%d]", 2*s.Item, 2*s.Item+1))
		})
		each := newForEachStep(func(ctx context.Context, s *shardjob.Shard) error {
			in := workflow.InputOf(ctx)
			element, err := in.DecodeTask[int]()
			if err != nil {
				return err
			}
			if element%2 == 1 && s.Attempt == 1 {
				<-ctx.Done()
				return ctx.Err()
			}
			return s.SetOutput(fmt.Append(nil, s.Parameter, in.Task.Index, ":", s.Attempt))
		}, "list")
		list.Shards, each.Shards, each.Timeout, each.Retry = 2, 1, time.Second, shardjob.Retry{Max: 1}
		c.startInstance(shardjob.Config{}, newWorkflow("w", list, each))
		assertStepOutput(t, c.runWorkflow("w", "p").Steps[1], `["p0:1","p1:2","p2:1","p3:2"]`)
	})
}

func TestResumeRepeatsFailedElementsUnlessArrayChanged(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		var output atomic.Pointer[string]
		output.Store(new(`["a","b","c"]`))
		recorder := elementRecorder{failing: []string{"b"}}
		c.startInstance(shardjob.Config{}, newWorkflow("w", c.newStep("list", newVariableOutputHandler(&output)), newForEachStep(recorder.handle, "list")))
		first := c.runWorkflow("w", "")
		c.assertRunState(first, "failed: list=succeeded each=failed")
		recorder.assertElements(t, "a b c", "b")

		c.resumeRun(first)
		recorder.assertElements(t, "b", "b")
		c.rerunStep(first.Steps[0]) // with the same output
		c.resumeRun(first)
		recorder.assertElements(t, "b", "d")

		output.Store(new(`["a","d"]`))
		c.rerunStep(first.Steps[0])
		c.resumeRun(first)
		recorder.assertElements(t, "a d")

		c.RequireNoError(c.Admin.SetShards(c.Ctx, "w.each", 2))
		c.WaitForJob("w.each", func(job admin.Job) bool { return job.Count == 2 })
		assertStepOutput(t, c.resumeRun(first).Steps[1], `["a","d"]`)
		recorder.assertElements(t, "d")
	})
}

func TestForEachFailsPastOutputLimitOnlyIfResultsCanBeRead(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		list, each := c.newStep("list", outputParameter), newForEachStep(newOutputHandler(strings.Repeat("x", 15<<10)), "list")
		called := newWorkflow("called", list, each)
		called.Output = "each"
		c.startInstance(shardjob.Config{}, newWorkflow("leaf", list, each), newWorkflow("parent", list, each, c.newStep("reduce", nil, "each")), called)
		c.assertRunState(c.runWorkflow("parent", "[1,2]"), "succeeded: list=succeeded each=succeeded reduce=succeeded")
		for _, name := range []string{"parent", "called"} {
			assertContains(t, c.runWorkflow(name, "[1,2,3]").Message, "all 3 tasks succeeded, but their outputs have 46090 bytes")
		}
		run := c.runWorkflow("leaf", "[1,2,3]")
		c.assertRunState(run, "succeeded: list=succeeded each=succeeded")
		assertStepOutput(t, run.Steps[1], "")
	})
}

func TestStepsInheritDates(t *testing.T) {
	runInMemory(t, func(t *testing.T, c *testCluster) {
		each := newForEachStep(func(ctx context.Context, s *shardjob.Shard) error {
			date, err := s.Date(workflow.InputOf(ctx).Task.Text())
			return errors.Join(err, s.SetOutput([]byte(date)))
		}, "list")
		each.Dates = map[string]shardjob.Date{"own": {Offset: "yesterday", Format: "yyyyMM"}}
		w := newWorkflow("w", c.newStep("list", newOutputHandler(`["day","own"]`)), each)
		w.Dates = map[string]shardjob.Date{"day": {Offset: "yesterday"}, "own": {}}
		c.startInstance(shardjob.Config{}, w)
		run := c.waitForRun(c.SendTrigger("w", admin.TriggerOptions{FireTime: time.Date(1999, time.March, 1, 2, 0, 0, 0, time.UTC)}))
		assertStepOutput(t, run.Steps[1], `["1999-02-28",199902]`)
	})
}
