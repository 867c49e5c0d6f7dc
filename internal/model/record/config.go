package record

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
)

// Names of the keys under config/<job>/.
const (
	KeySpec     = "spec"
	KeyActive   = "active"
	KeyPaused   = "paused"
	KeyCron     = "cron"
	KeyShards   = "shards"
	KeyDisabled = "disabled"
	KeyTrigger  = "trigger"
	KeyDeleted  = "deleted"
)

// Misfire policies. The empty string means MisfireRunOnce.
const (
	MisfireRunOnce = "run-once"
	MisfireRunAll  = "run-all"
	MisfireSkip    = "skip"
)

// Schedule says when a job fires. Without a Cron it never does.
type Schedule struct {
	Cron    string   `json:"cron,omitzero"`
	Zone    string   `json:"zone,omitzero"`
	Start   Time     `json:"start,omitzero"`
	End     Time     `json:"end,omitzero"`
	Exclude []string `json:"exclude,omitempty"`
}

// Equal reports whether two schedules have identical fields.
func (s Schedule) Equal(o Schedule) bool {
	return s.Cron == o.Cron && s.Zone == o.Zone && s.Start == o.Start && s.End == o.End && slices.Equal(s.Exclude, o.Exclude)
}

// Placement is the stored form of sharding.Placement.
type Placement struct {
	Strategy string         `json:"strategy,omitzero"`
	Selector string         `json:"selector,omitzero"`
	Static   map[int]string `json:"static,omitempty"`
}

// Retry is the stored form of shardjob.Retry.
type Retry struct {
	Max      int      `json:"max,omitzero"`
	Delay    Duration `json:"delay,omitzero"`
	Factor   float64  `json:"factor,omitzero"`
	MaxDelay Duration `json:"max_delay,omitzero"`
	Jitter   float64  `json:"jitter,omitzero"`
}

// Settings is what all instances of a job must agree on. shardjob.Job explains the fields.
//
// Its members are frozen. Commit 4ef06df drops other members when it rewrites active, but preserves
// Annotations, so a new setting is an annotation; see [AnnotationRequires].
type Settings struct {
	Description string `json:"description,omitzero"`
	Schedule
	Jitter         Duration          `json:"jitter,omitzero"`
	Shards         int               `json:"shards"`
	Parameter      string            `json:"parameter,omitzero"`
	ItemParameters map[int]string    `json:"item_parameters,omitempty"`
	Placement      Placement         `json:"placement,omitzero"`
	Misfire        string            `json:"misfire,omitzero"`
	MisfireGrace   Duration          `json:"misfire_grace,omitzero"`
	MisfireBacklog int               `json:"misfire_backlog,omitzero"`
	Timeout        Duration          `json:"timeout,omitzero"`
	Retry          Retry             `json:"retry,omitzero"`
	AtMostOnce     bool              `json:"at_most_once,omitzero"`
	CrashLimit     int               `json:"crash_limit,omitzero"`
	Priority       int               `json:"priority,omitzero"`
	MaxConcurrent  int               `json:"max_concurrent,omitzero"`
	History        int               `json:"history,omitzero"`
	Annotations    map[string]string `json:"annotations,omitempty"`
}

// Spec is a job's settings as its code declares them.
type Spec struct {
	Format
	Settings
}

// Digest identifies a version of a stored value, such as a spec.
func Digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:6])
}

// Active is the effective settings: the spec merged with the operator's last valid edits.
type Active struct {
	Format
	Settings
	Paused bool `json:"paused,omitzero"`
	// HasDeclaredPause is set once a spec of the job has had [AnnotationPaused], so that no deploy pauses it again.
	HasDeclaredPause bool `json:"has_declared_pause,omitzero"`

	Disabled   Items     `json:"disabled,omitempty"`
	Overridden []string  `json:"overridden,omitempty"` // the keys whose value is the operator's
	Refused    []Refusal `json:"refused,omitempty"`

	// Since is the time from which the schedule, Paused and Disabled apply.
	Since Time `json:"since"`
	// Past is the periods before Since, oldest first, for lagging items.
	Past []Period `json:"past,omitempty"`
	// TrimmedThrough is the newest fire of the periods that were dropped from Past.
	TrimmedThrough Time `json:"forgotten,omitzero"`

	// Counts starts with the running count. Any others are pending.
	Counts []ShardEpoch `json:"counts"`
	// NextShards is a new count that is deferred by a backfill or a retry. The schedule continues under the old
	// count.
	NextShards int `json:"next_shards,omitzero"`
	// Previous is the last count that ran anything; its checkpoints are kept.
	Previous ShardEpoch `json:"previous,omitzero"`
	// Earlier is the counts before Previous whose checkpoints CountMerge keeps, newest first. If an older
	// release drops it, their work can be repeated, and none is skipped.
	Earlier []ShardEpoch `json:"earlier,omitempty"`

	// InputDigest is the digest of the merged keys. It is empty until an edit's effective time is determined.
	InputDigest string `json:"basis"`
}

// Period is a schedule that applied from After until the next period.
type Period struct {
	After Time `json:"after"`
	Schedule
	Paused   bool  `json:"paused,omitzero"`
	Disabled Items `json:"disabled,omitempty"`

	Unknown UnknownMembers `json:",embed"`
}

// Periods returns Past followed by the current period.
func (a *Active) Periods() []Period {
	return append(slices.Clip(a.Past), Period{After: a.Since, Schedule: a.Schedule, Paused: a.Paused, Disabled: a.Disabled})
}

// ShardEpoch is one shard count of a job. It has the fires from After until the next count's After.
type ShardEpoch struct {
	Epoch  int64 `json:"epoch"` // increases with each count, even if the job is deleted and registered again
	Shards int   `json:"shards"`
	After  Time  `json:"after,omitzero"`

	Unknown UnknownMembers `json:",embed"`
}

// Refusal is a rejected edit.
type Refusal struct {
	Key    string `json:"key"`
	Value  string `json:"value"`
	Reason string `json:"reason"`
}

// MaxTombstones is the number of tombstones that a namespace retains. The oldest are deleted first.
const MaxTombstones = 10_000

// Tombstone is the pause state of a deleted job. It is restored if the job is registered again.
type Tombstone struct {
	Format
	Paused     bool        `json:"paused,omitzero"`
	PauseScope *PauseScope `json:"pause_scope,omitzero"`
	Disabled   Items       `json:"disabled,omitempty"`
}
