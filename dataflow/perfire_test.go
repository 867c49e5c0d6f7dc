package dataflow_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/workflow"
)

const accountCount = 6

// settlement is a PerFire flow that processes each of accountCount accounts in its own batch.
type settlement struct {
	*cluster.Cluster

	mu           sync.Mutex
	settleCounts map[int64][accountCount]int // by fire time
	// beforeSettle can block or fail the processing of an account.
	beforeSettle func(ctx context.Context, s *shardjob.Shard, account int) error
}

func newSettlement(base *cluster.Cluster) *settlement {
	return &settlement{Cluster: base, settleCounts: map[int64][accountCount]int{}}
}

func runSettlementInMemory(t *testing.T, test func(*testing.T, *settlement)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(t, newSettlement(cluster.NewOn(t, memetcd.NewClient(t), "test"))) })
}

func (c *settlement) newJob(shards int) shardjob.Job {
	return shardjob.Job{Name: jobName, Shards: shards, Handler: c.Must(intFlow{
		Scope: dataflow.PerFire,
		Fetch: func(_ context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
			for account := after; account < accountCount; account++ {
				if account%s.Count == s.Item {
					return dataflow.Batch[int, int]{Records: []int{account}, Next: account + 1}, nil
				}
			}
			return dataflow.Batch[int, int]{}, nil
		},
		Process: c.settle,
	}.Handler())}
}

func (c *settlement) settle(ctx context.Context, s *shardjob.Shard, accounts []int) error {
	c.mu.Lock()
	beforeSettle := c.beforeSettle
	c.mu.Unlock()
	if beforeSettle != nil {
		if err := beforeSettle(ctx, s, accounts[0]); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := c.settleCounts[s.FireTime.Unix()]
	counts[accounts[0]]++
	c.settleCounts[s.FireTime.Unix()] = counts
	return nil
}

func (c *settlement) setBeforeSettle(hook func(context.Context, *shardjob.Shard, int) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.beforeSettle = hook
}

// setFailingAccount makes one account fail; -1 is none.
func (c *settlement) setFailingAccount(failing int) {
	c.setBeforeSettle(func(_ context.Context, _ *shardjob.Shard, account int) error {
		if account == failing {
			return errors.New("injected failure")
		}
		return nil
	})
}

func getNight(night int) time.Time { return time.Date(1999, time.March, night, 2, 0, 0, 0, time.UTC) }

func (c *settlement) triggerNight(job string, night int, want admin.State) admin.Request {
	c.T.Helper()
	request := c.SendTrigger(job, admin.TriggerOptions{FireTime: getNight(night)})
	c.RequireOutcome(request, want)
	return request
}

func (c *settlement) rerunRequest(request admin.Request, all bool, want admin.State) admin.Outcome {
	c.T.Helper()
	return c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, request.Job, admin.RerunOptions{Request: request.ID, All: all})), want)
}

func (c *settlement) setCount(job string, count int) {
	c.T.Helper()
	c.RequireNoError(c.Admin.SetShards(c.Ctx, job, count))
	c.WaitForJob(job, func(job admin.Job) bool { return job.Count == count })
}

func (c *settlement) assertSettleCounts(fireTime time.Time, want string) {
	c.T.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if got := fmt.Sprint(c.settleCounts[fireTime.Unix()]); got != want {
		c.T.Errorf("the settle counts of the fire at %v are %s, want %s", fireTime, got, want)
	}
}

func (c *settlement) assertPositionCount(want int64) {
	c.T.Helper()
	if got := c.CountKeys("execution/" + jobName + "/positions/items/"); got != want {
		c.T.Errorf("%d positions are stored, want %d", got, want)
	}
}

func assertMessage(t *testing.T, outcome admin.Outcome, want string) {
	t.Helper()
	if !strings.Contains(outcome.Message, want) {
		t.Errorf("the message %q does not contain %q", outcome.Message, want)
	}
}

func TestPerFireRerunContinuesAfterLaterFire(t *testing.T) {
	t.Parallel()
	c := newSettlement(cluster.New(t))
	c.Start(shardjob.Config{}, c.newJob(2))
	c.setFailingAccount(3)
	third := c.triggerNight(jobName, 3, admin.Failed)
	c.assertSettleCounts(getNight(3), "[1 1 1 0 1 0]")
	c.setFailingAccount(-1)
	c.triggerNight(jobName, 4, admin.Succeeded)
	c.rerunRequest(third, false, admin.Succeeded)
	c.assertSettleCounts(getNight(3), "[1 1 1 1 1 1]")
	c.assertSettleCounts(getNight(4), "[1 1 1 1 1 1]")

	c.rerunRequest(third, true, admin.Succeeded)
	c.assertSettleCounts(getNight(3), "[2 2 2 2 2 2]")
	c.triggerNight(jobName, 4, admin.Succeeded)
	c.assertSettleCounts(getNight(4), "[2 2 2 2 2 2]")
}

