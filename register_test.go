package shardjob_test

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/sharding"
)

func TestAnInvalidJobIsRefusedByFieldAndStoresNothing(t *testing.T) {
	c := newTestCluster(t)
	in := c.StartInstance("a", c.NewJob("good", 1, nil))
	for want, change := range map[string]func(*shardjob.Job){
		"Name: the name is empty":                 func(j *shardjob.Job) { j.Name = "" },
		"Name: the name contains '/'":             func(j *shardjob.Job) { j.Name = "a/b" },
		"Name: it is registered already":          func(j *shardjob.Job) { j.Name = "good" },
		"Handler: the handler is missing":         func(j *shardjob.Job) { j.Handler = nil },
		"Cron: ":                                  func(j *shardjob.Job) { j.Cron = "0 0 31 2 *" },
		`TimeZone: time zone "Berlin" is unknown`: func(j *shardjob.Job) { j.TimeZone = "Berlin" },
		"Shards: -1 is not from 1":                func(j *shardjob.Job) { j.Shards = -1 },
		"Shards: 2000000000 is not from 1":        func(j *shardjob.Job) { j.Shards = 2_000_000_000 },
		`Misfire: "later" is unknown`:             func(j *shardjob.Job) { j.Misfire = "later" },
		"Timeout: -1s is negative":                func(j *shardjob.Job) { j.Timeout = -time.Second },
		"Retry.Jitter: 2 is not a fraction":       func(j *shardjob.Job) { j.Retry.Jitter = 2 },
		"Priority: 7":                             func(j *shardjob.Job) { j.Priority = 7 },
		"Exclude: ":                               func(j *shardjob.Job) { j.Exclude = []string{"Christmas"} },
		"End: ":                                   func(j *shardjob.Job) { j.Start, j.End = time.Now(), time.Now().Add(-time.Hour) },
		"End: the year 20000":                     func(j *shardjob.Job) { j.End = time.Date(20000, 1, 1, 0, 0, 0, 0, time.UTC) },
		"Parameter: it has 300000 bytes":          func(j *shardjob.Job) { j.Parameter = strings.Repeat("x", 300_000) },
		"Parameter: it is not UTF-8":              func(j *shardjob.Job) { j.Parameter = "\xff" },
		`Placement: strategy "mine" is not`:       func(j *shardjob.Job) { j.Placement = sharding.Placement{Strategy: "mine"} },
		"its settings have":                       func(j *shardjob.Job) { j.Description = strings.Repeat("x", 1<<20) },
	} {
		job := shardjob.Job{Name: "bad", Cron: cluster.EverySecond, Handler: cluster.Succeed}
		change(&job)
		if err := in.Register(job); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Register returned %v, want %q", err, want)
		}
	}
	c.WaitForFires("good", 1)
	if names := c.Must(c.Admin.JobNames(c.Ctx)); len(names) != 1 {
		t.Errorf("unexpected stored jobs: %v", names)
	}
}

func TestADuplicateRegistrationWrapsErrAlreadyRegistered(t *testing.T) {
	c := newTestCluster(t)
	job := c.NewJob("report", 1, nil)
	in := c.StartInstance("a", job)
	if err := in.Register(job); !errors.Is(err, shardjob.ErrAlreadyRegistered) {
		t.Errorf("Register of a duplicate returned %v, want ErrAlreadyRegistered", err)
	}
	if err := in.Register(shardjob.Job{Name: "invalid"}); err == nil || errors.Is(err, shardjob.ErrAlreadyRegistered) {
		t.Errorf("Register of an invalid job returned %v, want a validation error", err)
	}
	if err := errors.Join(in.Replace(job), in.Unregister(job.Name), in.Register(job)); err != nil {
		t.Errorf("Replace, Unregister and Register returned %v, want nil", err)
	}
}

func TestAnInvalidConfigIsRefusedByField(t *testing.T) {
	t.Parallel()
	client := testbed.NewClient(t)
	for want, config := range map[string]shardjob.Config{
		"the etcd client is nil":    {Namespace: "n"},
		`namespace "" is empty`:     {Etcd: client},
		`namespace "a b" contains`:  {Etcd: client, Namespace: "a b"},
		`InstanceID "a/b" contains`: {Etcd: client, Namespace: "n", InstanceID: "a/b"},
		"LeaseTTL is 10ns":          {Etcd: client, Namespace: "n", LeaseTTL: 10},
		"Weight is negative":        {Etcd: client, Namespace: "n", Weight: -1},
		"a Middleware is nil":       {Etcd: client, Namespace: "n", Middleware: []shardjob.Middleware{nil}},
	} {
		if _, err := shardjob.New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New returned %v, want %q", err, want)
		}
	}
}

