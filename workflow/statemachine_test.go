package workflow

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

func newRandomRun(t *testing.T, random *rand.Rand) *workflowstore.Run {
	w := Workflow{OnFailure: []Policy{Continue, End}[random.IntN(2)]}
	for i := range 1 + random.IntN(15) {
		step := Step{Name: fmt.Sprint(i), Handler: func(context.Context, *shardjob.Shard) error { return nil }}
		step.When = []When{OnFailure, Always, "", "", "", "", OnSuccess}[random.IntN(7)]
		for range min(i, random.IntN(4)) {
			step.After = append(step.After, fmt.Sprint(random.IntN(i)))
		}
		if len(step.After) > 0 && random.IntN(4) == 0 {
			source, _ := strconv.Atoi(step.After[0])
			step.If = Condition{Step: step.After[0], Output: "yes"}
			if grandparents := w.Steps[source].After; len(grandparents) > 0 && random.IntN(2) == 0 {
				step.If.Step = grandparents[0]
			}
		}
		w.Steps = append(w.Steps, step)
	}
	random.Shuffle(len(w.Steps), func(i, j int) { w.Steps[i], w.Steps[j] = w.Steps[j], w.Steps[i] })
	graph, err := w.buildGraph()
	if err == nil {
		err = graph.Check()
	}
	if err != nil {
		t.Fatal(err)
	}
	return &workflowstore.Run{Plan: workflowstore.Plan{Graph: *graph}, Steps: make([]workflowstore.StepRun, len(graph.Steps))}
}

// simulateRun ends the steps of flow in a random order. At random it rebuilds the state machine from the requested
// steps only, as a new driver does. It returns which steps ran.
func simulateRun(t *testing.T, random *rand.Rand, flow *workflowstore.Run, endStates []record.State) (*runStateMachine, map[int]bool) {
	b, ran := newRunStateMachine(flow, ""), map[int]bool{}
	for now := record.Time(1); b.remainingCount > 0; now++ {
		for _, i := range b.stepsToStart {
			if b.Steps[i].State == record.Running {
				continue
			}
			n := &b.nodes[i]
			unmet := slices.ContainsFunc(n.parents, func(p *stepNode) bool { return !p.run.Passed() })
			switch {
			case ran[i] || slices.ContainsFunc(n.parents, func(p *stepNode) bool { return !p.run.HasEnded() }):
				t.Fatalf("step %s starts twice, or before its parents have ended", n.Name)
			case n.If.Step != "" && (!n.conditionSource.run.Passed() || string(n.conditionSource.run.Outputs[0]) != "yes"):
				t.Fatalf("step %s starts on an untaken branch", n.Name)
			case n.When == "" && unmet, n.When == workflowstore.WhenFailure && !unmet:
				t.Fatalf("step %s starts against its condition", n.Name)
			case b.firstFailed != nil && flow.Plan.Graph.OnFailure == workflowstore.FailureEnds && n.When == "" && !n.isFailureHandler:
				t.Fatalf("step %s starts after the failure that ends the run", n.Name)
			}
			ran[i] = true
			b.handleRequested(i, workflowstore.StepRun{State: record.Running})
		}
		b.stepsToStart = nil
		running := slices.DeleteFunc(random.Perm(len(b.Steps)), func(i int) bool { return b.Steps[i].State != record.Running })
		if len(running) == 0 {
			t.Fatalf("%d steps are left, and none runs", b.remainingCount)
		}
		end := workflowstore.StepRun{State: endStates[random.IntN(len(endStates))], Ended: now}
		end.Outputs = map[int]record.Bytes{0: record.Bytes([]string{"yes", "no"}[random.IntN(2)])}
		if slices.Contains(b.stepsToStop, running[0]) && random.IntN(2) == 0 {
			end.State = record.Stopped
		}
		if b.handleEnded(running[0], end); random.IntN(4) == 0 {
			for i := range flow.Steps {
				if !ran[i] && !flow.Steps[i].Kept {
					flow.Steps[i] = workflowstore.StepRun{}
				}
			}
			b = newRunStateMachine(flow, "")
		}
	}
	return b, ran
}

func TestRandomGraphsKeepTheInvariants(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 0))
		flow := newRandomRun(t, random)
		first, ran := simulateRun(t, random, flow, []record.State{record.Succeeded, record.Succeeded, record.Succeeded, record.Skipped, record.Failed})
		failed := slices.ContainsFunc(flow.Steps, func(s workflowstore.StepRun) bool { return s.State == record.Failed })
		if failed != (first.describeFailure() != "") {
			t.Fatalf("seed %d: a step failed: %v; the run's failure: %q", seed, failed, first.describeFailure())
		}
		for i, n := range first.nodes {
			if !n.run.HasEnded() || n.When == workflowstore.WhenAlways && n.If.Step == "" && !ran[i] || n.run.State == record.Interrupted && first.findStepRun(n.run.Cause).State != record.Failed {
				t.Fatalf("seed %d: step %s ended as %+v", seed, n.Name, n.run)
			}
		}

		resumed := &workflowstore.Run{Plan: flow.Plan, Steps: getResumedSteps(flow, make([]bool, len(flow.Steps)))}
		_, again := simulateRun(t, random, resumed, []record.State{record.Succeeded})
		for i, n := range first.nodes {
			if !resumed.Steps[i].Passed() || again[i] && ran[i] && n.run.Passed() && n.When == "" && !n.isFailureHandler {
				t.Fatalf("seed %d: step %s was %+v, and after the resume is %+v", seed, n.Name, n.run, resumed.Steps[i])
			}
		}
	}
}

func TestSelectRunsToPrune(t *testing.T) {
	t.Parallel()
	const ok, bad, big = record.Succeeded, record.Failed, maxHistoryBytes / 2
	type run struct {
		fire  record.Time
		state record.State
		bytes int
	}
	for name, c := range map[string]struct {
		runs []run
		want []record.Time // the indexes of the pruned runs
	}{
		"each kind has its own count":         {[]run{{1, bad, 1}, {2, ok, 1}, {3, ok, 1}, {4, ok, 1}}, []record.Time{1}},
		"failed runs get the bytes first":     {[]run{{1, bad, big}, {2, bad, big}, {3, ok, 1}, {4, ok, 1}}, []record.Time{2}},
		"the newest stays however large":      {[]run{{1, bad, 1}, {2, bad, 3 * big}}, []record.Time{0}},
		"a failure goes with what resumed it": {[]run{{1, bad, 1}, {1, ok, 1}, {2, ok, 1}, {3, ok, 1}}, []record.Time{0, 1}},
	} {
		var heads []*workflowstore.Head
		for i, r := range c.runs {
			heads = append(heads, &workflowstore.Head{Fire: r.fire, State: r.state, Bytes: r.bytes, Started: record.Time(i)})
		}
		var got []record.Time
		for _, head := range selectRunsToPrune(heads, 2, maxHistoryBytes) {
			got = append(got, head.Started)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: trimmed %d, want %d", name, got, c.want)
		}
	}
}
