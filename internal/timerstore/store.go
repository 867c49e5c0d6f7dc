package timerstore

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Limits of one timer, in bytes.
const (
	MaxID      = 256
	MaxPayload = 64 << 10
)

// maxPayloadDepth is far below the 10,000 levels of a JSON encoder, which must also fit the record around a payload.
const maxPayloadDepth = 1000

// Package timer documents these errors.
var (
	ErrNotFound     = errors.New("the timer does not exist")
	ErrExists       = errors.New("the timer already exists")
	ErrInvalid      = errors.New("the timer is invalid")
	ErrNotFailed    = errors.New("the timer has no failed run")
	ErrRunOpen      = errors.New("the timer has an open run; try again when it has ended")
	ErrQuota        = errors.New("etcd has too little space for timers")
	ErrQueueDeleted = errors.New("the queue's job is being deleted")
)

// BatchError is the error of the first invalid timer of a batch. None of the batch was written.
type BatchError struct {
	Index int
	Err   error
}

func (e *BatchError) Error() string { return fmt.Sprintf("index %d of the batch: %v", e.Index, e.Err) }
func (e *BatchError) Unwrap() error { return e.Err }

// Store reads and writes the timers of one queue. It is safe for concurrent use, and has no goroutine while idle.
type Store struct {
	Registry *registry.Registry
	Queue    string
	Keys     Keys

	batcher batcher
	quota   quotaMonitor
}

// New returns the store of a queue, without any RPC.
func New(reg *registry.Registry, queue string) (*Store, error) {
	if err := record.CheckName(queue); err != nil {
		return nil, fmt.Errorf("queue %q: the name %w", record.TruncateText(queue, 50), err)
	}
	return &Store{Registry: reg, Queue: queue, Keys: Keys(reg.TimersKey(queue))}, nil
}

// Timer is timer.Timer with its payload as JSON. An empty payload is null.
type Timer struct {
	ID         string
	At         time.Time
	Cron       string
	TimeZone   string
	Start, End time.Time
	Payload    jsontext.Value
}

// checkID precedes every RPC for id, since an oversized key would fail the other calls in its transaction.
func (s *Store) checkID(id string) error {
	if id == "" || len(id) > MaxID || !utf8.ValidString(id) {
		return s.WrapError(id, fmt.Errorf("%w: ID has %d bytes, and must be valid UTF-8 of 1 to %d bytes", ErrInvalid, len(id), MaxID))
	}
	return nil
}

// exceedsMaxDepth reports whether payload, which is valid, has more than maxPayloadDepth levels.
func exceedsMaxDepth(payload jsontext.Value) bool {
	if bytes.Count(payload, []byte("["))+bytes.Count(payload, []byte("{")) <= maxPayloadDepth {
		return false
	}
	for decoder := jsontext.NewDecoder(bytes.NewBuffer(payload)); decoder.StackDepth() <= maxPayloadDepth; {
		if _, err := decoder.ReadToken(); err != nil {
			return false
		}
	}
	return true
}

// buildSnapshot validates t except its ID, and returns it as a new version.
func (t Timer) buildSnapshot(now record.Time) (s *Snapshot, err error) {
	s = &Snapshot{ID: t.ID, Version: generateVersion()}
	if len(t.Payload) > 0 { // an empty one does not encode
		s.Payload = t.Payload.Clone()
		if err := s.Payload.Compact(jsontext.AllowDuplicateNames(false), jsontext.AllowInvalidUTF8(false)); err != nil {
			return nil, fmt.Errorf("its Payload is not valid JSON: %w", err)
		}
	}
	s.Schedule = Schedule{At: roundUp(t.At), Cron: t.Cron, Zone: t.TimeZone, Start: roundUp(t.Start)}
	if !t.End.IsZero() {
		s.End = max(1, record.At(t.End))
	}
	switch {
	case len(s.Payload) > MaxPayload:
		return nil, fmt.Errorf("its Payload has %d bytes as JSON, and the limit is %d", len(s.Payload), MaxPayload)
	case exceedsMaxDepth(s.Payload):
		return nil, fmt.Errorf("its Payload nests more than %d levels of arrays and objects", maxPayloadDepth)
	case t.At.IsZero() == (t.Cron == ""):
		return nil, errors.New("set exactly one of At and Cron")
	case max(t.At.Year(), t.Start.Year(), t.End.Year()) >= 9999:
		return nil, errors.New("its At, Start and End must be before the year 9999")
	case t.Cron == "" && (t.TimeZone != "" || s.Start != 0 || s.End != 0):
		return nil, errors.New("TimeZone, Start and End apply only to Cron; remove them, or replace At with Cron")
	case t.Cron == "":
		return s, nil
	}
	if s.Fires, err = s.parseCron(); err != nil {
		return nil, fmt.Errorf("its Cron %q with TimeZone %q: %w", record.TruncateText(t.Cron, 100), record.TruncateText(t.TimeZone, 100), err)
	}
	if s.Cursor = now; s.GetFireAfter(now) == 0 {
		return nil, fmt.Errorf("its Cron %q has no future fire between Start and End", t.Cron)
	}
	return s, nil
}

