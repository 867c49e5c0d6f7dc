package reshard

import (
	"context"
	"slices"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// findStarvedRequests returns the requests for a deferred count that must run under the running count,
// since they could otherwise wait for ever. A run of a later fire defers the change, and either that run
// can be waiting for the request, or its fire came after the request, as the next one's will too.
func findStarvedRequests(ctx context.Context, env election.Env, job *registry.Job, now record.Time) ([]*record.Request, error) {
	pending := slices.DeleteFunc(slices.Clone(job.Requests), func(r *record.Request) bool {
		return r.Epoch != record.PendingEpoch || r.NotBefore > now
	})
	if len(pending) == 0 {
		return nil, nil
	}
	items, _, err := itemstore.Read(ctx, env.Term.Registry(), itemstore.Query{Job: job.Name, Count: job.Active.Counts[0]})
	if err != nil {
		return nil, err
	}
	var deferringFire record.Time
	for _, it := range items[0] {
		for _, run := range it.Open {
			if jobconfig.DefersCount(&run, now) {
				deferringFire = max(deferringFire, run.Fire)
			}
		}
	}
	// While a backfill defers the change, a scheduled run that waits is not what the requests wait for.
	hasBackfill := slices.ContainsFunc(job.Requests, func(r *record.Request) bool {
		return r.Kind == record.KindBackfill && r.Epoch != record.PendingEpoch
	})
	// The search is linear in the namespace, so it runs only if its result matters.
	isCyclic := slices.ContainsFunc(pending, func(r *record.Request) bool { return deferringFire > r.Fire }) && dependsOnItself(env.Cache, job.Name)
	return slices.DeleteFunc(pending, func(r *record.Request) bool {
		canDeadlock := isCyclic && deferringFire > r.Fire
		isOvertaken := !hasBackfill && deferringFire > max(r.Created, r.NotBefore) && deferringFire <= now
		return !canDeadlock && !isOvertaken
	}), nil
}

// dependsOnItself reports whether a job's upstream jobs lead back to it, which they may through a past window. An
// owner and its jobs count as depending on each other, and a caller as depending on the job of its open request.
func dependsOnItself(cache *registry.Cache, name string) bool {
	edges := map[string][]string{}
	for _, job := range cache.Jobs() {
		if job.Active == nil {
			continue
		}
		for _, upstream := range job.Active.Upstream() {
			edges[job.Name] = append(edges[job.Name], cache.ResolveJob(upstream).Name)
		}
		if owner := job.Active.Owner(); owner != "" {
			if edges[owner] = append(edges[owner], job.Name); job.Name != name {
				edges[job.Name] = append(edges[job.Name], owner)
			}
		}
		for _, request := range job.Requests {
			for _, caller := range record.ParseEnvelope[record.Envelope](request.Parameter).Callers {
				edges[caller] = append(edges[caller], job.Name)
			}
		}
	}
	visited := map[string]bool{}
	for queue := []string{name}; len(queue) > 0; queue = queue[1:] {
		for _, next := range edges[queue[0]] {
			if !visited[next] {
				visited[next], queue = true, append(queue, next)
			}
		}
	}
	return visited[name]
}
