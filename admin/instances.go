package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Instance is a live scheduler.
type Instance struct {
	ID      string            `json:"id"`
	Host    string            `json:"host"`
	PID     int               `json:"pid"`
	Labels  map[string]string `json:"labels,omitempty"`
	Weight  int               `json:"weight"`
	Started time.Time         `json:"started"`
	Leader  bool              `json:"leader"`
	// Jobs is how many it has registered, and Items how many are assigned to it.
	Jobs  int `json:"jobs"`
	Items int `json:"items"`

	Draining bool `json:"draining,omitzero"`
	Disabled bool `json:"disabled,omitzero"`
	// Clock is the wall-clock time of its last heartbeat, which it writes about every 10 s. Skewed is set if that
	// clock is far from the other instances', so that it runs nothing.
	Clock  time.Time `json:"clock"`
	Skewed bool      `json:"skewed,omitzero"`
	// Stuck lists, by job, the items whose cancelled handlers have not returned.
	Stuck map[string][]int `json:"stuck,omitempty"`
	// Address is where it receives routed requests.
	Address string `json:"address,omitzero"`
	// LogURL is where it serves its logs. Empty: it does not.
	LogURL string `json:"log_url,omitzero"`
	// Unreadable says why its record cannot be read; it then gets no new items.
	Unreadable string `json:"unreadable,omitzero"`
}

// Instances returns the live instances, sorted by id.
func (c *Client) Instances(ctx context.Context) ([]Instance, error) {
	cache, leader, err := c.reader().ReadInstances(ctx)
	if cache == nil {
		return nil, err
	}
	return newInstances(cache, leader), err
}

// Disabled returns the instances and hosts that are out of service, live or not.
func (c *Client) Disabled(ctx context.Context) ([]string, error) {
	servers, err := c.registry().ReadServers(ctx)
	if err != nil {
		return nil, err
	}
	return servers.Disabled, nil
}

func newInstances(cache *registry.Cache, leader string) []Instance {
	assignedCounts := map[string]int{}
	for _, job := range cache.Jobs() {
		if job.Assignment != nil {
			for id, items := range job.Assignment.Items.All {
				assignedCounts[id] += len(items)
			}
		}
	}
	instances := []Instance{}
	for _, i := range cache.Servers().Instances {
		instance := Instance{
			ID: i.ID, Host: i.Host, PID: i.PID, Labels: i.Labels, Weight: max(i.Weight, 1), Started: i.Started.Time(), Leader: i.ID == leader,
			Jobs: i.Jobs, Items: assignedCounts[i.ID], Draining: i.Draining, Disabled: i.Disabled, Clock: i.Clock.Time(), Skewed: i.Skewed, LogURL: i.LogURL,
			Address: i.Address,
		}
		for job, items := range i.Stuck {
			if instance.Stuck == nil {
				instance.Stuck = map[string][]int{}
			}
			instance.Stuck[job] = items
		}
		if i.Unreadable != nil {
			instance.Unreadable = i.Unreadable.Error()
		}
		instances = append(instances, instance)
	}
	return instances
}

// Disable takes an instance, or every instance on a host, out of service: its runs finish and its
// items move. It lasts until Enable, and the name need not be live.
func (c *Client) Disable(ctx context.Context, instanceOrHost string) error {
	if instanceOrHost == "" || len(instanceOrHost) > 255 || strings.ContainsAny(instanceOrHost, "/ \t\r\n") {
		return fmt.Errorf("%q is not the name of an instance or a host", record.TruncateText(instanceOrHost, 100))
	}
	return c.registry().SetDisabled(ctx, instanceOrHost, true)
}

// Enable undoes Disable.
func (c *Client) Enable(ctx context.Context, instanceOrHost string) error {
	servers, err := c.registry().ReadServers(ctx)
	for i := 0; err == nil && i < len(servers.Disabled); i++ {
		if name := servers.Disabled[i]; strings.EqualFold(name, instanceOrHost) { // host names are case-insensitive
			err = c.registry().SetDisabled(ctx, name, false)
		}
	}
	return err
}

// Shutdown tells an instance to drain and stop. Its Run then returns shardjob.ErrShutdown.
func (c *Client) Shutdown(ctx context.Context, instance string) error {
	servers, err := c.registry().ReadServers(ctx)
	if err != nil {
		return err
	}
	if servers.Instance(instance) == nil {
		return fmt.Errorf("instance %q: %w", instance, ErrNoInstance)
	}
	return c.registry().Shutdown(ctx, instance)
}
