package registry_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/registry"
)

func TestAPagedReadKeepsItsRevisionAndRestartsAfterCompaction(t *testing.T) {
	t.Parallel()
	const jobCount = 300
	cluster := testbed.StartCluster(t, testbed.Options{})
	setupClient, namespace := cluster.NewClient(t), testbed.NewNamespace(t)
	getPausedKey := func(job string) string { return "/shardjob/" + namespace + "/config/" + job + "/paused" }
	for i := range jobCount {
		_, err := setupClient.Put(t.Context(), getPausedKey(fmt.Sprint("job", i)), "true")
		if err != nil {
			t.Fatal(err)
		}
	}
	var mu sync.Mutex
	callCount := 0
	client := cluster.NewClient(t, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			mu.Lock()
			defer mu.Unlock()
			if callCount++; callCount == 2 { // between two pages: add the first and the last job
				for _, name := range []string{"a", "z"} {
					put, err := setupClient.Put(ctx, getPausedKey(name), "true")
					if err == nil {
						_, err = setupClient.Compact(ctx, put.Header.Revision)
					}
					if err != nil {
						return err
					}
				}
			}
			return invoke(ctx, method, request, reply, conn, options...)
		}))
	reg, err := registry.New(client, namespace, 0)
	if err != nil {
		t.Fatal(err)
	}
	cache, err := reg.Snapshot(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if got := len(cache.Jobs()); got != jobCount+2 {
		t.Errorf("got %d jobs, want %d", got, jobCount+2)
	}
}
