package shardjob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/sharding"
)

// Shard is one attempt at one item of one fire. Its methods are safe for concurrent use.
//
// A Shard that a test constructs works too: it keeps its checkpoint in memory.
type Shard struct {
	// Job is the job's name.
	Job string
	// Item is this part of the job, from 0 to Count-1. All items of a fire see the same Count.
	Item, Count int
	// FireTime is the scheduled time, in UTC, however late the run starts. For a trigger it is the requested time,
	// by default the request's creation time.
	FireTime time.Time
	// TimeZone is the IANA name of the job's zone; see [Shard.LocalFireTime]. A workflow's step has
	// the zone of the outermost calling workflow that sets one. Empty: UTC.
	TimeZone string
	// Dates is [Job.Dates], from which [Shard.Date] computes a date. Do not modify it.
	Dates map[string]Date
	// Request is the id of the trigger, rerun, backfill or workflow step that requested the run, or empty for a
	// scheduled fire.
	Request string

	// Attempt counts from 1, across holders. Only a failed attempt raises it.
	Attempt int
	// Continuous is set if the handler should run until its context is cancelled; see [Job.Continuous].
	Continuous bool
	// Recovered is set if the run may have started before without leaving a result.
	Recovered bool
	// Token is a fencing token that increases with each change of holder. A store that records the highest token for
	// an item can reject a holder that was frozen while its item was taken over.
	Token int64
	// Instance is the id of the instance that makes this attempt.
	Instance string

	// Parameter is the trigger's parameter, or else the job's. ItemParameter is the item's own.
	Parameter, ItemParameter string
	// LastSuccess is the newest fire time at which this item succeeded under this Count, or zero.
	// A trigger for a fire time in the future does not count.
	// Triggers count too. In a backfill or a rerun it can be after FireTime.
	LastSuccess time.Time

	attempt        *engine.Attempt // nil in a Shard that a test constructs
	baseLogger     *slog.Logger
	scheduler      *Scheduler      // nil if attempt is
	task           *shardTask      // nil unless NewTaskShard created the Shard
	leaseLost      <-chan struct{} // set by SetLeaseLost
	progressReader *progressReader
	// isPolicyProbe marks the Shard with which CountPolicyOf calls a handler.
	isPolicyProbe bool
	// readsPrevious is set once the item's handler has asked for the checkpoints of an earlier count.
	readsPrevious atomic.Bool

	mu          sync.Mutex
	logger      *slog.Logger
	checkpoint  *record.Checkpoint
	countPolicy CountPolicy
	output      []byte
	// traceContext is set by SetTraceContext.
	traceContext *record.TraceContext
}

// shardTask identifies a part of a run that has its own Shard.
type shardTask struct {
	index       int // negative for a part that is no task of a plan
	runIDPrefix string
	name        string // replaces index in the run id, if index is negative
}

// RunID names the run. It is the same on every attempt and recovery, so it can serve as an
// idempotency key. A rerun or a backfill of the same FireTime is another run, with another id.
func (s *Shard) RunID() string {
	if task := s.task; task != nil {
		return task.runIDPrefix + cmp.Or(task.name, strconv.Itoa(task.index))
	}
	return record.RunID(cmp.Or(s.getFormerJob(), s.Job), record.At(s.FireTime), s.Item, s.Request)
}

// getFormerJob returns the name under which the run opened, or "" unless the job was renamed since.
func (s *Shard) getFormerJob() string {
	if s.attempt == nil {
		return ""
	}
	return s.attempt.Run.FormerJob
}

// LocalFireTime returns FireTime in TimeZone. Compute a run's calendar date from it.
func (s *Shard) LocalFireTime() time.Time {
	location, err := cron.LoadZone(s.TimeZone)
	if err != nil { // only in a Shard that a test has built
		location = time.UTC
	}
	return s.FireTime.In(location)
}

// Owns reports whether a key belongs to this item: whether the key's CRC-32 (IEEE), modulo Count,
// is Item. That hash will never change. It is crc32() in MySQL, PostgreSQL 18 and Python's zlib.
func (s *Shard) Owns(key string) bool { return sharding.FindItem(key, s.Count) == s.Item }

// Logger returns the instance's logger, with the run's job, item, fire time and attempt.
func (s *Shard) Logger() *slog.Logger {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.logger == nil {
		s.logger = s.addLogAttributes(cmp.Or(s.baseLogger, slog.Default()))
	}
	return s.logger
}

func (s *Shard) addLogAttributes(logger *slog.Logger) *slog.Logger {
	if s.task != nil { // logger is the item's, which has the other attributes
		return logger.With("task", cmp.Or(s.task.name, strconv.Itoa(s.task.index)), "task_attempt", s.Attempt)
	}
	return logger.With("job", s.Job, "item", s.Item, "fire", s.FireTime, "attempt", s.Attempt)
}

// SetLogger replaces the logger that Logger returns. It is for middleware.
func (s *Shard) SetLogger(logger *slog.Logger) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.logger = logger
}

// Checkpoint returns what the item last saved, in this run or an earlier one, or nil.
// After a change of Count it starts empty; see PreviousCheckpoints.
func (s *Shard) Checkpoint() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.checkpoint == nil {
		return nil
	}
	return append([]byte{}, s.checkpoint.Data...)
}

