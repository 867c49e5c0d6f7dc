// Package process runs a command so that none of the processes that it starts outlives it.
package process

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
)

// ErrUnsupported is the result of a command on a system where its processes cannot be terminated.
var ErrUnsupported = shardjob.NoRetry(errors.New("shell and container tasks run on Linux and macOS, not on " + runtime.GOOS))

// Limits of execve(2) on Linux, with 4 KiB pages and the default stack size.
const (
	maxArgumentBytes = 128<<10 - 1
	maxTotalBytes    = 2 << 20
)

// CheckArgument returns an error if value cannot be passed to a program. It does not quote value.
func CheckArgument(value string) error {
	switch {
	case strings.Contains(value, "\x00"):
		return errors.New("the value contains a NUL byte, which cannot be passed to a program")
	case len(value) > maxArgumentBytes:
		return fmt.Errorf("the value has %d bytes, and the limit of one program argument is %d; move it to a file", len(value), maxArgumentBytes)
	}
	return nil
}

// CheckArguments returns a [task.FieldError], named by its index, for each value that fails [CheckArgument].
func CheckArguments(values []string) error {
	var m task.Mistakes
	for i, value := range values {
		m.Add(strconv.Itoa(i), CheckArgument(value))
	}
	return m.Err()
}

// CheckCommon validates the settings that every command has. args are all its arguments.
func CheckCommon(args []string, grace time.Duration, environment task.Environment, codes task.ExitCodes) error {
	var m task.Mistakes
	if grace < 0 {
		m.Addf("grace", "the grace period %v is negative", grace)
	}
	totalBytes := 0
	for _, arg := range args {
		totalBytes += len(arg) + 1
	}
	for name, value := range environment.Env {
		totalBytes += len(name) + len(value) + 2
	}
	if totalBytes > maxTotalBytes {
		m.Addf("env", "the arguments and variables have %d bytes together, and the limit is %d", totalBytes, maxTotalBytes)
	}
	m.Add("", environment.Validate())
	m.Add("", codes.Validate())
	return m.Err()
}
