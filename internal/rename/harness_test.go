package rename_test

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

const (
	namespace       = "test"
	everyTenSeconds = "*/10 * * * * *"
	leaseTTL        = 3 * time.Second
)

// testCluster is a namespace of an in-memory etcd under the fake clock. It starts one second after a fire of
// everyTenSeconds.
type testCluster struct {
	*testing.T
	server *memetcd.Server
	etcd   *clientv3.Client
	admin  *admin.Client
	calls  recorder[call]
}

func runInBubble(t *testing.T, test func(c *testCluster)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(newTestCluster(t)) })
}

func newTestCluster(t *testing.T) *testCluster {
	c := &testCluster{T: t, server: memetcd.NewServer(t)}
	c.etcd = c.server.NewClient()
	c.admin = c.must(admin.New(admin.Config{Etcd: c.etcd, Namespace: namespace}))
	time.Sleep(time.Second)
	return c
}

func (c *testCluster) requireNoError(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *testCluster) must[T any](value T, err error) T {
	c.Helper()
	c.requireNoError(err)
	return value
}

// recorder is a list that is safe for concurrent use.
type recorder[T any] struct {
	mu     sync.Mutex
	values []T
}

func (r *recorder[T]) add(values ...T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.values = append(r.values, values...)
}

func (r *recorder[T]) list() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.values)
}

// call is one call of a handler.
type call struct {
	job, runID, request string
	fire                time.Time
	item                int
	token               int64
	isRecovered         bool
}

// newJob returns a job that fires every ten seconds, skips no fire, and records its calls. A nil handler succeeds.
func (c *testCluster) newJob(name, renamedFrom string, shards int, handler shardjob.Handler) shardjob.Job {
	return shardjob.Job{
		Name: name, RenamedFrom: renamedFrom, Shards: shards, Cron: everyTenSeconds, Misfire: shardjob.MisfireRunAll, Handler: c.recordCalls(handler),
	}
}

func (c *testCluster) recordCalls(handler shardjob.Handler) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		c.calls.add(call{s.Job, s.RunID(), s.Request, s.FireTime, s.Item, s.Token, s.Recovered})
		if handler == nil {
			return nil
		}
		return handler(ctx, s)
	}
}

func (c *testCluster) listCalls(job string) []call {
	return slices.DeleteFunc(c.calls.list(), func(k call) bool { return k.job != job })
}

func blockUntilCancelled(ctx context.Context, _ *shardjob.Shard) error {
	<-ctx.Done()
	return context.Cause(ctx)
}

// instance is a scheduler with its own client.
type instance struct {
	*shardjob.Scheduler
	cluster *testCluster
	etcd    *clientv3.Client
	// stop drains the instance.
	stop func()
}

func (c *testCluster) prepareInstance(id string, options []grpc.DialOption, jobs ...shardjob.Job) *instance {
	c.Helper()
	in := &instance{cluster: c, etcd: c.server.NewClient(options...)}
	in.Scheduler = c.must(shardjob.New(shardjob.Config{
		Etcd: in.etcd, Namespace: namespace, InstanceID: id, Host: id, LeaseTTL: leaseTTL, DrainTimeout: time.Second, Logger: c.newLogger(),
	}))
	for _, job := range jobs {
		c.requireNoError(in.Register(job))
	}
	return in
}

func (c *testCluster) newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(c.Output(), nil)) }

// start runs the instance, and returns once the cluster is idle.
func (in *instance) start() *instance {
	in.stop = in.cluster.runInBackground(in.Run)
	synctest.Wait()
	return in
}

// crash disconnects the instance, whose lease then expires.
func (in *instance) crash() { _ = in.etcd.Close() } // it may be closed already

func (c *testCluster) startInstance(id string, jobs ...shardjob.Job) *instance {
	c.Helper()
	return c.prepareInstance(id, nil, jobs...).start()
}

func (c *testCluster) runInBackground(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); err != nil {
			c.Error(err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	c.Cleanup(stop)
	return stop
}

// afterRenameWrite returns an option that calls hook after each transaction of the rename of the job called from.
func afterRenameWrite(from string, hook func()) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			// Every transaction of a rename either stores its record, or is fenced by it.
			if txn, isTxn := request.(*pb.TxnRequest); isTxn && err == nil {
				isFenced := slices.ContainsFunc(txn.Compare, func(c *pb.Compare) bool { return string(c.Key) == getKey("config/"+from+"/active") })
				if isFenced || strings.Contains(txn.String(), "job "+from+" is renamed to") {
					hook()
				}
			}
			return err
		})}
}

