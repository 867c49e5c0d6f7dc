package journal

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

func TestCheckExactlyOnce(t *testing.T) {
	t.Parallel()
	const period = 10 * time.Second
	for name, test := range map[string]struct {
		change func(s *scenario)
		want   string // a substring of the error; empty for none
	}{
		"no fault":                  {func(*scenario) {}, ""},
		"an incomplete newest fire": {func(s *scenario) { s.getLastAttempt().Count = 2 }, ""},
		"a request":                 {func(s *scenario) { s.addAttempt(s.a, 15, 15, 16).Request = "r" }, ""},
		"a single fire":             {func(s *scenario) { s.a.Attempts = s.a.Attempts[:1] }, "at least 2"},
		"a recovered attempt":       {func(s *scenario) { s.getLastAttempt().Recovered = true }, "is recovered"},
		"a repeat":                  {func(s *scenario) { s.addAttempt(s.a, 20, 22, 23) }, string(WrongResult)},
		"a missing fire":            {func(s *scenario) { s.addAttempt(s.a, 40, 40, 41) }, string(LostRun)},
		"an incomplete older fire":  {func(s *scenario) { s.a.Attempts[0].Count = 2 }, string(LostRun)},
		"a fire off the schedule":   {func(s *scenario) { s.addAttempt(s.a, 15, 15, 16) }, string(UnscheduledRun)},
		"a fire with two counts":    {func(s *scenario) { s.addItem(); s.getLastAttempt().Count = 1 }, string(MixedCounts)},
		"an overlap":                {func(s *scenario) { s.a.Attempts[0].End = toTime(20.5) }, string(Overlap)},
		"another job's attempt":     {func(s *scenario) { s.addAttempt(s.a, 20, 22, 23).Job = "other" }, string(WrongResult)},
	} {
		s := newScenario()
		test.change(s)
		err := Merge(s.a.Attempts, s.b.Attempts).CheckExactlyOnce(period)
		if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}

func TestCheckInferredComparesTheLedger(t *testing.T) {
	t.Parallel()
	addResult := func(s *scenario, state admin.State, reason string) {
		s.job.Ledger = append(s.job.Ledger, admin.Run{FireTime: toTime(30), Count: 1, State: state, Reason: reason})
	}
	for name, test := range map[string]struct {
		change func(s *scenario)
		want   Violation
	}{
		"a skip with a reason":         {func(s *scenario) { addResult(s, admin.Skipped, "paused") }, ""},
		"a skip without a reason":      {func(s *scenario) { addResult(s, admin.Skipped, "") }, LostRun},
		"a success without an attempt": {func(s *scenario) { addResult(s, admin.Succeeded, "") }, LostRun},
		"a skip with an attempt":       {func(s *scenario) { s.job.Ledger[1].State, s.job.Ledger[1].Reason = admin.Skipped, "paused" }, WrongResult},
		"an attempt without a result":  {func(s *scenario) { s.job.Ledger = s.job.Ledger[:1] }, MissingResult},
	} {
		s := newScenario()
		test.change(s)
		violations := s.a.Attempts.CheckInferred(10*time.Second, s.job.Ledger).Violations
		if len(violations) != min(len(test.want), 1) || test.want != "" && violations[test.want] == nil {
			t.Errorf("%s: got %q, want %q", name, violations, test.want)
		}
	}
}

func TestRecorderKeepsAttemptsAndLeasesInMemory(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var recorder Recorder
		logger := slog.New(recorder.NewLogHandler())
		ctx, cancel := context.WithCancelCause(t.Context())
		handler := recorder.WrapHandler(func(ctx context.Context, _ *shardjob.Shard) error {
			recorder.Record(ctx, Event{Kind: Saved, Saved: 7})
			<-ctx.Done()
			return context.Cause(ctx)
		})
		logger.Info(JoinedMessage)
		for range 2 {
			go func() { _ = handler(ctx, &shardjob.Shard{Job: "j", Count: 1}) }()
			time.Sleep(time.Second)
		}
		if running := recorder.Attempts(); slices.ContainsFunc(running, (*Attempt).HasEnded) || running.CheckNoOverlap() == nil {
			t.Errorf("got %v, want two running attempts that overlap", running)
		}

		logger.Warn("lost", "error", shardjob.ErrLeaseLost)
		cancel(shardjob.ErrLeaseLost)
		synctest.Wait()
		var p Process
		requireNoError(t, p.Replay(recorder.Events()))
		if a := p.Attempts[0]; a.Status != Interrupted || !errors.Is(a.Cause, shardjob.ErrLeaseLost) || a.Saved != 7 || !a.Lease.Lost {
			t.Errorf("got %v with counter %d on lease %+v, want an interrupted attempt with counter 7 on a lost lease", a, a.Saved, a.Lease)
		}
	})
}
