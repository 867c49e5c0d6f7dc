package httptask_test

import (
	"testing"

	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func TestURLWithPortOutOfRangeIsInvalid(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, httptask.Config{URL: "http://127.0.0.1:80800/tick"}, "url")
}