func TestJobsAreRegisteredAndUnregisteredDuringRun(t *testing.T) {
	c := newTestCluster(t)
	a, instanceC := c.StartInstance("a"), c.StartInstance("c")
	c.RequireNoError(a.Register(c.NewJob("late", 4, nil)))
	c.RequireNoError(instanceC.Register(c.NewJob("late", 4, nil)))
	c.WaitForItemCounts("late", map[string]int{"a": 2, "c": 2})
	c.RequireNoError(a.Unregister("late"))
	c.WaitForItemCounts("late", map[string]int{"c": 4})
	testbed.WaitUntilNoError(t, "the moved items to catch up", func() error { return c.Attempts().CheckExactlyOnce(time.Second) })
	if a.Unregister("late") == nil {
		t.Error("a job was unregistered twice")
	}

	c.RequireNoError(instanceC.Unregister("late"))
	job := c.WaitForJob("late", func(j admin.Job) bool { return j.Instances == 0 })
	if job.State != admin.JobOrphaned || !strings.Contains(job.Why, "no live instance") {
		t.Errorf("a job that no instance registers is %q: %s", job.State, job.Why)
	}
}

func TestAnImpossibleDateIsRefusedAndALeapDayBlocksNoOtherJob(t *testing.T) {
	c := newTestCluster(t)
	leap := shardjob.Job{Name: "leap", Cron: "0 0 29 2 *", Handler: cluster.Succeed}
	in := c.StartInstance("a", leap, c.NewJob("quick", 1, nil))
	if in.Register(shardjob.Job{Name: "never", Cron: "0 0 31 2 *", Handler: cluster.Succeed}) == nil {
		t.Error("31 February was accepted")
	}
	c.WaitForFires("quick", 1)
	c.RequireNoError(in.Stop())
	c.StartInstance("a", leap, c.NewJob("quick", 1, nil))
	c.WaitForFires("quick", 2)
	c.RequireNoError(c.Attempts().CheckExactlyOnce(time.Second))
	if next := c.Must(c.Admin.Job(c.Ctx, "leap")).Next; next.Month() != time.February || next.Day() != 29 {
		t.Errorf("the leap job fires next at %v", next)
	}
}

func TestATriggerForAFutureFireTimeIsNoLastSuccess(t *testing.T) {
	c := newTestCluster(t)
	seen := make(chan time.Time, 3)
	c.StartInstance("a", c.NewManualJob("j", 1, func(_ context.Context, s *shardjob.Shard) error {
		seen <- s.LastSuccess
		return nil
	}))
	past := time.Now().Add(-time.Hour).Truncate(time.Second)
	for _, fire := range []time.Time{past, time.Now().Add(time.Hour), {}} {
		c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{FireTime: fire}), admin.Succeeded)
	}
	if _, _, last := <-seen, <-seen, <-seen; !last.Equal(past) {
		t.Errorf("the third run's LastSuccess is %v, want %v", last, past)
	}
}

func TestAHandlerReceivesItsShard(t *testing.T) {
	c := newTestCluster(t)
	type key struct{}
	shards := make(chan *shardjob.Shard, 100)
	in := c.Prepare(shardjob.Config{InstanceID: "a"}, shardjob.Job{
		Name: "j", Cron: cluster.EverySecond, Shards: 2, Misfire: shardjob.MisfireRunAll, Parameter: "all", ItemParameters: map[int]string{1: "Berlin"},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if s.Item == 1 && ctx.Value(key{}) == "value" {
				s.Logger().Info("hello")
				shards <- s
			}
			return nil
		},
	})
	in.Start(context.WithValue(context.Background(), key{}, "value"))
	first, second := <-shards, <-shards
	if first.Job != "j" || first.Count != 2 || first.Attempt != 1 || first.Recovered || first.Token <= 0 || first.Instance != "a" ||
		first.Parameter != "all" || first.ItemParameter != "Berlin" || !first.LastSuccess.IsZero() || first.FireTime.Nanosecond() != 0 {
		t.Errorf("unexpected first shard: %+v", first)
	}
	if !second.LastSuccess.Equal(first.FireTime) || second.RunID() == first.RunID() || second.Token != first.Token {
		t.Errorf("unexpected second shard: %+v", second)
	}
	if !c.Log.Contains("hello", "job=j", "item=1", "instance=a") {
		t.Errorf("the log is %s", c.Log)
	}
}

