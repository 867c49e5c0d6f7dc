package itemstore_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// smallJobs is many one-item jobs on one holder, with their expected state in etcd.
type smallJobs struct {
	*holder
	jobs []*smallJob
}

type smallJob struct {
	name     string
	jobState *itemstore.JobWriteState
	rec      record.Item
	results  []record.Result
	edited   int64 // the revision of its last edit
	seen     int64 // the revision of the last edit that its holder has observed
}

func newSmallJobs(t *testing.T, n int) *smallJobs {
	c := &smallJobs{holder: newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 1).join("a")}
	for i := range n {
		c.jobs = append(c.jobs, &smallJob{name: fmt.Sprint("job-", i)})
	}
	c.takeOver(c.holder)
	return c
}

func (c *smallJobs) read() (items []*itemstore.Item, rev int64) {
	queries := make([]itemstore.Query, len(c.jobs))
	for i, j := range c.jobs {
		queries[i] = itemstore.Query{Job: j.name, Count: c.count}
	}
	answers, rev, err := itemstore.Read(c.t.Context(), c.reg, queries...)
	c.must(err)
	for _, answer := range answers {
		items = append(items, answer[0])
	}
	return items, rev
}

func (c *smallJobs) takeOver(next *holder) {
	items, _ := c.read()
	c.holder = next
	var writes []*itemstore.Write
	for i, j := range c.jobs {
		j.jobState = next.writer.NewJobState(j.name, c.count)
		writes = append(writes, next.newAcquireWrite(0, items[i]))
		writes[i].JobState = j.jobState
	}
	c.commitAll(writes)
	for i, j := range c.jobs {
		j.rec = writes[i].Record
		j.rec.Token = writes[i].Rev
	}
}

// fire commits the next fire of each job for which vary returns true. Exactly the jobs with an edit that their
// holder has not observed must be rejected.
func (c *smallJobs) fire(vary func(*smallJob, *itemstore.Write) bool) {
	c.t.Helper()
	writes := map[*smallJob]*itemstore.Write{}
	for _, j := range c.jobs {
		w := newSuccessWrite(0, j.rec, max(j.rec.Cursor, firstFire)+1000)
		if w.JobState, w.AllowBuffering, w.Guarded, w.ConfigRev = j.jobState, true, true, j.seen; vary(j, w) {
			writes[j] = w
		}
	}
	c.commit(slices.Collect(maps.Values(writes))...)
	for j, w := range writes {
		if w.Applied != (j.seen >= j.edited) {
			c.t.Fatalf("job %s: edit revision = %d, observed revision = %d, but Applied = %t", j.name, j.edited, j.seen, w.Applied)
		}
		if j.seen = j.edited; w.Applied {
			j.rec, j.results = w.Record, append(j.results, w.Results...)
		}
	}
}

func selectAll(*smallJob, *itemstore.Write) bool { return true }

func (c *smallJobs) check() {
	c.t.Helper()
	items, rev := c.read()
	for i, j := range c.jobs {
		var got []record.Result
		query := ledger.Query{Job: j.name, Count: c.count, Items: map[int]*itemstore.Item{0: items[i]}, Rev: rev}
		for page, err := range ledger.Pages(c.t.Context(), c.reg, query) {
			c.must(errors.Join(err, page.Unreadable))
			got = append(slices.Collect(page.Results()), got...)
		}
		c.must(items[i].Unreadable)
		if record.Encode(&items[i].Item) != record.Encode(&j.rec) || !slices.Equal(got, j.results) {
			c.t.Fatalf("%s is %+v with %+v, want %+v with %+v", j.name, items[i].Item, got, j.rec, j.results)
		}
	}
}

func (c *smallJobs) listBatchKeys() (keys []string) {
	resp, err := c.client.Get(c.t.Context(), "/shardjob/"+c.reg.Namespace()+"/sheets/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	c.must(err)
	for _, kv := range resp.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys
}

func TestJobsInOneProgressBatchHaveIndependentStateAndGuards(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			c, random := newSmallJobs(t, 200), rand.New(rand.NewPCG(seed, 0))
			c.onCommit = func(send func() error) error {
				switch random.IntN(8) {
				case 0:
					return errNoReply
				case 1:
					return errors.Join(send(), errNoReply)
				}
				return send()
			}
			for step := range 40 {
				share := []int{100, 100, 50, 5}[random.IntN(4)]
				c.fire(func(j *smallJob, w *itemstore.Write) bool {
					c.mutateWrite(random, j, w)
					return random.IntN(100) < share
				})
				if step%8 == 7 {
					c.check()
				}
				if step == 20 {
					c.must(c.Revoke(t.Context()))
					c.takeOver(c.join("b"))
				}
			}
		})
	}
}

// mutateWrite randomly changes w into another write than that of a successful run.
func (c *smallJobs) mutateWrite(random *rand.Rand, j *smallJob, w *itemstore.Write) {
	fire := w.Record.Cursor
	switch random.IntN(60) {
	case 0:
		put, err := c.client.Put(c.t.Context(), c.reg.ConfigKey(j.name, record.KeyPaused), "false")
		c.must(err)
		j.edited = put.Header.Revision
	case 1:
		w.Record.LastFailure, w.Results[0].State = &record.Failure{Fire: fire, State: record.Failed}, record.Failed
	case 2, 3, 4:
		skip := record.RunStatus{Fire: fire + 1000, Through: fire + 2000, Fires: 2, State: record.Skipped, Reason: record.ReasonMisfire}
		w.Results = append(w.Results, record.Result{RunStatus: skip, Ended: fire + 3100})
		w.Record.Cursor, w.Record.Open[0].Fire = fire+2000, fire+3000
	case 5, 6:
		w.Record.Open = nil
	case 7, 8:
		w.Record, w.Results = j.rec, nil
		w.Record.Open = []record.Run{{Fire: fire, Claimed: true}}
	}
}

