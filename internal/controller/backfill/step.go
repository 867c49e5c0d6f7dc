package backfill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// The limits of the requests of one transaction, and so of one group of fires.
const (
	maxStepRequests = 200
	maxStepBytes    = 400 << 10
)

// getMaxStepJobs returns how many jobs one transaction can request. Each needs two guards, and the progress one.
func getMaxStepJobs(kv *etcdkv.Client) int { return (kv.MaxLeafOps() - 1) / 2 }

// CheckGroups returns an error if a group of graph does not fit in one transaction.
func (s *Store) CheckGroups(graph *dependency.Graph) error {
	for _, group := range graph.Groups {
		jobs := slices.CompactFunc(slices.Clone(group), func(a, b dependency.Node) bool { return a.Job == b.Job })
		maxJobs := getMaxStepJobs(s.Registry.KV)
		if len(group) > maxStepRequests || len(jobs) > maxJobs || group[0].Job == 0 && len(group)*len(graph.Parameter) > maxStepBytes {
			return fmt.Errorf("%d fires of %d jobs, including that of %q at %v, depend on each other; the limits are %d fires, %d jobs and %d bytes of parameters",
				len(group), len(jobs), graph.Jobs[group[0].Job].Name, graph.GetFireTime(group[0]), maxStepRequests, maxJobs, maxStepBytes)
		}
	}
	return nil
}

type stepResult int

const (
	stepUnchanged stepResult = iota
	stepApplied
	stepConflict // the backfill or one of its jobs has changed since it was read
)

// step is one transition of a backfill.
type step struct {
	election.Env
	store    *Store
	backfill *Backfill

	next        *dependency.Progress
	write       etcdkv.Write
	guardedJobs map[int]*registry.Job
	// readRev is a revision after every outcome in next.
	readRev int64
}

// advance records the ended requests, and stores the requests of the fires that can then run.
func (s *step) advance(ctx context.Context) (stepResult, error) {
	s.next, s.guardedJobs = s.backfill.Progress.Clone(), map[int]*registry.Job{}
	if err := s.recordOutcomes(ctx); err != nil {
		return stepUnchanged, err
	}
	if s.next.Stopping {
		s.next.SetState(dependency.FireCancelled, s.next.ListNodes(dependency.FirePending)...)
	}
	for group := range s.next.ListReadyGroups(s.backfill.Graph) {
		if err := s.requestGroup(ctx, group); err != nil {
			return stepUnchanged, err
		}
	}
	if len(s.next.ListNodes(dependency.FirePending))+len(s.next.ListNodes(dependency.FireRunning)) == 0 {
		s.next.Ended = s.Now()
	} else if slices.EqualFunc(s.next.Jobs, s.backfill.Progress.Jobs, slices.Equal) {
		return stepUnchanged, nil
	}
	for _, job := range s.guardedJobs {
		s.write.Guard(s.store.Registry.ConfigUnchanged(job)...)
	}
	s.store.PutProgress(&s.write, s.backfill, s.next)
	if applied, _, err := s.Term.Apply(ctx, &s.write); applied == 0 {
		return stepConflict, err
	}
	return stepApplied, nil
}

func (s *step) recordOutcomes(ctx context.Context) error {
	graph, reg := s.backfill.Graph, s.store.Registry
	for _, node := range s.next.ListNodes(dependency.FireRunning) {
		job, id := s.Cache.ResolveJob(graph.Jobs[node.Job].Name), s.backfill.GetRequestID(node, s.next.Resumes)
		if job.Request(id) != nil || job.Rename.IsMoving() {
			continue
		}
		name := job.Name
		request, outcome, err := reg.ReadRequest(ctx, name, id)
		if errors.Is(err, registry.ErrNoRequest) { // the cache may lag behind a rename
			if resolved, err := reg.ResolveName(ctx, name); err != nil || resolved != name {
				return err
			}
		}
		if err == nil {
			_, outcome, err = reg.ResolveContinuations(ctx, name, request, outcome)
		}
		switch {
		case errors.Is(err, registry.ErrNoRequest):
			s.next.SetOutcome(graph, node, record.Interrupted, "the job was deleted, or the outcome of its request was trimmed")
		case etcdkv.IsDecodeError(err):
			s.next.SetOutcome(graph, node, record.Interrupted, err.Error())
		case err != nil:
			return err
		case outcome != nil:
			s.next.SetOutcome(graph, node, outcome.State, outcome.Message)
		}
	}
	return nil
}

