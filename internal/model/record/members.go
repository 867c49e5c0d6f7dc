package record

import (
	"encoding/json"
	"maps"
	"slices"
)

// annotationMembership holds a Membership as JSON. Only an Active has it. It is an annotation because the leader,
// which rewrites Active to start a count, can be of a release that preserves nothing else.
const annotationMembership = "shardjob/members"

// StrategyBroadcast is the Placement.Strategy in the Active of a broadcast job. Every release's leader leaves a job
// with a strategy that it does not know to the job's instances.
const StrategyBroadcast = "broadcast"

// Membership lists the instances of a broadcast job's counts.
type Membership struct {
	// ByEpoch has the instance id of each item, sorted.
	ByEpoch map[int64][]string `json:"by_epoch"`
	// Rev is the revision of the instances from which the newest list was computed.
	Rev int64 `json:"rev"`
	// Cutoff is the last fire whose runs postpone the pending count. It starts as that count's After, and has been
	// moved ExtensionCount times.
	Cutoff         Time `json:"cutoff,omitzero"`
	ExtensionCount int  `json:"extension_count,omitzero"`
}

// GetMembership parses the membership, which is zero if there is none.
func (a *Active) GetMembership() (m Membership) {
	if text := a.Annotations[annotationMembership]; text != "" && json.Unmarshal([]byte(text), &m) != nil {
		return Membership{}
	}
	return m
}

// SetMembership stores m without the epochs that are not in Counts.
func (a *Active) SetMembership(m Membership) {
	maps.DeleteFunc(m.ByEpoch, func(epoch int64, members []string) bool {
		return !slices.ContainsFunc(a.Counts, func(c ShardEpoch) bool { return c.Epoch == epoch && c.Shards == len(members) })
	})
	if len(m.ByEpoch) > 0 {
		text, _ := json.Marshal(m) // it has no type that can fail
		a.Annotate(annotationMembership, string(text))
	} else if _, exists := a.Annotations[annotationMembership]; exists {
		a.Annotations = maps.Clone(a.Annotations)
		delete(a.Annotations, annotationMembership)
	}
}

// GetMembers returns the instance id of each item of one of Counts, or nil unless that is a broadcast count. A count
// keeps its members until it ends, even if the job stops being a broadcast job.
func (a *Active) GetMembers(epoch int64) []string {
	members := a.GetMembership().ByEpoch[epoch]
	if !slices.ContainsFunc(a.Counts, func(c ShardEpoch) bool { return c.Epoch == epoch && c.Shards == len(members) }) {
		return nil
	}
	return members
}

// HasMembers reports whether any of Counts is a broadcast count.
func (a *Active) HasMembers() bool {
	return slices.ContainsFunc(a.Counts, func(c ShardEpoch) bool { return a.GetMembers(c.Epoch) != nil })
}
