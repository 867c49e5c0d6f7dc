package shardjob_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestACountChangeRepeatsNoWorkOfAHandlerWithoutAPolicy(t *testing.T) {
	for name, test := range map[string]struct{ isItemZeroFinished, savesAtStart, savesAtYield bool }{
		"a finished item":           {isItemZeroFinished: true},
		"a checkpoint":              {savesAtStart: true},
		"a checkpoint at the yield": {savesAtYield: true},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			finishGate, waiting := c.NewGate(), make(chan struct{}, 10)
			c.StartInstance("a", c.NewManualJob("j", 2, func(ctx context.Context, s *shardjob.Shard) error {
				if test.isItemZeroFinished && s.Item == 0 {
					return nil
				}
				if test.savesAtStart {
					if err := saveItemNumber(ctx, s); err != nil {
						return err
					}
				}
				waiting <- struct{}{}
				select {
				case <-s.Yield():
					return errors.Join(saveItemNumber(ctx, s), shardjob.ErrYield)
				case <-finishGate.Opened:
					return nil
				}
			}))
			request := c.SendTrigger("j", admin.TriggerOptions{})
			if <-waiting; test.isItemZeroFinished {
				c.WaitForRuns("j", newStateQuery(admin.Succeeded), 1)
			} else {
				<-waiting
			}
			c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 3))
			testbed.WaitUntil(t, "the count change to wait or to start", func() bool {
				return strings.Contains(c.Log.String(), "a yield would repeat completed work") || c.readStoredJob().Active.Counts[0].Shards == 3
			})
			finishGate.Open()
			if outcome := c.RequireOutcome(request, admin.Succeeded); outcome.Count != 2 {
				t.Errorf("the request ended under count %d, expected 2", outcome.Count)
			}
			c.waitForCount(3)
			if repeats := c.Attempts().Filter(func(r *journal.Attempt) bool { return r.Count == 3 }); len(repeats) > 0 {
				t.Errorf("%d items of the new count repeated the fire", len(repeats))
			}
			if callCount := len(c.Attempts()); !test.savesAtYield && callCount != 2 {
				t.Errorf("the handler was called %d times, expected 2", callCount)
			}
		})
	}
}

func TestAnEndlessHandlerThatCarriesItsCheckpointsYieldsForACountChange(t *testing.T) {
	for name, policy := range map[string]shardjob.CountPolicy{"no policy": "", "carry": shardjob.CountCarry} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			saved := make(chan struct{}, 10)
			job := c.NewManualJob("j", 1, shardjob.WithCountPolicy(policy, func(ctx context.Context, s *shardjob.Shard) error {
				if s.Count == 2 {
					return nil
				}
				if policy == "" && s.Checkpoint() == nil {
					if _, err := s.PreviousCheckpoints(ctx); err != nil {
						return err
					}
				}
				if err := saveItemNumber(ctx, s); err != nil {
					return err
				}
				saved <- struct{}{}
				return yieldUnderCount(1, nil)(ctx, s)
			}))
			first := c.StartInstance("a", job)
			request := c.SendTrigger("j", admin.TriggerOptions{})
			<-saved
			c.RequireNoError(first.Stop())
			c.StartInstance("b", job) // its attempt has a checkpoint, so it does not call PreviousCheckpoints
			<-saved
			c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 2))
			if outcome := c.RequireOutcome(request, admin.Succeeded); outcome.Count != 2 {
				t.Errorf("the request ended under count %d, expected 2", outcome.Count)
			}
		})
	}
}
