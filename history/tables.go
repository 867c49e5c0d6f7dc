package history

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// dialect is what differs between databases.
type dialect struct {
	nameType, textType, timeType, boolType string // column types
	quote                                  string
	tableOptions                           string // of a table
	// onConflict is the INSERT suffix that keeps an existing row and suppresses no other error. {column} is a
	// placeholder for the first column.
	onConflict     string
	numberedParams bool // parameters are $1, $2, … and not ?
	// embedded is set if the database is in this process, where one statement per row is fastest.
	embedded       bool
	partialIndexes bool   // an index can have a WHERE clause
	timeLayout     string // times are sent as text, so that no driver's or server's zone applies
	// serverQuery identifies the database for a user who cannot use the id table.
	serverQuery string
}

var dialects = map[Dialect]*dialect{
	Postgres: {
		nameType: "text", textType: "text", timeType: "timestamptz(3)", boolType: "boolean", quote: `"`,
		onConflict: "ON CONFLICT DO NOTHING", numberedParams: true, partialIndexes: true, timeLayout: "2006-01-02 15:04:05.000Z",
		serverQuery: "SELECT concat_ws(' ', system_identifier, current_database(), current_schema()) FROM pg_control_system()",
	},
	MySQL: {
		nameType: "varchar(200)", textType: "text", timeType: "datetime(3)", boolType: "boolean", quote: "`",
		tableOptions: " ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin",
		onConflict:   "ON DUPLICATE KEY UPDATE {column} = {column}", timeLayout: "2006-01-02 15:04:05.000",
		serverQuery: "SELECT CONCAT_WS(' ', @@hostname, @@port, DATABASE())",
	},
	SQLite: {
		nameType: "text", textType: "text", timeType: "datetime", boolType: "boolean", quote: `"`,
		onConflict: "ON CONFLICT DO NOTHING", embedded: true, partialIndexes: true, timeLayout: "2006-01-02 15:04:05.000",
	},
}

// formatTime returns t as a parameter, which is NULL for the zero time.
func (d *dialect) formatTime(t time.Time) *string {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Format(d.timeLayout))
}

type table struct {
	*dialect
	quotedName    string
	columns       [][2]string // name and type
	primaryKey    string
	failuresIndex string // the name of an index of the runs that failed, or empty
}

// buildRunsTable puts ended_at in the key, since a request's id can eventually be reused.
func (d *dialect) buildRunsTable(name string) table {
	const required = " NOT NULL"
	const key = "namespace, job, fire_time, item, request, ended_at"
	return table{dialect: d, quotedName: d.quote + name + d.quote, primaryKey: key, failuresIndex: d.quote + name + "_failures" + d.quote, columns: [][2]string{
		{"namespace", d.nameType + required}, {"job", d.nameType + required}, {"fire_time", d.timeType + required}, {"item", "integer" + required},
		{"request", d.nameType + required}, {"run_id", d.textType + required}, {"shards", "integer" + required},
		{"state", d.nameType + required}, {"reason", d.nameType + required}, {"message", d.textType + required},
		{"instance", d.nameType + required}, {"attempts", "integer" + required}, {"recovered", d.boolType + required},
		{"started_at", d.timeType}, {"ended_at", d.timeType + required}, {"last_fire_time", d.timeType}, {"fires", "bigint"},
	}}
}

func (d *dialect) buildGapsTable(name string) table {
	return table{dialect: d, quotedName: d.quote + name + "_gaps" + d.quote, primaryKey: "namespace, job, revision", columns: [][2]string{
		{"namespace", d.nameType + " NOT NULL"}, {"job", d.nameType + " NOT NULL"}, {"revision", "bigint NOT NULL"},
		{"from_time", d.timeType}, {"through_time", d.timeType}, {"reason", d.textType + " NOT NULL"},
	}}
}

func (t table) joinColumnNames() string {
	names := make([]string, len(t.columns))
	for i, column := range t.columns {
		names[i] = column[0]
	}
	return strings.Join(names, ", ")
}

func (t table) buildProbeQuery() string {
	return fmt.Sprintf("SELECT %s FROM %s WHERE 1 = 0", t.joinColumnNames(), t.quotedName)
}

// buildCreateStatements returns the statements of one transaction.
func (t table) buildCreateStatements() []string {
	var parts, indexStatements []string
	for _, column := range t.columns {
		parts = append(parts, column[0]+" "+column[1])
	}
	parts = append(parts, "PRIMARY KEY ("+t.primaryKey+")")
	switch {
	case t.failuresIndex == "":
	case t.partialIndexes:
		indexStatements = []string{fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (namespace, fire_time) WHERE state IN ('failed', 'timed_out', 'interrupted')", t.failuresIndex, t.quotedName)}
	default:
		parts = append(parts, "KEY "+t.failuresIndex+" (namespace, state, fire_time)")
	}
	return append([]string{fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (%s)%s", t.quotedName, strings.Join(parts, ", "), t.tableOptions)}, indexStatements...)
}

func (t table) buildInsertStatement(rows int) string {
	tuples, placeholders := make([]string, rows), make([]string, len(t.columns))
	for row := range tuples {
		for i := range placeholders {
			if placeholders[i] = "?"; t.numberedParams {
				placeholders[i] = "$" + strconv.Itoa(row*len(placeholders)+i+1)
			}
		}
		tuples[row] = "(" + strings.Join(placeholders, ", ") + ")"
	}
	return fmt.Sprintf("INSERT INTO %s (%s) VALUES %s %s", t.quotedName, t.joinColumnNames(), strings.Join(tuples, ", "), strings.ReplaceAll(t.onConflict, "{column}", t.columns[0][0]))
}
