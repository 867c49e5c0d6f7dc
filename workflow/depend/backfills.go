package depend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/controller/backfill"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// setOpenBackfills publishes the open downstream backfills to the waiting runs.
func (e *extension) setOpenBackfills(open []*backfill.Backfill) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if slices.EqualFunc(open, e.openBackfills, func(a, b *backfill.Backfill) bool { return a.Rev == b.Rev }) {
		return
	}
	e.openBackfills = open
	for _, pointer := range e.views {
		if view := pointer.Value(); view != nil {
			view.notify()
		}
	}
}

func (e *extension) getOpenBackfills() []*backfill.Backfill {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.openBackfills
}

// yieldToBackfill returns the error that ends the waiting run if it is scheduled or started, and a backfill will run its
// fire. The backfill's upstream fires would otherwise release it, and the fire would run twice. knownBackfills may be
// stale, and only decides whether to read the current ones.
func (w *fireWait) yieldToBackfill(ctx context.Context, knownBackfills []*backfill.Backfill) error {
	job, _ := w.host.Env().Cache.Job(w.workflow)
	if !slices.ContainsFunc(knownBackfills, func(b *backfill.Backfill) bool { return b.WillRun(job, w.fire, 0) }) {
		return nil
	}
	var replacement *backfill.Backfill
	err := w.retryOperation(ctx, "the downstream backfills", func(ctx context.Context) error {
		request, err := w.readOriginRequest(ctx)
		if err != nil || request != "" && !record.IsStartOnRequest(request) {
			return ignoreDecodeError(err)
		}
		// A start that follows the backfill's request is for a later upstream success.
		requestRev := cmp.Or(job.Request(request), &record.Request{}).Rev
		backfills, err := w.backfills.ListOpen(ctx)
		if i := slices.IndexFunc(backfills, func(b *backfill.Backfill) bool { return b.WillRun(job, w.fire, requestRev) }); i >= 0 {
			replacement = backfills[i]
		}
		return ignoreDecodeError(err)
	})
	if replacement == nil {
		return err
	}
	reason := fmt.Sprintf("the downstream backfill %q runs this fire", replacement.ID)
	if w.workflow != w.job { // a skipped step would let the later steps run without its work
		return shardjob.NoRetry(errors.New(reason))
	}
	return shardjob.Skip(reason)
}

// readOriginRequest returns the request of the workflow run that the waiting step belongs to, or else the waiting run's.
func (w *fireWait) readOriginRequest(ctx context.Context) (string, error) {
	if w.workflow == w.job {
		return w.request, nil
	}
	heads, _, err := workflowstore.Store{Registry: w.host.Registry}.ReadHeads(ctx, w.workflow)
	for _, head := range heads {
		if head.StepRequest(w.workflow, strings.TrimPrefix(w.job, w.workflow+".")) == w.request {
			return head.Request, nil
		}
	}
	return w.request, err
}

// findBlockingBackfill returns a note on a backfill that has yet to request a fire of upstream in [first, last], or "".
func (w *fireWait) findBlockingBackfill(upstream string, first, last record.Time, backfills []*backfill.Backfill) string {
	origin, _ := w.upstream[upstream].getPosition()
	for _, b := range backfills {
		if b.Blocks(w.workflow, origin, first, last) {
			return fmt.Sprintf("the downstream backfill %q will run it", b.ID)
		}
	}
	return ""
}
