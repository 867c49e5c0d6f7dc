package task_test

import (
	"slices"
	"testing"

	"github.com/shardjob/shardjob/task"
)

func TestACommandDoesNotInheritTheRunnersTraceContext(t *testing.T) {
	t.Setenv("TRACEPARENT", "parent")
	t.Setenv("TRACESTATE", "state")
	t.Setenv("TRACE_LEVEL", "2")
	environment := task.InheritedEnvironment()
	for variable, expected := range map[string]bool{"TRACEPARENT=parent": false, "TRACESTATE=state": false, "TRACE_LEVEL=2": true} {
		if actual := slices.Contains(environment, variable); actual != expected {
			t.Errorf("%s is inherited: %t, expected %t", variable, actual, expected)
		}
	}
}
