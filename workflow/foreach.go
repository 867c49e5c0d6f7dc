package workflow

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/model/record"
)

// capabilityForEach is required by a step with ForEach, whose items must all be workers, and by its workflow.
const capabilityForEach = "for-each"

// buildForEachJob returns job with a handler that calls job's for each element of the output of the step source.
// hasReader is set if another step can read the array of results.
func buildForEachJob(job shardjob.Job, source string, hasReader bool) (shardjob.Job, error) {
	handler := job.Handler
	fanOut, err := fanout.Config[jsontext.Value, jsontext.Value]{
		Plan: func(ctx context.Context, _ *shardjob.Shard) ([]jsontext.Value, error) {
			return readElements(InputOf(ctx), source)
		},
		Process: func(ctx context.Context, s *shardjob.Shard, element jsontext.Value) (jsontext.Value, error) {
			in := InputOf(ctx)
			index, _ := s.TaskIndex()
			in.Task = &Task{Index: index, JSON: removeEscapes(element)}
			if err := handler(WithInput(ctx, in), s); err != nil {
				return nil, err
			}
			return encodeResult(s.Output())
		},
		Reduce: func(_ context.Context, s *shardjob.Shard, results []jsontext.Value) error {
			return setResultArray(s, results, hasReader)
		},
		Retry: job.Retry, Timeout: job.Timeout,
	}.Handler()
	job.Handler, job.Retry, job.Timeout = fanOut, shardjob.Retry{}, 0
	requireCapability(&job, capabilityForEach)
	return job, err
}

// removeEscapes returns value as compact JSON, without the HTML escapes of its stored form.
func removeEscapes(value jsontext.Value) jsontext.Value {
	value = value.Clone()
	_ = value.Compact(jsontext.PreserveRawStrings(false)) // an error leaves value unchanged
	return value
}

// readElements returns the elements of the arrays that the items of source have as their outputs, in item order.
func readElements(in Input, source string) ([]jsontext.Value, error) {
	if in.Workflow == "" {
		return nil, shardjob.NoRetry(fmt.Errorf("the step takes its tasks from step %q, so it cannot be triggered alone; trigger its workflow", source))
	}
	result, err := in.readStep(source)
	if err != nil {
		return nil, err
	}
	const advice = "rerun all items of that step's job and then resume the run, or run all steps again"
	if len(result.Outputs) == 0 && result.State != admin.Skipped {
		return nil, shardjob.NoRetry(fmt.Errorf("step %q has no output, and ForEach needs a JSON array, [] for no tasks; %s", source, advice))
	}
	var all []jsontext.Value
	for _, item := range slices.Sorted(maps.Keys(result.Outputs)) {
		output := jsontext.Value(result.Outputs[item])
		var elements []jsontext.Value
		if output.Kind() != '[' || !utf8.Valid(output) || json.Unmarshal(output, &elements) != nil {
			return nil, shardjob.NoRetry(fmt.Errorf("the output of step %q, item %d, is not a JSON array: %.200q; %s", source, item, []byte(output), advice))
		}
		all = append(all, elements...)
	}
	return all, nil
}

// encodeResult returns the output of one element as JSON: null if it is empty, itself if it is JSON, or else a string.
func encodeResult(output []byte) (jsontext.Value, error) {
	output = bytes.TrimRight(output, "\r\n")
	if len(output) == 0 {
		return jsontext.Value("null"), nil
	}
	if value := jsontext.Value(output); value.IsValid() {
		return value, nil
	}
	quoted, err := jsontext.AppendQuote(nil, output)
	if err != nil {
		return nil, shardjob.NoRetry(fmt.Errorf("the output %.100q is not UTF-8, so it cannot be an element of the step's JSON array", output))
	}
	return quoted, nil
}

// setResultArray sets the step's output. It omits an array past the limit on outputs if no step can miss a result.
func setResultArray(s *shardjob.Shard, results []jsontext.Value, hasReader bool) error {
	array, hasOutput := []byte("["), false
	for i, result := range results {
		if i > 0 {
			array = append(array, ',')
		}
		if len(result) == 0 { // the task was skipped
			result = jsontext.Value("null")
		}
		array, hasOutput = append(array, removeEscapes(result)...), hasOutput || result.Kind() != 'n'
	}
	switch array = append(array, ']'); {
	case len(array) <= record.MaxOutput:
		return s.SetOutput(array)
	case !hasOutput: // the limit on outputs must not limit a step that has none
		return nil
	case !hasReader:
		s.Logger().Warn("the array of results exceeds the limit on outputs, and is omitted since no step follows", "bytes", len(array), "limit", record.MaxOutput)
		return nil
	}
	return shardjob.NoRetry(fmt.Errorf("all %d tasks succeeded, but their outputs have %d bytes as a JSON array, and the limit is %d; store large results elsewhere, or set no output if no later step needs it",
		len(results), len(array), record.MaxOutput))
}
