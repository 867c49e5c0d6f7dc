package jobconfig

import (
	"maps"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// EndPause returns old, which is paused and was merged from keys or from older ones, with its pause ended at end.
//
// MergeConfig would date the resume now, and so skip the fires since end if no instance was live then. Backdating is
// safe because a paused item does not advance its cursor, except to finish its count.
func EndPause(old *record.Active, keys map[string]string, end, now record.Time) *record.Active {
	end = max(end, min(old.NewestCount().After, now))
	periods := old.Periods()
	last := len(periods) - 1
	for ; last >= 0 && periods[last].Paused && periods[last].After >= end; last-- {
		periods[last].Paused = false
	}
	if last >= 0 && periods[last].Paused {
		resumed := periods[last]
		resumed.After, resumed.Paused = end, false
		periods = slices.Insert(periods, last+1, resumed)
	}
	next := *old
	next.Paused, next.Past, next.Since = false, periods[:len(periods)-1], periods[len(periods)-1].After
	if old.InputDigest == ComputeInputDigest(keys) {
		keys = maps.Clone(keys)
		delete(keys, record.KeyPaused)
		next.InputDigest = ComputeInputDigest(keys)
	}
	return &next
}
