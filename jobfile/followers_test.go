package jobfile_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/jobfile"
)

func TestInvalidHistoryDSNErrorOmitsThePassword(t *testing.T) {
	for dsn, driver := range map[string]string{
		"host=db password=a hunter2 user=app":  "postgres",
		"postgres://app:12/hunter2@db/billing": "postgres",
		"postgres://app:p@hunter2@db/billing":  "postgres",
		"app:a@hunter2/billing":                "mysql",
	} {
		t.Setenv("HISTORY_DSN", dsn)
		text := "jobs: [{name: a, shell: echo}]\nhistory: {dsn: {env: HISTORY_DSN}, driver: " + driver + "}"
		file, err := jobfile.Parse("jobs.yaml", strings.NewReader(text), jobfile.Builtin())
		if err != nil {
			t.Fatal(err)
		}
		_, err = file.Followers()
		if got := fmt.Sprint(err); !strings.Contains(got, "the DSN cannot be read") || strings.Contains(got, "hunter2") {
			t.Errorf("%s gave %s", dsn, got)
		}
	}
}
