package main

import (
	"context"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/workflow"
)

// registerSales registers the workflow that loads the previous day's exports each night.
func (w *warehouse) registerSales(sched *shardjob.Scheduler) error {
	return workflow.Register(sched, workflow.Workflow{
		Name: "sales", Cron: "0 1 * * *", TimeZone: timeZone, Dates: businessDates,
		Steps: []workflow.Step{
			{Name: "list", Handler: withDay(w.listStores)},
			{Name: "load", Handler: withDay(w.loadStore), After: []string{"list"}, ForEach: "list", Shards: 2, Retry: shardjob.Retry{Max: 3}},
			{Name: "find-accounts", Handler: w.findNewAccounts, After: []string{"load"}},
			{
				Name: "open-accounts", Handler: w.openNewAccounts, After: []string{"find-accounts"},
				If: workflow.Condition{Step: "find-accounts", Output: "found"},
			},
			// A join, which runs whether or not the branch is taken.
			{Name: "summarize", Handler: withDay(w.summarizeDay), After: []string{"load", "open-accounts"}},
		},
	})
}

// withDay passes the run's business day to handler.
func withDay(handler func(ctx context.Context, s *shardjob.Shard, day string) error) shardjob.Handler {
	return func(ctx context.Context, s *shardjob.Shard) error {
		day, err := s.Date("day")
		if err != nil {
			return err
		}
		return handler(ctx, s, day)
	}
}

// listStores sets its output to the JSON array of the stores that have an export for day.
func (w *warehouse) listStores(_ context.Context, s *shardjob.Shard, day string) error {
	directory := filepath.Dir(w.getExportPath(day, ""))
	entries, err := os.ReadDir(directory)
	if err != nil {
		return err
	}
	var stores []string
	for _, entry := range entries {
		if store, isExport := strings.CutSuffix(entry.Name(), ".csv"); isExport {
			stores = append(stores, store)
		}
	}
	if len(stores) == 0 {
		return fmt.Errorf("directory %s has no .csv file", directory)
	}
	output, err := json.Marshal(stores)
	if err != nil {
		return err
	}
	return s.SetOutput(output)
}

// loadStore replaces one store's sales of day. It is called once for each element of the output of listStores.
func (w *warehouse) loadStore(ctx context.Context, _ *shardjob.Shard, day string) error {
	store := workflow.InputOf(ctx).Task.Text()
	sales, err := readSales(w.getExportPath(day, store))
	if err != nil {
		return err
	}
	tx, err := w.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, "DELETE FROM sales WHERE day = ? AND store = ?", day, store)
	for i := 0; err == nil && i < len(sales); i++ {
		_, err = tx.ExecContext(ctx, "INSERT INTO sales VALUES (?, ?, ?, ?)", day, store, sales[i].account, sales[i].cents)
	}
	if err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

type sale struct{ account, cents int }

// readSales returns a NoRetry error for a malformed file, which only a new export corrects.
func readSales(path string) ([]sale, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	reader := csv.NewReader(file)
	reader.FieldsPerRecord = 2
	records, err := reader.ReadAll()
	if err != nil {
		return nil, shardjob.NoRetry(fmt.Errorf("%s: %w", filepath.Base(path), err))
	}
	sales := make([]sale, len(records))
	for i, record := range records {
		account, accountErr := strconv.Atoi(record[0])
		cents, centsErr := strconv.Atoi(record[1])
		if accountErr != nil || centsErr != nil || account < 1 {
			return nil, shardjob.NoRetry(fmt.Errorf("%s: record %d is %q; expected a positive account id and cents", filepath.Base(path), i+1, record))
		}
		sales[i] = sale{account, cents}
	}
	return sales, nil
}

const selectNewAccounts = "SELECT account FROM sales EXCEPT SELECT id FROM accounts"

// findNewAccounts selects the branch: its output is "found" or "none".
func (w *warehouse) findNewAccounts(ctx context.Context, s *shardjob.Shard) error {
	var output []byte
	if err := w.db.QueryRowContext(ctx, "SELECT iif(EXISTS ("+selectNewAccounts+"), 'found', 'none')").Scan(&output); err != nil {
		return err
	}
	return s.SetOutput(output)
}

func (w *warehouse) openNewAccounts(ctx context.Context, _ *shardjob.Shard) error {
	_, err := w.db.ExecContext(ctx, "INSERT INTO accounts "+selectNewAccounts)
	return err
}

func (w *warehouse) summarizeDay(ctx context.Context, _ *shardjob.Shard, day string) error {
	_, err := w.db.ExecContext(ctx, `
		REPLACE INTO store_totals
		SELECT day, store, sum(cents) FROM sales WHERE day = ?1 GROUP BY store
		UNION ALL
		SELECT day, store, 0 FROM store_totals WHERE day = ?1 AND store NOT IN (SELECT store FROM sales WHERE day = ?1)`, day)
	return err
}