func TestPerFireScheduleContinuesAfterRetryAndCrash(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		c.Defaults.LeaseTTL = cluster.ShortTTL
		job := c.newJob(1)
		job.Cron, job.Retry = "@every 10s", shardjob.Retry{Max: 1}
		isBlocked := make(chan struct{})
		c.setBeforeSettle(func(ctx context.Context, s *shardjob.Shard, account int) error {
			switch {
			case account == 2 && s.Attempt == 1:
				return errors.New("injected failure")
			case account == 4 && s.Instance == "a":
				close(isBlocked)
				<-ctx.Done()
			}
			return ctx.Err()
		})
		a := c.StartInstance("a", job)
		<-isBlocked
		a.Crash()
		c.StartInstance("b", job)
		for _, run := range c.WaitForRuns(jobName, admin.Query{States: []admin.State{admin.Succeeded}}, 3) {
			c.assertSettleCounts(run.FireTime, "[1 1 1 1 1 1]")
		}
		c.assertPositionCount(1)
	})
}

func TestPerFireStoresBatchThatCompletesAfterStop(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		isBlocked := make(chan struct{})
		c.setBeforeSettle(func(ctx context.Context, _ *shardjob.Shard, account int) error {
			if account == 2 {
				close(isBlocked)
				<-ctx.Done()
			}
			return nil
		})
		c.Start(shardjob.Config{}, c.newJob(1))
		request := c.SendTrigger(jobName, admin.TriggerOptions{FireTime: getNight(1)})
		<-isBlocked
		c.setFailingAccount(-1)
		c.Must(c.Admin.Stop(c.Ctx, jobName, admin.StopOptions{Request: request.ID}))
		c.RequireOutcome(request, admin.Stopped)
		c.rerunRequest(request, false, admin.Succeeded)
		c.assertSettleCounts(getNight(1), "[1 1 1 1 1 1]")
	})
}

func TestPerFireRefusesToContinueUnderAnotherCount(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		in := c.Prepare(shardjob.Config{}, c.newJob(2))
		c.RequireNoError(workflow.Register(in.Scheduler, workflow.Workflow{Name: "w", Steps: []workflow.Step{{Job: c.newJob(2)}}}))
		in.Start(context.Background())
		c.setFailingAccount(3)
		plain, flow := c.triggerNight(jobName, 1, admin.Failed), c.triggerNight("w", 2, admin.Failed)
		c.setFailingAccount(-1)

		c.setCount(jobName, 3)
		c.setCount("w."+jobName, 3)
		if _, err := c.Admin.Rerun(c.Ctx, jobName, admin.RerunOptions{Request: plain.ID}); err == nil || !strings.Contains(err.Error(), "count has changed") {
			t.Errorf("Rerun returned %v, want a refusal for the count", err)
		}
		assertMessage(t, c.rerunRequest(flow, false, admin.Failed), "set the count back to 2")
		c.triggerNight(jobName, 3, admin.Succeeded)

		c.setCount(jobName, 2)
		c.setCount("w."+jobName, 2)
		c.rerunRequest(plain, false, admin.Succeeded)
		c.rerunRequest(flow, false, admin.Succeeded)
		for night := 1; night <= 3; night++ {
			c.assertSettleCounts(getNight(night), "[1 1 1 1 1 1]")
		}
	})
}

func TestPerFireRefusesRerunAfterPositionWasTrimmed(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		const keptCount = 100
		c.Start(shardjob.Config{}, c.newJob(1))
		c.setFailingAccount(1)
		var requests []admin.Request
		for night := 1; night <= keptCount+2; night++ {
			requests = append(requests, c.triggerNight(jobName, night, admin.Failed))
		}
		c.assertPositionCount(keptCount + 1)
		c.setFailingAccount(-1)
		c.rerunRequest(requests[1], false, admin.Succeeded)
		c.assertSettleCounts(getNight(2), "[1 1 1 1 1 1]")
		assertMessage(t, c.rerunRequest(requests[0], false, admin.Failed), "no longer stored")
		c.assertSettleCounts(getNight(1), "[1 0 0 0 0 0]")
		c.rerunRequest(requests[0], true, admin.Succeeded)
		c.assertSettleCounts(getNight(1), "[2 1 1 1 1 1]")
	})
}

func TestPerFireWriteFailsAfterAnotherAttemptsWrite(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		path := fmt.Sprintf("execution/%s/positions/items/000000/%013d-first", jobName, getNight(1).UnixMilli())
		var once sync.Once
		c.setBeforeSettle(func(context.Context, *shardjob.Shard, int) error {
			once.Do(func() {
				stored := string(c.GetKeys(path).Kvs[0].Value)
				c.PutKey(path, strings.Replace(stored, `"count"`, `"position":4,"count"`, 1))
			})
			return nil
		})
		c.Start(shardjob.Config{}, c.newJob(1))
		c.RequireOutcome(c.SendTrigger(jobName, admin.TriggerOptions{ID: "first", FireTime: getNight(1)}), admin.Succeeded)
		c.assertSettleCounts(getNight(1), "[1 0 0 0 1 1]")
	})
}

