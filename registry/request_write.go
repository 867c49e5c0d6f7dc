package registry

import (
	"errors"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// MaxAutomaticRequests is the number of open requests at which PutRequest refuses more. The remainder of
// record.MaxRequests is reserved for operators.
const MaxAutomaticRequests = record.MaxRequests / 2

// ErrJobBusy means that a job cannot accept a request until its cached state changes.
var ErrJobBusy = errors.New("the job has an edit that is not applied yet, or too many open requests")

// PutRequest adds request to write, for the newest count of the cached job. The caller guards write with
// ConfigUnchanged, and ensures that the ID is unused. Unlike Submit, it sets WhilePaused only if request has it set,
// so by default a pause holds a backfill or a timed request whenever that pause began.
func (r *Registry) PutRequest(write *etcdkv.Write, job *Job, request record.Request) error {
	switch {
	case job.Active == nil || job.Deleted():
		return ErrNoJob
	case !job.Reconciled || len(job.Requests) >= MaxAutomaticRequests:
		return ErrJobBusy
	}
	active := *job.Active
	active.Paused = active.Paused && request.WhilePaused
	value, err := encodeRequest(&request, &active)
	if err == nil {
		write.Put(r.RequestKey(job.Name, request.ID), value)
	}
	return err
}
