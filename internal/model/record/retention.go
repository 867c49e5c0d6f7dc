package record

import (
	"math"
	"time"
)

// Retention is the history limits of an instance.
type Retention struct {
	// History is Config.History. Zero stays zero, since each kind of history has its own default.
	History    int      `json:"history,omitzero"`
	HistoryAge Duration `json:"history_age"`
}

// UnlimitedRetention applies for an instance that does not publish its settings.
var UnlimitedRetention = Retention{History: math.MaxInt32, HistoryAge: Duration(100 * 365 * 24 * time.Hour)}

// Retentions is the settings of the live instances, and of those that have left recently and may be
// restarting. It is stored at history-retention.
type Retentions struct {
	Format
	Entries []RetentionEntry `json:"entries"`
}

// RetentionEntry is the settings of one or more instances.
type RetentionEntry struct {
	Retention
	// Expires is zero while a live instance has these settings.
	Expires Time `json:"expires,omitzero"`
}

// Expiring is a record that the leader trims like an outcome: by age since Since, by count and by the byte budget.
// It must be a direct child of an extension's directory.
type Expiring struct {
	Format
	Since Time `json:"since"`
}

// Expiration is the deadline at which the leader deletes it, together with a prefix of an extension's data.
type Expiration struct {
	Format
	Deadline Time `json:"deadline"`
	// Bytes estimates the size of the data.
	Bytes int64 `json:"bytes"`
}
