package chaos

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// faultInjector injects faults into a cluster. Each element of replicas always has a worker: one that is killed or
// stopped is replaced.
type faultInjector struct {
	*testCluster
	replicas []*cluster.Worker
	faults   []injectedFault

	triggers  sync.WaitGroup // of overloadJob
	triggerMu sync.Mutex
}

// faultKind is a kind of fault. inject starts one, with a random number that selects its target, and returns the
// steps that end it, which are spread over its duration.
type faultKind struct {
	name        string
	maxDuration time.Duration
	inject      func(s *faultInjector, selector int) []func()
}

// Durations are both below and above the lease TTL, so that only some faults expire a lease.
var (
	kill = faultKind{name: "kill -9 of a worker", maxDuration: 2 * time.Second, inject: func(s *faultInjector, selector int) []func() {
		return s.killWorker(s.selectWorker(selector))
	}}
	freeze = faultKind{name: "SIGSTOP of a worker", maxDuration: 6 * time.Second, inject: func(s *faultInjector, selector int) []func() {
		return []func(){s.selectWorker(selector).Freeze()}
	}}
	blackhole = faultKind{name: "partition by blackhole", maxDuration: 6 * time.Second, inject: func(s *faultInjector, selector int) []func() {
		return injectProxyFault(s.selectWorker(selector).Proxies, (*testbed.Proxy).Blackhole)
	}}

	workerFaults = []faultKind{
		kill, kill, freeze, freeze, freeze, blackhole, blackhole,
		{name: "slow network", maxDuration: 8 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			return injectProxyFault(s.selectWorker(selector).Proxies, func(p *testbed.Proxy) { p.Delay(time.Duration(30+selector%250) * time.Millisecond) })
		}},
		{name: "graceful restart of a worker", maxDuration: 2 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			w := s.selectWorker(selector)
			w.Drain()
			return []func(){func() { s.replaceWorker(w) }}
		}},
		{name: "remote shutdown of a worker", maxDuration: 2 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			w := s.selectWorker(selector)
			if w.ID == w.Name { // with a fixed id, a delayed request would stop the replacement
				w.IsStopping = true
				ctx, cancel := context.WithTimeout(s.T.Context(), 500*time.Millisecond)
				defer cancel()
				_ = s.Admin.Shutdown(ctx, w.ID) // etcd may be unreachable; the drain below then stops the worker
			}
			return []func(){func() { w.Drain(); s.replaceWorker(w) }}
		}},
		{name: "kill -9 of the leading worker", maxDuration: 2 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			return s.killWorker(cmp.Or(s.findLeader(), s.selectWorker(selector)))
		}},
		{name: "partition that drops in-flight data", maxDuration: 5 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			proxies := s.selectWorker(selector).Proxies
			injectProxyFault(proxies, func(p *testbed.Proxy) { p.Delay(150 * time.Millisecond) }) // so that replies are in flight
			return []func(){func() {
				injectProxyFault(proxies, (*testbed.Proxy).Disconnect)
			}, func() {
				injectProxyFault(proxies, (*testbed.Proxy).Restore)
			}}
		}},
		{name: "partition from one etcd member", maxDuration: 6 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			return injectProxyFault([]*testbed.Proxy{s.selectWorker(selector).Proxies[selector%len(s.etcd.Members)]}, (*testbed.Proxy).Blackhole)
		}},
		{name: "stalled watches", maxDuration: 5 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			return []func(){stallWatches(s.selectWorker(selector))}
		}},
		{name: "overload", maxDuration: 4 * time.Second, inject: injectOverload},
		{name: "rolling deploy", maxDuration: 5 * time.Second, inject: func(s *faultInjector, _ int) (steps []func()) {
			for i := range s.replicas {
				steps = append(steps, func() {
					s.replicas[i].Drain()
					s.replaceWorker(s.replicas[i])
				})
			}
			return steps
		}},
	}

	etcdFaults = []faultKind{
		{name: "etcd leader change", inject: func(s *faultInjector, _ int) []func() {
			s.etcd.MoveLeader()
			return []func(){func() {}}
		}},
		{name: "kill -9 of an etcd member", maxDuration: 3 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			member := s.selectMember(selector)
			member.Kill()
			return []func(){member.Restart}
		}},
		{name: "partition of an etcd member", maxDuration: 4 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			member := s.selectMember(selector)
			member.Isolate()
			return []func(){member.Rejoin}
		}},
		{name: "SIGSTOP of an etcd member", maxDuration: 4 * time.Second, inject: func(s *faultInjector, selector int) []func() {
			member := s.selectMember(selector)
			member.Freeze()
			return []func(){member.Thaw}
		}},
		{name: "restart of all of etcd", maxDuration: 2 * time.Second, inject: func(s *faultInjector, _ int) []func() {
			s.etcd.Kill()
			return []func(){func() {
				for _, member := range s.etcd.Members {
					member.Restart()
				}
			}}
		}},
	}
)

