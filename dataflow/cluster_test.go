package dataflow_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

const (
	jobName  = "flow"
	pageSize = 10
	keyCount = 7
)

// testCluster runs a stream on real etcd. Its source is unbounded until the test sets end, so every action of the
// test happens mid-stream.
type testCluster struct {
	*cluster.Cluster
	flow intFlow
	cron string

	streaming atomic.Int64 // running handlers
	yields    atomic.Int64

	mu            sync.Mutex
	end           int            // zero: unbounded
	fetched       int            // the highest position
	processCounts map[int]int    // by record
	recordCounts  map[string]int // records processed, by instance
	starts        []attemptStart
}

// attemptStart describes an attempt's first fetch.
type attemptStart struct{ count, item, after int }

func newTestCluster(t *testing.T, flow intFlow) *testCluster {
	return newTestClusterOn(cluster.New(t), flow)
}

func newTestClusterOn(base *cluster.Cluster, flow intFlow) *testCluster {
	c := &testCluster{Cluster: base, processCounts: map[int]int{}, recordCounts: map[string]int{}, flow: flow}
	c.flow.Stream, c.flow.Fetch, c.flow.Process = true, c.fetch, c.process
	c.flow.Key = func(record int) string { return strconv.Itoa(record % keyCount) }
	return c
}

// runWithFakeClock is for a test with a crash. It needs a short lease, which on a real clock a stall could end too.
func runWithFakeClock(t *testing.T, flow intFlow, test func(*testing.T, *testCluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestClusterOn(cluster.NewOn(t, memetcd.NewClient(t), "test"), flow)
		c.Defaults.LeaseTTL = cluster.ShortTTL
		test(t, c)
	})
}

var flowsByMode = map[string]intFlow{"ordered": {InFlight: 1}, "high throughput": {Mode: dataflow.HighThroughput, InFlight: 3}}

func runInBothModes(t *testing.T, test func(*testing.T, *testCluster)) {
	t.Parallel()
	for name, flow := range flowsByMode {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newTestCluster(t, flow))
		})
	}
}

type firstFetch struct{}

// startInstance sets a DrainTimeout above the test's timeout, so that only a yield ends a drain.
func (c *testCluster) startInstance(id string, shards int) *shardjobtest.Instance {
	handler := mustHandler(c.T, c.flow)
	config := shardjob.Config{InstanceID: id, DrainTimeout: 2 * testbed.WaitTimeout}
	return c.Start(config, shardjob.Job{Name: jobName, Cron: c.cron, Shards: shards, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		c.streaming.Add(1)
		defer c.streaming.Add(-1)
		err := handler(context.WithValue(ctx, firstFetch{}, new(sync.Once)), s)
		if errors.Is(err, shardjob.ErrYield) {
			c.yields.Add(1)
		}
		return err
	}})
}

func (c *testCluster) fetch(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
	time.Sleep(time.Millisecond) // an item that owns no key would otherwise stop a fake clock
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx.Value(firstFetch{}).(*sync.Once).Do(func() { c.starts = append(c.starts, attemptStart{s.Count, s.Item, after}) })
	batch := dataflow.Batch[int, int]{Next: after + pageSize}
	if c.end > 0 {
		batch.Next = min(batch.Next, c.end)
	}
	for record := after; record < batch.Next; record++ {
		if s.Owns(c.flow.Key(record)) {
			batch.Records = append(batch.Records, record)
		}
	}
	batch.More, c.fetched = batch.Next > after, max(c.fetched, batch.Next)
	return batch, nil
}

func (c *testCluster) process(_ context.Context, s *shardjob.Shard, records []int) error {
	time.Sleep(5 * time.Millisecond) // simulated work
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, record := range records {
		if record >= keyCount && c.processCounts[record-keyCount] == 0 {
			c.T.Errorf("record %d was processed before record %d", record, record-keyCount)
		}
		c.processCounts[record]++
		c.recordCounts[s.Instance]++
	}
	return nil
}

func (c *testCluster) triggerJob(items ...int) admin.Request {
	c.T.Helper()
	return c.SendTrigger(jobName, admin.TriggerOptions{Items: items})
}

func (c *testCluster) countProcessedBy(id string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.recordCounts[id]
}

