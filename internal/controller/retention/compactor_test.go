package retention_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

func (c *testCluster) getStorageStatus() etcdkv.StorageStatus {
	c.T.Helper()
	status, err := (*status.Reader)(c.Admin).Registry().KV.GetStorageStatus(c.T.Context())
	requireNoError(c.T, err)
	return status
}

// campaign makes the test the leader of a namespace that has no instance.
func campaign(t *testing.T, reg *registry.Registry) *registry.Term {
	t.Helper()
	key := reg.Prefixes.Leader + "test"
	put, err := reg.KV.Etcd.Put(t.Context(), key, "test")
	requireNoError(t, err)
	term, err := reg.NewTerm(t.Context(), key, put.Header.Revision)
	requireNoError(t, err)
	return term
}

func TestDefaultsKeepASmallEtcdFromFilling(t *testing.T) {
	t.Parallel()
	const quota = 16 << 20
	c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{QuotaBytes: quota}).NewClient(t))
	var written atomic.Int64
	c.Start(shardjob.Config{},
		shardjob.Job{Name: "quiet", Handler: cluster.Succeed},
		shardjob.Job{Name: "loud", Cron: "* * * * * *", Shards: 500, Handler: func(_ context.Context, shard *shardjob.Shard) error {
			written.Add(record.MaxMessage)
			return errors.New(shard.RunID() + strings.Repeat("x", record.MaxMessage))
		}})
	for range 5 {
		c.Trigger("quiet", admin.TriggerOptions{})
	}
	// Each run also rewrites its item's record, so etcd takes far more than this.
	for _, goal := range []int64{quota / 2, quota} {
		testbed.WaitUntil(t, "the errors to accumulate", func() bool { return written.Load() > goal || c.getStorageStatus().Full() })
	}
	if status := c.getStorageStatus(); status.Full() || status.Quota != quota || status.QuotaAssumed {
		t.Fatalf("etcd is at %+v", status)
	}
	if !c.Log.Contains("history was compacted") {
		t.Error("no compaction is in the log")
	}
	requireNoError(t, c.Admin.Pause(t.Context(), "loud")) // between two passes it may exceed the budget
	testbed.WaitUntil(t, "the ledger to fit its budget", func() bool { _, bytes := c.listKeys("execution/loud/runs/"); return bytes <= quota/8 })
	if pages, _ := c.listKeys("execution/quiet/runs/"); len(pages) != 5 {
		t.Errorf("the small job has %d of its 5 pages left", len(pages))
	}
}

func TestFiringResumesAfterEtcdWasFull(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{QuotaBytes: 16 << 20})
	c, ctx := newTestCluster(t, etcd.NewClient(t)), t.Context()
	var mu sync.Mutex
	var fires []time.Time
	ran := func() []time.Time { mu.Lock(); defer mu.Unlock(); return fires }
	in := c.Start(shardjob.Config{},
		shardjob.Job{Name: "aged", History: 1, Handler: cluster.Succeed},
		shardjob.Job{Name: "tick", Cron: "* * * * * *", Handler: func(_ context.Context, shard *shardjob.Shard) error {
			mu.Lock()
			defer mu.Unlock()
			fires = append(fires, shard.FireTime)
			return nil
		}})
	c.PutKey("execution/aged/followers/slow", record.Encode(&record.Follower{Updated: record.At(time.Now())}))
	pages, _ := c.putPages("aged", 3)
	testbed.WaitUntil(t, "a fire", func() bool { return len(ran()) > 0 })

	for i := 0; ; i++ {
		_, err := c.Etcd.Put(ctx, fmt.Sprint("/filler/", i), strings.Repeat("x", 512<<10))
		if errors.Is(err, rpctypes.ErrNoSpace) {
			break
		}
		requireNoError(t, err)
	}
	full := time.Now()
	testbed.WaitUntil(t, "health to name the full etcd", func() bool { return strings.Contains(fmt.Sprint(in.Health()), "etcd's space: etcd is full") })
	if !c.getStorageStatus().Full() || !c.Log.Contains("etcd is full") {
		t.Error("the alarm is not in the status and the log")
	}
	_, err := c.Etcd.Delete(ctx, c.Key("execution/aged/followers/slow"))
	requireNoError(t, err)
	c.waitForKeys("execution/aged/runs/", pages[2]) // trimming needs no space
	testbed.WaitUntil(t, "five fires to be missed", func() bool { return time.Since(full) > 7*time.Second })
	before := ran()
	if last := before[len(before)-1]; last.After(full.Add(2 * time.Second)) {
		t.Errorf("the fire at %v ran, though no claim could be stored after %v", last, full)
	}

	emptied, err := c.Etcd.Delete(ctx, "/filler/", clientv3.WithPrefix())
	requireNoError(t, err)
	_, err = c.Etcd.Compact(ctx, emptied.Header.Revision, clientv3.WithCompactPhysical())
	requireNoError(t, err)
	_, err = c.Etcd.Defragment(ctx, etcd.Endpoints()[0])
	requireNoError(t, err)
	_, err = c.Etcd.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	requireNoError(t, err)
	testbed.WaitUntil(t, "firing to resume", func() bool { return len(ran()) >= len(before)+4 })
	testbed.WaitUntilNoError(t, "health", in.Health)

	skips, err := c.Admin.Runs(ctx, "tick", admin.Query{States: []admin.State{admin.Skipped}})
	requireNoError(t, err)
	skipped, all := int64(0), ran()
	for _, skip := range skips {
		if !skip.FireTime.Before(all[0]) {
			skipped += max(skip.Fires, 1)
		}
	}
	if due := int64(all[len(all)-1].Sub(all[0])/time.Second) + 1; skipped < 3 || int64(len(all))+skipped != due {
		t.Errorf("of %d fires, %d ran and %d are recorded as skipped; want the gap skipped: %v", due, len(all), skipped, all)
	}
}

