package console

import (
	"context"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestACountThatADeployCannotApplyShowsItsReason(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	job := shardjob.Job{Name: "sync", Shards: 2, Handler: shardjob.WithCountPolicy(shardjob.CountRefuse,
		func(ctx context.Context, s *shardjob.Shard) error { return s.SaveCheckpoint(ctx, []byte("1")) })}
	instance := testCluster.Start(newConfig("a"), job)
	testCluster.Trigger("sync", admin.TriggerOptions{})
	job.Shards = 3
	checkNoError(t, instance.Replace(job))
	serveCluster(t, testCluster).waitForBody("job?job=sync", "count 2 has saved checkpoints", "set sync shards 2")
}
