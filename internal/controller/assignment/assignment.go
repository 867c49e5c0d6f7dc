// Package assignment is the controller that assigns items to instances.
package assignment

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

// Controller keeps the stored assignments current with the jobs' settings, the live instances and the items' loads.
type Controller struct {
	// AssignerID is empty for the leader. Each instance also runs a Controller with its own id for the whole session;
	// see getAssignerID.
	AssignerID string
	Strategies map[string]sharding.Strategy
}

// reconciler is the state of one call of Controller.Run.
type reconciler struct {
	Controller
	env     election.Env
	planned []*registry.Job // the jobs whose assignments the last plan left as they were, sorted by name
	// delegated has the jobs for which isDelegated holds. An instance's own Controller considers no others.
	delegated map[string]*registry.Job
	loads     loadTracker
}

// Run implements [election.Controller].
func (c Controller) Run(ctx context.Context, env election.Env) {
	component := "assigning items"
	if c.AssignerID != "" {
		component += " in place of the leader"
	}
	r := &reconciler{Controller: c, env: env, delegated: map[string]*registry.Job{}}
	env.Cache.Reconcile(ctx, env.NewReporter(component), func(changes registry.Changes) (time.Duration, error) {
		if r.applyChanges(changes) || r.loads.isRoundDue(time.Now()) {
			if err := r.storePlan(ctx); err != nil {
				return 0, err
			}
		}
		return r.loads.getRoundDelay(time.Now()), nil
	})
}

// applyChanges reports whether changes can affect an assignment. Most are requests, which move nothing.
func (r *reconciler) applyChanges(changes registry.Changes) (isStale bool) {
	for name := range changes.Jobs {
		job, _ := r.env.Cache.Job(name)
		_, wasDelegated := r.delegated[name]
		if delete(r.delegated, name); isDelegated(job) {
			r.delegated[name] = job
		} else if r.AssignerID != "" && !wasDelegated {
			continue
		}
		isStale = isStale || isPlanOutdated(r.planned, job)
	}
	return isStale || changes.Members || changes.Declarations
}

// isPlanOutdated reports whether a job's settings or assignment differ from those in planned, which is sorted by
// name.
func isPlanOutdated(planned []*registry.Job, job *registry.Job) bool {
	old := &registry.Job{}
	if i, found := slices.BinarySearchFunc(planned, job, compareNames); found {
		old = planned[i]
	}
	return old.AssignmentRev != job.AssignmentRev || old.ActiveRev != job.ActiveRev && !hasSamePlacement(old, job)
}

// hasSamePlacement reports whether a change of a job's settings, such as a pause, leaves the plan's input as it was.
// The plan covers all jobs, so it would cost far more than the edit.
func hasSamePlacement(old, job *registry.Job) bool {
	return old.Active != nil && job.Active != nil && !isDelegated(old) && old.Deleted() == job.Deleted() &&
		old.Active.Counts[0] == job.Active.Counts[0] && reflect.DeepEqual(old.Active.Placement, job.Active.Placement) &&
		maps.Equal(old.Active.Annotations, job.Active.Annotations)
}

func compareNames(a, b *registry.Job) int { return strings.Compare(a.Name, b.Name) }

