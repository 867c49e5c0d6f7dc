package workload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/timer"
)

// registerQueue registers a journal.TimerQueue. The journal gets both its items' continuous runs and its timers' attempts.
func (h *handlers) registerQueue(sched *shardjob.Scheduler) error {
	job, _, err := timer.NewJob(sched, timer.Config[int]{
		Name: h.Name, Shards: h.Shards, Concurrency: h.TimerSlots, Misfire: h.Misfire, CrashLimit: math.MaxInt16, // no timer causes a crash
		Retry: shardjob.Retry{Max: h.Retries, Delay: journal.RetryDelay},
		Handler: func(ctx context.Context, event timer.Event[int]) error {
			call := journal.NewCall(event.Shard)
			call.Timer, call.Version = event.ID, event.Payload
			return h.Recorder.RecordCall(ctx, call, func(ctx context.Context) error { return h.handleTimer(ctx, event) })
		},
	})
	if err != nil {
		return err
	}
	job.Handler = h.Recorder.WrapHandler(job.Handler)
	return sched.Register(job)
}

func (h *handlers) handleTimer(ctx context.Context, event timer.Event[int]) error {
	work := h.Work
	if h.drawNumber(event.Shard, 16) == 0 {
		work = 700 * time.Millisecond // long enough that the holder stores the run in its record
	}
	if err := h.Sleep(ctx, work); err != nil || h.drawNumber(event.Shard, 5) > 0 {
		return err
	}
	return errInjected
}

// TimerUsers races the calls of timer clients with each other and with the fires.
type TimerUsers struct {
	Seed uint64
	// OneOffCount and RecurringCount are the numbers of concurrent users. Each has one timer at a time.
	OneOffCount, RecurringCount int
	// SelectClient returns the client for one call, given a random number. It is called concurrently.
	SelectClient func(selector int) *timer.Client[int]
}

// Run uses new timers until ctx ends, and returns their histories. It leaves some recurring timers running, and no
// one-off timer that is due later.
func (users TimerUsers) Run(ctx context.Context) []*journal.TimerHistory {
	histories := make([][]*journal.TimerHistory, users.OneOffCount+users.RecurringCount)
	var running sync.WaitGroup
	for index := range histories {
		running.Go(func() {
			random := rand.New(rand.NewPCG(users.Seed, uint64(index)))
			for n := 0; ctx.Err() == nil; n++ {
				u := &timerUser{TimerUsers: users, random: random, ID: newTimerID(index, n)}
				if histories[index] = append(histories[index], &u.TimerHistory); index < users.OneOffCount {
					u.useOneOffTimer()
				} else {
					u.useRecurringTimer(ctx, n == 0)
				}
			}
		})
	}
	running.Wait()
	return slices.Concat(histories...)
}

// newTimerID returns an id in one of five partitions, so that timers share watermarks, and that few items have none.
func newTimerID(user, index int) string {
	for suffix := 0; ; suffix++ {
		if id := fmt.Sprintf("user%d-%d-%d", user, index, suffix); timerstore.FindPartition(id)%13 == 0 {
			return id
		}
	}
}

// timerUser makes the calls for one timer id. They are few, since the checker tries each order of them.
type timerUser struct {
	TimerUsers
	journal.TimerHistory
	random       *rand.Rand
	versionCount int
}

// drawTimeNear returns a time at which a call can arrive just before the claim of a fire, during its run or after it.
func (u *timerUser) drawTimeNear(fire time.Time) time.Time {
	spread := []time.Duration{10 * time.Millisecond, 40 * time.Millisecond, 200 * time.Millisecond}[u.random.IntN(3)]
	return fire.Add(time.Duration(u.random.Int64N(int64(3*spread))) - spread)
}

func (u *timerUser) useOneOffTimer() {
	var due time.Time
	newSet := func() journal.TimerCall {
		u.versionCount++
		due = time.Now().Add(time.Duration(u.random.IntN(400)-50) * time.Millisecond).Truncate(time.Millisecond)
		return journal.TimerCall{Method: journal.SetTimer, Version: u.versionCount, At: due}
	}
	cancel := journal.TimerCall{Method: journal.CancelTimer}
	u.sendCalls(newSet())
	for range u.random.IntN(3) {
		time.Sleep(time.Until(u.drawTimeNear(due)))
		switch u.random.IntN(7) {
		case 0, 1:
			u.sendCalls(newSet())
		case 2, 3:
			u.sendCalls(cancel)
		case 4:
			u.sendCalls(cancel, cancel)
		case 5:
			u.sendCalls(cancel, newSet())
		case 6:
			u.pauseFor(100 * time.Millisecond)
		}
	}
	time.Sleep(max(time.Until(due), 100*time.Millisecond))
}

