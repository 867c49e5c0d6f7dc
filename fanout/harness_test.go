package fanout_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

const jobName = "export"

type (
	testConfig  = fanout.Config[int, int]
	processFunc = func(ctx context.Context, s *shardjob.Shard, task int) (int, error)
)

// call is one call of Process.
type call struct {
	*shardjob.Shard
	task int
}

// testFanOut is a cluster, and the calls of its fan-out's functions on all instances.
type testFanOut struct {
	*cluster.Cluster

	mu        sync.Mutex
	calls     []call
	planCount int
	reduced   [][]int
}

// runOnFakeClock runs test on memetcd. The clock starts at midnight UTC on 1 January 2000.
func runOnFakeClock(t *testing.T, test func(t *testing.T, f *testFanOut)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &testFanOut{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test")}
		var cancel context.CancelFunc
		f.Ctx, cancel = context.WithTimeout(t.Context(), 24*time.Hour)
		t.Cleanup(cancel)
		test(t, f)
	})
}

// newConfig returns a fan-out whose tasks are 0 to taskCount-1, and whose calls are recorded. A nil process returns its
// task.
func (f *testFanOut) newConfig(taskCount int, process processFunc) testConfig {
	return testConfig{
		Plan: func(context.Context, *shardjob.Shard) ([]int, error) {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.planCount++
			return newSequence(taskCount), nil
		},
		Process: func(ctx context.Context, s *shardjob.Shard, task int) (int, error) {
			f.mu.Lock()
			f.calls = append(f.calls, call{s, task})
			f.mu.Unlock()
			if process == nil {
				return task, nil
			}
			return process(ctx, s, task)
		},
		Reduce: func(_ context.Context, _ *shardjob.Shard, results []int) error {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.reduced = append(f.reduced, results)
			return nil
		},
	}
}

func newSequence(count int) []int {
	sequence := make([]int, count)
	for i := range sequence {
		sequence[i] = i
	}
	return sequence
}

func (f *testFanOut) newJob[T, R any](shards int, config fanout.Config[T, R]) shardjob.Job {
	f.T.Helper()
	return shardjob.Job{Name: jobName, Shards: shards, Handler: f.Must(config.Handler())}
}

// startInstances starts an instance for each id, and waits until all hold items.
func (f *testFanOut) startInstances(job shardjob.Job, ids ...string) (instances []*shardjobtest.Instance) {
	f.T.Helper()
	for _, id := range ids {
		instances = append(instances, f.StartInstance(id, job))
	}
	f.WaitForHolders(job.Name, ids...)
	return instances
}

// startInterceptedInstance runs an instance on memetcd whose unary calls pass through interceptor. Both returned
// functions block until Run has returned.
func (f *testFanOut) startInterceptedInstance(config shardjob.Config, job shardjob.Job, interceptor grpc.UnaryClientInterceptor) (drain, crash func()) {
	server, _ := memetcd.LookupServer(f.Etcd)
	client := server.NewClient(grpc.WithChainUnaryInterceptor(interceptor))
	config.Etcd, config.Namespace, config.Logger = client, f.Namespace, slog.New(slog.DiscardHandler)
	scheduler := f.Must(shardjob.New(config))
	f.RequireNoError(scheduler.Register(job))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := scheduler.Run(ctx); err != nil {
			f.T.Errorf("Run returned %v", err)
		}
	})
	drain = func() {
		cancel()
		running.Wait()
	}
	f.T.Cleanup(drain)
	f.WaitForJob(job.Name, func(admin.Job) bool { return true })
	return drain, func() {
		_ = client.Close() // its error is the cancellation of the client's context
		drain()
	}
}

// startWithQuota runs an instance to which etcd reports a quota of quotaBytes.
func (f *testFanOut) startWithQuota(quotaBytes int64, job shardjob.Job) {
	f.startInterceptedInstance(shardjob.Config{}, job,
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if status, isStatus := reply.(*etcdserverpb.StatusResponse); isStatus {
				status.DbSizeQuota = quotaBytes
			}
			return err
		})
}

func (f *testFanOut) trigger() admin.Request { return f.SendTrigger(jobName, admin.TriggerOptions{}) }

func (f *testFanOut) rerun(options admin.RerunOptions) admin.Request {
	f.T.Helper()
	return f.Must(f.Admin.Rerun(f.Ctx, jobName, options))
}

// requireFailure requires that request fails with a message that contains all substrings.
func (f *testFanOut) requireFailure(request admin.Request, substrings ...string) {
	f.T.Helper()
	message := f.RequireOutcome(request, admin.Failed).Message
	for _, substring := range substrings {
		if !strings.Contains(message, substring) {
			f.T.Fatalf("the message is %q, want one with %q", message, substring)
		}
	}
}

// takeCalls returns the calls of Process since the last takeCalls or takeTasks.
func (f *testFanOut) takeCalls() (calls []call) {
	f.mu.Lock()
	defer f.mu.Unlock()
	calls, f.calls = f.calls, nil
	return calls
}

// requireTasks requires that the tasks of takeCalls are want, in any order.
func (f *testFanOut) requireTasks(want ...int) {
	f.T.Helper()
	var got []int
	for _, call := range f.takeCalls() {
		got = append(got, call.task)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		f.T.Fatalf("Process was called for %d tasks %v, want %d tasks %v", len(got), got[:min(len(got), 50)], len(want), want[:min(len(want), 50)])
	}
}

// requireCompleted requires planCount calls of Plan, one call of Reduce with the results 0 to taskCount-1, and that no
// data remains.
func (f *testFanOut) requireCompleted(planCount, taskCount int) {
	f.T.Helper()
	f.requireNoData()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.planCount != planCount || len(f.reduced) != 1 || !slices.Equal(f.reduced[0], newSequence(taskCount)) {
		f.T.Fatalf("Plan was called %d times and Reduce %d times, want %d and 1 with the results in order: %.200v", f.planCount, len(f.reduced), planCount, f.reduced)
	}
	f.planCount, f.reduced = 0, nil
}

func (f *testFanOut) countDataKeys() int64 {
	return f.CountKeys("fanouts/"+jobName+"/data/") + f.CountKeys("execution/"+jobName+"/expirations/")
}

func (f *testFanOut) requireNoData() {
	f.T.Helper()
	if count := f.countDataKeys(); count > 0 {
		f.T.Fatalf("%d keys of the fan-out's data remain", count)
	}
}

// readProgress returns the newest fan-out, or the zero value.
func (f *testFanOut) readProgress() (progress admin.FanOut) {
	f.T.Helper()
	for _, progress = range f.Must(f.Admin.FanOuts(f.Ctx, jobName, admin.FanOutQuery{Limit: 1})) {
		if sum := progress.Succeeded + progress.Skipped + progress.Failed + progress.Claimed + progress.Pending; sum != progress.Total {
			f.T.Fatalf("the counts of %+v add up to %d", progress, sum)
		}
	}
	return progress
}

func (f *testFanOut) waitForProgress(description string, condition func(admin.FanOut) bool) {
	f.T.Helper()
	testbed.WaitUntil(f.T, description, func() bool { return condition(f.readProgress()) })
}

// sleepTask returns task after duration, or the cause of ctx if that ends first.
func sleepTask(ctx context.Context, task int, duration time.Duration) (int, error) {
	select {
	case <-time.After(duration):
		return task, nil
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}