// storePlan stores the assignments that r is responsible for and that differ from the stored ones.
func (r *reconciler) storePlan(ctx context.Context) error {
	all, servers := slices.SortedFunc(maps.Values(r.delegated), compareNames), r.env.Cache.Servers()
	if r.AssignerID == "" {
		all = r.env.Cache.Jobs()
	}
	jobs := slices.DeleteFunc(slices.Clone(all), func(job *registry.Job) bool {
		unreadable := job.Assignment == nil && job.AssignmentRev != 0
		return job.Active == nil || job.Deleted() || unreadable || getAssignerID(job, servers) != r.AssignerID
	})
	r.loads.setJobs(jobs)
	isRound := r.loads.isRoundDue(time.Now())
	if isRound {
		samples, err := r.env.Term.Registry().ReadLoads(ctx)
		if err != nil {
			return err
		}
		r.loads.startRound(samples, time.Now())
	}
	began := time.Now()
	changed := r.planAssignments(jobs, servers, isRound)
	planning := time.Since(began)
	rev, err := r.env.Term.Assign(ctx, changed)
	if err != nil {
		return err
	}
	// Any edit rejects a job's write, so the next change of such a job must cause a new plan.
	r.planned = slices.DeleteFunc(all, func(job *registry.Job) bool { return changed[job] != nil })
	r.env.Cache.AwaitServers(ctx, rev)
	r.recordMoves(ctx, changed, servers)
	backoff.Sleep(ctx, planning) // limits a stream of changes to half a core
	return nil
}

// planAssignments returns those of the jobs' assignments that differ from the stored ones.
func (r *reconciler) planAssignments(jobs []*registry.Job, servers *registry.Servers, isRound bool) map[*registry.Job]*record.Assignment {
	inputs := make([]sharding.Job, len(jobs))
	var eligible, scratch []sharding.Instance
	for i, job := range jobs {
		scratch = servers.AppendEligible(scratch[:0], job.Name)
		if !slices.EqualFunc(scratch, eligible, func(a, b sharding.Instance) bool { return a.ID == b.ID }) {
			eligible = slices.Clone(scratch) // most jobs have the same instances, and share a slice
		}
		inputs[i] = newInput(job, eligible)
	}
	changed := map[*registry.Job]*record.Assignment{}
	for i, result := range r.loads.assign(inputs, r.Strategies, isRound, time.Now()) {
		job, epoch := jobs[i], jobs[i].Active.Counts[0].Epoch
		if old := job.Assignment; old != nil && old.Epoch == epoch && old.Problem == result.Problem &&
			slices.Equal(old.Rotation, result.Rotation) && slices.Equal(inputs[i].Current, result.Owners) {
			continue
		}
		changed[job] = &record.Assignment{Epoch: epoch, Rotation: result.Rotation, Problem: result.Problem, Orphaned: findOrphanedItems(job, result.Owners, servers)}
		if job.Assignment != nil {
			changed[job].Format = job.Assignment.Format
		}
		changed[job].SetOwners(result.Owners)
	}
	return changed
}

// newInput pins each item of a broadcast count to its member. If that cannot hold it, any other instance gets it,
// and records the member's fires as not run.
func newInput(job *registry.Job, eligible []sharding.Instance) sharding.Job {
	count := job.Active.Counts[0]
	input := sharding.Job{Name: job.Name, Count: count.Shards, Placement: sharding.Placement(job.Active.Placement), Instances: eligible}
	if job.Assignment != nil {
		input.Current = job.Assignment.Owners()
	}
	if members := job.Active.GetMembers(count.Epoch); members != nil || job.Active.Modes().Broadcast {
		input.Placement = sharding.Placement{Selector: input.Placement.Selector, Static: map[int]string{}}
		for _, instance := range input.Placement.Select(eligible) {
			if item, found := slices.BinarySearch(members, instance.ID); found {
				input.Placement.Static[item] = instance.ID
			}
		}
	}
	return input
}

// isDelegated reports whether a job's strategy is one that the leader may lack: it can be another service, or of an
// older release.
func isDelegated(job *registry.Job) bool {
	return job.Active != nil && (!sharding.Builtin(job.Active.Placement.Strategy) || job.Active.Placement.Strategy == sharding.Load)
}

// getAssignerID returns the instance that assigns a job, or "" for the leader.
func getAssignerID(job *registry.Job, servers *registry.Servers) string {
	if !isDelegated(job) {
		return ""
	}
	spec := record.Digest(job.Keys.Get(record.KeySpec))
	for _, instance := range servers.Instances {
		if digest, _ := instance.LookupJob(job.Name); digest == spec && !instance.Draining {
			return instance.ID
		}
	}
	return ""
}