// WrapError adds the queue and the timer's id to err, unless that is nil.
func (s *Store) WrapError(id string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("queue %q: timer %q: %w", s.Queue, record.TruncateText(id, MaxID), err)
}

// Attempt is the value of a handler's context. Middleware does not see it in the Shard, since a payload may contain
// secrets.
type Attempt struct {
	Keys    Keys
	ID      string
	Payload jsontext.Value
}

type attemptKey struct{}

// WithAttempt returns a context for the handler of attempt.
func WithAttempt(ctx context.Context, attempt *Attempt) context.Context {
	return context.WithValue(ctx, attemptKey{}, attempt)
}

// GetAttempt returns the attempt from whose context ctx is derived, or nil.
func GetAttempt(ctx context.Context) *Attempt {
	attempt, _ := ctx.Value(attemptKey{}).(*Attempt)
	return attempt
}

// newSet validates t, and returns the mutation that stores it. caller is nil outside a handler.
func (s *Store) newSet(caller *Attempt, t Timer, mustBeNew bool) (*mutation, error) {
	if err := s.checkID(t.ID); err != nil {
		return nil, err
	}
	next, err := t.buildSnapshot(record.At(time.Now()))
	if err != nil {
		return nil, s.WrapError(t.ID, fmt.Errorf("%w: %w", ErrInvalid, err))
	}
	m := &mutation{id: t.ID, partition: FindPartition(t.ID), isSet: true, skipRead: true, size: len(s.Keys) + len(t.ID) + len(next.Payload) + keyOverhead}
	m.apply = func(timer *Snapshot) error {
		if mustBeNew && timer.Version != "" {
			return ErrExists
		}
		// A repeated Set must neither skip a due fire nor end a recurring timer's retries.
		isSameSchedule := timer.Schedule == next.Schedule
		if isSameSchedule && bytes.Equal(timer.Payload, next.Payload) && (timer.Fires != nil || timer.Cursor == 0) {
			return errUnchanged
		}
		m.isCancelled = timer.supersede(caller != nil && caller.Keys == s.Keys && caller.ID == t.ID)
		switch {
		case next.Fires == nil:
			timer.Cursor, timer.Gap, timer.Early = 0, record.Span{}, record.Span{}
		case !isSameSchedule:
			timer.Cursor, timer.Gap, timer.Early = next.Cursor, record.Span{Through: next.Cursor}, record.Span{}
		}
		timer.Version, timer.Schedule, timer.Fires, timer.Payload = next.Version, next.Schedule, next.Fires, next.Payload
		return nil
	}
	return m, nil
}

// Set creates or replaces a timer. isCancelled is what Cancel would have returned for the replaced version.
func (s *Store) Set(ctx context.Context, t Timer) (isCancelled bool, err error) {
	m, err := s.newSet(GetAttempt(ctx), t, false)
	if err != nil {
		return false, err
	}
	err = s.mutate(ctx, "set", s.describeSchedule(t), m)
	return err == nil && m.isCancelled, err
}

// Create is Set for an id that does not exist. Otherwise it returns ErrExists.
func (s *Store) Create(ctx context.Context, t Timer) error {
	m, err := s.newSet(GetAttempt(ctx), t, true)
	if err != nil {
		return err
	}
	return s.mutate(ctx, "set", s.describeSchedule(t), m)
}

