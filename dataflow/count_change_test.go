package dataflow_test

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// waitForRefusal waits until the job reports a refused count and continues with shards items.
func (c *testCluster) waitForRefusal(shards int) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the count change to be refused", func() bool {
		job, err := c.Admin.Job(c.T.Context(), jobName)
		return err == nil && len(job.Refused) == 1 && strings.Contains(job.Refused[0].Reason, "dataflow.StartOver") &&
			job.Count == shards && job.Settings.Shards == shards && job.State != admin.JobChanging
	})
}

func TestACountChangeIsRefusedByDefault(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, intFlow{})
	c.startInstance("a", 2)
	request := c.triggerJob()
	c.waitForProgress("a")
	if err := c.Admin.SetShards(t.Context(), jobName, 3); err == nil || !strings.Contains(err.Error(), "dataflow.StartOver") {
		t.Fatalf("SetShards returned %v, want an error that names dataflow.StartOver", err)
	}
	_, err := c.Etcd.Put(t.Context(), "/shardjob/"+c.Namespace+"/config/"+jobName+"/shards", "3")
	c.RequireNoError(err)
	c.waitForRefusal(2)
	c.waitForProgress("a")
	c.finishStream(request)
	c.finishStream(c.triggerJob())
	if repeats := c.countRepeats(); repeats != 0 {
		t.Errorf("%d records were repeated", repeats)
	}
}

// enableExact configures the flow for an exact carry-over.
func (c *testCluster) enableExact() {
	c.flow.Exact = &dataflow.Exact[int, int]{Key: c.flow.Key, Position: func(record int) int { return record + 1 }, Compare: cmp.Compare[int]}
}

func TestAnEndlessStreamContinuesExactlyOverSeveralCountChanges(t *testing.T) {
	runInBothModes(t, func(t *testing.T, c *testCluster) {
		c.enableExact()
		c.startInstance("a", 8) // there are 7 keys, so an item owns none
		request := c.triggerJob()
		c.waitForProgress("a")
		c.RequireNoError(c.Admin.DisableItems(t.Context(), jobName, 1)) // it yields as paused, and then has no position under count 12
		for _, count := range []int{12, 3} {
			c.changeCount(count, func() {})
			c.waitForProgress("a")
		}
		c.RequireNoError(c.Admin.EnableItems(t.Context(), jobName, 1))
		c.RequireNoError(c.Admin.SetShards(t.Context(), jobName, 5))
		c.changeCount(4, func() {})
		c.waitForProgress("a")
		c.finishAfterYield(request)
	})
}

func TestAScheduledStreamContinuesExactlyAcrossACrash(t *testing.T) {
	t.Parallel()
	runWithFakeClock(t, intFlow{InFlight: 1}, func(t *testing.T, c *testCluster) {
		c.enableExact()
		c.cron = "@every 1s"
		a := c.startInstance("a", 1)
		c.waitForProgress("a")
		c.changeCount(3, func() {
			a.Crash()
			c.startInstance("b", 1)
		})
		c.waitForProgress("b")
		c.finishStream(c.triggerJob())
		if repeats := c.countRepeats(); repeats > 3*pageSize {
			t.Errorf("%d records were repeated, and only %d can be in flight", repeats, 3*pageSize)
		}
	})
}

func TestADeployThatAddsACarryOverAllowsTheCountChange(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, intFlow{})
	c.end = 100
	newJob := func(shards int) shardjob.Job {
		handler := mustHandler(t, c.flow) // not wrapped, so its policy is declared at registration
		return shardjob.Job{Name: jobName, Shards: shards, Handler: handler}
	}
	c.flow.Fetch = func(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
		return c.fetch(context.WithValue(ctx, firstFetch{}, new(sync.Once)), s, after)
	}
	instance := c.Start(shardjob.Config{}, newJob(2))
	c.finishStream(c.triggerJob())
	c.RequireNoError(instance.Replace(newJob(3)))
	c.waitForRefusal(2)

	c.enableExact()
	c.RequireNoError(instance.Replace(newJob(3)))
	testbed.WaitUntil(t, "the new count", func() bool {
		job, err := c.Admin.Job(t.Context(), jobName)
		return err == nil && job.Count == 3 && len(job.Refused) == 0
	})
	c.finishStream(c.triggerJob())
	if repeats := c.countRepeats(); repeats != 0 {
		t.Errorf("%d records were repeated", repeats)
	}
}

func TestCombineFillsInAnItemThatNeverRan(t *testing.T) {
	t.Parallel()
	history := [][][]byte{{[]byte("70"), nil}, {[]byte("40"), []byte("50"), []byte("60")}}
	flow := intFlow{Combine: dataflow.Lowest[int], Process: func(context.Context, *shardjob.Shard, []int) error { return nil }}
	flow.Fetch = func(context.Context, *shardjob.Shard, int) (batch dataflow.Batch[int, int], err error) {
		return batch, nil
	}
	dataflow.SetHistory(&flow, &history)
	shard := &shardjob.Shard{Count: 1}
	if err := mustHandler(t, flow)(t.Context(), shard); err != nil || parsePosition(shard) != 40 {
		t.Errorf("the position is %d, want 40; error: %v", parsePosition(shard), err)
	}
}

func TestExactRejectsFunctionsThatContradictFetch(t *testing.T) {
	t.Parallel()
	ownsAll := func(int, int) int { return 0 }
	for want, exact := range map[string]*dataflow.Exact[int, int]{
		"exactly one of Key and Item":    {Position: func(r int) int { return r + 1 }, Compare: cmp.Compare[int]},
		"needs Position and Compare":     {Item: ownsAll},
		"which Exact assigns to item 1":  {Item: func(r, count int) int { return r % count }, Position: func(r int) int { return r + 1 }, Compare: cmp.Compare[int]},
		"Exact.Position is 10 for a rec": {Item: ownsAll, Position: func(r int) int { return r }, Compare: cmp.Compare[int]},
	} {
		handler, err := intFlow{Stream: true, Exact: exact, Fetch: newSliceFetch(makeRecords(30), 10), Process: func(context.Context, *shardjob.Shard, []int) error { return nil }}.Handler()
		if err == nil {
			err = handler(t.Context(), &shardjob.Shard{Count: 2})
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