// requestGroup adds the requests of all of group to the write, or of none. A group that stays pending is tried again
// after the write, or when one of its jobs changes.
func (s *step) requestGroup(ctx context.Context, group []dependency.Node) error {
	graph, reg := s.backfill.Graph, s.store.Registry
	if len(s.write.Ops) > 0 && (len(group) > 1 || len(s.write.Ops) >= maxStepRequests || s.write.Bytes >= maxStepBytes || len(s.guardedJobs) >= getMaxStepJobs(reg.KV)) {
		return nil
	}
	if s.readRev == 0 {
		var err error
		if _, s.readRev, err = reg.KV.Read(ctx, etcdkv.Key(s.store.getEndedKey(s.backfill.ID))); err != nil {
			return err
		}
	}
	var requests etcdkv.Write
	jobs := map[int]*registry.Job{}
	for _, node := range group {
		if jobs[node.Job] = cmp.Or(jobs[node.Job], s.guardedJobs[node.Job]); jobs[node.Job] == nil {
			jobs[node.Job] = s.Cache.ResolveJob(graph.Jobs[node.Job].Name)
		}
		name := jobs[node.Job].Name
		if jobs[node.Job].Rename.IsMoving() {
			return nil
		}
		err := s.putRequest(&requests, jobs[node.Job], node)
		if errors.Is(err, registry.ErrNoJob) && !jobs[node.Job].Deleted() { // the cache may lag behind a new job
			if actives, err := reg.ReadActives(ctx, []string{name}); err != nil || actives[name] != nil {
				return err
			}
		}
		if errors.Is(err, registry.ErrJobBusy) {
			return nil
		} else if err != nil {
			s.next.SetState(dependency.FireBlocked, group...)
			s.next.SetOutcome(graph, node, record.Failed, "its request was refused: "+err.Error())
			return nil
		}
	}
	maps.Copy(s.guardedJobs, jobs)
	s.write.Ops, s.write.Bytes = append(s.write.Ops, requests.Ops...), s.write.Bytes+requests.Bytes
	s.next.SetState(dependency.FireRunning, group...)
	return nil
}

func (s *step) putRequest(write *etcdkv.Write, job *registry.Job, node dependency.Node) error {
	graph := s.backfill.Graph
	request := record.Request{
		ID: s.backfill.GetRequestID(node, s.next.Resumes), Kind: record.KindBackfill, Created: s.Now(), Fire: graph.GetFireTime(node),
		Parallel: graph.Parallel, Priority: graph.Priority, MayRepeat: s.next.Created <= s.Session.Restoration.Ended,
	}
	if node.Job == 0 {
		request.Parameter, request.Items, request.WhilePaused = graph.Parameter, graph.Items, graph.WhilePaused
	}
	if len(graph.GetGroup(node)) == 1 {
		request.UpstreamRev = s.readRev
	}
	if failed, has := graph.Jobs[node.Job].Reruns[node.Fire]; has {
		rerun := request
		rerun.Kind, rerun.Of, rerun.Count, rerun.Items = record.KindRerun, failed.Of, failed.Count, failed.Items
		rerun.NotBefore = rerun.Created // a pause holds only a timed rerun
		if err := s.store.Registry.PutRequest(write, job, rerun); !errors.Is(err, registry.ErrCountChanged) {
			return err
		}
	}
	request.Through = request.Fire
	return s.store.Registry.PutRequest(write, job, request)
}
