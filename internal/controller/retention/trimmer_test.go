package retention_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/controller/retention"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// testCluster adds helpers for ledger pages and raw keys.
type testCluster struct{ *cluster.Cluster }

func newTestCluster(t testing.TB, etcd *clientv3.Client) *testCluster {
	c := &testCluster{cluster.NewOn(t, etcd, testbed.NewNamespace(t))}
	c.Defaults.LeaseTTL, c.Defaults.Logger = 30*time.Second, slog.New(withoutAttempts{c.Log.Handler()})
	return c
}

// withoutAttempts drops the line for each failed attempt, of which these tests make megabytes.
type withoutAttempts struct{ slog.Handler }

func (h withoutAttempts) Handle(ctx context.Context, r slog.Record) error {
	if r.Message == "an attempt failed" {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

func (h withoutAttempts) WithAttrs(attrs []slog.Attr) slog.Handler {
	return withoutAttempts{h.Handler.WithAttrs(attrs)}
}

// listKeys returns the suffix of each key under prefix, and the total size of their values.
func (c *testCluster) listKeys(prefix string) (names []string, bytes int) {
	c.T.Helper()
	resp, err := c.Etcd.Get(c.T.Context(), c.Key(prefix), clientv3.WithPrefix())
	if err != nil {
		c.T.Fatal(err)
	}
	for _, kv := range resp.Kvs {
		names, bytes = append(names, strings.TrimPrefix(string(kv.Key), c.Key(prefix))), bytes+len(kv.Value)
	}
	return names, bytes
}

// waitForKeys waits until the keys under prefix are exactly want.
func (c *testCluster) waitForKeys(prefix string, want ...string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the keys under "+prefix, func() error {
		if got, _ := c.listKeys(prefix); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("they are %v, want %v", got, want)
		}
		return nil
	})
}

// putPage stores a page on which items have succeeded, and returns its name and revision.
func (c *testCluster) putPage(job string, written time.Time, items ...int) (name string, rev int64) {
	c.T.Helper()
	var page record.Page
	for _, item := range items {
		page.Add(record.Result{Fire: record.At(written), State: record.Succeeded, Item: item})
	}
	value := record.Encode(&page)
	name = fmt.Sprintf("%013d-1-%09d-%d-%d", written.UnixMilli(), pageNumber.Add(1), len(items), len(value))
	return name, c.PutKey("execution/"+job+"/runs/"+name, value)
}

var pageNumber atomic.Int64

// putPages stores pageCount pages of item 0, a second apart and up to now.
func (c *testCluster) putPages(job string, pageCount int) (names []string, revs []int64) {
	c.T.Helper()
	for i := range pageCount {
		name, rev := c.putPage(job, time.Now().Add(time.Duration(i-pageCount)*time.Second), 0)
		names, revs = append(names, name), append(revs, rev)
	}
	return names, revs
}

func TestHistoryLevelsOffAndNoOldFireRunsAgain(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	var mu sync.Mutex
	runs := map[string]int{}
	mixed := shardjob.Job{Name: "mixed", Cron: "* * * * * *", Shards: 2, History: 20, Handler: func(_ context.Context, shard *shardjob.Shard) error {
		mu.Lock()
		defer mu.Unlock()
		if runs[shard.RunID()]++; runs[shard.RunID()] > 1 {
			t.Errorf("%s ran again; recovered: %v", shard.RunID(), shard.Recovered)
		}
		return []error{nil, shardjob.Skip("nothing to do"), errors.New(strings.Repeat("x", 1<<20))}[len(runs)%3]
	}}
	release := make(chan struct{})
	open := shardjob.Job{Name: "open", Handler: func(context.Context, *shardjob.Shard) error { <-release; return nil }}
	first := c.Start(shardjob.Config{}, mixed, open)
	held, err := c.Admin.Trigger(t.Context(), "open", admin.TriggerOptions{})
	if err != nil {
		t.Fatal(err)
	}
	for fire := 1; fire <= 300; fire++ {
		c.Trigger("mixed", admin.TriggerOptions{})
		if fire%100 != 0 {
			continue
		}
		testbed.WaitUntilNoError(t, "the ledger to level off", func() error {
			if pages, bytes := c.listKeys("execution/mixed/runs/"); len(pages) > 42 || bytes > 42*(record.MaxMessage+500) {
				return fmt.Errorf("it has %d pages and %d bytes", len(pages), bytes)
			}
			return nil
		})
		if key, err := c.Admin.Runs(t.Context(), "mixed", admin.Query{Limit: 1000}); err != nil || len(key) < 40 {
			t.Fatalf("%d runs are left of 20 fires of 2 items; error %v", len(key), err)
		}
	}
	close(release)
	if outcome, err := c.Admin.Wait(t.Context(), "open", held.ID); err != nil || outcome.State != admin.Succeeded {
		t.Fatalf("the open run ended as %+v, %v", outcome, err)
	}

	if err := first.Stop(); err != nil {
		t.Fatal(err)
	}
	count := func() int { mu.Lock(); defer mu.Unlock(); return len(runs) }
	before := count()
	c.Start(shardjob.Config{}, mixed)
	testbed.WaitUntil(t, "more fires", func() bool { return count() >= before+4 })
}

