package admin

import (
	"context"
	"errors"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// State is the state of a run, a fire or a request. It is a string, and its method Final reports whether the state
// is terminal.
type State = record.State

// A run is Pending while it waits for a holder, a resource or a retry, and Waiting while it waits for
// a condition. Unknown replaces Running while etcd is full: the run may have ended, and its holder
// cannot store the result. A workflow's run is Running while it has an open step that is not paused or without an
// instance. The states after Unknown are final.
const (
	Pending     = record.Pending
	Waiting     = record.Waiting
	Running     = record.Running
	Unknown     = record.Unknown
	Succeeded   = record.Succeeded
	Failed      = record.Failed
	TimedOut    = record.TimedOut
	Stopped     = record.Stopped
	Interrupted = record.Interrupted
	Skipped     = record.Skipped
)

// Run is one item's work for one fire, or a span of fires that the item skipped.
type Run struct {
	// ID is the Shard's RunID.
	ID       string    `json:"id"`
	Job      string    `json:"job"`
	Item     int       `json:"item"`
	Count    int       `json:"count"`
	FireTime time.Time `json:"fire_time"`
	// Through and Fires are set for a span: its last fire, and how many it has.
	Through time.Time `json:"through,omitzero"`
	Fires   int64     `json:"fires,omitzero"`
	Request string    `json:"request,omitzero"` // empty for a scheduled fire

	State State `json:"state"`
	// Reason is set for a skip ("misfire", "paused", "disabled", "queue_full", "handler", "count_change") and for an
	// abandoned run ("crash_loop", "cut_off"). A success has "partial" if it satisfies no dependency; see
	// [StartOptions]. A continuous run is stopped for "moved", "drained", "paused", "disabled", "count_change" or
	// "job_changed". A superseded run has "overlap", and a broadcast run whose instance has left "member_absent".
	Reason string `json:"reason,omitzero"`
	// Message is the last error, or what the run waits for.
	Message   string `json:"message,omitzero"`
	Instance  string `json:"instance,omitzero"`
	Attempts  int    `json:"attempts"`
	Recovered bool   `json:"recovered,omitzero"`
	// Started is the first call of its handler, after any wait for a dependency, BeforeFire or a permit. It is Ended if
	// the run ended during that wait. An open run may not have stored it yet.
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
	RetryAt time.Time `json:"retry_at,omitzero"`
	// QueuedFor is set for a Pending run that its instance has queued: "CPU", "file descriptors",
	// "processes" or "a slot".
	QueuedFor string `json:"queued_for,omitzero"`
	// Member is the instance that a broadcast job's run belongs to. It differs from Instance if another one recorded
	// its absence.
	Member string `json:"member,omitzero"`
}

// Fire is the aggregate outcome of all items at one fire time, or a span of skipped fires.
type Fire struct {
	Job      string    `json:"job"`
	FireTime time.Time `json:"fire_time"`
	Through  time.Time `json:"through,omitzero"`
	Fires    int64     `json:"fires,omitzero"`
	Request  string    `json:"request,omitzero"` // empty for a scheduled fire
	Count    int       `json:"count"`

	// State is the worst of its items' states, so Succeeded means that all of them succeeded. Until all have ended
	// it is Running, Waiting or Pending.
	State State           `json:"state"`
	Tally map[State]int64 `json:"tally"`
	// Reason and Message are those of the first item in the worst state.
	Reason    string `json:"reason,omitzero"`
	Message   string `json:"message,omitzero"`
	Recovered bool   `json:"recovered,omitzero"`
	// Started and Ended bound the runs that Tally counts, so a rerun moves them.
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
	// DurationMS is the milliseconds from the first start to the last end, without reruns. It is zero until it has ended.
	DurationMS int64 `json:"duration_ms,omitzero"`
	// Item is set for a run of a continuous or fixed-delay job, which is a fire of that item alone.
	Item *int `json:"item,omitzero"`
	// Members lists the instances that have a run in a broadcast job's fire, sorted.
	Members []string `json:"members,omitempty"`
}

// Query selects runs or fires. The zero value is the newest 100.
type Query struct {
	// FireTime selects one fire time, and Request one request with its reruns. To Fires, a rerun's
	// id names the fire that it repeats.
	FireTime time.Time
	Request  string
	// Items and States filter by item and by state. Fires ignores Items, and Runs rejects an empty, non-nil one.
	Items  []int
	States []State
	// Since excludes what ended before it.
	Since time.Time
	// Limit is the maximum number of results. Zero: 100.
	Limit int
}

// Runs returns a job's open runs and those in its ledger, the most recent first. With
// [ErrUnreadable] it returns those that it could read.
func (c *Client) Runs(ctx context.Context, job string, query Query) (runs []Run, err error) {
	if err := checkSelection(job, "Items", query.Items); err != nil {
		return nil, err
	}
	snapshot, err := c.reader().ReadActiveSnapshot(ctx, job)
	if err != nil {
		return nil, err
	}
	query.Items = newItemSet(query.Items)
	found, err := snapshot.ReadRuns(ctx, status.Query(query))
	if found != nil { // JSON distinguishes an empty list from nil
		runs = make([]Run, 0, len(found))
	}
	for _, run := range found {
		runs = append(runs, Run(run))
	}
	return runs, err
}

// Fires returns a job's most recent fires, open ones too, the newest fire time first. With
// [ErrUnreadable] it returns those of which it could read every result.
func (c *Client) Fires(ctx context.Context, job string, query Query) (fires []Fire, err error) {
	snapshot, err := c.reader().ReadActiveSnapshot(ctx, job)
	if err != nil {
		return nil, err
	}
	found, err := snapshot.ReadFires(ctx, status.Query(query))
	for _, fire := range found {
		fires = append(fires, Fire(fire))
	}
	return fires, err
}

// isFatalReadError reports whether a ledger read that returned err has no partial result.
func isFatalReadError(err error) bool { return err != nil && !errors.Is(err, ErrUnreadable) }
