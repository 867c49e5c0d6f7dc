package record

import (
	"slices"
	"strconv"
	"time"
)

// Item is the state of one item under one count. Only its holder writes it.
type Item struct {
	Format
	Holder string `json:"holder,omitzero"` // empty once released
	Lease  int64  `json:"lease,omitzero"`
	Token  int64  `json:"token,omitzero"` // zero in the write that acquires the item; the token is that write's revision

	Cursor      Time     `json:"cursor,omitzero"`
	Open        []Run    `json:"open,omitempty"`
	LastSuccess Time     `json:"last_success,omitzero"` // a fire time
	LastFailure *Failure `json:"last_failure,omitzero"`

	// BusyUntil is the end of a run that delays the next: any run of a fixed-delay job, a failed run of a continuous
	// job, or one that made a fire late under the skip policy.
	BusyUntil Time `json:"busy_until,omitzero"`
	// Turn counts runs, for a job whose item rotates to the next instance after each run.
	Turn int64 `json:"turn,omitzero"`
	// Gap is the last long span that the cursor skipped. A cursor that a wrong clock advanced into the future can
	// safely be reset into it.
	Gap Span `json:"gap,omitzero"`
	// Early is a span after the cursor whose fires a wrong clock has already run.
	Early Span `json:"early,omitzero"`
}

// Newest returns the newest scheduled fire that the item has passed or opened.
func (it *Item) Newest() Time {
	newest := it.Cursor
	for _, run := range it.Open {
		if run.Request == "" {
			newest = max(newest, run.Fire)
		}
	}
	return newest
}

// HasEnded reports whether the item has a result or a skip for a scheduled fire. Under OverlapAllow the cursor can
// pass a run that is still open.
func (it *Item) HasEnded(fire Time) bool {
	return fire <= it.Cursor && !slices.ContainsFunc(it.Open, func(run Run) bool { return run.Request == "" && run.Fire == fire })
}

// GetEndedThrough returns the time up to which all of the item's scheduled fires have ended.
func (it *Item) GetEndedThrough() Time {
	through := it.Cursor
	for _, run := range it.Open {
		if run.Request == "" {
			through = min(through, run.Fire-1)
		}
	}
	return through
}

// Failure is an item's last unsuccessful run. It is retained after the ledger is trimmed.
type Failure struct {
	Fire    Time   `json:"fire"`
	Request string `json:"request,omitzero"`
	State   State  `json:"state"`
	Message string `json:"message,omitzero"`
	// FormerJob is as in Run.
	FormerJob string `json:"former_job,omitzero"`

	// Consecutive counts a continuous item's failures since a run last lasted [StableRunDuration], and RestartAt is
	// the end of the backoff.
	Consecutive int  `json:"consecutive,omitzero"`
	RestartAt   Time `json:"restart_at,omitzero"`

	Unknown UnknownMembers `json:",embed"`
}

// StableRunDuration is how long a continuous run must last to reset Failure.Consecutive.
const StableRunDuration = time.Minute

// Run is a run that has no result yet.
type Run struct {
	Fire         Time   `json:"fire"`
	Request      string `json:"request,omitzero"`     // empty for a scheduled fire
	RequestRev   int64  `json:"request_rev,omitzero"` // distinguishes the request from an older one with the same id
	AllowOverlap bool   `json:"beside,omitzero"`      // it may overlap the item's other runs
	SingleItem   bool   `json:"single_item,omitzero"` // the item scheduled it, under Modes.Continuous or Modes.FixedDelay
	Continuous   bool   `json:"continuous,omitzero"`  // its handler runs until it is cancelled

	Claimed   bool   `json:"claimed,omitzero"`   // its current attempt may have started
	Started   Time   `json:"started,omitzero"`   // its first start; zero until a later write stores it
	Waiting   string `json:"waiting,omitzero"`   // what its handler waits for
	Queued    string `json:"queued,omitzero"`    // what it is queued for on its holder, while it has no claim
	Recovered bool   `json:"recovered,omitzero"` // an attempt may have started and has no result
	CutOff    bool   `json:"cut_off,omitzero"`   // a crash, a lost lease or a drain ended that attempt
	Crashes   int    `json:"crashes,omitzero"`   // holders that crashed while it was claimed

	// AttemptStarted is when the claimed attempt may call its handler. The first claim of a scheduled fire omits it,
	// so that it fits a progress record.
	AttemptStarted Time `json:"attempt_started,omitzero"`
	// IsStartProvisional is set if no attempt has called the handler, so that the first to do so replaces Started.
	IsStartProvisional bool `json:"start_provisional,omitzero"`

	Failures int    `json:"failures,omitzero"` // attempts that ended in an error
	FailedAt Time   `json:"failed_at,omitzero"`
	RetryAt  Time   `json:"retry_at,omitzero"`
	Message  string `json:"message,omitzero"` // the last attempt's error

	// FormerJob is the name that the job had when the run opened, if it was renamed since. The RunID keeps that name.
	FormerJob string `json:"former_job,omitzero"`

	Unknown UnknownMembers `json:",embed"`
}

