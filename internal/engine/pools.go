package engine

import "github.com/shardjob/shardjob/internal/model/record"

// GetPools returns the pool sizes that the instance declares. The caller must not modify them.
func (in *Instance) GetPools() map[string]int { return in.liveRecord.getRecord().Pools }

// SetPools replaces the pool sizes in the instance's live record. It retains pools.
func (in *Instance) SetPools(pools map[string]int) {
	in.liveRecord.update(func(r *record.Instance) { r.Pools = pools })
}
