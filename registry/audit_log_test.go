package registry

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// newAuditedRegistry returns a registry with one entry of action for each of jobs, whose target is its index.
func newAuditedRegistry(t *testing.T, action string, jobs []string, options ...grpc.DialOption) *Registry {
	reg, err := New(memetcd.NewServer(t).NewClient(options...), "test", 0)
	if err != nil {
		t.Fatal(err)
	}
	reg.Actor = &Actor{Name: "ana"}
	for i, job := range jobs {
		if _, _, err := reg.Commit(t.Context(), Command{&etcdkv.Write{}, record.AuditEntry{Action: action, Job: job, Target: strconv.Itoa(i)}}); err != nil {
			t.Fatal(err)
		}
	}
	return reg
}

func TestTheAuditLogRetainsTheNewestEntriesOfEachJobAndOfTheNamespace(t *testing.T) {
	t.Parallel()
	reg := newAuditedRegistry(t, "pause", strings.Fields("a b c d d d d"))
	if _, err := reg.KV.Etcd.Put(t.Context(), reg.assignmentKey("d"), ""); err != nil {
		t.Fatal(err)
	}
	if err := reg.trimAuditLog(t.Context(), auditLimits{perJob: 2, base: 3, perRegisteredJob: 1}); err != nil {
		t.Fatal(err)
	}
	entries, err := reg.ReadAuditLog(t.Context(), AuditQuery{Limit: 10})
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Job+entry.Target)
	}
	if want := []string{"d6", "d5", "c2", "b1"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
}

func TestAReadOfOneJobsEntriesVisitsNoOtherJobs(t *testing.T) {
	t.Parallel()
	var keyCount int64
	reg := newAuditedRegistry(t, "trigger", strings.Fields("a a a-b a-b b"), grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if response, isRange := reply.(*pb.RangeResponse); isRange {
				keyCount += response.Count
			}
			return err
		}))
	keyCount = 0
	entries, err := reg.ReadAuditLog(t.Context(), AuditQuery{Job: "a", Limit: 1})
	if err != nil || len(entries) != 1 || entries[0].Target != "1" || keyCount != 3 {
		t.Errorf("got %+v and %v after reading %d keys, want the newest entry after 2 keys and 1 value", entries, err, keyCount)
	}
}
