// Package sqltask runs SQL on PostgreSQL, MySQL or SQLite as a job's handler, and can mail the result.
//
// A run's facts reach a statement only as bound parameters.
package sqltask

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/mailer"
	"github.com/shardjob/shardjob/task"
)

// Config is SQL to run, on a connection of its own. Set Driver, DSN or File, and one of Query,
// Procedure and Transaction.
type Config struct {
	// Driver is "postgres", "sqlite" or "mysql", which is also for MariaDB.
	Driver string `yaml:"driver"`
	// DSN is the connection string, in the form that pgx, go-sql-driver/mysql or modernc.org/sqlite takes.
	DSN task.Secret `yaml:"dsn,omitempty"`
	// File is the path of a SQLite database, as an alternative to DSN.
	File string `yaml:"file,omitempty" is:"path"`

	// Query is one statement, with $1, $2 (PostgreSQL) or ? (MySQL, SQLite) for Args.
	Query string `yaml:"query,omitempty"`
	// Procedure is the name of a stored procedure to call with Args.
	Procedure string `yaml:"procedure,omitempty"`
	// Args names the facts to bind, in order, such as "item", "count" and "fire_time"; see [task.Facts]. A
	// job's date is "date_<name>". A job file adds more for a step or a timer, such as "output_<step>".
	Args []string `yaml:"args,omitempty"`
	// Transaction is statements that commit atomically. One that would end the transaction, such as TRUNCATE or DDL
	// on MySQL, is refused.
	Transaction []Statement `yaml:"transaction,omitempty"`

	// Mail sends the rows of the last statement. Nil: they are only counted.
	Mail *Mail `yaml:"mail,omitempty"`
}

// Statement is one statement of a transaction. Its fields are as in [Config].
type Statement struct {
	Query string   `yaml:"query"`
	Args  []string `yaml:"args,omitempty"`
}

// SMTP configures a mail server and the sender, in the fields Host, Port, TLS, CAFile, Username, Password, From and
// Timeout. docs/tasks.md describes them.
type SMTP = mailer.Config

// Mail configures the mailing of a result. Each item sends its own mail. SMTP and To are required.
type Mail struct {
	// SMTP is the server and the sender.
	SMTP SMTP `yaml:"smtp,omitempty"`
	// To lists the recipients' addresses.
	To []string `yaml:"to"`
	// Subject is the mail's subject. Empty: the job's name and the fire time.
	Subject string `yaml:"subject,omitempty"`
	// Format is "table", in the mail's body, or "csv", as an attachment. Empty: "table".
	Format string `yaml:"format,omitempty"`
	// MaxRows is how many rows are sent, up to 100,000. The mail says if there were more.
	// Zero: 1,000 in a table and 100,000 as CSV.
	MaxRows int `yaml:"max_rows,omitempty" is:"positive"`
	// SkipEmpty sends no mail for a result without rows.
	SkipEmpty bool `yaml:"skip_empty,omitempty"`
}

const (
	postgres = "postgres"
	mySQL    = "mysql"
	sqlite   = "sqlite"
	maxRows  = 100_000
)

var (
	drivers       = map[string]string{postgres: postgres, "postgresql": postgres, mySQL: mySQL, "mariadb": mySQL, sqlite: sqlite, "sqlite3": sqlite}
	procedureName = regexp.MustCompile(`^[\pL_][\pL\d_$]*(\.[\pL_][\pL\d_$]*)?$`)
	// optionalFact matches a job's dates, and the facts that a job file adds for a step, a for_each element or a timer.
	optionalFact = regexp.MustCompile(`^(date_[a-z][a-z\d_]*|task|task_index|timer_id|timer_payload|workflow|failed_step|failed_error|((item_[1-9]\d*_)?output_[a-z\d_]+))$`)
)

func (c Config) driver() string { return drivers[strings.ToLower(strings.TrimSpace(c.Driver))] }

