package shardjobotel_test

import (
	"context"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/tracecontext"
	shardjobotel "github.com/shardjob/shardjob/otel"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

// tracedCluster is a cluster on a fake clock whose instances share a span recorder.
type tracedCluster struct {
	*cluster.Cluster
	provider *sdktrace.TracerProvider
	spans    *tracetest.SpanRecorder
}

func runWithTracedCluster(t *testing.T, test func(t *testing.T, c tracedCluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := tracedCluster{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test"), spans: tracetest.NewSpanRecorder()}
		c.provider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(c.spans))
		c.Ctx, c.Defaults.Middleware = t.Context(), []shardjob.Middleware{shardjobotel.Middleware(c.provider)}
		test(t, c)
	})
}

func (c tracedCluster) startWorkflows(workflows ...workflow.Workflow) *shardjobtest.Instance {
	in := c.Prepare(shardjob.Config{})
	for _, w := range workflows {
		c.RequireNoError(workflow.Register(in.Scheduler, w))
	}
	in.Start(context.Background())
	return in
}

// requireParents compares the name of each ended span's parent, by the span's name. A root has the parent "".
func (c tracedCluster) requireParents(expected map[string]string) {
	c.T.Helper()
	names, parents := map[trace.SpanID]string{}, map[string]string{}
	for _, span := range c.spans.Ended() {
		names[span.SpanContext().SpanID()] = span.Name()
	}
	for _, span := range c.spans.Ended() {
		parents[span.Name()] = names[span.Parent().SpanID()]
	}
	if !maps.Equal(parents, expected) {
		c.T.Fatalf("the spans have the parents %v, expected %v", parents, expected)
	}
}

func TestATriggeredWorkflowIsOneTraceUnderItsCaller(t *testing.T) {
	runWithTracedCluster(t, func(t *testing.T, c tracedCluster) {
		c.startWorkflows(workflow.Workflow{Name: "outer", Steps: []workflow.Step{
			{Name: "first", Handler: cluster.Succeed}, {Name: "call", Workflow: "inner", After: []string{"first"}},
		}})
		c.startWorkflows(workflow.Workflow{Name: "inner", Steps: []workflow.Step{{Name: "last", Handler: cluster.Succeed}}})
		ctx, span := c.provider.Tracer("test").Start(c.Ctx, "caller")
		c.RequireOutcome(c.Must(c.Admin.Trigger(ctx, "outer", admin.TriggerOptions{})), admin.Succeeded)
		span.End()
		c.requireParents(map[string]string{"caller": "", "outer": "caller", "outer.first": "outer", "inner": "outer", "inner.last": "inner"})
	})
}

func TestTheStepsOfAScheduledRunShareATraceThroughAHandover(t *testing.T) {
	runWithTracedCluster(t, func(t *testing.T, c tracedCluster) {
		gate, steps := c.NewGate(), c.Prepare(shardjob.Config{})
		c.RequireNoError(workflow.RegisterStep(steps.Scheduler, "w", shardjob.Job{Name: "a", Handler: gate.Wait}))
		c.RequireNoError(workflow.RegisterStep(steps.Scheduler, "w", shardjob.Job{Name: "b", Handler: cluster.Succeed}))
		steps.Start(context.Background())
		w := workflow.Workflow{Name: "w", Cron: "@every 1m", Steps: []workflow.Step{{Name: "a", Remote: true}, {Name: "b", Remote: true, After: []string{"a"}}}}
		firstDriver := c.startWorkflows(w)
		synctest.Sleep(65 * time.Second)
		c.RequireNoError(firstDriver.Stop())
		c.startWorkflows(w)
		synctest.Sleep(5 * time.Second)
		gate.Open()
		synctest.Sleep(5 * time.Second)

		c.requireParents(map[string]string{"w": "", "w.a": "w", "w.b": "w"})
		spans := c.spans.Ended()
		for _, span := range spans {
			if span.Name() != "w" && span.Parent().SpanID() != spans[0].SpanContext().SpanID() {
				t.Errorf("the parent of %s is not the first driver's span", span.Name())
			}
		}
	})
}

func TestAHandlerWithoutMiddlewareGetsItsCallersBoundedTraceContext(t *testing.T) {
	runWithTracedCluster(t, func(t *testing.T, c tracedCluster) {
		c.Defaults.Middleware = nil
		c.StartInstance("a", shardjob.Job{Name: "j", Handler: func(_ context.Context, s *shardjob.Shard) error {
			parent, state := s.TraceContext()
			return s.SetOutput([]byte(parent + " " + state))
		}})
		const parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
		value := strings.Repeat("x", 200)
		for sent, expected := range map[record.TraceContext]string{
			{Parent: parent, State: "vendor=1"}:                                   parent + " vendor=1",
			{Parent: parent, State: "a=" + value + ",b=" + value + ",c=" + value}: parent + " ",
			{Parent: "invalid", State: "vendor=1"}:                                " ",
		} {
			request := c.Must(c.Admin.Trigger(tracecontext.With(c.Ctx, sent), "j", admin.TriggerOptions{}))
			if got := string(c.WaitForOutcome(request).Outputs[0]); got != expected {
				t.Errorf("%.100v arrives as %q, expected %q", sent, got, expected)
			}
		}
	})
}

func TestACancellationIsTheNormalEndOfAContinuousSpan(t *testing.T) {
	t.Parallel()
	for cause, expected := range map[error]string{nil: "failed Error", shardjob.ErrMoved: "stopped Unset", shardjob.ErrLeaseLost: "cut_off Error"} {
		ctx, cancel := context.WithCancelCause(t.Context())
		if cause != nil {
			cancel(cause)
		}
		span, _ := traceAttempt(ctx, t, &shardjob.Shard{Job: "j", Continuous: true}, newHandlerReturning(nil))
		cancel(nil)
		if got := formatAttributes(span.Attributes())["outcome"] + " " + span.Status().Code.String(); got != expected {
			t.Errorf("the cause %v gives %q, expected %q", cause, got, expected)
		}
	}
}
