// Package task provides what the built-in handlers in its subpackages share, and what a new type of task needs: a
// run's facts, secrets, and their redaction from logs and errors.
//
// A task's errors are stored in etcd, so they contain a status and never output. Output goes to
// [github.com/shardjob/shardjob/runlog.Output].
package task

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
)

// Task is the config of one type of task.
type Task interface {
	// Validate returns all errors, joined, each as a [FieldError]. It reads no secret and looks up no program, so it
	// can run on another machine than the task.
	Validate() error
	// Handler returns the handler. If the config is invalid, every run fails with the validation errors.
	Handler() shardjob.Handler
}

// FieldError is a validation error. Its Field is the path of YAML keys and list indexes of the invalid value, such
// as "mail.to" or "transaction.0.args", and its Err is the cause.
type FieldError = jobconfig.FieldError

// Mistakes collects the errors of a Validate method. The zero value is empty.
type Mistakes struct{ errs []error }

// Addf records a formatted error for field.
func (m *Mistakes) Addf(field, format string, args ...any) {
	m.Add(field, fmt.Errorf(format, args...))
}

// Add records err, unless it is nil. The field paths of a nested config's errors are prefixed with field, unless it
// is empty.
func (m *Mistakes) Add(field string, err error) {
	switch err := err.(type) { //nolint:errorlint // only the outermost error gives the structure
	case nil:
	case interface{ Unwrap() []error }:
		for _, each := range err.Unwrap() {
			m.Add(field, each)
		}
	case *FieldError:
		if field != "" {
			field += "."
		}
		m.errs = append(m.errs, &FieldError{Field: field + err.Field, Err: err.Err})
	default:
		m.errs = append(m.errs, &FieldError{Field: field, Err: err})
	}
}

// Err returns the recorded errors, joined, or nil.
func (m *Mistakes) Err() error { return errors.Join(m.errs...) }

// Checked returns handler or, if t is invalid, one that fails with the validation errors.
func Checked(t Task, handler shardjob.Handler) shardjob.Handler {
	if err := t.Validate(); err != nil {
		return newFailingHandler(err)
	}
	return handler
}

func newFailingHandler(validationErr error) shardjob.Handler {
	return func(context.Context, *shardjob.Shard) error {
		return shardjob.NoRetry(fmt.Errorf("the task is not valid: %w", validationErr))
	}
}

// JobValidator is a [Task] that cannot run in every execution mode.
type JobValidator interface {
	// ValidateJob returns a [FieldError], named by the job's YAML key, for each setting of job that the task excludes.
	ValidateJob(job shardjob.Job) error
}

// Transport is how a task receives a run's parameters.
type Transport = jobconfig.Transport

const (
	// TransportEnvironment passes the parameter and the item parameter as environment variables.
	TransportEnvironment = jobconfig.TransportEnvironment
	// TransportHeader passes both as HTTP headers.
	TransportHeader = jobconfig.TransportHeader
	// TransportBody passes the parameter as an HTTP body, and the item parameter as a header.
	TransportBody = jobconfig.TransportBody
)

// ParameterLimiter is a [Task] that cannot receive every parameter.
type ParameterLimiter interface {
	// ParameterTransport returns the transport whose limits apply.
	ParameterTransport() Transport
}

// Attach returns job with the handler of t, and with an annotation for its [Transport]. Register,
// Trigger and Backfill then refuse a parameter that t cannot receive, instead of failing its runs.
// If t is a [JobValidator] that excludes a setting of job, every run fails with that error.
func Attach(job shardjob.Job, t Task) shardjob.Job {
	job.Handler = t.Handler()
	if validator, ok := t.(JobValidator); ok {
		if err := validator.ValidateJob(job); err != nil {
			job.Handler = newFailingHandler(err)
		}
	}
	if limited, ok := t.(ParameterLimiter); ok {
		job.Annotations = jobconfig.AddTransports(job.Annotations, limited.ParameterTransport())
	}
	return job
}

// ParameterTransport returns [TransportEnvironment], for the configs that embed an Environment.
func (Environment) ParameterTransport() Transport { return TransportEnvironment }