func TestTrimmingKeepsEachItemsLastResult(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	c.Start(shardjob.Config{History: 2}, shardjob.Job{Name: "a", Shards: 3, Handler: cluster.Succeed})
	longAgo := time.Now().AddDate(-1, 0, 0)
	c.putPage("a", longAgo, 0, 1, 2)
	slow, _ := c.putPage("a", longAgo.Add(time.Hour), 2)
	var rest []string
	for range 10 {
		name, _ := c.putPage("a", time.Now(), 0, 1)
		rest = append(rest, name)
	}
	c.waitForKeys("execution/a/runs/", slow, rest[7], rest[8], rest[9])

	newest, _ := c.putPage("a", time.Now(), 2, 2)
	c.waitForKeys("execution/a/runs/", rest[8], rest[9], newest)
}

func TestPagesAreTrimmedInRevisionOrderRegardlessOfClocks(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	c.Start(shardjob.Config{History: 2}, shardjob.Job{Name: "a", Handler: cluster.Succeed})
	for range 3 {
		c.putPage("a", time.Now().Add(2*time.Hour), 0)
	}
	names, _ := c.putPages("a", 2)
	c.waitForKeys("execution/a/runs/", names...)
}

func TestAgeTrimsPagesAndOutcomesButNothingUnreadable(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	old := time.Now().AddDate(0, 0, -36)
	c.putPage("a", old, 0)
	young, _ := c.putPage("a", old.AddDate(0, 0, 2), 0)
	newest, _ := c.putPage("a", time.Now(), 0)
	c.PutKey("execution/a/runs/0-note", "not a page")
	c.PutKey("execution/a/outcomes/future", `{"v":99}`)
	c.PutKey("execution/a/outcomes/old", record.Encode(&record.Outcome{Ended: record.At(old)}))
	c.PutKey("execution/a/outcomes/young", record.Encode(&record.Outcome{Ended: record.At(old.AddDate(0, 0, 2))}))
	c.Start(shardjob.Config{}, shardjob.Job{Name: "a", Handler: cluster.Succeed})
	c.waitForKeys("execution/a/runs/", "0-note", young, newest)
	c.waitForKeys("execution/a/outcomes/", "future", "young")
}

func TestFollowersRetainPagesUntilTheyExpire(t *testing.T) {
	t.Parallel()
	for _, key := range []string{"followers/mail", "execution/a/followers/mail"} {
		t.Run(key, func(t *testing.T) {
			t.Parallel()
			c := newTestCluster(t, testbed.NewClient(t))
			names, revs := c.putPages("a", 10)
			follow := func(page, daysAgo int) {
				c.PutKey(key, record.Encode(&record.Follower{Rev: revs[page], Updated: record.At(time.Now().AddDate(0, 0, -daysAgo))}))
			}
			follow(2, 6)
			c.Start(shardjob.Config{History: 2}, shardjob.Job{Name: "a", Handler: cluster.Succeed})
			c.waitForKeys("execution/a/runs/", names[3:]...)
			c.waitForKeys("execution/a/trimmed")

			follow(2, 8)
			c.waitForKeys("execution/a/runs/", names[8:]...)
			c.waitForKeys("execution/a/trimmed", "")
			if !c.Log.Contains("a follower has not read", "follower=mail", "7 days") {
				t.Error("the loss is not in the log")
			}
		})
	}
}

