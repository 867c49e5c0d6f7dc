package itemstore_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/item"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

var errNoReply = errors.New("the test dropped the request or its response")

// store is one count of a job in a separate namespace.
type store struct {
	t      *testing.T
	client *clientv3.Client
	reg    *registry.Registry
	count  record.ShardEpoch
	// onCommit, if set, intercepts each commit attempt.
	onCommit func(send func() error) error
	commits  int // attempts
}

const jobName = "job"

func newStore(t *testing.T, endpoint string, maxTxnOps, shards int) *store {
	s := &store{t: t, count: record.ShardEpoch{Epoch: 1, Shards: shards}}
	s.client = testbed.Dial(t, testbed.NewClientConfig(endpoint), grpc.WithChainUnaryInterceptor(s.intercept))
	var err error
	s.reg, err = registry.New(s.client, testbed.NewNamespace(t), maxTxnOps)
	s.must(err)
	return s
}

func (s *store) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *store) intercept(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	send := func() error { return invoke(ctx, method, req, reply, cc, options...) }
	txn, _ := req.(*pb.TxnRequest)
	if compares := txn.GetCompare(); len(compares) < 2 || !bytes.Contains(compares[1].Key, []byte("/commits/")) {
		return send()
	}
	if s.commits++; s.onCommit != nil {
		// An in-flight RPC continues after its caller has timed out and reused the request's buffers.
		request := proto.CloneOf(txn)
		return s.onCommit(func() error { return invoke(context.WithoutCancel(ctx), method, request, reply, cc, options...) })
	}
	return send()
}

// holder is one session with its writer.
type holder struct {
	*store
	*registry.Session
	writer   *itemstore.Writer
	jobState *itemstore.JobWriteState
	lost     error
}

func (s *store) join(id string) *holder {
	s.t.Helper()
	session, err := s.reg.Grant(s.t.Context(), id, 10*time.Minute)
	s.must(err)
	s.must(session.Join(s.t.Context(), &record.Instance{}))
	h := &holder{store: s, Session: session}
	h.writer = itemstore.NewWriter(session, time.Now, itemstore.WriterHooks{
		OnSessionLost: func(err error) { h.lost = err },
		OnAttempt: func(_ time.Duration, _ int, err error) {
			if err != nil && !errors.Is(err, errNoReply) && !errors.Is(err, context.DeadlineExceeded) {
				s.t.Fatalf("etcd rejected a commit: %v", err)
			}
		},
	})
	h.jobState = h.writer.NewJobState(jobName, s.count)
	return h
}

// commit checks that each write is acknowledged once, and returns how many applied.
func (h *holder) commit(writes ...*itemstore.Write) (applied int) {
	h.t.Helper()
	answers := map[*itemstore.Write]int{}
	for _, write := range writes {
		write.JobState = cmp.Or(write.JobState, h.jobState)
	}
	h.must(h.writer.Commit(h.t.Context(), writes, func(answered []*itemstore.Write) {
		for _, write := range answered {
			answers[write]++
		}
	}))
	for _, write := range writes {
		if answers[write] != 1 {
			h.t.Fatalf("the write of item %d was acknowledged %d times, want 1", write.Item, answers[write])
		}
		if write.Applied {
			applied++
		}
	}
	return applied
}

func (h *holder) newAcquireWrite(number int, last *itemstore.Item) *itemstore.Write {
	return &itemstore.Write{Acquire: last, Item: number, Record: item.Acquire(last.Item, h.ID, h.Lease)}
}

// acquireAll acquires every item and returns its record.
func (h *holder) acquireAll() []record.Item {
	h.t.Helper()
	writes := make([]*itemstore.Write, h.count.Shards)
	for i := range writes {
		writes[i] = h.newAcquireWrite(i, &itemstore.Item{})
	}
	h.commitAll(writes)
	records := make([]record.Item, len(writes))
	for i, write := range writes {
		records[i] = write.Record
		records[i].Token = write.Rev
	}
	return records
}

func (h *holder) commitAll(writes []*itemstore.Write) {
	h.t.Helper()
	if applied := h.commit(writes...); applied != len(writes) {
		h.t.Fatalf("%d of %d writes applied", applied, len(writes))
	}
}

func (s *store) readItems(numbers ...int) map[int]*itemstore.Item {
	s.t.Helper()
	answers, _, err := itemstore.Read(s.t.Context(), s.reg, itemstore.Query{Job: jobName, Count: s.count, Items: numbers, Full: true})
	s.must(err)
	return answers[0]
}

// attributedResult is a result and the instance on its page.
type attributedResult struct {
	record.Result
	instance string
}

// countLedgerResults returns how often each result is in the ledger.
func (s *store) countLedgerResults() map[attributedResult]int {
	s.t.Helper()
	results := map[attributedResult]int{}
	for page, err := range ledger.Pages(s.t.Context(), s.reg, ledger.Query{Job: jobName}) {
		s.must(errors.Join(err, page.Unreadable))
		for result := range page.Results() {
			results[attributedResult{result, page.Instance}]++
		}
	}
	return results
}

const firstFire record.Time = 1_800_000_000_000

// newSuccessWrite returns the write that stores a success at fire and claims the next fire.
func newSuccessWrite(number int, last record.Item, fire record.Time) *itemstore.Write {
	last.Cursor, last.LastSuccess, last.Open = fire, fire, []record.Run{{Fire: fire + 1000, Claimed: true}}
	result := record.Result{Fire: fire, State: record.Succeeded, Attempts: 1, Item: number, Started: fire + 1, Ended: fire + 5}
	return &itemstore.Write{Item: number, Record: last, Results: []record.Result{result}}
}

