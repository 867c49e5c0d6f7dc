package sqltask

import (
	"crypto/rand"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// leadingComments matches the space and comments before a statement's first keyword. MySQL executes
// the text of a comment that starts with "/*!" or "/*M!", so those are not skipped.
const leadingComments = `(?is)^(?:\s|--[^\n]*\n|#[^\n]*\n|/\*(?:(?:[^!M*]|M[^!*]|\*+[^*/])(?:[^*]|\*+[^*/])*)?\*+/)*`

// An implicit commit deletes a savepoint, so releaseSavepoint fails after one.
const createSavepoint, releaseSavepoint = "SAVEPOINT shardjob_begin", "RELEASE SAVEPOINT shardjob_begin"

var (
	transactionControl = regexp.MustCompile(leadingComments + `(BEGIN(?:\s+(?:WORK|TRANSACTION))?[\s;]*$|START\s+TRANSACTION\b|COMMIT\b|END\b|ABORT\b|ROLLBACK(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)`)
	// mySQLImplicitCommit matches the statements before which MySQL and MariaDB commit, and
	// mySQLTemporaryTable the exceptions.
	mySQLImplicitCommit = regexp.MustCompile(leadingComments + `(ALTER|CREATE|DROP|RENAME|TRUNCATE|GRANT|REVOKE|LOCK|FLUSH|OPTIMIZE|REPAIR|CHECK|RESET|(?:UN)?INSTALL|ANALYZE\s+TABLE|SET\s+PASSWORD)\b`)
	mySQLTemporaryTable = regexp.MustCompile(leadingComments + `(?:CREATE(?:\s+OR\s+REPLACE)?|DROP)\s+TEMPORARY\s+TABLE\b[^;]*[\s;]*$`)
	// mySQLPlainStatement matches one statement that cannot commit.
	mySQLPlainStatement = regexp.MustCompile(leadingComments + `(?:(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH)\b|SET\s+@\w)[^;]*[\s;]*$`)
)

// checkAtomic returns an error if query would end the transaction that it is part of.
func checkAtomic(driver, query string) error {
	match := transactionControl.FindStringSubmatch(query)
	if match == nil && driver == mySQL && !mySQLTemporaryTable.MatchString(query) {
		match = mySQLImplicitCommit.FindStringSubmatch(query)
	}
	if match == nil {
		return nil
	}
	keyword, advice := strings.ToUpper(strings.Trim(match[1], "; \t\r\n")), "remove it, or run it as a job or step of its own"
	if keyword == "TRUNCATE" {
		advice = "use DELETE FROM"
	}
	return fmt.Errorf("on %s, %s is not atomic with the other statements of a transaction; %s", driver, keyword, advice)
}

// buildTransactionStatements returns the statements that run before and after those of c.Transaction.
func (c Config) buildTransactionStatements(allowXA bool) (begin, commit []string) {
	mayCommit := func(s Statement) bool {
		return !mySQLPlainStatement.MatchString(s.Query) && !mySQLTemporaryTable.MatchString(s.Query)
	}
	switch {
	case len(c.Transaction) == 0:
		return nil, nil
	case c.driver() == sqlite: // a deferred transaction fails without waiting if another connection writes first
		return []string{"BEGIN IMMEDIATE"}, []string{"COMMIT"}
	case c.driver() == mySQL && slices.ContainsFunc(c.Transaction, mayCommit):
		if !allowXA {
			return []string{"BEGIN", createSavepoint}, []string{releaseSavepoint, "COMMIT"}
		}
		// A procedure can hide an implicit commit. In an XA transaction the server refuses that statement.
		id := "'shardjob-" + rand.Text() + "'"
		return []string{"XA START " + id}, []string{"XA END " + id, "XA COMMIT " + id + " ONE PHASE"}
	}
	return []string{"BEGIN"}, []string{"COMMIT"}
}