// RunID identifies a run. It is the same on every attempt and holder.
func RunID(job string, fire Time, item int, request string) string {
	id := job + ":" + fire.Time().Format("20060102T150405.999Z") + ":" + strconv.Itoa(item)
	if request != "" {
		id += ":" + request
	}
	return id
}

// Progress replaces the writes to the records of many items of one holder. It overrides the Position of each listed
// item whose own record is older and has the same lease.
type Progress struct {
	Format
	Lease  int64           `json:"lease"`
	Groups []ProgressGroup `json:"groups"`
}

// ProgressGroup is items with the same Position.
type ProgressGroup struct {
	Items Items `json:"items"`
	Position
}

// Position is the fields of an item's record that change between successful scheduled runs.
type Position struct {
	Cursor      Time `json:"cursor,omitzero"`
	Claim       Time `json:"claim,omitzero"`
	LastSuccess Time `json:"last_success,omitzero"`
}

// ProgressBatch is Progress across jobs of which a holder has few items. Among an item's own record and the batches
// with its lease, the newest applies.
type ProgressBatch struct {
	Format
	Lease  int64                `json:"lease"`
	Groups []ProgressBatchGroup `json:"groups"`
}

// ProgressBatchGroup is rows with the same Position.
type ProgressBatchGroup struct {
	Position
	Rows []ProgressRow `json:"rows"`
}

// ProgressRow is one item in a ProgressBatch.
type ProgressRow struct {
	Job      string         `json:"job"`
	Epoch    int64          `json:"epoch"`
	Item     int            `json:"item"`
	Buffered CompactResults `json:"recent,omitempty"`
}

// Add appends row to the group with pos. It reuses the spare capacity of Groups, including its Rows.
func (s *ProgressBatch) Add(pos Position, row ProgressRow) {
	i := slices.IndexFunc(s.Groups, func(g ProgressBatchGroup) bool { return g.Position == pos })
	if i < 0 {
		i = len(s.Groups)
		s.Groups = slices.Grow(s.Groups, 1)[:i+1]
		s.Groups[i] = ProgressBatchGroup{pos, s.Groups[i].Rows[:0]}
	}
	s.Groups[i].Rows = append(s.Groups[i].Rows, row)
}

// Checkpoint is what a handler saved, and the run that saved it.
type Checkpoint struct {
	Format
	Data    Bytes  `json:"data"`
	Fire    Time   `json:"fire"`
	Request string `json:"request,omitzero"`
	// FormerJob is as in Run.
	FormerJob string `json:"former_job,omitzero"`
	// CountPolicy is that of the handler that saved it.
	CountPolicy CountPolicy `json:"count_policy,omitzero"`
	// ReadsPrevious is set if that handler has read the checkpoints of an earlier count.
	ReadsPrevious bool `json:"reads_previous,omitzero"`
}

// Change is one atomic write of a holder for one item.
type Change struct {
	Item    int
	Record  Item
	Results []Result
	Parts   map[string]Part // by request id

	SaveCheckpoint bool
	Checkpoint     *Checkpoint // nil clears it

	// Guarded is set if the change may apply only while the holder has observed every write to the job's config, and
	// each of Requests (id to Request.ModRev) is open and unchanged.
	Guarded  bool
	Requests map[string]int64
}
