package compat_test

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// This build adds both annotations to the spec of an unchanged shell task.
func TestAnUpgradeThatAddsACountPolicyAndATaskDigestConverges(t *testing.T) {
	c := newMixedCluster(t)
	annotations := formatAnnotationsFlag(t, map[string]string{record.AnnotationCountPolicy: string(record.CountRefuse), record.AnnotationTask: "aaaa"})
	c.startWorker(c.released, "old")
	c.waitForFireOn("old")
	c.startWorker(c.current, "new-1", annotations)
	c.waitForFireOn("new-1", "old")
	c.startWorker(c.current, "new-2", annotations)
	testbed.WaitUntil(t, "the new spec to be in force", func() bool {
		return c.Must(c.Admin.Job(c.Ctx, "counter")).Settings.Annotations[record.AnnotationTask] == "aaaa"
	})
	c.waitForFireOn("new-1", "new-2", "old")
	c.StopWorkers("old")
	testbed.WaitUntil(t, "no conflict", func() bool { return c.Must(c.Admin.Job(c.Ctx, "counter")).Conflict == "" })
	for _, id := range []string{"new-1", "new-2"} {
		if c.StopWorkers(id); strings.Contains(c.FindWorker(id).Output(), "different task") {
			t.Errorf("%s reported a task conflict: %s", id, c.FindWorker(id).Output())
		}
	}
	c.checkExactlyOnce()
}
