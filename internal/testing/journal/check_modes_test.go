package journal

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// setResult sets the result at index, which ends with the attempt of process a at the same index.
func (s *scenario) setResult(index int, status Status, state admin.State, reason string) {
	attempt, result := s.a.Attempts[index], &s.job.Ledger[index]
	attempt.Status, result.State, result.Reason, result.Ended = status, state, reason, attempt.End
}

func (s *scenario) useFixedDelay(delay time.Duration) {
	s.job.FixedDelay, s.job.Periods[0].Every = delay, 0
	s.setResult(0, Succeeded, admin.Succeeded, "")
	s.setResult(1, Succeeded, admin.Succeeded, "")
}

// useContinuous makes the first run fail, and the second one move.
func (s *scenario) useContinuous() {
	s.job.Continuous, s.job.Periods[0].Every = true, 0
	s.setResult(0, Failed, admin.Failed, "")
	s.setResult(1, Stopped, admin.Stopped, record.ReasonMoved)
}

// useBroadcast makes a the member of item 0 in both fires, and b that of item 1 at 20.
func (s *scenario) useBroadcast() {
	s.addItem()
	s.job.Broadcast, s.a.Attempts[0].Instance, s.a.Attempts[1].Instance, s.b.Attempts[0].Instance = true, "a", "a", "b"
	s.job.Ledger[0].Member, s.job.Ledger[1].Member, s.job.Ledger[2].Member = "a", "a", "b"
}

// skipFirstMember is useBroadcast with a recorded as absent at 20.
func (s *scenario) skipFirstMember() {
	s.useBroadcast()
	s.removeLastAttempt(admin.Skipped, record.ReasonMemberAbsent)
	s.job.Ledger[1].Ended = toTime(21)
}

// supersede ends the first run at end, for the overlap policy.
func (s *scenario) supersede(end float64) {
	s.job.Overlap, s.a.Attempts[0].End = shardjob.OverlapCancel, toTime(end)
	s.a.Attempts[1].Start, s.a.Attempts[1].End = toTime(28), toTime(29)
	s.setResult(0, Stopped, admin.Stopped, record.ReasonOverlap)
}

// overlapRuns makes the runs of three fires overlap.
func (s *scenario) overlapRuns(maxOverlap int) {
	s.job.Overlap, s.job.MaxOverlap = shardjob.OverlapAllow, maxOverlap
	s.a.Attempts[0].End, s.a.Attempts[1].End = toTime(32), toTime(32)
	s.addAttempt(s.a, 30, 30, 31)
}

// sharePool adds a second job in the same pool, which b runs beside a's second run.
func (s *scenario) sharePool(size int) {
	s.job.Pool, s.Pools = "p", map[string]int{"p": size}
	s.Jobs = append(s.Jobs, &JobHistory{Name: "k", Pool: "p", Periods: []Period{{After: toTime(15), Every: 10 * time.Second}}, Ledger: s.job.Ledger[1:]})
	s.addAttempt(s.b, 20, 20, 21).Job = "k"
}

// pauseAfterFailures fails both fires, and pauses the job at 25.
func (s *scenario) pauseAfterFailures(limit int) {
	s.setResult(0, Failed, admin.Failed, "")
	s.setResult(1, Failed, admin.Failed, "")
	s.job.PauseAfterFailures = limit
	s.job.Periods = append(s.job.Periods, Period{After: toTime(25), Every: 10 * time.Second, Paused: true})
}

