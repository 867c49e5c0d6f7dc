package alert_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// testCluster is a namespace, and a Receiver that records its alerts.
type testCluster struct {
	*cluster.Cluster
	receiverFails atomic.Bool

	mu     sync.Mutex
	alerts []alert.Alert
}

func newTestCluster(t *testing.T) *testCluster {
	t.Parallel()
	return &testCluster{Cluster: cluster.New(t)}
}

func (c *testCluster) Send(_ context.Context, alerts []alert.Alert) error {
	if c.receiverFails.Load() {
		return errors.New("the receiver is unavailable")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.alerts = append(c.alerts, alerts...)
	return nil
}

func (c *testCluster) readKey(key string) string {
	resp, err := c.Etcd.Get(c.T.Context(), c.Key(key))
	if err != nil || resp.Count == 0 {
		return ""
	}
	return string(resp.Kvs[0].Value)
}

// startRoutes starts alert.Run with routes, and returns once each has a stored position.
func (c *testCluster) startRoutes(client *admin.Client, routes ...alert.Route) (stop func()) {
	stop = c.RunInBackground(func(ctx context.Context) error {
		return alert.Run(ctx, client, alert.Config{Routes: routes, LeaseTTL: 4 * time.Second, Logger: c.Log.Logger})
	})
	for _, route := range routes {
		c.WaitForFollower("alert-" + route.Name)
	}
	return stop
}

// waitForAlerts waits until the received alerts equal want, each formatted as "job kind count".
func (c *testCluster) waitForAlerts(want ...string) (alerts []alert.Alert) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the alerts", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		var got []string
		for _, a := range c.alerts {
			got = append(got, fmt.Sprint(a.Job, " ", a.Kind, " ", a.Count))
		}
		if alerts = slices.Clone(c.alerts); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("the receiver has %q, want %q", got, want)
		}
		return nil
	})
	return alerts
}

// newParameterizedJob returns a job that succeeds, times out or fails, as its Parameter selects.
func newParameterizedJob(name string, shards int) shardjob.Job {
	return shardjob.Job{Name: name, Shards: shards, Handler: func(_ context.Context, s *shardjob.Shard) error {
		switch s.Parameter {
		case "":
			return nil
		case "slow":
			return shardjob.ErrTimeout
		}
		return errors.New(s.Parameter)
	}}
}

func (c *testCluster) triggerJob(job, parameter string) {
	c.Trigger(job, admin.TriggerOptions{Parameter: parameter})
}

func TestOneAlertPerFireAcrossItemsAndProcesses(t *testing.T) {
	c := newTestCluster(t)
	jobs := []shardjob.Job{newParameterizedJob("pay", 6), newParameterizedJob("pay-slow", 2), newParameterizedJob("other", 1)}
	c.StartInstance("", jobs...)
	c.StartInstance("", jobs...)
	c.triggerJob("pay", "before the route was there")
	route := alert.Route{Name: "ops", To: c, Jobs: []string{"pay*"}}
	c.startRoutes(c.Admin, route)
	c.startRoutes(c.Admin, route)

	c.triggerJob("other", "not this route's")
	c.triggerJob("pay", "")
	c.triggerJob("pay", "boom")
	c.triggerJob("pay-slow", "slow")
	a := c.waitForAlerts("pay failure 1", "pay-slow timeout 1")[0]
	if a.Namespace != c.Namespace || a.State != admin.Failed || a.Tally[admin.Failed] != 6 || a.Message != "item 0: boom" || a.FireTime.IsZero() {
		t.Errorf("the alert is %+v", a)
	}
	c.triggerJob("pay", "")
	c.triggerJob("pay", "")
	c.waitForAlerts("pay failure 1", "pay-slow timeout 1", "pay recovery 1")
}

