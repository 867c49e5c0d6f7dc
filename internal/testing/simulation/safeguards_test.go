package simulation

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

// Each case disables one safeguard of the real engine by rewriting a process's calls to etcd.
func TestCheckerNoticesAMissingSafeguard(t *testing.T) {
	const maxSeeds = 200 // the first few normally suffice
	newJob := func(work time.Duration, misfire shardjob.Misfire) journal.Job {
		return journal.Job{Name: editedJob, Shards: 4, Every: time.Second, Misfire: misfire, Work: work, CrashLimit: unreachableCrashLimit}
	}
	fanOut := journal.Job{Name: editedJob, Shards: 2, Every: 4 * time.Second, Behavior: journal.FanOut, Work: 10 * time.Millisecond}
	queue := journal.Job{Name: editedJob, Shards: 2, Continuous: true, Behavior: journal.TimerQueue, Work: 30 * time.Millisecond}
	for _, test := range []struct {
		safeguard string
		disable   interceptor
		faults    []interceptor // with and without the safeguard
		actions   []action
		job       journal.Job
		want      journal.Violation
	}{
		{"lease guard", forgeRenewals, nil, []action{partition}, newJob(5*time.Second, shardjob.MisfireRunOnce), journal.Overlap},
		{"claim", rewriteTxns(removeClaims), nil, []action{crash}, newJob(500*time.Millisecond, shardjob.MisfireRunAll), journal.RepeatWithoutRecovered},
		{"config revision", rewriteTxns(removeCompares("/config/")), nil, []action{watchStall, cronEdit}, newJob(time.Millisecond, shardjob.MisfireRunOnce), journal.UnscheduledRun},
		{"item revision", rewriteTxns(removeCompares("/items/")), []interceptor{delayAcquisitions}, []action{briefJoin}, newJob(500*time.Millisecond, shardjob.MisfireRunOnce), journal.Overlap},
		{"timer claim check", rewriteExtensionTxns(removeClaimChecks), nil, nil, queue, journal.CancelledTimerRan},
		{"timer revision", rewriteExtensionTxns(removeDeleteChecks), nil, nil, queue, journal.LostRun},
		{"fan-out revision", rewriteExtensionTxns(removeCompares("/fanouts/")), nil, nil, fanOut, journal.RepeatWithoutFault},
	} {
		t.Run(test.safeguard, func(t *testing.T) {
			for seed := range uint64(maxSeeds) {
				s := scenario{
					seed: seed, processCount: 2, interceptors: append(test.faults, test.disable), steps: generateSteps(rand.New(rand.NewPCG(seed, 0)), test.actions, 8*min(len(test.actions), 1)),
					jobs: []journal.Job{test.job},
				}
				_, report := simulate(t, s, io.Discard)
				if len(report.Violations[test.want]) == 0 {
					continue
				}
				t.Logf("seed %d: %s: %s", seed, test.want, report.Violations[test.want][0])
				s.interceptors = test.faults
				if _, report := simulate(t, s, io.Discard); report.Err() != nil {
					t.Errorf("seed %d also fails with every safeguard: %v", seed, report.Err())
				}
				return
			}
			t.Errorf("none of %d seeds had the violation %q", maxSeeds, test.want)
		})
	}
}

// forgeRenewals answers a partitioned process's lease renewals, so that its guard does not expire.
func forgeRenewals(l *link) grpc.DialOption {
	return grpc.WithChainStreamInterceptor(func(ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn, method string, streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := streamer(ctx, description, conn, method, options...)
		return &forgingStream{ClientStream: stream, partition: &l.partition}, err
	})
}

type forgingStream struct {
	grpc.ClientStream
	partition *outage
	isForging bool
}

func (s *forgingStream) SendMsg(message any) error {
	if s.isForging = s.partition.remaining() > 0; s.isForging {
		return nil
	}
	return s.ClientStream.SendMsg(message)
}

