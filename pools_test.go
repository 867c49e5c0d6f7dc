package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// runOnMemetcd runs test under a fake clock.
func runOnMemetcd(t *testing.T, test func(*cluster.Cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(cluster.NewOn(t, memetcd.NewClient(t), "test")) })
}

func newPoolConfig(id string, size int) shardjob.Config {
	return shardjob.Config{InstanceID: id, Pools: map[string]int{"warehouse": size}}
}

// concurrencyMeter counts the concurrent calls of its handlers.
type concurrencyMeter struct {
	mu            sync.Mutex
	current, peak int
}

func (m *concurrencyMeter) add(delta int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.current += delta
	m.peak = max(m.peak, m.current)
}

func (m *concurrencyMeter) wrap(handler shardjob.Handler) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		m.add(1)
		defer m.add(-1)
		return handler(ctx, s)
	}
}

// takePeak returns the peak since the last call.
func (m *concurrencyMeter) takePeak() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	peak := m.peak
	m.peak = 0
	return peak
}

func sleepOneSecond(context.Context, *shardjob.Shard) error {
	time.Sleep(time.Second)
	return nil
}

func TestAPoolLimitsJobsAcrossInstances(t *testing.T) {
	c := newTestCluster(t)
	var meter concurrencyMeter
	gate := c.NewGate()
	jobs := []shardjob.Job{
		{Name: "export", Shards: 12, Pool: "warehouse", Handler: meter.wrap(gate.Wait)},
		{Name: "report", Shards: 8, Pool: "warehouse", Handler: meter.wrap(gate.Wait)},
	}
	c.Start(newPoolConfig("a", 3), jobs...)
	c.Start(newPoolConfig("b", 5), jobs...)
	c.WaitForHolders("export", "a", "b")
	c.WaitForHolders("report", "a", "b")
	requests := []admin.Request{c.SendTrigger("export", admin.TriggerOptions{}), c.SendTrigger("report", admin.TriggerOptions{})}
	testbed.WaitUntilNoError(t, "3 runs and 17 that wait", func() error {
		pool := c.Must(c.Admin.Pools(c.Ctx))[0]
		if pool.Size != 3 || pool.InUse != 3 || pool.Waiting != 17 || !slices.Equal(pool.Jobs, []string{"export", "report"}) ||
			!maps.Equal(pool.Declared, map[string]int{"a": 3, "b": 5}) {
			return fmt.Errorf("the pool is %+v", pool)
		}
		return nil
	})
	gate.Open()
	for _, request := range requests {
		c.RequireOutcome(request, admin.Succeeded)
	}
	if peak := meter.takePeak(); peak > 3 {
		t.Errorf("%d handlers ran at once, expected at most 3", peak)
	}
	testbed.WaitUntil(t, "the permits to be released", func() bool { return c.CountKeys("permits/") == 0 })
}

func TestAPoolAndMaxConcurrentBothApplyWithOneSlot(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		var poolMeter, jobMeter concurrencyMeter
		jobs := []shardjob.Job{
			{Name: "limited", Shards: 12, Pool: "warehouse", MaxConcurrent: 1, Handler: poolMeter.wrap(jobMeter.wrap(sleepOneSecond))},
			{Name: "other", Shards: 12, Pool: "warehouse", Handler: poolMeter.wrap(sleepOneSecond)},
		}
		for _, id := range []string{"a", "b", "c"} {
			config := newPoolConfig(id, 2)
			config.MaxConcurrent = 1
			c.Start(config, jobs...)
		}
		synctest.Sleep(10 * time.Second)
		for _, request := range []admin.Request{c.SendTrigger("limited", admin.TriggerOptions{}), c.SendTrigger("other", admin.TriggerOptions{})} {
			c.RequireOutcome(request, admin.Succeeded)
		}
		if poolPeak, jobPeak := poolMeter.takePeak(), jobMeter.takePeak(); poolPeak != 2 || jobPeak != 1 {
			c.T.Errorf("the peaks are %d in the pool and %d in the job, expected 2 and 1", poolPeak, jobPeak)
		}
	})
}