// waitForProgress waits until instance id has processed more records than can be in flight.
func (c *testCluster) waitForProgress(id string) {
	c.T.Helper()
	want := c.countProcessedBy(id) + 10*pageSize
	testbed.WaitUntil(c.T, id+" to process records", func() bool { return c.countProcessedBy(id) >= want })
}

// finishStream bounds the source if it is unbounded, and waits for request to succeed.
func (c *testCluster) finishStream(request admin.Request) {
	c.T.Helper()
	c.mu.Lock()
	c.end = cmp.Or(c.end, c.fetched+pageSize)
	c.mu.Unlock()
	c.RequireOutcome(request, admin.Succeeded)
}

// countRepeats fails the test if a record was skipped, and returns the number of reprocessings.
func (c *testCluster) countRepeats() (repeats int) {
	c.T.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	for record := range c.end {
		if c.processCounts[record] == 0 {
			c.T.Fatalf("record %d of %d was skipped", record, c.end)
		}
		repeats += c.processCounts[record] - 1
	}
	return repeats
}

func (c *testCluster) finishAfterYield(request admin.Request) {
	c.T.Helper()
	c.finishStream(request)
	if repeats := c.countRepeats(); repeats != 0 || c.yields.Load() == 0 {
		c.T.Errorf("%d records were repeated over %d yields; want none, and a yield", repeats, c.yields.Load())
	}
}

// changeCount returns once the new count runs.
func (c *testCluster) changeCount(shards int, duringChange func()) {
	c.T.Helper()
	c.RequireNoError(c.Admin.SetShards(c.T.Context(), jobName, shards))
	duringChange()
	testbed.WaitUntil(c.T, "the new count", func() bool {
		job, err := c.Admin.Job(c.T.Context(), jobName)
		return err == nil && job.Count == shards
	})
}

// assertStartPositions checks that each item of count began its first run at the position after.
func (c *testCluster) assertStartPositions(count, after int) {
	c.T.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	for item := range count {
		i := slices.IndexFunc(c.starts, func(s attemptStart) bool { return s.count == count && s.item == item })
		if i < 0 || c.starts[i].after != after {
			c.T.Errorf("item %d of %d did not start after %d: %+v", item, count, after, c.starts)
		}
	}
}

func TestADrainMovesTheStream(t *testing.T) {
	runInBothModes(t, func(_ *testing.T, c *testCluster) {
		a := c.startInstance("a", 1)
		request := c.triggerJob()
		c.waitForProgress("a")
		c.startInstance("b", 1)
		c.RequireNoError(a.Stop())
		c.waitForProgress("b")
		c.finishAfterYield(request)
	})
}

func TestAReassignmentMovesTheStream(t *testing.T) {
	runInBothModes(t, func(_ *testing.T, c *testCluster) {
		c.startInstance("a", 2)
		request := c.triggerJob()
		c.waitForProgress("a")
		c.startInstance("b", 2)
		c.waitForProgress("b")
		c.waitForProgress("a")
		c.finishAfterYield(request)
	})
}

// pauseJob returns the id of the paused run.
func (c *testCluster) pauseJob() (run string) {
	c.T.Helper()
	c.RequireNoError(c.Admin.Pause(c.T.Context(), jobName))
	testbed.WaitUntil(c.T, "the run to be paused", func() bool {
		items, err := c.Admin.Items(c.T.Context(), jobName)
		if err != nil || len(items[0].Open) != 1 || items[0].Open[0].State != admin.Pending {
			return false
		}
		run = items[0].Open[0].ID
		return true
	})
	if n := c.streaming.Load(); n != 0 {
		c.T.Errorf("%d handlers run while the job is paused", n)
	}
	return run
}

func TestAPauseSuspendsTheStream(t *testing.T) {
	runInBothModes(t, func(t *testing.T, c *testCluster) {
		c.startInstance("a", 1)
		request := c.triggerJob()
		c.waitForProgress("a")
		c.pauseJob()
		c.RequireNoError(c.Admin.Resume(t.Context(), jobName))
		c.waitForProgress("a")
		c.finishAfterYield(request)
	})
}

