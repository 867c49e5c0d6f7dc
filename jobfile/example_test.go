package jobfile_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/jobfile"
	"github.com/shardjob/shardjob/task"
)

type greeting struct {
	Who string `yaml:"who"`
}

func (g *greeting) Validate() error {
	var fieldErrors task.Mistakes
	if g.Who == "" {
		fieldErrors.Addf("who", "the name is empty")
	}
	return fieldErrors.Err()
}

func (g *greeting) Handler() shardjob.Handler {
	return func(context.Context, *shardjob.Shard) error {
		fmt.Println("hello,", g.Who)
		return nil
	}
}

// A service adds a task type. It would pass its scheduler to file.Apply.
func ExampleTypes() {
	types := jobfile.Builtin()
	types["greet"] = jobfile.Type{New: func() task.Task { return new(greeting) }, Short: "who"}

	file, err := jobfile.Parse("jobs.yaml", strings.NewReader("jobs: [{name: hi, greet: world}]"), types)
	if err == nil {
		err = file.Entries[0].Job.Handler(context.Background(), &shardjob.Shard{})
	}
	fmt.Println(err)

	_, err = jobfile.Parse("jobs.yaml", strings.NewReader("jobs: [{name: hi, greet: {}}]"), types)
	fmt.Println(err)
	// Output:
	// hello, world
	// <nil>
	// jobs.yaml:1: job "hi": greet.who: the name is empty
}