func TestAPoolServesHigherPrioritiesBeforeABacklog(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		starts := make(chan string, 100)
		newJob := func(name string, shards int, priority shardjob.Priority) shardjob.Job {
			return shardjob.Job{Name: name, Shards: shards, Pool: "warehouse", Priority: priority, Handler: func(context.Context, *shardjob.Shard) error {
				starts <- name
				time.Sleep(10 * time.Second)
				return nil
			}}
		}
		c.Start(newPoolConfig("a", 1), newJob("backlog", 10, shardjob.PriorityLow))
		c.Start(newPoolConfig("b", 1), newJob("high", 1, shardjob.PriorityHigh), newJob("urgent", 1, shardjob.PriorityLowest))
		backlog := c.SendTrigger("backlog", admin.TriggerOptions{})
		synctest.Sleep(23 * time.Second)
		c.SendTrigger("high", admin.TriggerOptions{})
		synctest.Sleep(2 * time.Second)
		c.SendTrigger("urgent", admin.TriggerOptions{Priority: 2})
		c.RequireOutcome(backlog, admin.Succeeded)
		var order []string
		for range 6 {
			order = append(order, <-starts)
		}
		if expected := []string{"backlog", "backlog", "backlog", "urgent", "high", "backlog"}; !slices.Equal(order, expected) {
			c.T.Errorf("the runs started in the order %v, expected %v", order, expected)
		}
	})
}

func TestAnOperatorsPoolSizeOutlivesRestartsAndInvalidEdits(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		var meter concurrencyMeter
		job := shardjob.Job{Name: "export", Shards: 12, Pool: "warehouse", Handler: meter.wrap(sleepOneSecond)}
		instance := c.Start(newPoolConfig("a", 2), job)
		requireSize := func(event string, expected int) admin.Pool {
			c.T.Helper()
			synctest.Sleep(time.Second)
			c.RequireOutcome(c.SendTrigger("export", admin.TriggerOptions{}), admin.Succeeded)
			pool := c.Must(c.Admin.Pools(c.Ctx))[0]
			if peak := meter.takePeak(); peak != expected || pool.Size != expected {
				c.T.Fatalf("after %s the peak is %d and the pool is %+v, expected size %d", event, peak, pool, expected)
			}
			return pool
		}
		put := func(key, value string) { c.Must(c.Etcd.Put(c.Ctx, c.Key("pools/warehouse/"+key), value)) }
		requireSize("the start", 2)
		put("size", " '4'\n")
		requireSize("a put", 4)

		put("size", "many")
		put("sise", "9")
		c.RequireNoError(instance.Stop())
		c.Start(newPoolConfig("a", 3), job)
		if pool := requireSize("invalid edits and a deploy", 4); len(pool.Refused) != 2 || !pool.Overridden || !c.Log.Contains("refusing an edit of a pool") {
			c.T.Errorf("the pool is %+v, expected two refusals that are logged", pool)
		}
		c.Must(c.Etcd.Delete(c.Ctx, c.Key("pools/warehouse/size")))
		requireSize("a delete", 3)
		c.RequireNoError(c.Admin.SetPoolSize(c.Ctx, "warehouse", 6))
		requireSize("SetPoolSize", 6)
		c.RequireNoError(c.Admin.ResetPoolSize(c.Ctx, "warehouse"))
		if requireSize("ResetPoolSize", 3); c.CountKeys("pools/") != 0 {
			c.T.Error("ResetPoolSize has left a key")
		}

		if err := c.Admin.SetPoolSize(c.Ctx, "wearhouse", 1); !errors.Is(err, admin.ErrNoPool) || !strings.Contains(err.Error(), "warehouse") {
			c.T.Errorf("an unknown pool returns %v, expected ErrNoPool and the known name", err)
		}
		if err := c.Admin.SetPoolSize(c.Ctx, "warehouse", 0); err == nil {
			c.T.Error("SetPoolSize has accepted the size 0")
		}
	})
}

