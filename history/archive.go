package history

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// maxRows keeps a statement within every server's limits on parameters and packets, and maxEmbeddedRows limits
	// how long a transaction blocks the readers of a SQLite file.
	maxRows, maxEmbeddedRows = 512, 4096
	// statementTimeout ends a statement on an unresponsive connection.
	statementTimeout = 30 * time.Second
)

// archive writes rows. Each row's key is derived from the ledger alone, so a repeated write, after a crash or a lost
// response, is idempotent. Only the audit log may be written concurrently with the runs.
type archive struct {
	db                     *sql.DB
	namespace              string
	runs, gaps, ids, audit table
	// onReplaced is called if ensureTables reads an identity that differs from the first.
	onReplaced func()

	embeddedMu sync.Mutex // see lockEmbedded

	prepared bool
	identity string // set by the first successful ensureTables
}

func (a *archive) exec(ctx context.Context, statement string, values ...any) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	_, err := a.db.ExecContext(ctx, statement, values...)
	return err
}

func (a *archive) runTransaction(ctx context.Context, do func(context.Context, *sql.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	tx, err := a.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := do(ctx, tx); err != nil {
		_ = tx.Rollback() // err is the cause
		return err
	}
	return tx.Commit()
}

func (a *archive) createTable(ctx context.Context, t table) error {
	return a.runTransaction(ctx, func(ctx context.Context, tx *sql.Tx) error {
		for _, statement := range t.buildCreateStatements() {
			if _, err := tx.ExecContext(ctx, statement); err != nil {
				return err
			}
		}
		return nil
	})
}

// ensureTable creates t if it is missing. It probes first, since the user may lack the CREATE privilege, which even
// IF NOT EXISTS requires.
func (a *archive) ensureTable(ctx context.Context, t table) (isCreated bool, err error) {
	if a.exec(ctx, t.buildProbeQuery()) == nil {
		return false, nil
	}
	createErr := a.createTable(ctx, t) // a concurrent process may have created it
	switch err := a.exec(ctx, t.buildProbeQuery()); {
	case err == nil:
		return true, nil
	case a.exec(ctx, "SELECT 1 FROM "+t.quotedName+" WHERE 1 = 0") == nil, createErr == nil:
		return false, fmt.Errorf("the table %s exists, and cannot be used: %w", t.quotedName, err)
	}
	return false, fmt.Errorf("creating the table %s: %w", t.quotedName, createErr)
}

// ensureTables creates the missing tables of the runs, and reads the archive's identity.
func (a *archive) ensureTables(ctx context.Context) error {
	if a.prepared {
		return nil
	}
	for _, t := range []table{a.runs, a.gaps} {
		if _, err := a.ensureTable(ctx, t); err != nil {
			return err
		}
	}
	identity, err := a.readIdentity(ctx)
	if err != nil {
		return err
	}
	if a.identity != "" && a.identity != identity {
		a.onReplaced()
		return errReplaced
	}
	a.identity, a.prepared = identity, true
	return nil
}

// lockEmbedded serializes the writers of runs and of audit entries on an embedded database, which would otherwise
// refuse one of them as busy.
func (a *archive) lockEmbedded() (unlock func()) {
	if !a.runs.embedded {
		return func() {}
	}
	a.embeddedMu.Lock()
	return a.embeddedMu.Unlock
}

func (a *archive) insertRows(ctx context.Context, t table, values []any) error {
	defer a.lockEmbedded()()
	if err := a.ensureTables(ctx); err != nil {
		return err
	}
	if err := a.writeRows(ctx, t, values); err != nil {
		a.prepared = false // the table may have been dropped or renamed
		return fmt.Errorf("writing to the table %s: %w", t.quotedName, err)
	}
	return nil
}

// writeRows sends a server one statement. A transaction could be left open by a disconnected process, and would then
// block its successor on the same rows.
func (a *archive) writeRows(ctx context.Context, t table, values []any) error {
	if !t.embedded {
		return a.exec(ctx, t.buildInsertStatement(len(values)/len(t.columns)), values...)
	}
	return a.runTransaction(ctx, func(ctx context.Context, tx *sql.Tx) error {
		statement, err := tx.PrepareContext(ctx, t.buildInsertStatement(1))
		if err != nil {
			return err
		}
		defer statement.Close()
		for row := range slices.Chunk(values, len(t.columns)) {
			// ctx ends the transaction. A driver would watch it with a goroutine for each row.
			if _, err := statement.ExecContext(context.WithoutCancel(ctx), row...); err != nil {
				return err
			}
		}
		return nil
	})
}

// getChunkSize returns how many of rows go into the next write. For a server it is a power of two, since drivers
// cache a prepared statement for each size.
func (d *dialect) getChunkSize(rows int) int {
	if d.embedded {
		return min(rows, maxEmbeddedRows)
	}
	return min(1<<(bits.Len(uint(rows))-1), maxRows)
}

func (a *archive) addRuns(ctx context.Context, runs []admin.Run) error {
	t := a.runs
	for len(runs) > 0 {
		chunk := runs[:t.getChunkSize(len(runs))]
		runs = runs[len(chunk):]
		values := make([]any, 0, len(chunk)*len(t.columns))
		for _, r := range chunk {
			fires := sql.NullInt64{Int64: max(r.Fires, 1), Valid: r.Through.IsZero() || r.Fires > 0}
			values = append(values,
				a.namespace, sanitizeName(r.Job), t.formatTime(r.FireTime), r.Item, sanitizeName(r.Request), sanitizeText(r.ID), r.Count,
				sanitizeName(string(r.State)), sanitizeName(r.Reason), sanitizeText(r.Message), sanitizeName(r.Instance), r.Attempts, r.Recovered,
				t.formatTime(r.Started), t.formatTime(r.Ended), t.formatTime(r.Through), fires)
		}
		if err := a.insertRows(ctx, t, values); err != nil {
			return err
		}
	}
	return nil
}

func (a *archive) addGap(ctx context.Context, gap follow.Gap) error {
	t := a.gaps
	return a.insertRows(ctx, t, []any{a.namespace, sanitizeName(gap.Job), gap.Rev, t.formatTime(gap.From.Time()), t.formatTime(gap.Through.Time()), sanitizeText(gap.Reason)})
}

// sanitizeText replaces the bytes that PostgreSQL rejects. One rejected row would block all later ones.
func sanitizeText(s string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(s, "\uFFFD"), "\x00", "\uFFFD")
}

