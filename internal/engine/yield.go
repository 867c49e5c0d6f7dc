package engine

import "context"

// latch is a flag with a channel that is closed once the flag is set. The channel is allocated on first use.
type latch struct {
	isSet   bool
	channel chan struct{}
}

func (l *latch) set() {
	if l.channel != nil && !l.isSet {
		close(l.channel)
	}
	l.isSet = true
}

func (l *latch) getChannel() <-chan struct{} {
	if l.channel == nil {
		if l.channel = make(chan struct{}); l.isSet {
			close(l.channel)
		}
	}
	return l.channel
}

// YieldRequested returns a channel that is closed when the handler should yield.
func (a *Attempt) YieldRequested() <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.yield.getChannel()
}

func (a *Attempt) requestYield() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.yield.set()
	a.countYield.set()
}

// countYield is an attempt's request to yield for a count change. Attempt.mu guards it.
type countYield struct {
	latch         // set with Attempt.yield, or once waitUntilDue has returned true
	isCountEnding bool
	waitUntilDue  func(context.Context) bool // nil once it has been called
}

// WatchCountChange returns a channel that is closed with that of YieldRequested, and also when the attempt's count
// is ending and waitUntilDue has returned true. waitUntilDue is called at most once, in its own goroutine, with the
// attempt's context.
func (a *Attempt) WatchCountChange(waitUntilDue func(context.Context) bool) <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.countYield.channel == nil {
		a.countYield.waitUntilDue = waitUntilDue
		a.startCountYield()
	}
	return a.countYield.getChannel()
}

// YieldsForCountChange reports whether a count change, and nothing else, has closed the channel of WatchCountChange.
func (a *Attempt) YieldsForCountChange() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.countYield.isSet && !a.yield.isSet
}

// startCountYield calls waitUntilDue if the count is ending. The caller holds a.mu.
func (a *Attempt) startCountYield() {
	if waitUntilDue := a.countYield.waitUntilDue; waitUntilDue != nil && a.countYield.isCountEnding {
		a.countYield.waitUntilDue = nil
		go func() {
			if waitUntilDue(a.ctx) {
				a.mu.Lock()
				defer a.mu.Unlock()
				a.countYield.set()
			}
		}()
	}
}

// requestCountYields asks each running handler of the item to yield if its count is ending.
func (it *assignedItem) requestCountYields() {
	if !it.job.env.Timeline.Closing() {
		return
	}
	for _, state := range it.runStates {
		if a := state.attempt; a != nil {
			a.mu.Lock()
			a.countYield.isCountEnding = true
			a.startCountYield()
			a.mu.Unlock()
		}
	}
}
