//go:build linux

package container_test

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func TestContainerGetsFireDateInTheJobsTimeZone(t *testing.T) {
	t.Parallel()
	shard := tasktest.NewShard() // fires at 05:06 UTC on 2027-03-04
	shard.TimeZone = "America/Los_Angeles"
	log, err := tasktest.Run(t, newScriptConfig(newEngine(t), `echo "$SHARDJOB_FIRE_DATE $SHARDJOB_TIME_ZONE"`), shard)
	if expected := "2027-03-03 America/Los_Angeles\n"; err != nil || !strings.Contains(log, expected) {
		t.Errorf("got log %q and error %v, expected %q", log, err, expected)
	}
}

func TestEngineInheritsNoProtectedVariable(t *testing.T) {
	t.Setenv("ENGINE_TEST_PROTECTED", "protected-value")
	t.Setenv("ENGINE_TEST_PLAIN", "plain-value")
	task.Protect(task.Secret{Env: "ENGINE_TEST_PROTECTED"})
	config := newScriptConfig(newEngine(t), `echo "protected=${ENGINE_TEST_PROTECTED:+set} plain=$ENGINE_TEST_PLAIN"`)
	// With a name alone, --env copies the variable from the engine's environment.
	config.Options = append(config.Options, "--env=ENGINE_TEST_PROTECTED", "--env=ENGINE_TEST_PLAIN")
	log, err := tasktest.Run(t, config, tasktest.NewShard())
	if expected := "protected= plain=plain-value\n"; err != nil || !strings.Contains(log, expected) {
		t.Errorf("got log %q and error %v, expected %q", log, err, expected)
	}
}
