package failover_test

import (
	"context"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

func TestADrainThatCannotStoreAResultLogsItAndTheRunIsRecovered(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	gate := c.NewGate()
	job := c.NewManualJob("job", 1, gate.Wait)
	a := c.StartFaulty(cluster.FaultyConfig{InstanceID: "a"}, job)
	request := c.SendTrigger("job", admin.TriggerOptions{})
	c.WaitForAttempts("job", 1)
	a.Intercept(func(call cluster.RPC, send func() error) error {
		if call.Puts("commits/") {
			return context.DeadlineExceeded
		}
		return send()
	})
	gate.Open()
	a.Stop()
	a.WaitForLog(journal.EtcdTimeoutMessage)

	c.StartInstance("b", job)
	c.RequireOutcome(request, admin.Succeeded)
	if attempts := c.Attempts(); len(attempts) != 2 || !attempts[1].Recovered {
		t.Errorf("the attempts are %v, expected one recovery", attempts)
	}
}
