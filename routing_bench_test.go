package shardjob_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

// BenchmarkRouting has 10,000 continuous items on 10 instances, and 100 routers with an etcd connection each.
func BenchmarkRouting(b *testing.B) {
	const itemCount, instanceCount, routerCount = 10_000, 10, 100
	c := cluster.New(b)
	type handlerStart struct {
		token int64
		time  time.Time
	}
	var mu sync.Mutex
	starts := make([]handlerStart, itemCount)
	job := shardjob.Job{Name: "job", Shards: itemCount, Continuous: true, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		mu.Lock()
		starts[s.Item] = handlerStart{s.Token, time.Now()}
		mu.Unlock()
		return blockUntilCancelled(ctx, s)
	}}
	var instances []*shardjobtest.Instance
	for range instanceCount {
		instances = append(instances, c.Start(shardjob.Config{Address: "10.0.0.1:80", Weight: 100}, job))
	}
	var routers []*admin.Router
	for range routerCount {
		client := c.Must(admin.New(admin.Config{Etcd: testbed.Dial(b, c.ClientConfig), Namespace: c.Admin.Namespace()}))
		routers = append(routers, c.Must(client.NewRouter(c.Ctx, "job")))
	}
	keys := findItemKeys(itemCount)
	waitForRoutes(b, routers[0], "job", itemCount, instances...)

	b.Run("Lookup", func(b *testing.B) {
		b.ReportAllocs()
		for index := 0; b.Loop(); index++ {
			routers[0].Lookup(keys[index%itemCount])
		}
	})
	b.Run("Holds", func(b *testing.B) {
		b.ReportAllocs()
		for index := 0; b.Loop(); index++ {
			instances[0].Holds("job", keys[index%itemCount])
		}
	})
	// Each iteration disables an instance, which moves its items. The lag of an item is from the start of its new
	// handler until a router returns the new owner. Each router samples up to 10 items.
	measureMoves := func(b *testing.B, source *shardjobtest.Instance, movedCount int) {
		var lags []time.Duration
		waitForNewOwner := func(router *admin.Router, key string) {
			owner, err := router.Wait(c.Ctx, key)
			for ; err == nil && owner.Instance == source.ID; owner, err = router.Wait(c.Ctx, key) {
				time.Sleep(10 * time.Millisecond)
			}
			mu.Lock()
			defer mu.Unlock()
			if last := starts[owner.Item]; err != nil {
				b.Error(err)
			} else if last.token == owner.Token {
				lags = append(lags, time.Since(last.time))
			} else { // the route arrived before the handler was scheduled
				lags = append(lags, 0)
			}
		}
		for b.Loop() {
			var moving []string
			testbed.WaitUntil(b, "every router to know the instance's items", func() bool {
				moving = slices.DeleteFunc(slices.Clone(keys), func(key string) bool { _, isHeld := source.Holds("job", key); return !isHeld })
				return len(moving) >= movedCount && !slices.ContainsFunc(routers, func(router *admin.Router) bool {
					return slices.ContainsFunc(moving, func(key string) bool { owner, _ := router.Lookup(key); return owner.Instance != source.ID })
				})
			})
			var waiters sync.WaitGroup
			for sample := range max(len(moving), routerCount) {
				waiters.Go(func() { waitForNewOwner(routers[sample%routerCount], moving[sample%len(moving)]) })
			}
			c.PutKey("servers/disabled/"+source.ID, "true")
			waiters.Wait()
			c.PutKey("servers/disabled/"+source.ID, "false")
		}
		slices.Sort(lags)
		b.ReportMetric(float64(lags[len(lags)/2].Microseconds())/1000, "median-lag-ms")
		b.ReportMetric(float64(lags[len(lags)-1].Microseconds())/1000, "max-lag-ms")
	}
	b.Run("Move1000Items", func(b *testing.B) { measureMoves(b, instances[0], itemCount/instanceCount) })
	b.Run("Move10Items", func(b *testing.B) {
		small := c.Start(shardjob.Config{Address: "10.0.0.1:80", Weight: 1}, job)
		measureMoves(b, small, 9) // its share is 9.99 items
	})
}
