// Package timer runs durable timers and schedules that are created at run time, such as "cancel this order in 30
// minutes" or each customer's own report schedule.
//
// Each process of a service creates the same [Queue], and fires the timers of the partitions that it holds. Any
// process can set and cancel timers, through its Queue or a [Client]. docs/timers.md states the guarantees.
package timer

import (
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// Limits of a timer and a queue.
const (
	// MaxID is the size of an id in bytes.
	MaxID = timerstore.MaxID
	// MaxPayload is the size of a payload as JSON, in bytes.
	MaxPayload = timerstore.MaxPayload
	// MaxShards is the number of hash partitions of a queue. Further items would hold none.
	MaxShards = timerstore.PartitionCount
)

// Test for these errors with errors.Is.
var (
	// ErrNotFound means that no timer has the id. A one-off timer is deleted once it has succeeded.
	ErrNotFound = timerstore.ErrNotFound
	// ErrExists is the error of [Client.Create] for an id that is in use.
	ErrExists = timerstore.ErrExists
	// ErrInvalid means that an id or a field of a [Timer] is invalid. Nothing was written.
	ErrInvalid = timerstore.ErrInvalid
	// ErrNotFailed is the error of [Client.Rerun] for a timer without a failed run.
	ErrNotFailed = timerstore.ErrNotFailed
	// ErrRunOpen is the error of [Client.Rerun] for a recurring timer that is running or retrying a later fire.
	ErrRunOpen = timerstore.ErrRunOpen
	// ErrQuota means that a timer was refused because etcd is close to its quota. Stored timers still fire.
	ErrQuota = timerstore.ErrQuota
	// ErrQueueDeleted means that an operator is deleting the queue's job, with its timers.
	ErrQueueDeleted = timerstore.ErrQueueDeleted
)

// Timer is a one-off timer, with At, or a recurring one, with Cron.
type Timer[T any] struct {
	// ID is unique in the queue. It is any UTF-8 of 1 to 256 bytes.
	ID string
	// At is the time of a one-off timer, rounded up to a millisecond. A time in the past is due at once.
	At time.Time
	// Cron is the schedule of a recurring timer, as [shardjob.ParseCron] reads it. Its first fire is after the Set.
	Cron string
	// TimeZone is the IANA name of Cron's zone. Empty: UTC.
	TimeZone string
	// Start and End limit Cron to the fires between them, both included. Zero: no limit.
	Start, End time.Time
	// Payload is passed to the handler. It is stored unencrypted, as up to 64 KiB of JSON from package encoding/json.
	// Its strings must be valid UTF-8.
	Payload T
}

// Event is one attempt at one fire of a timer.
type Event[T any] struct {
	// ID and Payload are those of the timer's version that fired.
	ID      string
	Payload T
	// FireTime is the scheduled time, in UTC, however late the run starts.
	FireTime time.Time
	// Attempt counts from 1. Only a failed attempt raises it.
	Attempt int
	// Recovered is set if the run may have started before without leaving a result.
	Recovered bool
	// RunID is the same on every attempt and recovery of a run, so it can serve as an idempotency key. Each fire,
	// each version of the timer and each rerun has its own.
	RunID string
	// Shard is what middleware received, with the attempt's Logger and Token. Its Item is the timer's partition, and
	// its ItemParameter the timer's id. Its checkpoint and output are not stored.
	Shard *shardjob.Shard
}

// Info is a stored timer and its progress.
type Info[T any] struct {
	Timer[T]
	Status
}

// State is what a timer is doing.
type State = timerstore.State

const (
	// Pending means that the timer waits for its next fire.
	Pending = timerstore.Pending
	// Running means that an attempt is claimed: it has started, or will.
	Running = timerstore.Running
	// Retrying means that an attempt has failed, and the next one is not claimed yet.
	Retrying = timerstore.Retrying
	// Paused means that no attempt is claimed until [Client.Resume].
	Paused = timerstore.Paused
	// Failed means that the timer's last fire used up its retries. A recurring timer with further fires is Pending,
	// and has [Status.Failure] set.
	Failed = timerstore.Failed
)

type (
	// Status is the progress of a timer: its State, its Next due time, the failed Attempts of its open run with the
	// LastError, and its last Failure, if any.
	Status = timerstore.Status
	// FailedRun is a run that used up its retries: its FireTime, FailedAt, Attempts and Message, and the RunID and
	// the Instance by which its logs are found.
	FailedRun = timerstore.FailedRun
	// Query selects timers by the Prefix of their ids and, with Failed, only those that have a Failure.
	Query = timerstore.Query
	// Stats is the number of a queue's timers: Total, Pending, Overdue and Failed. In a large queue, Pending and
	// Overdue are extrapolated from a sample, and IsEstimate is set.
	Stats = timerstore.Stats
)