// churn overwrites one key until it has written the given bytes, and returns its first revision.
func churn(t *testing.T, etcd *clientv3.Client, bytes int) (first int64) {
	t.Helper()
	for i := range bytes / (64 << 10) {
		resp, err := etcd.Put(t.Context(), "/other/tenant", strings.Repeat("x", 64<<10))
		requireNoError(t, err)
		if i == 0 {
			first = resp.Header.Revision
		}
	}
	return first
}

func TestNoCompactionPreservesHistory(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{QuotaBytes: 16 << 20}).NewClient(t))
	first := churn(t, c.Etcd, 9<<20)
	testbed.WaitUntil(t, "etcd to be half full", func() bool { return c.getStorageStatus().InUse > 8<<20 })
	compacted := func() bool {
		_, err := c.Etcd.Get(t.Context(), "/other/tenant", clientv3.WithRev(first))
		return errors.Is(err, rpctypes.ErrCompacted)
	}
	job := shardjob.Job{Name: "a", History: 1, Handler: cluster.Succeed}
	in := c.Start(shardjob.Config{NoCompaction: true}, job)
	for range 3 { // the trimmer's passes prove that the leader is active
		pages, _ := c.putPages("a", 2)
		c.waitForKeys("execution/a/runs/", pages[1])
	}
	if compacted() {
		t.Fatal("the history is gone")
	}
	requireNoError(t, in.Stop())

	newest := churn(t, c.Etcd, 64<<10)
	c.Start(shardjob.Config{}, job)
	testbed.WaitUntil(t, "a compaction", compacted)
	_, err := c.Etcd.Get(t.Context(), "/other/tenant", clientv3.WithRev(newest))
	requireNoError(t, err)
}

func TestAUserWhoMayNotCompactIsWarnedEarly(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{QuotaBytes: 16 << 20, Flags: []string{"--bcrypt-cost=4"}})
	etcd.EnableAuth("secret")
	root, ctx := etcd.NewClient(t), t.Context()
	_, err := root.RoleAdd(ctx, "app")
	requireNoError(t, err)
	_, err = root.RoleGrantPermission(ctx, "app", "/shardjob/app/", "/shardjob/app0", clientv3.PermissionType(clientv3.PermReadWrite))
	requireNoError(t, err)
	_, err = root.UserAdd(ctx, "app", "password")
	requireNoError(t, err)
	_, err = root.UserGrantRole(ctx, "app", "app")
	requireNoError(t, err)
	config, log := etcd.ClientConfig(), testbed.NewLog(t)
	config.Username, config.Password = "app", "password"
	sched, err := shardjob.New(shardjob.Config{Etcd: testbed.Dial(t, config), Namespace: "app", Logger: log.Logger})
	requireNoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = sched.Run(ctx) }) // it returns nil when the test ends

	testbed.WaitUntil(t, "the warning", func() bool { return log.Contains("may not compact") })
	testbed.WaitUntilNoError(t, "health while there is room", sched.Health)
	churn(t, root, 9<<20)
	testbed.WaitUntil(t, "health to report the denial", func() bool { return errors.Is(sched.Health(), etcdkv.ErrDenied) })
}

func TestSpaceAndCompactionOnTheInstalledEtcd(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, testbed.StartCluster(t, testbed.Options{Binary: testbed.RequireSystemEtcd(t)}).NewClient(t))
	term := campaign(t, (*status.Reader)(c.Admin).Registry())
	first := churn(t, c.Etcd, 2<<20)
	testbed.WaitUntil(t, "the history to show", func() bool { return c.getStorageStatus().InUse > 2<<20 })
	requireNoError(t, term.CheckCompactPermission(t.Context()))
	_, err := c.Etcd.Get(t.Context(), "/other/tenant", clientv3.WithRev(first))
	requireNoError(t, err)
	status := c.getStorageStatus()
	if status.Quota != etcdkv.DefaultQuota || status.Size < status.InUse {
		t.Errorf("the status is %+v", status)
	}
	requireNoError(t, term.Compact(t.Context(), status.Rev))
	if err := term.Compact(t.Context(), first); !errors.Is(err, etcdkv.ErrCompacted) {
		t.Errorf("compacting again gave %v", err)
	}
	testbed.WaitUntil(t, "the space to be free", func() bool { c.PutKey("tick", ""); return c.getStorageStatus().InUse < 1<<20 })
}
