package testbed

import (
	"database/sql"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
)

func TestAProcessReturnsItsOutputAndExitCode(t *testing.T) {
	t.Parallel()
	p := StartProcess(t, exec.Command("sh", "-c", `trap 'echo bye >&2; exit 3' TERM; echo ready; while :; do sleep 0.05; done`))
	WaitUntil(t, "the script to start", func() bool { return p.Stdout() == "ready\n" })
	p.Terminate()
	if code := p.Wait(); code != 3 || p.Stdout() != "ready\n" || !strings.Contains(p.Output(), "bye") {
		t.Errorf("exit code %d, stdout %q, output %q", code, p.Stdout(), p.Output())
	}
}

func TestAFrozenProcessEndsWithItsTest(t *testing.T) {
	t.Parallel()
	var p *Process
	t.Run("owner", func(t *testing.T) {
		p = StartProcess(t, exec.Command("sleep", "600"))
		p.Freeze()
	})
	if !p.Exited() {
		t.Error("the process outlived its test")
	}
}

func TestALogIsSearchedLineByLine(t *testing.T) {
	t.Parallel()
	log := NewLog(t)
	log.Debug(`job "a" is paused`, "item", 1)
	log.Warn("other", "item", 2)
	if !log.Contains(`job "a"`, "item=1") || log.Contains("paused", "item=2") || log.Count("item=") != 2 {
		t.Error("Contains or Count returned a wrong result")
	}
}

func TestNamespacesAreValidAndDistinct(t *testing.T) {
	t.Parallel()
	t.Run("a name with / and ü", func(t *testing.T) {
		a, b := NewNamespace(t), NewNamespace(t)
		if a == b || !regexp.MustCompile(`^[A-Za-z0-9._-]+$`).MatchString(a) {
			t.Errorf("got %q and %q", a, b)
		}
	})
}

func TestDatabasesAcceptWrites(t *testing.T) {
	t.Parallel()
	for driver, start := range map[string]func(testing.TB) string{"pgx": func(t testing.TB) string { return StartPostgres(t) }, "mysql": StartMariaDB} {
		t.Run(driver, func(t *testing.T) {
			t.Parallel()
			db, err := sql.Open(driver, start(t))
			requireNoError(t, "open", err)
			defer db.Close()
			_, err = db.ExecContext(t.Context(), "CREATE TABLE answers AS SELECT 42 AS n")
			requireNoError(t, "create", err)
			var n int
			requireNoError(t, "select", db.QueryRowContext(t.Context(), "SELECT n FROM answers").Scan(&n))
			if n != 42 {
				t.Errorf("read %d, want 42", n)
			}
		})
	}
}
