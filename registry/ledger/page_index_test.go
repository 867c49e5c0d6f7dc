package ledger_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/registry/ledger"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestAPageIndexReadsEachPageOnceAndFollowsTrimming(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.NewOn(t, memetcd.NewClient(t), "test")
		reg, ctx := (*status.Reader)(c.Admin).Registry(), context.Background()
		getKey := func(minute int) string {
			return reg.LedgerKey("job") + record.FormatPageName(time.Now().Add(time.Duration(minute)*time.Minute), 1, 1, 1, 1)
		}
		putPage := func(minute int, fire record.Time) {
			page := &record.Page{Count: 1}
			page.Add(record.Result{Fire: fire, State: record.Failed, Ended: fire})
			c.Must(c.Etcd.Put(ctx, getKey(minute), record.Encode(page)))
		}
		var index ledger.PageIndex
		requireFires := func(want ...record.Time) {
			t.Helper()
			rev := c.Must(c.Etcd.Get(ctx, "any", clientv3.WithCountOnly())).Header.Revision
			c.RequireNoError(index.Update(ctx, reg, "job", rev))
			var got []record.Time
			for entry := range index.Entries {
				got = append(got, entry.Fire)
			}
			if !slices.Equal(got, want) {
				t.Fatalf("the index has the fires %v, want %v", got, want)
			}
		}
		for minute := 1; minute <= 4; minute++ {
			putPage(10*minute, record.Time(minute))
		}
		requireFires(1, 2, 3, 4)
		putPage(20, 99) // no writer changes a page, so the index would have this only if it read the page again
		putPage(50, 2)
		requireFires(1, 2, 3, 4, 2)
		putPage(20, 2)

		selected := c.Must(index.Read(ctx, reg, 0, func(entry ledger.IndexEntry) bool { return entry.Overlaps(2, 2) }))
		pageCount := 0
		for page, err := range ledger.Pages(ctx, reg, ledger.Query{Job: "job", Cached: selected}) {
			if err != nil {
				t.Fatal(err)
			}
			if pageCount++; page.Entries[0].Fire != 2 {
				t.Errorf("Read returned a page of the fire %d", page.Entries[0].Fire)
			}
		}
		if pageCount != 2 {
			t.Errorf("Read returned %d pages, want 2", pageCount)
		}

		putPage(15, 5) // it is written late
		requireFires(1, 5, 2, 3, 4, 2)
		c.Must(c.Etcd.Delete(ctx, getKey(10)))
		c.Must(c.Etcd.Delete(ctx, getKey(30)))
		requireFires(5, 2, 4, 2)
		c.Must(c.Etcd.Delete(ctx, reg.LedgerKey("job"), clientv3.WithPrefix()))
		requireFires()
	})
}
