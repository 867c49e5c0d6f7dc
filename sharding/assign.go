package sharding

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Assign places the items of all jobs, and returns one Assignment for each job in the same order.
// custom holds users' own strategies by name; a job whose strategy is missing or fails is placed
// by Balanced. The result does not depend on the order of jobs, and with the built-in strategies
// feeding it back as Current changes nothing, unless Load has reached its limit of moves for one call.
func Assign(jobs []Job, custom map[string]Strategy) []Assignment {
	order := make([]int, len(jobs))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(jobs[a].Name, jobs[b].Name) })

	f := &cluster{byID: map[string]*node{}, groups: map[groupKey]*group{}}
	assignments := make([]Assignment, len(jobs))
	plans := make([]plan, 0, len(jobs))
	var loadPlans []loadPlan
	meanLoad := getMeanLoad(jobs, order)
	for _, i := range order {
		job, a := &jobs[i], &assignments[i]
		a.Owners = make([]string, max(job.Count, 0))
		g := f.getGroup(job)
		if a.Problem = g.problem; a.Problem != "" {
			continue
		}
		placed, err := applyStrategy(job, g, custom, a)
		if err != nil {
			a.Problem = fmt.Sprintf("%v, so the job is placed by %q", err, Balanced)
		}
		applyPins(job, g, a)
		if job.Placement.Strategy == Load && meanLoad > 0 {
			loadPlans = append(loadPlans, loadPlan{job, g, a.Owners})
			continue
		}
		if a.Rotation == nil { // a rotating item loads all instances equally
			g.addLoad(a.Owners)
		}
		if !placed {
			plans = append(plans, newPlan(job, g, a.Owners))
		}
	}
	placeByLoad(loadPlans, meanLoad)
	f.balance(plans)
	for i := range plans {
		plans[i].fillOwners()
	}
	return assignments
}

// applyStrategy fills in a, unless the strategy is Balanced or Load.
func applyStrategy(job *Job, g *group, custom map[string]Strategy, a *Assignment) (placed bool, err error) {
	switch name := job.Placement.Strategy; name {
	case "", Balanced, Load:
		return false, nil
	case Average, Odevity, RoundRobin:
		assignBlocks(a.Owners, getInstanceOrder(job, g.instances))
	case Rotate:
		if job.Count != 1 {
			return false, newRotateCountError(job.Count)
		}
		a.Rotation = getInstanceOrder(job, g.instances)
		a.Owners[0] = a.Rotation[0]
	default:
		owners, err := callCustomStrategy(custom[name], *job, g)
		if err != nil {
			return false, fmt.Errorf("strategy %q %w", name, err)
		}
		copy(a.Owners, owners)
		for item, id := range owners {
			if id == "" && !job.isPinned(item) {
				a.Problem = fmt.Sprintf("strategy %q left item %d unassigned", name, item)
				break
			}
		}
	}
	return true, nil
}

// callCustomStrategy runs a user's strategy and validates its result. The caller prefixes its errors with the name.
func callCustomStrategy(strategy Strategy, job Job, g *group) (owners []string, err error) {
	if strategy == nil {
		return nil, errors.New("is not registered on the leader")
	}
	defer func() {
		if cause := recover(); cause != nil {
			owners, err = nil, fmt.Errorf("panicked with %.200q", fmt.Sprint(cause))
		}
	}()
	// A strategy is likely to sort Instances or edit Current in place.
	job.Instances, job.Current = slices.Clone(g.instances), slices.Clone(job.Current)
	job.Placement.Static = maps.Clone(job.Placement.Static)
	owners = strategy(job)
	if len(owners) != job.Count {
		return nil, fmt.Errorf("returned %d owners for %d items", len(owners), job.Count)
	}
	for item, id := range owners {
		if _, known := g.index[id]; !known && id != "" {
			return nil, fmt.Errorf("gave item %d to %.200q, which is not one of the job's instances", item, id)
		}
	}
	return owners, nil
}

// applyPins overrides the owners of pinned items, and adds those that have no instance to a.Problem.
func applyPins(job *Job, g *group, a *Assignment) {
	if len(job.Placement.Static) == 0 {
		return
	}
	var unassigned []int
	nextIndex := map[string]int{}
	for item := range a.Owners {
		if !job.isPinned(item) {
			continue
		}
		a.Rotation = nil
		target := strings.TrimSpace(job.Placement.Static[item])
		switch ids := g.resolvePin(target); {
		case len(ids) == 0:
			a.Owners[item] = ""
			unassigned = append(unassigned, item)
		case slices.Contains(ids, job.getCurrentOwner(item)):
			a.Owners[item] = job.getCurrentOwner(item)
		default:
			a.Owners[item] = ids[nextIndex[target]%len(ids)]
			nextIndex[target]++
		}
	}
	if len(unassigned) > 0 {
		problem := fmt.Sprintf("item %d is pinned to %q, where no instance can take the job", unassigned[0], job.Placement.Static[unassigned[0]])
		a.Problem = strings.TrimPrefix(a.Problem+"; "+problem, "; ")
	}
	if len(unassigned) > 1 {
		a.Problem += fmt.Sprintf(" (%d pinned items are unassigned)", len(unassigned))
	}
}

func (j *Job) isPinned(item int) bool {
	_, ok := j.Placement.Static[item]
	return ok
}

func (j *Job) getCurrentOwner(item int) string {
	if item < len(j.Current) {
		return j.Current[item]
	}
	return ""
}
