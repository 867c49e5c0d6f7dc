package simulation

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/sharding"
)

// startRouters returns a router for each continuous job, by job name.
func (c *cluster) startRouters() map[string]*admin.Router {
	routers := map[string]*admin.Router{}
	for _, job := range c.jobs {
		if job.Continuous {
			router, err := c.admin.NewRouter(c.t.Context(), job.Name)
			if err != nil {
				c.t.Fatal(err)
			}
			routers[job.Name] = router
		}
	}
	return routers
}

// waitUntilRouted waits until router leads to the running handler of each item of job.
func (c *cluster) waitUntilRouted(job string, router *admin.Router) {
	status, err := c.admin.Status(c.t.Context(), job)
	if err != nil {
		c.t.Fatal(err)
	}
	for item := range status.Count {
		key := 0
		for sharding.FindItem(strconv.Itoa(key), status.Count) != item {
			key++
		}
		c.waitUntil(fmt.Sprintf("item %d of %s is routed", item, job), func() error {
			owner, exists := router.Lookup(strconv.Itoa(key))
			isOwner := func(a *journal.Attempt) bool {
				return a.Job == job && a.Item == item && !a.HasEnded() && a.Instance == owner.Instance && a.Token == owner.Token
			}
			if !exists || !slices.ContainsFunc(c.listRunning(), func(p *process) bool { return slices.ContainsFunc(p.replayJournal().Attempts, isOwner) }) {
				return fmt.Errorf("the owner %+v does not run the item", owner)
			}
			return nil
		})
	}
}
