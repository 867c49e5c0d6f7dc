package journal

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob"
)

// Recorder collects events. Its zero value keeps them in memory, and starts no goroutine. It is safe for concurrent use.
type Recorder struct {
	lastSerial atomic.Int64

	mu        sync.Mutex
	events    []Event
	file      *json.Encoder // nil in memory
	lastAlive time.Time     // zero in memory, where stalls are not detected
}

// OpenFile returns a Recorder that appends each event to path immediately, so that SIGKILL loses none. For the rest of
// the process's life it also records a Stalled event for each gap of over 100 ms between two clock readings.
func OpenFile(path string) (*Recorder, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	r := &Recorder{file: json.NewEncoder(file), lastAlive: time.Now()}
	go func() {
		for range time.Tick(20 * time.Millisecond) {
			r.mu.Lock()
			r.detectStall(time.Now())
			r.mu.Unlock()
		}
	}()
	return r, nil
}

func (r *Recorder) detectStall(now time.Time) {
	if now.Sub(r.lastAlive) > 100*time.Millisecond {
		r.writeEvent(Event{Kind: Stalled, Since: r.lastAlive, At: now})
	}
	r.lastAlive = now
}

func (r *Recorder) writeEvent(event Event) {
	if event.Cause != nil {
		event.Message = event.Cause.Error()
	}
	if err := r.file.Encode(event); err != nil {
		log.Fatal("writing the journal: ", err)
	}
}

type serialKey struct{}

// Record adds event at the current time. If ctx is that of a handler under WrapHandler, the event belongs to its attempt.
func (r *Recorder) Record(ctx context.Context, event Event) {
	event.Serial, _ = ctx.Value(serialKey{}).(int)
	r.mu.Lock()
	defer r.mu.Unlock()
	if event.At = time.Now(); r.file == nil {
		r.events = append(r.events, event)
		return
	}
	r.detectStall(event.At)
	r.writeEvent(event)
}

// WrapHandler records the start and the end of each call of next. A nil next succeeds. It is a shardjob.Middleware.
func (r *Recorder) WrapHandler(next shardjob.Handler) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		return r.RecordCall(ctx, NewCall(s), func(ctx context.Context) error {
			if next == nil {
				return nil
			}
			return next(ctx, s)
		})
	}
}

// RecordCall records the start and the end of handler, as an attempt with the arguments call.
func (r *Recorder) RecordCall(ctx context.Context, call *Call, handler func(context.Context) error) error {
	ctx = context.WithValue(ctx, serialKey{}, int(r.lastSerial.Add(1)))
	r.Record(ctx, Event{Kind: Started, Call: call})
	status := Failed // if handler panics
	defer func() { r.Record(ctx, Event{Kind: Ended, Status: status, Cause: context.Cause(ctx)}) }()
	err := handler(ctx)
	status = classifyError(err)
	return err
}

// ErrPermanent is a handler's error that must not be retried.
var ErrPermanent = shardjob.NoRetry(errors.New("injected permanent failure"))

func classifyError(err error) Status {
	switch {
	case err == nil:
		return Succeeded
	case shardjob.IsSkip(err):
		return Skipped
	case errors.Is(err, ErrPermanent):
		return FailedPermanently
	case errors.Is(err, shardjob.ErrYield):
		return Yielded
	case errors.Is(err, shardjob.ErrStopped), errors.Is(err, shardjob.ErrSuperseded), errors.Is(err, shardjob.ErrMoved),
		errors.Is(err, shardjob.ErrPaused), errors.Is(err, shardjob.ErrCountChanged), errors.Is(err, shardjob.ErrJobChanged):
		return Stopped
	case errors.Is(err, shardjob.ErrLeaseLost), errors.Is(err, shardjob.ErrDrained):
		return Interrupted
	}
	return Failed
}

// Events returns the events in memory, followed by an Alive event at the current time. To simulate a crash, take them
// at that moment and replay them into a Process whose Killed is set.
func (r *Recorder) Events() []Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Concat(r.events, []Event{{Kind: Alive, At: time.Now()}})
}

// Attempts returns the attempts in memory. Unlike Process.Replay it needs no Joined event, so several instances can
// share the Recorder.
func (r *Recorder) Attempts() Attempts {
	var p Process
	_ = p.Replay(slices.Insert(r.Events(), 0, Event{Kind: Joined})) // fails only without a Joined event
	return p.Attempts
}

// JoinedMessage is what an instance logs for each new lease.
const JoinedMessage = "joined the namespace"

// EtcdTimeoutMessage is what an instance logs if it stops without having released its items.
const EtcdTimeoutMessage = "the drain timed out waiting for etcd; runs whose results are not stored will be recovered"

var eventsByMessage = map[string]EventKind{JoinedMessage: Joined, "draining": Draining, EtcdTimeoutMessage: DrainExpired}

// NewLogHandler returns a handler for one instance's Config.Logger, which records the events of the process.
func (r *Recorder) NewLogHandler() slog.Handler {
	return slog.NewTextHandler(io.Discard, &slog.HandlerOptions{ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.MessageKey && eventsByMessage[attr.Value.String()] != "" {
			r.Record(context.Background(), Event{Kind: eventsByMessage[attr.Value.String()]})
		} else if err, ok := attr.Value.Any().(error); ok && errors.Is(err, shardjob.ErrLeaseLost) {
			r.Record(context.Background(), Event{Kind: LeaseLost, Cause: err})
		}
		return slog.Attr{}
	}})
}
