package fanout_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
)

var seedCount = flag.Int("seeds", 8, "the number of seeds of TestPromisesHoldUnderFaults")

// plannedTask identifies the call of Plan that returned it.
type plannedTask struct {
	PlanNumber, Index int
	Padding           string
}

// faultModel checks the calls of one fire.
type faultModel struct {
	t                  *testing.T
	seed               uint64
	taskCount, padding int

	mu                      sync.Mutex
	planCount, usedPlan     int
	isRunning, hasSucceeded map[int]bool // by index; Reduce has -1
	tokens                  map[int]int64
	isRepaired              bool
}

func (m *faultModel) plan(ctx context.Context, _ *shardjob.Shard) ([]plannedTask, error) {
	m.mu.Lock()
	m.planCount++
	if m.usedPlan != 0 {
		m.t.Error("Plan was called after a task had run")
	}
	tasks, padding := make([]plannedTask, m.taskCount), strings.Repeat("x", m.padding)
	for i := range tasks {
		tasks[i] = plannedTask{m.planCount, i, padding}
	}
	m.mu.Unlock()
	_, err := sleepTask(ctx, 0, 300*time.Millisecond)
	return tasks, err
}

// runChecked simulates an attempt that takes duration and returns result.
func (m *faultModel) runChecked(ctx context.Context, s *shardjob.Shard, index int, duration time.Duration, result error) error {
	m.mu.Lock()
	if m.isRunning[index] || m.hasSucceeded[index] && !s.Recovered || s.Token <= m.tokens[index] {
		m.t.Errorf("task %d started with Recovered %t and Token %d; running: %t, succeeded: %t, last token: %d",
			index, s.Recovered, s.Token, m.isRunning[index], m.hasSucceeded[index], m.tokens[index])
	}
	m.isRunning[index], m.tokens[index] = true, s.Token
	m.mu.Unlock()
	if _, err := sleepTask(ctx, index, duration); err != nil {
		result = err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isRunning[index], m.hasSucceeded[index] = false, m.hasSucceeded[index] || result == nil
	return result
}

func (m *faultModel) process(ctx context.Context, s *shardjob.Shard, task plannedTask) (int, error) {
	random := rand.New(rand.NewPCG(m.seed, uint64(task.Index)))
	duration, kind := time.Duration(random.ExpFloat64()*float64(5*time.Millisecond)), random.IntN(100)
	var result error
	m.mu.Lock()
	if m.usedPlan != 0 && m.usedPlan != task.PlanNumber {
		m.t.Errorf("task %d is from plan %d, and an earlier one was from plan %d", task.Index, task.PlanNumber, m.usedPlan)
	}
	switch m.usedPlan = task.PlanNumber; {
	case kind < 3:
		duration *= 500
	case kind < 8 && s.Attempt == 1, kind == 8 && !m.isRepaired:
		result = errUnavailable
	}
	m.mu.Unlock()
	return task.Index, m.runChecked(ctx, s, task.Index, duration, result)
}

func (m *faultModel) reduce(ctx context.Context, s *shardjob.Shard, results []int) error {
	m.mu.Lock()
	for i := range m.taskCount {
		if len(results) != m.taskCount || results[i] != i || !m.hasSucceeded[i] {
			m.t.Errorf("Reduce got %d of %d results, and that of task %d is wrong", len(results), m.taskCount, i)
			break
		}
	}
	m.mu.Unlock()
	return m.runChecked(ctx, s, -1, 300*time.Millisecond, nil)
}

// startUnreliableInstance runs an instance whose transactions are delayed, and sometimes lose their request or their
// response.
func (f *testFanOut) startUnreliableInstance(seed uint64, job shardjob.Job) (drain, crash func()) {
	var callCount atomic.Uint64
	config := shardjob.Config{LeaseTTL: 3 * time.Second, DrainTimeout: time.Second, MaxConcurrent: int(1 + seed%4)}
	return f.startInterceptedInstance(config, job,
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if !strings.HasSuffix(method, "/Txn") {
				return invoke(ctx, method, request, reply, conn, options...)
			}
			random := rand.New(rand.NewPCG(seed, callCount.Add(1)))
			errLost, fault := status.Error(codes.Internal, "the connection was reset"), random.IntN(30)
			if time.Sleep(time.Duration(random.IntN(8)) * time.Millisecond); fault == 0 {
				return errLost
			}
			err := invoke(ctx, method, request, reply, conn, options...)
			if fault == 1 {
				return errLost
			}
			return err
		})
}

// TestPromisesHoldUnderFaults runs one fire through crashes, drains, stops, pauses and lost responses, and reruns it
// until it succeeds.
func TestPromisesHoldUnderFaults(t *testing.T) {
	t.Parallel()
	for seed := range uint64(*seedCount) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runOnFakeClock(t, func(t *testing.T, f *testFanOut) { checkPromises(t, f, seed) })
		})
	}
}

func checkPromises(t *testing.T, f *testFanOut, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	m := &faultModel{t: t, seed: seed, taskCount: 1 + random.IntN(400), isRunning: map[int]bool{}, hasSucceeded: map[int]bool{}, tokens: map[int]int64{}}
	if seed%4 == 0 { // the plan needs several commits
		m.padding = min(1<<20/m.taskCount, fanout.MaxTaskBytes/2)
	}
	job := f.newJob(1+random.IntN(8), fanout.Config[plannedTask, int]{
		Plan: m.plan, Process: m.process, Reduce: m.reduce, Retry: shardjob.Retry{Max: 1, Delay: 200 * time.Millisecond, Jitter: 0.5},
	})
	job.Retry.Max = random.IntN(2)
	type instance struct{ drain, crash func() }
	instances := make([]instance, 1+random.IntN(3))
	for i := range instances {
		instances[i].drain, instances[i].crash = f.startUnreliableInstance(random.Uint64(), job)
	}
	first := f.trigger()
	request := first
	for faultCount, rerunCount := 0, 0; ; {
		if faultCount++; faultCount <= 8 {
			time.Sleep(time.Duration(random.IntN(1200)) * time.Millisecond)
			victim := &instances[random.IntN(len(instances))]
			switch fault := random.IntN(6); fault {
			case 0, 1, 2, 3:
				[]func(){victim.drain, victim.crash}[min(fault, 1)]()
				victim.drain, victim.crash = f.startUnreliableInstance(random.Uint64(), job)
			case 4:
				// The request can have ended.
				_, _ = f.Admin.Stop(f.Ctx, jobName, admin.StopOptions{Request: request.ID})
			default:
				f.RequireNoError(f.Admin.Pause(f.Ctx, jobName))
				time.Sleep(500 * time.Millisecond)
				f.RequireNoError(f.Admin.Resume(f.Ctx, jobName))
			}
			f.readProgress()
			if random.IntN(3) > 0 {
				continue
			}
		}
		outcome := f.WaitForOutcome(request)
		if outcome.State == admin.Succeeded {
			break
		}
		if rerunCount++; rerunCount > 10 {
			t.Fatalf("the outcome after 10 reruns is %+v", outcome)
		}
		m.mu.Lock()
		m.isRepaired = true
		m.mu.Unlock()
		request = f.rerun(admin.RerunOptions{Request: first.ID})
	}
	f.requireNoData()
	m.mu.Lock()
	defer m.mu.Unlock()
	if progress := f.readProgress(); !m.hasSucceeded[-1] || progress.Phase != "succeeded" || progress.Succeeded != m.taskCount {
		t.Errorf("the fire succeeded with the progress %#v; Reduce has succeeded: %t", progress, m.hasSucceeded[-1])
	}
}
