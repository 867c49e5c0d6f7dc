package itemstore

import (
	"context"
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// acceptingClient responds to each transaction as if all its guards held, without any RPC.
type acceptingClient struct{ pb.KVClient }

func (c acceptingClient) Txn(ctx context.Context, request *pb.TxnRequest, _ ...grpc.CallOption) (*pb.TxnResponse, error) {
	response := &pb.TxnResponse{Succeeded: true, Header: &pb.ResponseHeader{Revision: 1}}
	for _, op := range request.Success {
		if nested := op.GetRequestTxn(); nested != nil {
			inner, _ := c.Txn(ctx, nested)
			response.Responses = append(response.Responses, &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: inner}})
		}
	}
	return response, nil
}

// BenchmarkCommitOneItemJobs measures the writer's and the client's CPU time for one run of a one-item job.
func BenchmarkCommitOneItemJobs(b *testing.B) {
	const jobCount = 10_000
	client := clientv3.NewCtxClient(b.Context())
	client.KV = clientv3.NewKVFromKVClient(acceptingClient{}, nil)
	reg, err := registry.New(client, "bench", 0)
	if err != nil {
		b.Fatal(err)
	}
	writer := NewWriter(reg.NewSession("a", 1, time.Minute), time.Now, WriterHooks{OnAttempt: func(time.Duration, int, error) {}})
	writes := make([]*Write, jobCount)
	for i := range writes {
		writes[i] = &Write{
			JobState: writer.NewJobState(fmt.Sprint("job-", i), record.ShardEpoch{Epoch: 1, Shards: 1}), AllowBuffering: true, Guarded: true,
			Record: record.Item{Holder: "a", Lease: 1, Open: make([]record.Run, 1)}, Results: make([]record.Result, 1),
		}
	}
	for fire := record.At(time.Now().Truncate(time.Second)); b.Loop(); fire += 1000 {
		for _, write := range writes {
			write.Record.Cursor, write.Record.LastSuccess, write.Record.Open[0] = fire, fire, record.Run{Fire: fire + 1000, Claimed: true}
			write.Results[0] = record.Result{Fire: fire, State: record.Succeeded, Attempts: 1, Started: fire + 1, Ended: fire + 5}
		}
		if err := writer.Commit(b.Context(), writes, func([]*Write) {}); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*jobCount), "ns/run")
}
