package sqltask

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	sqlitedriver "modernc.org/sqlite"

	"github.com/shardjob/shardjob/task"
)

// sqliteTimeLayout is the format of SQLite's datetime(), so that times compare correctly as text.
const sqliteTimeLayout = "2006-01-02 15:04:05.999999999"

var (
	// sqliteQuotedText matches a literal, a quoted name or a comment, in which ';' ends no statement.
	sqliteQuotedText = regexp.MustCompile(`(?s)'[^']*'|"[^"]*"|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|` + "`[^`]*`")
	// sqliteStatement matches one statement without its quoted text. A trigger's body contains ';'.
	sqliteStatement = regexp.MustCompile(`(?is)^\s*(?:CREATE\s+(?:TEMP\w*\s+)?TRIGGER\b.*;\s*END|[^;]*)[\s;]*$`)
)

// checkSingleStatement refuses several statements in one query for SQLite. Its driver would run them
// without a transaction, and bind the same first arguments to each.
func checkSingleStatement(driver, query string) error {
	if driver != sqlite || sqliteStatement.MatchString(sqliteQuotedText.ReplaceAllString(query, " ")) {
		return nil
	}
	return errors.New("the query has several statements; make each an element of transaction")
}

type sqliteSession struct{ sqlConnection }

func connectSQLite(ctx context.Context, dsn string, _ *task.Redactor, _ func(string)) (session, error) {
	db, err := sql.Open("sqlite", dsn)
	if err != nil {
		return nil, err
	}
	conn, err := db.Conn(ctx)
	if err == nil && !strings.Contains(dsn, "busy_timeout") { // by default a locked database fails at once
		_, err = conn.ExecContext(ctx, "PRAGMA busy_timeout = 10000")
	}
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return sqliteSession{sqlConnection{db, conn}}, nil
}

func (s sqliteSession) execute(ctx context.Context, statement Statement, facts map[string]string, into *result) error {
	args := convertArgs(statement, facts)
	for i, arg := range args {
		if value, isTime := arg.(sql.NullTime); isTime {
			args[i] = sql.NullString{String: value.Time.Format(sqliteTimeLayout), Valid: value.Valid}
		}
	}
	changesBefore := s.countChanges(ctx)
	err := queryRows(ctx, s.conn, statement.Query, args, into)
	if failure, ok := errors.AsType[*sqlitedriver.Error](err); ok {
		return &statementError{fmt.Sprint("SQLite error ", failure.Code()), failure.Error()}
	}
	into.affectedRows = max(s.countChanges(ctx)-changesBefore, 0)
	return err
}

// countChanges returns 0 after an error, because the count is only logged.
func (s sqliteSession) countChanges(ctx context.Context) (rowCount int64) {
	_ = s.conn.QueryRowContext(ctx, "SELECT total_changes()").Scan(&rowCount)
	return rowCount
}

// formatSQLiteTime restores the text of a DATE, DATETIME or TIMESTAMP cell, which the driver parses.
func formatSQLiteTime(value time.Time, columnType string) string {
	if _, offset := value.Zone(); offset != 0 {
		return value.Format(sqliteTimeLayout + "-07:00")
	}
	text := value.Format(sqliteTimeLayout)
	if columnType == "DATE" {
		return strings.TrimSuffix(text, " 00:00:00")
	}
	return text
}
