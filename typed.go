package shardjob

import (
	"context"
	"fmt"
	"reflect"

	"github.com/shardjob/shardjob/internal/typedjson"
)

// NewTypedHandler returns a [Handler] that decodes [Shard.Parameter] from JSON for handler, and encodes its result as
// the run's output. An empty parameter is the zero P, and an O of struct{} sets no output.
//
// A parameter that does not decode, or has a field that P lacks, fails the run without a retry. So does an output that
// cannot be stored, since a retry would repeat the work. With a nil handler it returns nil.
func NewTypedHandler[P, O any](handler func(ctx context.Context, s *Shard, parameter P) (O, error)) Handler {
	if handler == nil {
		return nil
	}
	return func(ctx context.Context, s *Shard) error {
		parameter, err := typedjson.DecodeParameter[P](s.Parameter)
		if err != nil {
			return NoRetry(err)
		}
		output, err := handler(ctx, s, parameter)
		if err != nil || reflect.TypeFor[O]() == reflect.TypeFor[struct{}]() {
			return err
		}
		data, err := typedjson.Encode(output)
		if err == nil {
			err = s.SetOutput(data)
		}
		if err != nil {
			return NoRetry(fmt.Errorf("the handler succeeded, but its output was not stored: %w", err))
		}
		return nil
	}
}
