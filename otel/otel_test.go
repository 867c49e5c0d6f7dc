package shardjobotel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/shardjob/shardjob"
	shardjobotel "github.com/shardjob/shardjob/otel"
)

// traceAttempt calls handler through the middleware, and returns the span and the error.
func traceAttempt(ctx context.Context, t *testing.T, s *shardjob.Shard, handler shardjob.Handler) (sdktrace.ReadOnlySpan, error) {
	t.Helper()
	recorder := tracetest.NewSpanRecorder()
	err := shardjobotel.Middleware(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))(handler)(ctx, s)
	if n := len(recorder.Ended()); n != 1 {
		t.Fatalf("%d spans ended, want 1", n)
	}
	return recorder.Ended()[0], err
}

func newHandlerReturning(err error) shardjob.Handler {
	return func(context.Context, *shardjob.Shard) error { return err }
}

func formatAttributes(attributes []attribute.KeyValue) map[string]string {
	all := map[string]string{}
	for _, kv := range attributes {
		all[strings.TrimPrefix(string(kv.Key), "shardjob.")] = fmt.Sprint(kv.Value.AsInterface())
	}
	return all
}

func TestSpanHasRunAttributesAndStartsTrace(t *testing.T) {
	t.Parallel()
	ctx, outer := sdktrace.NewTracerProvider().Tracer("main").Start(t.Context(), "main")
	shard := &shardjob.Shard{
		Job: "invoices", Item: 2, Count: 12, FireTime: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC), Request: "r1",
		Attempt: 3, Recovered: true, Token: 77, Instance: "a", Parameter: "private", ItemParameter: "private",
	}
	var log strings.Builder
	shard.SetLogger(slog.New(slog.NewTextHandler(&log, nil)))
	span, _ := traceAttempt(ctx, t, shard, func(_ context.Context, s *shardjob.Shard) error {
		s.Logger().Info("hello")
		return nil
	})

	want := map[string]string{
		"job": "invoices", "item": "2", "count": "12", "fire_time": "2027-01-02T03:04:05Z", "run_id": "invoices:20270102T030405Z:2:r1",
		"request": "r1", "attempt": "3", "recovered": "true", "token": "77", "instance": "a", "outcome": "succeeded",
	}
	if got := formatAttributes(span.Attributes()); span.Name() != "invoices" || !maps.Equal(got, want) {
		t.Errorf("span %q has %v, want %v", span.Name(), got, want)
	}
	id := span.SpanContext().TraceID()
	if id == outer.SpanContext().TraceID() {
		t.Error("the span joined the trace of Run's context")
	}
	if !strings.Contains(log.String(), "trace_id="+id.String()) {
		t.Errorf("the handler's log lacks the trace id: %s", &log)
	}
}

func TestSpanRecordsAttemptOutcome(t *testing.T) {
	t.Parallel()
	declined := errors.New("declined")
	for _, c := range []struct {
		err, cause error
		outcome    string
		failed     bool
	}{
		{nil, shardjob.ErrLeaseLost, "succeeded", false},
		{declined, nil, "failed", true},
		{shardjob.NoRetry(declined), nil, "failed", true},
		{fmt.Errorf("today: %w", shardjob.Skip("a holiday")), nil, "skipped", false},
		{shardjob.ErrYield, nil, "yielded", false},
		{context.DeadlineExceeded, shardjob.ErrTimeout, "timed_out", true},
		{context.DeadlineExceeded, nil, "failed", true},
		{context.Canceled, shardjob.ErrStopped, "stopped", true},
		{context.Canceled, shardjob.ErrLeaseLost, "cut_off", true},
		{context.Canceled, shardjob.ErrDrained, "cut_off", true},
	} {
		ctx, cancel := context.WithCancelCause(t.Context())
		if c.cause != nil {
			cancel(c.cause)
		}
		span, err := traceAttempt(ctx, t, &shardjob.Shard{Job: "j"}, newHandlerReturning(c.err))
		cancel(nil)
		got := formatAttributes(span.Attributes())
		if !errors.Is(err, c.err) || got["outcome"] != c.outcome || (span.Status().Code == codes.Error) != c.failed {
			t.Fatalf("%+v: returned %v with outcome %q and status %v", c, err, got["outcome"], span.Status())
		}
		message := got["message"]
		if c.failed {
			message = formatAttributes(span.Events()[0].Attributes)["exception.message"]
		}
		if c.err != nil && message != c.err.Error() {
			t.Errorf("%+v: the span says %q", c, message)
		}
	}
}

func TestLargeBinaryErrorIsExportable(t *testing.T) {
	t.Parallel()
	span, _ := traceAttempt(t.Context(), t, &shardjob.Shard{Job: "j"}, newHandlerReturning(errors.New("bad: "+strings.Repeat("a\xff", 1<<20))))
	if text := span.Status().Description; !strings.HasPrefix(text, "bad: ") || len(text) > 16<<10 || !utf8.ValidString(text) {
		t.Errorf("the status has %d bytes, and starts with %.20q", len(text), text)
	}
}

func TestNilProviderUsesGlobalProviderSetLater(t *testing.T) {
	handler := shardjobotel.Middleware(nil)(newHandlerReturning(nil))
	recorder := tracetest.NewSpanRecorder()
	if provider, isSet := otel.GetTracerProvider().(*sdktrace.TracerProvider); isSet { // under -count
		provider.RegisterSpanProcessor(recorder)
	} else {
		otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))
	}
	if err := handler(t.Context(), &shardjob.Shard{Job: "j"}); err != nil || len(recorder.Ended()) != 1 {
		t.Errorf("got %v and %d spans", err, len(recorder.Ended()))
	}
}