// runAll commits one fire of every item, modified by vary, and checks the stored state.
func (h *holder) runAll(vary func(*itemstore.Write)) {
	h.t.Helper()
	var writes []*itemstore.Write
	for number, last := range h.acquireAll() {
		writes = append(writes, newSuccessWrite(number, last, firstFire))
		vary(writes[number])
	}
	h.commitAll(writes)
	items, results := h.readItems(), h.countLedgerResults()
	for number, write := range writes {
		got := items[number]
		if got.Cursor != firstFire || got.Token != write.Record.Token || len(got.Open) != 1 || len(got.Parts) != len(write.Parts) {
			h.t.Fatalf("item %d is %+v, want %+v", number, got, write.Record)
		}
		if write.Checkpoint != nil && (got.Checkpoint == nil || !bytes.Equal(got.Checkpoint.Data, write.Checkpoint.Data)) {
			h.t.Fatalf("item %d has another checkpoint than it saved", number)
		}
		if n := results[attributedResult{write.Results[0], h.ID}]; n != 1 {
			h.t.Fatalf("item %d's result is in the ledger %d times", number, n)
		}
	}
	if len(results) != len(writes) {
		h.t.Errorf("the ledger has %d results, want %d", len(results), len(writes))
	}
}

func TestWriterSplitsTheLargestCountIntoFewTransactions(t *testing.T) {
	t.Parallel()
	// A separate etcd process is not slowed by the race detector.
	s := newStore(t, testbed.StartCluster(t, testbed.Options{}).Endpoints()[0], 0, record.MaxShards)
	s.join("a").runAll(func(*itemstore.Write) {})
	if s.commits < 2 || s.commits > 200 {
		t.Errorf("taking and running %d items took %d transactions", record.MaxShards, s.commits)
	}
}

func TestWriterSplitsByBytes(t *testing.T) {
	t.Parallel()
	for name, vary := range map[string]func(*itemstore.Write){
		"checkpoints": func(w *itemstore.Write) {
			// Quotes double in JSON, and other bytes become base64.
			data := bytes.Repeat([]byte{'"', byte(w.Item)}[w.Item%2:][:1], record.MaxCheckpoint)
			w.SaveCheckpoint, w.Checkpoint = true, &record.Checkpoint{Data: data, Fire: firstFire}
		},
		"error text": func(w *itemstore.Write) {
			w.Results[0].State, w.Results[0].Message = record.Failed, fmt.Sprint(w.Item, strings.Repeat("\x01", record.MaxMessage))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 200).join("a").runAll(vary)
		})
	}
}

func TestWriterRespectsLowerMaxTxnOps(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{Flags: []string{fmt.Sprint("--max-txn-ops=", etcdkv.MinTxnOps)}})
	s := newStore(t, etcd.Endpoints()[0], etcdkv.MinTxnOps, 1500)
	requests := map[string]int64{}
	for i := range 60 {
		put, err := s.client.Put(t.Context(), fmt.Sprintf("/shardjob/%s/requests/%s/r%d", s.reg.Namespace(), jobName, i), "{}")
		s.must(err)
		requests[fmt.Sprint("r", i)] = put.Header.Revision
	}
	s.join("a").runAll(func(w *itemstore.Write) {
		w.Guarded, w.Requests, w.Parts = true, map[string]int64{}, map[string]record.Part{}
		for i := range 1 + w.Item%9 { // one write opens runs of at most nine requests
			id := fmt.Sprint("r", (w.Item/50*9+i)%len(requests))
			w.Requests[id], w.Parts[id] = requests[id], record.Part{RequestRev: requests[id]}
		}
	})
}

func TestACommitAppliesOnceWhenItsRepliesAreLost(t *testing.T) {
	t.Parallel()
	s := newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 10)
	s.onCommit = func(send func() error) error {
		if err := send(); err != nil || s.commits%3 == 0 {
			return err
		}
		return errNoReply
	}
	h := s.join("a")
	h.runAll(func(*itemstore.Write) {})
	if s.commits != 6 || h.lost != nil {
		t.Errorf("two commits took %d attempts and ended the session with %v, want three attempts each", s.commits, h.lost)
	}
}

func TestDelayedCommitAfterItsRetryChangesNothing(t *testing.T) {
	t.Parallel()
	s := newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 1)
	h := s.join("a")
	last := h.acquireAll()[0]
	var late func() error
	s.onCommit = func(send func() error) error {
		if late != nil {
			return send()
		}
		late = send
		return errNoReply
	}
	h.commitAll([]*itemstore.Write{newSuccessWrite(0, last, firstFire)})
	h.commitAll([]*itemstore.Write{newSuccessWrite(0, last, firstFire+1000)})
	s.must(late())
	if got := s.readItems()[0].Cursor; got != firstFire+1000 {
		t.Errorf("the cursor went back to %v", got)
	}
}

// The end of a count deletes its records, so only the ledger shows that the commit has applied.
func TestUnacknowledgedCommitIsResolvedFromItsPage(t *testing.T) {
	t.Parallel()
	s := newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, 1)
	h := s.join("a")
	write := newSuccessWrite(0, h.acquireAll()[0], firstFire)
	write.Guarded = true
	s.onCommit = func(send func() error) error {
		s.onCommit = nil
		s.must(send())
		_, err := s.client.Delete(t.Context(), fmt.Sprintf("/shardjob/%s/execution/%s/items/", s.reg.Namespace(), jobName), clientv3.WithPrefix())
		s.must(err)
		return errNoReply
	}
	h.commitAll([]*itemstore.Write{write})
}
