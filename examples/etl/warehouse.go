package main

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"os"
	"path/filepath"

	_ "modernc.org/sqlite" // a pure Go driver
)

// Each write replaces the rows of one business day, so a retry, a rerun or a backfill doubles nothing.
const schema = `
CREATE TABLE IF NOT EXISTS accounts (id INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS sales (day TEXT, store TEXT, account INTEGER, cents INTEGER);
CREATE INDEX IF NOT EXISTS sales_by_day ON sales (day, store);
CREATE TABLE IF NOT EXISTS store_totals (day TEXT, store TEXT, cents INTEGER, PRIMARY KEY (store, day));
CREATE TABLE IF NOT EXISTS payouts (day TEXT, account INTEGER, cents INTEGER, PRIMARY KEY (day, account));`

// warehouse is a directory with the stores' exports, the database and the reports.
type warehouse struct {
	directory string
	db        *sql.DB
}

func openWarehouse(ctx context.Context, directory string) (*warehouse, error) {
	if err := os.MkdirAll(filepath.Join(directory, "reports"), 0o755); err != nil {
		return nil, err
	}
	path := url.PathEscape(filepath.Join(directory, "warehouse.db"))
	db, err := sql.Open("sqlite", "file:"+path+"?_pragma=busy_timeout(10000)&_txlock=immediate")
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1) // SQLite has one writer
	if _, err := db.ExecContext(ctx, schema); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &warehouse{directory, db}, nil
}

// getExportPath returns the CSV file of a store's sales on day. Each line has an account and an amount in cents.
func (w *warehouse) getExportPath(day, store string) string {
	return filepath.Join(w.directory, "exports", day, store+".csv")
}

func (w *warehouse) getReportPath(day string) string {
	return filepath.Join(w.directory, "reports", day+".txt")
}

// queryColumn returns the values of a query that has one column.
func (w *warehouse) queryColumn[T any](ctx context.Context, query string, args ...any) (values []T, err error) {
	rows, err := w.db.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var value T
		if err := rows.Scan(&value); err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, rows.Err()
}
