package fanout_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// addSucceededStates stores the states of count scheduled fires before 1990, as if they had just ended.
func (f *testFanOut) addSucceededStates(count int) {
	store := fanoutstore.Store{Registry: f.Must(registry.New(f.Etcd, f.Namespace, 0)), Job: jobName}
	for i := range count {
		state := &fanoutstore.State{Fire: record.Time(i + 1), Phase: fanoutstore.Succeeded}
		f.Must(f.Etcd.Put(f.Ctx, store.GetKeys(state.ID).State, record.Encode(state)))
	}
}

func TestTrimmedFireIsNotRepeated(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		gate := f.NewGate()
		var isBroken atomic.Bool
		job := f.newJob(2, f.newConfig(2, failWhile(&isBroken, 1)))
		job.WaitFor = func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && s.Request == "lagging" {
				return gate.Wait(ctx, s)
			}
			return nil
		}
		f.startInstances(job, "a")
		failed := f.trigger()
		f.RequireOutcome(failed, admin.Failed)
		isBroken.Store(false)
		time.Sleep(time.Second)
		lagging := f.SendTrigger(jobName, admin.TriggerOptions{ID: "lagging"})
		time.Sleep(time.Second)

		f.addSucceededStates(1100)
		f.RequireOutcome(f.SendTrigger(jobName, admin.TriggerOptions{Items: []int{0}}), admin.Succeeded)
		if f.requireNoData(); f.CountKeys("fanouts/"+jobName+"/states/") != 1000 {
			t.Errorf("%d states remain, want 1000", f.CountKeys("fanouts/"+jobName+"/states/"))
		}
		f.takeCalls()
		gate.Open()
		f.requireFailure(lagging, "was trimmed")
		f.requireFailure(f.rerun(admin.RerunOptions{Request: failed.ID}), "was trimmed", "rerun --all")
		f.requireTasks()
		f.RequireOutcome(f.rerun(admin.RerunOptions{Request: failed.ID, All: true}), admin.Succeeded)
		f.requireTasks(0, 1)
	})
}

func TestOldestFailedFiresAreEvictedOverBudget(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, f *testFanOut) {
		config := newTextConfig([]string{strings.Repeat("x", 50_000)}, 0)
		config.Process = func(context.Context, *shardjob.Shard, string) (string, error) { return "", errUnavailable }
		f.startWithQuota(1<<20, f.newJob(1, config)) // the budget fits two plans besides the current one
		for range 5 {
			f.RequireOutcome(f.trigger(), admin.Failed)
			time.Sleep(time.Second)
		}
		var isExpired []bool
		for _, progress := range f.Must(f.Admin.FanOuts(f.Ctx, jobName, admin.FanOutQuery{})) {
			isExpired = append(isExpired, progress.Expired)
		}
		if got, want := fmt.Sprint(isExpired), "[false false false true true]"; got != want {
			t.Errorf("Expired is %s from the newest fire, want %s", got, want)
		}
	})
}
