// Package pressure measures the CPU demand, file descriptors and processes of this process and its
// commands. Its state is global, as the operating system's limits are.
package pressure

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob/internal/model/admission"
)

// Cost is the peak usage of one attempt of a task.
type Cost struct{ Descriptors, Processes int }

// ConnectionCost is the Cost of an HTTP or SQL task: its log, and two sockets while it resolves a
// name or dials both IPv4 and IPv6.
var ConnectionCost = Cost{Descriptors: 3}

// reservedDescriptors and reservedProcesses sum the costs that have been passed to Reserve and not released.
var reservedDescriptors, reservedProcesses atomic.Int64

// Reserve counts cost as used until release is called, so that Measure includes the descriptors and
// processes that a task has yet to open. It never blocks.
func Reserve(cost Cost) (release func()) {
	add := func(sign int) {
		reservedDescriptors.Add(int64(sign * cost.Descriptors))
		reservedProcesses.Add(int64(sign * cost.Processes))
	}
	add(1)
	return func() { add(-1) }
}

var meter = struct {
	sync.Mutex
	goroutines             [3]metrics.Sample
	threads                threadMeter
	descriptors, processes usageMeter
}{
	goroutines: [...]metrics.Sample{
		{Name: "/sched/goroutines/runnable:goroutines"},
		{Name: "/sched/goroutines/running:goroutines"},
		{Name: "/sched/goroutines/not-in-go:goroutines"},
	},
	descriptors: usageMeter{read: readDescriptorUsage, perRun: admission.DescriptorsPerRun},
	processes:   usageMeter{read: readProcessUsage, perRun: admission.ProcessesPerRun},
}

// Measure returns the current usage, without the calling goroutine. startCount is the number of
// handlers that the caller has started since its last call.
func Measure(startCount int) admission.Sample {
	meter.Lock()
	defer meter.Unlock()
	now := time.Now()
	sample := admission.Sample{
		Time:        now,
		Descriptors: meter.descriptors.measure(now, startCount, int(reservedDescriptors.Load())),
		Processes:   meter.processes.measure(now, startCount, int(reservedProcesses.Load())),
	}
	runnableCommands, commandCount := commands.countRunnable(now)
	metrics.Read(meter.goroutines[:])
	count := func(index int) int { return int(meter.goroutines[index].Value.Uint64()) }
	sample.CPUs = runtime.GOMAXPROCS(0)
	// Each command blocks one goroutine in a system call.
	sample.Runnable = max(0, count(0)+count(1)-1) + runnableCommands + meter.threads.countRunnable(now, count(2)-commandCount, sample.CPUs)
	return sample
}

// cacheEntry records when an expensive reading was made and how long it took.
type cacheEntry struct {
	readAt   time.Time
	duration time.Duration
}

// isOlderThan also requires an age of ten times the reading's duration, which limits repeated
// readings to a tenth of a CPU.
func (e *cacheEntry) isOlderThan(now time.Time, age time.Duration) bool {
	return now.Sub(e.readAt) >= max(age, min(10*e.duration, time.Second))
}

func (e *cacheEntry) refresh(read func()) {
	began := time.Now()
	read()
	e.readAt = time.Now()
	e.duration = e.readAt.Sub(began)
}

// usageMeter caches the reading of a resource that has a hard limit.
type usageMeter struct {
	read   func() admission.Usage
	perRun int

	cacheEntry
	usage      admission.Usage
	startCount int // since the reading
	unreserved int // the usage at the last reading with no reservation
}

func (m *usageMeter) measure(now time.Time, startCount, reserved int) admission.Usage {
	const maxAge = 20 * time.Millisecond
	m.startCount += startCount
	// The reading is repeated early if the runs since then can have used a quarter of what was free.
	mayBeShort := m.startCount > 0 && m.usage.Limit > 0 && 4*m.startCount*m.perRun >= m.usage.Limit-m.usage.Used
	if mayBeShort || m.isOlderThan(now, maxAge) {
		m.refresh(func() { m.usage, m.startCount = m.read(), 0 })
		if reserved == 0 || m.usage.Used < m.unreserved {
			m.unreserved = m.usage.Used
		}
	}
	return admission.Usage{Used: max(m.usage.Used+m.startCount*m.perRun, m.unreserved+reserved), Limit: m.usage.Limit}
}

// threadMeter counts the handlers that compute in cgo calls, which the Go scheduler does not tell
// from those that are blocked in system calls.
type threadMeter struct {
	cacheEntry
	blocked int // goroutines outside Go whose threads were not runnable at the reading
}

func (m *threadMeter) countRunnable(now time.Time, outsideGo, cpuCount int) int {
	if outsideGo <= cpuCount {
		m.blocked = 0
		return 0
	}
	if m.isOlderThan(now, time.Millisecond) {
		m.refresh(func() { m.blocked = outsideGo - max(0, countRunnableThreads()-cpuCount) })
	}
	m.blocked = min(m.blocked, outsideGo)
	return outsideGo - m.blocked
}
