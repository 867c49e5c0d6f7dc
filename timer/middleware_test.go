package timer_test

import (
	"context"
	"fmt"
	"io"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	shardjobotel "github.com/shardjob/shardjob/otel"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/timer"
)

func getSpanAttributes(span sdktrace.ReadOnlySpan) map[string]string {
	attributes := map[string]string{}
	for _, kv := range span.Attributes() {
		attributes[strings.TrimPrefix(string(kv.Key), "shardjob.")] = fmt.Sprint(kv.Value.AsInterface())
	}
	return attributes
}

func TestEachAttemptHasItsOwnSpan(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		recorder := tracetest.NewSpanRecorder()
		middleware := shardjobotel.Middleware(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))
		config := testConfig{Timeout: time.Second, Retry: shardjob.Retry{Max: 2}, Handler: func(ctx context.Context, event testEvent) error {
			event.Shard.Logger().Info("charging", "context_span", trace.SpanContextFromContext(ctx).SpanID().String())
			switch event.Attempt {
			case 1:
				panic("invalid order")
			case 2:
				return sleep(ctx, time.Hour)
			}
			return nil
		}}
		instance := q.startInstance(shardjob.Config{Middleware: []shardjob.Middleware{middleware}}, config)
		q.set(testTimer{ID: "order-42", At: midnight, Payload: "card number"})
		q.waitUntilEmpty()
		q.RequireNoError(instance.Stop()) // this would end a span of the queue's item
		spans, calls := recorder.Ended(), q.requireCalls("", 3)
		if len(spans) != len(calls) {
			t.Fatalf("%d spans have ended, expected one for each of the %d attempts", len(spans), len(calls))
		}
		for i, outcome := range []string{"failed", "timed_out", "succeeded"} {
			span, attributes := spans[i], getSpanAttributes(spans[i])
			if attributes["outcome"] != outcome || attributes["timer"] != "order-42" || attributes["run_id"] != calls[i].RunID || attributes["attempt"] != fmt.Sprint(i+1) ||
				(span.Status().Code == codes.Error) != (outcome != "succeeded") || strings.Contains(fmt.Sprint(attributes), "card number") {
				t.Errorf("span %d has the status %v and the attributes %v, expected the outcome %q and no payload", i, span.Status(), attributes, outcome)
			}
			if id := span.SpanContext().SpanID().String(); !q.Log.Contains("timer=order-42", "span_id="+id, "context_span="+id) {
				t.Errorf("no log line has the timer and the id %s of span %d", id, i)
			}
		}
	})
}

func TestFailureLeadsToTheLogOfEachAttempt(t *testing.T) {
	q := newRealQueue(t)
	const token = "0123456789abcdef"
	store := q.Must(runlog.Open(runlog.Config{Dir: t.TempDir()}))
	t.Cleanup(store.Close)
	server := httptest.NewUnstartedServer(nil)
	logs := logclient.Client{URL: "http://" + server.Listener.Addr().String(), Token: token}
	server.Config.Handler = q.Must(store.Handler(token, logs.URL))
	server.Start()
	t.Cleanup(server.Close)

	config := testConfig{Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond}, Handler: func(ctx context.Context, event testEvent) error {
		output := runlog.Output(ctx, event.Shard)
		defer output.Close()
		fmt.Fprintf(output, "attempt %d of %s\n", event.Attempt, event.ID)
		return errDeclined
	}}
	instance := q.startInstance(shardjob.Config{Middleware: []shardjob.Middleware{store.Middleware}}, config)
	// These timers have the same partition and the same fire time.
	ids, at := []string{getScheduleID(0), getScheduleID(2)}, time.Now()
	q.set(testTimer{ID: ids[0], At: at}, testTimer{ID: ids[1], At: at})
	for _, run := range q.WaitForRuns(queueName, admin.Query{States: []admin.State{admin.Failed}}, len(ids)) {
		var id string
		q.Must(fmt.Sscanf(run.Message, "timer %q:", &id))
		if failure := q.requireState(id, timer.Failed).Failure; failure.RunID != run.ID || failure.Instance != run.Instance {
			t.Errorf("the failure %+v does not identify the run %+v", failure, run)
		}
		attempts := q.Must(logs.Attempts(q.Ctx, run.ID))
		if len(attempts) != 2 || run.Instance != instance.ID {
			t.Fatalf("the run %+v has the logs %+v, expected 2 on instance %q", run, attempts, instance.ID)
		}
		for i, attempt := range attempts {
			body := q.Must(logs.Open(q.Ctx, run.ID, attempt.ID, logclient.Options{}))
			text := string(q.Must(io.ReadAll(body)))
			q.RequireNoError(body.Close())
			if expected := fmt.Sprintf("attempt %d of %s\n", i+1, id); text != expected {
				t.Errorf("log %d of run %q is %q, expected %q", i, run.ID, text, expected)
			}
		}
	}
}
