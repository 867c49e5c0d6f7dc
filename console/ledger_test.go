package console

import (
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestUnreadablePageIsReportedWithPartialResults(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	first := testCluster.Start(newConfig("a"), shardjob.Job{Name: "job", Shards: 2, Handler: cluster.Succeed})
	fire := testCluster.Trigger("job", admin.TriggerOptions{Items: []int{0}})
	testCluster.Trigger("job", admin.TriggerOptions{ID: "hurt", Items: []int{1}, FireTime: fire.FireTime.Add(time.Minute)})
	checkNoError(t, first.Stop())
	pages := must(testCluster.Etcd.Get(t.Context(), (*status.Reader)(testCluster.Admin).Registry().ExecutionKey("job")+"runs/", clientv3.WithPrefix())).Kvs
	key := string(pages[len(pages)-1].Key)
	must(testCluster.Etcd.Put(t.Context(), key, "damaged"))
	s := serveCluster(t, testCluster)
	for _, path := range []string{"fire?job=job&request=hurt", "job?job=job", "jobs"} {
		s.waitForBody(path, "Part of the ledger cannot be read", key)
	}
	s.waitForBody("api/fire?job=job&request="+fire.ID, `"succeeded":1`, `"incomplete"`)
}

func TestBackfillPageIncludesUncachedFires(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "@yearly", Handler: cluster.Succeed})
	from := time.Date(1971, 1, 1, 0, 0, 0, 0, time.UTC)
	backfill := must(testCluster.Admin.Backfill(t.Context(), "job", admin.BackfillOptions{From: from, Through: from.AddDate(49, 0, 0)}))
	must(testCluster.Admin.Wait(t.Context(), "job", backfill.ID))
	serveCluster(t, testCluster).waitForBody("api/fire?job=job&request="+backfill.ID, `"succeeded":50`)
}

func TestFireEndsWithoutItsDisabledItem(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	testCluster.PutConfig("job", "disabled", "1") // a later edit can end a run that is already open, which has a link
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "job", Cron: "@every 1s", Shards: 2, Handler: cluster.Succeed})
	body := serveCluster(t, testCluster).waitForBody("api/job?job=job", `"reason":"disabled"`)
	page := decodeData[jobPage](t, body)
	i := slices.IndexFunc(page.Job.Fires, func(f recentFire) bool { return f.Reason == "disabled" })
	if i < 0 || !page.Job.Fires[i].State.Final() || page.Items[1].Cells[i].Run != "" {
		t.Errorf("got %s, want an ended fire with no link to a run of item 1", body)
	}
}
