// Package datasource parses connection strings. Unlike the drivers' own errors, its errors quote no part of one,
// since it contains a password.
package datasource

import (
	"errors"
	"fmt"
	"regexp"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

var (
	errPostgres = errors.New("the DSN cannot be read; write it as postgres://USER:PASSWORD@HOST:5432/DATABASE, with the password percent-encoded")
	// ErrMySQL replaces any error of the MySQL driver about a DSN.
	ErrMySQL = errors.New("the DSN cannot be read; write it as USER:PASSWORD@tcp(HOST:3306)/DATABASE")
)

// unescapedPassword matches a URL whose password seems to contain an unescaped '@', '/' or '?'. A part of it would
// be parsed as the host or the database, which errors quote.
var unescapedPassword = regexp.MustCompile(`^\w+://[^:/@]*:.*[@/?].*@`)

// urlQuery matches the query of a URL that has a path. An '@' in a parameter's value is valid.
var urlQuery = regexp.MustCompile(`^(\w+://[^/]*/[^?]*)\?\w+=.*`)

// safeCause matches the pgx errors that concern TLS settings or the service file. Their causes quote
// a file path or a service name, and no other part of the DSN.
var safeCause = regexp.MustCompile(`: failed to (configure TLS|read service) \(`)

// ParsePostgres parses a PostgreSQL DSN.
func ParsePostgres(text string) (*pgconn.Config, error) {
	if unescapedPassword.MatchString(urlQuery.ReplaceAllString(text, "$1")) {
		return nil, errPostgres
	}
	pool, err := pgxpool.ParseConfig(text) // it removes the client-side pool settings
	if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok && safeCause.MatchString(parseErr.Error()) {
		return nil, fmt.Errorf("the DSN has a setting that cannot be applied: %w", parseErr.Unwrap())
	}
	if err != nil {
		return nil, errPostgres
	}
	return &pool.ConnConfig.Config, nil
}

// ParseMySQL parses a MySQL DSN.
func ParseMySQL(text string) (*mysql.Config, error) {
	config, err := mysql.ParseDSN(text)
	if err != nil {
		return nil, ErrMySQL
	}
	return config, nil
}

// Check returns an error if text is not a valid DSN for driver, "postgres" or "mysql".
func Check(driver, text string) (err error) {
	if driver == "postgres" {
		_, err = ParsePostgres(text)
	} else {
		_, err = ParseMySQL(text)
	}
	return err
}
