package workflow

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// capabilityBranches is required by a workflow that has a Condition, which an older driver would ignore.
const capabilityBranches = "branches"

// Condition makes a step a branch, which runs only if an earlier step, its source, has a given output.
//
// If steps test two or more values of one source, its output must be one of them, or the source fails. It also fails
// if its items have different outputs. A source that returns [shardjob.Skip] takes no branch.
type Condition struct {
	// Step names the source, which must be an ancestor through [Step.After].
	Step string
	// Output is the expected value, and must not be empty. Both it and the source's output are compared without
	// surrounding white space, and a JSON string without its quotes.
	Output string
}

// decodeText returns data without surrounding white space, and the contents of a JSON string.
func decodeText(data []byte) string {
	data = bytes.TrimSpace(data)
	var text string
	if len(data) > 0 && data[0] == '"' && json.Unmarshal(data, &text) == nil {
		return text
	}
	return string(data)
}

func (c Condition) validate() error {
	switch {
	case c == Condition{}:
	case c.Step == "":
		return newFieldError("If", "it needs the step whose output is compared with %.100q", c.Output)
	case decodeText([]byte(c.Output)) == "":
		return newFieldError("If", "it needs the output of step %q for which this step runs", c.Step)
	}
	return nil
}

// validateSources returns an error for each If and ForEach that names no ancestor of its step.
func validateSources(graph *workflowstore.Graph) error {
	var errs []error
	for _, step := range graph.Steps {
		checkSource := func(field, source string) {
			isSource := func(s workflowstore.Step) bool { return s.Name == source }
			switch {
			case source == "" || slices.Contains(step.After, source):
			case !slices.ContainsFunc(graph.Steps, isSource):
				errs = append(errs, fmt.Errorf("step %q: %w", step.Name, newFieldError(field, "there is no step %q", source)))
			case !slices.ContainsFunc(graph.Ancestors(step.Name), isSource):
				errs = append(errs, fmt.Errorf("step %q: %w", step.Name, newFieldError(field, "step %q does not come before this one; add it to After", source)))
			}
		}
		checkSource("If", step.If.Step)
		checkSource("ForEach", step.ForEach)
	}
	return errors.Join(errs...)
}

// getBranchValue returns the value on which the items of n agree, or "" if none has an output.
func (n *stepNode) getBranchValue() (string, error) {
	value, firstItem := "", 0
	for _, item := range slices.Sorted(maps.Keys(n.run.Outputs)) {
		switch text := decodeText(n.run.Outputs[item]); {
		case value == "":
			value, firstItem = text, item
		case text != "" && text != value:
			return "", fmt.Errorf("its output selects a branch, but is %.100q on item %d and %.100q on item %d", value, firstItem, text, item)
		}
	}
	return value, nil
}

// checkBranchValue returns an error if n is the source of a Condition, and its output cannot select a branch.
func (n *stepNode) checkBranchValue() error {
	if len(n.testedValues) == 0 {
		return nil
	}
	value, err := n.getBranchValue()
	if _, isTested := n.testedValues[value]; err != nil || isTested || len(n.testedValues) == 1 || n.run.State == record.Skipped {
		return err
	}
	var expected []string
	for _, tested := range slices.Sorted(maps.Keys(n.testedValues)) {
		expected = append(expected, fmt.Sprintf("%.100q", tested))
	}
	return fmt.Errorf("its output %.100q matches no branch; to take none, skip the step; expected one of %s", value, strings.Join(expected, ", "))
}

// failOnInvalidOutput turns a passed step into a failed one if checkBranchValue fails, and reports whether it did.
func (n *stepNode) failOnInvalidOutput() bool {
	if !n.run.Passed() {
		return false
	}
	err := n.checkBranchValue()
	if err != nil {
		n.run.State, n.run.Reason, n.run.Message = record.Failed, workflowstore.ReasonInvalidOutput, record.TruncateText(err.Error(), record.MaxMessage)
	}
	return err != nil
}

// describeUnmetCondition returns why n's Condition does not hold, or "" if it holds or there is none.
func (n *stepNode) describeUnmetCondition() string {
	source := n.conditionSource
	if source == nil {
		return ""
	}
	value, _ := source.getBranchValue() // after an error the source has failed
	switch {
	case value == n.If.Output:
		return ""
	case source.run.Reason == workflowstore.ReasonNotChosen: // InitialStepRuns allows that only for a step in Call.From
		return ""
	case value == "" && source.run.State == record.Skipped:
		return fmt.Sprintf("step %q was skipped, so its output is not %.100q", source.Name, n.If.Output)
	}
	return fmt.Sprintf("the output of step %q is %.100q, not %.100q", source.Name, value, n.If.Output)
}

// isUnneeded reports whether n was skipped because its condition or its When, or that of its parents, did not hold.
func (n *stepNode) isUnneeded() bool {
	return n.run.Reason == workflowstore.ReasonNoFailure || n.run.Reason == workflowstore.ReasonConditionNotMet
}
