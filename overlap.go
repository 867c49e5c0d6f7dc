package shardjob

import "github.com/shardjob/shardjob/internal/model/record"

// AllowsOverlap reports whether the job, or a workflow that has requested the run, has [OverlapAllow]. Its runs then
// share the item's checkpoint while they overlap, so a handler that depends on the checkpoint should refuse to run.
func (s *Shard) AllowsOverlap() bool {
	a := s.attempt
	if a == nil {
		return false
	}
	return a.Active.Modes().Overlap == record.OverlapAllow || a.Request != nil && record.ParseEnvelope[record.Envelope](a.Request.Parameter).AllowsOverlap
}
