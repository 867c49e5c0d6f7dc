package rename_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/workflow/depend"
)

// The dependents are in another service, which keeps the old name. The run of "report" waits during the rename.
func TestDependentsOfTheOldNameFollowTheRename(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		upstream := func(name, renamedFrom string) shardjob.Job {
			job := c.newJob(name, renamedFrom, 2, nil)
			job.TimeZone = "Asia/Tokyo"
			return job
		}
		var starts recorder[string]
		startDependents := func(id, upstream string) *instance {
			in := c.prepareInstance(id, nil)
			report := shardjob.Job{Name: "report", Handler: succeed}
			rule := depend.Rule{Condition: depend.Or(depend.On("absent"), depend.On(upstream)), Timeout: time.Minute}
			c.requireNoError(in.Register(c.must(depend.Apply(in.Scheduler, report, rule))))
			settle := shardjob.Job{Name: "settle", Handler: func(_ context.Context, s *shardjob.Shard) error {
				starts.add(s.FireTime.Format("05 ") + s.TimeZone)
				return nil
			}}
			c.requireNoError(in.Register(c.must(depend.StartOn(in.Scheduler, settle, upstream))))
			return in.start()
		}
		triggerReport := func(second int) string {
			return c.must(c.admin.Trigger(c.Context(), "report", admin.TriggerOptions{FireTime: time.Date(2000, 1, 1, 0, 0, second, 0, time.UTC)})).ID
		}
		requireStarts := func(seconds ...string) {
			c.Helper()
			for i := range seconds {
				seconds[i] += " Asia/Tokyo"
			}
			if got := starts.list(); !slices.Equal(got, seconds) {
				c.Fatalf("got the starts %q, want %q", got, seconds)
			}
		}

		first, dependents := c.startInstance("first", upstream("a", "")), startDependents("dependents", "a")
		time.Sleep(10 * time.Second)
		waiting := triggerReport(20)
		time.Sleep(time.Second)
		first.stop()
		second := c.startInstance("second", upstream("b", "a"))
		time.Sleep(10 * time.Second)
		c.requireOutcome("report", waiting, admin.Succeeded)
		requireStarts("10", "20")

		second.stop()
		c.startInstance("third", upstream("c", "b"))
		time.Sleep(10 * time.Second)
		c.requireOutcome("report", triggerReport(10), admin.Succeeded)
		dependents.stop()
		time.Sleep(10 * time.Second) // a success while no instance has the dependents
		startDependents("updated", "c")
		time.Sleep(10 * time.Second)
		requireStarts("10", "20", "30", "40", "50")
	})
}

func TestJobDoesNotStartItselfThroughItsFormerName(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		c.startInstance("old", shardjob.Job{Name: "old", Handler: succeed}).stop()
		in := c.prepareInstance("new", nil)
		job := shardjob.Job{Name: "new", RenamedFrom: "old", Handler: succeed}
		c.requireNoError(in.Register(c.must(depend.StartOn(in.Scheduler, job, "old"))))
		in.start()
		c.requireOutcome("new", c.must(c.admin.Trigger(c.Context(), "new", admin.TriggerOptions{})).ID, admin.Failed)
	})
}