func TestAnOpenRequestRetainsItsPages(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	release := make(chan struct{})
	c.Start(shardjob.Config{History: 1}, shardjob.Job{Name: "a", Handler: func(context.Context, *shardjob.Shard) error { <-release; return nil }})
	c.putPages("a", 3)
	if _, err := c.Admin.Trigger(t.Context(), "a", admin.TriggerOptions{}); err != nil {
		t.Fatal(err)
	}
	names, _ := c.putPages("a", 5)
	c.waitForKeys("execution/a/runs/", names...)
	close(release)
	testbed.WaitUntil(t, "one page to be left", func() bool { left, _ := c.listKeys("execution/a/runs/"); return len(left) == 1 })
}

func TestGarbageIsSwept(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	c.PutKey("config/broken/active", "not a record")
	c.PutKey("execution/broken/items/1/0", "kept")
	c.PutKey("execution/gone/items/1/0", "{}")
	c.PutKey("execution/gone/checkpoints/1/0", "{}")
	c.PutKey("execution/gone/followers/early", record.Encode(&record.Follower{Updated: record.At(time.Now())}))
	c.PutKey("servers/shutdown/nobody", "true")
	active := record.Active{Shards: 2, Counts: []record.ShardEpoch{{Epoch: 30, Shards: 2}}, Previous: record.ShardEpoch{Epoch: 20, Shards: 1}}
	c.PutKey("config/idle/active", record.Encode(&active))
	c.PutKey("execution/idle/items/30/0", record.Encode(&record.Item{Holder: "dead", Lease: 0xa}))
	for _, key := range []string{"items/30/progress/a-0", "items/30/progress/b-0", "items/3/0", "items/20/0", "checkpoints/3/0", "checkpoints/20/0", "checkpoints/30/0"} {
		c.PutKey("execution/idle/"+key, record.Encode(&record.Progress{}))
	}

	c.Start(shardjob.Config{})
	c.waitForKeys("execution/gone/", "followers/early")
	c.waitForKeys("execution/idle/", "items/30/0", "items/30/progress/a-0", "checkpoints/20/0", "checkpoints/30/0")
	c.waitForKeys("servers/shutdown/")
	c.PutKey("execution/idle/items/30/0", record.Encode(&record.Item{}))
	c.waitForKeys("execution/idle/items/", "30/0")
	c.waitForKeys("execution/broken/", "items/1/0")
}

func TestSweepAndTrimIgnoreStaleState(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.NewClient(t))
	counted := func(epoch int64) string {
		return record.Encode(&record.Active{Counts: []record.ShardEpoch{{Epoch: epoch, Shards: 1}}})
	}
	c.PutKey("config/resized/active", counted(1))
	reg := (*status.Reader)(c.Admin).Registry()
	cache := reg.NewCache()
	loading, freeze := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { cache.Run(loading, nil) })
	requireNoError(t, cache.Wait(loading, func() bool { return true }))
	freeze()
	running.Wait()

	c.PutKey("config/resized/active", counted(2))
	c.PutKey("execution/resized/items/2/0", "{}")
	c.PutKey("config/new/spec", "{}")
	c.PutKey("execution/new/items/1/0", "{}")
	c.PutKey("execution/gone/items/1/0", "{}")
	c.PutKey("execution/gone/following/after-fire/line/1", "a follower that was elected before its job was published")
	c.PutKey("execution/gone/gates/0/1", "{}")
	names, _ := c.putPages("new", 3)
	term, scanner := campaign(t, reg), retention.NewInventoryScanner(reg)
	inventory, err := scanner.ScanKeys(t.Context())
	requireNoError(t, err)
	requireNoError(t, scanner.Sweep(t.Context(), term, inventory, cache))
	c.waitForKeys("execution/gone/", "following/after-fire/line/1")
	c.waitForKeys("execution/resized/", "items/2/0")
	c.waitForKeys("execution/new/items/", "1/0")

	for i := range inventory.Jobs[1].Ledger.Keys {
		inventory.Jobs[1].Ledger.Keys[i].Delete = true
	}
	c.PutKey("execution/new/runs/"+names[0]+"0", "a page that was slow to commit")
	requireNoError(t, retention.DeleteEvicted(t.Context(), term, inventory))
	c.waitForKeys("execution/new/runs/", append(names, names[0]+"0")...)
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
