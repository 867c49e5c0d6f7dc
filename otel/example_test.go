package shardjobotel_test

import (
	"context"
	"errors"
	"fmt"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/shardjob/shardjob"
	shardjobotel "github.com/shardjob/shardjob/otel"
)

func ExampleMiddleware() {
	exporter := tracetest.NewInMemoryExporter() // a service would use an OTLP exporter
	provider := sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))
	config := shardjob.Config{Middleware: []shardjob.Middleware{shardjobotel.Middleware(provider)}}

	invoices := func(ctx context.Context, _ *shardjob.Shard) error {
		_, span := provider.Tracer("billing").Start(ctx, "charge") // a child of the attempt's span
		defer span.End()
		return errors.New("the bank is unreachable")
	}

	// A scheduler with that config wraps and calls the handler like this.
	_ = config.Middleware[0](invoices)(context.Background(), &shardjob.Shard{Job: "invoices", Count: 1, Attempt: 1})

	for _, span := range exporter.GetSpans() {
		fmt.Printf("%s: has a parent: %v, error: %q\n", span.Name, span.Parent.IsValid(), span.Status.Description)
	}
	// Output:
	// charge: has a parent: true, error: ""
	// invoices: has a parent: false, error: "the bank is unreachable"
}
