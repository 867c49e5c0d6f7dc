package shardjob

import "github.com/shardjob/shardjob/internal/engine"

// TaskIndex returns the index, in its plan, of the task that a fan-out's Process function is called for. In any other
// Shard ok is false.
func (s *Shard) TaskIndex() (index int, ok bool) {
	if s.task == nil || s.task.index < 0 {
		return 0, false
	}
	return s.task.index, true
}

// ExtensionAttempt is for the job kinds of this module. Services do not call it, and it can change with any release.
// Both results are nil in a Shard that a test constructs.
func (s *Shard) ExtensionAttempt() (*Scheduler, *engine.Attempt) { return s.scheduler, s.attempt }

// NewTaskShard is for the job kinds of this module. Services do not call it, and it can change with any release.
//
// It returns the Shard of one task of s's run, with its own output and logger and no checkpoint. Its RunID is
// runIDPrefix followed by name or, if that is empty, by index. The caller sets Attempt, Recovered and Token.
func (s *Shard) NewTaskShard(runIDPrefix, name string, index int) *Shard {
	logger := s.Logger()
	s.mu.Lock()
	defer s.mu.Unlock()
	return &Shard{
		Job: s.Job, Item: s.Item, Count: s.Count, FireTime: s.FireTime, TimeZone: s.TimeZone, Dates: s.Dates, Request: s.Request,
		Continuous: s.Continuous, Attempt: s.Attempt, Recovered: s.Recovered, Token: s.Token, Instance: s.Instance,
		Parameter: s.Parameter, ItemParameter: s.ItemParameter, LastSuccess: s.LastSuccess,

		attempt: s.attempt, scheduler: s.scheduler, baseLogger: logger, progressReader: s.progressReader,
		countPolicy: s.countPolicy, traceContext: s.traceContext,
		task: &shardTask{index: index, runIDPrefix: runIDPrefix, name: name},
	}
}
