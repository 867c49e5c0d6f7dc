package assignment

import (
	"context"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// listDepartingOwners returns, for each of itemCount items, the draining or departed instance that it is assigned to, or was
// last assigned to if it has none now. It returns nil if there is no such item. A broadcast job's items do not move.
func listDepartingOwners(job *registry.Job, itemCount int, servers *registry.Servers) (owners []string) {
	old := job.Assignment
	if old == nil {
		return nil
	}
	add := func(id string, items record.Items) {
		if owners == nil {
			owners = make([]string, itemCount)
		}
		for _, item := range items {
			if item < len(owners) {
				owners[item] = id
			}
		}
	}
	for id, items := range old.Orphaned {
		add(id, items)
	}
	for id, items := range old.Items.All {
		if instance := servers.Instance(id); instance == nil || instance.Draining {
			add(id, items)
		}
	}
	if owners != nil && job.Active.Modes().Broadcast {
		return nil
	}
	return owners
}

// findOrphanedItems returns the record.Assignment.Orphaned of job for its next owners.
func findOrphanedItems(job *registry.Job, owners []string, servers *registry.Servers) (orphaned map[string]record.Items) {
	for item, from := range listDepartingOwners(job, len(owners), servers) {
		if from != "" && owners[item] == "" {
			if orphaned == nil {
				orphaned = map[string]record.Items{}
			}
			orphaned[from] = append(orphaned[from], item)
		}
	}
	return orphaned
}

// recordMoves stores where the items of draining and departed instances went, for those of the planned assignments
// that the cache shows as stored. No item waits for this record, so an error is only logged.
func (r *reconciler) recordMoves(ctx context.Context, planned map[*registry.Job]*record.Assignment, servers *registry.Servers) {
	movesByInstance := map[string][]record.Move{}
	for _, job := range slices.SortedFunc(maps.Keys(planned), compareNames) {
		previous := listDepartingOwners(job, planned[job].Count, servers)
		if previous == nil {
			continue
		}
		owners := planned[job].Owners()
		if stored, _ := r.env.Cache.Job(job.Name); stored.Assignment == nil || !slices.Equal(stored.Assignment.Owners(), owners) {
			continue
		}
		for from, itemsByOwner := range groupMovedItems(previous, owners) {
			for _, to := range slices.Sorted(maps.Keys(itemsByOwner)) {
				movesByInstance[from] = append(movesByInstance[from], record.NewMove(job.Name, itemsByOwner[to], to))
			}
		}
	}
	for instance, moves := range movesByInstance {
		if err := r.env.Term.RecordMoves(ctx, servers, instance, moves, r.env.Now()); err != nil {
			if ctx.Err() == nil {
				r.env.Log.Warn("cannot record where the items of a departed instance went", "departed", instance, "error", err)
			}
			return
		}
	}
}

// groupMovedItems returns the items that have both a previous and a next owner, by those two.
func groupMovedItems(previous, next []string) map[string]map[string]record.Items {
	moved := map[string]map[string]record.Items{}
	for item, from := range previous {
		if to := next[item]; from != "" && to != "" {
			if moved[from] == nil {
				moved[from] = map[string]record.Items{}
			}
			moved[from][to] = append(moved[from][to], item)
		}
	}
	return moved
}
