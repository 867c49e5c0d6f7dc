package etcdkv_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

const semaphorePrefix = "/test/permits/"

// semaphoreTest is the clients of one ranked semaphore, under a fake clock.
type semaphoreTest struct {
	*testing.T
	etcd *clientv3.Client
}

func runSemaphoreTest(t *testing.T, test func(semaphoreTest)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(semaphoreTest{t, memetcd.NewClient(t)}) })
}

// newClient returns a client on a new lease, and a function that ends both as a crash would.
func (t semaphoreTest) newClient(limit int) (semaphore *etcdkv.Semaphore, crash func()) {
	kv, err := etcdkv.New(t.etcd, "/test/", 0)
	if err != nil {
		t.Fatal(err)
	}
	lease, err := t.etcd.Grant(t.Context(), 1e6)
	if err != nil {
		t.Fatal(err)
	}
	var goroutines sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(goroutines.Wait)
	semaphore = kv.NewSemaphore(ctx, etcdkv.SemaphoreConfig{
		Prefix: semaphorePrefix, Lease: int64(lease.ID), Ranked: true, Spawn: goroutines.Go, Report: func(err error) { t.Errorf("reported %v", err) },
	})
	semaphore.SetLimit(limit)
	return semaphore, func() {
		cancel()
		if _, err := t.etcd.Revoke(t.Context(), lease.ID); err != nil {
			t.Fatal(err)
		}
	}
}

func (t semaphoreTest) readKeyCount() (count, rev int64) {
	synctest.Wait()
	resp, err := t.etcd.Get(t.Context(), semaphorePrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		t.Fatal(err)
	}
	return resp.Count, resp.Header.Revision
}

// listGranted returns the indexes of the waiters that have a permit, once all clients are idle. It skips nil.
func listGranted(waiters []*etcdkv.Waiter) (indexes []int) {
	synctest.Wait()
	for i, waiter := range waiters {
		if waiter == nil {
			continue
		}
		select {
		case <-waiter.Granted:
			indexes = append(indexes, i)
		default:
		}
	}
	return indexes
}

// passPermit releases the only granted waiter, sets it to nil and returns its index.
func (t semaphoreTest) passPermit(waiters []*etcdkv.Waiter) int {
	t.Helper()
	granted := listGranted(waiters)
	if len(granted) != 1 {
		t.Fatalf("the waiters %v have a permit, expected exactly one", granted)
	}
	waiters[granted[0]].Release()
	waiters[granted[0]] = nil
	return granted[0]
}

func TestLaterWaitersOfOtherClientsOvertakeByPriority(t *testing.T) {
	runSemaphoreTest(t, func(t semaphoreTest) {
		var waiters []*etcdkv.Waiter
		for _, priority := range []int{-2, -2, 0, 2, -1, 1} {
			client, _ := t.newClient(1)
			waiters = append(waiters, client.Enqueue(priority))
			synctest.Wait()
		}
		var order []int
		for range waiters {
			order = append(order, t.passPermit(waiters))
		}
		if expected := []int{0, 3, 5, 2, 4, 1}; !slices.Equal(order, expected) {
			t.Errorf("the order is %v, expected %v", order, expected)
		}
	})
}

func TestALowerPriorityGetsAShareOfThePermits(t *testing.T) {
	runSemaphoreTest(t, func(t semaphoreTest) {
		const backlog = 200
		var waiters []*etcdkv.Waiter
		for priority := range 2 {
			client, _ := t.newClient(1)
			for range backlog {
				waiters = append(waiters, client.Enqueue(priority))
			}
		}
		lowCount := 0
		for range 100 {
			if t.passPermit(waiters) < backlog {
				lowCount++
			}
		}
		if lowCount < 18 || lowCount > 22 {
			t.Errorf("the lower priority got %d of 100 permits, expected a fifth", lowCount)
		}
	})
}

