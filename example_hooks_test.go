package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/standalone"
)

// BeforeFire and AfterFire are called once for each fire, however many instances share its items.
func ExampleJob_hooks() {
	triggerOnTwoInstances(shardjob.Job{
		Name:   "statements",
		Shards: 4,
		BeforeFire: func(_ context.Context, fire shardjob.Fire) error {
			fmt.Println("open the batch for", fire.Count, "items")
			return nil
		},
		Handler: func(_ context.Context, s *shardjob.Shard) error {
			if s.Item == 2 {
				return errors.New("the bank is closed")
			}
			return nil
		},
		AfterFire: func(_ context.Context, _ shardjob.Fire, outcome shardjob.Outcome) error {
			fmt.Printf("close the batch: %s, with %d done (%s)\n", outcome.State, outcome.Succeeded, outcome.Message)
			return nil
		},
	})
	// Output:
	// open the batch for 4 items
	// close the batch: failed, with 3 done (item 2: the bank is closed)
}

// MaxConcurrent limits the use of a resource that all instances share.
func ExampleJob_maxConcurrent() {
	var connections, refused atomic.Int64
	outcome := triggerOnTwoInstances(shardjob.Job{
		Name:          "export",
		Shards:        12,
		MaxConcurrent: 2,
		Handler: func(context.Context, *shardjob.Shard) error {
			defer connections.Add(-1)
			if connections.Add(1) > 2 {
				refused.Add(1)
			}
			time.Sleep(5 * time.Millisecond) // the export
			return nil
		},
	})
	fmt.Println(outcome.Tally[admin.Succeeded], "items done,", refused.Load(), "connections refused")
	// Output: 12 items done, 0 connections refused
}

// triggerOnTwoInstances runs one fire of a job on an embedded etcd, and then drains the instances.
func triggerOnTwoInstances(job shardjob.Job) admin.Outcome {
	exitOnError := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "example")
	exitOnError(err)
	defer os.RemoveAll(dir)
	logger := slog.New(slog.DiscardHandler)
	etcd, err := standalone.Start(context.Background(), standalone.Config{Dir: dir, Logger: logger, UnsafeNoFsync: true})
	exitOnError(err)
	defer etcd.Close()

	for range 2 {
		sched, err := shardjob.New(shardjob.Config{Etcd: etcd.Client(), Namespace: "example", Logger: logger})
		exitOnError(err)
		exitOnError(sched.Register(job))
		ctx, stop := context.WithCancel(context.Background())
		done := make(chan error)
		go func() { done <- sched.Run(ctx) }()
		defer func() { stop(); exitOnError(<-done) }()
		for sched.Ready() != nil {
			time.Sleep(10 * time.Millisecond)
		}
	}
	client, err := admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "example"})
	exitOnError(err)
	request, err := client.Trigger(context.Background(), job.Name, admin.TriggerOptions{})
	exitOnError(err)
	outcome, err := client.Wait(context.Background(), job.Name, request.ID)
	exitOnError(err)
	return outcome
}
