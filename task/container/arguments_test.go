//go:build linux

package container_test

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func TestArgumentsThatExecRejectsAreInvalid(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, container.Config{
		Image: "busybox", Command: []string{"sh", "-c", strings.Repeat("x", 140_000)}, Volumes: []string{"\x00"}, Dir: "\x00",
	}, "command.2", "volumes.0", "dir")
}