func TestPendingAlertsSurviveARestartAndPrecedeTheRecovery(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("job", 1), newParameterizedJob("other", 1))
	route := alert.Route{Name: "ops", To: c}
	stop := c.startRoutes(c.Admin, route)
	c.triggerJob("job", "first")
	c.waitForAlerts("job failure 1")
	c.triggerJob("job", "second")
	c.triggerJob("job", "third")
	c.triggerJob("other", "boom")
	c.waitForAlerts("job failure 1", "other failure 1")
	stop()
	c.triggerJob("job", "fourth")
	c.startRoutes(c.Admin, route)
	c.triggerJob("job", "")
	alerts := c.waitForAlerts("job failure 1", "other failure 1", "job failure 3", "job recovery 1")
	if pending := alerts[2]; pending.Message != "fourth" || pending.First.After(pending.Time) || alerts[3].Kind != alert.Recovery {
		t.Errorf("the last alerts are %+v", alerts[2:])
	}
}

func TestPendingAlertsAreSentAfterTheRepeatInterval(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("job", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c, On: []alert.Kind{alert.Failure}, Repeat: 4 * time.Second, Late: time.Second})
	c.triggerJob("job", "boom")
	c.waitForAlerts("job failure 1")
	c.triggerJob("job", "slow")
	c.waitForAlerts("job failure 1", "job failure 1")
	c.triggerJob("job", "")
	testbed.WaitUntil(t, "the job's state to be deleted", func() bool { return c.readKey("following/alert-ops/notes/job") == "" })
}

func TestACrashAndAFailingReceiverLoseNoAlertAndDelayNoOtherRoute(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("job", 1), newParameterizedJob("later", 1))
	proxy := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
	disconnectedClient, err := admin.New(admin.Config{Etcd: testbed.NewClient(t, proxy.Addr()), Namespace: c.Namespace})
	if err != nil {
		t.Fatal(err)
	}
	var otherRouteCount atomic.Int64
	other := alert.ReceiverFunc(func(context.Context, []alert.Alert) error { otherRouteCount.Add(1); return nil })
	blockingReceiver := alert.ReceiverFunc(func(ctx context.Context, _ []alert.Alert) error { <-ctx.Done(); return ctx.Err() })
	c.startRoutes(disconnectedClient, alert.Route{Name: "ops", To: blockingReceiver}, alert.Route{Name: "other", To: other})
	before := c.readKey("followers/alert-ops")
	c.triggerJob("job", "boom")
	testbed.WaitUntil(t, "the other route's alert, and the position to move", func() bool {
		return otherRouteCount.Load() == 1 && c.readKey("followers/alert-ops") != before
	})
	proxy.Disconnect()
	c.triggerJob("later", "boom")

	c.receiverFails.Store(true)
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c})
	testbed.WaitUntil(t, "the failure to be logged", func() bool { return c.Log.Contains("the receiver is unavailable") })
	c.receiverFails.Store(false)
	c.waitForAlerts("job failure 1", "later failure 1")
}

func TestAFailoverIsAnAlertAndAYieldIsNot(t *testing.T) {
	c := newTestCluster(t)
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c})
	var running atomic.Bool
	jobs := []shardjob.Job{
		{Name: "yields", Handler: func(_ context.Context, s *shardjob.Shard) error {
			if !s.Recovered {
				return shardjob.ErrYield
			}
			return nil
		}},
		{Name: "job", Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if !s.Recovered {
				running.Store(true)
				<-ctx.Done()
			}
			return ctx.Err()
		}},
	}
	first := c.Start(shardjob.Config{LeaseTTL: 4 * time.Second}, jobs...)
	c.triggerJob("yields", "")
	if _, err := c.Admin.Trigger(t.Context(), "job", admin.TriggerOptions{}); err != nil {
		t.Fatal(err)
	}
	testbed.WaitUntil(t, "the run", running.Load)
	first.Crash()
	c.StartInstance("", jobs...)
	if a := c.waitForAlerts("job failover 1")[0]; a.State != admin.Succeeded || a.FailedOver != 1 {
		t.Errorf("the alert is %+v", a)
	}
}

func TestAStepFailureIsReportedOnlyByItsWorkflow(t *testing.T) {
	c := newTestCluster(t)
	flow, step := newParameterizedJob("flow", 1), newParameterizedJob("step", 1)
	flow.Annotations, step.Annotations = map[string]string{workflowstore.Annotation: "{}"}, map[string]string{record.AnnotationOwner: "flow"}
	c.StartInstance("", flow, step)
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c, On: []alert.Kind{alert.Failure, alert.Workflow}})
	c.triggerJob("flow", "")
	c.triggerJob("step", "boom")
	c.triggerJob("flow", "a step failed")
	c.waitForAlerts("flow workflow 1", "flow failure 1")
}

