package registry

import (
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
)

// AppendEligible appends the instances that are in service and have the job, sorted by id.
func (s *Servers) AppendEligible(instances []sharding.Instance, job string) []sharding.Instance {
	for _, i := range s.Instances {
		if digest, _ := i.LookupJob(job); digest != "" && i.InService() {
			instances = append(instances, sharding.Instance{ID: i.ID, Host: i.Host, Weight: i.Weight, Labels: i.Labels})
		}
	}
	return instances
}

// ListMembers returns the sorted ids of the instances that should run each fire of a job, or nil unless settings are
// those of a broadcast job.
func (s *Servers) ListMembers(job string, settings *record.Settings) (ids []string) {
	if !settings.Modes().Broadcast {
		return nil
	}
	for _, instance := range sharding.Placement(settings.Placement).Select(s.AppendEligible(nil, job)) {
		ids = append(ids, instance.ID)
	}
	return ids
}

// IsOlderThanMembers reports whether the job's stored members were computed from a later revision than s. An update
// from s could then undo a change.
func (s *Servers) IsOlderThanMembers(job *Job) bool {
	// ActiveRev is the lower one only if the record was copied from another etcd.
	return job.Active != nil && s.Rev < min(job.Active.GetMembership().Rev, job.ActiveRev)
}

// HasOtherMembers reports whether a broadcast job's newest count must be replaced, to run on the eligible instances.
func (s *Servers) HasOtherMembers(job *Job) bool {
	if job.Active == nil {
		return false
	}
	members := s.ListMembers(job.Name, &job.Active.Settings)
	return members != nil && !slices.Equal(members, job.Active.GetMembers(job.Active.NewestCount().Epoch)) && !s.IsOlderThanMembers(job)
}
