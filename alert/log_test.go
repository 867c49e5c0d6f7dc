package alert_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
)

func failWithOutput(ctx context.Context, s *shardjob.Shard, output string) error {
	out := runlog.Output(ctx, s)
	defer out.Close()
	fmt.Fprint(out, output)
	return errors.New("exit status 1")
}

func newFailingJob(name, output string) shardjob.Job {
	return shardjob.Job{Name: name, Handler: func(ctx context.Context, s *shardjob.Shard) error { return failWithOutput(ctx, s, output) }}
}

func (c *testCluster) openLogs(shared *logstore.Store) (*runlog.Store, shardjob.Config) {
	store := c.Must(runlog.Open(runlog.Config{Dir: c.T.TempDir(), Shared: shared}))
	c.T.Cleanup(store.Close)
	return store, shardjob.Config{InstanceID: "a", Middleware: []shardjob.Middleware{store.Middleware}}
}

func (c *testCluster) startLogRoute(logs alert.LogConfig, route alert.Route) {
	route.Name, route.On = "logs", []alert.Kind{alert.Failure}
	c.RunInBackground(func(ctx context.Context) error {
		return alert.Run(ctx, c.Admin, alert.Config{Routes: []alert.Route{route}, Logs: &logs, Logger: c.Log.Logger})
	})
	c.WaitForFollower("alert-logs")
}

func TestFailureAlertsHaveTheLastLinesOfTheLog(t *testing.T) {
	c := newTestCluster(t)
	const token = "0123456789abcdef"
	store, config := c.openLogs(nil)
	mux := http.NewServeMux()
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	mux.Handle("/", c.Must(store.Handler(token, server.URL)))
	config.LogURL = server.URL
	instance := c.Start(config,
		shardjob.Job{Name: "retried", Shards: 3, Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond}, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == 0 {
				return nil
			}
			return failWithOutput(ctx, s, fmt.Sprintf("private item %d, attempt %d\n", s.Item, s.Attempt))
		}},
		newFailingJob("long", strings.Repeat("old\n", 1e4)+strings.Repeat("new\n", 20)), newFailingJob("wide", strings.Repeat("é", 1e5)),
		newFailingJob("binary", "\x1b[31mred\x1b[0m\r\n\x00\xff\u202e"), newFailingJob("silent", ""))
	worker := newFailingJob("worker", "continuous output")
	failOnce, callCount := worker.Handler, atomic.Int32{}
	worker.Continuous, worker.Handler = true, func(ctx context.Context, s *shardjob.Shard) error {
		if callCount.Add(1) > 3 { // the third failure raises the alert, and a fourth could join it
			<-ctx.Done()
		}
		return failOnce(ctx, s)
	}
	c.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Job: shardjob.Job{Name: "etl"}, Steps: []workflow.Step{
		{Job: shardjob.Job{Name: "extract", Handler: cluster.Succeed}}, {Job: newFailingJob("load", "step output"), After: []string{"extract"}},
	}}))
	queue := c.Must(timer.NewQueue(instance.Scheduler, timer.Config[string]{Name: "orders", Shards: 1, Handler: func(ctx context.Context, e timer.Event[string]) error {
		return shardjob.NoRetry(failWithOutput(ctx, e.Shard, "timer output"))
	}}))
	c.startLogRoute(alert.LogConfig{Token: func(string) string { return token }, Timeout: testbed.WaitTimeout}, alert.Route{To: c})
	c.RequireNoError(instance.Register(worker))
	testbed.WaitUntilNoError(t, "the queue", func() error {
		return queue.Set(t.Context(), timer.Timer[string]{ID: "order: 42/é", At: time.Now()})
	})
	want := map[string]string{
		"retried": "private item 1, attempt 2", "long": strings.Repeat("new\n", 19) + "new", "wide": "…" + strings.Repeat("é", 1022),
		"binary": "red\n\ufffd\ufffd\ufffd", "silent": "", "etl": "step output", "orders": "timer output", "worker": "continuous output",
	}
	var summaries []string
	for job := range want {
		if summaries = append(summaries, job+" failure 1"); job != "orders" && job != "worker" {
			c.WaitForJob(job, func(admin.Job) bool { return true })
			c.SendTrigger(job, admin.TriggerOptions{})
		}
	}
	for _, a := range c.waitForAlerts(summaries...) {
		if want[a.Job] == "" {
			if a.Log != nil {
				t.Errorf("%s: log = %+v, want none", a.Job, *a.Log)
			}
		} else if a.Log == nil || a.Log.Text != want[a.Job] || a.Log.Instance != "a" || !utf8.ValidString(a.String()) ||
			!strings.HasSuffix(a.String(), "| "+strings.ReplaceAll(want[a.Job], "\n", "\n| ")) {
			t.Errorf("got %v, want the log %q", a, want[a.Job])
		}
	}
	for _, kv := range c.GetKeys("", clientv3.WithPrefix()).Kvs {
		if strings.Contains(string(kv.Value), "private item") {
			t.Errorf("key %s has output: %s", kv.Key, kv.Value)
		}
	}
}