func (s *faultInjector) selectWorker(selector int) *cluster.Worker {
	return s.replicas[selector%len(s.replicas)]
}

func (s *faultInjector) selectMember(selector int) *testbed.Member {
	return s.etcd.Members[selector%len(s.etcd.Members)]
}

// replaceWorker starts a replacement for old, unless it has one. A fixed instance id is reused.
func (s *faultInjector) replaceWorker(old *cluster.Worker) {
	if i := slices.Index(s.replicas, old); i >= 0 && old.ID == old.Name {
		s.replicas[i] = s.startWorker("", old.Slots)
	} else if i >= 0 {
		s.replicas[i] = s.startWorker(old.ID, old.Slots)
	}
}

func (s *faultInjector) killWorker(w *cluster.Worker) []func() {
	if w.Killed.IsZero() {
		s.checkExitAndKill(w)
		s.faults[len(s.faults)-1].Killed = w.Name
	}
	return []func(){func() { s.replaceWorker(w) }}
}

func stallWatches(w *cluster.Worker) (release func()) {
	w.Signal(syscall.SIGUSR1)
	return func() { w.Signal(syscall.SIGUSR2) }
}

func injectProxyFault(proxies []*testbed.Proxy, inject func(*testbed.Proxy)) []func() {
	for _, proxy := range proxies {
		inject(proxy)
	}
	return []func(){func() { injectProxyFault(proxies, (*testbed.Proxy).Restore) }}
}

// plannedFault is a fault with its offset from the start of the injection.
type plannedFault struct {
	faultKind
	offset, duration time.Duration
	selector         int
}

// planFaults returns a schedule of n faults or, if n is zero, of those that start within duration.
//
// A round has every worker fault, a second apart and overlapping, and two etcd faults. More etcd faults would weaken
// the test, since no lease expires during an etcd election. An isolated kill ends the round, and measures the
// takeover time.
func planFaults(seed uint64, n int, duration time.Duration) []plannedFault {
	random := rand.New(rand.NewPCG(seed, 0))
	var faults []plannedFault
	add := func(k faultKind, second time.Duration) (end time.Duration) {
		phase := time.Second
		if random.IntN(2) == 0 {
			phase = 100 * time.Millisecond // while the second's runs start and their results are stored
		}
		at := second + time.Duration(random.Int64N(int64(phase)))
		length := time.Duration(float64(k.maxDuration) * (0.2 + 0.8*random.Float64()))
		faults = append(faults, plannedFault{k, at, length, random.IntN(1 << 20)})
		return (at + length).Truncate(time.Second) + time.Second
	}
	var etcdOrder []int
	for now := time.Duration(0); len(faults) < n || n == 0 && now < duration; {
		workerFaultsEnd, etcdFaultsEnd := now, now
		for i, k := range random.Perm(len(workerFaults)) {
			workerFaultsEnd = max(workerFaultsEnd, add(workerFaults[k], now+time.Duration(i)*time.Second))
		}
		for range 2 { // sequentially, since some need a quorum
			if len(etcdOrder) == 0 {
				etcdOrder = random.Perm(len(etcdFaults))
			}
			etcdFaultsEnd = add(etcdFaults[etcdOrder[0]], etcdFaultsEnd+time.Duration(random.IntN(6))*time.Second)
			etcdOrder = etcdOrder[1:]
		}
		now = add(kill, max(workerFaultsEnd, etcdFaultsEnd)+leaseTTL) + leaseTTL
	}
	slices.SortStableFunc(faults, func(a, b plannedFault) int { return cmp.Compare(a.offset, b.offset) })
	if n > 0 {
		return faults[:n]
	}
	return slices.DeleteFunc(faults, func(f plannedFault) bool { return f.offset >= duration })
}

// injectFaults injects and ends the faults. A slow step delays the remaining ones by whole seconds, in the same
// order.
func (s *faultInjector) injectFaults(faults []plannedFault) {
	type step struct {
		at time.Duration
		do func()
	}
	var steps []step
	schedule := func(at time.Duration, do func()) {
		steps = append(steps, step{at, do})
		slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	}
	for _, fault := range faults {
		schedule(fault.offset, func() {
			n := len(s.faults)
			s.faults = append(s.faults, injectedFault{Kind: fault.name, From: time.Now()})
			ends := fault.inject(s, fault.selector)
			for i, end := range ends {
				schedule(fault.offset+fault.duration*time.Duration(i+1)/time.Duration(len(ends)), func() {
					end()
					s.faults[n].To = time.Now()
				})
			}
		})
	}
	for startTime := time.Now().Truncate(time.Second).Add(time.Second); len(steps) > 0; {
		next := steps[0]
		steps = steps[1:]
		startTime = startTime.Add(max(0, time.Since(startTime.Add(next.at)).Truncate(time.Second)))
		time.Sleep(time.Until(startTime.Add(next.at)))
		next.do()
	}
	s.triggers.Wait()
}
