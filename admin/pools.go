package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ErrNoPool means that no live instance declares a pool, no job uses it, and no operator has set its size.
var ErrNoPool = errors.New("no such pool")

// Pool is a limit on the concurrent handlers of the jobs that name it.
type Pool struct {
	Name string `json:"name"`
	// Size is the operator's size if Overridden is set, and otherwise the smallest in Declared. It is zero if the
	// pool has neither.
	Size       int  `json:"size"`
	Overridden bool `json:"overridden,omitzero"`
	// Declared has the size that each live instance declares, by instance id.
	Declared map[string]int `json:"declared,omitempty"`
	// InUse counts the permits that are held. It exceeds Size after a decrease, until enough handlers have returned.
	InUse int `json:"in_use"`
	// Waiting counts the runs that wait for a permit.
	Waiting int `json:"waiting"`
	// Jobs lists the jobs that use the pool, sorted.
	Jobs []string `json:"jobs,omitempty"`
	// Refused lists the invalid and unknown keys under pools/<name>/, which change nothing.
	Refused []Refusal `json:"refused,omitempty"`
}

// Pools returns every pool, sorted by name. It reads the items of the jobs that use one.
func (c *Client) Pools(ctx context.Context) ([]Pool, error) {
	settings, jobs, err := c.readPools(ctx)
	if err != nil {
		return nil, err
	}
	pools := make([]Pool, 0, len(settings))
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		stored := settings[name]
		pool := Pool{Name: name, Size: stored.GetSize(), Overridden: stored.Override != 0, Declared: stored.Declared}
		for _, refusal := range stored.Refused {
			pool.Refused = append(pool.Refused, newPoolRefusal(stored, refusal))
		}
		if err := c.readPoolUsage(ctx, &pool, jobs[name]); err != nil {
			return nil, fmt.Errorf("pool %q: %w", name, err)
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

// readPools returns the settings and the jobs of every pool, by name.
func (c *Client) readPools(ctx context.Context) (map[string]*registry.PoolSettings, map[string][]*registry.Job, error) {
	reg := c.registry()
	cache, err := c.reader().ReadAllJobs(ctx)
	if err != nil {
		return nil, nil, err
	}
	kvs, err := c.reader().ReadPrefix(ctx, reg.PoolsKey())
	if err != nil {
		return nil, nil, err
	}
	settings, jobs := reg.MergePools(cache.Servers(), kvs), map[string][]*registry.Job{}
	for _, job := range cache.Jobs() {
		if job.Active == nil || job.Deleted() {
			continue
		}
		if name := job.Active.GetPool(); name != "" {
			if jobs[name] = append(jobs[name], job); settings[name] == nil {
				settings[name] = &registry.PoolSettings{}
			}
		}
	}
	return settings, jobs, nil
}

func (c *Client) readPoolUsage(ctx context.Context, pool *Pool, jobs []*registry.Job) (err error) {
	const jobsPerRead = 32 // bounds the items in memory
	waitReason := record.WaitingForPermit + record.WaitingForPool + pool.Name
	for chunk := range slices.Chunk(jobs, jobsPerRead) {
		for _, job := range chunk {
			pool.Jobs = append(pool.Jobs, job.Name)
		}
		itemsByJob, err := c.reader().ReadItemsOfJobs(ctx, chunk)
		if err != nil {
			return err
		}
		for _, items := range itemsByJob {
			for _, it := range items {
				for _, run := range it.Open {
					if it.Alive && run.Waiting == waitReason {
						pool.Waiting++
					}
				}
			}
		}
	}
	pool.InUse, err = c.reader().CountPoolContenders(ctx, pool.Name)
	if pool.InUse > pool.Size && pool.Waiting > 0 {
		pool.InUse-- // the last contender is the first waiter
	}
	return err
}

// SetPoolSize overrides the size that instances declare for a pool, through every restart and deploy. A decrease
// cancels no handler. It returns [ErrNoPool] for an unknown name.
func (c *Client) SetPoolSize(ctx context.Context, pool string, size int) error {
	if err := jobconfig.CheckPool(pool, size); err != nil {
		return err
	}
	return c.storePoolSize(ctx, pool, size)
}

// ResetPoolSize deletes the operator's size of a pool, and any mistyped key of it, so that the declared size applies
// again.
func (c *Client) ResetPoolSize(ctx context.Context, pool string) error {
	return c.storePoolSize(ctx, pool, 0)
}

func (c *Client) storePoolSize(ctx context.Context, pool string, size int) error {
	settings, _, err := c.readPools(ctx)
	if err != nil {
		return err
	}
	if settings[pool] == nil {
		known := strings.Join(slices.Sorted(maps.Keys(settings)), ", ")
		return fmt.Errorf("pool %q: %w; the namespace has [%s]", record.TruncateText(pool, 50), ErrNoPool, known)
	}
	return c.registry().SetPoolSize(ctx, pool, size)
}
