// Package timerstore has the keys and records of timer queues, and every operation that needs no handler. Package
// timer adds typed payloads and fires the timers. docs/timers.md describes the protocol.
package timerstore

import (
	"cmp"
	"encoding/json/jsontext"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Annotation marks the job of a timer queue.
const Annotation = "shardjob/timer-queue"

// IsQueue reports whether active, which may be nil, is the settings of a timer queue's job.
func IsQueue(active *record.Active) bool {
	return active != nil && active.Annotations[Annotation] != ""
}

// Record is the value of a timer's key. [Watermarks] supply its claim and its cursor, so use it through a [Snapshot].
type Record struct {
	record.Format
	// Version identifies the Set that wrote the record. It is empty after a Cancel that left Run open.
	Version string `json:"version,omitzero"`
	Schedule
	Payload jsontext.Value `json:"payload,omitzero"`
	// Cursor is the time up to which every fire has ended or is Run.
	Cursor record.Time `json:"cursor,omitzero"`
	// Gap is the last long span that Cursor passed without a run. If a wrong clock did that, Cursor moves back into it.
	Gap record.Span `json:"gap,omitzero"`
	// Early is a span after Cursor whose fires a wrong clock has already run.
	Early   record.Span `json:"early,omitzero"`
	Paused  bool        `json:"paused,omitzero"`
	Run     *Run        `json:"run,omitzero"`
	Failure *Failure    `json:"failure,omitzero"`
}

// Schedule has either At or Cron. It is zero in a cancelled timer.
type Schedule struct {
	At    record.Time `json:"at,omitzero"`
	Cron  string      `json:"cron,omitzero"`
	Zone  string      `json:"zone,omitzero"`
	Start record.Time `json:"start,omitzero"`
	End   record.Time `json:"end,omitzero"`
}

// AttemptID identifies one attempt of one timer.
type AttemptID struct {
	// Version is that of the Set or the Rerun that caused the run.
	Version  string      `json:"version"`
	Fire     record.Time `json:"fire"`
	Failures int         `json:"failures,omitzero"`
}

// GetRequest returns the request id under which the run appears in its RunID and in the ledger.
func (a AttemptID) GetRequest() string { return "timer-" + a.Version }

// Run is a fire that has no result yet. Its slices and those of its Record are never modified.
type Run struct {
	AttemptID
	// Claimed is set if the attempt may have started. It must then end with a result, whatever happens to the timer.
	Claimed bool `json:"claimed,omitzero"`
	// Recovered is set if an earlier attempt was interrupted.
	Recovered bool        `json:"recovered,omitzero"`
	RetryAt   record.Time `json:"retry_at,omitzero"`
	DelayedAt record.Time `json:"delayed_at,omitzero"` // when RetryAt was set, by the same clock
	Message   string      `json:"message,omitzero"`    // the last attempt's error
	// Owner is set if the attempt outlives its holder's item, blocks a watermark or is recovered. No other holder
	// starts it while the owner's lease is live.
	Owner Owner `json:"owner,omitzero"`
	// Crashes is the number of holders before Owner that crashed while the attempt was claimed.
	Crashes int `json:"crashes,omitzero"`
	// Input is set once the timer has been replaced or cancelled.
	Input *Input `json:"input,omitzero"`
	// IsLastAttempt is set if anything but the run's own handler did that.
	IsLastAttempt bool `json:"last_attempt,omitzero"`

	Unknown record.UnknownMembers `json:",embed"`
}

// Input is what a handler receives from a version of its timer.
type Input struct {
	Payload jsontext.Value `json:"payload,omitzero"`
	Zone    string         `json:"zone,omitzero"`
}

// Owner identifies one holder of one item.
type Owner struct {
	Instance string `json:"instance"`
	Lease    int64  `json:"lease"`
	// Serial distinguishes the holders on one lease.
	Serial int64 `json:"serial"`
	// Started is when the instance's process started, which a rejoin does not change.
	Started record.Time `json:"started"`
	// ServersRev is a revision at which the lease was live, so that an older cache does not take it for expired.
	ServersRev int64 `json:"rev"`
}

// GetDueTime returns the earliest start of the run's attempt.
func (r *Run) GetDueTime() record.Time { return cmp.Or(r.RetryAt, r.Fire) }

// Failure is a timer's last run that used up its retries.
type Failure struct {
	Fire     record.Time `json:"fire"`
	FailedAt record.Time `json:"failed_at"`
	Attempts int         `json:"attempts"`
	Message  string      `json:"message"`
	RunID    string      `json:"run_id,omitzero"`
	Instance string      `json:"instance,omitzero"`
	// Input is set if the timer's handler has since replaced it.
	Input *Input `json:"input,omitzero"`

	Unknown record.UnknownMembers `json:",embed"`
}

func generateVersion() string { return strconv.FormatUint(rand.Uint64(), 36) }

// maxCachedSchedules bounds scheduleCache. Many timers share few expressions, and parsing one costs more than a fire.
const maxCachedSchedules = 4096

var scheduleCache struct {
	sync.RWMutex
	byExpression map[[2]string]*cron.Schedule
}

// parseCron returns the fires of a schedule that has Cron.
func (s Schedule) parseCron() (parsed *cron.Schedule, err error) {
	key := [2]string{s.Cron, s.Zone}
	scheduleCache.RLock()
	parsed = scheduleCache.byExpression[key]
	scheduleCache.RUnlock()
	if parsed == nil {
		if parsed, err = cron.Parse(s.Cron, s.Zone); err != nil {
			return nil, err
		}
		scheduleCache.Lock()
		if scheduleCache.byExpression == nil || len(scheduleCache.byExpression) >= maxCachedSchedules {
			scheduleCache.byExpression = map[[2]string]*cron.Schedule{}
		}
		scheduleCache.byExpression[key] = parsed
		scheduleCache.Unlock()
	}
	if s.Start == 0 && s.End == 0 {
		return parsed, nil
	}
	return parsed.Within(s.Start.Time(), s.End.Time(), nil)
}

// roundUp converts t to the next whole millisecond, so that no timer fires early. Only the zero time becomes zero.
func roundUp(t time.Time) record.Time {
	if t.IsZero() {
		return 0
	}
	return max(1, record.At(t.Add(time.Millisecond-1)))
}
