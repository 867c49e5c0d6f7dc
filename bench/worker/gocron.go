package main

import (
	"context"
	"errors"
	"log"
	"sync/atomic"
	"time"

	"github.com/go-co-op/gocron/v2"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

// elector caches the leadership in memory, which is the lower bound on the cost of an etcd elector.
type elector struct{ leading atomic.Bool }

var errFollower = errors.New("not the leader")

func (e *elector) IsLeader(context.Context) error {
	if e.leading.Load() {
		return nil
	}
	return errFollower
}

// runGocron runs everything on the leader, and records nothing.
func runGocron(ctx context.Context, l load.Load, work handler) error {
	etcd, err := queue.DialEtcd(l.Endpoints)
	if err != nil {
		return err
	}
	session, err := concurrency.NewSession(etcd, concurrency.WithTTL(10))
	if err != nil {
		return err
	}
	var e elector
	go func() {
		if err := concurrency.NewElection(session, "/leader").Campaign(ctx, ""); err != nil {
			log.Fatal(err)
		}
		e.leading.Store(true)
	}()
	sched, err := gocron.NewScheduler(gocron.WithDistributedElector(&e))
	for unit := 0; err == nil && unit < l.Units; unit++ {
		_, err = sched.NewJob(gocron.CronJob(l.Cron(), true), gocron.NewTask(func() { work(unit, l.GetLastFire(time.Now())) }))
	}
	if err == nil {
		sched.Start()
	}
	return err
}
