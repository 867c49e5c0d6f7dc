package registry

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/compact"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Job is the cached state of one job.
type Job struct {
	Name string

	// Keys holds the values of the spec and the operator keys, except the trigger.
	Keys compact.Map[string, string]
	// Rev is the revision of the last observed change under config/<job>/.
	Rev       int64
	Active    *record.Active // nil if there is none, or it is unreadable
	ActiveRev int64
	// Rename is set in place of Active while the job's keys move, and afterwards under its old name.
	Rename     *record.Rename
	TriggerRev int64 // zero if there is no trigger key
	// Reconciled is set if Active reflects Keys.
	Reconciled bool

	Assignment    *record.Assignment // nil if there is none, or it is unreadable
	AssignmentRev int64
	Requests      []*record.Request // oldest first

	// unreadable is by range, then by key.
	unreadable [2]map[string]error
}

// Deleted reports whether the job is being deleted.
func (j *Job) Deleted() bool {
	_, deleted := j.Keys.Lookup(record.KeyDeleted)
	return deleted
}

// Unreadable returns an error for each of the job's records that cannot be read. For an active key that holds
// Rename, that is a RenameError.
func (j *Job) Unreadable() []error {
	var errs []error
	if j.Rename != nil {
		errs = append(errs, &RenameError{j.Rename})
	}
	for _, byKey := range j.unreadable {
		for _, key := range slices.Sorted(maps.Keys(byKey)) {
			errs = append(errs, byKey[key])
		}
	}
	return errs
}

// Request returns the open request with the given id, or nil.
func (j *Job) Request(id string) *record.Request {
	if i := slices.IndexFunc(j.Requests, func(r *record.Request) bool { return r.ID == id }); i >= 0 {
		return j.Requests[i]
	}
	return nil
}

// clone returns a copy in which the fields from the range at rangeIndex can be modified.
func (j *Job) clone(name string, rangeIndex int) *Job {
	if j == nil {
		return &Job{Name: name}
	}
	c := *j
	c.unreadable[rangeIndex] = maps.Clone(j.unreadable[rangeIndex])
	if rangeIndex == configKeys {
		c.Keys = j.Keys.Clone()
	} else {
		c.Requests = slices.Clone(j.Requests)
	}
	return &c
}

func (j *Job) clear(rangeIndex int) {
	j.unreadable[rangeIndex] = nil
	if rangeIndex == configKeys {
		j.Keys, j.Rev, j.Active, j.ActiveRev, j.TriggerRev = compact.Map[string, string]{}, 0, nil, 0, 0
		j.Rename = nil
	} else {
		j.Assignment, j.AssignmentRev, j.Requests = nil, 0, nil
	}
}

// finishUpdate recomputes derived fields, and reports whether the job still has any key.
func (j *Job) finishUpdate(rangeIndex int) bool {
	if rangeIndex == configKeys {
		j.Reconciled = j.Active != nil && j.Active.InputDigest == jobconfig.ComputeInputDigest(maps.Collect(j.Keys.All))
	} else {
		slices.SortStableFunc(j.Requests, func(a, b *record.Request) int { return cmp.Compare(a.Rev, b.Rev) })
	}
	return j.Keys.Len()+len(j.Requests)+len(j.unreadable[serverKeys]) > 0 || j.ActiveRev+j.TriggerRev+j.AssignmentRev > 0
}

// decodeEvent decodes and checks an event's record. It returns nil for a delete, and for an invalid record, whose
// error it stores in j.unreadable.
func decodeEvent[R record.Record](j *Job, rangeIndex int, event *clientv3.Event, check func(*R) error) *R {
	key := string(event.Kv.Key)
	delete(j.unreadable[rangeIndex], key)
	if etcdkv.IsDelete(event) {
		return nil
	}
	r, err := record.Decode[R](event.Kv.Value)
	if err == nil {
		if err = check(r); err == nil {
			return r
		}
	}
	if j.unreadable[rangeIndex] == nil {
		j.unreadable[rangeIndex] = map[string]error{}
	}
	j.unreadable[rangeIndex][key] = &etcdkv.DecodeError{Key: key, Err: err}
	return nil
}

func (j *Job) setConfig(name string, event *clientv3.Event) {
	j.Rev = max(j.Rev, event.Kv.ModRevision)
	switch {
	case name == record.KeyActive:
		j.Active, j.ActiveRev = decodeEvent(j, configKeys, event, (*record.Active).CheckCounts), etcdkv.LiveRev(event)
		if j.Rename = record.DecodeRename(event.Kv.Value); j.Rename != nil {
			delete(j.unreadable[configKeys], string(event.Kv.Key))
		}
	case name == record.KeyTrigger:
		j.TriggerRev = etcdkv.LiveRev(event)
	case etcdkv.IsDelete(event):
		j.Keys.Delete(name)
	default:
		j.Keys.Put(name, string(event.Kv.Value))
	}
}

func (j *Job) setAssignment(event *clientv3.Event) {
	j.Assignment, j.AssignmentRev = decodeEvent(j, serverKeys, event, func(*record.Assignment) error { return nil }), etcdkv.LiveRev(event)
}

func (j *Job) setRequest(id string, event *clientv3.Event) {
	if etcdkv.IsDelete(event) || event.Kv.Version > 1 {
		j.Requests = slices.DeleteFunc(j.Requests, func(r *record.Request) bool { return r.ID == id })
	}
	if request := decodeEvent(j, serverKeys, event, checkRequest); request != nil {
		request.ID, request.Rev, request.ModRev = id, event.Kv.CreateRevision, event.Kv.ModRevision
		j.Requests = append(j.Requests, request)
	}
}

func checkRequest(r *record.Request) error {
	switch {
	case !slices.Contains([]record.Kind{record.KindTrigger, record.KindRerun, record.KindBackfill, record.KindStop}, r.Kind):
		return fmt.Errorf("kind %q is unknown", record.TruncateText(string(r.Kind), 40))
	case r.Fire <= 0 && r.Kind != record.KindStop:
		return fmt.Errorf("fire time %v is not after 1970", r.Fire)
	case r.Count < 1 || len(r.Items) > 0 && r.Items[len(r.Items)-1] >= r.Count:
		return fmt.Errorf("count %d is not positive, or does not include all of the request's items", r.Count)
	}
	return nil
}

// decodeConfig returns a job with only the given keys, which are those under its config/ prefix.
func (r *Registry) decodeConfig(name string, config []*mvccpb.KeyValue) *Job {
	job, prefix := &Job{Name: name}, r.ConfigKey(name, "")
	for _, kv := range config {
		job.setConfig(string(kv.Key[len(prefix):]), &clientv3.Event{Kv: kv})
	}
	job.finishUpdate(configKeys)
	return job
}
