package alert

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Addressed is a [Receiver] that can identify its destination. Routes with the same name and
// different destinations each get their alerts. All other receivers count as one destination.
type Addressed interface {
	Receiver
	// Destination is equal in all processes that send to the same recipients. etcd stores its digest.
	Destination() string
}

// buildDefinition returns the settings that decide who gets which alerts, in canonical order.
func (r *Route) buildDefinition() *record.FollowerDefinition {
	definition := &record.FollowerDefinition{Jobs: slices.Compact(slices.Sorted(slices.Values(r.Jobs)))}
	for _, kind := range slices.Compact(slices.Sorted(slices.Values(r.On))) {
		definition.Kinds = append(definition.Kinds, string(kind))
	}
	if receiver, ok := r.To.(Addressed); ok {
		digest := sha256.Sum256([]byte(receiver.Destination()))
		definition.Destination = fmt.Sprintf("%x", digest[:8])
	}
	return definition
}

// dropCopiedStates deletes the states of jobs that this route does not cover and that another variant of it does.
// That variant has copied them, so sending their alerts here would duplicate them.
func (o *outbox) dropCopiedStates(ctx context.Context) {
	o.mu.Lock()
	uncovered := slices.DeleteFunc(slices.Collect(maps.Keys(o.states)), o.route.coversJob)
	o.mu.Unlock()
	if len(uncovered) == 0 {
		return
	}
	set, err := o.feed.ReadVariants(ctx)
	if err != nil {
		return // a repeated alert is better than a lost one
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, job := range uncovered {
		for _, variant := range set.Variants {
			if variant.Position != nil && variant.Definition != nil && variant.Definition.Covers(job) {
				delete(o.states, job)
				o.dirty[job] = true
			}
		}
	}
}
