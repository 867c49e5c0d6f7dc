package admin

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/typedjson"
)

// TriggerWith is [Client.Trigger] with parameter encoded as JSON, for a handler from shardjob.NewTypedHandler.
// options.Parameter must be empty.
func (c *Client) TriggerWith[P any](ctx context.Context, job string, parameter P, options TriggerOptions) (Request, error) {
	if options.Parameter != "" {
		return Request{}, status.WrapJobError(job, errors.New("both parameter and TriggerOptions.Parameter are set; leave the latter empty"))
	}
	data, err := typedjson.Encode(parameter)
	if err != nil {
		return Request{}, status.WrapJobError(job, fmt.Errorf("parameter: %w", err))
	}
	options.Parameter = string(data)
	return c.Trigger(ctx, job, options)
}

// DecodeOutputs returns Outputs decoded from JSON, by item. It fails unless State is Succeeded, so that a caller
// cannot take the outputs of some items for those of all.
func (o Outcome) DecodeOutputs[O any]() (map[int]O, error) {
	if o.State != Succeeded {
		return nil, status.WrapJobError(o.Job, fmt.Errorf("request %q has the state %s and the message %q", o.ID, o.State, o.Message))
	}
	outputs, err := typedjson.DecodeOutputs[O](o.Outputs)
	if err != nil {
		return nil, status.WrapJobError(o.Job, fmt.Errorf("request %q: %w", o.ID, err))
	}
	return outputs, nil
}
