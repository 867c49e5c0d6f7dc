package fanout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
)

// deadlineSlackDivisor sets how much longer than the retention data is kept, so that few commits rewrite its deadline.
const deadlineSlackDivisor = 8

const restartAdvice = "to run the whole fire again, use rerun --all or a backfill"

var (
	errTrimmed = errors.New("the fire's progress was trimmed, so completed tasks could be repeated; " + restartAdvice)
	errExpired = errors.New("the fire's plan and results have expired; " + restartAdvice)
)

// transition is one commit: the next state, and the changes of the pages that go with it. It is built from a snapshot,
// and discarded if that is outdated.
type transition struct {
	*committer
	batch *batch
	now   record.Time
	state *fanoutstore.State
	// isChanged is set once the commit is needed.
	isChanged bool
	isExpired bool
	// pages has the puts and deletes of pages. They are dropped if deletesData is set.
	pages       etcdkv.Write
	deletesData bool

	// queued, by due time, and failed become new pages.
	queued      map[record.Time][]fanoutstore.Span
	failed      []fanoutstore.Span
	openResults resultPage

	claimed []*task
	// remainingPlan is the part of the finished plan that later commits must store.
	remainingPlan *encodedPlan
	plannedCount  int
}

// buildTransition returns the commit for b, or nil if it would change nothing.
func (c *coordinator) buildTransition(ctx context.Context, b *batch, now time.Time) (*transition, error) {
	t := &transition{
		committer: &c.committer, batch: b, now: record.At(now), isExpired: c.snapshot.IsExpired,
		openResults: c.openResults, queued: map[record.Time][]fanoutstore.Span{},
	}
	if c.snapshot.State != nil {
		t.state = c.snapshot.State.Clone()
		t.releaseAbandonedClaims(c.isAbandoned)
	}
	mayClaim, err := t.startRound(ctx)
	if err != nil {
		return nil, err
	}
	if t.isExpired {
		t.halt(errExpired, true)
	}
	// Without more to claim, the fan-out is about to free its space.
	if c.spaceErr != nil && (t.state.Phase == fanoutstore.Planning || t.state.Next < t.state.Total || t.state.QueuedCount > 0) {
		t.halt(c.spaceErr, false)
	}
	wasPlanned := t.state.IsPlanned
	t.storeResults()
	err = t.requeueFailures(ctx)
	if err == nil && mayClaim && wasPlanned { // the pages of a new plan cannot be read yet
		err = t.claimTasks(ctx)
	}
	if isPermanentError(err) {
		t.halt(err, true)
	} else if err != nil {
		return nil, err
	}
	t.putSpanPages()
	t.updateClaim()
	if t.advancePhase(); mayClaim {
		t.claimStep()
	}
	if t.updateDeadline(); !t.isChanged {
		return nil, nil
	}
	return t, nil
}

// halt stops new claims. The fan-out fails with err once the claims have ended.
func (t *transition) halt(err error, isPermanent bool) {
	if t.state.Error == nil && !t.state.Phase.IsFinal() {
		t.state.Error, t.isChanged = &fanoutstore.Error{Message: err.Error(), Permanent: isPermanent}, true
	}
}

// updateClaim sets the instance's claim to the tasks that it holds after the commit.
func (t *transition) updateClaim() {
	held := slices.Concat(t.batch.retained, t.claimed)
	if t.remainingPlan != nil {
		held = append(held, t.batch.finished[0])
	}
	slices.SortFunc(held, func(a, b *task) int { return cmp.Compare(a.index, b.index) })
	claim := fanoutstore.Claim{Instance: t.session.ID, Lease: t.session.Lease, BaseRev: t.snapshot.Rev}
	for _, task := range held {
		claim.Spans = fanoutstore.AppendSpan(claim.Spans, fanoutstore.Span{First: task.index, Count: 1, Attempts: task.Attempts})
	}
	t.state.Claims = slices.DeleteFunc(t.state.Claims, func(other fanoutstore.Claim) bool { return other.Lease == claim.Lease })
	if len(held) > 0 {
		t.state.Claims = append(t.state.Claims, claim)
	}
}

