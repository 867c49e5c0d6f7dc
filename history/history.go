// Package history copies every run and audit entry to PostgreSQL, MySQL or SQLite, for retention beyond etcd's. It
// imports no driver. See docs/history.md.
package history

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/logqueue"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Dialect is an SQL dialect.
type Dialect string

// The dialects. MySQL is also MariaDB's.
const (
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql"
	SQLite   Dialect = "sqlite"
)

// Config configures an archive. Only DB and Dialect are required.
type Config struct {
	// DB is the database. The caller owns it, and closes it after Run has returned.
	DB *sql.DB
	// Dialect is DB's SQL dialect.
	Dialect Dialect
	// Table stores the runs, <Table>_gaps the lost ranges, <Table>_audit the audit log, and <Table>_id the archive's
	// identity. They are created if they are missing, and namespaces can share them. Empty: "shardjob_runs".
	Table string
	// Name matches [A-Za-z0-9._-]+. etcd keeps the archive's position under it, one for each database
	// and table, and one process at a time writes to each. A new position starts with the oldest run
	// that the ledger has. Empty: "history".
	Name string
	// LeaseTTL is the failover delay after a crash of the writing process. Zero: 10 s.
	LeaseTTL time.Duration
	// Logger logs gaps, and failures that are being retried. Nil: [slog.Default].
	Logger *slog.Logger
}

var tableNamePattern = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,49}$`)

// Validate returns all errors in the config, joined. Run calls it. It does not contact the database.
func (c Config) Validate() error {
	errs := []error{follow.CheckTTL(c.LeaseTTL)}
	if c.DB == nil {
		errs = append(errs, errors.New("DB is nil"))
	}
	if dialects[c.Dialect] == nil {
		errs = append(errs, fmt.Errorf("the dialect is %q, and must be %q, %q or %q", record.TruncateText(string(c.Dialect), 20), Postgres, MySQL, SQLite))
	}
	if c.Table != "" && !tableNamePattern.MatchString(c.Table) {
		errs = append(errs, fmt.Errorf("the table %q must have up to 50 characters of a-z, 0-9 and '_', and not start with a digit; set its schema in the DSN", record.TruncateText(c.Table, 60)))
	}
	if err := record.CheckName(c.Name); err != nil && c.Name != "" {
		errs = append(errs, fmt.Errorf("the name %q %w", record.TruncateText(c.Name, 50), err))
	}
	return errors.Join(errs...)
}

// Run archives a namespace's runs until ctx is done, and then returns nil. It retries while etcd or the database is
// unreachable. Any number of processes may call it with the same config.
func Run(ctx context.Context, client *admin.Client, config Config) error {
	if client == nil {
		return errors.New("history: the admin client is nil")
	}
	if err := config.Validate(); err != nil {
		return fmt.Errorf("history: %w", err)
	}
	name, table, d := cmp.Or(config.Name, "history"), cmp.Or(config.Table, "shardjob_runs"), dialects[config.Dialect]
	log := logqueue.Wrap(cmp.Or(config.Logger, slog.Default())).With("namespace", client.Namespace(), "follower", name)
	for ctx.Err() == nil {
		a := &archive{
			db: config.DB, namespace: client.Namespace(),
			runs: d.buildRunsTable(table), gaps: d.buildGapsTable(table), ids: d.buildIDTable(table), audit: d.buildAuditTable(table),
		}
		a.followLedger(ctx, follow.Follower{Feed: ledger.NewFeed((*status.Reader)(client).Registry(), "", name), FromStart: true, Log: log}, config.LeaseTTL)
	}
	return nil
}

// followLedger writes the ledger to the archive until ctx ends or the archive's tables are replaced.
func (a *archive) followLedger(ctx context.Context, follower follow.Follower, leaseTTL time.Duration) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	a.onReplaced = func() {
		follower.Log.Warn("restarting from the position of the new tables", "error", errReplaced)
		cancel()
	}
	errorLog, reserved := errorlog.Reporter{Log: follower.Log, Message: "cannot set up the history's tables"}, false
	retry := backoff.Retry{Report: func(err error) {
		errorLog.Report(err)
		reserved = reserved || err != nil && follow.Reserve(ctx, follower.Feed) == nil
	}}
	if retry.Do(ctx, func() error { return a.ensureTables(ctx) }) != nil {
		return
	}
	follower.Definition = &record.FollowerDefinition{Destination: a.identity}
	follower.Begin = func(session *follow.Session) (follow.Reader, error) {
		session.Go(func(ctx context.Context) { a.copyAuditLog(ctx, follower.Feed.Registry(), follower.Log) })
		return follow.Reader{Pages: a.addPages, Gap: a.addGap}, nil
	}
	follower.RunAlone(ctx, leaseTTL)
}

func (a *archive) addPages(ctx context.Context, pages []ledger.Page) error {
	var runs []admin.Run
	for _, page := range pages {
		for result := range page.Results() {
			run := admin.Run(status.NewRun(page.Job, page.Page, result))
			run.Instance = cmp.Or(result.Member, run.Instance) // another instance stores the result of an absent member
			runs = append(runs, run)
		}
	}
	return a.addRuns(ctx, runs)
}