// sanitizeName also truncates to record.MaxName, which only a manually written key can exceed.
func sanitizeName(s string) string { return sanitizeText(s[:min(len(s), record.MaxName)]) }

// errReplaced means that the tables are no longer those to which the follower's position belongs.
var errReplaced = errors.New("the history's database or tables were replaced")

// buildIDTable defines a table of one row with a random id. A connection string cannot identify a database: one path
// is another file on each host, and one server has many addresses.
func (d *dialect) buildIDTable(name string) table {
	return table{dialect: d, quotedName: d.quote + name + "_id" + d.quote, primaryKey: "singleton", columns: [][2]string{
		{"singleton", "integer NOT NULL"}, {"id", d.nameType + " NOT NULL"},
	}}
}

// readIdentity returns a value that is equal in all processes that write to the same tables. The runs
// table must exist.
func (a *archive) readIdentity(ctx context.Context) (string, error) {
	query := "SELECT id FROM " + a.ids.quotedName
	id, err := a.queryText(ctx, query)
	if err != nil {
		if !errors.Is(err, sql.ErrNoRows) {
			_ = a.createTable(ctx, a.ids) // the query reports the outcome, also of a concurrent process
		}
		_ = a.writeRows(ctx, a.ids, []any{1, rand.Text()}) // likewise
		id, err = a.queryText(ctx, query)
	}
	if err != nil && a.ids.serverQuery != "" { // the user has privileges on the other tables only
		id, err = a.queryText(ctx, a.ids.serverQuery)
	}
	if err != nil {
		return "", fmt.Errorf("reading the table %s: %w", a.ids.quotedName, err)
	}
	if a.ids.embedded {
		path, err := a.queryText(ctx, "SELECT file FROM pragma_database_list WHERE name = 'main'")
		if err != nil {
			return "", fmt.Errorf("reading the database's path: %w", err)
		}
		id += formatInode(path) // a copy of the file has the same row, and needs its own position
	}
	digest := sha256.Sum256([]byte(id + a.runs.quotedName))
	return fmt.Sprintf("%x", digest[:8]), nil
}

func (a *archive) queryText(ctx context.Context, query string) (text string, err error) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	err = a.db.QueryRowContext(ctx, query).Scan(&text)
	return text, err
}
