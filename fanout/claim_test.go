package fanout

import (
	"errors"
	"testing"

	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestQueuePageNewerThanSnapshotIsConflict(t *testing.T) {
	t.Parallel()
	etcd := memetcd.NewClient(t)
	reg, err := registry.New(etcd, "test", 0)
	if err != nil {
		t.Fatal(err)
	}
	c := &committer{store: fanoutstore.Store{Registry: reg, Job: "export"}}
	c.keys = c.store.GetKeys(c.id)
	page := &fanoutstore.SpanPage{Spans: []fanoutstore.Span{{First: 0, Count: 1}}}
	response, err := etcd.Put(t.Context(), c.keys.FormatQueueKey(0, 1), record.Encode(page))
	if err != nil {
		t.Fatal(err)
	}
	c.snapshot.ReadRev = response.Header.Revision - 1
	next := &transition{
		committer: c, batch: &batch{idleCount: 1, claimCount: 1},
		state: &fanoutstore.State{Phase: fanoutstore.Processing, Total: 1, Next: 1, QueuedCount: 1},
	}
	if err := next.claimTasks(t.Context()); !errors.Is(err, errConflict) {
		t.Errorf("claimTasks returned %v, want %v", err, errConflict)
	}
}
