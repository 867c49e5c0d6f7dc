// Package tracecontext converts between a context's OpenTelemetry span and its stored W3C form. It needs no SDK.
package tracecontext

import (
	"context"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/shardjob/shardjob/internal/model/record"
)

// maxStateBytes is the length of tracestate that the W3C specification requires a system to propagate.
const maxStateBytes = 512

// Get returns the trace context of the span in ctx, or the zero value. It omits a state over maxStateBytes.
func Get(ctx context.Context) record.TraceContext {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	if len(headers["tracestate"]) > maxStateBytes {
		delete(headers, "tracestate")
	}
	return record.TraceContext{Parent: headers["traceparent"], State: headers["tracestate"]}
}

// With returns ctx with the remote span that stored identifies, or with no span if stored is empty or invalid.
func With(ctx context.Context, stored record.TraceContext) context.Context {
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{"traceparent": stored.Parent, "tracestate": stored.State})
}
