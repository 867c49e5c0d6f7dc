package depend_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestRegisterRefusesAConditionThatNeedsASharedFire(t *testing.T) {
	c := newTestCluster(t)
	today := depend.On("up").AnyIn(depend.Today)
	for _, test := range []struct {
		jobs          [2]shardjob.Job
		condition     depend.Condition
		expectedError string
	}{
		{[2]shardjob.Job{{Continuous: true}, {Cron: "@daily"}}, today, "share no fire"},
		{[2]shardjob.Job{{FixedDelay: time.Minute}, {}}, depend.Or(depend.On("elsewhere"), today), "share no fire"},
		{[2]shardjob.Job{{Cron: "@daily"}, {FixedDelay: time.Minute}}, depend.On("up"), "no fire time in common"},
		{[2]shardjob.Job{{Cron: "@daily"}, {FixedDelay: time.Minute}}, today, "<nil>"},
	} {
		for _, order := range [][2]int{{0, 1}, {1, 0}} {
			sched, jobs := c.Must(shardjob.New(shardjob.Config{Etcd: c.Etcd, Namespace: c.Namespace})), test.jobs
			jobs[0].Name, jobs[1].Name, jobs[0].Handler, jobs[1].Handler = "up", "down", cluster.Succeed, cluster.Succeed
			jobs[1] = c.Must(depend.Apply(sched, jobs[1], depend.Rule{Condition: test.condition}))
			err := sched.Register(jobs[order[0]])
			if err == nil {
				err = sched.Register(jobs[order[1]])
			}
			if !strings.Contains(fmt.Sprint(err), test.expectedError) {
				t.Errorf("%v, order %v: got the error %v, expected %q", test.condition, order, err, test.expectedError)
			}
		}
	}
}

func TestAnotherServicesFixedDelayJobMeetsNoCondition(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, nil, shardjob.Job{Name: "up", FixedDelay: time.Hour})
	c.RequireOutcome(c.submitTrigger("up", marchDate(1, 3)), admin.Succeeded)
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "down"})
	c.submitTrigger("down", marchDate(1, 3))
	c.waitForWaitReason("down", 1, "share no fire")
}
