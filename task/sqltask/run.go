package sqltask

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/pressure"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
)

const (
	connectTimeout = 30 * time.Second
	// cancelTimeout is how long the server gets to cancel a statement whose attempt has ended.
	cancelTimeout = 5 * time.Second
)

// session is one attempt's connection. Closing it rolls back an open transaction.
type session interface {
	// execute runs statement to completion and adds its rows to into. If ctx is done first, it cancels the statement
	// on the server too.
	execute(ctx context.Context, statement Statement, facts map[string]string, into *result) error
	close()
}

// statementError is a database's error. Its message may quote rows, so it is only logged.
type statementError struct{ code, message string }

func (e *statementError) Error() string { return e.code + "; the log has the database's message" }

func (c Config) run(ctx context.Context, s *shardjob.Shard) error {
	defer pressure.Reserve(pressure.ConnectionCost)()
	redactor := task.NewRedactor()
	return redactor.Error(c.runAndMail(ctx, s, redactor))
}

func (c Config) runAndMail(ctx context.Context, s *shardjob.Shard, redactor *task.Redactor) error {
	facts := task.Facts(ctx, s)
	if err := c.checkArgs(facts); err != nil {
		return shardjob.NoRetry(err)
	}
	if err := checkNotCommitted(ctx, s); err != nil {
		return err
	}
	dsn, err := c.readDSN(redactor)
	if err != nil {
		return err
	}
	if c.Mail != nil && c.Mail.SMTP.Username != "" { // before the SQL has any effect
		if _, err := redactor.Read(c.Mail.SMTP.Password); err != nil {
			return err
		}
	}
	log := redactor.Writer(runlog.Output(ctx, s))
	logLine := func(line string) { fmt.Fprintln(log, line) }
	rows, err := c.connectAndRun(ctx, dsn, facts, redactor, logLine, true)
	if errors.Is(err, errXARefused) { // closing the connection has rolled back
		logLine(fmt.Sprintf("%v; restarting the transaction without XA", err))
		rows, err = c.connectAndRun(ctx, dsn, facts, redactor, logLine, false)
	}
	log.Close()
	if err != nil || c.Mail == nil || c.Mail.SkipEmpty && rows.rowCount == 0 {
		return err
	}
	return c.Mail.mailResult(ctx, s, rows)
}

func (c Config) readDSN(redactor *task.Redactor) (string, error) {
	if c.File != "" {
		return "file:" + url.PathEscape(c.File), nil
	}
	return redactor.Read(c.DSN)
}

var connectors = map[string]func(ctx context.Context, dsn string, redactor *task.Redactor, log func(string)) (session, error){
	postgres: connectPostgres, mySQL: connectMySQL, sqlite: connectSQLite,
}

// checkArgs rejects an argument that facts lacks, since it would be bound as an empty string.
func (c Config) checkArgs(facts map[string]string) error {
	for _, name := range c.ListFacts() {
		switch value, has := facts[name]; {
		case !has && strings.HasPrefix(name, task.DatePrefix):
			return fmt.Errorf("args: the job's dates do not define %s", name)
		case value == "" && strings.Contains(name, "output_"):
			return fmt.Errorf("args: no earlier step of a workflow has set %s", name)
		case !has && strings.HasPrefix(name, "timer_"):
			return fmt.Errorf("args: only a timer's run has %s", name)
		case !has && strings.HasPrefix(name, "task"):
			return fmt.Errorf("args: only a step with for_each has %s", name)
		case !has:
			return fmt.Errorf("args: only a workflow's step has %s", name)
		}
	}
	return nil
}

func (c Config) connectAndRun(ctx context.Context, dsn string, facts map[string]string, redactor *task.Redactor, log func(string), allowXA bool) (*result, error) {
	db, err := connectors[c.driver()](ctx, dsn, redactor, log)
	if err != nil {
		return nil, fmt.Errorf("connecting to %s: %w", c.driver(), err)
	}
	defer db.close()
	runStatement := func(name string, statement Statement, into *result) error {
		err := db.execute(ctx, statement, facts, into)
		if err == nil {
			return nil
		}
		if serverErr, ok := errors.AsType[*statementError](err); ok {
			log(fmt.Sprintf("%s: %s: %s", name, serverErr.code, serverErr.message))
		}
		return fmt.Errorf("%s: %w", name, cmp.Or(context.Cause(ctx), err))
	}

	runControl := func(name string, queries []string) error {
		for _, query := range queries {
			if err := runStatement(name, Statement{Query: query}, &result{}); err != nil {
				return err
			}
		}
		return nil
	}

	begin, commit := c.buildTransactionStatements(allowXA)
	if err := runControl("BEGIN", begin); err != nil {
		return nil, err
	}
	var rows *result
	statements := c.statements()
	for i, statement := range statements {
		name := fmt.Sprint("statement ", i+1)
		if rows = (&result{}); c.Mail != nil && i == len(statements)-1 {
			rows.rowLimit = c.Mail.rowLimit()
		}
		if err := runStatement(name, statement, rows); err != nil {
			return nil, err
		}
		log(name + ": " + rows.formatSummary())
	}
	return rows, runControl("COMMIT", commit)
}