func TestFrequentSmallJobsSharePutsAndReuseBatchKeys(t *testing.T) {
	t.Parallel()
	const jobs, fires = 1000, 16
	c := newSmallJobs(t, jobs)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, rev := c.read()
	events := c.client.Watch(ctx, "/shardjob/"+c.reg.Namespace()+"/", clientv3.WithPrefix(), clientv3.WithRev(rev+1))
	for range fires {
		c.fire(selectAll)
	}
	puts := 0
	for last := int64(0); last < c.Revision(); {
		for _, event := range (<-events).Events {
			puts, last = puts+1, event.Kv.ModRevision
		}
	}
	// One item record and one page for every eight runs, and one progress batch for each bucket.
	if puts > jobs*fires/3 {
		t.Errorf("%d runs took %d puts", jobs*fires, puts)
	}
	if sheets := len(c.listBatchKeys()); sheets > 2*64 {
		t.Errorf("got %d progress batches, want at most two for each bucket", sheets)
	}
}

func TestSweepDeletesUnreferencedBatchesOfExpiredLease(t *testing.T) {
	t.Parallel()
	c := newSmallJobs(t, 100)
	for range 3 {
		c.fire(selectAll)
	}
	c.must(c.Revoke(t.Context()))
	next := c.join("b")
	sweep := func() {
		writes, err := itemstore.PlanStaleBatchDeletes(t.Context(), c.reg, map[int64]bool{next.Lease: true})
		c.must(err)
		_, _, err = next.NewSessionFencedTerm().Apply(t.Context(), writes...)
		c.must(err)
	}
	sweep()
	c.check()
	if c.takeOver(next); len(c.listBatchKeys()) == 0 {
		t.Fatal("no progress batch exists before the sweep")
	}
	sweep()
	c.check()
	if left := c.listBatchKeys(); len(left) > 0 {
		t.Errorf("progress batches after the sweep: %q, want none", left)
	}
}

func TestCorruptBatchBlocksOnlyItemsOfItsBucket(t *testing.T) {
	t.Parallel()
	c := newSmallJobs(t, 100)
	c.fire(selectAll)
	key := c.listBatchKeys()[0]
	old, err := c.client.Put(t.Context(), key, "{", clientv3.WithPrevKV())
	c.must(err)
	items, _ := c.read()
	for i, j := range c.jobs {
		had, err := strings.Contains(string(old.PrevKv.Value), `"`+j.name+`"`), items[i].Unreadable
		if had != (err != nil) || had && !strings.Contains(err.Error(), key) {
			t.Errorf("job %s: in the corrupt batch = %t, read error = %v", j.name, had, err)
		}
	}
}

func TestWatchersObserveBufferedResults(t *testing.T) {
	t.Parallel()
	c := newSmallJobs(t, 100)
	ctx, cancel := context.WithCancel(t.Context())
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer cancel()
	j, active := c.jobs[0], &record.Active{Counts: []record.ShardEpoch{c.count}}
	put, err := c.client.Put(ctx, c.reg.ConfigKey(j.name, record.KeyActive), record.Encode(active))
	c.must(err)
	j.edited, j.seen = put.Header.Revision, put.Header.Revision
	c.fire(selectAll) // included in the watchers' first list

	var received sync.Map
	live := ledger.NewExecutionCache(c.reg, func(string) int64 { return 100 })
	watchers.Go(func() { live.Run(ctx) })
	watchers.Go(func() {
		ledger.NewResults(c.reg, j.name).Follow(ctx, func(resultUpdate ledger.ResultUpdate) {
			for _, page := range resultUpdate.Pages {
				for result := range page.Results() {
					received.Store(result, true)
				}
			}
		}, func(err error) { t.Error(err) })
	})
	for range 10 {
		testbed.WaitUntil(t, "both watchers to have the newest result", func() bool {
			_, has := received.Load(j.results[len(j.results)-1])
			it := ledger.DecodeItems(c.reg, &registry.Job{Name: j.name, Active: active}, live.Job(j.name), &registry.Servers{})[0]
			return has && record.Encode(&it.Item) == record.Encode(&j.rec)
		})
		c.fire(selectAll)
	}
}

func TestExecutionCacheDropsCorruptBatchOnRelist(t *testing.T) {
	t.Parallel()
	c := newSmallJobs(t, 100)
	c.fire(selectAll)
	key := c.listBatchKeys()[0]
	live := ledger.NewExecutionCache(c.reg, func(string) int64 { return 100 })
	unreadable := func(j *smallJob) bool {
		job := &registry.Job{Name: j.name, Active: &record.Active{Counts: []record.ShardEpoch{c.count}}}
		return ledger.DecodeItems(c.reg, job, live.Job(j.name), &registry.Servers{})[0].Unreadable != nil
	}
	for _, op := range []clientv3.Op{clientv3.OpPut(key, "{"), clientv3.OpDelete(key)} {
		_, err := c.client.Do(t.Context(), op)
		c.must(err)
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { live.Run(ctx) })
		testbed.WaitUntil(t, "the execution cache to load", func() bool {
			loaded, err := live.State()
			return loaded && err == nil
		})
		cancel()
		running.Wait()
		if got := slices.ContainsFunc(c.jobs, unreadable); got != op.IsPut() {
			t.Errorf("corrupt batch exists = %t, but an item is unreadable = %t", op.IsPut(), got)
		}
	}
}
