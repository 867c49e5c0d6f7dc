package rename_test

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
)

func TestDeclaredPauseAppliesOnceAcrossARename(t *testing.T) {
	for description, test := range map[string]struct {
		wasDeclared, hasTimedPause bool
		want                       admin.JobState
	}{
		"declared with the rename":      {want: admin.JobPaused},
		"declared during a timed pause": {hasTimedPause: true, want: admin.JobPaused},
		"resumed before the rename":     {wasDeclared: true, want: admin.JobScheduled},
	} {
		t.Run(description, func(t *testing.T) {
			runInBubble(t, func(c *testCluster) {
				oldJob, newJob := c.newJob("old", "", 1, nil), c.newJob("new", "old", 1, nil)
				oldJob.Paused, newJob.Paused = test.wasDeclared, true
				old := c.startInstance("old", oldJob)
				c.requireNoError(c.admin.Resume(c.Context(), "old"))
				if test.hasTimedPause {
					c.must(c.admin.PauseJobs(c.Context(), []string{"old"}, admin.PauseOptions{For: 5 * time.Second}))
				}
				old.stop()
				renamed := c.startInstance("new", newJob)
				time.Sleep(25 * time.Second)
				c.requireState("new", test.want)
				if calls := c.listCalls("new"); (len(calls) == 0) != (test.want == admin.JobPaused) {
					c.Errorf("got %d calls of a job that is %s", len(calls), test.want)
				}

				c.requireNoError(c.admin.Resume(c.Context(), "new"))
				renamed.stop()
				c.startInstance("restarted", newJob)
				time.Sleep(time.Second)
				c.requireState("new", admin.JobScheduled)
			})
		})
	}
}
