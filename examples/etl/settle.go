package main

import (
	"context"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

const (
	accountsPerBatch = 500
	feePercent       = 2
)

// newSettleHandler returns the handler that computes every account's payout. With PerFire each night scans all
// accounts, and a recovery or a rerun continues after that night's last batch.
func (w *warehouse) newSettleHandler() (shardjob.Handler, error) {
	return dataflow.Flow[int, int]{Scope: dataflow.PerFire, Fetch: w.fetchAccounts, Process: w.settleAccounts}.Handler()
}

func (w *warehouse) fetchAccounts(ctx context.Context, s *shardjob.Shard, after int) (dataflow.Batch[int, int], error) {
	accounts, err := w.queryColumn[int](ctx, "SELECT id FROM accounts WHERE id > ? AND id % ? = ? ORDER BY id LIMIT ?",
		after, s.Count, s.Item, accountsPerBatch)
	if err != nil || len(accounts) == 0 {
		return dataflow.Batch[int, int]{}, err
	}
	return dataflow.Batch[int, int]{Records: accounts, Next: accounts[len(accounts)-1]}, nil
}

func (w *warehouse) settleAccounts(ctx context.Context, s *shardjob.Shard, accounts []int) error {
	day, err := s.Date("day")
	for i := 0; err == nil && i < len(accounts); i++ {
		_, err = w.db.ExecContext(ctx, `
			REPLACE INTO payouts
			SELECT ?1, ?2, coalesce(sum(cents), 0) * (100 - ?3) / 100 FROM sales WHERE day = ?1 AND account = ?2`,
			day, accounts[i], feePercent)
	}
	return err
}
