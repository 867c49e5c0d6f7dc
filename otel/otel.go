// Package shardjobotel traces handlers with OpenTelemetry. It imports only OpenTelemetry's API;
// the SDK and the exporter are the caller's.
package shardjobotel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/internal/tracecontext"
)

const (
	instrumentationScope = "github.com/shardjob/shardjob/otel"
	// maxMessageBytes fits a panic's stack, and keeps a batch of spans small enough to export.
	maxMessageBytes = 4 << 10
)

var errContinuousReturned = errors.New("the continuous handler returned before its context was cancelled")

// Middleware returns middleware that makes a span, named after the job, for each attempt. The
// handler's context carries the span, and [shardjob.Shard.Logger] its ids. With a nil provider it
// uses the global one.
//
// The span of a requested run is a child of its caller's, and that of a step a child of its workflow's. Any other
// starts a trace: handlers inherit the values of Run's context, and a span among those would otherwise be the parent
// of every run of the process.
func Middleware(provider trace.TracerProvider) shardjob.Middleware {
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	tracer := provider.Tracer(instrumentationScope)
	return func(next shardjob.Handler) shardjob.Handler {
		return func(ctx context.Context, s *shardjob.Shard) error {
			var caller record.TraceContext
			caller.Parent, caller.State = s.TraceContext()
			ctx, span := tracer.Start(tracecontext.With(ctx, caller), s.Job, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(getAttributes(ctx, s)...))
			defer span.End()
			own := tracecontext.Get(ctx)
			s.SetTraceContext(own.Parent, own.State)
			if ids := span.SpanContext(); ids.IsSampled() {
				s.SetLogger(s.Logger().With("trace_id", ids.TraceID().String(), "span_id", ids.SpanID().String()))
			}
			err := next(ctx, s)
			if span.IsRecording() {
				recordOutcome(span, s, err, context.Cause(ctx))
			}
			return err
		}
	}
}

// getAttributes omits the parameters, which may contain secrets.
func getAttributes(ctx context.Context, s *shardjob.Shard) []attribute.KeyValue {
	all := []attribute.KeyValue{
		attribute.String("shardjob.job", s.Job),
		attribute.Int("shardjob.item", s.Item),
		attribute.Int("shardjob.count", s.Count),
		attribute.String("shardjob.fire_time", s.FireTime.UTC().Format(time.RFC3339Nano)),
		attribute.String("shardjob.run_id", s.RunID()),
		attribute.Int("shardjob.attempt", s.Attempt),
		attribute.Bool("shardjob.recovered", s.Recovered),
		attribute.Int64("shardjob.token", s.Token),
		attribute.String("shardjob.instance", s.Instance),
	}
	if s.Request != "" {
		all = append(all, attribute.String("shardjob.request", s.Request))
	}
	if timer := timerstore.GetAttempt(ctx); timer != nil {
		all = append(all, attribute.String("shardjob.timer", timer.ID))
	}
	return all
}

// recordOutcome records a handler's err on span. cause is the cancellation cause of its context, if any.
func recordOutcome(span trace.Span, s *shardjob.Shard, err, cause error) {
	outcome, failed := classifyOutcome(err, cause)
	switch {
	case !s.Continuous:
	case cause == nil:
		outcome, failed, err = "failed", true, cmp.Or(err, errContinuousReturned)
	case errors.Is(cause, shardjob.ErrLeaseLost):
		outcome, failed, err = "cut_off", true, cause
	default: // a cancellation is the normal end of a continuous run
		outcome, failed, err = "stopped", false, cause
	}
	span.SetAttributes(attribute.String("shardjob.outcome", outcome))
	if err == nil {
		return
	}
	// One string that is not UTF-8 makes an OTLP exporter drop its whole batch.
	message := strings.ToValidUTF8(record.TruncateText(fmt.Sprint(err), maxMessageBytes), "\uFFFD")
	if !failed {
		span.SetAttributes(attribute.String("shardjob.message", message))
		return
	}
	span.SetStatus(codes.Error, message)
	span.AddEvent("exception", trace.WithAttributes(
		attribute.String("exception.type", fmt.Sprintf("%T", err)), attribute.String("exception.message", message)))
}

func classifyOutcome(err, cause error) (outcome string, failed bool) {
	switch {
	case err == nil:
		return "succeeded", false
	case errors.Is(cause, shardjob.ErrStopped), errors.Is(cause, shardjob.ErrSuperseded):
		return "stopped", true
	case shardjob.IsSkip(err):
		return "skipped", false
	case errors.Is(cause, shardjob.ErrTimeout), errors.Is(err, shardjob.ErrTimeout):
		return "timed_out", true
	case errors.Is(err, shardjob.ErrYield):
		return "yielded", false
	case errors.Is(cause, shardjob.ErrLeaseLost), errors.Is(cause, shardjob.ErrDrained):
		return "cut_off", true
	}
	return "failed", true
}
