package rename_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/alert"
)

type alertRecorder struct{ recorder[string] }

func (r *alertRecorder) Send(_ context.Context, alerts []alert.Alert) error {
	for _, a := range alerts {
		r.add(a.Job + " " + string(a.Kind))
	}
	return nil
}

func TestNoAlertRepeatsAndTheRecoveryIsReported(t *testing.T) {
	runInBubble(t, func(c *testCluster) {
		var alerts alertRecorder
		route := alert.Route{Name: "all", To: &alerts, On: []alert.Kind{alert.Failure, alert.Paused, alert.Deadline, alert.Recovery}}
		c.runInBackground(func(ctx context.Context) error {
			return alert.Run(ctx, c.admin, alert.Config{Routes: []alert.Route{route}, Logger: c.newLogger()})
		})
		newJob := func(name, renamedFrom string, result error) shardjob.Job {
			job := c.newJob(name, renamedFrom, 1, func(context.Context, *shardjob.Shard) error { return result })
			job.Cron, job.PauseAfterFailures, job.Deadline = "* * * * *", 1, "5s"
			return job
		}
		in := c.startInstance("old", newJob("old", "", errors.New("it fails")))
		time.Sleep(90 * time.Second)
		in.stop()
		c.startInstance("new", newJob("new", "old", nil))
		time.Sleep(20 * time.Second)
		c.requireNoError(c.admin.Resume(c.Context(), "new"))
		time.Sleep(20 * time.Second)
		requireSameElements(c, "alerts", alerts.list(), []string{"old failure", "old paused", "old deadline", "new recovery"}, strings.Clone)
	})
}
