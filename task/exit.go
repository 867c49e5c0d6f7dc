package task

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"

	"github.com/shardjob/shardjob"
)

// ExitCodes classifies a command's exit codes. By default 0 is a success, and any other code a failure that the
// job's policy may retry.
type ExitCodes struct {
	// Skip lists the codes that end the run as skipped.
	Skip []int `yaml:"skip_codes,omitempty"`
	// NoRetry lists the codes that fail the run without a retry.
	NoRetry []int `yaml:"no_retry_codes,omitempty"`
}

// Validate returns all errors, each as a [FieldError].
func (c ExitCodes) Validate() error {
	var m Mistakes
	check := func(field string, codes []int) {
		for _, code := range codes {
			if code < 1 || code > 255 {
				m.Addf(field, "the exit code %d is not from 1 to 255", code)
			}
		}
	}
	check("skip_codes", c.Skip)
	check("no_retry_codes", c.NoRetry)
	for _, code := range c.NoRetry {
		if slices.Contains(c.Skip, code) {
			m.Addf("no_retry_codes", "the exit code %d is in skip_codes too", code)
		}
	}
	return m.Err()
}

// ValidateJob implements [JobValidator], for the configs that embed ExitCodes.
func (c ExitCodes) ValidateJob(job shardjob.Job) error {
	var m Mistakes
	if job.Continuous && len(c.Skip)+len(c.NoRetry) > 0 {
		m.Addf("continuous", "it cannot be combined with skip_codes or no_retry_codes: a continuous command restarts after any exit")
	}
	return m.Err()
}

// ClassifyError converts a command's error to a handler's: an [exec.ExitError] with a listed code becomes a skip or
// a failure with no retry. Any other err is returned unchanged.
func (c ExitCodes) ClassifyError(err error) error {
	exit, exited := errors.AsType[*exec.ExitError](err)
	switch {
	case exited && slices.Contains(c.Skip, exit.ExitCode()):
		return shardjob.Skip(fmt.Sprintf("the command skipped the run with exit status %d", exit.ExitCode()))
	case exited && slices.Contains(c.NoRetry, exit.ExitCode()):
		return shardjob.NoRetry(err)
	}
	return err
}
