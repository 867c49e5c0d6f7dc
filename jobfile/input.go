package jobfile

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/workflow"
)

// maxOutputBytes stays below the limit on a process's environment, which is at least 1 MiB.
const maxOutputBytes = 512 << 10

// formatOutputFact returns the name of the fact that holds the output of a step's item.
func formatOutputFact(step string, item int) string {
	name := "output_" + strings.ToLower(strings.ReplaceAll(step, "-", "_"))
	if item > 0 {
		return fmt.Sprintf("item_%d_%s", item, name)
	}
	return name
}

// withWorkflowInput passes a step's workflow input to its task as facts. Header size is limited, so an HTTP task
// gets only the outputs of its parents other than arraySteps, and the output that it sends as its body.
func withWorkflowInput(handler shardjob.Handler, owner task.Task, arraySteps []string) shardjob.Handler {
	request, isHTTP := owner.(*httptask.Config)
	return func(ctx context.Context, s *shardjob.Shard) error {
		input, bodyCandidates := workflow.InputOf(ctx), map[string]string{}
		facts := map[string]string{"workflow": input.Workflow, "failed_step": input.Failed, "failed_error": input.Error}
		if input.Task != nil {
			facts["task"], facts["task_index"] = input.Task.Text(), strconv.Itoa(input.Task.Index)
		}
		for name, parent := range input.Parents {
			target := facts
			if isHTTP && slices.Contains(arraySteps, name) {
				target = bodyCandidates
			}
			target[formatOutputFact(name, 0)] = ""
			for item, output := range parent.Outputs {
				target[formatOutputFact(name, item)] = string(output)
			}
		}
		switch {
		case !isHTTP:
			if err := addAncestorOutputs(facts, input, s); err != nil {
				return err
			}
		case strings.Contains(request.BodyFrom, "output_"):
			if err := addAncestorOutputs(bodyCandidates, input, s); err != nil {
				return err
			}
			if body, exists := bodyCandidates[request.BodyFrom]; exists {
				facts[request.BodyFrom] = body
			}
		}
		return handler(task.WithFacts(ctx, facts), s)
	}
}

// addAncestorOutputs adds to facts the outputs of the step's ancestors other than its parents.
func addAncestorOutputs(facts map[string]string, input workflow.Input, s *shardjob.Shard) error {
	outputs, err := input.Outputs()
	size := 0
	for _, name := range slices.Sorted(maps.Keys(outputs)) {
		if _, parent := input.Parents[name]; parent {
			continue
		}
		for item, output := range outputs[name] {
			if fact := formatOutputFact(name, item); bytes.IndexByte(output, 0) >= 0 {
				s.Logger().Warn("an earlier step's output contains a NUL byte and is omitted", "fact", fact)
			} else {
				facts[fact], size = string(output), size+len(fact)+len(output)
			}
		}
	}
	if size > maxOutputBytes {
		return shardjob.NoRetry(fmt.Errorf("the outputs of the step's indirect ancestors total %d bytes, over the limit of %d; pass file names instead of contents", size, maxOutputBytes))
	}
	return err
}
