package simulation

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

// action is a fault or an operator's command. perform runs on its own goroutine until the action is over.
type action struct {
	name    string
	perform func(c *cluster, random *rand.Rand)
}

// newFault returns an action on one running process. Its duration is up to maxDuration, which is
// above leaseTTL where the fault can cost a lease.
func newFault(name string, maxDuration time.Duration, inject func(p *process, duration time.Duration, random *rand.Rand)) action {
	return action{name, func(c *cluster, random *rand.Rand) {
		running := c.listRunning()
		if len(running) == 0 {
			return
		}
		p, duration := choose(random, running...), drawDuration(random, 100*time.Millisecond, maxDuration)
		c.log.Info("fault", "name", name, "process", p.name, "duration", duration)
		inject(p, duration, random)
		time.Sleep(duration)
	}}
}

var (
	crash = newFault("crash", 4*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.crash()
		p.cluster.replaceAfter(p, duration)
	})
	drain = newFault("drain", 3*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.drain()
		p.cluster.replaceAfter(p, duration)
	})
	partition = newFault("partition", 7*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.link.partition.extend(duration)
	})
	// Goroutines cannot be stopped, so the engine's own keep running, without access to etcd.
	suspension = newFault("suspension", 6*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.link.partition.extend(duration)
		p.suspension.extend(duration)
		p.addStall(time.Now(), time.Now().Add(duration))
	})
	replyLoss = newFault("lost replies", 6*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.link.replyLoss.extend(duration)
	})
	lateWrites = newFault("late writes", 6*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.link.lateWrites.extend(duration)
	})
	watchLoss = newFault("broken watches", 3*time.Second, func(p *process, duration time.Duration, _ *rand.Rand) {
		p.link.watchLoss.extend(duration)
	})
	watchStall = newFault("stalled watches", 9*time.Second, func(p *process, duration time.Duration, random *rand.Rand) {
		choose(random, &p.link.configStall, &p.link.otherStall).extend(duration)
	})
	// The process learns of the revocation from its watch, or at the latest when its guard expires.
	leaseRevocation = newFault("lease revocation", time.Second, func(p *process, _ time.Duration, _ *rand.Rand) {
		c := p.cluster
		live, err := c.etcd.Get(c.t.Context(), keyPrefix+"servers/live/"+p.id)
		if err == nil && len(live.Kvs) > 0 {
			for _, owner := range c.listProcesses(p.id) {
				owner.addStall(time.Now().Add(-leaseTTL/5), time.Now().Add(leaseTTL))
			}
			_, _ = c.etcd.Revoke(c.t.Context(), clientv3.LeaseID(live.Kvs[0].Lease)) // it may have just expired
		}
	})
	clockJump = action{"clock jump", func(c *cluster, random *rand.Rand) {
		c.mu.Lock()
		isFirst := !c.history.HasClockJump // the engine undoes only one forward jump at a time
		c.history.HasClockJump = true
		c.mu.Unlock()
		if isFirst {
			newFault("clock jump", 6*time.Second, func(p *process, duration time.Duration, random *rand.Rand) {
				jump := int64(choose(random, 45*time.Second, 45*time.Second, -45*time.Second))
				p.clockOffset.Add(jump)
				time.AfterFunc(duration, func() { p.clockOffset.Add(-jump) })
			}).perform(c, random)
		}
	}}
	compaction = action{"compaction", func(c *cluster, _ *rand.Rand) {
		if response, err := c.etcd.Get(c.t.Context(), keyPrefix); err == nil {
			_, _ = c.etcd.Compact(c.t.Context(), response.Header.Revision) // that revision may be compacted already
		}
	}}
	join = action{"join", func(c *cluster, random *rand.Rand) { c.startProcess(random, "") }}

	faults = []action{crash, drain, partition, suspension, replyLoss, lateWrites, watchLoss, watchStall, leaseRevocation, compaction, join}
)

func (c *cluster) listProcesses(id string) (found []*process) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.processes {
		if p.id == id {
			found = append(found, p)
		}
	}
	return found
}

// replaceAfter starts a successor of old, which has old's instance id half of the time.
func (c *cluster) replaceAfter(old *process, delay time.Duration) {
	c.actions.Go(func() {
		time.Sleep(delay)
		random := rand.New(rand.NewPCG(c.seed, uint64(time.Now().UnixNano())))
		c.startProcess(random, choose(random, "", old.id))
	})
}

// newEdit returns an action that writes one of values to an operator key. Some values are invalid.
func newEdit(key string, values ...string) action {
	return action{"edit of " + key, func(c *cluster, random *rand.Rand) { c.setKey(key, choose(random, values...)) }}
}

// setKey writes an operator key of editedJob.
func (c *cluster) setKey(key, value string) { c.writeKey("config/"+editedJob+"/"+key, value) }

// writeKey writes a key of the namespace as etcdctl does, without admin's validation. An empty value deletes it.
func (c *cluster) writeKey(key, value string) {
	c.log.Info("edit", "key", key, "value", value)
	op := clientv3.OpPut(keyPrefix+key, value)
	if value == "" {
		op = clientv3.OpDelete(string(op.KeyBytes()))
	}
	if _, err := c.etcd.Do(c.t.Context(), op); err != nil {
		c.t.Errorf("setting %s to %q: %v", key, value, err)
	}
}