func TestACrashAndAStopReturnAPoolsPermit(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		var waiterRuns atomic.Int64
		blocker := shardjob.Job{Name: "blocker", Pool: "warehouse", Handler: c.NewGate().Wait}
		waiter := shardjob.Job{Name: "waiter", Pool: "warehouse", Handler: func(context.Context, *shardjob.Shard) error {
			waiterRuns.Add(1)
			return nil
		}}
		instance := c.Start(newPoolConfig("a", 1), blocker)
		c.Start(newPoolConfig("b", 1), waiter)
		stop := func() { c.Must(c.Admin.Stop(c.Ctx, "blocker", admin.StopOptions{})) }
		for i, releasePermit := range []func(){stop, instance.Crash} {
			c.SendTrigger("blocker", admin.TriggerOptions{})
			synctest.Sleep(5 * time.Second)
			request := c.SendTrigger("waiter", admin.TriggerOptions{})
			if synctest.Sleep(5 * time.Second); waiterRuns.Load() != int64(i) {
				c.T.Fatal("a handler ran while another had the only permit")
			}
			releasePermit()
			c.RequireOutcome(request, admin.Succeeded)
		}
	})
}

// The fake clock advances only while all goroutines wait, so a gap is a timer on the path of a permit.
func TestAPermitPassesWithoutWaitingForABatch(t *testing.T) {
	runOnMemetcd(t, func(c *cluster.Cluster) {
		const shards, duration = 100, 20 * time.Millisecond
		starts := make(chan time.Time, shards)
		job := shardjob.Job{Name: "job", Shards: shards, Pool: "warehouse", Handler: func(context.Context, *shardjob.Shard) error {
			starts <- time.Now()
			time.Sleep(duration)
			return nil
		}}
		c.Start(newPoolConfig("a", 1), job)
		c.Start(newPoolConfig("b", 1), job)
		c.WaitForHolders("job", "a", "b")
		c.RequireOutcome(c.SendTrigger("job", admin.TriggerOptions{}), admin.Succeeded)
		var gaps []time.Duration
		for previous := <-starts; len(starts) > 0; {
			start := <-starts
			gaps, previous = append(gaps, start.Sub(previous)-duration), start
		}
		if slices.Sort(gaps); gaps[0] < 0 || gaps[len(gaps)/2] > time.Millisecond {
			c.T.Errorf("the gaps between handlers are %v, expected a median of at most 1ms", gaps)
		}
	})
}

// BenchmarkPoolHandover measures the time from a handler's return to the start of the next one, for a pool of size 1
// with 10,000 runs waiting on 4 instances.
func BenchmarkPoolHandover(b *testing.B) {
	const waiterCount, handoverCount = 10_000, 500
	c, gate := newBenchCluster(b), make(chan struct{})
	gaps := make(chan time.Duration, waiterCount+handoverCount)
	var lastReturn atomic.Pointer[time.Time]
	job := shardjob.Job{Name: "job", Shards: waiterCount + handoverCount + 1, Pool: "warehouse", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
		if last := lastReturn.Load(); last != nil {
			gaps <- time.Since(*last)
		}
		select {
		case <-gate:
		case <-ctx.Done():
		}
		time.Sleep(10 * time.Millisecond)
		lastReturn.Store(new(time.Now()))
		return nil
	}}
	ids := []string{"a", "b", "c", "d"}
	for _, id := range ids {
		c.Start(newPoolConfig(id, 1), job)
	}
	c.WaitForHolders("job", ids...)
	c.SendTrigger("job", admin.TriggerOptions{})
	testbed.WaitUntil(b, "all runs to wait", func() bool { return c.Must(c.Admin.Pools(c.Ctx))[0].Waiting == job.Shards-1 })
	close(gate)
	measured := make([]time.Duration, handoverCount)
	for i := range measured {
		measured[i] = <-gaps
	}
	slices.Sort(measured)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(measured[handoverCount/2].Seconds()*1000, "p50-ms")
	b.ReportMetric(measured[handoverCount*99/100].Seconds()*1000, "p99-ms")
}
