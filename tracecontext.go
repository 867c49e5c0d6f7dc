package shardjob

import "github.com/shardjob/shardjob/internal/model/record"

// TraceContext returns the values of the W3C headers traceparent and tracestate for work that the run starts, or
// empty strings. They identify the attempt's span under tracing middleware, and otherwise the span of the caller that
// requested the run.
func (s *Shard) TraceContext() (traceparent, tracestate string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.traceContext != nil:
		return s.traceContext.Parent, s.traceContext.State
	case s.attempt != nil && s.attempt.Request != nil:
		return s.attempt.Request.Trace.Parent, s.attempt.Request.Trace.State
	}
	return "", ""
}

// SetTraceContext replaces the values that TraceContext returns. It is for middleware.
func (s *Shard) SetTraceContext(traceparent, tracestate string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.traceContext = &record.TraceContext{Parent: traceparent, State: tracestate}
}