func TestBroadcastFlowNeedsCountPolicyUnlessPerFire(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		handler := mustHandler(t, intFlow{Fetch: newSliceFetch([]int{0}, 1), Process: c.settle})
		c.Start(shardjob.Config{},
			shardjob.Job{Name: "default", Broadcast: true, Handler: handler},
			shardjob.Job{Name: "carry", Broadcast: true, Handler: shardjob.WithCountPolicy(shardjob.CountCarry, handler)},
			shardjob.Job{Name: "per-fire", Broadcast: true, Handler: c.newJob(1).Handler})
		assertMessage(t, c.WaitForOutcome(c.triggerNight("default", 1, admin.Failed)), "CountStartOver")
		c.triggerNight("carry", 2, admin.Succeeded)
		c.triggerNight("per-fire", 3, admin.Succeeded)
	})
}

func TestHandlerCannotCallTwoPerFireFlows(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		first, second := c.newJob(1).Handler, c.newJob(1).Handler
		c.Start(shardjob.Config{}, shardjob.Job{Name: jobName, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			return errors.Join(first(ctx, s), second(ctx, s))
		}})
		assertMessage(t, c.WaitForOutcome(c.triggerNight(jobName, 1, admin.Failed)), "two PerFire flows")
	})
}

func TestHandlerCannotRepeatCompletedPerFireFlow(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		flow := c.newJob(1).Handler
		c.Start(shardjob.Config{}, shardjob.Job{Name: jobName, Handler: func(ctx context.Context, s *shardjob.Shard) error {
			return errors.Join(flow(ctx, s), flow(ctx, s))
		}})
		assertMessage(t, c.WaitForOutcome(c.triggerNight(jobName, 1, admin.Failed)), "two PerFire flows")
	})
}

func TestPerFireIsRefusedInReduce(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		flow := c.newJob(1).Handler
		c.Start(shardjob.Config{}, shardjob.Job{Name: jobName, Handler: c.Must(fanout.Config[int, int]{
			Plan:    func(context.Context, *shardjob.Shard) ([]int, error) { return nil, nil },
			Process: func(context.Context, *shardjob.Shard, int) (int, error) { return 0, nil },
			Reduce:  func(ctx context.Context, s *shardjob.Shard, _ []int) error { return flow(ctx, s) },
		}.Handler())})
		assertMessage(t, c.WaitForOutcome(c.triggerNight(jobName, 1, admin.Failed)), "its own job or step")
	})
}

func TestPerFireDeletesExpiredPositionsOfRemovedItems(t *testing.T) {
	runSettlementInMemory(t, func(t *testing.T, c *settlement) {
		c.Start(shardjob.Config{}, c.newJob(2))
		c.setFailingAccount(3)
		expired, retained := c.triggerNight(jobName, 1, admin.Failed), c.triggerNight(jobName, 2, admin.Failed)
		c.setFailingAccount(-1)
		itemPrefix := "execution/" + jobName + "/positions/items/000001/"
		path := fmt.Sprintf("%s%013d-%s", itemPrefix, getNight(1).UnixMilli(), expired.ID)
		position := c.Must(record.Decode[dataflow.FirePosition](c.GetKeys(path).Kvs[0].Value))
		position.Started = record.At(time.Now().AddDate(0, 0, -36))
		c.PutKey(path, record.Encode(position))

		c.setCount(jobName, 1)
		c.triggerNight(jobName, 3, admin.Succeeded)
		if got := c.CountKeys(itemPrefix); got != 1 {
			t.Errorf("the removed item has %d positions, want 1", got)
		}
		c.setCount(jobName, 2)
		assertMessage(t, c.rerunRequest(expired, false, admin.Failed), "no longer stored")
		c.assertSettleCounts(getNight(1), "[1 1 1 0 1 0]")
		c.rerunRequest(retained, false, admin.Succeeded)
		c.assertSettleCounts(getNight(2), "[1 1 1 1 1 1]")
	})
}

func TestPerFireRefusesInvalidSettings(t *testing.T) {
	t.Parallel()
	_, combineErr := intFlow{Scope: dataflow.PerFire, Combine: dataflow.Lowest[int]}.Handler()
	_, positionErr := dataflow.Flow[int, dataflow.NoPosition]{Scope: dataflow.PerFire}.Handler()
	_, scopeErr := intFlow{Scope: 2}.Handler()
	handler := mustHandler(t, intFlow{Scope: dataflow.PerFire, Fetch: newSliceFetch([]int{0}, 1), Process: new(settlement).settle})
	continuousErr := handler(t.Context(), &shardjob.Shard{Continuous: true})
	for want, err := range map[string]error{"remove Exact and Combine": combineErr, "NoPosition": positionErr, "Scope is 2": scopeErr, "continuous job": continuousErr} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the error is %v, want one that contains %q", err, want)
		}
	}
}
