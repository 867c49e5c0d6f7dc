package chaos

import (
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

// Starting all handlers of the fire concurrently would delay each renewal by more than the lease TTL.
func TestALeaseSurvivesAWideCPUBoundJob(t *testing.T) {
	t.Parallel()
	const itemCount = 600
	c := newSingleMemberCluster(t,
		journal.Job{Name: "wide", Shards: itemCount, Behavior: journal.Computing, Work: 25 * time.Millisecond},
		journal.Job{Name: "tick", Shards: 1, Every: time.Second, Misfire: shardjob.MisfireRunAll})
	c.addWorkers(1)
	c.newOperator("wide", 1).trigger()
	c.waitForRequests("wide")
	c.RequireNoError(c.stopAndCheck(c.Workers...).Err())

	process := c.history.Processes[0]
	if slices.ContainsFunc(process.Leases, func(l *journal.Lease) bool { return l.Lost }) {
		t.Errorf("the worker lost a lease, and had %d in all", len(process.Leases))
	}
	if count := len(c.Attempts().Filter(func(a *journal.Attempt) bool { return a.Job == "wide" })); count != itemCount {
		t.Errorf("got %d starts, want %d", count, itemCount)
	}
}

// waitForRequests waits for the outcome of each request of a job, for as long as the test may run.
func (c *testCluster) waitForRequests(job string) {
	c.T.Helper()
	for _, request := range c.findJob(job).Requests {
		c.Must(c.Admin.Wait(c.T.Context(), job, request.ID))
	}
}

// overloadJob is the job that the overload fault triggers.
var overloadJob = journal.Job{Name: "overload", Shards: 250, Behavior: journal.Computing, Work: 15 * time.Millisecond}

// injectOverload triggers overloadJob in the background, since etcd may be unavailable.
func injectOverload(s *faultInjector, _ int) []func() {
	s.triggers.Go(func() {
		s.triggerMu.Lock()
		defer s.triggerMu.Unlock()
		s.newOperator(overloadJob.Name, 0).trigger()
	})
	return []func(){func() {}}
}
