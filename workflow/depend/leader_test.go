package depend_test

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/workflow/depend"
)

func TestALeaderWithoutTheExtensionTrimsWaitsAndSummarizesSuccesses(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *testCluster) {
		countKeys := func(prefix string) int64 {
			resp, err := c.Etcd.Get(c.Ctx, "/shardjob/"+c.Namespace+"/"+prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
			c.RequireNoError(err)
			return resp.Count
		}
		config := shardjob.Config{HistoryAge: 5 * time.Second}
		c.startInstance(config, nil, shardjob.Job{Name: "up"})
		testbed.WaitUntil(t, "the first instance to lead", func() bool { return countKeys("leader/") == 1 })
		c.startInstance(config, rules{"down": {Condition: depend.On("up")}}, shardjob.Job{Name: "down"})

		down := c.submitTrigger("down", marchDate(1, 0))
		testbed.WaitUntil(t, "the start of the wait to be stored", func() bool { return countKeys("execution/down/waits/") == 1 })
		c.submitTrigger("up", marchDate(1, 0))
		c.RequireOutcome(down, admin.Succeeded)
		c.RequireOutcome(c.submitTrigger("up", marchDate(2, 0)), admin.Succeeded)
		testbed.WaitUntil(t, "the wait to be trimmed, and the ledger of up to be summarized", func() bool {
			return countKeys("execution/down/waits/") == 0 && countKeys("execution/up/successes") == 1
		})
		c.RequireOutcome(c.submitTrigger("down", marchDate(1, 0)), admin.Succeeded)
	})
}
