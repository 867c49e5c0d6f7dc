package workflowstore

import (
	"bytes"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// CallSite is a step of a workflow, seen from the job that the step requests.
type CallSite struct{ Workflow, Step string }

// GetOwnerSite returns the call site of a step's job, which owner owns.
func GetOwnerSite(job, owner string) CallSite {
	return CallSite{owner, strings.TrimPrefix(job, owner+".")}
}

// Caller is a fire of a workflow whose step has requested a job.
type Caller struct {
	CallSite
	// Head is that of the fire's last run.
	Head *Head
}

// CallerSource provides the inputs of FindCallers. After an error its functions return nil.
type CallerSource struct {
	// ListSites returns the steps that may have made a request of job.
	ListSites func(job, request string) []CallSite
	// ListHeads returns a superset of the heads of a workflow's runs that have the fire time.
	ListHeads func(workflow string, fire record.Time) []*Head
}

// FindCallers returns the fires of workflows that led to a request of job, the outermost first. The chain ends early
// at a run that was trimmed.
func (s CallerSource) FindCallers(job string, fire record.Time, request string) (callers []Caller) {
	for isVisited := map[string]bool{}; record.IsChildRequest(request) && !isVisited[job]; {
		caller := s.findCaller(job, fire, request)
		if caller.Head == nil {
			break
		}
		callers, isVisited[job] = append(callers, caller), true
		job, request = caller.Workflow, caller.Head.Origin
	}
	slices.Reverse(callers)
	return callers
}

func (s CallerSource) findCaller(job string, fire record.Time, request string) Caller {
	for _, site := range s.ListSites(job, request) {
		heads := slices.DeleteFunc(slices.Clone(s.ListHeads(site.Workflow, fire)), func(h *Head) bool { return h.Fire != fire })
		i := slices.IndexFunc(heads, func(h *Head) bool { return h.StepRequest(site.Workflow, site.Step) == request })
		// A request that continues a step after a count change has another id. Only a step's own job has counts.
		if i < 0 && len(heads) > 0 && job == site.Workflow+"."+site.Step && !slices.ContainsFunc(heads, func(h *Head) bool { return h.Origin != heads[0].Origin }) {
			i = 0
		}
		if i < 0 {
			continue
		}
		last := heads[i]
		for _, head := range heads {
			if head.Origin == last.Origin && head.Started > last.Started {
				last = head
			}
		}
		return Caller{site, last}
	}
	return Caller{}
}

// CachedKeys is the keys that DecodeHeads and DecodeTrimWatermark need, relative to a job's registry.ExecutionKey.
var CachedKeys = []string{KeyPrefix + "heads/", KeyPrefix + "forgotten"}

// DecodeHeads returns the readable heads in kvs of the runs of job that have the fire time.
func (s Store) DecodeHeads(job string, fire record.Time, kvs []*mvccpb.KeyValue) (heads []*Head) {
	prefix, _, _ := s.RunKeys(job, RunID{Fire: fire})
	for _, kv := range kvs {
		if bytes.HasPrefix(kv.Key, []byte(prefix)) {
			if head, err := etcdkv.Decode[Head](kv); err == nil {
				heads = append(heads, head)
			}
		}
	}
	return heads
}

// DecodeTrimWatermark returns the newest trimmed fire of job according to kvs, or zero.
func (s Store) DecodeTrimWatermark(job string, kvs []*mvccpb.KeyValue) record.Time {
	key := s.TrimWatermarkKey(job)
	if i := slices.IndexFunc(kvs, func(kv *mvccpb.KeyValue) bool { return string(kv.Key) == key }); i >= 0 {
		if stored, err := etcdkv.Decode[TrimWatermark](kvs[i]); err == nil {
			return stored.Fire
		}
	}
	return 0
}
