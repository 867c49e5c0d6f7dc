package shardjob_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

// waitForHealthError waits until the error of Health contains all substrings, while Ready returns nil.
func waitForHealthError(t *testing.T, in *shardjobtest.Instance, substrings ...string) {
	t.Helper()
	testbed.WaitUntilNoError(t, fmt.Sprintf("Health of %s to contain %q", in.ID, substrings), func() error {
		if health := fmt.Sprint(in.Health()); slices.ContainsFunc(substrings, func(part string) bool { return !strings.Contains(health, part) }) {
			return fmt.Errorf("Health() = %s", health)
		}
		return in.Ready()
	})
}

func TestOutvotedSettingsAreReported(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewManualJob("j", 1, nil)
	first, second := c.StartInstance("a", job), c.StartInstance("b", job)
	job.Parameter, job.CrashLimit = "new", 5
	c.RequireNoError(second.Replace(job))

	waitForHealthError(t, second, "job j", "outvoted", "crash_limit, parameter", "instance a")
	testbed.WaitUntil(t, "the warning", func() bool { return c.Log.Contains("WARN", "instance=b", "outvoted") })
	if stored := c.Must(c.Admin.Job(c.Ctx, "j")); !slices.Equal(stored.Outvoted, []string{"b"}) || !strings.Contains(stored.Conflict, "instance b") {
		t.Errorf("Outvoted = %v and Conflict = %q, want instance b in both", stored.Outvoted, stored.Conflict)
	}
	c.RequireNoError(first.Health())

	c.RequireNoError(first.Replace(job))
	c.WaitForJob("j", func(j admin.Job) bool { return j.Settings.Parameter == "new" && j.Conflict == "" })
	testbed.WaitUntilNoError(t, "Health to be nil", second.Health)

	job.Parameter = "newer"
	c.RequireNoError(second.Replace(job))
	waitForHealthError(t, second, "outvoted")
	c.RequireNoError(second.Unregister("j"))
	testbed.WaitUntilNoError(t, "Health to be nil after Unregister", second.Health)
}

func newTaskJob(c *testCluster, taskDigest string) shardjob.Job {
	job := c.NewJob("j", 4, nil)
	job.Annotations = map[string]string{record.AnnotationTask: taskDigest}
	return job
}

func TestTheIncumbentTaskKeepsAJobAgainstAMajority(t *testing.T) {
	c := newTestCluster(t)
	incumbent := c.StartInstance("a", newTaskJob(c, "old"))
	second, third := c.StartInstance("b", newTaskJob(c, "new")), c.StartInstance("c", newTaskJob(c, "new"))
	waitForHealthError(t, incumbent, "different task", "instances b, c")
	waitForHealthError(t, second, "does not run the job", "instance a")
	c.WaitForFires("j", 2)
	c.WaitForItemCounts("j", map[string]int{"a": 4})
	for _, run := range c.Attempts() {
		if run.Instance != "a" {
			t.Fatalf("instance %s ran the incumbent's job", run.Instance)
		}
	}

	c.RequireNoError(incumbent.Stop())
	c.WaitForItemCounts("j", map[string]int{"b": 2, "c": 2})
	testbed.WaitUntilNoError(t, "Health to be nil", third.Health)
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
}

func TestReplacingATaskOnOneInstanceAfterAnotherConverges(t *testing.T) {
	c := newTestCluster(t)
	first, second := c.StartInstance("a", newTaskJob(c, "old")), c.StartInstance("b", newTaskJob(c, "old"))
	c.WaitForItemCounts("j", map[string]int{"a": 2, "b": 2})
	c.RequireNoError(first.Replace(newTaskJob(c, "new")))
	c.WaitForItemCounts("j", map[string]int{"b": 4})
	c.RequireNoError(second.Replace(newTaskJob(c, "new")))
	c.WaitForItemCounts("j", map[string]int{"a": 2, "b": 2})
	c.WaitForJob("j", func(j admin.Job) bool {
		return j.Conflict == "" && j.Settings.Annotations[record.AnnotationTask] == "new"
	})
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
}

func TestAJobWithConflictingTasksCanBeDeleted(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", newTaskJob(c, "old"))
	excluded := c.StartInstance("b", newTaskJob(c, "new"))
	waitForHealthError(t, excluded, "does not run the job")
	c.RequireNoError(c.Admin.Delete(c.Ctx, "j"))
	testbed.WaitUntilNoError(t, "Health to be nil", excluded.Health)
	if names := c.Must(c.Admin.JobNames(c.Ctx)); len(names) > 0 {
		t.Errorf("jobs after Delete = %v, want none", names)
	}
}
