package depend_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestRegisterRefusesAConditionThatTheSchedulesCannotMeet(t *testing.T) {
	c := newTestCluster(t)
	up := depend.On("up")
	for _, test := range []struct {
		upCron, downCron string
		condition        depend.Condition
		wantError        string
	}{
		{"0 1 * * *", "0 3 * * *", up, "can never be met"},
		{"0 * * * *", "30 * * * *", up, "can never be met"},
		{"CRON_TZ=Europe/Berlin 0 1 * * *", "0 1 * * *", up, "can never be met"},
		{"CRON_TZ=Europe/London 0 6 * * *", "0 6 * * *", up, "time zones"},
		{"0 1 * * *", "0 3 * * *", up.AnyIn(depend.ThisHour), "can never be met"},
		{"0 1 * * *", "0 3 * * *", up.AllIn(depend.Last(2 * time.Hour)), "can never be met"},
		{"0 1 * * MON", "0 3 * * FRI", up.AnyIn(depend.Yesterday), "can never be met"},
		{"0 1 * * *", "0 3 * * *", depend.And(depend.On("elsewhere"), up), "can never be met"},
		{"0 1 * * *", "0 3 * * *", depend.Or(depend.On("elsewhere"), up), ""},
		{"0 1 * * *", "0 3 * * *", up.AnyIn(depend.Today), ""},
		{"0 1 * * *", "0 3 * * *", up.AnyIn(depend.Last(3 * time.Hour)), ""},
		{"0 1 * * MON", "0 3 * * *", up.AnyIn(depend.Yesterday), ""},
		{"0 1 1 1 *", "* * * * * *", up.AnyIn(depend.LastMonth), ""},
		{"0 23 1 1 *", "* * * * * *", up.AnyIn(depend.Today), ""},
		{"0 1 29 2 *", "* * * * * *", up, ""},
		{"0 1 * * MON-FRI", "0 1 * * *", up, ""},
		{"CRON_TZ=Europe/Berlin 0 7 * * *", "CRON_TZ=Europe/London 0 6 * * *", up, ""},
		{"@hourly", "CRON_TZ=Europe/Berlin 0 6 * * *", up, ""},
		{"", "0 3 * * *", up, ""},
		{"0 1 * * *", "", up, ""},
	} {
		for _, order := range [][2]int{{0, 1}, {1, 0}} {
			sched, err := shardjob.New(shardjob.Config{Etcd: c.Etcd, Namespace: c.Namespace})
			c.RequireNoError(err)
			jobs := [2]shardjob.Job{{Name: "up", Cron: test.upCron, Handler: cluster.Succeed}, {Name: "down", Cron: test.downCron, Handler: cluster.Succeed}}
			jobs[1], err = depend.Apply(sched, jobs[1], depend.Rule{Condition: test.condition})
			c.RequireNoError(err)
			c.RequireNoError(sched.Register(jobs[order[0]]))
			err = sched.Register(jobs[order[1]])
			if (err == nil) != (test.wantError == "") || !strings.Contains(fmt.Sprint(err), test.wantError) {
				t.Errorf("%+v, order %v: got the error %v", test, order, err)
			}
		}
	}
}

func TestRegisterAcceptsAConditionThatACallMeetsInAnyOrder(t *testing.T) {
	c := newTestCluster(t)
	for _, upstream := range []string{"child", "child.load"} {
		for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
			sched, err := shardjob.New(shardjob.Config{Etcd: c.Etcd, Namespace: c.Namespace})
			c.RequireNoError(err)
			parent := workflow.Workflow{Name: "parent", Cron: "0 3 * * *", Steps: []workflow.Step{{Name: "call", Workflow: "child"}}}
			child := workflow.Workflow{Name: "child", Cron: "0 1 * * *", Steps: []workflow.Step{{Name: "load", Handler: cluster.Succeed}}}
			down, err := depend.Apply(sched, shardjob.Job{Name: "down", Cron: "0 3 * * *", Handler: cluster.Succeed}, depend.Rule{Condition: depend.On(upstream)})
			c.RequireNoError(err)
			registrations := []func() error{
				func() error { return workflow.Register(sched, parent) },
				func() error { return workflow.Register(sched, child) },
				func() error { return sched.Register(down) },
			}
			for _, i := range order {
				if err := registrations[i](); err != nil {
					t.Errorf("upstream %q, order %v: %v", upstream, order, err)
				}
			}
		}
	}
}

func TestAWaitSaysThatAnotherServicesScheduleHasNoFireInItsWindow(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{}, nil, shardjob.Job{Name: "up", Cron: "0 1 * * *"})
	c.startInstance(shardjob.Config{}, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "down"})
	down := c.submitTrigger("down", marchDate(1, 3))
	c.waitForWaitReason("down", 1, `its schedule "0 1 * * *" has no fire`)
	c.submitTrigger("up", marchDate(1, 3))
	c.requireOutcomeMessage(down, admin.Succeeded, "")
}
