package monitoring_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	shardjobotel "github.com/shardjob/shardjob/otel"
)

func TestEachAttemptInAClusterHasASpan(t *testing.T) {
	c := newTestCluster(t)
	recorder := tracetest.NewSpanRecorder()
	tracing := shardjobotel.Middleware(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))
	c.Start(shardjob.Config{Middleware: []shardjob.Middleware{tracing}}, shardjob.Job{
		Name: "flaky", Timeout: 2 * time.Second, Retry: shardjob.Retry{Max: 3, Delay: time.Millisecond},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			switch s.Attempt {
			case 1:
				panic("oops")
			case 2:
				<-ctx.Done()
				return errors.New("too slow")
			}
			return nil
		},
	})
	c.Trigger("flaky", admin.TriggerOptions{})

	var got []string
	for _, span := range recorder.Ended() {
		attributes := attribute.NewSet(span.Attributes()...)
		outcome, _ := attributes.Value("shardjob.outcome")
		message, _, _ := strings.Cut(span.Status().Description, "\n")
		got = append(got, outcome.AsString()+" "+message)
	}
	if want := []string{"failed panic: oops", "timed_out too slow", "succeeded "}; !slices.Equal(got, want) {
		t.Errorf("the spans are %q, want %q", got, want)
	}
}
