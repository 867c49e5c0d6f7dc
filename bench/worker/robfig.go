package main

import (
	"context"
	"fmt"
	"log"
	"slices"
	"strconv"
	"time"

	"github.com/robfig/cron/v3"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

// scheduleEntries adds n entries to robfig/cron. It passes no fire time to a job, so that is derived from the clock;
// a call that is a full period late counts as a missing run.
func scheduleEntries(l load.Load, n int, job func(i int, fire time.Time)) error {
	c := cron.New(cron.WithSeconds())
	for i := range n {
		if _, err := c.AddFunc(l.Cron(), func() { job(i, l.GetLastFire(time.Now())) }); err != nil {
			return err
		}
	}
	c.Start()
	return nil
}

// runPlain has no store and one process. It is the lower bound on lag.
func runPlain(_ context.Context, l load.Load, work handler) error {
	if l.Process > 0 {
		return nil
	}
	return scheduleEntries(l, l.Units, work)
}

// claimTimeout is long enough that a late claim counts as a late run, and not as a missing one.
const claimTimeout = 5 * time.Second

// newClaim returns a compare-and-swap that only the first process commits. A unit has one key, so the key count is
// constant.
func newClaim(unit int, fire time.Time) (clientv3.Cmp, clientv3.Op) {
	key, value := fmt.Sprint("/claims/", unit), strconv.FormatInt(fire.Unix(), 10)
	return clientv3.Compare(clientv3.Value(key), "<", value), clientv3.OpPut(key, value)
}

func dialClaims(ctx context.Context, l load.Load) (*clientv3.Client, error) {
	etcd, err := queue.DialEtcd(l.Endpoints)
	var puts []clientv3.Op
	for unit := l.Process; unit < l.Units; unit += l.Processes {
		_, put := newClaim(unit, time.Now())
		puts = append(puts, put)
	}
	for chunk := range slices.Chunk(puts, 128) {
		if err == nil {
			_, err = etcd.Txn(ctx).Then(chunk...).Commit()
		}
	}
	return etcd, err
}

// runClaimEach fires every unit in every process, and runs it where its claim wins.
func runClaimEach(ctx context.Context, l load.Load, work handler) error {
	etcd, err := dialClaims(ctx, l)
	if err != nil {
		return err
	}
	return scheduleEntries(l, l.Units, func(unit int, fire time.Time) {
		ctx, cancel := context.WithTimeout(ctx, claimTimeout)
		defer cancel()
		isUnclaimed, put := newClaim(unit, fire)
		if resp, err := etcd.Txn(ctx).If(isUnclaimed).Then(put).Commit(); err == nil && resp.Succeeded {
			work(unit, fire)
		}
	})
}

// runClaimBatch claims 3,600 units in each transaction. Each process starts at its own offset, so that they share
// the work, and iterates over all units, so that a crash loses none.
func runClaimBatch(ctx context.Context, l load.Load, work handler) error {
	const width = 60 // etcd adds up the sizes of nested transactions, to at most 128
	etcd, err := dialClaims(ctx, l)
	if err != nil {
		return err
	}
	units := make([]int, l.Units)
	for i := range units {
		units[i] = (i + l.Process*l.Units/l.Processes) % l.Units
	}
	size := min(width*width, (l.Units+l.Processes-1)/l.Processes)
	return scheduleEntries(l, 1, func(_ int, fire time.Time) {
		ctx, cancel := context.WithTimeout(ctx, claimTimeout)
		defer cancel()
		for batch := range slices.Chunk(units, size) {
			if time.Since(fire) > l.Every {
				return // the rest are probably claimed, and trying them would delay the next fire
			}
			var groups []clientv3.Op
			for group := range slices.Chunk(batch, width) {
				claims := make([]clientv3.Op, len(group))
				for i, unit := range group {
					isUnclaimed, put := newClaim(unit, fire)
					claims[i] = clientv3.OpTxn([]clientv3.Cmp{isUnclaimed}, []clientv3.Op{put}, nil)
				}
				groups = append(groups, clientv3.OpTxn(nil, claims, nil))
			}
			resp, err := etcd.Txn(ctx).Then(groups...).Commit()
			if err != nil {
				log.Print(err)
				return
			}
			for i, unit := range batch {
				if resp.Responses[i/width].GetResponseTxn().Responses[i%width].GetResponseTxn().Succeeded {
					go work(unit, fire)
				}
			}
		}
	})
}
