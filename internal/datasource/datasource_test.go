package datasource_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/datasource"
)

func TestAnAtSignInAQueryParameterIsValid(t *testing.T) {
	t.Parallel()
	for _, dsn := range []string{
		"postgres://db.invalid:5432/billing?user=svc@proj.iam",
		"postgres://db.invalid:5432/billing?sslmode=disable&user=svc@proj.iam&password=p@ss",
		"postgres://app:secret@db.invalid/billing?user=svc@proj.iam",
	} {
		config, err := datasource.ParsePostgres(dsn)
		if err != nil || config.User != "svc@proj.iam" || config.Host != "db.invalid" || config.Database != "billing" {
			t.Errorf("%s: got %+v, %v", dsn, config, err)
		}
	}
}

func TestAPostgresErrorNamesItsCauseAndNoPassword(t *testing.T) {
	t.Parallel()
	const prefix = "postgres://app:hunter2@db.invalid/billing?"
	notPEM := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(notPEM, []byte("text"), 0o600); err != nil {
		t.Fatal(err)
	}
	for dsn, want := range map[string]string{
		prefix + "sslmode=verify-full&sslrootcert=/absent/ca.pem":       "open /absent/ca.pem: no such file",
		prefix + "sslmode=verify-full&sslrootcert=" + notPEM:            "unable to add CA",
		prefix + "sslmode=verify":                                       "sslmode is invalid",
		"host=db.invalid password=hunter2 sslrootcert=/absent/ca.pem":   "open /absent/ca.pem: no such file",
		"postgres://app:p@hunter2@db.invalid/billing":                   "percent-encoded",
		"postgres://app:12/hunter2@db.invalid/billing":                  "percent-encoded",
		"postgres://app:12/a?hunter2@db.invalid/billing?sslmode=prefer": "percent-encoded",
		"postgres://app:p@ss/hunter2@db.invalid/billing":                "percent-encoded",
	} {
		_, err := datasource.ParsePostgres(dsn)
		if got := fmt.Sprint(err); !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%s: got %q, want %q", dsn, got, want)
		}
	}
}
