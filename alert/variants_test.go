package alert_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// waitForPositions waits until the namespace has exactly count follower positions.
func (c *testCluster) waitForPositions(count int64) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the number of positions", func() bool { return c.CountKeys("followers/") == count })
}

func (c *testCluster) waitForPendingAlert(job string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the pending alert", func() bool {
		state := c.readKey("following/alert-oncall/notes/" + job)
		return strings.Contains(state, `"held"`) && strings.Contains(state, `"sent"`)
	})
}

func TestRoutesWithOneNameAndOtherJobsBothAlert(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("pay", 1), newParameterizedJob("ship", 1))
	payRoute, shipRoute := alert.Route{Name: "oncall", To: c, Jobs: []string{"pay*"}}, alert.Route{Name: "oncall", To: c, Jobs: []string{"ship*"}}
	c.startRoutes(c.Admin, payRoute)
	stopShip := c.startRoutes(c.Admin, shipRoute)
	c.waitForPositions(2)
	c.triggerJob("pay", "boom")
	c.triggerJob("ship", "boom")
	c.waitForAlerts("pay failure 1", "ship failure 1")

	// A stopped route keeps its position while the other one advances.
	stopShip()
	c.triggerJob("ship", "")
	c.triggerJob("pay", "")
	c.waitForAlerts("pay failure 1", "ship failure 1", "pay recovery 1")
	stopShip = c.startRoutes(c.Admin, shipRoute)
	c.waitForAlerts("pay failure 1", "ship failure 1", "pay recovery 1", "ship recovery 1")

	stopShip()
	if err := c.Admin.Unfollow(t.Context(), "", "alert-oncall"); err != nil {
		t.Fatal(err)
	}
	c.waitForPositions(1)
	if err := c.Admin.Unfollow(t.Context(), "", "alert-oncall"); !errors.Is(err, admin.ErrFollowing) {
		t.Errorf("got %v, want ErrFollowing", err)
	}
}

func TestRoutesWithOneNameAndOtherRecipientsBothAlert(t *testing.T) {
	c := newTestCluster(t)
	server := testbed.StartSMTPMock(t, func(string) string { return "" })
	c.StartInstance("", newParameterizedJob("job", 1))
	for _, address := range []string{"pay@example.com", "ship@example.com"} {
		c.startRoutes(c.Admin, alert.Route{Name: "oncall", To: newMailReceiver(t, server.Host, server.Port, address)})
	}
	c.waitForPositions(2)
	c.triggerJob("job", "boom")
	testbed.WaitUntil(t, "both mails", func() bool {
		return len(server.Messages("pay@example.com")) == 1 && len(server.Messages("ship@example.com")) == 1
	})
}

func TestAnEditedRouteKeepsItsPositionAndPendingAlerts(t *testing.T) {
	for _, mode := range []string{"restart", "rolling"} {
		t.Run(mode, func(t *testing.T) {
			c := newTestCluster(t)
			c.StartInstance("", newParameterizedJob("pay", 1), newParameterizedJob("ship", 1))
			stopOld := c.startRoutes(c.Admin, alert.Route{Name: "oncall", To: c, Jobs: []string{"pay"}})
			c.triggerJob("pay", "first")
			c.waitForAlerts("pay failure 1")
			c.triggerJob("pay", "second")
			c.waitForPendingAlert("pay")
			edited := alert.Route{Name: "oncall", To: c, Jobs: []string{"ship", "pay"}}
			if mode == "rolling" {
				c.startRoutes(c.Admin, edited)
				c.waitForPositions(2)
			}
			stopOld()
			c.triggerJob("pay", "third")
			if mode == "restart" {
				c.startRoutes(c.Admin, edited)
			}
			c.triggerJob("ship", "boom")
			c.waitForAlerts("pay failure 1", "ship failure 1")
			c.triggerJob("pay", "")
			c.waitForAlerts("pay failure 1", "ship failure 1", "pay failure 2", "pay recovery 1")
			c.waitForPositions(1)
		})
	}
}

// Format version 1 has a position and notes under the route's name, and no definition.
func TestStateWithoutADefinitionIsSplitBetweenRoutes(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("pay", 1), newParameterizedJob("ship", 1))
	shipRoute := alert.Route{Name: "oncall", To: c, Jobs: []string{"ship"}}
	stop := c.startRoutes(c.Admin, shipRoute)
	c.triggerJob("ship", "first")
	c.waitForAlerts("ship failure 1")
	c.triggerJob("ship", "second")
	c.waitForPendingAlert("ship")
	stop()
	if _, err := c.Etcd.Delete(t.Context(), c.Key("following/alert-oncall/variants")); err != nil {
		t.Fatal(err)
	}
	c.triggerJob("pay", "while no route runs")

	c.startRoutes(c.Admin, alert.Route{Name: "oncall", To: c, Jobs: []string{"pay"}})
	c.waitForAlerts("ship failure 1", "pay failure 1")
	c.startRoutes(c.Admin, shipRoute)
	c.waitForPositions(2)
	c.triggerJob("pay", "")
	testbed.WaitUntil(t, "the copied state to be deleted", func() bool { return c.readKey("following/alert-oncall/notes/ship") == "" })
	c.triggerJob("ship", "")
	c.waitForAlerts("ship failure 1", "pay failure 1", "pay recovery 1", "ship failure 1", "ship recovery 1")
}
