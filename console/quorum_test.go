package console

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow"
)

func TestPagesShowTheLastStateAndTheCauseWithoutAQuorum(t *testing.T) {
	t.Parallel()
	etcd := testbed.StartCluster(t, testbed.Options{Members: 3})
	c := cluster.NewOn(t, etcd.NewClient(t), "billing")
	in := c.Prepare(shardjob.Config{InstanceID: "a", Pools: map[string]int{"warehouse": 2}}, shardjob.Job{Name: "export", Pool: "warehouse", Handler: cluster.Succeed})
	checkNoError(t, workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "one", Handler: cluster.Succeed}}}))
	in.Start(t.Context())
	outcome := c.Trigger("export", admin.TriggerOptions{})
	c.Trigger("flow", admin.TriggerOptions{})
	c.Must(c.Admin.Silence(admin.WithReason(c.Ctx, "maintenance"), "export", time.Hour))
	checkNoError(t, in.Stop())

	client := etcd.NewClient(t)
	s := serve(t, Config{Etcd: client, Namespaces: []string{"billing"}})
	s.waitForBody("api/instances", `"cause":"stopped"`, `"connected":true`)
	leader := etcd.WaitForLeader()
	testbed.WaitUntil(t, "three healthy members", func() bool {
		_, body := s.get("etcd")
		return strings.Count(body, `class="badge healthy"`) == 3 && strings.Contains(body, leader.Name+` <span class="tag leader">`)
	})

	survivor, first, second := etcd.Members[0], etcd.Members[1], etcd.Members[2]
	first.Kill()
	s.waitForBody("jobs", "etcd needs 2 of its 3 members. The console cannot reach "+first.Name+".")
	second.Kill()
	// This page reads from etcd, which the request must not wait for beyond the detection of the outage.
	if status, body := s.get("job?job=export"); status != http.StatusOK || !strings.Contains(body, "Items by fires") {
		t.Errorf("the first page of the outage has the status %d: %s", status, body)
	}
	cause := "which takes 2 of the 3 members. The console cannot reach " + first.Name + " or " + second.Name + "."
	s.waitForBody("etcd", cause, `class="badge no_leader"`, `class="badge unreachable"`, survivor.Endpoint)

	// A request waits only for a read that it has queued, so one that queues none has answered at once.
	view := must(s.getView("billing"))
	for path, expected := range map[string]string{
		"jobs": "export", "job?job=export": "Items by fires", "fire?job=export&request=" + outcome.ID: "1 succeeded", "workflow?job=flow": "flow",
		"instances": "clean stop", "instance?id=a": "departed", "pools": "warehouse", "deadlines": "No job has", "silences": "maintenance", "audit": "trigger",
	} {
		if _, body := s.get(path); checkContainsAll(body, []string{expected, "etcd has no quorum.", cause, "shows the state of"}) != nil {
			t.Errorf("%s lacks %q or the cause: %s", path, expected, body)
		}
		var response struct{ Etcd connectionStatus }
		_, body := s.get("api/" + path)
		if checkNoError(t, json.Unmarshal([]byte(body), &response)); response.Etcd.Connected || !response.Etcd.NoQuorum || response.Etcd.AsOf.IsZero() {
			t.Errorf("api/%s has the connection status %+v", path, response.Etcd)
		}
	}
	view.workflows.mu.Lock()
	for key, entry := range view.workflows.entries {
		if entry.pending != nil || entry.loaded {
			t.Errorf("the workflow run %q was read during the outage", key)
		}
	}
	view.workflows.mu.Unlock()

	late := serve(t, Config{Etcd: etcd.NewClient(t), Namespaces: []string{"billing"}})
	late.waitForBody("jobs", "etcd has no quorum.", "has not yet loaded")
	late.waitForBody("etcd", `class="badge no_leader"`)

	first.Restart()
	s.waitForBody("api/workflow?job=flow", `"connected":true`, `"steps":[{`)
	late.waitForBody("api/jobs", `"connected":true`, "export")
}
