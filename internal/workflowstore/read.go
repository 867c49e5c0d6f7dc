package workflowstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// KeyPrefix is the directory of a workflow's runs, under its registry.ExecutionKey.
const KeyPrefix = "flows/"

// Store reads the workflow runs of a namespace.
type Store struct{ *registry.Registry }

func (s Store) headsKey(job string) string { return s.ExecutionKey(job) + KeyPrefix + "heads/" }

// TrimWatermarkKey returns the key of a workflow's TrimWatermark.
func (s Store) TrimWatermarkKey(job string) string {
	return s.ExecutionKey(job) + KeyPrefix + "forgotten"
}

// RunKeys returns the keys of a run's head and plan, and the prefix of its steps.
func (s Store) RunKeys(job string, id RunID) (head, plan, steps string) {
	name := fmt.Sprintf("%013d-%s", id.Fire, id.Request)
	body := s.ExecutionKey(job) + KeyPrefix + "runs/" + name + "/"
	return s.headsKey(job) + name, body + "plan", body + "steps/"
}

// Run is the stored state of one workflow run.
type Run struct {
	Job  string
	Head Head
	Plan Plan
	// Steps is parallel to Plan.Graph.Steps.
	Steps []StepRun

	rev int64 // at which it was read
}

// Bytes estimates the run's size in etcd.
func (f *Run) Bytes() int {
	const key = 100
	size := len(record.Encode(&f.Plan))
	for i := range f.Steps {
		size += key + len(record.Encode(&f.Steps[i]))
	}
	return size
}

// ReadHeads returns the readable heads of a workflow's runs, in the order of their last change, and
// the newest fire of those that were trimmed.
func (s Store) ReadHeads(ctx context.Context, job string) (heads []*Head, trimmedThrough record.Time, err error) {
	mark := s.TrimWatermarkKey(job)
	_, err = s.KV.Scan(ctx, etcdkv.Between(mark, etcdkv.PrefixEnd(s.headsKey(job))), 0, func(kv *mvccpb.KeyValue) {
		if string(kv.Key) == mark {
			if stored, err := etcdkv.Decode[TrimWatermark](kv); err == nil {
				trimmedThrough = stored.Fire
			}
		} else if head, err := etcdkv.Decode[Head](kv); err == nil { // ReadRun reports the others
			head.Rev = kv.ModRevision
			heads = append(heads, head)
		}
	})
	slices.SortFunc(heads, func(a, b *Head) int { return cmp.Compare(a.Rev, b.Rev) })
	return heads, trimmedThrough, err
}

// ReadPlan returns a run without the states of its steps, or nil if none is stored.
func (s Store) ReadPlan(ctx context.Context, job string, id RunID) (*Run, error) {
	headKey, planKey, _ := s.RunKeys(job, id)
	kvs, rev, err := s.KV.Read(ctx, etcdkv.Key(headKey), etcdkv.Key(planKey))
	if err != nil || len(kvs[0]) == 0 {
		return nil, err
	}
	head, err := etcdkv.Decode[Head](kvs[0][0])
	if err != nil {
		return nil, err
	}
	head.Rev = kvs[0][0].ModRevision
	if len(kvs[1]) == 0 {
		return nil, &etcdkv.DecodeError{Key: planKey, Err: errors.New("the key does not exist")}
	}
	plan, err := etcdkv.Decode[Plan](kvs[1][0])
	if err != nil {
		return nil, err
	}
	if err := plan.Graph.Check(); err != nil {
		return nil, &etcdkv.DecodeError{Key: planKey, Err: err}
	}
	return &Run{Job: job, Head: *head, Plan: *plan, rev: rev}, nil
}

// ReadRun returns a run, or nil if none is stored.
func (s Store) ReadRun(ctx context.Context, job string, id RunID) (*Run, error) {
	flow, err := s.ReadPlan(ctx, job, id)
	if flow == nil {
		return nil, err
	}
	if flow.Steps, err = s.ReadSteps(ctx, flow, flow.Plan.Graph.Steps); err != nil {
		return nil, err
	}
	return flow, nil
}

// ReadSteps returns the states of steps in a run from ReadPlan. A driver stores states asynchronously, so those that
// have not ended are refreshed from their requests.
func (s Store) ReadSteps(ctx context.Context, f *Run, steps []Step) ([]StepRun, error) {
	if len(steps) == 0 {
		return nil, nil
	}
	_, _, prefix := s.RunKeys(f.Job, f.Head.RunID)
	keys := etcdkv.Prefix(prefix)
	if len(steps) == 1 {
		keys = etcdkv.Key(prefix + steps[0].Name)
	}
	stored := map[string]*mvccpb.KeyValue{}
	if _, err := s.KV.Scan(ctx, keys, f.rev, func(kv *mvccpb.KeyValue) { stored[string(kv.Key[len(prefix):])] = kv }); err != nil {
		return nil, err
	}
	runs := make([]StepRun, len(steps))
	for i, step := range steps {
		if kv := stored[step.Name]; kv != nil {
			run, err := etcdkv.Decode[StepRun](kv)
			if err != nil {
				return nil, err
			}
			runs[i] = *run
		}
	}
	return runs, s.refreshSteps(ctx, f, steps, runs)
}

func (s Store) refreshSteps(ctx context.Context, f *Run, steps []Step, runs []StepRun) error {
	var ranges []etcdkv.Range
	for i, step := range steps {
		if !runs[i].HasEnded() {
			job, id := step.Job(f.Job), f.Head.StepRequest(f.Job, step.Name)
			ranges = append(ranges, etcdkv.Key(s.RequestKey(job, id)), etcdkv.Key(s.OutcomeKey(job, id)))
		}
	}
	kvs, _, err := s.KV.Read(ctx, ranges...)
	for i := 0; err == nil && i < len(runs); i++ {
		if runs[i].HasEnded() {
			continue
		}
		request, outcome, problem := registry.DecodeRequest(f.Head.StepRequest(f.Job, steps[i].Name), kvs[0], kvs[1])
		if kvs = kvs[2:]; problem == nil {
			request, outcome, problem = s.ResolveContinuations(ctx, steps[i].Job(f.Job), request, outcome)
		}
		if problem == nil {
			runs[i].ApplyRequest(request, outcome)
		} else if !errors.Is(problem, registry.ErrNoRequest) {
			err = problem
		}
	}
	return err
}
