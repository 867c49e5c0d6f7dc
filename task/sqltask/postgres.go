package sqltask

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"

	"github.com/shardjob/shardjob/internal/datasource"
	"github.com/shardjob/shardjob/task"
)

// postgresSession sends and receives values as text, so the server infers each parameter's type from the statement,
// and a cell is formatted as in psql.
type postgresSession struct{ conn *pgconn.PgConn }

func connectPostgres(ctx context.Context, dsn string, redactor *task.Redactor, log func(string)) (session, error) {
	config, err := datasource.ParsePostgres(dsn)
	if err != nil {
		return nil, err
	}
	redactor.Add(config.Password)
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "shardjob")
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.OnNotice = func(_ *pgconn.PgConn, notice *pgconn.Notice) { log(notice.Severity + ": " + notice.Message) }
	config.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: cancelTimeout}
	}
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	// This ends a statement soon after this process is killed. Servers before version 14 reject it.
	_ = conn.Exec(ctx, "SET client_connection_check_interval = '1s'").Close()
	return postgresSession{conn}, nil
}

func (p postgresSession) execute(ctx context.Context, statement Statement, facts map[string]string, into *result) error {
	args := make([][]byte, len(statement.Args))
	for i, name := range statement.Args {
		if name != "last_success" || facts[name] != "" {
			args[i] = append([]byte{}, facts[name]...) // nil is NULL
		}
	}
	rows := p.conn.ExecParams(ctx, statement.Query, args, nil, nil, nil)
	for _, field := range rows.FieldDescriptions() {
		into.columns = append(into.columns, field.Name)
	}
	for rows.NextRow() {
		into.addRow(rows.Values())
	}
	tag, err := rows.Close()
	into.affectedRows = tag.RowsAffected()
	if serverErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return &statementError{"SQLSTATE " + serverErr.Code, strings.TrimSpace(serverErr.Message + "\n" + serverErr.Detail + "\n" + serverErr.Hint)}
	}
	return err
}

func (p postgresSession) close() {
	ctx, cancel := context.WithTimeout(context.Background(), cancelTimeout)
	defer cancel()
	p.conn.Close(ctx)
}
