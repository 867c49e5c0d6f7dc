package sqltask

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/datasource"
	"github.com/shardjob/shardjob/task"
)

const (
	// errXAState is XAER_RMFAIL, with which the server refuses a commit inside an XA transaction.
	errXAState = 1399
	// errNoSavepoint is ER_SP_DOES_NOT_EXIST.
	errNoSavepoint = 1305
)

// errXARefused means that the server has no XA, or, as MySQL 8.0.29 and later by default, allows no
// temporary table in an XA transaction.
var errXARefused = errors.New("the server cannot run it in an XA transaction")

type mySQLSession struct {
	sqlConnection
	id uint64 // the connection's, on the server
}

func connectMySQL(ctx context.Context, dsn string, redactor *task.Redactor, _ func(string)) (session, error) {
	config, err := datasource.ParseMySQL(dsn)
	if err != nil {
		return nil, err
	}
	redactor.Add(config.Passwd)
	// Regardless of the DSN, values are bound and not interpolated, and cells stay the server's text.
	config.InterpolateParams, config.ParseTime, config.Logger = false, false, &mysql.NopLogger{}
	config.Loc = time.UTC // the driver converts bound times to it
	if config.Params == nil {
		config.Params = map[string]string{}
	}
	config.Params["autocommit"] = "1" // otherwise closing would roll back a successful statement
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, datasource.ErrMySQL
	}
	ctx, cancel := context.WithTimeout(ctx, max(config.Timeout, connectTimeout))
	defer cancel()
	m := &mySQLSession{db: sql.OpenDB(connector)}
	if m.conn, err = m.db.Conn(ctx); err != nil {
		m.db.Close()
		return nil, err
	}
	if err := m.conn.QueryRowContext(ctx, "SELECT CONNECTION_ID()").Scan(&m.id); err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (m *mySQLSession) execute(ctx context.Context, statement Statement, facts map[string]string, into *result) error {
	err := queryRows(ctx, m.conn, statement.Query, convertArgs(statement, facts), into)
	if err != nil && ctx.Err() != nil {
		// The driver only closes the connection, which the server may not detect until the statement ends.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
		defer cancel()
		_, _ = m.db.ExecContext(ctx, fmt.Sprint("KILL ", m.id)) // it may have ended already
	}
	if serverErr, ok := errors.AsType[*mysql.MySQLError](err); ok {
		code := fmt.Sprint("MySQL error ", serverErr.Number)
		switch {
		case strings.HasPrefix(statement.Query, "XA START 'shardjob-"), strings.Contains(serverErr.Message, "when xa_detach_on_prepare"):
			return fmt.Errorf("%s: %w", code, errXARefused)
		case serverErr.Number == errXAState:
			code += " (a statement in a transaction must not commit, as TRUNCATE and DDL do)"
		case serverErr.Number == errNoSavepoint && statement.Query == releaseSavepoint:
			return shardjob.NoRetry(errors.New("a statement committed implicitly, so the transaction was not atomic and is not repeated"))
		}
		return &statementError{code, serverErr.Message}
	}
	if err == nil && into.columns == nil {
		// The statement has succeeded, so an error of this query is ignored.
		_ = m.conn.QueryRowContext(ctx, "SELECT GREATEST(ROW_COUNT(), 0)").Scan(&into.affectedRows)
	}
	return err
}
