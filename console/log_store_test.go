package console

import (
	"context"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logstore"
)

func TestLogIsReadFromTheSharedStore(t *testing.T) {
	t.Parallel()
	testCluster, config, backend := cluster.New(t), newConfig("a"), logstore.Directory(t.TempDir())
	store := must(runlog.Open(runlog.Config{Dir: t.TempDir(), Shared: must(logstore.New(backend, testCluster.Namespace))}))
	t.Cleanup(store.Close)
	config.Middleware = []shardjob.Middleware{store.Middleware}
	testCluster.Start(config, shardjob.Job{Name: "job", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		writeLog(ctx, s, "hello")
		return nil
	}})
	request := testCluster.SendTrigger("job", admin.TriggerOptions{})
	testCluster.RequireOutcome(request, admin.Succeeded)
	s := serve(t, Config{Etcd: testCluster.Etcd, Namespaces: []string{testCluster.Namespace}, LogStore: backend}).waitUntilLoaded()
	id := record.RunID("job", record.At(request.FireTime), 0, request.ID)
	s.waitForBody("run?id="+id, "in the shared store")
	s.waitForBody(decodeData[struct{ Logs []struct{ URL string } }](t, s.waitForBody("api/run?id="+id, `"url"`)).Logs[0].URL, "hello")
}
