package workflow

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/shardjob/shardjob"
)

// Task is one element of the array that a step with [Step.ForEach] processes.
type Task struct {
	// Index is the element's index in the array.
	Index int
	// JSON is the element. Do not modify it.
	JSON []byte
}

// Text returns the contents of an element that is a JSON string, and any other element as JSON.
func (t *Task) Text() string { return decodeText(t.JSON) }

// DecodeTask returns [Input.Task] decoded from JSON.
func (in Input) DecodeTask[T any]() (T, error) {
	var value T
	if in.Task == nil {
		return value, shardjob.NoRetry(errors.New("the step has no task, because it has no ForEach"))
	}
	if err := json.Unmarshal(in.Task.JSON, &value); err != nil {
		return value, shardjob.NoRetry(fmt.Errorf("the element %.200s is not of type %T: %w", in.Task.JSON, value, err))
	}
	return value, nil
}
