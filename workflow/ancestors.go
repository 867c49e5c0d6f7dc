package workflow

import (
	"context"
	"fmt"
	"slices"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/registry"
)

// ancestorReader reads the results of a step's ancestors for one attempt of that step.
type ancestorReader struct {
	attempt
	ctx      context.Context // the attempt's
	location *workflowstore.AncestorRef
}

// readAncestors returns at least the ancestor called name, if there is one, or all ancestors if name is empty.
func (e *ancestorReader) readAncestors(name string) (map[string]Parent, error) {
	found := map[string]Parent{}
	add := func(step string, stored workflowstore.Parent) {
		if _, nearer := found[step]; !nearer {
			found[step] = newParent(stored)
		}
	}
	visited := map[string]bool{} // a workflow occurs once among the callers, unless a record is corrupt
	for location := e.location; location != nil && !visited[location.Workflow]; {
		visited[location.Workflow] = true
		err := e.retryOperation(e.ctx, func() error {
			flow, err := e.readPlan(location)
			if isPermanentError(err) {
				flow, err = e.readRenamedPlan(*location, err)
			}
			if err != nil {
				return err
			}
			steps := slices.DeleteFunc(flow.Plan.Graph.Ancestors(location.Step), func(s workflowstore.Step) bool { return name != "" && s.Name != name })
			runs, err := e.store.ReadSteps(e.ctx, flow, steps)
			if err != nil {
				return err
			}
			for i, step := range steps {
				add(step.Name, getStepResult(&runs[i]))
			}
			for step, parent := range flow.Plan.Call.Parents {
				add(step, parent)
			}
			location = flow.Plan.Call.Ancestors
			return nil
		})
		if isPermanentError(err) {
			return nil, shardjob.NoRetry(err)
		}
		if _, has := found[name]; has || err != nil {
			return found, err
		}
	}
	return found, nil
}

// readPlan returns the run that first requested the step. A resume repeats that request, so if the run was trimmed,
// it returns the last run that resumed it.
func (e *ancestorReader) readPlan(location *workflowstore.AncestorRef) (*workflowstore.Run, error) {
	flow, err := e.store.ReadPlan(e.ctx, location.Workflow, location.RunID)
	if flow != nil || err != nil {
		return flow, err
	}
	heads, _, err := e.store.ReadHeads(e.ctx, location.Workflow)
	if last := findLastRun(heads, &workflowstore.Head{RunID: location.RunID, Origin: location.Origin}); last != nil && err == nil {
		flow, err = e.store.ReadPlan(e.ctx, location.Workflow, last.RunID)
	}
	if flow == nil && err == nil {
		err = permanentError{fmt.Errorf("the outputs of its earlier steps are no longer stored; run all of workflow %q again", location.Workflow)}
	}
	return flow, err
}

// readRenamedPlan is readPlan under the new name of the location's workflow. It returns missing if there is none, and
// an error that can be retried while the runs are moving.
func (e *ancestorReader) readRenamedPlan(location workflowstore.AncestorRef, missing error) (*workflowstore.Run, error) {
	name, err := e.store.ResolveName(e.ctx, location.Workflow)
	if err != nil {
		return nil, err
	}
	rename, _, err := e.store.ReadRename(e.ctx, name)
	switch {
	case err != nil:
		return nil, err
	case rename.IsMoving():
		return nil, &registry.RenameError{Rename: rename}
	case name == location.Workflow:
		return nil, missing
	}
	location.Workflow = name
	return e.readPlan(&location)
}