// CheckpointRunID returns the RunID of the run that saved the checkpoint, or "" if there is none.
// Compare it with RunID to tell this run's progress from an earlier run's.
func (s *Shard) CheckpointRunID() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.checkpoint == nil {
		return ""
	}
	return record.RunID(cmp.Or(s.checkpoint.FormerJob, s.Job), s.checkpoint.Fire, s.Item, s.checkpoint.Request)
}

// SaveCheckpoint stores up to 64 KiB for the item, and returns once etcd has it. Nil clears the
// checkpoint. It fails with [ErrLeaseLost] on an instance that may no longer hold the item.
func (s *Shard) SaveCheckpoint(ctx context.Context, data []byte) error {
	if len(data) > record.MaxCheckpoint {
		return fmt.Errorf("the checkpoint has %d bytes, and the limit is %d", len(data), record.MaxCheckpoint)
	}
	if data == nil {
		return s.storeCheckpoint(ctx, nil)
	}
	return s.storeCheckpoint(ctx, &record.Checkpoint{Data: slices.Clone(data), Fire: record.At(s.FireTime), Request: s.Request, FormerJob: s.getFormerJob()})
}

// storeCheckpoint sets the checkpoint's CountPolicy and ReadsPrevious, and stores it. Nil clears the checkpoint.
func (s *Shard) storeCheckpoint(ctx context.Context, checkpoint *record.Checkpoint) error {
	if s.task != nil {
		return NoRetry(errors.New("a task of a fan-out cannot save a checkpoint; split its work into smaller tasks"))
	}
	if checkpoint != nil {
		checkpoint.CountPolicy, checkpoint.ReadsPrevious = record.CountPolicy(s.CountPolicy()), s.readsPrevious.Load()
	}
	if s.attempt != nil {
		if err := s.attempt.SaveCheckpoint(ctx, checkpoint); err != nil {
			return fmt.Errorf("saving the checkpoint: %w", err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.checkpoint = checkpoint
	return nil
}

// PreviousCheckpoints returns the checkpoint of each item of the count before this one, with nil
// where an item had none. It returns nothing if the count has never changed.
func (s *Shard) PreviousCheckpoints(ctx context.Context) ([][]byte, error) {
	s.readsPrevious.Store(true)
	if s.attempt == nil || s.attempt.Active.Previous.Shards == 0 {
		return nil, nil
	}
	return s.readCheckpoints(ctx, s.attempt.Active.Previous)
}

func (s *Shard) readCheckpoints(ctx context.Context, count record.ShardEpoch) ([][]byte, error) {
	checkpoints, err := itemstore.ReadCheckpoints(ctx, s.attempt.Session.Registry(), s.Job, count)
	if err != nil {
		return nil, fmt.Errorf("reading the previous checkpoints: %w", err)
	}
	all := make([][]byte, len(checkpoints))
	for item, checkpoint := range checkpoints {
		if checkpoint != nil {
			all[item] = append([]byte{}, checkpoint.Data...)
		}
	}
	return all, nil
}

// SetOutput sets a value of up to 32 KiB for the run's requester, such as a workflow. It is stored unencrypted with
// the request's outcome. A scheduled run's output is not kept.
func (s *Shard) SetOutput(data []byte) error {
	if len(data) > record.MaxOutput {
		return fmt.Errorf("the output has %d bytes, and the limit is %d", len(data), record.MaxOutput)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.output = slices.Clone(data)
	return nil
}

// Output returns what SetOutput set in this attempt, or nil. Do not modify it.
func (s *Shard) Output() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.output
}

// Yield returns a channel that is closed when the instance drains, the item is assigned elsewhere, or the job is
// paused. A long handler can then save a checkpoint and return [ErrYield]; the run continues on the next holder, or
// after the pause. Other handlers can ignore it and finish.
//
// It is also closed when the shard count changes, when the handler's [CountPolicy] allows. After ErrYield the fire
// then runs on every item of the new count, with Recovered set and [Shard.PreviousCheckpoints].
func (s *Shard) Yield() <-chan struct{} {
	if s.attempt == nil {
		return nil
	}
	if s.canContinueUnderNewCount() {
		return s.attempt.WatchCountChange(s.waitUntilYieldIsDue)
	}
	return s.attempt.YieldRequested()
}

// LeaseLost returns a channel that is closed once the instance cannot prove its lease, even if the
// handler's context has ended for another cause before. A handler that is slow to clean up must
// stop then, since the item's next holder is about to start.
func (s *Shard) LeaseLost() <-chan struct{} {
	if s.attempt == nil {
		return s.leaseLost
	}
	return s.attempt.LeaseContext().Done()
}

// SetLeaseLost sets the channel that LeaseLost returns, in a Shard that a job kind or a test constructs. Call it
// before the Shard is shared.
func (s *Shard) SetLeaseLost(lost <-chan struct{}) { s.leaseLost = lost }

// Wait calls waitFunc, which blocks until an external condition is met. From its first call of setWaitReason, the
// run holds no slot and shows as waiting for that reason; a later call replaces it.
//
// A waiting run may be restarted at any time, even in an at-most-once job, so wait before doing what must not be
// repeated. On a drain, a move or a pause, waitFunc's context is cancelled and Wait returns [ErrYield]. Return any
// error from the handler without doing more work.
func (s *Shard) Wait(ctx context.Context, waitFunc func(ctx context.Context, setWaitReason func(reason string)) error) error {
	if s.attempt == nil {
		return waitFunc(ctx, func(string) {})
	}
	return s.attempt.Wait(ctx, waitFunc)
}
