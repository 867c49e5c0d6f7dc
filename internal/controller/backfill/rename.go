package backfill

import (
	"context"
	"slices"

	"github.com/shardjob/shardjob/internal/dependency"
)

// renameJobs returns graph with the result of resolve for each name. A stored plan keeps the names that its jobs had
// when it was made.
func renameJobs(graph *dependency.Graph, resolve func(name string) string) *dependency.Graph {
	isRenamed := func(name string) bool { return resolve(name) != name }
	if !slices.ContainsFunc(graph.Jobs, func(job dependency.PlanJob) bool {
		return isRenamed(job.Name) || slices.ContainsFunc(job.Calls, isRenamed)
	}) {
		return graph
	}
	renamed, plan := *graph, *graph.Plan
	renamed.Plan, plan.Jobs = &plan, slices.Clone(plan.Jobs)
	for i := range plan.Jobs {
		job := &plan.Jobs[i]
		job.Name, job.Calls = resolve(job.Name), slices.Clone(job.Calls)
		for n, call := range job.Calls {
			job.Calls[n] = resolve(call)
		}
	}
	return &renamed
}

// readCurrentNames gives the jobs of b their current names, without a watch cache.
func (s *Store) readCurrentNames(ctx context.Context, b *Backfill) error {
	var names []string
	for _, job := range b.Graph.Jobs {
		names = append(append(names, job.Name), job.Calls...)
	}
	actives, err := s.Registry.ReadActives(ctx, names)
	current := map[string]string{}
	for _, name := range names {
		if current[name] = name; actives[name] == nil && err == nil {
			current[name], err = s.Registry.ResolveName(ctx, name)
		}
	}
	if err == nil {
		b.Graph = renameJobs(b.Graph, func(name string) string { return current[name] })
	}
	return err
}
