package compat_test

import (
	"encoding/json"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func formatAnnotationsFlag(t *testing.T, annotations map[string]string) string {
	return "-annotations=" + string(must(json.Marshal(annotations))(t))
}

func (c *mixedCluster) waitForOutput(id, text string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, id+" to log "+text, func() bool { return strings.Contains(c.FindWorker(id).Output(), text) })
}

// The leader is always the release, which does not know the setting.
func TestOnlyCapableInstancesRunAJobUnderTheLeaderOfTheRelease(t *testing.T) {
	c := newMixedCluster(t)
	const setting = "shardjob/future"
	extended := formatAnnotationsFlag(t, map[string]string{record.AnnotationRequires: "future", setting: "on"})
	hasSetting := func() bool { return c.Must(c.Admin.Job(c.Ctx, "counter")).Settings.Annotations[setting] == "on" }
	c.startWorker(c.released, "leader", "-no-jobs")
	c.waitForLeader("leader")

	// A majority does not apply the setting while an instance of the release may hold items.
	c.startWorker(c.released, "old-1")
	c.waitForFireOn("old-1")
	c.startWorker(c.current, "new-1", extended)
	c.startWorker(c.current, "new-2", extended)
	c.waitForOutput("new-2", "shardjob/capability/future, which is missing on instance old-1")
	c.waitForFireOn("new-1", "new-2", "old-1")
	if hasSetting() {
		t.Fatal("the setting is in force while old-1 runs the job")
	}
	c.StopWorkers("old-1")
	testbed.WaitUntil(t, "the setting to be in force", hasSetting)
	appliedRevision := c.Must(c.Etcd.Get(c.Ctx, "any")).Header.Revision

	// With the new instances frozen, only the release's config reconciler can apply the edit. Its leader ends the
	// count.
	c.startWorker(c.released, "old-2")
	thawFirst, thawSecond := c.FindWorker("new-1").Freeze(), c.FindWorker("new-2").Freeze()
	c.RequireNoError(c.Admin.SetShards(c.Ctx, "stateless", 3))
	testbed.WaitUntil(t, "old-2 to apply the edit", func() bool { return c.Must(c.Admin.Job(c.Ctx, "stateless")).Settings.Shards == 3 })
	thawFirst()
	thawSecond()
	c.waitForCount(3)
	c.waitForFireOn("new-1", "new-2")
	activeKey := c.Key("config/stateless/active")
	for revision := int64(0); revision == 0 || revision > appliedRevision; {
		stored := c.Must(c.Etcd.Get(c.Ctx, activeKey, clientv3.WithRev(revision))).Kvs[0]
		if revision = stored.ModRevision - 1; !strings.Contains(string(stored.Value), `"`+setting+`":"on"`) {
			t.Errorf("the release erased the setting: %s", stored.Value)
		}
	}
	c.StopWorkers("new-1")
	c.waitForFireOn("new-2")
	if output := c.FindWorker("old-2").Stdout(); output != "" {
		t.Fatalf("old-2 ran the job without the capability: %s", output)
	}

	// A rollback restores the old settings once the release has the majority.
	c.StopWorkers("new-2")
	c.waitForFireOn("old-2")
	if hasSetting() {
		t.Error("the setting is still in force after the rollback")
	}
	c.StopWorkers("old-2")
	c.checkExactlyOnce()
}

func TestTheIncumbentTaskKeepsAJobUnderTheLeaderOfTheRelease(t *testing.T) {
	c := newMixedCluster(t)
	c.startWorker(c.released, "leader", "-no-jobs")
	c.waitForLeader("leader")
	c.startWorker(c.current, "a", formatAnnotationsFlag(t, map[string]string{record.AnnotationTask: "aaaa"}))
	c.waitForFireOn("a")
	c.startWorker(c.current, "b", formatAnnotationsFlag(t, map[string]string{record.AnnotationTask: "bbbb"}))
	c.waitForOutput("b", "does not run the job")
	c.waitForFireOn("a")
	if output := c.FindWorker("b").Stdout(); output != "" {
		t.Fatalf("b ran the incumbent's job: %s", output)
	}
	c.StopWorkers("a")
	c.waitForFireOn("b")
	c.StopWorkers("b")
	c.checkExactlyOnce()
}