func (s *forgingStream) RecvMsg(message any) error {
	if s.isForging {
		message.(*pb.LeaseKeepAliveResponse).TTL = int64(leaseTTL.Seconds())
		return nil
	}
	return s.ClientStream.RecvMsg(message)
}

// rewriteTxns rewrites the transactions that write item state. Only their writer compares its commits/ key.
func rewriteTxns(rewrite func(*pb.TxnRequest)) interceptor {
	return rewriteTxnsComparing("/commits/", rewrite)
}

// rewriteExtensionTxns rewrites the transactions of timers and fan-outs, which require that their job is not deleted.
func rewriteExtensionTxns(rewrite func(*pb.TxnRequest)) interceptor {
	return rewriteTxnsComparing("/"+record.KeyDeleted, rewrite)
}

// rewriteTxnsComparing applies rewrite to a copy of each transaction that compares a key with keySubstring, and to all
// nested in it.
func rewriteTxnsComparing(keySubstring string, rewrite func(*pb.TxnRequest)) interceptor {
	var visit func(txn *pb.TxnRequest)
	visit = func(txn *pb.TxnRequest) {
		rewrite(txn)
		for _, op := range txn.Success {
			if nested := op.GetRequestTxn(); nested != nil {
				visit(nested)
			}
		}
	}
	return func(*link) grpc.DialOption {
		return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoker grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if txn, ok := request.(*pb.TxnRequest); ok && slices.ContainsFunc(txn.Compare, hasKeySubstring(keySubstring)) {
				txn = proto.CloneOf(txn)
				visit(txn)
				request = txn
			}
			return invoker(ctx, method, request, reply, conn, options...)
		})
	}
}

func hasKeySubstring(substring string) func(*pb.Compare) bool {
	return func(compare *pb.Compare) bool { return bytes.Contains(compare.Key, []byte(substring)) }
}

func removeCompares(keySubstring string) func(*pb.TxnRequest) {
	return func(txn *pb.TxnRequest) { txn.Compare = slices.DeleteFunc(txn.Compare, hasKeySubstring(keySubstring)) }
}

// delayAcquisitions delays each write that acquires an item, and hides later assignments from its sender.
func delayAcquisitions(l *link) grpc.DialOption {
	return rewriteTxns(func(txn *pb.TxnRequest) {
		if slices.ContainsFunc(txn.Compare, hasKeySubstring("/items/")) && l.otherStall.remaining() <= 0 {
			l.otherStall.extend(4 * time.Second)
			time.Sleep(2 * time.Second)
		}
	})(l)
}

// briefJoin starts a process and disables it while it acquires its first items.
var briefJoin = action{"brief join", func(c *cluster, random *rand.Rand) {
	p := c.startProcess(random, "")
	time.Sleep(time.Second)
	if err := c.admin.Disable(c.t.Context(), p.id); err != nil {
		c.t.Error(err)
	}
}}

// removeClaims drops the open runs from each item record.
func removeClaims(txn *pb.TxnRequest) {
	for _, op := range txn.Success {
		var members map[string]json.RawMessage
		if put := op.GetRequestPut(); bytes.Contains(put.GetKey(), []byte("/items/")) && json.Unmarshal(put.Value, &members) == nil {
			delete(members, "open")
			put.Value, _ = json.Marshal(members) // the members were just decoded
		}
	}
}

// removeClaimChecks lets a write of a timer apply after a claim that its sender has not read.
func removeClaimChecks(txn *pb.TxnRequest) {
	if slices.ContainsFunc(txn.Compare, hasKeySubstring("/id/")) {
		removeCompares("/claimed")(txn)
	}
}

// removeDeleteChecks lets the result of a timer's run delete a newer version.
func removeDeleteChecks(txn *pb.TxnRequest) {
	if slices.ContainsFunc(txn.Success, func(op *pb.RequestOp) bool { return op.GetRequestDeleteRange() != nil }) {
		removeCompares("/id/")(txn)
	}
}
