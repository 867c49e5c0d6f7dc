package main

import (
	"cmp"
	"context"
	"math"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

// entry is a row of the table.
type entry struct {
	ID, Account, Cents int64
	Txid               uint64
}

// position is a cursor in the table's changes, which are ordered by transaction and then by id.
//
// An id or a timestamp alone would lose rows: a transaction can allocate id 7, and commit after the sync has read id
// 8.
type position struct {
	Txid uint64 `json:"txid"`
	ID   int64  `json:"id"`
}

// syncer copies the rows of entries to entries_copy. Each item has a partition of the accounts.
type syncer struct {
	source, target *pgxpool.Pool
	batchSize      int
}

func (y syncer) newHandler() (shardjob.Handler, error) {
	return dataflow.Flow[entry, position]{
		Fetch:   y.fetch,
		Process: y.process,
		Stream:  true,
		Workers: 2,
		Key:     func(e entry) string { return strconv.FormatInt(e.Account, 10) },
		// All items read one sequence of changes, so a new count repeats none.
		Exact: &dataflow.Exact[entry, position]{
			Item:     func(e entry, count int) int { return int(max(e.Account%int64(count), -e.Account%int64(count))) },
			Position: func(e entry) position { return position{Txid: e.Txid, ID: e.ID} },
			Compare:  func(a, b position) int { return cmp.Or(cmp.Compare(a.Txid, b.Txid), cmp.Compare(a.ID, b.ID)) },
		},
	}.Handler()
}

func (y syncer) fetch(ctx context.Context, s *shardjob.Shard, after position) (batch dataflow.Batch[entry, position], err error) {
	// Every transaction below the horizon has ended, so no row can still appear there.
	var horizon uint64
	if err := y.source.QueryRow(ctx, `SELECT pg_snapshot_xmin(pg_current_snapshot())`).Scan(&horizon); err != nil {
		return batch, err
	}
	rows, err := y.source.Query(ctx, `
		SELECT id, account, cents, txid FROM entries
		WHERE (txid, id) > ($1, $2) AND txid < $3 AND abs(account % $4) = $5
		ORDER BY txid, id LIMIT $6`,
		after.Txid, after.ID, horizon, s.Count, s.Item, y.batchSize)
	if err != nil {
		return batch, err
	}
	if batch.Records, err = pgx.CollectRows(rows, pgx.RowToStructByPos[entry]); err != nil {
		return batch, err
	}
	// After a short batch the item has all its rows below the horizon, and need not scan the others' again.
	batch.Next = position{Txid: horizon - 1, ID: math.MaxInt64}
	if len(batch.Records) == y.batchSize {
		last := batch.Records[y.batchSize-1]
		batch.Next = position{Txid: last.Txid, ID: last.ID}
	}
	return batch, nil
}

// process never replaces a row with the same or an older version. It is therefore idempotent for a batch that is
// repeated after a crash, or written late by a process that was frozen.
func (y syncer) process(ctx context.Context, _ *shardjob.Shard, entries []entry) error {
	var ids, accounts, cents []int64
	var txids []uint64
	for _, e := range entries {
		ids, accounts, cents, txids = append(ids, e.ID), append(accounts, e.Account), append(cents, e.Cents), append(txids, e.Txid)
	}
	_, err := y.target.Exec(ctx, `
		INSERT INTO entries_copy AS old (id, account, cents, txid)
		SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::xid8[])
		ON CONFLICT (id) DO UPDATE SET account = excluded.account, cents = excluded.cents, txid = excluded.txid
		WHERE old.txid < excluded.txid`,
		ids, accounts, cents, txids)
	return err
}