func TestAlertReadsTheSharedStoreAndMasksSecrets(t *testing.T) {
	t.Setenv("ALERT_TEST_SECRET", "correct-horse-battery")
	task.Protect(task.Secret{Env: "ALERT_TEST_SECRET"})
	c := &testCluster{Cluster: cluster.New(t)}
	shared := c.Must(logstore.New(logstore.Directory(t.TempDir()), c.Namespace))
	_, config := c.openLogs(shared)
	c.Start(config, newFailingJob("job", "password correct-horse-battery, correct-\x1b[0mhorse-battery"))
	c.startLogRoute(alert.LogConfig{Shared: shared, Timeout: testbed.WaitTimeout}, alert.Route{To: c})
	c.SendTrigger("job", admin.TriggerOptions{})
	if a := c.waitForAlerts("job failure 1")[0]; a.Log == nil || a.Log.Text != "password [secret], [secret]" {
		t.Errorf("got %v", a)
	}
}

// blockedSource ignores cancellation, like an unresponsive NFS mount.
type blockedSource struct{ testContext context.Context }

func (s blockedSource) Attempts(context.Context, string) ([]logclient.Attempt, error) {
	<-s.testContext.Done()
	return nil, nil
}

func (blockedSource) Open(context.Context, string, string, logclient.Options) (io.ReadCloser, error) {
	return nil, logclient.ErrNotFound
}

func TestAlertIsSentIfItsLogCannotBeRead(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", newFailingJob("job", "output"))
	c.startLogRoute(alert.LogConfig{Shared: blockedSource{t.Context()}, Timeout: 100 * time.Millisecond}, alert.Route{To: c})
	c.SendTrigger("job", admin.TriggerOptions{})
	if a := c.waitForAlerts("job failure 1")[0]; a.Message != "exit status 1" || !strings.Contains(a.String(), "cannot be read") {
		t.Errorf("got %v", a)
	}
}

func TestLogIsOmittedByTheRouteOrAfterARejection(t *testing.T) {
	t.Parallel()
	for _, omitLogs := range []bool{true, false} {
		t.Run(fmt.Sprint("OmitLogs=", omitLogs), func(t *testing.T) {
			c := newTestCluster(t)
			store, config := c.openLogs(nil)
			c.Start(config, newFailingJob("job", "output"))
			var hasRejected atomic.Bool
			receiver := alert.ReceiverFunc(func(ctx context.Context, alerts []alert.Alert) error {
				if log := alerts[0].Log; log != nil {
					hasRejected.Store(log.Text == "output")
					return alert.ErrRejected
				}
				return c.Send(ctx, alerts)
			})
			c.startLogRoute(alert.LogConfig{Sources: []logclient.Source{store}, Timeout: testbed.WaitTimeout}, alert.Route{To: receiver, OmitLogs: omitLogs})
			c.SendTrigger("job", admin.TriggerOptions{})
			if c.waitForAlerts("job failure 1"); hasRejected.Load() == omitLogs {
				t.Errorf("the receiver got the log: %v", hasRejected.Load())
			}
		})
	}
}
