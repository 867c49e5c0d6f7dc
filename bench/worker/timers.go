package main

import (
	"context"
	"log"
	"time"

	"github.com/shardjob/shardjob/bench/load"
	"github.com/shardjob/shardjob/bench/queue"
)

// timerDelay is the time from a timer's planned Set to its fire.
const timerDelay = time.Second

// runTimers sets this process's share of l.Units timers in each second, evenly spaced, one call each. A timer's time
// does not depend on when its call returns, so a system that cannot keep up with the calls shows a growing lag.
func runTimers(ctx context.Context, l load.Load, work handler) error {
	q, err := queue.FindSystem(l.System).Start(ctx, queue.Config{Endpoints: l.Endpoints, Processes: l.Processes, Handler: func(t queue.Timer) { work(t.Unit, t.At) }})
	if err != nil {
		return err
	}
	timers := make(chan queue.Timer)
	for range load.TimerCallers {
		go func() {
			for t := range timers {
				if err := q.Set(ctx, t); err != nil {
					log.Print(err)
				}
			}
		}()
	}
	go func() {
		for second := time.Now().Truncate(time.Second).Add(time.Second); ; second = second.Add(time.Second) {
			for unit := l.Process; unit < l.Units; unit += l.Processes {
				setAt := second.Add(time.Second * time.Duration(unit) / time.Duration(l.Units)).Truncate(time.Millisecond)
				time.Sleep(time.Until(setAt))
				timers <- queue.NewTimer(unit, setAt.Add(timerDelay))
			}
		}
	}()
	return nil
}
