package bench

import (
	"context"
	"flag"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

// bulkSize is the number of timers or tasks in one call of a bulk insert.
const bulkSize = 5000

var pendingCount = flag.Int("pending", 100_000, "timers that BenchmarkSet stores in bulk before it measures single calls")

// BenchmarkSet measures the rate at which one process stores timers that are due in a day: first in bulk, and then
// with a call for each. The process also runs the system's handlers.
func BenchmarkSet(b *testing.B) {
	const bulkCallers = 4
	fmt.Println("| system | in bulk, timers a second | one call each, timers a second |")
	for _, system := range queue.Systems {
		b.Run(system.Name, func(b *testing.B) {
			ctx, at := context.Background(), time.Now().Add(24*time.Hour)
			q, err := system.Start(ctx, queue.Config{Endpoints: startStore(b, system.Name).endpoints, Processes: 1, Handler: func(t queue.Timer) {
				b.Errorf("timer %d has fired early", t.Unit)
			}})
			requireNoError(b, err)
			defer q.Close()

			var lastUnit atomic.Int64
			bulkRate := "none"
			if q.SetBatch != nil {
				bulkRate = measureRate(b, bulkCallers, func() (int, error) {
					first := int(lastUnit.Add(bulkSize)) - bulkSize
					timers := make([]queue.Timer, max(0, min(bulkSize, *pendingCount-first)))
					for i := range timers {
						timers[i] = queue.NewTimer(first+i, at)
					}
					if len(timers) == 0 {
						return 0, nil
					}
					return len(timers), q.SetBatch(ctx, timers)
				})
			}
			deadline := time.Now().Add(min(*length, 5*time.Second))
			singleRate := measureRate(b, load.TimerCallers, func() (int, error) {
				if time.Now().After(deadline) {
					return 0, nil
				}
				return 1, q.Set(ctx, queue.NewTimer(int(lastUnit.Add(1)), at))
			})
			fmt.Printf("| %s | %s | %s |\n", system.Name, bulkRate, singleRate)
			b.ReportMetric(0, "ns/op")
		})
	}
}

// measureRate calls store from callerCount goroutines until it returns 0, and formats the sum of its results per second.
func measureRate(b *testing.B, callerCount int, store func() (int, error)) string {
	var total atomic.Int64
	var callers sync.WaitGroup
	startedAt := time.Now()
	for range callerCount {
		callers.Go(func() {
			for {
				count, err := store()
				if err != nil {
					b.Error(err)
				}
				if err != nil || count == 0 {
					return
				}
				total.Add(int64(count))
			}
		})
	}
	callers.Wait()
	return fmt.Sprintf("%.0f", float64(total.Load())/time.Since(startedAt).Seconds())
}
