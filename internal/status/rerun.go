package status

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// This file has the rules of admin.Client.Rerun that the console needs too, to offer only a rerun that it accepts.

// MergeSingleItemFires joins the single-item fires of all that have the same time and count, which a rerun cannot
// name apart. It modifies neither all nor its fires.
func MergeSingleItemFires(all []*fires.Fire) (merged []*fires.Fire) {
	type key struct {
		fire  record.Time
		epoch int64
	}
	joined := map[key]*fires.Fire{}
	for _, fire := range all {
		switch first := joined[key{fire.Fire, fire.Epoch}]; {
		case !fire.SingleItem:
			merged = append(merged, fire)
		case first == nil:
			first = new(*fire)
			first.Results = maps.Clone(fire.Results)
			merged, joined[key{fire.Fire, fire.Epoch}] = append(merged, first), first
		default:
			first.Join(fire)
		}
	}
	return merged
}

// IsLaterSuccess reports whether item has succeeded in other, at the time and count of fire, since its result in fire.
func IsLaterSuccess(fire, other *fires.Fire, item int) bool {
	return other != fire && other.Fire == fire.Fire && other.Count == fire.Count &&
		other.Results[item].State == record.Succeeded && other.Results[item].Ended >= fire.Results[item].Ended
}

// ListRerunItems returns the items of fire that have ended and did not succeed. It omits those with a later success in
// one of others for which isSameWork is true.
func ListRerunItems(fire *fires.Fire, others []*fires.Fire, isSameWork func(a, b *fires.Fire) bool) (items record.Items) {
	for item, result := range fire.Results {
		if result.State.Final() && result.State != record.Succeeded {
			items = append(items, item)
		}
	}
	for _, other := range others {
		isCompleted := func(item int) bool { return IsLaterSuccess(fire, other, item) }
		if slices.ContainsFunc(items, isCompleted) && isSameWork(fire, other) {
			items = slices.DeleteFunc(items, isCompleted)
		}
	}
	slices.Sort(items)
	return items
}

// HaveSameParameter reports false if getRequest fails for the request of either fire. It ignores registry.ErrNoRequest,
// which means that the request was trimmed.
func HaveSameParameter(job *registry.Job, a, b *fires.Fire, getRequest func(id string) (*record.Request, error)) (bool, error) {
	parameters := [2]string{job.Active.Parameter, job.Active.Parameter}
	for i, fire := range []*fires.Fire{a, b} {
		if fire.Request == "" {
			continue
		}
		request, err := getRequest(fire.Request)
		if errors.Is(err, registry.ErrNoRequest) {
			return false, nil
		} else if err != nil {
			return false, err
		}
		parameters[i] = cmp.Or(request.Parameter, parameters[i])
	}
	return parameters[0] == parameters[1], nil
}

// FindOpenRerun returns the open rerun that has yet to finish an item of fire, or nil.
func FindOpenRerun(job *registry.Job, fire *fires.Fire) *record.Request {
	for _, open := range job.Requests {
		isUnfinished := func(item int) bool { return fire.Results[item].Request != open.ID || !fire.Results[item].State.Final() }
		if open.Kind == record.KindRerun && open.Fire == fire.Fire && open.Of == fire.Request && slices.ContainsFunc(open.Items, isUnfinished) {
			return open
		}
	}
	return nil
}

// HasOtherMembers reports whether fire is a broadcast fire of which one of items now belongs to another instance. A rerun
// would run there, and its result would replace that of the original member.
func (s *Snapshot) HasOtherMembers(fire *fires.Fire, items record.Items) bool {
	if !s.Modes.Broadcast && fire.Results[items[0]].Member == "" {
		return false
	}
	return fire.Count != s.Job.Active.Counts[0].Shards ||
		slices.ContainsFunc(items, func(item int) bool { return fire.Results[item].Member != s.GetMember(item) })
}
