package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/timer"
)

// operator sends commands for one job sequentially, and records them in the job's history. It retries a command
// through any fault, and may run concurrently with the test's goroutine.
type operator struct {
	cluster      *testCluster
	job          *journal.JobHistory
	random       *rand.Rand
	commandCount int
}

func (c *testCluster) newOperator(job string, seed uint64) *operator {
	return &operator{cluster: c, job: c.findJob(job), random: rand.New(rand.NewPCG(seed, 1))}
}

// periodicCommand is a command that an operator repeats at random intervals of up to twice meanInterval.
type periodicCommand struct {
	job          string
	meanInterval time.Duration
	command      func(*operator)
}

// startOperators repeats each command until stop is called.
func (c *testCluster) startOperators(seed uint64, commands []periodicCommand) (stop func()) {
	ctx, cancel := context.WithCancel(c.T.Context())
	var working sync.WaitGroup
	for i, s := range commands {
		o := c.newOperator(s.job, seed+uint64(i))
		working.Go(func() {
			for ; ; o.commandCount++ {
				select {
				case <-ctx.Done():
					return
				case <-time.After(time.Duration(o.random.Int64N(2 * int64(s.meanInterval)))):
					s.command(o)
				}
			}
		})
	}
	stop = func() { cancel(); working.Wait() }
	c.T.Cleanup(stop)
	return stop
}

// startTimerUsers sets, cancels and pauses timers of queueName until stop is called, which records them in its history.
func (c *testCluster) startTimerUsers(seed uint64) (stop func()) {
	clients := []*timer.Client[int]{c.newTimerClient(), c.newTimerClient()} // calls on one client share transactions
	users := workload.TimerUsers{Seed: seed, OneOffCount: 8, RecurringCount: 4, SelectClient: func(selector int) *timer.Client[int] {
		return clients[selector%len(clients)]
	}}
	ctx, cancel := context.WithCancel(c.T.Context())
	var working sync.WaitGroup
	working.Go(func() { c.findJob(queueName).Timers = users.Run(ctx) })
	stop = func() { cancel(); working.Wait() }
	c.T.Cleanup(stop)
	return stop
}

func (c *testCluster) newTimerClient() *timer.Client[int] {
	return c.Must(timer.NewClient[int](c.Etcd, c.Namespace, queueName))
}

// retryCall retries call until it succeeds.
func (o *operator) retryCall(description string, call func(ctx context.Context, client *admin.Client) error) {
	ctx, cancel := context.WithTimeout(o.cluster.T.Context(), 2*testbed.WaitTimeout)
	defer cancel()
	for {
		err := call(ctx, o.cluster.Admin)
		if err == nil {
			return
		}
		if time.Sleep(50 * time.Millisecond); ctx.Err() != nil {
			o.cluster.T.Errorf("%s: could not %s: %v", o.job.Name, description, err)
			return
		}
	}
}

// editJob sets an operator key, and returns the job once isApplied is true.
func (o *operator) editJob(key, value string, isApplied func(admin.Job) bool) (job admin.Job) {
	o.retryCall("set "+key, func(ctx context.Context, client *admin.Client) error { return client.Set(ctx, o.job.Name, key, value) })
	o.retryCall("see "+key+" applied", func(ctx context.Context, client *admin.Client) (err error) {
		if job, err = client.Job(ctx, o.job.Name); err == nil && !isApplied(job) {
			return errors.New(job.Why)
		}
		return err
	})
	return job
}

func (o *operator) getCurrentPeriod() journal.Period { return o.job.Periods[len(o.job.Periods)-1] }

func (o *operator) setEvery(every time.Duration) {
	cron := "@every " + every.String()
	job := o.editJob("cron", cron, func(job admin.Job) bool { return job.Settings.Cron == cron })
	o.job.Periods = append(o.job.Periods, journal.Period{After: job.Since, Every: every})
}

func (o *operator) setPaused(paused bool) {
	job := o.editJob("paused", fmt.Sprint(paused), func(job admin.Job) bool { return job.Paused == paused })
	o.job.Periods = append(o.job.Periods, journal.Period{After: job.Since, Every: o.getCurrentPeriod().Every, Paused: paused})
}

func (o *operator) reschedule() {
	o.setEvery(o.getCurrentPeriod().Every%(3*time.Second) + time.Second)
}

func (o *operator) pause() {
	o.setPaused(true)
	time.Sleep(time.Duration(o.random.Int64N(int64(3 * time.Second))))
	o.setPaused(false)
}

// resume ends a pause that the job's failures have caused. testCluster.readPeriods records both.
func (o *operator) resume() {
	o.retryCall("resume", func(ctx context.Context, client *admin.Client) error { return client.Resume(ctx, o.job.Name) })
}

// resize cycles through the counts from 3 to 25, and sometimes triggers a job that is not continuous.
func (o *operator) resize() {
	shards := 3 + (o.job.Shards-3+(o.commandCount+1)*10)%23
	o.editJob("shards", fmt.Sprint(shards), func(job admin.Job) bool { return job.Settings.Shards == shards })
	if !o.job.Continuous && o.random.IntN(2) == 0 {
		o.trigger()
	}
}

func (o *operator) resizeOrPause() {
	if o.commandCount%3 == 1 {
		o.pause()
	} else {
		o.resize()
	}
}

func (o *operator) getNextRequestID() string { return fmt.Sprintf("request-%d", len(o.job.Requests)) }

func (o *operator) trigger() {
	options := admin.TriggerOptions{ID: o.getNextRequestID(), Parameter: "for " + o.getNextRequestID()}
	o.retryCall("trigger", func(ctx context.Context, client *admin.Client) error {
		made, err := client.Trigger(ctx, o.job.Name, options)
		if err == nil {
			o.job.Requests = append(o.job.Requests, journal.Request{ID: made.ID, Count: made.Count, Fires: []time.Time{made.FireTime}, Parameter: options.Parameter})
		}
		return err
	})
}

// backfill requests ten fires of the previous day, sequentially or three at a time.
func (o *operator) backfill() {
	request := journal.Request{ID: o.getNextRequestID(), Count: o.job.Shards, Parallel: 1 + 2*o.random.IntN(2)}
	for i := range 10 {
		request.Fires = append(request.Fires, o.job.Periods[0].After.Add(-24*time.Hour).Truncate(time.Minute).Add(time.Duration(i)*o.job.Every))
	}
	o.retryCall("backfill", func(ctx context.Context, client *admin.Client) error {
		_, err := client.Backfill(ctx, o.job.Name, admin.BackfillOptions{ID: request.ID, From: request.Fires[0], Through: request.Fires[9], Parallel: request.Parallel})
		return err
	})
	o.job.Requests = append(o.job.Requests, request)
}

func (o *operator) stop() {
	o.retryCall("stop", func(ctx context.Context, client *admin.Client) error {
		_, err := client.Stop(ctx, o.job.Name, admin.StopOptions{})
		o.job.Stops = append(o.job.Stops, journal.Stop{Through: time.Now().Add(journal.MaxStopDelay)}) // a call that failed may still have been committed
		return err
	})
}

func (o *operator) triggerOrBackfill() {
	if o.commandCount%3 == 2 {
		o.backfill()
	} else {
		o.trigger()
	}
}