// isAppliedIn reports whether stored, which can be nil, has t's change of the instance's claim. The other changes of
// t follow from the state alone, so they need not be known.
func (t *transition) isAppliedIn(stored *fanoutstore.State) bool {
	if stored == nil {
		return false
	}
	storedClaim, claim := stored.FindClaim(t.session.Lease), t.state.FindClaim(t.session.Lease)
	if claim == nil {
		return storedClaim == nil && len(t.batch.finished) > 0
	}
	return storedClaim != nil && storedClaim.BaseRev == claim.BaseRev
}

// advancePhase ends a phase that has no work left.
func (t *transition) advancePhase() {
	state, phase := t.state, t.state.Phase
	switch {
	case phase.IsFinal() || len(state.Claims) > 0:
	case state.Error != nil:
		state.Phase = fanoutstore.Failed
	case phase != fanoutstore.Processing || state.Next < state.Total || state.QueuedCount > 0 || state.RequeueBefore != 0:
	case state.FailedCount > 0:
		state.Phase, state.Error = fanoutstore.Failed, &fanoutstore.Error{
			Permanent: !state.Failures.HasRetryable,
			Message:   fmt.Sprintf("%d of %d tasks failed; task %d: %s", state.FailedCount, state.Total, state.Failures.Index, state.Failures.Message),
		}
	case state.SucceededCount+state.SkippedCount != state.Total:
		state.Phase, state.Error = fanoutstore.Failed, &fanoutstore.Error{
			Permanent: true,
			Message:   fmt.Sprintf("%s is inconsistent: %d of %d tasks have completed; %s", t.keys.State, state.SucceededCount+state.SkippedCount, state.Total, restartAdvice),
		}
	case state.HasReduce:
		state.Phase = fanoutstore.Reducing
	default:
		t.succeed()
	}
	t.isChanged = t.isChanged || state.Phase != phase
}

func (t *transition) succeed() {
	t.state.Phase, t.state.Error, t.state.Step = fanoutstore.Succeeded, nil, fanoutstore.Attempts{}
	t.deleteData()
}

func (t *transition) deleteData() {
	t.deletesData, t.isExpired, t.openResults = true, false, resultPage{}
	t.state.DataBytes, t.state.Deadline, t.state.DeadlineBytes = 0, 0, 0
}

// putPage adds a new page.
func (t *transition) putPage(key, value string) {
	t.pages.Put(key, value)
	t.state.DataBytes += int64(len(value) + keyOverhead)
}

func (t *transition) allocatePageNumber() int64 {
	t.state.NextPage++
	return t.state.NextPage
}

// updateDeadline extends the data's expiration, and updates its size once that has doubled or is final.
func (t *transition) updateDeadline() {
	state := t.state
	if t.deletesData || t.isExpired || state.DataBytes == 0 {
		return
	}
	if t.isDeadlineOutdated(state, t.now) || state.DataBytes > 2*state.DeadlineBytes || state.Phase.IsFinal() && t.isChanged {
		state.Deadline, state.DeadlineBytes, t.isChanged = t.now.Add(t.retention).Add(t.retention/deadlineSlackDivisor), state.DataBytes, true
		t.pages.Put(t.keys.Expiration, record.Encode(&record.Expiration{Deadline: state.Deadline, Bytes: state.DataBytes}))
	}
}

func (t *transition) buildWrite() *etcdkv.Write {
	write := &t.pages
	if t.deletesData {
		write = &etcdkv.Write{}
		t.keys.DeleteData(write)
	} else if t.isExpired { // a page without an expiration would never be deleted
		write = &etcdkv.Write{}
	}
	t.state.Updated = t.now
	t.store.GuardSnapshot(write, t.keys, t.snapshot)
	write.Put(t.keys.State, record.Encode(t.state))
	return write
}
