package admin

import (
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// Duration is a [time.Duration] that is encoded in JSON as text, such as "1m30s".
type Duration time.Duration

// String is as in [time.Duration].
func (d Duration) String() string { return time.Duration(d).String() }

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) { return record.Duration(d).MarshalText() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error { return (*record.Duration)(d).UnmarshalText(text) }

// Settings is a job's active settings. Each field, and its zero value, is as in shardjob.Job.
type Settings struct {
	Description    string            `json:"description,omitzero"`
	Cron           string            `json:"cron,omitzero"`
	Zone           string            `json:"zone,omitzero"`     // the job's TimeZone
	StartOn        string            `json:"start_on,omitzero"` // the upstream job of depend.StartOn
	Start          time.Time         `json:"start,omitzero"`
	End            time.Time         `json:"end,omitzero"`
	Exclude        []string          `json:"exclude,omitempty"`
	Jitter         Duration          `json:"jitter,omitzero"`
	Shards         int               `json:"shards"`
	Parameter      string            `json:"parameter,omitzero"`
	ItemParameters map[int]string    `json:"item_parameters,omitempty"`
	Placement      Placement         `json:"placement,omitzero"`
	Misfire        string            `json:"misfire,omitzero"`
	MisfireGrace   Duration          `json:"misfire_grace,omitzero"`
	MisfireBacklog int               `json:"misfire_backlog,omitzero"`
	Timeout        Duration          `json:"timeout,omitzero"`
	Deadline       string            `json:"deadline,omitzero"`
	Retry          Retry             `json:"retry,omitzero"`
	AtMostOnce     bool              `json:"at_most_once,omitzero"`
	CrashLimit     int               `json:"crash_limit,omitzero"`
	Priority       int               `json:"priority,omitzero"`
	MaxConcurrent  int               `json:"max_concurrent,omitzero"`
	Continuous     bool              `json:"continuous,omitzero"`
	Broadcast      bool              `json:"broadcast,omitzero"`
	FixedDelay     Duration          `json:"fixed_delay,omitzero"`
	Overlap        string            `json:"overlap,omitzero"`
	MaxOverlap     int               `json:"max_overlap,omitzero"`
	Pool           string            `json:"pool,omitzero"`
	History        int               `json:"history,omitzero"`
	Annotations    map[string]string `json:"annotations,omitempty"`

	PauseAfterFailures int `json:"pause_after_failures,omitzero"`
}

// Placement is as sharding.Placement.
type Placement struct {
	Strategy string         `json:"strategy,omitzero"`
	Selector string         `json:"selector,omitzero"`
	Static   map[int]string `json:"static,omitempty"`
}

// Retry is as shardjob.Retry.
type Retry struct {
	Max      int      `json:"max,omitzero"`
	Delay    Duration `json:"delay,omitzero"`
	Factor   float64  `json:"factor,omitzero"`
	MaxDelay Duration `json:"max_delay,omitzero"`
	Jitter   float64  `json:"jitter,omitzero"`
}

func newSettings(s *record.Settings) Settings {
	r, m := s.Retry, s.Modes()
	return Settings{
		Description: s.Description, Cron: s.Cron, Zone: s.Zone, Start: s.Start.Time(), End: s.End.Time(), Exclude: s.Exclude,
		Jitter: Duration(s.Jitter), Shards: s.Shards, Parameter: s.Parameter, ItemParameters: s.ItemParameters, Placement: Placement(s.Placement),
		Misfire: s.Misfire, MisfireGrace: Duration(s.MisfireGrace), MisfireBacklog: s.MisfireBacklog, Timeout: Duration(s.Timeout),
		Retry:      Retry{Max: r.Max, Delay: Duration(r.Delay), Factor: r.Factor, MaxDelay: Duration(r.MaxDelay), Jitter: r.Jitter},
		AtMostOnce: s.AtMostOnce, CrashLimit: s.CrashLimit, Priority: s.Priority, MaxConcurrent: s.MaxConcurrent, History: s.History,
		Annotations: s.Annotations, Continuous: m.Continuous, Broadcast: m.Broadcast, FixedDelay: Duration(m.FixedDelay),
		Overlap: m.Overlap, MaxOverlap: m.MaxOverlap, Pool: m.Pool, PauseAfterFailures: m.PauseAfterFailures, Deadline: s.Deadline(), StartOn: s.StartOn(),
	}
}
