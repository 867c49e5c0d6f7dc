package admin

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Refusal is an operator's edit that was rejected, and the reason.
type Refusal struct {
	Key    string `json:"key"`
	Value  string `json:"value"`
	Reason string `json:"reason"`
	// InForce is the value to write to Key to withdraw the edit. It is empty if Key is to be deleted instead.
	// Deleting any other refused key would also drop the last valid value, and could resume a paused job.
	InForce string `json:"in_force,omitzero"`
}

// newRefusal returns one of the refusals of job, which has an active config.
func newRefusal(job *registry.Job, stored record.Refusal) Refusal {
	r, a := Refusal{Key: stored.Key, Value: stored.Value, Reason: stored.Reason}, job.Active
	isOverridden := slices.Contains(a.Overridden, r.Key)
	// A refused count can come from a deploy or from a deleted key, so that only an override withdraws it.
	needsOverride := jobconfig.IsCountRefusal(stored) && a.Annotations[jobconfig.AnnotationFixedCount] == "" && !a.Modes().Broadcast
	switch {
	case r.Key == record.KeyPaused && a.Paused:
		r.InForce = "true"
	case r.Key == record.KeyDisabled:
		r.InForce = a.Disabled.String()
	case r.Key == record.KeyCron && isOverridden:
		r.InForce = a.Cron
	case r.Key == record.KeyShards && (isOverridden || needsOverride):
		r.InForce = strconv.Itoa(cmp.Or(a.NextShards, a.Shards))
	}
	if _, exists := job.Keys.Lookup(r.Key); !exists { // the stored name of a long key is truncated
		for key := range job.Keys.All {
			if record.TruncateText(key, 100) == stored.Key {
				r.Key = key
			}
		}
	}
	return r
}

func newPoolRefusal(pool *registry.PoolSettings, stored record.Refusal) Refusal {
	r := Refusal{Key: stored.Key, Value: stored.Value, Reason: stored.Reason}
	if r.Key == "size" && pool.Override != 0 {
		r.InForce = strconv.Itoa(pool.Override)
	}
	return r
}
