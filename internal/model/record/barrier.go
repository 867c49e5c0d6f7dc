package record

// FireBarrier is the state of BeforeFire for one fire. Without Runner and Attempt, the hook has not run.
type FireBarrier struct {
	Format
	// Runner is set, and the key is on its lease, while a call is in progress.
	Runner string `json:"runner,omitzero"`

	// Attempt is the attempt of the fire's items for which the hook last returned.
	Attempt int  `json:"attempt,omitzero"`
	Passed  bool `json:"passed,omitzero"`

	// The remaining fields describe the hook's error.
	Message    string   `json:"message,omitzero"`
	Permanent  bool     `json:"permanent,omitzero"`
	Skip       bool     `json:"skip,omitzero"`
	TimedOut   bool     `json:"timed_out,omitzero"`
	RetryAfter Duration `json:"retry_after,omitzero"`
}

// HasResult reports whether the barrier has the hook's result for attempt.
func (g *FireBarrier) HasResult(attempt int) bool { return g.Passed || g.Attempt >= attempt }