// SetBatch validates all timers, and then sets them. Of several with one id, the last applies.
func (s *Store) SetBatch(ctx context.Context, timers []Timer) error {
	mutations, indexes := make([]*mutation, 0, len(timers)), make(map[string]int, len(timers))
	caller := GetAttempt(ctx)
	for i, t := range timers {
		m, err := s.newSet(caller, t, false)
		if err != nil {
			return &BatchError{Index: i, Err: err}
		}
		if index, isDuplicate := indexes[t.ID]; isDuplicate {
			mutations[index] = m
		} else {
			indexes[t.ID], mutations = len(mutations), append(mutations, m)
		}
	}
	// Adjacent keys share the path through etcd's index, and each transaction wakes fewer holders.
	slices.SortFunc(mutations, func(a, b *mutation) int {
		return cmp.Or(cmp.Compare(a.partition, b.partition), cmp.Compare(a.id, b.id))
	})
	return s.mutate(ctx, "import", "", mutations...)
}

// Cancel deletes a timer, and reports whether it had a fire pending and no run open.
func (s *Store) Cancel(ctx context.Context, id string) (isCancelled bool, err error) {
	if err := s.checkID(id); err != nil {
		return false, err
	}
	m := &mutation{id: id, deletesUnreadable: true}
	m.apply = func(timer *Snapshot) error {
		if m.isCancelled = false; timer.Version == "" {
			return errUnchanged
		}
		m.isCancelled, timer.Paused = timer.supersede(false), false
		return nil
	}
	err = s.mutate(ctx, "cancel", "", m)
	return err == nil && m.isCancelled, err
}

// update applies change to a timer that must exist.
func (s *Store) update(ctx context.Context, verb, id string, change func(*Snapshot, *mutation) error) error {
	if err := s.checkID(id); err != nil {
		return err
	}
	m := &mutation{id: id}
	m.apply = func(timer *Snapshot) error {
		if timer.Version == "" {
			return ErrNotFound
		}
		return change(timer, m)
	}
	return s.mutate(ctx, verb, "", m)
}

// SetPaused pauses or resumes a timer. A recurring timer resumes with its first fire after now, and the ledger gets a
// skip of the earlier ones.
func (s *Store) SetPaused(ctx context.Context, id string, isPaused bool) error {
	verb := "resume"
	if isPaused {
		verb = "pause"
	}
	return s.update(ctx, verb, id, func(timer *Snapshot, m *mutation) error {
		if timer.Paused == isPaused {
			return errUnchanged
		}
		timer.Paused, m.results = isPaused, nil
		if now, first := record.At(time.Now()), timer.GetFireAfter(timer.Cursor); !isPaused && timer.Fires != nil && first != 0 && first <= now {
			m.results = []record.Result{timer.SkipThrough(timer.GetLastFire(now), record.ReasonPaused, now)}
		}
		return nil
	})
}

// Rerun opens a new run of a timer's failed fire.
func (s *Store) Rerun(ctx context.Context, id string) error {
	return s.update(ctx, "rerun", id, func(timer *Snapshot, _ *mutation) error {
		switch {
		case timer.Failure == nil:
			return ErrNotFailed
		case timer.Run != nil:
			return ErrRunOpen
		}
		now := record.At(time.Now())
		timer.Run = &Run{Version: generateVersion(), Fire: timer.Failure.Fire, RetryAt: now, DelayedAt: now, Input: timer.Failure.Input}
		timer.Failure = nil
		return nil
	})
}

// EvictFailures deletes the Failure of each timer, by id, if it still has the given FailedAt.
func (s *Store) EvictFailures(ctx context.Context, failureTimes map[string]record.Time) error {
	var mutations []*mutation
	for id, failedAt := range failureTimes {
		mutations = append(mutations, &mutation{id: id, apply: func(timer *Snapshot) error {
			if timer.Failure == nil || timer.Failure.FailedAt != failedAt {
				return errUnchanged
			}
			timer.Failure = nil
			return nil
		}})
	}
	return s.mutate(ctx, "evict", "", mutations...)
}
