package status

import (
	"context"
	"iter"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// ReadPages is ledger.Pages for the snapshot's job, with since as ledger.Query.Since. A cached snapshot reads nothing
// from etcd.
func (s *Snapshot) ReadPages(ctx context.Context, since record.Time) iter.Seq2[ledger.Page, error] {
	return s.pages(ctx, since, s.execution)
}

// IsPinned reports whether r is from Snapshot.Reader, whose callers expect no I/O.
func (r *Reader) IsPinned() bool { return r.pinned != nil }