func TestCheckModes(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name   string
		change func(s *scenario)
		want   []Violation
	}{
		{"a fixed delay", func(s *scenario) { s.useFixedDelay(9 * time.Second) }, nil},
		{"a delay that counts from the start", func(s *scenario) { s.useFixedDelay(10 * time.Second) }, []Violation{WrongDelay}},
		{"a fixed-delay run before its due time", func(s *scenario) { s.useFixedDelay(time.Second); s.a.Attempts[1].Start = toTime(19) }, []Violation{UnscheduledRun}},
		{"a fixed-delay run with no result", func(s *scenario) { s.useFixedDelay(time.Second); s.job.Ledger = s.job.Ledger[:1] }, []Violation{MissingResult}},
		{"a fixed-delay run that stays open", func(s *scenario) { s.useFixedDelay(time.Second); s.job.Ledger[1].State = admin.Running }, []Violation{MissingResult}},

		{"a continuous job", (*scenario).useContinuous, nil},
		{"an open continuous run", func(s *scenario) { s.useContinuous(); s.job.Ledger[1].State = admin.Running }, nil},
		{"a continuous run that vanished", func(s *scenario) { s.useContinuous(); s.job.Ledger = s.job.Ledger[:1] }, []Violation{LostRun}},
		{"a recovered continuous run", func(s *scenario) { s.useContinuous(); s.takeOver().Status = Stopped }, nil},
		{"a successor before the handler has returned", func(s *scenario) {
			s.useContinuous()
			s.takeOver().Status, s.a.Attempts[1].End = Stopped, toTime(25.5)
		}, []Violation{Overlap}},
		{"a restart without a backoff", func(s *scenario) { s.useContinuous(); s.a.Attempts[0].End = toTime(20) }, []Violation{WrongDelay}},
		{"a move stored as a failure", func(s *scenario) { s.useContinuous(); s.job.Ledger[1].State = admin.Failed }, []Violation{LostRun}},
		{"a continuous success", func(s *scenario) { s.useContinuous(); s.setResult(0, Succeeded, admin.Succeeded, "") }, []Violation{WrongResult}},
		{"a pause that did not happen", func(s *scenario) { s.useContinuous(); s.job.Ledger[1].Reason = record.ReasonPaused }, []Violation{LostRun}},

		{"a broadcast", (*scenario).useBroadcast, nil},
		{"a run on another instance than its member", func(s *scenario) { s.useBroadcast(); s.job.Ledger[2].Member = "c" }, []Violation{WrongMembers}},
		{"one member with two items", func(s *scenario) { s.useBroadcast(); s.job.Ledger[2].Member, s.b.Attempts[0].Instance = "a", "a" }, []Violation{WrongMembers}},
		{"a live instance that is no member", func(s *scenario) { s.skipFirstMember(); s.job.Ledger[1].Member = "c" }, []Violation{WrongMembers}},
		{"a live member recorded as absent", (*scenario).skipFirstMember, []Violation{WrongMembers}},
		{"a crashed member", func(s *scenario) { s.skipFirstMember(); s.a.Leases[0].Aborted = toTime(17) }, nil},
		{"a drained member", func(s *scenario) { s.skipFirstMember(); s.a.Drained = toTime(19) }, nil},

		{"a superseded run", func(s *scenario) { s.supersede(20) }, nil},
		{"a cancellation before the next fire", func(s *scenario) { s.supersede(19) }, []Violation{LostRun}},
		{"a cancellation long after the next fire", func(s *scenario) { s.supersede(26) }, []Violation{MissingCancellation}},
		{"a cancellation without the policy", func(s *scenario) { s.supersede(20); s.job.Overlap = "" }, []Violation{LostRun}},
		{"overlapping runs", func(s *scenario) { s.overlapRuns(3) }, nil},
		{"too many overlapping runs", func(s *scenario) { s.overlapRuns(2) }, []Violation{LimitExceeded}},

		{"two jobs in a pool", func(s *scenario) { s.sharePool(2) }, nil},
		{"a pool over its size", func(s *scenario) { s.sharePool(1) }, []Violation{LimitExceeded}},
		{"a pause after failures", func(s *scenario) { s.pauseAfterFailures(2) }, nil},
		{"a pause after too few failures", func(s *scenario) { s.pauseAfterFailures(3) }, []Violation{WrongPause}},
		{"a second pause for the same failures", func(s *scenario) {
			s.pauseAfterFailures(2)
			s.job.Periods = append(s.job.Periods, Period{After: toTime(26)}, Period{After: toTime(27), Paused: true})
		}, []Violation{WrongPause}},
	} {
		s := newScenario()
		test.change(s)
		violations := Check(&s.History).Violations
		if got := slices.Sorted(maps.Keys(violations)); !slices.Equal(got, test.want) {
			t.Errorf("%s: found %q, want %q", test.name, violations, test.want)
		}
	}
}
