package engine

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/shardjob/shardjob/internal/model/item"
)

// ErrTimeout is the cancellation cause of CallWithTimeout.
var ErrTimeout = fmt.Errorf("the attempt timed out: %w", context.DeadlineExceeded)

// TimeoutError is a handler's own error after its timeout. It also matches ErrTimeout.
type TimeoutError struct{ Err error }

func (e *TimeoutError) Error() string   { return e.Err.Error() }
func (e *TimeoutError) Unwrap() []error { return []error{e.Err, ErrTimeout} }

// ClassifiedError is a handler's error with its retry or skip instruction.
type ClassifiedError struct {
	Err        error
	Permanent  bool
	Skip       bool
	RetryAfter time.Duration
}

func (e *ClassifiedError) Error() string { return e.Err.Error() }
func (e *ClassifiedError) Unwrap() error { return e.Err }

// CallWithTimeout calls handler under timeout, unless that is zero.
func CallWithTimeout(ctx context.Context, timeout time.Duration, handler func(context.Context) error) error {
	if timeout == 0 {
		return handler(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, ErrTimeout)
	defer cancel()
	err := handler(ctx)
	if err != nil && errors.Is(context.Cause(ctx), ErrTimeout) && !errors.Is(err, ErrTimeout) {
		return &TimeoutError{fmt.Errorf("timed out after %v: %w", timeout, err)}
	}
	return err
}

// errUnknown matches no error, so errors.Is visits every wrapped error.
var errUnknown = errors.New("unknown")

// CallWithRecovery calls handler, and converts a panic to an error with its stack.
func CallWithRecovery(handler func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
	}()
	err = handler()
	_ = errors.Is(err, errUnknown) // a nil pointer inside an error panics here, where it is recovered
	return err
}

// ClassifyError returns the result of an attempt whose handler returned err.
func ClassifyError(err error) item.AttemptResult {
	if err == nil {
		return item.AttemptResult{Status: item.Done}
	}
	// Sprint survives an error whose method panics, as a nil pointer's does.
	result := item.AttemptResult{Status: item.Errored, Message: fmt.Sprint(err)}
	classified, isClassified := errors.AsType[*ClassifiedError](err)
	if isClassified {
		result.Permanent, result.RetryAfter = classified.Permanent, classified.RetryAfter
	}
	switch {
	case isClassified && classified.Skip:
		result.Status = item.Skipped
	case errors.Is(err, ErrTimeout):
		result.Status = item.TimedOut
	case errors.Is(err, ErrYield):
		result.Status = item.Yielded
	}
	return result
}
