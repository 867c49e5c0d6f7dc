package journal

import "time"

// Phase is the function of a fan-out that an attempt calls.
type Phase string

// The values of Phase.
const (
	PlanPhase   Phase = "Plan"
	TaskPhase   Phase = "Process"
	ReducePhase Phase = "Reduce"
)

// Task is an element of a plan.
type Task struct {
	// PlanToken is the token of the attempt that made the plan, so that tasks of two plans differ.
	PlanToken int64 `json:"plan"`
	Index     int   `json:"index"`
}

const (
	// TaskRetries is the Retry.Max of every task.
	TaskRetries = 1
	maxTasks    = 12
)

// ListTasks returns the plan of the attempt with token. Its length depends on the token, and can be zero.
func ListTasks(fire time.Time, token int64) []Task {
	tasks := make([]Task, hashAttempt(fire, token)%(maxTasks+1))
	for index := range tasks {
		tasks[index] = Task{token, index}
	}
	return tasks
}

// GetTaskResult returns the result of a task's attempt with token, which no other attempt of the fire has.
func GetTaskResult(task Task, token int64) int64 { return token*maxTasks + int64(task.Index) }