func TestOwnsIsCRC32ModuloCount(t *testing.T) {
	t.Parallel()
	// The published check value of CRC-32 for "123456789" is 0xCBF43926.
	for _, count := range []int{1, 7, 12, 1000} {
		for item := range count {
			if owns := (&shardjob.Shard{Item: item, Count: count}).Owns("123456789"); owns != (item == 0xCBF43926%count) {
				t.Errorf("item %d of %d: Owns is %v", item, count, owns)
			}
		}
	}
}

func TestAPanicIsAFailedRunAndTheNextFireRuns(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewJob("j", 1, func(context.Context, *shardjob.Shard) error { panic("boom") }))
	runs := c.WaitForRuns("j", newStateQuery(admin.Failed), 2)
	if !strings.Contains(runs[0].Message, "panic: boom") || !c.Log.Contains("an attempt failed", "boom") {
		t.Errorf("unexpected run: %+v", runs[0])
	}
}

func TestANilPointerAsAnErrorIsAFailedRun(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 1, func(context.Context, *shardjob.Shard) error { return (*fs.PathError)(nil) }))
	c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Failed)
}

func TestReadyWaitsUntilAReplacedJobIsActive(t *testing.T) {
	c := newTestCluster(t)
	in := c.StartInstance("a", c.NewManualJob("j", 1, nil))
	for count := 2; count < 8; count++ {
		c.RequireNoError(in.Replace(c.NewManualJob("j", count, nil)))
		for in.Ready() != nil && c.Ctx.Err() == nil {
			runtime.Gosched()
		}
		if request := c.SendTrigger("j", admin.TriggerOptions{}); request.Count != count {
			t.Fatalf("a trigger has %d items, want %d", request.Count, count)
		}
	}
}

func TestACorruptJobIsReportedAndRepairedWhileOthersFire(t *testing.T) {
	for _, key := range []string{"spec", "active"} {
		t.Run(key, func(t *testing.T) {
			c := newTestCluster(t)
			jobs := []shardjob.Job{c.NewJob("one", 1, nil), c.NewJob("two", 1, nil), c.NewJob("corrupt", 2, nil)}
			c.RequireNoError(c.StartInstance("a", jobs...).Stop())
			c.PutConfig("corrupt", key, "{not json")

			in := c.Prepare(shardjob.Config{}, jobs...)
			ctx, cancel := context.WithCancel(c.Ctx)
			done := make(chan error)
			go func() { done <- in.Run(ctx) }()
			defer func() { cancel(); c.RequireNoError(<-done) }()
			c.WaitForFires("one", 2)
			c.WaitForFires("two", 1)
			c.WaitForJob("corrupt", func(j admin.Job) bool { return len(j.Unreadable)+len(j.Refused) == 1 })
			if stored := c.Must(c.Etcd.Get(c.Ctx, c.ConfigKey("corrupt", key))); string(stored.Kvs[0].Value) != "{not json" || !c.Log.Contains(c.ConfigKey("corrupt", key)) {
				t.Errorf("the corrupt record is now %q, and the log is %s", stored.Kvs[0].Value, c.Log)
			}

			c.RequireNoError(c.Admin.Unset(c.Ctx, "corrupt", key))
			c.WaitForJob("corrupt", func(j admin.Job) bool { return j.State == admin.JobScheduled && len(j.Refused) == 0 })
			c.WaitForFires("corrupt", 2)
			c.RequireNoError(c.Attempts().ForJob("corrupt").CheckExactlyOnce(0))

			c.PutConfig("corrupt", key, `{"v":99}`)
			c.RequireNoError(c.Admin.Delete(c.Ctx, "corrupt"))
			if _, err := c.Admin.Job(c.Ctx, "corrupt"); !errors.Is(err, admin.ErrNoJob) {
				t.Errorf("after Delete, Job returned %v", err)
			}
			for _, kv := range c.Must(c.Etcd.Get(c.Ctx, c.Key(""), clientv3.WithPrefix())).Kvs {
				if strings.Contains(string(kv.Key), "/corrupt") && !strings.HasPrefix(string(kv.Key), c.Key("audit/log/")) {
					t.Errorf("%s is left", kv.Key)
				}
			}
		})
	}
}
