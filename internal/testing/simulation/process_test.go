package simulation

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/model/admission"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/workload"
	"github.com/shardjob/shardjob/timer"
)

// process is one real Scheduler with its link, its wall clock and its journal.
type process struct {
	cluster   *cluster
	name, id  string
	scheduler *shardjob.Scheduler
	link      *link
	timers    *timer.Client[int] // of editedJob, through link
	cancelRun context.CancelFunc
	exited    chan struct{}

	clockOffset atomic.Int64 // a time.Duration
	suspension  outage       // blocks the handlers

	recorder journal.Recorder

	mu            sync.Mutex
	stalls        []journal.Interval
	crashedAt     time.Time
	crashEvents   []journal.Event // the journal at crashedAt
	drainDeadline time.Time
}

// startProcess starts a scheduler. An empty id selects a new one.
func (c *cluster) startProcess(random *rand.Rand, id string) *process {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &process{cluster: c, name: fmt.Sprint("p", len(c.processes)), id: id, exited: make(chan struct{})}
	if id == "" {
		p.id = p.name
	}
	c.processes = append(c.processes, p)
	linkCtx, closeLink := context.WithCancel(context.Background())
	p.link = &link{ctx: linkCtx, random: rand.New(rand.NewPCG(random.Uint64(), 0)), slowOneIn: c.slowOneIn}
	p.clockOffset.Store(int64(drawDuration(random, -c.maxClockSkew, c.maxClockSkew)))
	var options []grpc.DialOption
	for _, newOption := range c.interceptors {
		options = append(options, newOption(p.link))
	}
	client := p.link.newClient(c.server, options...)

	var err error
	p.scheduler, err = shardjob.New(shardjob.Config{
		Etcd: client, Namespace: namespace, InstanceID: p.id, Host: "simulation",
		LeaseTTL: leaseTTL, DrainTimeout: choose(random, 300*time.Millisecond, time.Second, 20*time.Second),
		MaxConcurrent: c.slots, MaxQueue: c.maxQueue, Pools: map[string]int{poolName: poolSize},
		Logger: slog.New(slog.NewMultiHandler(c.log.With("process", p.name).Handler(), p.recorder.NewLogHandler())),
	})
	if err != nil {
		panic(err) // t.Fatal cannot be called from the goroutine of an action
	}
	if p.timers, err = timer.NewClient[int](client, namespace, editedJob); err != nil {
		panic(err)
	}
	host := workload.Host{Recorder: &p.recorder, Sleep: p.sleep, Crash: func() { p.crash(); c.replaceAfter(p, time.Second) }}
	for _, job := range c.jobs {
		if err := host.Register(p.scheduler, job); err != nil {
			panic(err)
		}
	}
	ctx := engine.WithClock(context.Background(), func() time.Time { return time.Now().Add(time.Duration(p.clockOffset.Load())) })
	// The real meter would make admission depend on the load of the machine.
	ctx = engine.WithMeter(ctx, func(int) admission.Sample { return admission.Sample{Time: time.Now(), CPUs: 64} })
	ctx, p.cancelRun = context.WithCancel(ctx)
	go func() {
		defer close(p.exited)
		defer closeLink()
		p.run(ctx)
	}()
	return p
}

func (p *process) run(ctx context.Context) {
	if err := p.scheduler.Run(ctx); err != nil {
		p.cluster.t.Errorf("%s: Run returned %v", p.name, err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !time.Now().Before(p.drainDeadline) {
		p.recorder.Record(ctx, journal.Event{Kind: journal.DrainExpired, Since: p.drainDeadline})
	}
}

// sleep is a handler's work. After a cancellation it returns within the lease guard's margin.
func (p *process) sleep(ctx context.Context, duration time.Duration) error {
	err := workload.Sleep(ctx, duration)
	if err != nil {
		time.Sleep(p.link.drawLatency())
	}
	_ = p.suspension.wait(context.Background()) // that context never ends
	return err
}

// crash makes the scheduler's shutdown, which frees its goroutines, invisible to etcd and to the checker.
func (p *process) crash() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.crashedAt.IsZero() {
		p.link.partition.extend(24 * time.Hour)
		p.crashedAt, p.crashEvents = time.Now(), p.recorder.Events()
		p.cancelRun()
		p.scheduler.Hurry()
	}
}

func (p *process) drain() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.drainDeadline.IsZero() {
		p.drainDeadline = time.Now().Add(p.scheduler.Config().DrainTimeout)
		p.cancelRun()
	}
}

func (p *process) isRunning() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.crashedAt.IsZero() && p.drainDeadline.IsZero()
}

// addStall tells the checker that only Token can fence the process's handlers from from to to.
func (p *process) addStall(from, to time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stalls = append(p.stalls, journal.Interval{From: from, To: to})
}

func (p *process) replayJournal() *journal.Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	events := p.crashEvents
	if events == nil {
		events = p.recorder.Events()
	}
	replayed := &journal.Process{Name: p.name, Slots: p.cluster.slots, MaxQueue: p.cluster.maxQueue, Stalls: p.stalls, Killed: p.crashedAt}
	if err := replayed.Replay(events); err != nil {
		p.cluster.t.Error(err)
	}
	return replayed
}
