package console

import (
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
)

const instancesPerPage, recentDepartureCount = 100, 10

type instance struct {
	admin.Instance
	// Held is how many items it holds, which differs from Items while they move.
	Held int `json:"held"`
	// The counts of its open runs. Queued ones wait for a resource of the instance, and Waiting ones for a condition.
	runCounts
	// SkewMillis is how far its clock was ahead of the console's when its record last arrived. It is
	// nil until one has.
	SkewMillis *int64    `json:"skew_ms,omitzero"`
	Commands   []command `json:"commands"`
}

// runCounts counts open runs, except those that wait for a retry.
type runCounts struct {
	Running int `json:"running"`
	Waiting int `json:"waiting,omitzero"`
	Queued  int `json:"queued,omitzero"`
}

func (c *runCounts) add(state admin.State, retryAt time.Time) {
	switch {
	case state == admin.Waiting:
		c.Waiting++
	case state != admin.Pending:
		c.Running++
	case retryAt.IsZero():
		c.Queued++
	}
}

// Skew formats SkewMillis.
func (i instance) Skew() string {
	if i.SkewMillis == nil {
		return "not yet known"
	}
	skew := time.Duration(*i.SkewMillis) * time.Millisecond
	if skew < 0 {
		return formatDuration(-skew) + " behind"
	}
	return formatDuration(skew) + " ahead"
}

// IsInService reports whether items may be assigned to the instance.
func (i instance) IsInService() bool {
	return i.Unreadable == "" && !i.Skewed && !i.Draining && !i.Disabled
}

func (v *view) describeInstances(s *snapshot) []instance {
	live, _ := v.client.Instances(v.ctx) // served from the caches, so it cannot fail
	list, byID := make([]instance, len(live)), map[string]*instance{}
	for index, described := range live {
		i := &list[index]
		i.Instance, byID[described.ID] = described, i
		if stored := v.cache.Servers().Instance(i.ID); stored != nil && !stored.FromSnapshot && stored.Unreadable == nil {
			i.SkewMillis = new(stored.Clock.Time().Sub(stored.ObservedAt).Milliseconds())
		}
	}
	for _, j := range s.jobs {
		for holder, count := range j.held {
			if i := byID[holder]; i != nil {
				i.Held += count
			}
		}
		for index := range j.cached.OpenRuns {
			if run := &j.cached.OpenRuns[index]; byID[run.Instance] != nil {
				byID[run.Instance].add(run.State, run.RetryAt)
			}
		}
	}
	return list
}

type instancesPage struct {
	Instances []instance `json:"instances"`
	Paging    paging     `json:"paging"`
	Leader    string     `json:"leader,omitzero"`
	// Disabled names the instances and hosts that are out of service, live or not.
	Disabled []string `json:"disabled,omitempty"`
	// Departures has the newest of DepartureCount or, with the parameter departures=all, all of them.
	Departures     []admin.Departure `json:"departures"`
	DepartureCount int               `json:"departure_count"`
	storageSection
	Warnings []string  `json:"warnings,omitempty"`
	Commands []command `json:"commands"`
	MaxHeld  int       `json:"-"`
}

func (*instancesPage) title() string { return "Instances" }

func buildInstancesPage(p *page) (pageModel, error) {
	shown, at, err := paginate(p, p.snapshot.instances, instancesPerPage)
	m := &instancesPage{
		Instances: shown, Paging: at, Leader: p.snapshot.leader, Disabled: p.snapshot.disabled, Departures: p.snapshot.getDepartures(),
		DepartureCount: len(p.snapshot.getDepartures()), storageSection: p.buildStorageSection(), Warnings: p.getWarnings(), MaxHeld: 1,
	}
	if p.param("departures") != "all" {
		m.Departures = m.Departures[:min(len(m.Departures), recentDepartureCount)]
	}
	for i := range shown {
		shown[i].Commands, m.MaxHeld = p.buildInstanceCommands(shown[i]), max(m.MaxHeld, shown[i].Held)
	}
	for _, name := range m.Disabled {
		m.Commands = append(m.Commands, p.buildEnableCommand(name))
	}
	m.Commands = append(m.Commands, command{"List the instances", p.formatShardjob("instances", ""), p.formatEtcdctl("get", "--prefix", p.view.reg.LiveKey(""))})
	return m, err
}

// InstanceLink returns the URL of a live or departed instance.
func (p *page) InstanceLink(id string) string { return p.Link("instance", "id", id) }

// getWarnings returns the problems of the namespace as a whole.
func (p *page) getWarnings() []string {
	var list []string
	switch s := p.snapshot; {
	case len(s.instances) == 0 && len(s.jobs) > 0:
		list = append(list, "No instance is live, so nothing runs.")
	case len(s.instances) == 0:
	case !slices.ContainsFunc(s.instances, func(i instance) bool { return !i.Disabled }):
		list = append(list, "Every instance is disabled, so nothing runs until one is put back in service.")
	case !slices.ContainsFunc(s.instances, instance.IsInService):
		list = append(list, "No instance is in service, so no item can be assigned.")
	case s.leader == "":
		list = append(list, "There is no leader. Holders continue to run their items, but no item moves.")
	}
	for _, i := range p.snapshot.instances {
		if i.Skewed {
			list = append(list, fmt.Sprintf("The clock of %s is far from the others', so it runs nothing.", i.ID))
		}
	}
	return append(list, p.getEtcdWarnings()...)
}
