// Package tasktest runs a task in a test, with a fake Shard and a real log.
package tasktest

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
)

// NewShard returns item 2 of 4 of the job "report".
func NewShard() *shardjob.Shard {
	s := &shardjob.Shard{Job: "report", Item: 2, Count: 4, Attempt: 1, Token: 77, FireTime: time.Date(2027, 3, 4, 5, 6, 7, 0, time.UTC)}
	s.SetLogger(slog.New(slog.DiscardHandler))
	return s
}

// Attempt is a task that has been started.
type Attempt struct {
	// Cancel cancels the attempt's context.
	Cancel context.CancelCauseFunc

	t    *testing.T
	dir  string
	done chan struct{}
	err  error
}

// Start starts an attempt, which is stopped when the test ends.
func Start(t *testing.T, config task.Task, s *shardjob.Shard) *Attempt {
	t.Helper()
	a := &Attempt{t: t, dir: t.TempDir(), done: make(chan struct{})}
	store, err := runlog.Open(runlog.Config{Dir: a.dir})
	if err = errors.Join(err, config.Validate()); err != nil {
		t.Fatal(err)
	}
	var ctx context.Context
	ctx, a.Cancel = context.WithCancelCause(context.Background())
	go func() {
		defer close(a.done)
		a.err = store.Middleware(config.Handler())(ctx, s)
	}()
	t.Cleanup(func() {
		a.Cancel(shardjob.ErrLeaseLost)
		<-a.done
		store.Close()
	})
	return a
}

// Log returns the attempt's log so far.
func (a *Attempt) Log() string {
	files, _ := filepath.Glob(filepath.Join(a.dir, "*.log"))
	if len(files) == 0 {
		return ""
	}
	return ReadFile(files[0])
}

// WaitForLog waits until the log contains text.
func (a *Attempt) WaitForLog(text string) {
	a.t.Helper()
	testbed.WaitUntil(a.t, text+" in the log", func() bool {
		select {
		case <-a.done:
			if !strings.Contains(a.Log(), text) {
				a.t.Fatalf("the attempt ended with %v, and its log lacks %q:\n%s", a.err, text, a.Log())
			}
		default:
		}
		return strings.Contains(a.Log(), text)
	})
}

// Wait returns the attempt's log and result.
func (a *Attempt) Wait() (string, error) {
	a.t.Helper()
	select {
	case <-a.done:
	case <-time.After(testbed.WaitTimeout):
		a.t.Fatalf("the attempt still runs; its log:\n%s", a.Log())
	}
	return a.Log(), a.err
}

// Run is Start and Wait.
func Run(t *testing.T, config task.Task, s *shardjob.Shard) (string, error) {
	t.Helper()
	return Start(t, config, s).Wait()
}

// Measure times attempts of a task, each with its log file.
func Measure(b *testing.B, config task.Task) {
	store, err := runlog.Open(runlog.Config{Dir: b.TempDir(), MaxTotal: 100 << 20})
	if err != nil {
		b.Fatal(err)
	}
	defer store.Close()
	handler := store.Middleware(config.Handler())
	b.ReportAllocs()
	for b.Loop() {
		if err := handler(b.Context(), NewShard()); err != nil {
			b.Fatal(err)
		}
	}
}

// NewSecret writes value to a file, and returns its Secret.
func NewSecret(t testing.TB, value string) task.Secret {
	t.Helper()
	path := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(path, []byte(value+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	return task.Secret{File: path}
}

// ReadFile returns a file's text, or "" if it does not exist yet.
func ReadFile(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

// AssertError fails the test unless err contains text.
func AssertError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, and want one with %q", err, text)
	}
}

// AssertInvalidFields fails the test unless exactly these fields of config are invalid.
func AssertInvalidFields(t *testing.T, config task.Task, fields ...string) {
	t.Helper()
	var got []string
	err := config.Validate()
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, each := range joined.Unwrap() {
			fieldErr, _ := errors.AsType[*task.FieldError](each)
			got = append(got, fieldErr.Field)
		}
	}
	if !slices.Equal(got, fields) {
		t.Errorf("got errors in the fields %q, want %q:\n%v", got, fields, err)
	}
	AssertError(t, config.Handler()(t.Context(), NewShard()), "the task is not valid")
}
