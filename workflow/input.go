package workflow

import (
	"cmp"
	"context"
	"fmt"
	"maps"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/typedjson"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// Input is what a step gets from its run. The run's time and parameter are in the Shard.
type Input struct {
	// Workflow is the workflow that requested the step, or empty if it was triggered by hand.
	Workflow string
	// Parents has each step in [Step.After]. In a called workflow, a step without parents gets those
	// of the step that called it.
	Parents map[string]Parent
	// Failed is the step whose failure an [OnFailure] or [Always] step follows, and Error its message. Both are
	// empty if all parents passed.
	Failed, Error string
	// Task is the element that this call processes in a step with [Step.ForEach], and nil in any other step.
	Task *Task

	ancestors *ancestorReader
}

// Parent is the result of an earlier step.
type Parent struct {
	// State is the combined state of the step's items.
	State admin.State
	// Outputs has what each of its items passed to [shardjob.Shard.SetOutput].
	Outputs map[int][]byte
}

// Output returns the output of an earlier step's item 0, which is all of it for a step with one shard.
// It is nil if that item set none. For a step that is no parent, it reads from etcd.
func (in Input) Output(step string) ([]byte, error) {
	p, err := in.readStep(step)
	return p.Outputs[0], err
}

// DecodeOutputs returns the outputs of an earlier step's items, decoded from JSON; see [shardjob.NewTypedHandler]. An
// item that set none is left out. For a step that is no parent, it reads from etcd. It fails for a step that neither
// succeeded nor was skipped, so that an [Always] step cannot take the outputs of some items for those of all.
func (in Input) DecodeOutputs[O any](step string) (map[int]O, error) {
	p, err := in.readStep(step)
	if err != nil {
		return nil, err
	}
	if p.State.Final() && p.State != admin.Succeeded && p.State != admin.Skipped { // an Input from WithInput may have no state
		return nil, shardjob.NoRetry(fmt.Errorf("step %q has the state %s, so its outputs are incomplete; Input.Parents and Input.Outputs have those that exist", step, p.State))
	}
	outputs, err := typedjson.DecodeOutputs[O](p.Outputs)
	if err != nil {
		return nil, shardjob.NoRetry(fmt.Errorf("step %q: %w", step, err))
	}
	return outputs, nil
}

func (in Input) readStep(step string) (Parent, error) {
	found := in.Parents
	if _, has := found[step]; !has && in.ancestors != nil {
		var err error
		if found, err = in.ancestors.readAncestors(step); err != nil {
			return Parent{}, err
		}
	}
	p, has := found[step]
	if !has {
		return p, shardjob.NoRetry(fmt.Errorf("step %q does not come before this one; add it to After to get its output", step))
	}
	return p, nil
}

// Outputs returns the outputs of all earlier steps, by step and item: those of the parents, of their
// parents and so on, also in the workflows that called this one. A step without any is left out, and
// a name means the nearest workflow's step. Unless only parents have outputs, it reads from etcd.
func (in Input) Outputs() (map[string]map[int][]byte, error) {
	found := map[string]Parent{}
	if in.ancestors != nil && in.ancestors.location.Outputs {
		var err error
		if found, err = in.ancestors.readAncestors(""); err != nil {
			return nil, err
		}
	}
	maps.Copy(found, in.Parents)
	outputs := map[string]map[int][]byte{}
	for name, step := range found {
		if len(step.Outputs) > 0 {
			outputs[name] = step.Outputs
		}
	}
	return outputs, nil
}

func newParent(stored workflowstore.Parent) Parent {
	outputs := make(map[int][]byte, len(stored.Outputs))
	for item, output := range stored.Outputs {
		outputs[item] = output
	}
	return Parent{State: stored.State, Outputs: outputs}
}

type inputKey struct{}

// InputOf returns the input in the context of a step's handler. Elsewhere it is empty.
func InputOf(ctx context.Context) Input {
	in, _ := ctx.Value(inputKey{}).(Input)
	return in
}

// WithInput returns a context for calling a step's handler in a test.
func WithInput(ctx context.Context, in Input) context.Context {
	return context.WithValue(ctx, inputKey{}, in)
}

// wrapWithInput decodes the request's parameter into an Input for handler. It returns nil for a nil handler.
func (e *executor) wrapWithInput(handler shardjob.Handler, defaultParameter string) shardjob.Handler {
	if handler == nil {
		return nil
	}
	return func(ctx context.Context, s *shardjob.Shard) error {
		call := workflowstore.ParseCall(s.Parameter)
		in := Input{Parents: make(map[string]Parent, len(call.Parents)), Failed: call.Failed, Error: call.Message}
		if n := len(call.Callers); n > 0 {
			in.Workflow = call.Callers[n-1]
		}
		for name, parent := range call.Parents {
			in.Parents[name] = newParent(parent)
		}
		if call.Ancestors != nil {
			in.ancestors = &ancestorReader{executor: e, shard: s, ctx: ctx, location: call.Ancestors}
		}
		defer func(packed string) { s.Parameter = packed }(s.Parameter) // WaitFor and the handler share s
		s.Parameter, s.TimeZone = cmp.Or(call.Parameter, defaultParameter), cmp.Or(call.Zone, s.TimeZone)
		return handler(WithInput(ctx, in), s)
	}
}
