package sqltask

import (
	"context"
	"database/sql"
	"strconv"
	"time"
)

// textCell scans a value of any type as text. NULL is empty.
type textCell struct {
	text       *[]byte
	columnType string
}

// Scan implements [sql.Scanner].
func (c textCell) Scan(value any) error {
	if parsed, isTime := value.(time.Time); isTime { // MySQL's driver has ParseTime off
		value = formatSQLiteTime(parsed, c.columnType)
	}
	var cell sql.Null[[]byte]
	err := cell.Scan(value)
	*c.text = cell.V
	return err
}

// sqlConnection is one connection of database/sql, with the pool that it belongs to.
type sqlConnection struct {
	db   *sql.DB
	conn *sql.Conn
}

func (c sqlConnection) close() {
	c.conn.Close()
	c.db.Close()
}

// queryRows runs a statement through database/sql. It keeps the first of a procedure's result sets,
// and reads them all, since an error may follow.
func queryRows(ctx context.Context, conn *sql.Conn, query string, args []any, into *result) error {
	rows, err := conn.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	columns, err := rows.ColumnTypes()
	if err != nil {
		return err
	}
	cells, targets := make([][]byte, len(columns)), make([]any, len(columns))
	for i, column := range columns {
		into.columns, targets[i] = append(into.columns, column.Name()), textCell{&cells[i], column.DatabaseTypeName()}
	}
	for rows.Next() {
		if err := rows.Scan(targets...); err != nil {
			return err
		}
		into.addRow(cells)
	}
	for rows.NextResultSet() {
	}
	return rows.Err()
}

// convertArgs gives each fact its type, which MySQL and SQLite do not infer from the statement.
func convertArgs(statement Statement, facts map[string]string) []any {
	args := make([]any, len(statement.Args))
	for i, name := range statement.Args {
		switch text := facts[name]; name {
		case "item", "count", "attempt", "token", "fire_unix", "task_index":
			args[i], _ = strconv.ParseInt(text, 10, 64) // task.Facts wrote it
		case "recovered":
			args[i] = text == "true"
		case "fire_time", "last_success":
			parsed, err := time.Parse(time.RFC3339, text)
			args[i] = sql.NullTime{Time: parsed, Valid: err == nil}
		default:
			args[i] = text
		}
	}
	return args
}