// Validate returns all errors, each as a [task.FieldError].
func (c Config) Validate() error {
	var m task.Mistakes
	if c.driver() == "" {
		m.Addf("driver", "the driver is %q; use postgres, mysql or sqlite", c.Driver)
	}
	switch {
	case c.File == "" && c.DSN.IsZero() && c.driver() == sqlite:
		m.Addf("file", "the database's path is missing; set file or dsn")
	case c.File == "":
		m.Add("dsn", c.DSN.Validate())
	case c.driver() != sqlite || !c.DSN.IsZero():
		m.Addf("file", "file replaces dsn, and only for the driver sqlite")
	}
	switch query, procedure, transaction := c.Query != "", c.Procedure != "", len(c.Transaction) > 0; {
	case query && procedure, transaction && (query || procedure):
		m.Addf("query", "set only one of query, procedure and transaction")
	case transaction && len(c.Args) > 0:
		m.Addf("args", "in a transaction, each statement has its own args")
	case transaction:
		for i, statement := range c.Transaction {
			m.Add(fmt.Sprint("transaction.", i), statement.validate(c.driver()))
			m.Add(fmt.Sprint("transaction.", i, ".query"), checkAtomic(c.driver(), statement.Query))
		}
	case procedure && c.driver() == sqlite:
		m.Addf("procedure", "SQLite has no stored procedures; use query or transaction")
	case procedure && !procedureName.MatchString(c.Procedure):
		m.Addf("procedure", "%q is not a plain name, such as billing.close_day; write other calls as a query", c.Procedure)
	default:
		m.Add("", c.statements()[0].validate(c.driver()))
	}
	if c.Mail != nil {
		m.Add("mail", c.Mail.validate())
	}
	return m.Err()
}

// ValidateJob implements [task.JobValidator].
func (c Config) ValidateJob(job shardjob.Job) error {
	var m task.Mistakes
	if job.Continuous {
		m.Addf("continuous", "it cannot be combined with an sql task: each completed statement would count as a failure; to poll, use fixed_delay")
	}
	if job.Overlap == shardjob.OverlapAllow && c.Mail != nil {
		m.Addf("overlap", "allow cannot be combined with an sql task's mail: overlapping runs share the checkpoint that prevents a second commit")
	}
	return m.Err()
}

// ListFacts implements [task.FactUser].
func (c Config) ListFacts() (names []string) {
	for _, statement := range c.statements() {
		names = append(names, statement.Args...)
	}
	return names
}

func (s Statement) validate(driver string) error {
	var m task.Mistakes
	if strings.TrimSpace(s.Query) == "" {
		m.Addf("query", "the query is missing")
	}
	m.Add("query", checkSingleStatement(driver, s.Query))
	facts := task.Facts(context.Background(), &shardjob.Shard{})
	for _, name := range s.Args {
		if _, known := facts[name]; !known && !optionalFact.MatchString(name) {
			m.Addf("args", "%q is not a fact of a run; write constants in the query, or use one of %s, date_<name> or, in a workflow, output_<step>",
				name, strings.Join(slices.Sorted(maps.Keys(facts)), ", "))
		}
	}
	return m.Err()
}

func (c Mail) validate() error {
	var m task.Mistakes
	m.Add("smtp", c.SMTP.Validate())
	m.Add("to", mailer.CheckAddresses(c.To))
	if c.Format != "" && !c.isCSV() && !strings.EqualFold(c.Format, "table") {
		m.Addf("format", "the format is %q; use table or csv", c.Format)
	}
	if c.MaxRows < 0 || c.MaxRows > maxRows {
		m.Addf("max_rows", "max_rows is %d, and not from 1 to %d", c.MaxRows, maxRows)
	}
	return m.Err()
}

func (c Mail) isCSV() bool { return strings.EqualFold(c.Format, "csv") }

func (c Config) statements() []Statement {
	switch {
	case len(c.Transaction) > 0:
		return c.Transaction
	case c.Procedure == "":
		return []Statement{{c.Query, c.Args}}
	}
	placeholders := slices.Repeat([]string{"?"}, len(c.Args))
	if c.driver() == postgres {
		for i := range placeholders {
			placeholders[i] = fmt.Sprint("$", i+1)
		}
	}
	return []Statement{{"CALL " + c.Procedure + "(" + strings.Join(placeholders, ", ") + ")", c.Args}}
}

// Handler returns the handler. A statement's error contains the database's error code; its message, which may quote
// rows, is only logged.
func (c Config) Handler() shardjob.Handler {
	task.Protect(c.DSN)
	if c.Mail != nil {
		task.Protect(c.Mail.SMTP.Password)
	}
	return task.Checked(c, c.run)
}