func getKey(path string) string { return "/shardjob/" + namespace + "/" + path }

func (c *testCluster) listKeys(path string) (keys []string) {
	c.Helper()
	for _, kv := range c.must(c.etcd.Get(c.Context(), getKey(path), clientv3.WithPrefix())).Kvs {
		keys = append(keys, strings.TrimPrefix(string(kv.Key), getKey("")))
	}
	return keys
}

// requireState fails the test unless the job has the state, and its reason contains each of substrings.
func (c *testCluster) requireState(name string, want admin.JobState, substrings ...string) admin.Job {
	c.Helper()
	job := c.must(c.admin.Job(c.Context(), name))
	if job.State != want || slices.ContainsFunc(substrings, func(s string) bool { return !strings.Contains(job.Why, s) }) {
		c.Fatalf("job %q is %s (%s), want %s with %q", name, job.State, job.Why, want, substrings)
	}
	return job
}

func (c *testCluster) requireError(err error, substring string) {
	c.Helper()
	if err == nil || !strings.Contains(err.Error(), substring) {
		c.Fatalf("got the error %v, want one with %q", err, substring)
	}
}

// requireEachFireOnce fails the test unless each of shards items has had one first attempt of each scheduled fire so
// far, under any name, and its tokens have not decreased.
func (c *testCluster) requireEachFireOnce(shards int) {
	c.Helper()
	for item := range shards {
		next, token := time.Date(2000, 1, 1, 0, 0, 10, 0, time.UTC), int64(0)
		for _, k := range c.calls.list() {
			if k.item != item || k.request != "" {
				continue
			}
			if isRepeat := k.isRecovered && k.fire.Equal(next.Add(-10*time.Second)); !isRepeat && !k.fire.Equal(next) || k.token < token {
				c.Fatalf("item %d: got the call %+v, want the fire %v and a token of at least %d", item, k, next, token)
			}
			next, token = k.fire.Add(10*time.Second), k.token
		}
		if next.Before(time.Now()) {
			c.Fatalf("item %d has not run the fire %v", item, next)
		}
	}
}

// followers has what the namespace's followers have received.
type followers struct {
	runs  recorder[admin.Run]
	fires recorder[admin.Fire]
}

// startFollowers runs a follower of runs and one of fires, which fail the test on a gap.
func (c *testCluster) startFollowers(f *followers) (stop func()) {
	newOptions := func(name string) admin.FollowOptions {
		return admin.FollowOptions{Name: name, Logger: c.newLogger(), OnGap: func(_ context.Context, gap admin.Gap) error {
			c.Errorf("follower %q has the gap %+v", name, gap)
			return nil
		}}
	}
	stopRuns := c.runInBackground(func(ctx context.Context) error {
		return c.admin.FollowRuns(ctx, newOptions("runs"), func(_ context.Context, runs []admin.Run) error { f.runs.add(runs...); return nil })
	})
	stopFires := c.runInBackground(func(ctx context.Context) error {
		return c.admin.FollowFires(ctx, newOptions("fires"), func(_ context.Context, fire admin.Fire) error { f.fires.add(fire); return nil })
	})
	synctest.Wait()
	return func() { stopRuns(); stopFires() }
}

// requireFollowed fails the test unless f has received each run and each fire in the ledger of job once.
func (c *testCluster) requireFollowed(f *followers, job string) {
	c.Helper()
	query := admin.Query{Limit: 100_000}
	describeRun := func(run admin.Run) string { return run.ID + " " + string(run.State) }
	requireSameElements(c, "runs", f.runs.list(), c.must(c.admin.Runs(c.Context(), job, query)), describeRun)
	requireSameElements(c, "fires", f.fires.list(), c.must(c.admin.Fires(c.Context(), job, query)), func(fire admin.Fire) string {
		return fire.FireTime.String() + " " + cmp.Or(fire.Request, "scheduled") + " " + string(fire.State)
	})
}

func requireSameElements[T any](c *testCluster, description string, got, want []T, describe func(T) string) {
	c.Helper()
	describeAll := func(values []T) (texts []string) {
		for _, value := range values {
			texts = append(texts, describe(value))
		}
		return slices.Sorted(slices.Values(texts))
	}
	if got, want := describeAll(got), describeAll(want); len(want) == 0 || !slices.Equal(got, want) {
		c.Fatalf("%s: got\n%s\nwant\n%s", description, strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}
