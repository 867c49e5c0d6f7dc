package ledger_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

const jobName = "job"

var errNoReply = errors.New("the test dropped the request")

func newRegistry(t *testing.T, options ...grpc.DialOption) *registry.Registry {
	t.Helper()
	reg, err := registry.New(testbed.GetSharedEtcd(t).NewClient(t, options...), testbed.NewNamespace(t), 0)
	if err != nil {
		t.Fatal(err)
	}
	return reg
}

func commitOps(t *testing.T, reg *registry.Registry, ops []clientv3.Op) {
	t.Helper()
	for chunk := range slices.Chunk(ops, etcdkv.DefaultMaxTxnOps) {
		if _, err := reg.KV.Txn(t.Context(), nil, chunk, nil); err != nil {
			t.Fatal(err)
		}
	}
}

func TestPagesYieldsAllPagesNewestFirstUnderClockSkew(t *testing.T) {
	t.Parallel()
	const pages, apart = 700, time.Minute
	for name, first := range map[string]time.Time{
		"up to now": time.Now().Add(-pages * apart), "long ago": time.Now().AddDate(-9, 0, 0),
		"around now": time.Now().Add(-pages / 2 * apart), "in the future": time.Now().AddDate(1, 0, 0),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reg := newRegistry(t)
			var want []record.Time
			var puts []clientv3.Op
			for n := range pages {
				written, page := first.Add(time.Duration(n+1)*apart), &record.Page{}
				want = append(want, record.At(written))
				page.Add(record.Result{Fire: record.At(written)})
				puts = append(puts, clientv3.OpPut(reg.LedgerKey(jobName)+record.FormatPageName(written, 1, int64(n), 1, 1), record.Encode(page)))
			}
			commitOps(t, reg, puts)
			slices.Reverse(want)
			for _, n := range []int{pages, 300, 1} {
				var got []record.Time
				for page, err := range ledger.Pages(t.Context(), reg, ledger.Query{Job: jobName, Since: want[n-1]}) {
					if err = errors.Join(err, page.Unreadable); err != nil {
						t.Fatal(err)
					}
					got = append(got, page.Entries[0].Fire)
				}
				if !slices.Equal(got, want[:n]) {
					t.Errorf("reading the newest %d pages returned %d, or the wrong order", n, len(got))
				}
			}
		})
	}
}

func TestPagesSkipsNoPageOnPartialFailure(t *testing.T) {
	t.Parallel()
	const pages = 3000
	// Fail each read of values that continues a previous page.
	fail := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		if get, is := req.(*pb.RangeRequest); is && !get.KeysOnly && bytes.HasSuffix(get.Key, []byte{0}) {
			return errNoReply
		}
		return invoke(ctx, method, req, reply, cc, options...)
	}
	reg := newRegistry(t, grpc.WithChainUnaryInterceptor(fail))
	var puts []clientv3.Op
	for n, written := 0, time.Now().Add(time.Hour).UnixMilli(); n < pages; n++ {
		key := fmt.Sprintf("%sruns/%013d-1-%09d-1-1", reg.ExecutionKey(jobName), written, n)
		puts = append(puts, clientv3.OpPut(key, record.Encode(&record.Page{Count: n})))
	}
	commitOps(t, reg, puts)
	next := pages
	var err error
	for page, readErr := range ledger.Pages(t.Context(), reg, ledger.Query{Job: jobName}) {
		if next, err = next-1, readErr; err != nil || page.Count != next {
			break
		}
	}
	if !errors.Is(err, errNoReply) {
		t.Errorf("the read ended at expected page %d with the error %v, want errNoReply", next, err)
	}
}

func TestPagesYieldsBufferedResultsFirstAndContinuesAfterCorruptPage(t *testing.T) {
	t.Parallel()
	reg, written := newRegistry(t), time.Now()
	commitOps(t, reg, []clientv3.Op{
		clientv3.OpPut(reg.LedgerKey(jobName)+record.FormatPageName(written, 1, 1, 1, 1), record.Encode(&record.Page{Instance: "stored"})),
		clientv3.OpPut(reg.LedgerKey(jobName)+record.FormatPageName(written, 1, 2, 1, 1), "{"),
	})
	items := map[int]*itemstore.Item{0: {}, 1: {Holder: "holder", Buffered: record.CompactResults{{Fire: 1000}}}}
	var got []ledger.Page
	for page, err := range ledger.Pages(t.Context(), reg, ledger.Query{Job: jobName, Items: items}) {
		if err != nil {
			t.Fatal(err)
		}
		got = append(got, page)
	}
	if len(got) != 3 || !got[0].Unordered || got[0].Instance != "holder" || got[1].Unreadable == nil ||
		got[2].Unordered || got[2].Instance != "stored" || got[2].Written != record.At(written) {
		t.Errorf("got %+v, want the buffered, the corrupt and the stored page", got)
	}
}

func TestItemWithBufferedResultsIsNotFlushed(t *testing.T) {
	t.Parallel()
	it := &itemstore.Item{Cursor: 3000}
	if got := ledger.GetFlushedThrough(it); got != 3000 || !ledger.IsFlushed(it) {
		t.Errorf("without buffered results: flushed through %d, IsFlushed = %t; want 3000, true", got, ledger.IsFlushed(it))
	}
	it.Buffered = record.CompactResults{{Fire: 2000}, {Fire: 3000}}
	if got := ledger.GetFlushedThrough(it); got != 1999 || ledger.IsFlushed(it) {
		t.Errorf("with buffered results: flushed through %d, IsFlushed = %t; want 1999, false", got, ledger.IsFlushed(it))
	}
}
