package record

import (
	"path"
	"time"
)

const (
	// MaxIncidentDuration limits a timed pause and a silence.
	MaxIncidentDuration = 366 * 24 * time.Hour
	// MaxSilences is the number of silences that a namespace stores, including ended ones.
	MaxSilences = 256
	// SilenceRetention is how long an ended silence is stored, so that a route which was down or could not deliver
	// still drops the alerts that the silence covered.
	SilenceRetention = 24 * time.Hour
)

// PauseScope qualifies a pause that is timed, or that "pause --all" has made. It applies only while it has the revision
// of the job's paused key, so any other write of that key makes the pause indefinite.
//
// A job can be paused by name and by "pause --all" at once, and stays paused until both have ended. An indefinite
// pause by name outlasts every other, and has no PauseScope.
type PauseScope struct {
	Format
	// Until is the end of the pause by name. It is zero if there is none.
	Until Time `json:"until,omitzero"`
	// All is set if "pause --all" covers the job, until AllUntil or, if that is zero, indefinitely.
	All      bool `json:"all,omitzero"`
	AllUntil Time `json:"all_until,omitzero"`
}

// End returns when the job is resumed, or zero if only an operator resumes it. s may be nil.
func (s *PauseScope) End() Time {
	if s == nil || s.All && s.AllUntil == 0 {
		return 0
	}
	return max(s.Until, s.AllUntil)
}

// Silence drops the alerts of the jobs that match Pattern.
type Silence struct {
	Format
	Start  Time   `json:"start"`
	End    Time   `json:"end"`
	Actor  string `json:"actor,omitzero"`
	Reason string `json:"reason,omitzero"`

	// Pattern and Rev are those of its key.
	Pattern string `json:"-"`
	Rev     int64  `json:"-"`
}

// MatchesJob reports whether pattern matches job or, if job is a step, its workflow.
func MatchesJob(pattern, job, workflow string) bool {
	matches, _ := path.Match(pattern, job) // an invalid pattern matches nothing
	return matches || workflow != "" && MatchesJob(pattern, workflow, "")
}
