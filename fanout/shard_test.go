package fanout_test

import (
	"reflect"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
)

func TestTaskShardHasEveryFieldAndNoCheckpoint(t *testing.T) {
	t.Parallel()
	shard := &shardjob.Shard{
		Job: "export", Item: 1, Count: 2, FireTime: time.Unix(1, 0), TimeZone: "Europe/Berlin", Dates: map[string]shardjob.Date{"yesterday": {}},
		Request: "march", Continuous: true, Attempt: 3, Recovered: true, Token: 4, Instance: "a", Parameter: "p", ItemParameter: "q", LastSuccess: time.Unix(2, 0),
	}
	task := shard.NewTaskShard("run:", "", 7)
	for field, value := range reflect.ValueOf(task).Elem().Fields() {
		if field.IsExported() && value.IsZero() {
			t.Errorf("the field %s is zero", field.Name)
		}
	}
	if index, ok := task.TaskIndex(); index != 7 || !ok || task.RunID() != "run:7" {
		t.Errorf("TaskIndex is %d, %t and RunID is %q", index, ok, task.RunID())
	}
	if _, ok := shard.TaskIndex(); ok {
		t.Error("an item's Shard has a TaskIndex")
	}
	if err := task.SaveCheckpoint(t.Context(), []byte("position")); err == nil {
		t.Error("SaveCheckpoint accepted a checkpoint that it cannot store")
	}
}
