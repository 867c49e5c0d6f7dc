package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Snapshot is one job with its items at one time. It is immutable and safe for concurrent use.
type Snapshot struct {
	Job     *registry.Job
	Servers *registry.Servers
	// Items has those of the current count. It is nil for a job with no active config.
	Items map[int]*itemstore.Item
	// OpenRuns has the runs without a result, ordered by item.
	OpenRuns []Run
	Time     time.Time
	// Modes is zero for a job with no active config, and Members is nil unless the current count is a broadcast count.
	Modes   record.Modes
	Members []string
	// PauseReason and PauseScope are as in registry.Pause. NewSnapshot sets neither.
	PauseReason *record.PauseReason
	PauseScope  *record.PauseScope

	reg       *registry.Registry
	rev       int64             // of Items; the Read methods read the ledger at the same revision
	execution *ledger.Execution // the ledger for the Cached methods
}

// NewSnapshot returns the snapshot of items that have been read already.
func NewSnapshot(reg *registry.Registry, job *registry.Job, servers *registry.Servers, items map[int]*itemstore.Item, now time.Time) *Snapshot {
	s := &Snapshot{Job: job, Servers: servers, Items: items, Time: now, reg: reg}
	if job.Active != nil {
		s.Modes, s.Members = job.Active.Modes(), job.Active.GetMembers(job.Active.Counts[0].Epoch)
		for index := range job.Active.Counts[0].Shards {
			s.addOpenRuns(index)
		}
	}
	return s
}

// NewCachedSnapshot returns the snapshot of a watch cache's execution. Only such a snapshot has the Cached methods,
// which read nothing from etcd.
func NewCachedSnapshot(reg *registry.Registry, job *registry.Job, servers *registry.Servers, execution *ledger.Execution, pauseReason *record.PauseReason, now time.Time) *Snapshot {
	var items map[int]*itemstore.Item
	if job.Active != nil {
		items = ledger.DecodeItems(reg, job, execution, servers)
	}
	s := NewSnapshot(reg, job, servers, items, now)
	s.execution, s.PauseReason = execution, pauseReason
	return s
}

// Reader returns a reader whose ReadJob and ReadSnapshot return s for its job, without I/O and without an error.
// Converted to an admin.Client, it presents s in admin's types.
func (s *Snapshot) Reader() *Reader { return &Reader{reg: s.reg, pinned: s} }

// addOpenRuns adds an item's runs that have no result, except early claims of fires that are not due.
func (s *Snapshot) addOpenRuns(index int) {
	it := s.Items[index]
	for _, open := range it.Open {
		if open.Request == "" && !open.Recovered && !open.Continuous && !s.isDue(open.Fire) {
			continue
		}
		run := NewRun(s.Job.Name, s.newPage(), record.Result{Item: index, Started: open.Started,
			Fire: open.Fire, Request: open.Request, State: record.Pending, Message: cmp.Or(open.Waiting, open.Message),
			Attempts: open.Failures, Recovered: open.Recovered, FormerJob: open.FormerJob, Member: s.GetMember(index)})
		if it.Alive {
			run.Instance = it.Holder
		}
		switch {
		case !it.Alive || !open.Claimed:
			if run.RetryAt = open.RetryAt.Time(); it.Alive && open.Queued != "" {
				run.QueuedFor, run.RetryAt = open.Queued, time.Time{}
				run.Message = cmp.Or(run.Message, "queued for "+open.Queued)
			}
		case open.Waiting != "" && !s.Job.Active.IsRunningSteps(open.Waiting):
			run.State, run.Attempts = record.Waiting, open.Failures+1
		case s.Servers.EtcdFull:
			run.State, run.Attempts, run.Message = record.Unknown, open.Failures+1, "etcd is full, so the run may have ended"
		default:
			run.State, run.Attempts = record.Running, open.Failures+1
		}
		s.OpenRuns = append(s.OpenRuns, run)
	}
}

// GetMember returns the instance that an item of a broadcast job belongs to, and "" for another job.
func (s *Snapshot) GetMember(item int) string {
	if s.Members == nil {
		return ""
	}
	return s.Members[item]
}

// getRunStatus returns one of OpenRuns in the ledger's form.
func (s *Snapshot) getRunStatus(open Run) record.RunStatus {
	v := record.RunStatus{Fire: record.At(open.FireTime), Request: open.Request, State: open.State, Message: open.Message, Recovered: open.Recovered, Member: open.Member}
	for _, run := range s.Items[open.Item].Open {
		if run.Fire == v.Fire && run.Request == v.Request {
			if v.CutOff = run.CutOff; run.SingleItem {
				v.Total = 1
			}
		}
	}
	if request := s.Job.Request(open.Request); request != nil {
		v.Kind, v.Of, v.Total = request.Kind, request.Of, len(request.Items)
	}
	return v
}

// newPage returns an empty page of the current count.
func (s *Snapshot) newPage() *record.Page {
	return &record.Page{Epoch: s.Job.Active.Counts[0].Epoch, Count: s.Job.Active.Counts[0].Shards}
}

// pages is ledger.Pages for the snapshot's job.
func (s *Snapshot) pages(ctx context.Context, since record.Time, cached *ledger.Execution) iter.Seq2[ledger.Page, error] {
	query := ledger.Query{Job: s.Job.Name, Items: s.Items, Rev: s.rev, Since: since, Cached: cached}
	if s.Job.Active != nil {
		query.Count = s.Job.Active.Counts[0]
	}
	return ledger.Pages(ctx, s.reg, query)
}

// cachedPages yields the readable pages of the watch cache, which involves no I/O and so no error.
func (s *Snapshot) cachedPages(yield func(*record.Page) bool) {
	for page, err := range s.pages(context.Background(), 0, s.execution) {
		if err != nil || page.Unreadable == nil && !yield(page.Page) {
			return
		}
	}
}

// decodeCachedPages returns the readable pages of the watch cache, with an ErrUnreadable if there are others.
func (s *Snapshot) decodeCachedPages() (pages []*record.Page, _ error) {
	var unreadable []error
	for page, err := range s.pages(context.Background(), 0, s.execution) {
		switch {
		case err != nil:
			return pages, WrapJobError(s.Job.Name, err)
		case page.Unreadable != nil:
			unreadable = append(unreadable, page.Unreadable)
		default:
			pages = append(pages, page.Page)
		}
	}
	return pages, WrapJobError(s.Job.Name, newUnreadableError(unreadable))
}

// ErrUnreadable is admin.ErrUnreadable.
var ErrUnreadable = errors.New("results may be missing")

// newUnreadableError returns nil if pages is empty.
func newUnreadableError(pages []error) error {
	const maxListed = 3
	if len(pages) == 0 {
		return nil
	}
	var text strings.Builder
	for _, page := range pages[:min(len(pages), maxListed)] {
		fmt.Fprintf(&text, "%v; ", page)
	}
	if len(pages) > maxListed {
		fmt.Fprintf(&text, "and %d more pages; ", len(pages)-maxListed)
	}
	return fmt.Errorf("%w: %sif a newer release wrote such a key, read it with that release, and otherwise delete it", ErrUnreadable, &text)
}
