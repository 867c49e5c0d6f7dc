package shardjob_test

import (
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestInstanceLogsFiresThatClockChangeAddsOrRemoves(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("poll", 1, nil)
	job.Cron, job.TimeZone = "*/30 1 * * *", "America/New_York"
	c.StartInstance("a", job)
	testbed.WaitUntil(t, "the clock change warning", func() bool { return c.Log.Contains("job=poll", "both passes", "0-59") })
}
