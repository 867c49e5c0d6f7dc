package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/fanout"
)

// storeSummary is the result of one task of the report.
type storeSummary struct {
	Store               string
	DayCents, WeekCents int
}

// newReportHandler returns the handler that writes a day's report. It has one task for each store, which the job's
// items pull, so a large store delays no other.
func (w *warehouse) newReportHandler() (shardjob.Handler, error) {
	return fanout.Config[string, storeSummary]{Plan: w.planReport, Process: w.summarizeStore, Reduce: w.writeReport}.Handler()
}

func (w *warehouse) planReport(ctx context.Context, s *shardjob.Shard) ([]string, error) {
	day, err := s.Date("day")
	if err != nil {
		return nil, err
	}
	return w.queryColumn[string](ctx, "SELECT store FROM store_totals WHERE day = ? ORDER BY store", day)
}

func (w *warehouse) summarizeStore(ctx context.Context, s *shardjob.Shard, store string) (storeSummary, error) {
	summary := storeSummary{Store: store}
	day, dayErr := s.Date("day")
	weekStart, weekErr := s.Date("week_start")
	if err := errors.Join(dayErr, weekErr); err != nil {
		return summary, err
	}
	err := w.db.QueryRowContext(ctx, "SELECT sum(iif(day = ?1, cents, 0)), sum(cents) FROM store_totals WHERE store = ?2 AND day BETWEEN ?3 AND ?1",
		day, store, weekStart).Scan(&summary.DayCents, &summary.WeekCents)
	return summary, err
}

// writeReport receives the summaries in plan order.
func (w *warehouse) writeReport(ctx context.Context, s *shardjob.Shard, summaries []storeSummary) error {
	day, err := s.Date("day")
	if err != nil {
		return err
	}
	var report strings.Builder
	for _, summary := range summaries {
		fmt.Fprintf(&report, "%-8s %6d cents, %6d in 7 days\n", summary.Store, summary.DayCents, summary.WeekCents)
	}
	var accountCount, paidCents int
	err = w.db.QueryRowContext(ctx, "SELECT count(*), coalesce(sum(cents), 0) FROM payouts WHERE day = ?", day).Scan(&accountCount, &paidCents)
	if err != nil {
		return err
	}
	fmt.Fprintf(&report, "%-8s %6d cents to %d accounts\n", "payouts", paidCents, accountCount)
	return os.WriteFile(w.getReportPath(day), []byte(report.String()), 0o644)
}