func TestANewClientDoesNotStarveOneThatHasUsedThePoolForLong(t *testing.T) {
	runSemaphoreTest(t, func(t semaphoreTest) {
		oldClient, _ := t.newClient(1)
		for range 200 {
			t.passPermit([]*etcdkv.Waiter{oldClient.Enqueue(-2)})
		}
		newClient, _ := t.newClient(1)
		waiters := []*etcdkv.Waiter{nil}
		for range 50 {
			waiters = append(waiters, newClient.Enqueue(-2))
		}
		synctest.Wait()
		waiters[0] = oldClient.Enqueue(-2)
		for passes := 0; t.passPermit(waiters) != 0; passes++ {
			if passes > 12 {
				t.Fatalf("the old client has waited for %d permits", passes)
			}
		}
	})
}

func TestKeysAndWritesDoNotGrowWithTheWaiters(t *testing.T) {
	runSemaphoreTest(t, func(t semaphoreTest) {
		var waiters []*etcdkv.Waiter
		for range 10 {
			client, _ := t.newClient(1)
			for range 1000 {
				waiters = append(waiters, client.Enqueue(0))
			}
		}
		keyCount, firstRev := t.readKeyCount()
		const passes = 50
		for range passes {
			t.passPermit(waiters)
		}
		if _, lastRev := t.readKeyCount(); keyCount != 11 || lastRev-firstRev > 4*passes {
			t.Errorf("10 clients have %d keys, and %d passes took %d writes", keyCount, passes, lastRev-firstRev)
		}
	})
}

func TestLimitChangesAndCrashesTakeEffect(t *testing.T) {
	runSemaphoreTest(t, func(t semaphoreTest) {
		crashed, crash := t.newClient(2)
		for range 5 {
			crashed.Enqueue(2)
		}
		synctest.Wait()
		client, _ := t.newClient(2)
		var waiters []*etcdkv.Waiter
		for range 40 {
			waiters = append(waiters, client.Enqueue(0))
		}
		requireGranted := func(event string, expected int) {
			t.Helper()
			if granted := listGranted(waiters); len(granted) != expected {
				t.Fatalf("after %s the waiters %v have a permit, expected %d", event, granted, expected)
			}
		}
		requireGranted("another client took the permits", 0)
		crash()
		requireGranted("a crash", 2)
		client.SetLimit(20)
		requireGranted("an increase", 20)
		client.SetLimit(1)
		for i := range 19 {
			waiters[i].Release()
			waiters[i] = nil
		}
		requireGranted("a decrease", 1)
	})
}

func TestRandomWaitersNeverExceedTheLimitAndLeaveNoKey(t *testing.T) {
	for _, limit := range []int{1, 3, 20} {
		t.Run(fmt.Sprint("limit ", limit), func(t *testing.T) {
			runSemaphoreTest(t, func(t semaphoreTest) {
				var holderCount, maxHolderCount atomic.Int64
				var workers sync.WaitGroup
				for clientIndex := range uint64(4) {
					client, _ := t.newClient(limit)
					for workerIndex := range uint64(15) {
						workers.Go(func() {
							random := rand.New(rand.NewPCG(clientIndex, workerIndex))
							for range 8 {
								waiter, timeout := client.Enqueue(random.IntN(5)-2), []time.Duration{0, 5 * time.Millisecond, time.Hour}[random.IntN(3)]
								select {
								case <-waiter.Granted:
									if count := holderCount.Add(1); count > int64(limit) {
										t.Errorf("%d waiters have a permit", count)
									} else if count == int64(limit) {
										maxHolderCount.Store(count)
									}
									time.Sleep(time.Duration(random.IntN(4)) * 10 * time.Millisecond)
									holderCount.Add(-1)
								case <-time.After(timeout):
									if timeout == time.Hour {
										t.Error("a waiter has starved")
									}
								}
								waiter.Release()
							}
						})
					}
				}
				workers.Wait()
				if keyCount, _ := t.readKeyCount(); keyCount != 0 || maxHolderCount.Load() != int64(limit) {
					t.Errorf("%d keys are left, and the limit was reached: %v", keyCount, maxHolderCount.Load() != 0)
				}
			})
		})
	}
}
