package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"strconv"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/testing/journal"
)

// handlers implements one job of the workload.
type handlers struct {
	journal.Job
	Host
}

var errInjected = errors.New("injected failure")

func (h *handlers) handle(ctx context.Context, s *shardjob.Shard) error {
	switch h.Behavior {
	case journal.Flaky:
		return h.failRandomly(ctx, s)
	case journal.Mixed:
		return h.endRandomly(ctx, s)
	case journal.Failing:
		if s.Attempt == 1 || s.Item == 0 && journal.IsFailingFire(s.FireTime) {
			return errInjected
		}
	case journal.Choosing:
		return errors.Join(h.Sleep(ctx, h.Work), setJSONOutput(s, journal.SelectBranch(s.FireTime, s.Token)))
	case journal.Listing:
		return errors.Join(h.Sleep(ctx, h.Work), setJSONOutput(s, journal.ListTasks(s.FireTime, s.Token)))
	case journal.Collecting:
		return h.collectResults(ctx)
	case journal.Broken:
		return errInjected
	case journal.Loaded:
		hotItem := int(time.Now().Unix()/8) % s.Count
		s.ReportLoad(1 / float64(1+(s.Item+s.Count-hotItem)%s.Count))
	case journal.Counting:
		return h.countSteps(ctx, s)
	case journal.Gated:
		return h.waitForGate(ctx, s)
	case journal.Streaming:
		return h.streamRecords(ctx, s)
	case journal.Computing:
		consumeCPU(h.Work)
		return nil
	case journal.Crashing:
		h.Crash()
	}
	return h.Sleep(ctx, h.Work)
}

// repeatBehavior is the handler of a continuous job.
func (h *handlers) repeatBehavior(ctx context.Context, s *shardjob.Shard) error {
	for {
		if err := h.handle(ctx, s); err != nil || h.Behavior == journal.Mixed {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
}

func (h *handlers) failRandomly(ctx context.Context, s *shardjob.Shard) error {
	hash := int(crc32.ChecksumIEEE([]byte(s.RunID())) >> 8)
	switch failures := hash / 2 % (h.Retries + 2); {
	case s.Attempt > failures:
		return h.Sleep(ctx, h.Work)
	case hash%2 == 0:
		return h.Sleep(ctx, time.Hour)
	}
	return errInjected
}

// drawNumber returns a number below limit that depends only on the attempt and on the job's Work.
func (h *handlers) drawNumber(s *shardjob.Shard, limit uint32) uint32 {
	return crc32.ChecksumIEEE(fmt.Append(nil, s.RunID(), s.Attempt, h.Work)) >> 8 % limit
}

func (h *handlers) waitRandomly(ctx context.Context, s *shardjob.Shard) error {
	if h.drawNumber(s, 7) > 0 {
		return nil
	}
	return s.Wait(ctx, func(ctx context.Context, setWaitReason func(string)) error {
		setWaitReason("injected wait")
		return h.Sleep(ctx, time.Second)
	})
}

func (h *handlers) endRandomly(ctx context.Context, s *shardjob.Shard) error {
	if err := h.Sleep(ctx, h.Work); err != nil {
		return err
	}
	switch h.drawNumber(s, 12) {
	case 0:
		return shardjob.Skip("injected skip")
	case 1:
		return journal.ErrPermanent
	case 2:
		return shardjob.RetryAfter(errInjected, 2*time.Second)
	case 3:
		return errInjected
	case 4:
		return h.Sleep(ctx, 4*time.Second)
	}
	return nil
}

func (h *handlers) countSteps(ctx context.Context, s *shardjob.Shard) error {
	const steps = 4
	for range steps {
		select {
		case <-s.Yield():
			return shardjob.ErrYield
		default:
		}
		if err := errors.Join(h.Sleep(ctx, h.Work), h.incrementCounter(ctx, s)); err != nil {
			return err
		}
	}
	return nil
}

func (h *handlers) waitForGate(ctx context.Context, s *shardjob.Shard) error {
	err := h.incrementCounter(ctx, s)
	for err == nil {
		if _, err := os.Stat(h.GatePath); errors.Is(err, os.ErrNotExist) {
			return nil
		}
		err = h.Sleep(ctx, 50*time.Millisecond)
	}
	return err
}

func (h *handlers) streamRecords(ctx context.Context, s *shardjob.Shard) error {
	first, last := journal.GetRecordRange(s.FireTime)
	handler, err := dataflow.Flow[int64, int64]{
		Stream: true, Mode: dataflow.HighThroughput, InFlight: journal.BatchesInFlight,
		Fetch: func(_ context.Context, _ *shardjob.Shard, after int64) (batch dataflow.Batch[int64, int64], err error) {
			for n := cmp.Or(after, first-1) + 1; n <= last && len(batch.Records) < journal.RecordsPerBatch; n++ {
				batch.Records, batch.Next = append(batch.Records, n), n
			}
			return batch, nil
		},
		Process: func(ctx context.Context, _ *shardjob.Shard, records []int64) error {
			err := h.Sleep(ctx, h.Work)
			if err == nil {
				h.Recorder.Record(ctx, journal.Event{Kind: journal.Processed, Records: records})
			}
			return err
		},
	}.Handler()
	if err != nil {
		return err
	}
	return handler(ctx, s)
}

// runHook implements BeforeFire and AfterFire.
func (h *handlers) runHook(ctx context.Context, kind journal.EventKind, fire shardjob.Fire) error {
	called := time.Now()
	err := h.Sleep(ctx, 4*h.Work)
	if err == nil {
		h.Recorder.Record(ctx, journal.Event{Kind: kind, Since: called, Call: &journal.Call{Job: fire.Job, Fire: fire.FireTime, Request: fire.Request}})
	}
	return err
}

func (h *handlers) incrementCounter(ctx context.Context, s *shardjob.Shard) error {
	next := journal.ParseCounter(string(s.Checkpoint())) + 1
	if err := s.SaveCheckpoint(ctx, []byte(strconv.Itoa(next))); err != nil {
		return err
	}
	h.Recorder.Record(ctx, journal.Event{Kind: journal.Saved, Saved: next})
	return nil
}

// consumeCPU spins until the goroutine has used duration of CPU time. A long gap between two clock readings counts
// as descheduled time.
func consumeCPU(duration time.Duration) {
	for last := time.Now(); duration > 0; {
		now := time.Now()
		if gap := now.Sub(last); gap < 100*time.Microsecond {
			duration -= gap
		}
		last = now
	}
}

// Sleep waits for duration, or returns the cause with which ctx ended.
func Sleep(ctx context.Context, duration time.Duration) error {
	if backoff.Sleep(ctx, duration) {
		return nil
	}
	return context.Cause(ctx)
}
