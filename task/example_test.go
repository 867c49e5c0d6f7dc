package task_test

import (
	"context"
	"fmt"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/shell"
)

func Example() {
	job := shardjob.Job{
		Name: "export", Cron: "@daily", Shards: 4,
		Handler: shell.Config{Script: `"$SHARDJOB_CTL" output "part $SHARDJOB_ITEM of $SHARDJOB_COUNT"`}.Handler(),
	}

	// A Scheduler makes this call for each item.
	s := &shardjob.Shard{Job: job.Name, Item: 1, Count: job.Shards}
	err := job.Handler(context.Background(), s)
	fmt.Println(string(s.Output()), err)
	// Output: part 1 of 4 <nil>
}

func ExampleRedactor() {
	redactor := task.NewRedactor()
	redactor.Add("hunter2")
	fmt.Println(redactor.Error(fmt.Errorf("the password %q was refused", "hunter2")))
	// Output: the password "[secret]" was refused
}