var (
	cronEdit = newEdit(record.KeyCron, "@every 1s", "@every 2s", "@every 3s", "", "soon")
	// editBurst creates more periods than the active record normally keeps.
	editBurst = action{"burst of edits", func(c *cluster, _ *rand.Rand) {
		for i := range 12 {
			c.setKey(record.KeyDisabled, strconv.Itoa(10+i))
			time.Sleep(250 * time.Millisecond)
		}
	}}
	trigger = action{"trigger", func(c *cluster, random *rand.Rand) {
		options := admin.TriggerOptions{ID: newRequestID(random), Items: chooseItems(random), Priority: choose(random, 0, 0, -1, 2), Parameter: "triggered"}
		if random.IntN(4) == 0 {
			options.At = time.Now().Add(drawDuration(random, time.Millisecond, 5*time.Second))
		}
		request, err := c.admin.Trigger(c.t.Context(), editedJob, options)
		c.recordRequest(journal.Request{ID: options.ID, Fires: []time.Time{request.FireTime}, Items: options.Items, Parameter: options.Parameter}, err)
	}}
	backfill = action{"backfill", func(c *cluster, random *rand.Rand) {
		// Every interval that a cron edit selects divides six seconds, so both ends of the range are fires.
		from := bubbleEpoch.Add(-time.Hour)
		options := admin.BackfillOptions{ID: newRequestID(random), From: from, Through: from.Add(choose(random, 0, 6*time.Second)), Parallel: choose(random, 0, 0, 3), Items: chooseItems(random)}
		_, err := c.admin.Backfill(c.t.Context(), editedJob, options)
		request := journal.Request{ID: options.ID, Parallel: options.Parallel, Items: options.Items}
		if err == nil {
			var outcome admin.Outcome
			outcome, err = c.admin.Progress(c.t.Context(), editedJob, options.ID)
			// admin applies the schedule of that moment, which a concurrent edit can change.
			fireCount := outcome.Runs / int64(cmp.Or(len(options.Items), outcome.Count))
			for i := range fireCount {
				request.Fires = append(request.Fires, from.Add(time.Duration(i)*6*time.Second/time.Duration(max(fireCount-1, 1))))
			}
		}
		c.recordRequest(request, err)
	}}
	stop = action{"stop", func(c *cluster, random *rand.Rand) {
		stop := journal.Stop{Items: chooseItems(random)}
		c.mu.Lock()
		job := c.history.Jobs[0]
		if len(job.Requests) > 0 && random.IntN(2) == 0 {
			stop.Request = job.Requests[len(job.Requests)-1].ID
		} else if random.IntN(2) == 0 {
			stop.FireTime = time.Now().Truncate(time.Second).Add(time.Duration(random.IntN(5)-2) * time.Second)
		}
		c.mu.Unlock()
		request, err := c.admin.Stop(c.t.Context(), editedJob, stop.StopOptions)
		c.log.Info("stop sent", "stop", stop, "id", request.ID, "error", err)
		if err != nil {
			return
		}
		stop.Through = time.Now().Add(journal.MaxStopDelay + c.maxClockSkew)
		c.mu.Lock()
		index := len(job.Stops)
		job.Stops = append(job.Stops, stop)
		c.mu.Unlock()
		go func() {
			outcome, err := c.admin.Wait(c.t.Context(), editedJob, request.ID)
			c.log.Info("stop ended", "id", request.ID, "state", outcome.State, "message", outcome.Message, "error", err)
			// A stop of some items is interrupted, and stops nothing, if their pending count is replaced.
			if err == nil && (outcome.State != admin.Interrupted || stop.Items == nil) {
				c.mu.Lock()
				defer c.mu.Unlock()
				job.Stops[index].Ended = time.Now()
			}
		}()
	}}
	poolResize = action{"pool resize", func(c *cluster, random *rand.Rand) {
		value := choose(random, "1", "1", strconv.Itoa(poolSize+1), "", "x")
		size, _ := strconv.Atoi(value) // zero unless the value is a size
		c.mu.Lock()
		c.history.Pools[poolName] = max(c.history.Pools[poolName], size)
		c.mu.Unlock()
		c.writeKey(poolSizeKey, value)
	}}
	resume = action{"resume after failures", func(c *cluster, _ *rand.Rand) { c.writeKey("config/"+brokenJob+"/"+record.KeyPaused, "") }}

	commands = []action{
		cronEdit, editBurst, trigger, backfill, stop, poolResize, resume,
		newEdit(record.KeyPaused, "true", "ON", "false", "", "maybe"),
		newEdit(record.KeyDisabled, "0", "1", "0-1", "", "x"),
		newEdit(record.KeyShards, "1", "2", "3", "4", "", "0"),
	}
)

func newRequestID(random *rand.Rand) string { return fmt.Sprintf("request-%08x", random.Uint32()) }

// chooseItems returns nil, which selects all items, or the one item that every count has.
func chooseItems(random *rand.Rand) []int { return choose(random, nil, nil, nil, []int{0}) }

// recordRequest adds a request to the history unless admin rejected it. If admin stored it in spite
// of err, the checker reports its runs as unscheduled.
func (c *cluster) recordRequest(request journal.Request, err error) {
	c.log.Info("request sent", "request", request, "error", err)
	if err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.history.Jobs[0].Requests = append(c.history.Jobs[0].Requests, request)
	}
}
