package workflow_test

import (
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestADriverKeepsTheLongestHistoryOfAnyInstance(t *testing.T) {
	c := newTestCluster(t)
	c.startInstance(shardjob.Config{History: 3})
	testbed.WaitUntil(t, "the stored retention", func() bool { return len(c.listKeys("history-retention")) == 1 })
	c.startInstance(shardjob.Config{History: 1}, newWorkflow("w", c.newStep("a", nil)))
	for range 6 {
		c.Trigger("w", admin.TriggerOptions{})
	}
	if got := len(c.listKeys("flows/heads/")); got != 4 {
		t.Errorf("got %d stored runs, want 3 and the newest", got)
	}
}
