package itemstore_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// limitResponseSize returns a registry of the store's namespace whose calls fail if a response exceeds maxBytes.
func (s *store) limitResponseSize(maxBytes int) *registry.Registry {
	client := testbed.GetSharedEtcd(s.t).NewClient(s.t, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return invoke(ctx, method, request, reply, conn, append(options, grpc.MaxCallRecvMsgSize(maxBytes))...)
		}))
	reg, err := registry.New(client, s.reg.Namespace(), 0)
	s.must(err)
	return reg
}

func TestLargeCheckpointsAreReadInPages(t *testing.T) {
	t.Parallel()
	const itemCount = 400
	createData := func(item int) []byte {
		return bytes.Repeat(fmt.Appendf(nil, "%04d", item), record.MaxCheckpoint/4)
	}
	s := newStore(t, testbed.GetSharedEtcd(t).Endpoint(), 0, itemCount)
	for item := range itemCount {
		_, err := s.client.Put(t.Context(), fmt.Sprint(s.reg.ExecutionKey(jobName), "checkpoints/1/", item), record.Encode(&record.Checkpoint{Data: createData(item)}))
		s.must(err)
	}
	reg := s.limitResponseSize(itemCount * record.MaxCheckpoint * 3 / 4)

	answers, _, err := itemstore.Read(t.Context(), reg, itemstore.Query{Job: jobName, Count: s.count, Full: true})
	s.must(err)
	checkpoints, err := itemstore.ReadCheckpoints(t.Context(), reg, jobName, s.count)
	s.must(err)
	for item := range itemCount {
		for _, got := range []*record.Checkpoint{answers[0][item].Checkpoint, checkpoints[item]} {
			if got == nil || !bytes.Equal(got.Data, createData(item)) {
				t.Fatalf("the checkpoint of item %d is missing or wrong", item)
			}
		}
	}
}
