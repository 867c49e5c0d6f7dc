// Zipfworker is one instance of the placement benchmark. Its job fires every second, and each item's handler takes a
// time that follows Zipf's law. Ten times a second it prints the total time of its handlers so far, in nanoseconds.
// SIGUSR1 shifts the hot spot.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"math"
	"math/rand/v2"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/sharding"
)

const (
	// longestWork is the mean time of the item with rank 0. At this exponent, that is 6.5% of the time of 1,000 items.
	longestWork = 600 * time.Millisecond
	exponent    = 0.8
	// noise is the largest deviation of one call from its item's mean.
	noise = 0.2
	// When the hot spot shifts, the first hotSpotSize ranks trade places with those from shiftedRank on.
	hotSpotSize, shiftedRank = 10, 500
)

func main() {
	endpoint := flag.String("endpoint", "", "address of etcd")
	strategy := flag.String("strategy", "", "Placement.Strategy")
	itemCount := flag.Int("items", 1000, "Job.Shards")
	flag.Parse()

	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{*endpoint}})
	if err != nil {
		log.Fatal(err)
	}
	slog.SetLogLoggerLevel(slog.LevelWarn)
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: "bench", History: 10})
	if err != nil {
		log.Fatal(err)
	}
	shifted, _ := signal.NotifyContext(context.Background(), syscall.SIGUSR1) // it lasts until the process exits
	var busyTime atomic.Int64
	ranks := rand.New(rand.NewPCG(1, 0)).Perm(*itemCount)
	err = sched.Register(shardjob.Job{
		Name: "zipf", Cron: "* * * * * *", Shards: *itemCount, Placement: sharding.Placement{Strategy: *strategy},
		Handler: func(_ context.Context, s *shardjob.Shard) error {
			startTime := time.Now()
			time.Sleep(drawWork(ranks[s.Item], shifted.Err() != nil))
			busyTime.Add(int64(time.Since(startTime)))
			return nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for range time.Tick(100 * time.Millisecond) {
			fmt.Println(busyTime.Load())
		}
	}()
	log.Fatal(sched.Run(context.Background()))
}

// drawWork returns the time of one call of the item with the initial rank.
func drawWork(rank int, isShifted bool) time.Duration {
	if isShifted && rank < hotSpotSize {
		rank += shiftedRank
	} else if isShifted && rank >= shiftedRank && rank < shiftedRank+hotSpotSize {
		rank -= shiftedRank
	}
	return time.Duration(float64(longestWork) * math.Pow(float64(rank+1), -exponent) * (1 + noise*(2*rand.Float64()-1)))
}