func TestAJobWithoutInstancesIsMissedOnceAndThenRecovers(t *testing.T) {
	c := newTestCluster(t)
	// The next fire is in 30 minutes, so none becomes due during the test.
	hourly := func(name string) shardjob.Job {
		job := newParameterizedJob(name, 2)
		job.Cron = fmt.Sprintf("%d * * * *", (time.Now().UTC().Minute()+30)%60)
		return job
	}
	past := c.Prepare(shardjob.Config{}, hourly("job"), hourly("paused"), hourly("unseen"))
	past.Start(engine.WithClock(t.Context(), func() time.Time { return time.Now().Add(-3 * time.Hour) }))
	if err := errors.Join(past.Stop(), c.Admin.Pause(t.Context(), "paused")); err != nil { // no instance remains to apply the pause
		t.Fatal(err)
	}
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c, Jobs: []string{"job", "paused"}})
	if a := c.waitForAlerts("job missed 1")[0]; !strings.Contains(a.Message, "no live instance") || time.Since(a.FireTime) < 2*time.Hour {
		t.Errorf("the alert is %+v", a)
	}
	c.StartInstance("", hourly("job"))
	c.waitForAlerts("job missed 1", "job recovery 1")
}

func TestASkippedFireIsMissed(t *testing.T) {
	c := newTestCluster(t)
	c.startRoutes(c.Admin, alert.Route{Name: "ops", To: c})
	c.StartInstance("", shardjob.Job{Name: "job", Cron: "* * * * * *", Handler: func(_ context.Context, s *shardjob.Shard) error {
		if s.LastSuccess.IsZero() {
			time.Sleep(2500 * time.Millisecond) // past two more fires
		}
		return nil
	}})
	if a := c.waitForAlerts("job missed 1")[0]; a.State != admin.Skipped || !strings.Contains(a.Message, "still going on") {
		t.Errorf("the alert is %+v", a)
	}
}

func TestAFailureArrivesByMailAsText(t *testing.T) {
	c := newTestCluster(t)
	server := testbed.StartMailpit(t)
	receiver, err := mail.New(mail.Config{
		SMTP: mail.SMTP{Host: server.Host, Port: server.Port, TLS: "none", From: "jobs@example.com"},
		To:   []string{"Ops <ops@example.com>", "dev@example.com"},
	})
	if err != nil {
		t.Fatal(err)
	}
	c.StartInstance("", newParameterizedJob("job", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "mail", To: receiver})
	c.triggerJob("job", "对账 <b>failed</b>\r\n.\r\nBcc: other@example.com")
	testbed.WaitUntil(t, "the mail", func() bool { return len(server.Messages()) > 0 })
	m := server.Messages()[0]
	if m.Subject != "[shardjob] "+c.Namespace+"/job failed" || len(m.To) != 2 || len(m.Bcc) > 0 || m.HTML != "" ||
		!strings.Contains(m.Text, "Items: 1 failed") || !strings.Contains(m.Text, "对账 <b>failed</b>\r\n.\r\nBcc: other@example.com") {
		t.Errorf("the mail is %+v", m)
	}
}

func TestValidateReportsAllErrors(t *testing.T) {
	c := newTestCluster(t)
	_, mailErr := mail.New(mail.Config{To: []string{"a@example.com, b@example.com"}})
	err := errors.Join(mailErr, alert.Run(t.Context(), c.Admin, alert.Config{LeaseTTL: 10, Routes: []alert.Route{
		{Name: "a b", To: c, On: []alert.Kind{"failed"}}, {Name: "x", Jobs: []string{"a,b"}, Repeat: -1}, {Name: "x", To: c},
	}}))
	for _, want := range []string{
		"LeaseTTL is 10ns", "contains ' '", `"failed" is not a kind`, "no receiver", `"a,b" matches no job`, "negative", `two routes have the name "x"`,
		"host", "is not one mail address",
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is missing from %v", want, err)
		}
	}
}
