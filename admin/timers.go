package admin

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"time"

	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// Errors about timer queues.
var (
	// ErrNoQueue means that a job is not a timer queue.
	ErrNoQueue = errors.New("it is not a timer queue")
	// ErrNoTimer means that no timer has an id. It is timer.ErrNotFound.
	ErrNoTimer = timerstore.ErrNotFound
)

// IsQueue reports whether the job is a timer queue. This package reads its timers, and a timer.Client changes them.
func (j Job) IsQueue() bool { return j.Settings.Annotations[timerstore.Annotation] != "" }

// TimerState is what a timer is doing.
type TimerState string

// The states of package timer, and TimerUnreadable for a listed timer whose record does not decode.
const (
	TimerPending    = TimerState(timerstore.Pending)
	TimerRunning    = TimerState(timerstore.Running)
	TimerRetrying   = TimerState(timerstore.Retrying)
	TimerPaused     = TimerState(timerstore.Paused)
	TimerFailed     = TimerState(timerstore.Failed)
	TimerUnreadable = TimerState(timerstore.Unreadable)
)

// TimerSpec is timer.Timer with its payload as JSON.
type TimerSpec struct {
	ID       string         `json:"id"`
	At       time.Time      `json:"at,omitzero"`
	Cron     string         `json:"cron,omitzero"`
	TimeZone string         `json:"zone,omitzero"`
	Start    time.Time      `json:"start,omitzero"`
	End      time.Time      `json:"end,omitzero"`
	Payload  jsontext.Value `json:"payload,omitzero"`
}

// Timer is a stored timer and its progress.
type Timer struct {
	TimerSpec
	State TimerState `json:"state"`
	// Next is when the open or next attempt is due. IsOverdue is set if that was over 5 s ago, and the timer is
	// pending or retrying.
	Next      time.Time `json:"next,omitzero"`
	IsOverdue bool      `json:"overdue,omitzero"`
	// Attempts is the number of failed attempts of the open run, and LastError the error of the last, or the reason
	// for TimerUnreadable.
	Attempts  int    `json:"attempts,omitzero"`
	LastError string `json:"last_error,omitzero"`
	// Failure is the last run that used up its retries, or nil. A recurring timer keeps it while it continues.
	Failure *TimerFailure `json:"failure,omitzero"`
}

// TimerFailure is a timer's run that used up its retries.
type TimerFailure struct {
	FireTime time.Time `json:"fire_time"`
	FailedAt time.Time `json:"failed_at"`
	Attempts int       `json:"attempts"`
	Message  string    `json:"message"`
	// RunID names its logs, and Instance ran its last attempt.
	RunID    string `json:"run_id,omitzero"`
	Instance string `json:"instance,omitzero"`
}

func newTimer(info timerstore.Info) Timer {
	t := Timer{TimerSpec: TimerSpec(info.Timer), State: TimerState(info.State), Next: info.Next, Attempts: info.Attempts, LastError: info.LastError}
	t.IsOverdue = (t.State == TimerPending || t.State == TimerRetrying) && time.Since(t.Next) > timerstore.OverdueAfter
	if f := info.Failure; f != nil {
		t.Failure = &TimerFailure{FireTime: f.FireTime, FailedAt: f.FailedAt, Attempts: f.Attempts, Message: f.Message, RunID: f.RunID, Instance: f.Instance}
	}
	return t
}

// TimerCounts is the number of a queue's timers.
type TimerCounts struct {
	// Total is all stored timers, and Failed those that have a Failure.
	Total  int64 `json:"total"`
	Failed int64 `json:"failed"`
	// Pending is the timers that are pending or retrying, and Overdue those of them that were due over 5 s ago.
	Pending int64 `json:"pending"`
	Overdue int64 `json:"overdue"`
	// IsEstimate is set if Pending and Overdue are extrapolated from a sample, as in a large queue.
	IsEstimate bool `json:"is_estimate,omitzero"`
}

// TimerQuery selects timers. The zero value is the first 100.
type TimerQuery struct {
	// Prefix selects the ids that start with it, and After those that are greater.
	Prefix, After string
	// Failed selects the timers that have a Failure.
	Failed bool
	// Limit is the maximum number of results. Zero: 100.
	Limit int
}

func (c *Client) openTimerStore(ctx context.Context, queue string) (*timerstore.Store, error) {
	job, _, err := c.reader().ReadActiveJob(ctx, queue)
	if err != nil {
		return nil, err
	}
	if !timerstore.IsQueue(job.Active) {
		return nil, status.WrapJobError(queue, ErrNoQueue)
	}
	return timerstore.New(c.registry(), queue)
}

// Timers returns a queue's timers that match query, ordered by id. For the next page, set query.After to the last id.
func (c *Client) Timers(ctx context.Context, queue string, query TimerQuery) ([]Timer, error) {
	if query.Limit < 0 {
		return nil, status.WrapJobError(queue, fmt.Errorf("the query's Limit is %d, and must not be negative", query.Limit))
	}
	store, err := c.openTimerStore(ctx, queue)
	if err != nil {
		return nil, err
	}
	found, err := store.ListByID(ctx, timerstore.Query{Prefix: query.Prefix, Failed: query.Failed}, query.After, cmp.Or(query.Limit, 100))
	timers := make([]Timer, len(found))
	for i, info := range found {
		timers[i] = newTimer(info)
	}
	return timers, err
}

// Timer returns one timer, or [ErrNoTimer].
func (c *Client) Timer(ctx context.Context, queue, id string) (Timer, error) {
	store, err := c.openTimerStore(ctx, queue)
	if err != nil {
		return Timer{}, err
	}
	info, err := store.Get(ctx, id)
	return newTimer(info), err
}

// CountTimers counts a queue's timers. It needs no live instance.
func (c *Client) CountTimers(ctx context.Context, queue string) (TimerCounts, error) {
	store, err := c.openTimerStore(ctx, queue)
	if err != nil {
		return TimerCounts{}, err
	}
	stats, err := store.GetStats(ctx)
	return TimerCounts{Total: stats.Total, Failed: stats.Failed, Pending: stats.Pending, Overdue: stats.Overdue, IsEstimate: stats.IsEstimate}, err
}