func TestAScheduledStreamStaysOneRunThroughAPauseAndADrain(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, intFlow{Mode: dataflow.HighThroughput})
	c.cron = "@every 1s"
	a := c.startInstance("a", 1)
	c.waitForProgress("a")
	first := c.pauseJob()
	c.RequireNoError(c.Admin.Resume(t.Context(), jobName))
	c.waitForProgress("a")
	c.startInstance("b", 1)
	c.RequireNoError(a.Stop())
	c.waitForProgress("b")
	if last := c.pauseJob(); last != first {
		t.Errorf("run %s became run %s", first, last)
	}
	c.mu.Lock()
	c.end = c.fetched
	c.mu.Unlock()
	if repeats := c.countRepeats(); repeats != 0 {
		t.Errorf("%d records were repeated", repeats)
	}
}

func TestACrashRepeatsAtMostTheBatchesInFlight(t *testing.T) {
	t.Parallel()
	for name, flow := range flowsByMode {
		runWithFakeClock(t, flow, func(t *testing.T, c *testCluster) {
			a := c.startInstance("a", 1)
			request := c.triggerJob()
			c.waitForProgress("a")
			c.startInstance("b", 1)
			a.Crash()
			c.waitForProgress("b")
			c.finishStream(request)
			if repeats, upperBound := c.countRepeats(), c.flow.InFlight*pageSize; repeats > upperBound {
				t.Errorf("%s: %d records were repeated, and only %d can be in flight", name, repeats, upperBound)
			}
		})
	}
}

func TestStartOverReadsTheSourceFromTheStart(t *testing.T) {
	runInBothModes(t, func(_ *testing.T, c *testCluster) {
		c.flow.Combine = dataflow.StartOver[int]
		c.startInstance("a", 2)
		request := c.triggerJob()
		c.waitForProgress("a")
		c.changeCount(3, func() {
			c.waitForProgress("a")
			c.finishStream(request)
		})
		c.finishStream(c.triggerJob())
		c.assertStartPositions(3, 0)
		c.countRepeats()
	})
}

func TestACountChangeResumesFromTheCombinedPosition(t *testing.T) {
	runInBothModes(t, func(_ *testing.T, c *testCluster) {
		c.flow.Combine = dataflow.Lowest[int]
		c.startInstance("a", 2)
		request := c.triggerJob()
		c.waitForProgress("a")
		c.finishStream(request)
		lowestPosition := c.end

		// Only item 0 reads further, and the count changes while it does.
		c.mu.Lock()
		c.end = 0
		c.mu.Unlock()
		request = c.triggerJob(0)
		c.waitForProgress("a")
		c.changeCount(3, func() { c.finishStream(request) })
		c.finishStream(c.triggerJob())
		c.assertStartPositions(3, lowestPosition)
		c.countRepeats()

		// A count that finds no records still passes the position on.
		end := c.end
		for _, count := range []int{4, 5} {
			c.changeCount(count, func() {})
			c.finishStream(c.triggerJob())
			c.assertStartPositions(count, end)
		}
	})
}

func TestAnItemWithoutACheckpointMakesTheNextCountStartOver(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, intFlow{Combine: dataflow.Lowest[int]})
	c.startInstance("a", 2)
	request := c.triggerJob(0)
	c.waitForProgress("a")
	c.changeCount(3, func() { c.finishStream(request) })
	c.finishStream(c.triggerJob())
	c.assertStartPositions(3, 0)
	c.countRepeats()
}

func TestARetryResumesFromTheCheckpointUnlessNoRetry(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	var mu sync.Mutex
	var firsts []int
	c.Start(shardjob.Config{}, shardjob.Job{
		Name: jobName, Retry: shardjob.Retry{Max: 5, Delay: time.Millisecond},
		Handler: mustHandler(t, intFlow{Stream: true, Fetch: newSliceFetch(makeRecords(50), 10), Process: func(_ context.Context, s *shardjob.Shard, records []int) error {
			mu.Lock()
			defer mu.Unlock()
			switch firsts = append(firsts, records[0]); {
			case records[0] == 10 && s.Attempt == 1:
				panic("boom")
			case records[0] == 30:
				return shardjob.NoRetry(errInjected)
			}
			return nil
		}}),
	})
	outcome := c.Trigger(jobName, admin.TriggerOptions{})
	mu.Lock()
	defer mu.Unlock()
	if want := []int{0, 10, 10, 20, 30}; outcome.State != admin.Failed || !slices.Equal(firsts, want) {
		t.Errorf("the run ended as %s after the batches %v, want failed after %v", outcome.State, firsts, want)
	}
}