// useRecurringTimer changes a timer around a few of its fires, and cancels it unless isPermanent is set or ctx has ended.
func (u *timerUser) useRecurringTimer(ctx context.Context, isPermanent bool) {
	u.Every = time.Second
	sendSet := func() {
		u.versionCount++
		u.sendCalls(journal.TimerCall{Method: journal.SetTimer, Version: u.versionCount})
	}
	waitForFire := func() bool {
		next := time.Now().Truncate(u.Every).Add(time.Duration(1+u.random.IntN(2)) * u.Every)
		return Sleep(ctx, time.Until(u.drawTimeNear(next))) == nil && ctx.Err() == nil
	}
	sendSet()
	for i := 0; i < 2 && waitForFire(); i++ {
		if u.random.IntN(3) == 0 {
			u.pauseFor(time.Duration(u.random.Int64N(int64(2 * u.Every))))
		} else {
			sendSet()
		}
	}
	if !isPermanent && waitForFire() {
		u.sendCalls(journal.TimerCall{Method: journal.CancelTimer})
	}
}

func (u *timerUser) pauseFor(duration time.Duration) {
	u.sendCalls(journal.TimerCall{Method: journal.PauseTimer})
	time.Sleep(duration)
	u.sendCalls(journal.TimerCall{Method: journal.ResumeTimer})
}

// sendCalls makes calls concurrently, and records them. It does not retry, so a failed call can apply after later ones.
func (u *timerUser) sendCalls(calls ...journal.TimerCall) {
	var sending sync.WaitGroup
	for i := range calls {
		client := u.SelectClient(u.random.Int())
		sending.Go(func() { u.sendCall(client, &calls[i]) })
	}
	sending.Wait()
	u.Calls = append(u.Calls, calls...)
}

func (u *timerUser) sendCall(client *timer.Client[int], call *journal.TimerCall) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	call.From = time.Now()
	switch call.Method {
	case journal.SetTimer:
		version := timer.Timer[int]{ID: u.ID, At: call.At, Payload: call.Version}
		if u.Every > 0 {
			version.Cron = "@every " + u.Every.String()
		}
		call.IsCancelled, call.Err = client.Replace(ctx, version)
	case journal.CancelTimer:
		call.IsCancelled, call.Err = client.Cancel(ctx, u.ID)
	case journal.PauseTimer:
		call.Err = client.Pause(ctx, u.ID)
	case journal.ResumeTimer:
		call.Err = client.Resume(ctx, u.ID)
	}
	if call.To = time.Now(); errors.Is(call.Err, timer.ErrNotFound) {
		call.Err = nil
	}
}

// TimerProgress is the ids that have caught up. Without it, the retries of later fires would prolong the wait.
type TimerProgress map[string]bool

// CheckCaughtUp returns nil once no timer has an attempt left for a fire up to through. The text of the error changes
// only with progress.
func (isCaughtUp TimerProgress) CheckCaughtUp(ctx context.Context, client *timer.Client[int], through time.Time) error {
	stats, err := client.GetStats(ctx)
	if err != nil {
		return err
	}
	// List omits a cancelled timer whose claimed attempt is open, and Total counts it.
	lag := time.Duration(stats.Total) * time.Second
	for info, err := range client.List(ctx, timer.Query{}) {
		switch lag -= time.Second; {
		case err != nil:
			return err
		case isCaughtUp[info.ID], info.State == timer.Paused, info.State == timer.Failed:
		case info.Cron == "" || !info.Next.After(through) || info.Attempts > 0: // the Next of a retry is not its fire
			lag += time.Second + max(through.Sub(info.Next), 0)
		default:
			isCaughtUp[info.ID] = true
		}
	}
	if lag > 0 {
		return fmt.Errorf("the timers are %v behind in all", lag)
	}
	return nil
}
